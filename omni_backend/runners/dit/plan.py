"""The plan of a request, which says what its encoder will do, and the helpers that the families make it with."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from omni_backend.config.params import MAX_SIDE, ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.runners.dit.state import DiffusionParams
from omni_backend.runners.model_cards import given_or

Size = tuple[int, int]  # the width and the height, as Pillow has them
DEFAULT_SIZE = (1024, 1024)


@dataclass(frozen=True)
class Guidance:
    prompts: tuple[str, ...]  # one for each sequence
    weights: tuple[float, ...] = (1.0,)  # of each sequence's prediction in the guided one
    embedded: float | None = None  # the scale, for a model that takes it as an input
    second_scale: float | None = None  # for a second transformer


@dataclass(frozen=True, kw_only=True)
class InputImages:
    """Holds a request's images, each at the size at which it is encoded."""

    source: Image.Image | None = None  # denoising starts from it, with as much noise as `strength` says
    strength: float = 1.0
    samples_source: bool = True  # the source's latents are a sample of the VAE's posterior, and not its mode
    source_is_reference: bool = False
    references: Sequence[Image.Image] = ()  # the output attends to their latents
    for_text_encoder: Sequence[Image.Image] = ()
    family: Any = None  # whatever else the family has read


@dataclass(frozen=True, kw_only=True)
class Plan:
    params: ImageParams
    diffusion_params: DiffusionParams
    prompts: tuple[str, ...]  # as they go to the tokenizer
    images: InputImages
    mask: Image.Image | None
    seed: int


def resized(image: Image.Image, size: Size) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)


def output_size(params: ImageParams, cell: int, default: Size = DEFAULT_SIZE) -> Size:
    """Returns the request's size, rounded down to whole tokens of `cell` pixels, as diffusers does."""
    width = _output_side("width", params.width, default[0], cell)
    height = _output_side("height", params.height, default[1], cell)
    return width, height


def _output_side(name: str, given: int | None, default: int, cell: int) -> int:
    asked = given or default
    side = asked // cell * cell
    if not cell <= side <= MAX_SIDE:
        raise invalid(name, f"would be {asked}, and must be from {cell} to {MAX_SIDE}")
    if given not in (None, side):
        warn(name, f"is {side}: this model draws multiples of {cell}")
    return side


def classifier_free_guidance(
    query: Query, field: str, scale: float, guided: bool, default_negative: str | None = None
) -> Guidance:
    """Plans `negative + scale * (prompt - negative)` if the request is `guided`, and else the prompt alone.

    `field` names the parameter that has decided this, for a warning.
    """
    assert isinstance(query.params, ImageParams)
    negative = query.params.negative_prompt
    if guided:
        negative = given_or(negative, default_negative or "")
        return Guidance(prompts=(query.prompt, negative), weights=(scale, 1 - scale))
    if negative is not None:
        warn("negative_prompt", f"has no effect with this {field}")
    return Guidance(prompts=(query.prompt,))


def check_image_count(query: Query, least: int, most: int) -> None:
    if len(query.images) < least:
        needed = "one" if least == 1 else least
        raise invalid("image", f"this model needs {needed}")
    if len(query.images) > most:
        raise invalid("image", f"there are {len(query.images)}, and this model takes {most or 'none'}")
