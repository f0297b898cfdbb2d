"""Reads the size, the duration and a thumbnail from a finished video."""

import io
from pathlib import Path

import av


def size_and_seconds_of(file: bytes) -> dict[str, str]:
    """Returns the fields `size` and `seconds` of OpenAI's video object."""
    with av.open(io.BytesIO(file), "r") as container:
        stream = container.streams.video[0]
        seconds = sum(packet.duration * packet.time_base for packet in container.demux(stream) if packet.duration)
        return {"size": f"{stream.width}x{stream.height}", "seconds": f"{round(float(seconds), 2):g}"}


def thumbnail_of(path: Path) -> bytes:
    """Returns the video's first frame as a WebP file."""
    with av.open(str(path), "r") as container, io.BytesIO() as image:
        first_frame = next(container.decode(video=0))
        first_frame.to_image().save(image, "webp")
        return image.getvalue()
