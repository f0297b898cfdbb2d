"""Reads a language model's settings from transformers' configs."""

from typing import Any

import torch
from torch.nn import functional as F
from transformers import AutoConfig, GenerationConfig
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from omni_backend.errors import StartError
from omni_backend.layers.rotary import RotaryEmbedding
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.ops.plain import Activation, gelu_tanh

# The kernels know these by identity, and would not recognize transformers' modules for them.
_KERNEL_ACTIVATIONS: dict[str, Activation] = {"silu": F.silu, "relu": F.relu, "gelu_pytorch_tanh": gelu_tanh}


def read_causal_config(checkpoint: Checkpoint) -> Any:
    """Returns the config of a checkpoint that holds only a language model."""
    _refuse_bidirectional(checkpoint)
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if not all(name.endswith("ForCausalLM") for name in config.architectures or ()):
        raise StartError(f"model: {config.architectures} is not a causal language model")
    return config


def read_text_config(checkpoint: Checkpoint, whole: Any) -> Any:
    """Returns the language model's part of a multimodal config. Either of the two may tie the embeddings."""
    _refuse_bidirectional(checkpoint)
    text = whole.get_text_config()
    text.tie_word_embeddings = whole.tie_word_embeddings or getattr(text, "tie_word_embeddings", False)
    return text


def configured_eos(checkpoint: Checkpoint, config: Any) -> list[int | None]:
    """Returns the tokens that end an answer. Those in generation_config.json replace the config's."""
    eos = getattr(config, "eos_token_id", None)  # not every config class has a default
    if (checkpoint.folder / "generation_config.json").exists():
        eos = GenerationConfig.from_pretrained(checkpoint.folder).eos_token_id
    return eos if isinstance(eos, list) else [eos]


def activation_named(name: str) -> Activation:
    if name in _KERNEL_ACTIVATIONS:
        return _KERNEL_ACTIVATIONS[name]
    if name not in ACT2FN:
        raise StartError(f"model: transformers does not know its hidden_act, {name!r}")
    return ACT2FN[name]


def rotary_embedding(
    config: Any,
    rotary_dim: int,
    device: torch.device,
    mrope_section: tuple[int, ...] = (),
    layer_type: str | None = None,
) -> RotaryEmbedding:
    """Returns the RoPE that `config.rope_parameters` describes, with transformers' frequencies for a scaled one.

    A config that has parameters for each type of layer needs the `layer_type`.
    """
    rope = _rope_parameters(config, layer_type)
    if rope["rope_type"] == "default":
        frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotary_dim, 2).float() / rotary_dim)
        scale = 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=layer_type)
    return RotaryEmbedding(frequencies, device, scale, mrope_section)


def max_model_len(config: Any, layer_type: str | None = None) -> int:
    return length_with_rope(config.max_position_embeddings, _rope_parameters(config, layer_type))


def length_with_rope(longest: int, rope: Any) -> int:
    """Returns the longest sequence that can be served, from the config's `max_position_embeddings` and its RoPE."""
    if rope["rope_type"] == "longrope":
        # Beyond this length transformers switches every position to other frequencies, and with them
        # the keys that are already in the pages. Dynamic RoPE does so beyond max_position_embeddings.
        return int(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "yarn" and rope.get("factor"):  # model cards tell users to add only this
        return max(longest, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return int(longest)


def _rope_parameters(config: Any, layer_type: str | None) -> Any:
    return config.rope_parameters if layer_type is None else config.rope_parameters[layer_type]


def _refuse_bidirectional(checkpoint: Checkpoint) -> None:
    settings = checkpoint.read_json("config.json")
    for part in (settings, settings.get("text_config") or {}):
        if part.get("is_causal") is False or part.get("use_bidirectional_attention"):
            raise StartError("model: its tokens attend both ways, which paged attention would get wrong")
