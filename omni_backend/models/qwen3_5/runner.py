"""Loads a stage that generates text with Qwen3.5."""

import re

from transformers import AutoConfig

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.loading.adapters import peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import read_causal_config, read_text_config
from omni_backend.loading.weights import open_weights
from omni_backend.models.qwen3_5.model import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM
from omni_backend.models.vision_lm.encoders import Qwen3VLEncoder
from omni_backend.ops.device import Placement
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.text_runner import TextRunner
from omni_backend.runners.vision_runner import VisionRunner

MODELS = {"qwen3_5_text": Qwen3_5ForCausalLM, "qwen3_5_moe_text": Qwen3_5MoeForCausalLM}
# transformers loads a checkpoint with or without its image encoder, and names the language model accordingly.
# So a checkpoint or an adapter may have either prefix.
PREFIXES = ("model.language_model", "model")
_ANY_PREFIX = re.compile(r"^model\.(language_model\.)?(?=layers\.)")


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> TextRunner:
    is_text_only = checkpoint.architecture in MODELS
    if is_text_only:
        whole_config = None
        text_config = read_causal_config(checkpoint)
    else:
        whole_config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        text_config = read_text_config(checkpoint, whole_config)
    weights = open_weights(checkpoint, placement, accepts_quantized=True)
    prefix = weights.prefix_of("norm.weight", PREFIXES)
    model = MODELS[text_config.model_type](text_config, weights, placement, prefix, has_head=not role.produces)
    adaptable = rf"{re.escape(prefix)}\.{model.adaptable}"
    adapters = peft_adapters(checkpoint, weights, adaptable, rename=lambda name: _ANY_PREFIX.sub(f"{prefix}.", name))
    model_runner = ModelRunner(model, adapters)
    if is_text_only:
        return TextRunner(checkpoint, model_runner, role, config)
    return VisionRunner(checkpoint, model_runner, role, config, encoder_class=Qwen3VLEncoder, whole_config=whole_config)
