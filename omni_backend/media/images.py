"""Decodes and encodes image files."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from imagecodecs import PNG, png_encode
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from omni_backend.config.query import Query
from omni_backend.errors import Code, RequestError, invalid, warn
from omni_backend.media.inputs import read_once

if TYPE_CHECKING:  # A function's worker uses this module, and has no torch.
    from torch import Tensor

T = TypeVar("T")

# Pillow reads the size of these from a header, before it decodes anything. Left out are the formats that it hands to
# another program (EPS), and those that wrap a second file of any size (ICO, ICNS, BLP, IPTC).
FORMATS = (
    "PNG",
    "JPEG",
    "WEBP",
    "GIF",
    "AVIF",
    "BMP",
    "TIFF",
    "JPEG2000",
    "PPM",
    "QOI",
    "PSD",
    "PCX",
    "DDS",
    "SGI",
    "SUN",
    "TGA",
)
MAX_PIXELS = 70_000_000  # the limit on a decoded image, which allows a phone's 64 megapixels
MAX_JPEG_PIXELS = 4 * MAX_PIXELS  # a larger JPEG is decoded at half its width and height. Phones reach 200 megapixels.
MAX_PIXELS_IN_PYTHON = 2048 * 2048  # some decoders are written in Python, and take a second for each megapixel
MAX_ASPECT_RATIO = 64
HALF_OPAQUE = 128
_SAVED_MODES = ("1", "L", "LA", "P", "RGB", "RGBA")  # Any other image is converted to RGB before it is saved.
# An edit's size defaults to its input image's. A larger input is scaled down, since models are trained far below this.
MAX_UNSCALED_PIXELS = 2048 * 2048

Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS  # Pillow's own limit would refuse a phone's photo before ours is checked


def read_image(index: int, file: bytes, scale: Callable[[Image.Image], T]) -> T:
    """Decodes and scales a request's image once for all its outputs, so the result must not be modified."""
    return read_once((index, file), lambda: scale(decode_image(f"image[{index}]", file)))


def read_mask(file: bytes, size: tuple[int, int]) -> Image.Image:
    """Returns the mask in greyscale, scaled to `size`. It is white where the image is to change."""
    return read_once("mask", lambda: _decoded("mask", file, _as_mask).resize(size, Image.Resampling.LANCZOS))


def decode_image(field: str, file: bytes) -> Image.Image:
    """Decodes an image as a viewer shows it: upright, in RGB, and on white where it is transparent."""
    return _decoded(field, file, _on_white)


def with_hole_as_mask(query: Query) -> Query:
    """Uses the first image's transparent area as the mask, as OpenAI does, if the request has no mask."""
    if not query.images or query.mask is not None:
        return query
    if read_once("hole", lambda: _has_hole("image[0]", query.images[0])):
        return replace(query, mask=query.images[0])
    return query


def edit_size(image: Image.Image, usual_pixels: int) -> tuple[int, int]:
    """Returns the default size of an edit.

    That is the image's own size, but a very large image is scaled to an area of `usual_pixels`.
    """
    pixels = image.width * image.height
    if pixels <= MAX_UNSCALED_PIXELS:
        return image.size
    scale = math.sqrt(usual_pixels / pixels)
    return round(image.width * scale), round(image.height * scale)


def _has_hole(field: str, file: bytes) -> bool:
    with _refusing_bad_files(field):
        image = _open(field, file)
        if not image.has_transparency_data:
            return False
        pixels_by_alpha = image.convert("RGBA").getchannel("A").histogram()
    return any(pixels_by_alpha[:HALF_OPAQUE])


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _as_mask(image: Image.Image) -> Image.Image:
    """Returns a mask of the transparent pixels, or of the white ones if no pixel is transparent.

    An alpha channel alone does not decide that, since image editors save black-and-white masks with an opaque one.
    """
    holes = ImageOps.invert(image.convert("RGBA").getchannel("A")) if image.has_transparency_data else None
    return holes if holes and holes.getbbox() else image.convert("L")


def _decoded(field: str, file: bytes, convert: Callable[[Image.Image], Image.Image]) -> Image.Image:
    with _refusing_bad_files(field):
        image = _open(field, file)
        # The further frames of a phone's JPEG are a depth or gain map, and those of a PSD are its layers.
        if image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False):
            warn(field, "has several frames, and only the first is read")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return convert(_in_eight_bits(field, image))


def _open(field: str, file: bytes) -> ImageFile.ImageFile:
    """Reads the file's header, and checks its size. No pixel is decoded yet."""
    image = Image.open(io.BytesIO(file), formats=FORMATS)
    width, height = image.size
    limit = _pixel_limit(image)
    if width * height > limit:
        raise invalid(field, f"is {width}x{height}, and the limit for this kind of file is {limit} pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise invalid(field, f"is {width}x{height}, and one side may be at most {MAX_ASPECT_RATIO} times the other")
    if width * height > MAX_PIXELS:
        image.draft(None, (width // 2, height // 2))
    return image


def _pixel_limit(image: ImageFile.ImageFile) -> int:
    if image.format in ("JPEG", "MPO"):
        return MAX_JPEG_PIXELS
    if any(tile.codec_name in Image.DECODERS for tile in image.tile):
        return MAX_PIXELS_IN_PYTHON
    return MAX_PIXELS


def _in_eight_bits(field: str, image: Image.Image) -> Image.Image:
    """Scales 16-bit grey, which `convert` would clip to white."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    samples = np.asarray(image)
    if image.mode == "F" or samples.min() < 0 or samples.max() >= 1 << 16:
        raise invalid(field, "has signed, 32-bit or floating-point samples; save it with 8 or 16 bits")
    return Image.fromarray((samples >> 8).astype(np.uint8))


@contextmanager
def _refusing_bad_files(field: str) -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except UnidentifiedImageError:
        raise invalid(field, "is not a PNG, JPEG, WebP, GIF, AVIF, BMP, TIFF or other supported image file") from None
    except Image.DecompressionBombError:
        raise invalid(field, f"has more than the limit of {MAX_JPEG_PIXELS} pixels") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise invalid(field, f"is corrupt: {error}") from None


def as_bytes(pixels: "Tensor") -> NDArray[np.uint8]:
    """Converts [3, height, width] values from -1 to 1 into [height, width, 3] bytes."""
    unit = (pixels.float() * 0.5 + 0.5).clamp(0, 1)
    return unit.mul(255).round().byte().permute(1, 2, 0).cpu().numpy()


def check_finite(pixels: "Tensor") -> None:
    if not pixels.isfinite().all():
        raise RequestError(Code.INTERNAL, "the image is not finite; try dtype float32 or a lower guidance_scale")


def encode_image(pixels: "Tensor", file_format: str) -> bytes:
    """Returns an image file for `pixels`, which is [3, height, width] with values from -1 to 1."""
    check_finite(pixels)
    return save_image(Image.fromarray(as_bytes(pixels)), file_format)


def save_image(image: Image.Image, file_format: str) -> bytes:
    """Returns an image file. A JPEG has no transparency, so there the image is put on white."""
    if file_format == "jpeg" or image.mode not in _SAVED_MODES:
        image = _on_white(_in_eight_bits("image", image))
    if file_format == "png" and image.mode == "RGB" and not image.has_transparency_data:
        # Pillow takes three times as long, since it tries every filter on each row. In a photo that saves little.
        return bytes(png_encode(np.asarray(image), level=1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.UP))
    file = io.BytesIO()
    image.save(file, file_format, quality=95, compress_level=1)
    return file.getvalue()
