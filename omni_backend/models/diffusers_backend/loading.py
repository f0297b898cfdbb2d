"""Builds a checkpoint's text-to-image pipeline, and the pipelines that edit images with the same parts."""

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

# The kinds of pipeline, by their input. A request goes to the last of these that it has.
TEXT = "text"
IMAGE = "image"
MASK = "mask"
# A text-to-image pipeline's call takes all of the first arguments, and none of the second.
_NEEDED = {"prompt", "height", "width", "num_inference_steps", "num_images_per_prompt", "generator", "output_type"}
_FOREIGN = {"num_frames", "video_length", "strength", "mask_image", "control_image", "controlnet_conditioning_scale"}
_INPAINTING_CHANNELS = 9  # the latents, the mask, and the latents of what is kept


def load_pipelines(checkpoint: Checkpoint, placement: Placement, safety_checker: bool = True) -> dict[str, Any]:
    """Builds a pipeline for each of TEXT, IMAGE and MASK that the checkpoint can start from."""
    index = checkpoint.read_json("model_index.json")
    if not safety_checker:
        index |= {"safety_checker": None, "requires_safety_checker": False}
    classes = _classes_by_kind(named_class("diffusers", index.get("_class_name"), diffusers.DiffusionPipeline))
    part = cache(lambda name: load_part(checkpoint, name, placement))
    unet = part("unet") if MASK in classes else None
    if unet and unet.config.in_channels == _INPAINTING_CHANNELS:
        classes = {MASK: classes[MASK]}
    pipelines = {kind: _build(cls, index, part) for kind, cls in classes.items()}
    return {kind: pipeline for kind, pipeline in pipelines.items() if kind == TEXT or _can_edit(pipeline)}


def _can_edit(pipeline: Any) -> bool:
    if not hasattr(pipeline, "image_processor"):  # DeepFloyd IF and Kandinsky 2 have none to scale an image with
        return False
    if "strength" not in inspect.signature(pipeline.__call__).parameters:
        return True
    # The pipeline adds noise to the image, which not every scheduler can do.
    method = "add_noise" if hasattr(pipeline, "unet") else "scale_noise"
    return hasattr(pipeline.scheduler, method)


def _classes_by_kind(cls: Any) -> dict[str, Any]:
    """Returns the classes that diffusers' auto pipelines choose for a checkpoint of this class."""
    for name, text_to_image in AUTO_TEXT2IMAGE_PIPELINES_MAPPING.items():
        classes = {
            TEXT: text_to_image,
            IMAGE: AUTO_IMAGE2IMAGE_PIPELINES_MAPPING.get(name),
            MASK: AUTO_INPAINT_PIPELINES_MAPPING.get(name),
        }
        if cls in (classes[TEXT], classes[MASK]):
            _check_text_to_image(text_to_image)
            return {kind: each for kind, each in classes.items() if each}
    _check_text_to_image(cls)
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
    arguments["scheduler"] = copy.deepcopy(arguments["scheduler"])  # some classes change it as they are built
    pipeline = cls(**arguments)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def _check_text_to_image(cls: Any) -> None:
    parameters = inspect.signature(cls.__call__).parameters
    takes = parameters.keys()
    required = {name for name, each in parameters.items() if each.default is each.empty} - {"self", "kwargs"}
    has_usual_arguments = takes >= _NEEDED and required <= _NEEDED and _FOREIGN.isdisjoint(takes)
    only_edits = "image" in takes and cls not in AUTO_TEXT2IMAGE_PIPELINES_MAPPING.values()
    if not has_usual_arguments or only_edits or cls.__name__.endswith("PriorPipeline"):
        raise StartError(f"model: {cls.__name__} is not a text-to-image pipeline")
    if not {"callback_on_step_end", "callback"} & takes:
        raise StartError(f"model: {cls.__name__} does not report its steps, so it could not be cancelled")
