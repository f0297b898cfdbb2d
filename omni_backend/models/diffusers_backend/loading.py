"""Builds a checkpoint's pipelines: the one that generates from text, and those that start from an image."""

import copy
import inspect
from typing import Any

import diffusers

from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import named_class
from omni_backend.models.diffusers_backend.classes import MASK, TEXT, image_classes, video_classes
from omni_backend.models.diffusers_backend.modular import modular_pipelines
from omni_backend.models.diffusers_backend.options import call_defaults
from omni_backend.models.diffusers_backend.parts import Parts

_INPAINTING_CHANNELS = 9  # the latents, the mask, and the latents of what is kept


def load_pipelines(checkpoint: Checkpoint, parts: Parts, video: bool, safety_checker: bool) -> dict[str, Any]:
    """Builds a pipeline for each of TEXT, IMAGE and MASK that the checkpoint can start from. They share `parts`."""
    index = checkpoint.pipeline_index()
    if not safety_checker:
        index |= {"safety_checker": None, "requires_safety_checker": False}
    if checkpoint.architecture.startswith("LTX2"):
        # These only rewrite a prompt, which no request asks for, and the processor needs torchvision.
        index |= {"prompt_enhancer": None, "processor": None}
    if checkpoint.is_modular:
        pipelines = modular_pipelines(index, parts, video)
    else:
        cls = named_class("diffusers", index.get("_class_name"), diffusers.DiffusionPipeline)
        classes = video_classes(cls) if video else image_classes(cls)
        pipelines = {kind: _build(each, index, parts) for kind, each in classes.items()}
    if any(getattr(pipeline, "scheduler", None) is None for pipeline in pipelines.values()):
        raise StartError(f"model: {checkpoint.architecture} has no scheduler, so its steps cannot be told apart")
    unet = getattr(pipelines.get(MASK), "unet", None)
    if unet and unet.config.in_channels == _INPAINTING_CHANNELS:
        pipelines = {MASK: pipelines[MASK]}
    return {kind: pipeline for kind, pipeline in pipelines.items() if kind == TEXT or video or _can_edit(pipeline)}


def _can_edit(pipeline: Any) -> bool:
    if not hasattr(pipeline, "image_processor"):  # DeepFloyd IF and Kandinsky 2 have none to scale an image with
        return False
    if "strength" not in call_defaults(pipeline):
        return True
    # The pipeline adds noise to the image, which not every scheduler can do.
    method = "add_noise" if hasattr(pipeline, "unet") else "scale_noise"
    return hasattr(pipeline.scheduler, method)


def _build(cls: Any, index: dict[str, Any], parts: Parts) -> Any:
    arguments: dict[str, Any] = {}
    for name, parameter in inspect.signature(cls).parameters.items():
        match index.get(name):
            case [None, None] | None:
                if name in cls._optional_components:
                    arguments[name] = None
                elif parameter.default is parameter.empty:
                    raise StartError(f"model: model_index.json names no {name}, which {cls.__name__} needs")
            case [str(), _]:
                arguments[name] = parts.get(name)
            case setting:
                arguments[name] = setting
    if "scheduler" in arguments:
        arguments["scheduler"] = copy.deepcopy(arguments["scheduler"])  # some classes change it as they are built
    pipeline = cls(**arguments)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
