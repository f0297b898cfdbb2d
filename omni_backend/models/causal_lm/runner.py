"""Loads a stage that generates text with one of this folder's models."""

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.causal_lm.llama import LlamaForCausalLM
from omni_backend.models.causal_lm.mistral import MistralForCausalLM, MixtralForCausalLM
from omni_backend.models.causal_lm.phi3 import Phi3ForCausalLM
from omni_backend.models.causal_lm.qwen import Qwen2ForCausalLM, Qwen3ForCausalLM, Qwen3MoeForCausalLM
from omni_backend.ops.device import Placement
from omni_backend.runners.text_runner import TextRunner, load_text_runner

MODELS: dict[str, type[LlamaForCausalLM]] = {  # by the config's model_type
    "llama": LlamaForCausalLM,
    "mistral": MistralForCausalLM,
    "mixtral": MixtralForCausalLM,
    "phi3": Phi3ForCausalLM,
    "qwen2": Qwen2ForCausalLM,
    "qwen3": Qwen3ForCausalLM,
    "qwen3_moe": Qwen3MoeForCausalLM,
}


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> TextRunner:
    return load_text_runner(MODELS[checkpoint.architecture], checkpoint, role, placement, config)
