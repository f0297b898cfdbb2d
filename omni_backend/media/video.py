"""Encodes video files, and limits their size."""

import io
from collections.abc import Iterable
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from omni_backend.config.params import MAX_FRAMES, MAX_LOSSLESS_PIXELS, MAX_VIDEO_PIXELS, VideoParams
from omni_backend.errors import invalid, warn
from omni_backend.media.images import as_bytes, check_finite

if TYPE_CHECKING:  # A function's worker uses this module, and has no torch.
    from torch import Tensor

# For each format: the codec, its kind of pixels, and its options. With AVX-512, x264's output would otherwise vary.
_CODECS = {
    "mp4": ("libx264", "yuv420p", {"crf": "18", "x264-params": "cpu-independent=1"}),
    "webm": ("libvpx-vp9", "yuv420p", {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "5"}),
    "apng": ("apng", "rgb24", {}),
}
_SOUND_CODECS = {"mp4": "aac", "webm": "libopus"}
SOUND_RATE = 48_000  # of a file's sound. Both codecs take it.
_BT601 = 6  # the matrix by which FFmpeg turns RGB into YUV. Unless a file names it, players guess by its size.


class Sound(NamedTuple):
    samples: "Tensor"  # [channels, samples], from -1 to 1, in float32 on the host
    rate: int


def frame_count(params: VideoParams, default: int, fps: float, stride: int, pixels: int) -> int:
    """Returns the number of frames to generate, each of `pixels` pixels.

    A VAE gives one frame for its first latent, and `stride` frames for each further latent.
    """
    field = "seconds" if params.seconds else "num_frames"
    asked = round(params.seconds * fps) if params.seconds else params.num_frames or default
    frames = max(asked, 1) if stride == 1 else asked // stride * stride + 1
    if params.num_frames not in (None, frames):
        warn(field, f"is {frames}: this model makes one more than a multiple of {stride}")
    lossless = params.output_format == "apng"
    limit = MAX_LOSSLESS_PIXELS if lossless else MAX_VIDEO_PIXELS
    max_frames = min(limit // pixels, MAX_FRAMES)
    if frames > max_frames:
        suffix = " in apng" if lossless else ""
        raise invalid(field, f"makes {frames} frames, and the limit at this size is {max_frames}{suffix}")
    return frames


def encode_video(pixels: "Tensor", file_format: str, fps: float, sound: Sound | None = None) -> bytes:
    """Returns a video file for `pixels`, which is [3, frames, height, width] with values from -1 to 1.

    A format that has no sound leaves `sound` out.
    """
    height, width = pixels.shape[2:]
    return save_video(map(_frame_bytes, pixels.unbind(1)), (width, height), file_format, fps, sound)


def _frame_bytes(frame: "Tensor") -> NDArray[np.uint8]:
    check_finite(frame)
    return as_bytes(frame)


def save_video(
    frames: Iterable[NDArray[np.uint8]], size: tuple[int, int], file_format: str, fps: float, sound: Sound | None = None
) -> bytes:
    """Returns a video file for `frames`, each of which is [height, width, 3]. `size` is the width and the height."""
    import av  # an optional dependency, from the extra `video`

    codec, pixel_format, options = _CODECS[file_format]
    file = io.BytesIO()
    with av.open(file, "w", format=file_format) as container:
        stream: Any = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options=options)
        stream.width, stream.height = size
        stream.pix_fmt = pixel_format
        if pixel_format != "rgb24":
            stream.codec_context.colorspace = _BT601
        if sound is not None and file_format in _SOUND_CODECS:
            _add_sound(container, _SOUND_CODECS[file_format], sound)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def _add_sound(container: Any, codec: str, sound: Sound) -> None:
    import av

    check_finite(sound.samples)
    layout = "mono" if len(sound.samples) == 1 else "stereo"
    stream = container.add_stream(codec, SOUND_RATE, layout=layout)
    frame = av.AudioFrame.from_ndarray(sound.samples.clamp(-1, 1).contiguous().numpy(), "fltp", layout)
    frame.sample_rate = sound.rate  # the stream resamples it
    frame.pts = 0
    container.mux(stream.encode(frame))
    container.mux(stream.encode())
