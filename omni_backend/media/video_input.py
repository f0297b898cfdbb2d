"""Reads the video files that a request brings: first their sizes, and then the frames that a model samples."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, dropwhile
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from omni_backend.errors import invalid, warn
from omni_backend.media.images import MAX_ASPECT_RATIO
from omni_backend.media.inputs import check_wanted

if TYPE_CHECKING:
    import av

Scale = Callable[[Image.Image], Image.Image]

MAX_FRAMES = 36_000  # ten minutes at 60 frames a second
MAX_FRAME_PIXELS = 4096 * 2304
MAX_DECODED_PIXELS = 1 << 34  # of all frames, since those between two sampled ones must be decoded too
MAX_SECONDS = 24 * 3600
RATE_TOLERANCE = 0.05  # A header's frame rate is not believed if it differs more than this from the frames' own times.
MAX_DRIFT_SECONDS = 0.25  # If a frame is further than this from its time at a constant rate, the rate is variable.
MIN_RESAMPLED_FPS = 10.0  # A variable rate becomes a constant one of at least this, so that a short scene has frames.
_OPTIONS = {
    # Formats such as playlists name other files or URLs. With no protocol allowed, FFmpeg opens none.
    "protocol_whitelist": "none",
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng",  # mov includes MP4, and matroska WebM
}
# FFmpeg may decode a frame as it opens a file, and a frame may be larger than the header says. The margin is for the
# padding that decoders add.
_DECODER_OPTIONS = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}


class VideoInfo(NamedTuple):
    """Describes a video at a constant frame rate. One with a variable rate is described as if it had been converted."""

    frames: int
    fps: float
    width: int  # of a frame with square pixels, before any rotation
    height: int
    has_sound: bool
    starts: tuple[float, ...] = ()  # with a variable rate: the second at which each of the file's frames appears

    def in_file(self, indices: Sequence[int]) -> list[int]:
        """Returns the index in the file of each of these frames."""
        if not self.starts:
            return list(indices)
        middles = (np.array(indices) + 0.5) / self.fps
        return (np.searchsorted(self.starts, middles, side="right") - 1).tolist()


def read_info(field: str, file: bytes) -> VideoInfo:
    """Measures a video, and checks its limits. It reads the file's packets, and decodes none."""
    with _opened(field, file) as (container, stream):
        width, height = _shown_size(stream.codec_context.width, stream.codec_context.height, stream.sample_aspect_ratio)
        if not 0 < width * height <= MAX_FRAME_PIXELS:
            size = f"are {width}x{height}" if width * height else "are too large or have no size"
            raise invalid(field, f"its frames {size}, and the limit is {MAX_FRAME_PIXELS} pixels")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise invalid(field, f"is {width}x{height}, and one side may be at most {MAX_ASPECT_RATIO} times the other")
        # The frames are counted, since many headers lack their number, and one may be false.
        max_frames = min(MAX_FRAMES, MAX_DECODED_PIXELS // (width * height))
        times = []
        for packet in _packets(container, stream):
            if packet.size and not packet.is_discard:  # An editor cuts a video's start by marking packets so.
                times.append(packet.dts if packet.pts is None else packet.pts)
            if len(times) > max_frames:
                raise invalid(field, f"has more than {max_frames} frames, which is the limit at {width}x{height}")
        if len(times) < 2:
            raise invalid(field, "has fewer than two frames; send a single frame as an image")
        starts = _in_seconds(times, stream.time_base)
        fps = _frame_rate(float(stream.average_rate or 0), starts)
        if not fps:
            raise invalid(field, "has no frame rate")
        seconds = len(times) / fps
        if seconds > MAX_SECONDS:
            raise invalid(field, f"lasts {seconds:.0f} s, and the limit is {MAX_SECONDS} s")
        info = VideoInfo(len(times), fps, width, height, has_sound=bool(container.streams.audio))
    if all(abs(start - index / fps) <= MAX_DRIFT_SECONDS for index, start in enumerate(starts)):
        return info
    fps = max(fps, MIN_RESAMPLED_FPS)
    return info._replace(frames=round(starts[-1] * fps) + 1, fps=fps, starts=starts)


def _shown_size(width: int, height: int, pixel_aspect_ratio: Fraction | None) -> tuple[int, int]:
    """Returns a frame's size with square pixels. DVDs and many camcorders store pixels that are not square."""
    ratio = pixel_aspect_ratio or 1
    return (round(width * ratio), height) if ratio >= 1 else (width, round(height / ratio))


def _in_seconds(times: Sequence[int | None], time_base: Fraction | None) -> tuple[float, ...]:
    """Returns the frames' times in rising order, counted from the first. It returns none if the file lacks some."""
    known = sorted(time for time in times if time is not None)
    if len(known) < len(times) or known[0] == known[-1] or not time_base:
        return ()
    return tuple((time - known[0]) * time_base.numerator / time_base.denominator for time in known)


def _frame_rate(declared: float, starts: Sequence[float]) -> float:
    """Returns the header's frame rate, unless the frames' times contradict it, as in a browser's recordings."""
    if not starts:
        return declared
    measured = (len(starts) - 1) / starts[-1]
    return declared if abs(declared - measured) <= RATE_TOLERANCE * measured else measured


def read_frames(field: str, file: bytes, indices: Sequence[int], scale: Scale) -> NDArray[np.uint8]:
    """Returns the file's frames at these rising indices as [frames, height, width, 3], in RGB.

    `scale` gets each frame as a player shows it, in a window of the size in the header.
    """
    frames: list[NDArray[np.uint8]] = []
    with _opened(field, file) as (container, stream):
        decoded = _decoded(field, container, stream)
        window = _shown_size(stream.codec_context.width, stream.codec_context.height, stream.sample_aspect_ratio)
        first = next(decoded, None)
        if first is None:
            raise invalid(field, "is corrupt: none of its frames can be decoded")
        transpositions = _transpositions(first)

        def scaled(frame: "av.VideoFrame") -> NDArray[np.uint8]:
            image = _as_image(frame, stream.sample_aspect_ratio, window)
            for transposition in transpositions:
                image = image.transpose(transposition)
            return np.asarray(scale(image))

        for index, frame in enumerate(chain([first], decoded)):
            if indices[len(frames)] == index:
                frames += [scaled(frame)] * indices.count(index)
            if len(frames) == len(indices):
                return np.stack(frames)
        missing = len(indices) - len(frames)
        warn(field, f"ends early, so its last frame stands in for {missing} of the sampled frames")
        return np.stack(frames + [scaled(frame)] * missing)


def _packets(container: "av.container.InputContainer", stream: "av.VideoStream") -> Iterator["av.Packet[Any]"]:
    """Yields the packets from the first keyframe on. A recording of a live stream may start before one."""
    return dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))


