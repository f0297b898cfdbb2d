"""Loads the parts of a diffusers pipeline one by one.

The pipeline's own `from_pretrained` would import any module that a checkpoint names, and only warn of missing weights.
"""

from importlib import import_module
from pathlib import Path
from typing import Any

import diffusers
import transformers
from diffusers.guiders import BaseGuidance

from omni_backend.errors import StartError, shown
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.fp8 import SCALE_NAMES
from omni_backend.loading.pretrained import Prepare, load_pretrained, stem_of
from omni_backend.loading.weights import Weights, open_weights
from omni_backend.ops.device import Placement

_MODELS = (diffusers.ModelMixin, transformers.PreTrainedModel)
_PARTS = (
    *_MODELS,
    diffusers.SchedulerMixin,
    BaseGuidance,
    transformers.PreTrainedTokenizerBase,
    transformers.ImageProcessingMixin,
    transformers.ProcessorMixin,
)
_SCALE_NAMES = (*SCALE_NAMES, "scale_weight")  # the last is ComfyUI's
_RENAMED = {"CLIPFeatureExtractor": "CLIPImageProcessor"}  # Stable Diffusion 1 names a class that is gone


def named_class(library: str, name: object, *bases: type) -> Any:
    """Returns the class that model_index.json names, if it is installed and has one of these bases.

    `library` may also be one of diffusers' pipeline packages, where the safety checkers are.
    """
    if library in ("diffusers", "transformers"):
        module = import_module(library)
    else:
        module = getattr(diffusers.pipelines, library, None)  # type: ignore[assignment]
    found = getattr(module, _RENAMED.get(str(name), str(name)), None)
    if not (isinstance(found, type) and issubclass(found, bases)):
        raise StartError(
            f"model: model_index.json names {shown(name)} of {shown(library)}; only the installed pipelines, models, "
            "schedulers, tokenizers and processors of diffusers and transformers are loaded"
        )
    return found


def load_part(
    checkpoint: Checkpoint,
    name: str,
    placement: Placement,
    prepare: Prepare | None = None,
    channels_last: tuple[type, ...] = (),
) -> Any:
    """Loads a model, a scheduler, a tokenizer or a processor. Returns None if model_index.json names no such part.

    A model goes through `prepare`, as in `load_pretrained`. It gets the layout `channels_last` if its class is there.
    """
    match checkpoint.pipeline_index().get(name):
        case [str(library), kind]:
            cls = named_class(library, kind, *_PARTS)
        case _:
            return None
    checkpoint, name = checkpoint.locate_part(name)
    folder = checkpoint.folder / name
    if not folder.is_dir():
        raise StartError(f"model: {checkpoint.folder} has no folder {name}")
    if not issubclass(cls, _MODELS):
        return cls.from_pretrained(folder, trust_remote_code=False)
    # Each of these would have transformers read other files than those that are checked here.
    config = checkpoint.read_json(str(Path(name, "config.json")))
    if config.get("transformers_weights") or (folder / "adapter_config.json").exists():
        raise StartError(f"model: {folder} has an adapter or names its own weights file, which is not supported")
    weights = open_weights(checkpoint, placement, name, stem_of(cls))  # refuses files that are absent or outside
    _refuse_undeclared_quantization(weights, folder)
    is_channels_last = issubclass(cls, channels_last)
    return load_pretrained(cls, checkpoint, name, placement.device, placement.dtype, prepare, is_channels_last)


def _refuse_undeclared_quantization(weights: Weights, folder: Path) -> None:
    """Refuses quantized weights that the config does not mention. The libraries would load them without their scales.

    Weights in fp8 that have no scales are only rounded, and load as they are.
    """
    for name in weights.names:
        layer, _, kind = name.rpartition(".")
        if kind != "weight":
            continue
        weight = weights.tensor(name)
        is_scaled_fp8 = weight.itemsize == 1 and any(weights.has(f"{layer}.{scale}") for scale in _SCALE_NAMES)
        if is_scaled_fp8 or not weight.is_floating_point():
            raise StartError(
                f"model: {shown(name)} in {folder} is quantized to {weight.dtype}; use the plain checkpoint, and set "
                "quantization"
            )


def load_pruned(checkpoint: Checkpoint, name: str, placement: Placement, prune: Prepare) -> Any:
    """Loads a model that must be there, without what `prune` takes out."""
    model = load_part(checkpoint, name, placement, prune)
    if model is None:
        raise StartError(f"model: model_index.json names no {name}")
    return model
