import io

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from omni_backend.config.params import VideoParams
from omni_backend.errors import RequestError, collecting_warnings
from omni_backend.gateway.video_files import size_and_seconds_of, thumbnail_of
from omni_backend.media.video import encode_video, frame_count

COLOURS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255], [0, 0, 0], [255, 255, 255], [200, 120, 40]])


def flat(height, width):
    """A frame of each colour."""
    return (torch.tensor(COLOURS.T) / 127.5 - 1)[..., None, None].expand(-1, -1, height, width)


def thumbnail(file, folder):
    path = folder / "video_1.video"
    path.write_bytes(file)
    return Image.open(io.BytesIO(thumbnail_of(path)))


@pytest.mark.parametrize("fps", [16, 12.5, 30000 / 1001])
@pytest.mark.parametrize(("file_format", "codec"), [("mp4", "h264"), ("webm", "vp9"), ("apng", "apng")])
def test_each_format_keeps_its_frames_colours_and_rate(file_format, codec, fps, tmp_path):
    file = encode_video(flat(32, 48), file_format, fps)
    with av.open(io.BytesIO(file)) as container:
        assert container.streams.video[0].codec_context.name == codec and file_format in container.format.name
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(6) / fps, abs=1e-3)
    pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    assert pixels.shape == (6, 32, 48, 3) and np.abs(pixels - COLOURS[:, None, None]).max() <= 4
    facts = size_and_seconds_of(file)
    assert facts["size"] == "48x32" and float(facts["seconds"]) == pytest.approx(6 / fps, abs=0.011)
    assert thumbnail(file, tmp_path).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)


@pytest.mark.parametrize("file_format", ["mp4", "webm", "apng"])
def test_one_frame_is_a_video_too(file_format, tmp_path):
    file = encode_video(flat(16, 16)[:, :1], file_format, 10)
    assert size_and_seconds_of(file)["size"] == "16x16"
    assert thumbnail(file, tmp_path).getpixel((9, 9)) == pytest.approx((255, 0, 0), abs=4)


@pytest.mark.parametrize("file_format", ["mp4", "webm"])
def test_a_file_names_its_colour_matrix_since_players_guess_another_at_this_size(file_format):
    with av.open(io.BytesIO(encode_video(flat(720, 1280)[:, :1], file_format, 24))) as container:
        frame = next(container.decode(video=0))
    assert frame.colorspace in (5, 6)  # both are BT.601
    assert frame.to_ndarray()[0, 0] == pytest.approx(16 + 219 * 0.299, abs=1)  # the luma of its red


def test_apng_is_lossless_for_pillow():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 16, 32, 3))
    file = encode_video(torch.tensor(pixels).permute(3, 0, 1, 2) / 127.5 - 1, "apng", 8)
    assert np.array_equal([np.array(frame) for frame in ImageSequence.Iterator(Image.open(io.BytesIO(file)))], pixels)


def test_a_nan_in_a_late_frame_is_an_error():
    pixels = flat(16, 16).clone()
    pixels[0, -1, 3, 3] = torch.nan
    with pytest.raises(RequestError, match="not finite"):
        encode_video(pixels, "mp4", 16)


@pytest.mark.parametrize(
    ("asked", "frames", "warns"),
    [
        ({}, 81, False),
        ({"num_frames": 1}, 1, False),
        ({"num_frames": 10}, 9, True),
        ({"num_frames": 12}, 13, True),
        ({"seconds": 4}, 65, False),
        ({"num_frames": 289}, 289, False),
    ],
)
def test_the_frames_are_those_that_a_vae_can_give(asked, frames, warns):
    with collecting_warnings() as warnings:
        assert frame_count(VideoParams(**asked), 81, 16, 4, 1280 * 720) == frames
    assert [warning.startswith(f"num_frames: is {frames}") for warning in warnings] == [True] * warns


@pytest.mark.parametrize(
    ("asked", "pixels", "message"),
    [
        ({"num_frames": 293}, 1280 * 720, "num_frames: makes 293 frames, and the limit at this size is 291$"),
        ({"output_format": "apng"}, 1280 * 720, "num_frames: makes 81 frames, .* is 72 in apng"),
        ({"seconds": 600}, 256, "seconds: makes 9601 frames, and the limit at this size is 1001"),
    ],
)
def test_too_many_frames_are_refused(asked, pixels, message):
    with pytest.raises(RequestError, match=message):
        frame_count(VideoParams(**asked), 81, 16, 4, pixels)


@pytest.mark.parametrize("file_format", ["mp4", "apng"])
def test_the_same_frames_give_the_same_file_whatever_lies_in_memory(file_format):
    torch.manual_seed(0)
    moving = torch.nn.functional.interpolate(torch.randn(3, 9, 12, 52), scale_factor=4, mode="bilinear")
    pixels, rng, files = 0.3 * (moving + torch.randn(3, 1, 48, 208)), np.random.default_rng(0), set()
    for _ in range(25):
        junk = [rng.bytes(size) for size in rng.integers(16, 200_000, 200)]
        del junk
        files.add(encode_video(pixels.clamp(-1, 1), file_format, 24))
    assert len(files) == 1
