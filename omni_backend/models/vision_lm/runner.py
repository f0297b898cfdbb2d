"""Loads a stage that generates text with Qwen3-VL or SmolVLM."""

from transformers import AutoConfig

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError, shown
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import read_text_config
from omni_backend.models.causal_lm.qwen import Qwen3VLMoeText, Qwen3VLText
from omni_backend.models.causal_lm.runner import MODELS
from omni_backend.models.vision_lm.encoders import Qwen3VLEncoder, SmolVLMEncoder
from omni_backend.ops.device import Placement
from omni_backend.runners.text_runner import load_causal_lm
from omni_backend.runners.vision_runner import ImageEncoder, VisionRunner

TEXT_MODELS = MODELS | {"qwen3_vl_text": Qwen3VLText, "qwen3_vl_moe_text": Qwen3VLMoeText}
# This maps each model_type to its image encoder, and to the prefix of its language model's weights in the checkpoint.
PARTS: dict[str, tuple[type[ImageEncoder], str]] = {
    "qwen3_vl": (Qwen3VLEncoder, "model.language_model"),
    "qwen3_vl_moe": (Qwen3VLEncoder, "model.language_model"),
    "idefics3": (SmolVLMEncoder, "model.text_model"),
    "smolvlm": (SmolVLMEncoder, "model.text_model"),
}


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> VisionRunner:
    multimodal_config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    encoder_class, prefix = PARTS[multimodal_config.model_type]
    text_config = read_text_config(checkpoint, multimodal_config)
    if text_config.model_type not in TEXT_MODELS:
        raise StartError(f"model: cannot serve a vision model whose language model is {shown(text_config.model_type)}")
    model_class = TEXT_MODELS[text_config.model_type]
    has_head = not role.produces  # A prefill stage only hands over KV pages, so it needs no LM head.
    model_runner = load_causal_lm(model_class, checkpoint, placement, text_config, prefix, has_head=has_head)
    return VisionRunner(
        checkpoint, model_runner, role, config, encoder_class=encoder_class, whole_config=multimodal_config
    )
