"""The images that an edit starts from or refers to, and the steps that its strength leaves."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from PIL import Image

from omni_backend.config.params import MAX_SIDE
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.loading.checkpoint import first_line
from omni_backend.media.images import edit_size, read_image, read_mask


def starting_images(
    pipeline: Any, query: Query, size: Mapping[str, int], multiple: int, usual_pixels: int
) -> dict[str, Image.Image]:
    """Scaled as the pipeline would scale them. A side that `size` lacks is the image's."""

    def scale(image: Image.Image) -> tuple[Image.Image, tuple[int, int]]:
        width, height = edit_size(image, usual_pixels)
        own = {"height": height // multiple * multiple, "width": width // multiple * multiple}
        sides = own | dict(size)
        if not all(0 < side <= MAX_SIDE for side in sides.values()):
            cause = f"is {image.width}x{image.height}, and a side must be from {multiple} to {MAX_SIDE}"
            raise invalid("image[0]", f"{cause}; give height and width")
        return pipeline.image_processor.resize(image, **sides), image.size

    _check_one(query.images)
    image, (width, height) = read_image(0, query.images[0], scale)
    if image.size != (width, height) and not (getattr(query.params, "height", 0) or getattr(query.params, "width", 0)):
        warn("image[0]", f"is {width}x{height}, and was scaled to {image.width}x{image.height}")
    return {"image": image} | ({} if query.mask is None else {"mask_image": read_mask(query.mask, image.size)})


def check_references(pipeline: Any, files: Sequence[bytes]) -> None:
    """FLUX.2's processor checks each of several. Kontext would take several for a batch."""

    def check(index: int, image: Image.Image) -> None:
        try:
            if several:
                pipeline.image_processor.check_image_input(image)
        except ValueError as error:
            raise invalid(f"image[{index}]", first_line(error)) from None

    if not (several := hasattr(pipeline.image_processor, "check_image_input")):
        _check_one(files)
    for index, file in enumerate(files):
        read_image(index, file, partial(check, index))


def steps_left(pipeline: Any, steps: int, strength: float) -> int:
    if "original_inference_steps" in inspect.signature(pipeline.__call__).parameters:  # LCM takes all, but smaller
        try:
            copy.deepcopy(pipeline.scheduler).set_timesteps(steps, strength=strength)
        except ValueError:
            raise invalid("strength", f"{strength:g} is too little for {steps} steps") from None
        return steps
    blank = SimpleNamespace(scheduler=SimpleNamespace(timesteps=[], order=1))  # the classes round in different ways
    left: int = type(pipeline).get_timesteps(blank, steps, strength, None)[1]
    if left < 1:
        raise invalid("strength", f"{strength:g} leaves none of the {steps} steps; raise it, or num_inference_steps")
    return left


def _check_one(files: Sequence[bytes]) -> None:
    if len(files) > 1:
        raise invalid("image", f"this model takes one, not {len(files)}")
