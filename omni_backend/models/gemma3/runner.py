"""Loads a stage that generates text with Gemma 3."""

import re

from transformers import AutoConfig

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.layers.causal_lm import CausalLM
from omni_backend.loading.adapters import peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import read_text_config
from omni_backend.loading.weights import open_weights
from omni_backend.models.gemma3.encoder import Gemma3Encoder
from omni_backend.models.gemma3.model import Gemma3ForCausalLM
from omni_backend.ops.device import Placement
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.text_runner import TextRunner, load_text_runner
from omni_backend.runners.vision_runner import VisionRunner

# These are the possible prefixes of the language model's weights. The published checkpoints use the first.
# Some versions of transformers and peft save under the others.
LANGUAGE_MODEL_NAMES = ("language_model.model", "model.language_model", "language_model")
_ANY_LANGUAGE_MODEL_NAME = re.compile("^(" + "|".join(map(re.escape, LANGUAGE_MODEL_NAMES)) + ")")


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> TextRunner:
    if checkpoint.architecture == "gemma3_text":
        return load_text_runner(Gemma3ForCausalLM, checkpoint, role, placement, config)

    multimodal_config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    text_config = read_text_config(checkpoint, multimodal_config)
    # transformers caps the logits only in the model without an image encoder.
    text_config.final_logit_softcapping = None
    weights = open_weights(checkpoint, placement, accepts_quantized=True)
    prefix = weights.prefix_of("norm.weight", LANGUAGE_MODEL_NAMES)
    model: CausalLM = Gemma3ForCausalLM(text_config, weights, placement, prefix, has_head=not role.produces)
    adapters = peft_adapters(
        checkpoint,
        weights,
        adaptable=rf"{re.escape(prefix)}\.{model.adaptable}",
        rename=lambda layer: _ANY_LANGUAGE_MODEL_NAME.sub(prefix, layer),
    )
    model_runner = ModelRunner(model, adapters)
    return VisionRunner(
        checkpoint, model_runner, role, config, encoder_class=Gemma3Encoder, whole_config=multimodal_config
    )
