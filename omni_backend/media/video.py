"""Video files, out, and the limits of their size."""

import io
from fractions import Fraction
from typing import Any

from torch import Tensor

from omni_backend.config.params import MAX_FRAMES, MAX_LOSSLESS_PIXELS, MAX_VIDEO_PIXELS, VideoParams
from omni_backend.errors import invalid, warn
from omni_backend.media.images import as_bytes, check_finite

# For each format: the codec, its kind of pixels, and its options. With AVX-512, x264's output would otherwise vary.
_CODECS = {
    "mp4": ("libx264", "yuv420p", {"crf": "18", "x264-params": "cpu-independent=1"}),
    "webm": ("libvpx-vp9", "yuv420p", {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "5"}),
    "apng": ("apng", "rgb24", {}),
}
_BT601 = 6  # the matrix by which FFmpeg turns RGB into YUV. Unless a file names it, players guess by its size.


def frame_count(params: VideoParams, default: int, fps: float, stride: int, pixels: int) -> int:
    """A VAE gives one frame for its first latent, and `stride` for each further one. A frame has so many `pixels`."""
    field = "seconds" if params.seconds else "num_frames"
    asked = round(params.seconds * fps) if params.seconds else params.num_frames or default
    frames = asked // stride * stride + 1
    if params.num_frames not in (None, frames):
        warn(field, f"is {frames}: this model makes one more than a multiple of {stride}")
    lossless = params.output_format == "apng"
    limit = MAX_LOSSLESS_PIXELS if lossless else MAX_VIDEO_PIXELS
    if frames > (most := min(limit // pixels, MAX_FRAMES)):
        raise invalid(field, f"makes {frames} frames, and the limit at this size is {most}" + " in apng" * lossless)
    return frames


def encode_video(pixels: Tensor, file_format: str, fps: float) -> bytes:
    """`pixels` is [3, frames, height, width], from -1 to 1."""
    import av  # of the extra `video`

    (codec, pixel_format, options), file = _CODECS[file_format], io.BytesIO()
    with av.open(file, "w", format=file_format) as container:
        stream: Any = container.add_stream(codec, Fraction(fps).limit_denominator(1001), options=options)
        stream.height, stream.width, stream.pix_fmt = *pixels.shape[2:], pixel_format
        if pixel_format != "rgb24":
            stream.codec_context.colorspace = _BT601
        for frame in pixels.unbind(1):
            check_finite(frame)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(as_bytes(frame), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()
