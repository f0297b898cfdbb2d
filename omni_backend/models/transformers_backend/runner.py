"""Loads a stage of the transformers backend.

The steps are these:

1. `trace.py` runs the module without weights, and records its attention calls and each submodule's ops.
2. `check.py` compares a small copy of the model, with our layers in it, with transformers' plain pass.
   `check_images.py` does so for a prompt with images.
3. `model.py` and `replace.py` put our layers into the real module, and load the weights one layer at a time.
"""

import logging

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError, shown
from omni_backend.layers.causal_lm import CausalLM
from omni_backend.loading.adapters import peft_adapters_of
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.models.transformers_backend.check import check_text
from omni_backend.models.transformers_backend.check_images import check_images
from omni_backend.models.transformers_backend.image_text_runner import ImageTextRunner
from omni_backend.models.transformers_backend.images import LibraryEncoder
from omni_backend.models.transformers_backend.library import Unsupported, empty_module, read_config, takes_images
from omni_backend.models.transformers_backend.model import TransformersModel
from omni_backend.models.transformers_backend.processor import load_processor
from omni_backend.models.transformers_backend.trace import trace_module
from omni_backend.models.transformers_backend.weights import LibraryWeights
from omni_backend.ops.device import Placement
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.text_runner import TextRunner

log = logging.getLogger(__name__)

TEXT_ONLY_ADVICE = "set language_model_only to serve it without images"


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> TextRunner:
    _check_settings(config)
    try:
        return _load(checkpoint, role, placement, config)
    except Unsupported as reason:
        architecture = shown(checkpoint.architecture)
        raise StartError(f"model: the transformers backend cannot serve {architecture}: {reason}") from reason


def _check_settings(config: StageConfig) -> None:
    """Refuses the settings that need a model to run block by block, or on a part of the tokens."""
    for kind in ("pipeline", "sequence"):
        if getattr(config.parallel, kind) > 1:
            raise StartError(f"{kind}_parallel_size: the transformers backend has only tensor and expert parallelism")
    if config.cpu_offload:
        raise StartError("cpu_offload: the transformers backend runs its decoder whole, and cannot offload its blocks")


def _load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> TextRunner:
    model_config = read_config(checkpoint)
    module = empty_module(model_config, placement.dtype)
    trace = trace_module(module)
    small_copy = check_text(model_config, is_split=config.parallel.ranks > 1)

    def load_model() -> tuple[TransformersModel, ModelRunner[CausalLM]]:
        weights = LibraryWeights(open_weights(checkpoint, placement, accepts_quantized=True), module)
        model = TransformersModel(module, trace, weights, placement, has_head=not role.produces, fuses=small_copy.fuses)
        if model.eager_reason:
            log.info("steps run without graphs: %s", model.eager_reason)
        return model, ModelRunner(model, peft_adapters_of(checkpoint, model.adaptable_shapes, weights.own_name))

    if config.language_model_only or not takes_images(model_config):
        _, model_runner = load_model()
        return TextRunner(checkpoint, model_runner, role, config, takes_parts=takes_images(model_config))
    try:
        processor = load_processor(checkpoint, model_config)
        handling = check_images(small_copy, processor)
    except Unsupported as reason:
        raise Unsupported(f"{reason}; {TEXT_ONLY_ADVICE}") from reason
    model, model_runner = load_model()
    encoder = LibraryEncoder(model_config, processor, model, handling)
    return ImageTextRunner(checkpoint, model_runner, role, config, encoder=encoder, processor=processor)
