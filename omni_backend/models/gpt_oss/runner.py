"""Loads a stage that generates text with gpt-oss. Its chat format is handled in `text/harmony.py`."""

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.layers.causal_lm import CausalLM
from omni_backend.loading.adapters import peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import read_causal_config
from omni_backend.loading.weights import open_weights
from omni_backend.models.gpt_oss.model import GptOssForCausalLM
from omni_backend.ops.device import Placement
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.text_runner import TextRunner


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> TextRunner:
    model_config = read_causal_config(checkpoint)
    weights = open_weights(checkpoint, placement, accepts_quantized=True, own_format="mxfp4")
    model: CausalLM = GptOssForCausalLM(model_config, weights, placement, "model", has_head=not role.produces)
    adapters = peft_adapters(checkpoint, weights, adaptable=rf"model\.{model.adaptable}")
    return TextRunner(checkpoint, ModelRunner(model, adapters), role, config)