def _decoded(
    field: str, container: "av.container.InputContainer", stream: "av.VideoStream"
) -> Iterator["av.VideoFrame"]:
    """Yields the frames. Like a player, it skips those that are damaged, such as the last of a truncated file."""
    from av import InvalidDataError

    stream.codec_context.options = dict(_DECODER_OPTIONS)
    decoded_pixels = 0
    is_damaged = False
    for packet in _packets(container, stream):
        check_wanted()
        try:
            frames = stream.decode(packet)
        except InvalidDataError:
            if not is_damaged:
                warn(field, "is truncated or damaged, and the frames that cannot be decoded were left out")
            is_damaged = True
            continue
        decoded_pixels += sum(frame.width * frame.height for frame in frames)
        if decoded_pixels > MAX_DECODED_PIXELS:  # Its frames are larger than its header says.
            raise invalid(field, f"has more than the limit of {MAX_DECODED_PIXELS} pixels in all")
        yield from frames


def _transpositions(frame: "av.VideoFrame") -> list[Image.Transpose]:
    """Returns the steps that make a frame upright. Phones store a video as their sensor sees it, with a matrix."""
    saved = frame.side_data.get("DISPLAYMATRIX")
    if saved is None:
        return []
    # The matrix moves the pixel (x, y) to (a x + c y, b x + d y). It may mirror as well as rotate.
    (a, b), (c, d) = np.frombuffer(bytes(saved), np.int32).reshape(3, 3)[:2, :2].tolist()
    swaps_axes = abs(b) > abs(a)
    steps = [Image.Transpose.TRANSPOSE] if swaps_axes else []
    if (c if swaps_axes else a) < 0:
        steps.append(Image.Transpose.FLIP_LEFT_RIGHT)
    if (b if swaps_axes else d) < 0:
        steps.append(Image.Transpose.FLIP_TOP_BOTTOM)
    return steps


def _as_image(frame: "av.VideoFrame", pixel_aspect_ratio: Fraction | None, window: tuple[int, int]) -> Image.Image:
    """Fits a frame into the window. One of another shape gets black bars, and a transparent one is put on white."""
    width, height = _shown_size(frame.width, frame.height, pixel_aspect_ratio)
    factor = min(window[0] / width, window[1] / height)
    may_be_transparent = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    pixels = frame.to_ndarray(
        format="rgba" if may_be_transparent else "rgb24",
        width=max(round(width * factor), 1),
        height=max(round(height * factor), 1),
    )
    image = Image.fromarray(pixels)
    if may_be_transparent:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    return ImageOps.pad(image, window, color="black")


@contextmanager
def _opened(field: str, file: bytes) -> Iterator[tuple["av.container.InputContainer", "av.VideoStream"]]:
    """Opens a file and its first video stream. FFmpeg's errors become refusals of the request."""
    try:
        import av
    except ImportError:
        raise invalid(field, "this server lacks the package av; install omni-backend[video]") from None
    try:
        container = av.open(io.BytesIO(file), "r", options=_OPTIONS | _DECODER_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise invalid(field, "is not an MP4, WebM or other supported video file, or its header is corrupt") from None
    with container:
        cover = av.stream.Disposition.attached_pic
        streams = [stream for stream in container.streams.video if not stream.disposition & cover]
        if not streams or streams[0].codec_context is None:
            raise invalid(field, "has no video that FFmpeg can decode")
        try:
            yield container, streams[0]
        except (av.FFmpegError, OSError, ValueError) as error:
            raise invalid(field, f"is corrupt: {getattr(error, 'strerror', None) or error}") from None
