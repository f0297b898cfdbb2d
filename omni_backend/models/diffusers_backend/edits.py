"""Reads the images that an edit starts from or refers to, and counts the steps that its strength leaves."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from PIL import Image

from omni_backend.config.params import MAX_SIDE, ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.loading.checkpoint import first_line
from omni_backend.media.images import edit_size, read_image, read_mask


def starting_images(
    pipeline: Any, query: Query, size: Mapping[str, int], multiple: int, usual_pixels: int
) -> dict[str, Image.Image]:
    """Returns the pipeline's arguments `image` and `mask_image`, scaled as it would scale them.

    A side that `size` lacks follows from the image's.
    """

    def scale(image: Image.Image) -> tuple[Image.Image, tuple[int, int]]:
        width, height = edit_size(image, usual_pixels)
        sides = {"height": height // multiple * multiple, "width": width // multiple * multiple}
        sides.update(size)
        if not all(0 < side <= MAX_SIDE for side in sides.values()):
            cause = f"is {image.width}x{image.height}, and a side must be from {multiple} to {MAX_SIDE}"
            raise invalid("image[0]", f"{cause}; give height and width")
        return pipeline.image_processor.resize(image, **sides), image.size

    params = query.params
    assert isinstance(params, ImageParams)
    _refuse_several(query.images)
    image, (width, height) = read_image(0, query.images[0], scale)
    if image.size != (width, height) and not (params.height or params.width):
        warn("image[0]", f"is {width}x{height}, and was scaled to {image.width}x{image.height}")
    arguments = {"image": image}
    if query.mask is not None:
        arguments["mask_image"] = read_mask(query.mask, image.size)
    return arguments


def check_references(pipeline: Any, files: Sequence[bytes]) -> None:
    """Refuses reference images that the pipeline cannot take.

    FLUX.2 takes several, and its processor checks each. Kontext would take several for a batch, so it gets only one.
    """
    takes_several = hasattr(getattr(pipeline, "image_processor", None), "check_image_input")

    def check(index: int, image: Image.Image) -> None:
        if not takes_several:
            return
        try:
            pipeline.image_processor.check_image_input(image)
        except ValueError as error:
            raise invalid(f"image[{index}]", first_line(error)) from None

    if not takes_several:
        _refuse_several(files)
    for index, file in enumerate(files):
        read_image(index, file, partial(check, index))


def steps_left(pipeline: Any, steps: int, strength: float) -> int:
    """Returns how many denoising steps an edit of this strength runs."""
    is_lcm = "original_inference_steps" in inspect.signature(pipeline.__call__).parameters
    if is_lcm:  # LCM runs all steps, and makes them smaller
        try:
            copy.deepcopy(pipeline.scheduler).set_timesteps(steps, strength=strength)
        except ValueError:
            raise invalid("strength", f"{strength:g} is too little for {steps} steps") from None
        return steps
    if hasattr(pipeline, "get_timesteps"):
        # The classes round in different ways, so each class's own method counts, on a stand-in for the pipeline.
        stand_in = SimpleNamespace(scheduler=SimpleNamespace(timesteps=[], order=1))
        _, left = type(pipeline).get_timesteps(stand_in, steps, strength, None)
    else:  # a modular pipeline, whose blocks round down for a UNet and up for a transformer
        left = int(steps * strength) if hasattr(pipeline, "unet") else steps - int(steps - steps * strength)
    if left < 1:
        raise invalid("strength", f"{strength:g} leaves none of the {steps} steps; raise it, or num_inference_steps")
    return left


def _refuse_several(files: Sequence[bytes]) -> None:
    if len(files) > 1:
        raise invalid("image", f"this model takes one, not {len(files)}")
