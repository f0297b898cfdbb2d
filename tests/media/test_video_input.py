"""Video files as people save them, and the limits on them."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest

from omni_backend.errors import RequestError, cancelled, collecting_warnings
from omni_backend.media import video_input
from omni_backend.media.inputs import SharedInputs
from omni_backend.media.video_input import read_frames, read_info
from tests.support.sound import audio_file
from tests.support.video_files import moving_square, video_file

FRAMES = moving_square(20, 96, 64)


def unscaled(frame):
    return frame


def assert_near(found, expected):
    """Allows for lossy compression. The frames before and after the right one differ by over 12."""
    assert found.shape == expected.shape
    assert np.abs(found.astype(int) - expected).mean((1, 2, 3)).max() < 6


@pytest.mark.parametrize(
    ("container", "codec", "pixel_format"),
    [
        ("mp4", "libx264", "yuv420p"),
        ("mov", "libx264", "yuv420p10le"),
        ("webm", "libvpx-vp9", "yuv420p"),
        ("matroska", "libx264", "yuv420p"),
        ("mpegts", "libx264", "yuv420p"),
        ("avi", "mjpeg", "yuvj420p"),
        ("apng", "apng", "rgb24"),
    ],
)
def test_each_format_gives_the_same_frames(container, codec, pixel_format):
    file = video_file(FRAMES, 10, container, codec, pixel_format=pixel_format)
    assert read_info("video", file) == (20, 10, 96, 64, False)
    assert_near(read_frames("video", file, [0, 7, 19, 19], unscaled), FRAMES[[0, 7, 19, 19]])


@pytest.mark.parametrize("quarter_turns", [1, 2, 3])
def test_a_phones_rotated_video_is_upright(quarter_turns):
    file = video_file(np.rot90(FRAMES, -quarter_turns, (1, 2)), rotation=90 * quarter_turns)
    assert_near(read_frames("video", file, [0, 9], unscaled), FRAMES[[0, 9]])


def remuxed(file, container, change):
    copy = io.BytesIO()
    with av.open(io.BytesIO(file)) as source, av.open(copy, "w", format=container) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                change(packet)
                packet.stream = stream
                target.mux(packet)
    return copy.getvalue()


def test_a_false_frame_rate_is_replaced_by_that_of_the_frames_times():
    """A browser's recording declares 1,000 frames a second, or none."""
    file = io.BytesIO()
    with av.open(file, "w", format="webm") as output:
        stream = output.add_stream("libvpx-vp9", rate=1000, width=96, height=64)
        for index, pixels in enumerate(FRAMES):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = 100 * index
            frame.time_base = Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    assert read_info("video", file.getvalue()).fps == pytest.approx(10)


def test_the_frames_that_an_editor_has_cut_off_are_left_out():
    def start_later(packet):
        shift = int(Fraction(5, 10) / packet.time_base)
        packet.pts -= shift
        packet.dts -= shift

    file = remuxed(video_file(FRAMES), "mp4", start_later)
    assert read_info("video", file).frames == 15
    assert_near(read_frames("video", file, [0, 14], unscaled), FRAMES[[5, 19]])


def test_missing_frames_at_the_end_are_reported():
    with collecting_warnings() as warnings:
        assert_near(read_frames("video", video_file(FRAMES), [0, 19, 25], unscaled), FRAMES[[0, 19, 19]])
    assert warnings == ["video: ends early, so its last 1 sampled frames repeat the one before them"]


def test_a_file_without_a_video_is_refused(tmp_path):
    (tmp_path / "other.mp4").write_bytes(video_file(FRAMES))
    for file, message in (
        (b"", "is not an MP4"),
        (b"no video at all", "is not an MP4"),
        (video_file(FRAMES)[:600], "is not an MP4"),
        (f"ffconcat version 1.0\nfile {tmp_path}/other.mp4\n".encode(), "is not an MP4"),
        (audio_file(np.zeros(1600, "f")), "is not an MP4"),
        (video_file(FRAMES[:1]), "has fewer than two frames"),
        (video_file(np.zeros((2, 2, 256, 3), np.uint8)), "is 256x2, and one side may be at most 64 times"),
    ):
        with pytest.raises(RequestError, match=f"^video: {message}"):
            read_info("video", file)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MAX_FRAMES", 19, "has more than 19 frames"),
        ("MAX_DECODED_PIXELS", 10 * 96 * 64, "has more than 10 frames, which is the limit at 96x64"),
        ("MAX_FRAME_PIXELS", 6000, "its frames are 96x64, and the limit is 6000 pixels"),
    ],
)
def test_the_limits_are_checked_without_decoding(monkeypatch, limit, value, message):
    monkeypatch.setattr(video_input, limit, value)
    with pytest.raises(RequestError, match=message):
        read_info("video", video_file(FRAMES))


def test_the_decoder_itself_refuses_a_frame_that_is_too_large(monkeypatch):
    monkeypatch.setitem(video_input._DECODER_OPTIONS, "max_pixels", "1000")
    with pytest.raises(RequestError):
        read_frames("video", video_file(FRAMES), [0], unscaled)


def test_decoding_stops_with_its_request():
    checks = []

    def go_on():
        checks.append(True)
        if len(checks) == 3:
            raise cancelled()

    with SharedInputs().reading(go_on, readers=1), pytest.raises(RequestError, match="cancelled"):
        read_frames("video", video_file(FRAMES), [0, 19], unscaled)
    assert len(checks) == 3
