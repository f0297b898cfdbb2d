"""Chooses the pipeline classes that serve a checkpoint, and refuses those that need inputs which no request has."""

import inspect
from collections.abc import Collection
from typing import Any

import diffusers
from diffusers.pipelines.auto_pipeline import (
    AUTO_IMAGE2IMAGE_PIPELINES_MAPPING,
    AUTO_INPAINT_PIPELINES_MAPPING,
    AUTO_TEXT2IMAGE_PIPELINES_MAPPING,
)

from omni_backend.errors import StartError
from omni_backend.models.diffusers_backend.video_options import FRAMES_ARGUMENTS

# The kinds of pipeline, by their input. A request goes to the last of these that it has.
TEXT = "text"
IMAGE = "image"
MASK = "mask"
# The call of every pipeline that we serve takes these arguments.
USUAL_ARGUMENTS = {"prompt", "height", "width", "num_inference_steps", "generator", "output_type"}
# A pipeline that takes one of these edits or is controlled, and does not generate from a prompt.
_NOT_FOR_IMAGES = {"strength", "mask_image", "control_image", "controlnet_conditioning_scale"}
_NOT_FOR_VIDEOS = _NOT_FOR_IMAGES | {"video", "control_video", "conditioning_frames"}
# These text-to-video checkpoints can also start from an image, with the same weights.
_IMAGE_TO_VIDEO = {"LTXPipeline": "LTXImageToVideoPipeline", "LTX2Pipeline": "LTX2ImageToVideoPipeline"}


def image_classes(cls: Any) -> dict[str, Any]:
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


def video_classes(cls: Any) -> dict[str, Any]:
    takes, required = _arguments(cls)
    check_kind(cls.__name__, takes, video=True)
    if cls.__name__ == "AllegroPipeline":
        raise StartError(
            "model: Allegro is not supported, since its VAE leaves blank what its fixed tiles do not cover"
        )
    if not takes >= USUAL_ARGUMENTS or not required <= USUAL_ARGUMENTS | {"image"} or takes & _NOT_FOR_VIDEOS:
        raise StartError(f"model: {cls.__name__} is not a text-to-video or image-to-video pipeline")
    if "image" in required or cls.__name__ in _IMAGE_TO_VIDEO.values():
        return {IMAGE: cls}
    if cls.__name__ in _IMAGE_TO_VIDEO:
        return {TEXT: cls, IMAGE: getattr(diffusers, _IMAGE_TO_VIDEO[cls.__name__])}
    return {TEXT: cls, IMAGE: cls} if "image" in takes else {TEXT: cls}


def check_kind(name: str, takes: Collection[str], video: bool) -> None:
    """Refuses a video model in the image pipeline, and the reverse. `takes` are the arguments of its call."""
    makes_videos = any(argument in takes for argument in FRAMES_ARGUMENTS)
    if makes_videos and not video:
        raise StartError(f"model: {name} is not a text-to-image pipeline; it belongs in the video pipeline")
    if video and not makes_videos:
        raise StartError(f"model: {name} makes no videos; it belongs in the image pipeline")


def _check_text_to_image(cls: Any) -> None:
    takes, required = _arguments(cls)
    check_kind(cls.__name__, takes, video=False)
    needed = USUAL_ARGUMENTS | {"num_images_per_prompt"}
    has_usual_arguments = takes >= needed and required <= needed and _NOT_FOR_IMAGES.isdisjoint(takes)
    only_edits = "image" in takes and cls not in AUTO_TEXT2IMAGE_PIPELINES_MAPPING.values()
    if not has_usual_arguments or only_edits or cls.__name__.endswith("PriorPipeline"):
        raise StartError(f"model: {cls.__name__} is not a text-to-image pipeline")


def _arguments(cls: Any) -> tuple[set[str], set[str]]:
    """Returns the arguments of a class's call, and those among them that have no default."""
    parameters = inspect.signature(cls.__call__).parameters
    required = {name for name, each in parameters.items() if each.default is each.empty}
    return set(parameters), required - {"self", "kwargs"}
