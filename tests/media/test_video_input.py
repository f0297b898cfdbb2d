"""Video files as people save them, and the limits on them."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from omni_backend.errors import RequestError, cancelled, collecting_warnings
from omni_backend.media import video_input
from omni_backend.media.inputs import SharedInputs
from omni_backend.media.video_input import VideoInfo, read_frames, read_info
from tests.support.sound import audio_file
from tests.support.video_files import moving_square, video_file, video_with_times

FRAMES = moving_square(20, 96, 64)
EVEN_TIMES = range(0, 2000, 100)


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
    assert read_info("video", file) == VideoInfo(20, 10, 96, 64, has_sound=False)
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
    assert read_info("video", video_with_times(FRAMES, EVEN_TIMES, "webm", "libvpx-vp9")).fps == pytest.approx(10)


def test_with_a_variable_frame_rate_each_time_gets_the_frame_that_is_shown_then():
    """A screen recording has no frames while nothing moves."""
    file = video_with_times(FRAMES, [*EVEN_TIMES[:18], 30_000, 60_000])
    info = read_info("video", file)
    assert info.frames / info.fps == pytest.approx(60, abs=0.2)
    indices = info.in_file([round(second * info.fps) for second in (0, 1, 15, 29, 31, 60)])
    assert_near(read_frames("video", file, indices, unscaled), FRAMES[[0, 10, 17, 17, 18, 19]])


@pytest.mark.parametrize(("quarter_turns", "flip"), [(0, "hflip"), (0, "vflip"), (1, "hflip"), (1, "vflip")])
def test_a_mirrored_video_is_read_as_a_player_shows_it(quarter_turns, flip):
    def prepare(stream):
        stream.set_display_rotation(90 * quarter_turns, **{flip: True})

    shown = np.flip(np.rot90(FRAMES, quarter_turns, (1, 2)), 2 if flip == "hflip" else 1)
    file = video_with_times(FRAMES, EVEN_TIMES, prepare=prepare)
    assert_near(read_frames("video", file, [0, 9], unscaled), shown[[0, 9]])


def test_pixels_that_are_not_square_are_stretched():
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    file = video_with_times(FRAMES[:, :, ::2], EVEN_TIMES, prepare=prepare)
    assert read_info("video", file).width == 96
    assert_near(read_frames("video", file, [0, 9], unscaled), FRAMES[[0, 9]])


def test_frames_of_another_shape_keep_their_proportions():
    """A phone that is turned during a call changes the size of the frames."""
    landscape = video_with_times(FRAMES, EVEN_TIMES, "mpegts")
    portrait = video_with_times(FRAMES[:, :, :48], range(2000, 4000, 100), "mpegts")
    with_bars = np.pad(FRAMES[9, :, :48], [(0, 0), (24, 24), (0, 0)])
    assert_near(read_frames("video", landscape + portrait, [9, 29], unscaled), np.stack([FRAMES[9], with_bars]))


def test_a_recording_of_a_live_stream_is_read_from_its_first_keyframe():
    def prepare(stream):
        stream.options = {"x264-params": "keyint=10:scenecut=0"}

    whole = video_with_times(FRAMES, EVEN_TIMES, "mpegts", prepare=prepare)
    with av.open(io.BytesIO(whole)) as container:
        third_packet = list(container.demux(video=0))[2].pos
    file = whole[third_packet:]
    assert read_info("video", file).frames == 10
    assert_near(read_frames("video", file, [0, 9], unscaled), FRAMES[[10, 19]])


@pytest.mark.parametrize("image_format", ["gif", "png"])
def test_a_transparent_animation_is_put_on_white(image_format):
    pixels = np.zeros((2, 64, 96, 4), np.uint8)
    pixels[0, :32, :, 3] = 255
    pixels[1, :48, :, 3] = 255
    first, second = map(Image.fromarray, pixels)
    exif = Image.Exif()
    exif[0x010F] = "A maker"  # FFmpeg attaches this to a frame, as side data of a type that av does not know.
    file = io.BytesIO()
    first.save(file, image_format, save_all=True, append_images=[second], duration=100, exif=exif)
    assert read_info("video", file.getvalue()) == VideoInfo(2, 10, 96, 64, has_sound=False)
    assert_near(read_frames("video", file.getvalue(), [0, 1], unscaled), 255 - pixels[..., [3, 3, 3]])


def test_a_truncated_file_gives_the_frames_that_it_has(tmp_path):
    path = tmp_path / "video.mp4"
    with (
        av.open(io.BytesIO(video_file(FRAMES))) as source,
        av.open(path, "w", options={"movflags": "faststart"}) as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux(video=0))[:-1]:
            packet.stream = stream
            target.mux(packet)
    with collecting_warnings() as warnings:
        found = read_frames("video", path.read_bytes()[:-10], [0, 9, 19], unscaled)
    assert_near(found[:2], FRAMES[[0, 9]])
    assert warnings[0].startswith("video: is truncated or damaged")


def test_cover_art_is_not_a_video():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("mjpeg", width=96, height=64, pix_fmt="yuvj420p")
        stream.disposition = av.stream.Disposition.attached_pic.value
        output.mux([*stream.encode(av.VideoFrame.from_ndarray(FRAMES[0], "rgb24")), *stream.encode()])
    with pytest.raises(RequestError, match="has no video"):
        read_info("video", file.getvalue())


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
        assert_near(read_frames("video", video_file(FRAMES), [0, 9, 25], unscaled), FRAMES[[0, 9, 19]])
    assert warnings == ["video: ends early, so its last frame stands in for 1 of the sampled frames"]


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
        ("MAX_SECONDS", 1, "lasts 2 s, and the limit is 1 s"),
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
