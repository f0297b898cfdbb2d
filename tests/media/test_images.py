import numpy as np
import pytest
import torch
from PIL import Image

from omni_backend.errors import RequestError
from omni_backend.media.images import decode_image, encode_image, read_mask
from tests.support.pictures import file_of, largest_error, noise_png

CLEAN = Image.fromarray(
    np.kron(np.array([[[255, 0, 0], [255] * 3, [0, 0, 255]]]), np.ones((32, 16, 1))).astype("uint8")
)


def transparent():
    pixels = np.array(CLEAN.convert("RGBA"))
    pixels[:, 16:32] = 0
    return file_of(Image.fromarray(pixels))


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return file_of(CLEAN.rotate(90, expand=True), "JPEG", exif=exif, quality=100, subsampling=0)


@pytest.mark.parametrize(
    "file",
    [
        file_of(CLEAN.convert("P")),
        file_of(CLEAN, "WEBP", lossless=True),
        file_of(CLEAN.convert("CMYK"), "JPEG", quality=100),
        transparent(),
        rotated(),
    ],
    ids=["palette", "webp", "cmyk", "alpha", "exif"],
)
def test_pictures_as_people_have_them_read_as_the_clean_one(file):
    assert largest_error(decode_image("image", file), CLEAN) <= 2


def test_sixteen_bit_grey_is_scaled_and_not_clipped():
    file = file_of(Image.fromarray(np.full((16, 16), 100 * 257, np.uint16)))
    assert decode_image("image", file).getpixel((0, 0)) == (100, 100, 100)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "is not a PNG, JPEG or WebP"),
        (file_of(CLEAN, "GIF"), "is not a PNG, JPEG or WebP"),
        (noise_png(64, 64, 0)[:900], "is corrupt"),
        (file_of(Image.new("1", (8000, 8000))), "the limit is 50000000 pixels"),
        (file_of(Image.new("1", (1000, 2))), "at most 64 times the other"),
    ],
    ids=["empty", "gif", "truncated", "huge", "narrow"],
)
def test_a_bad_file_is_refused_with_its_cause(file, cause):
    with pytest.raises(RequestError, match=rf"^image\[1\]: .*{cause}"):
        decode_image("image[1]", file)


HOLE = np.kron([[0, 255], [0, 0]], np.ones((16, 16))).astype("uint8")
GREY, OPAQUE = Image.fromarray(HOLE), Image.new("L", (32, 32), 255)


@pytest.mark.parametrize(
    "file",
    [
        file_of(Image.merge("RGBA", (OPAQUE, OPAQUE, OPAQUE, Image.fromarray(255 - HOLE)))),
        file_of(Image.merge("LA", (OPAQUE, Image.fromarray(255 - HOLE)))),
        file_of(GREY),
        file_of(GREY.convert("1")),
        file_of(GREY.convert("RGB"), "WEBP", lossless=True),
        file_of(GREY.convert("RGBA")),
        file_of(GREY.convert("P")),
        file_of(Image.fromarray(255 - HOLE).convert("P"), transparency=0),
        file_of(Image.fromarray(HOLE.astype(np.uint16) * 257)),
    ],
    ids=["transparent", "grey alpha", "white", "1-bit", "webp", "opaque alpha", "palette", "palette alpha", "16-bit"],
)
def test_a_mask_marks_what_is_transparent_or_else_what_is_white(file):
    assert np.array_equal(read_mask(file, (32, 32)), HOLE)


def test_a_mask_is_scaled_to_its_image():
    mask = read_mask(file_of(GREY), (128, 64))
    assert mask.size == (128, 64) and [mask.getpixel(at) for at in ((8, 8), (120, 8), (120, 56))] == [0, 255, 0]


@pytest.mark.parametrize(
    ("file", "cause"), [(b"", "is not a PNG"), (noise_png(64, 64, 0)[:900], "is corrupt")], ids=range(2)
)
def test_a_bad_mask_is_refused_by_its_name(file, cause):
    with pytest.raises(RequestError, match=f"^mask: {cause}"):
        read_mask(file, (32, 32))


def test_a_picture_with_a_nan_is_an_error_and_not_a_black_square():
    with pytest.raises(RequestError, match="not finite"):
        encode_image(torch.full((3, 16, 16), torch.nan), "png")
