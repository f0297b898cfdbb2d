"""Reads transformers' config of a checkpoint, and builds transformers' module for it without weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from omni_backend.loading.checkpoint import Checkpoint, first_line
from omni_backend.loading.text_config import length_with_rope

DEFAULT_MODEL_LEN = 2048  # for a config that gives no length, as in vLLM
_LENGTH_NAMES = ("max_position_embeddings", "max_target_positions")  # the second is that of Whisper's decoder
_HEADS_OF_OTHER_TASKS = ("Classification", "ForQuestionAnswering", "ForMaskedLM")


class Unsupported(Exception):
    """Says why the backend cannot serve a model. The text continues "the transformers backend cannot serve it:"."""


@contextmanager
def failing_as(what: str) -> Iterator[None]:
    """Reports any other error as `Unsupported`."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:  # the library's errors share no base class
        raise Unsupported(f"{what}: {type(error).__name__}: {first_line(error)}") from error


def read_config(checkpoint: Checkpoint) -> Any:
    model_type = checkpoint.architecture
    if model_type not in CONFIG_MAPPING_NAMES:
        version = transformers.__version__
        raise Unsupported(f"transformers {version} does not have it, and a checkpoint's own code is never run")
    with failing_as("transformers cannot read its config"):
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise Unsupported("it has an encoder and a decoder")
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise Unsupported("it is neither a causal language model nor an image-text model")
    for name in config.architectures or ():
        if name.endswith(_HEADS_OF_OTHER_TASKS):
            raise Unsupported(f"{name} does not generate text")
    return config


def takes_images(config: Any) -> bool:
    """transformers lists some language models among its image-text models. Their configs have no parts."""
    return config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and bool(config.sub_configs)


def empty_module(config: Any, dtype: torch.dtype) -> Any:
    """Builds the whole model. Its parameters are on the device `meta`, and its buffers on the CPU."""
    is_image_text = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto_class: Any = AutoModelForImageTextToText if is_image_text else AutoModelForCausalLM
    with failing_as("transformers cannot build it from this config"), torch.device("meta"):
        module = auto_class.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)
    # As in `from_pretrained`, the model's initialization computes the buffers, such as RoPE's frequencies.
    for layer in module.modules():
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, torch.zeros_like(buffer, device="cpu"))
    for parameter in module.parameters():
        parameter._is_hf_initialized = True
    module.initialize_weights()
    return module.requires_grad_(False).eval()


def text_config(config: Any) -> Any:
    return config.get_text_config(decoder=True)


def use_attention(module: nn.Module, config: Any, name: str) -> None:
    """Makes the language model call the attention function of this name. A vision tower keeps its own.

    `config` is the language model's. Some layers have a copy of it, so `set_attn_implementation` would miss those.
    """
    for layer in module.modules():
        if type(getattr(layer, "config", None)) is type(config):
            layer.config._attn_implementation_internal = name  # type: ignore[union-attr]


def rope_parameters(config: Any) -> Iterator[dict[str, Any]]:
    """Yields the language model's RoPE parameters. It may have none, or some for each type of layer."""
    parameters = vars(config).get("rope_parameters") or {}
    if "rope_type" in parameters:
        yield parameters
    else:
        yield from (each for each in parameters.values() if isinstance(each, dict))


def max_model_len(config: Any) -> int:
    longest = next(filter(None, (getattr(config, name, None) for name in _LENGTH_NAMES)), DEFAULT_MODEL_LEN)
    return min((length_with_rope(longest, rope) for rope in rope_parameters(config)), default=longest)


def is_within(name: str, ancestor: str) -> bool:
    """Tells whether the module or tensor `name` is `ancestor` or a part of it."""
    return not ancestor or name == ancestor or name.startswith(f"{ancestor}.")


def join(*names: str) -> str:
    return ".".join(name for name in names if name)
