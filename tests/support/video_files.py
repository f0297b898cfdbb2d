"""Small video files, and their frames as transformers takes them."""

import io
from fractions import Fraction

import av
import numpy as np
from transformers.video_utils import VideoMetadata


def moving_square(frames, width, height, seed=0):
    """Returns [frames, height, width, 3], in which no two frames and no two corners are alike."""
    colour = np.random.default_rng(seed).integers(256, size=3)
    video = np.zeros((frames, height, width, 3), np.uint8)
    video[..., 0] = np.linspace(0, 255, width)
    video[..., 1] = np.linspace(0, 255, height)[:, None]
    for index, frame in enumerate(video):
        frame[..., 2] = index * 37 % 256
        left = index * 5 % (width // 2)
        frame[height // 4 : height // 2, left : left + width // 4] = colour
    return video


def video_file(frames, fps=10, container="mp4", codec="libx264", rotation=0, sound=False, pixel_format="yuv420p"):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=fps)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pixel_format
        if rotation:
            stream.set_display_rotation(rotation)
        if sound:
            audio = output.add_stream("aac", rate=16000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.float32), "fltp", "mono")
            silence.sample_rate = 16000
            output.mux([*audio.encode(silence), *audio.encode()])
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def video_with_times(frames, milliseconds, container="mp4", codec="libx264", prepare=lambda stream: None):
    """Shows each frame at its own time. `prepare` may change the stream's header."""
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=1000, width=frames.shape[2], height=frames.shape[1])
        prepare(stream)
        for pixels, time in zip(frames, milliseconds, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = time
            frame.time_base = Fraction(1, 1000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def as_transformers_inputs(files):
    """Returns a processor's arguments with all frames of these MP4 files, so that it samples them itself."""
    videos = []
    metadata = []
    for file in files:
        with av.open(io.BytesIO(file)) as container:
            fps = float(container.streams.video[0].average_rate)
            videos.append(np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]))
        metadata.append(VideoMetadata(total_num_frames=len(videos[-1]), fps=fps))
    return {"videos": videos, "video_metadata": metadata} if files else {}
