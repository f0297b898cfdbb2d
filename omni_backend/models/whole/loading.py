"""Builds a diffusers pipeline from its parts."""

import inspect
from typing import Any

import diffusers
from diffusers.pipelines.auto_pipeline import AUTO_TEXT2IMAGE_PIPELINES_MAPPING

from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import load_part, named_class
from omni_backend.ops.device import Placement

_NEEDED = {"prompt", "height", "width", "num_inference_steps", "num_images_per_prompt", "generator", "output_type"}
_FOREIGN = {"num_frames", "video_length", "strength", "mask_image", "control_image", "controlnet_conditioning_scale"}


def load_pipeline(checkpoint: Checkpoint, placement: Placement) -> Any:
    index = checkpoint.read_json("model_index.json")
    cls = named_class("diffusers", index.get("_class_name"), diffusers.DiffusionPipeline)
    _check_draws(cls)
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        match index.get(name):
            case [None, None] | None:
                if name in cls._optional_components:
                    arguments[name] = None
                elif parameter.default is parameter.empty:
                    raise StartError(f"model: model_index.json names no {name}, which {cls.__name__} needs")
            case [str(), _]:
                arguments[name] = load_part(checkpoint, name, placement)
            case setting:
                arguments[name] = setting
    if "scheduler" not in arguments or arguments["scheduler"].config.get("stochastic_sampling"):
        raise StartError("model: it needs a scheduler, without stochastic_sampling, which would not follow the seed")
    pipeline = cls(**arguments)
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
