"""Reads the video files that a request brings: first their sizes, and then the frames that a model samples."""

import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from omni_backend.errors import invalid, warn
from omni_backend.media.images import MAX_ASPECT_RATIO
from omni_backend.media.inputs import check_wanted

if TYPE_CHECKING:
    import av

Scale = Callable[[Image.Image], Image.Image]

MAX_FRAMES = 36_000  # ten minutes at 60 frames a second
MAX_FRAME_PIXELS = 4096 * 2304
MAX_DECODED_PIXELS = 1 << 34  # of all frames, since those between two sampled ones must be decoded too
RATE_TOLERANCE = 0.05  # A header's frame rate is not believed if it differs more than this from the frames' own times.
_OPTIONS = {
    # Formats such as playlists name other files or URLs. With no protocol allowed, FFmpeg opens none.
    "protocol_whitelist": "none",
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif,apng",  # mov includes MP4, and matroska WebM
}
# FFmpeg may decode a frame as it opens a file, and a frame may be larger than the header says. The margin is for the
# padding that decoders add.
_DECODER_OPTIONS = {"max_pixels": str(2 * MAX_FRAME_PIXELS)}


class VideoInfo(NamedTuple):
    frames: int
    fps: float
    width: int  # of a frame as it is stored, before any rotation
    height: int
    has_sound: bool


def read_info(field: str, file: bytes) -> VideoInfo:
    """Measures a video, and checks its limits. It reads the file's packets, and decodes none."""
    with _opened(field, file) as (container, stream):
        width = stream.codec_context.width
        height = stream.codec_context.height
        if not 0 < width * height <= MAX_FRAME_PIXELS:
            size = f"are {width}x{height}" if width * height else "are too large or have no size"
            raise invalid(field, f"its frames {size}, and the limit is {MAX_FRAME_PIXELS} pixels")
        if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
            raise invalid(field, f"is {width}x{height}, and one side may be at most {MAX_ASPECT_RATIO} times the other")
        # The frames are counted, since many headers lack their number, and one may be false.
        max_frames = min(MAX_FRAMES, MAX_DECODED_PIXELS // (width * height))
        times = []
        for packet in container.demux(stream):
            if packet.size and not packet.is_discard:  # An editor cuts a video's start by marking packets so.
                times.append(packet.dts if packet.pts is None else packet.pts)
            if len(times) > max_frames:
                raise invalid(field, f"has more than {max_frames} frames, which is the limit at {width}x{height}")
        if len(times) < 2:
            raise invalid(field, "has fewer than two frames; send a single frame as an image")
        fps = _frame_rate(stream, times)
        if not fps:
            raise invalid(field, "has no frame rate")
        return VideoInfo(len(times), fps, width, height, has_sound=bool(container.streams.audio))


def _frame_rate(stream: "av.VideoStream", times: Sequence[int | None]) -> float:
    """Returns the header's frame rate, unless the packets' times contradict it, as in a browser's recordings."""
    declared = float(stream.average_rate or 0)
    known = [time for time in times if time is not None]
    if len(known) < len(times) or min(known) == max(known) or not stream.time_base:
        return declared
    measured = float((len(known) - 1) / ((max(known) - min(known)) * stream.time_base))
    return declared if abs(declared - measured) <= RATE_TOLERANCE * measured else measured


def read_frames(field: str, file: bytes, indices: Sequence[int], scale: Scale) -> NDArray[np.uint8]:
    """Returns the frames at these rising indices as [frames, height, width, 3], in RGB.

    `scale` gets each frame upright, and at the size in the header, even if the size changes within the video.
    """
    frames: list[NDArray[np.uint8]] = []
    decoded_pixels = 0
    with _opened(field, file) as (container, stream):
        stream.codec_context.options = dict(_DECODER_OPTIONS)
        width = stream.codec_context.width
        height = stream.codec_context.height
        for index, frame in enumerate(container.decode(stream)):
            check_wanted()
            decoded_pixels += frame.width * frame.height
            if decoded_pixels > MAX_DECODED_PIXELS:  # Its frames are larger than its header says.
                raise invalid(field, f"has more than the limit of {MAX_DECODED_PIXELS} pixels in all")
            if index == 0:
                quarter_turns = round(frame.rotation / 90)  # Phones store a video as their sensor sees it.
            while indices[len(frames)] == index:
                upright = np.rot90(frame.to_ndarray(format="rgb24", width=width, height=height), quarter_turns)
                frames.append(np.asarray(scale(Image.fromarray(upright))))
                if len(frames) == len(indices):
                    return np.stack(frames)
    if not frames:
        raise invalid(field, "is corrupt: none of its sampled frames can be decoded")
    missing = len(indices) - len(frames)
    warn(field, f"ends early, so its last {missing} sampled frames repeat the one before them")
    return np.stack(frames + frames[-1:] * missing)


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
