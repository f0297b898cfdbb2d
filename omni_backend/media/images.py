"""Image files, in and out."""

import io
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from omni_backend.errors import Code, RequestError, invalid
from omni_backend.media.inputs import read_once

T = TypeVar("T")

MAX_PIXELS = 50_000_000
MAX_ASPECT_RATIO = 64


def read_image(index: int, file: bytes, scale: Callable[[Image.Image], T]) -> T:
    """Of a request's images. It is decoded and scaled once for all outputs, so what this gives must stay unchanged."""
    return read_once((index, file), lambda: scale(decode_image(f"image[{index}]", file)))


def read_mask(file: bytes, size: tuple[int, int]) -> Image.Image:
    """In grey, scaled to `size`, and white where the image is drawn anew."""
    return read_once("mask", lambda: _decoded("mask", file, _as_mask).resize(size, Image.Resampling.LANCZOS))


def decode_image(field: str, file: bytes) -> Image.Image:
    """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
    return _decoded(field, file, _on_white)


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _as_mask(image: Image.Image) -> Image.Image:
    """What is transparent, or else what is white. Painting programs save an opaque alpha beside black and white."""
    holes = ImageOps.invert(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
    return holes if holes and holes.getbbox() else image.convert("L")


def _decoded(field: str, file: bytes, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    try:
        image: Image.Image = Image.open(io.BytesIO(file), formats=("PNG", "JPEG", "WEBP"))
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise invalid(field, f"is {width}x{height}, and the limit is {MAX_PIXELS} pixels")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise invalid(field, f"is {width}x{height}, and one side may be at most {MAX_ASPECT_RATIO} times the other")
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return convert(image)
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise invalid(field, "is not a PNG, JPEG or WebP file") from None
    except Image.DecompressionBombError:
        raise invalid(field, f"has more than the limit of {MAX_PIXELS} pixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise invalid(field, f"is corrupt: {error}") from None


def as_bytes(pixels: Tensor) -> NDArray[np.uint8]:
    return (pixels.float() * 0.5 + 0.5).clamp(0, 1).mul(255).round().byte().permute(1, 2, 0).cpu().numpy()


def check_finite(pixels: Tensor) -> None:
    if not pixels.isfinite().all():
        raise RequestError(Code.INTERNAL, "the image is not finite; try dtype float32 or a lower guidance_scale")


def encode_image(pixels: Tensor, file_format: str) -> bytes:
    """`pixels` is [3, height, width], from -1 to 1."""
    check_finite(pixels)
    file = io.BytesIO()
    Image.fromarray(as_bytes(pixels)).save(file, file_format, quality=95, compress_level=1)
    return file.getvalue()
