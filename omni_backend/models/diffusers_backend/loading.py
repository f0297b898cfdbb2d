"""Builds a diffusers pipeline from its parts, and its siblings that edit from the same ones."""

import copy
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import diffusers
from diffusers.pipelines.auto_pipeline import (
    AUTO_IMAGE2IMAGE_PIPELINES_MAPPING,
    AUTO_INPAINT_PIPELINES_MAPPING,
    AUTO_TEXT2IMAGE_PIPELINES_MAPPING,
)

from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import load_part, named_class
from omni_backend.ops.device import Placement

# A request's kind is the last of these that it has.
TEXT = "text"
IMAGE = "image"
MASK = "mask"
_NEEDED = {"prompt", "height", "width", "num_inference_steps", "num_images_per_prompt", "generator", "output_type"}
_FOREIGN = {"num_frames", "video_length", "strength", "mask_image", "control_image", "controlnet_conditioning_scale"}
_INPAINTING_CHANNELS = 9  # the latents, the mask, and the latents of what is kept


def load_pipeline(checkpoint: Checkpoint, placement: Placement) -> Any:
    """Only that of the class which the checkpoint names."""
    index = checkpoint.read_json("model_index.json")
    cls = named_class("diffusers", index.get("_class_name"), diffusers.DiffusionPipeline)
    return _build(cls, index, lambda name: load_part(checkpoint, name, placement))


def load_pipelines(checkpoint: Checkpoint, placement: Placement, safety_checker: bool = True) -> dict[str, Any]:
    """For each of TEXT, IMAGE and MASK that the checkpoint can start from."""
    index = checkpoint.read_json("model_index.json")
    if not safety_checker:
        index |= {"safety_checker": None, "requires_safety_checker": False}
    classes = _classes(named_class("diffusers", index.get("_class_name"), diffusers.DiffusionPipeline))
    part = cache(lambda name: load_part(checkpoint, name, placement))
    if MASK in classes and (unet := part("unet")) and unet.config.in_channels == _INPAINTING_CHANNELS:
        classes = {MASK: classes[MASK]}
    pipelines = {kind: _build(cls, index, part) for kind, cls in classes.items()}
    return {kind: each for kind, each in pipelines.items() if kind == TEXT or _can_edit(each)}


def _can_edit(pipeline: Any) -> bool:
    """Not every scheduler can add noise to an image. DeepFloyd IF and Kandinsky 2 have no processor to scale it."""
    noises = "strength" in inspect.signature(pipeline.__call__).parameters
    method = "add_noise" if hasattr(pipeline, "unet") else "scale_noise"
    return hasattr(pipeline, "image_processor") and (not noises or hasattr(pipeline.scheduler, method))


def _classes(cls: Any) -> dict[str, Any]:
    for name, drawing in AUTO_TEXT2IMAGE_PIPELINES_MAPPING.items():
        image = AUTO_IMAGE2IMAGE_PIPELINES_MAPPING.get(name)
        mask = AUTO_INPAINT_PIPELINES_MAPPING.get(name)
        if cls in (drawing, mask):
            _check_draws(drawing)
            return {kind: each for kind, each in {TEXT: drawing, IMAGE: image, MASK: mask}.items() if each}
    _check_draws(cls)
    return {TEXT: cls}


def _build(cls: Any, index: dict[str, Any], part: Callable[[str], Any]) -> Any:
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        match index.get(name):
            case [None, None] | None:
                if name in cls._optional_components:
                    arguments[name] = None
                elif parameter.default is parameter.empty:
                    raise StartError(f"model: model_index.json names no {name}, which {cls.__name__} needs")
            case [str(), _]:
                arguments[name] = part(name)
            case setting:
                arguments[name] = setting
    if "scheduler" not in arguments or arguments["scheduler"].config.get("stochastic_sampling"):
        raise StartError("model: it needs a scheduler, without stochastic_sampling, which would not follow the seed")
    pipeline = cls(**arguments | {"scheduler": copy.deepcopy(arguments["scheduler"])})  # some classes change it
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _check_draws(cls: Any) -> None:
    parameters = inspect.signature(cls.__call__).parameters
    takes = parameters.keys()
    required = {name for name, each in parameters.items() if each.default is each.empty} - {"self", "kwargs"}
    edits = "image" in takes and cls not in AUTO_TEXT2IMAGE_PIPELINES_MAPPING.values()
    if _NEEDED - takes or _FOREIGN & takes or required - _NEEDED or edits or cls.__name__.endswith("PriorPipeline"):
        raise StartError(f"model: {cls.__name__} is not a text-to-image pipeline")
    if not {"callback_on_step_end", "callback"} & takes:
        raise StartError(f"model: {cls.__name__} does not report its steps, so it could not be cancelled")
