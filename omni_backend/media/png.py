"""Writes RGB images as PNG files, about four times as fast as Pillow at its fastest level.

Pillow tries every filter on each row, and zlib searches for repeated strings. In a photo neither saves much. So here
each row is stored as its difference from the row above, and zlib looks only for runs.
"""

import struct
import zlib

import numpy as np
from numpy.typing import NDArray

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_UP_FILTER = 2


def png_file(pixels: NDArray[np.uint8]) -> bytes:
    """Returns the file for `pixels`, which is [height, width, 3]."""
    height, width, _ = pixels.shape
    rows = pixels.reshape(height, -1)
    filtered = np.empty((height, 1 + 3 * width), np.uint8)
    filtered[:, 0] = _UP_FILTER
    filtered[0, 1:] = rows[0]
    np.subtract(rows[1:], rows[:-1], out=filtered[1:, 1:])
    compressor = zlib.compressobj(level=1, strategy=zlib.Z_RLE)
    data = compressor.compress(filtered.data) + compressor.flush()
    # After the size come: bits for each sample, the colour type RGB, compression, filtering, and no interlacing.
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return _SIGNATURE + _chunk(b"IHDR", header) + _chunk(b"IDAT", data) + _chunk(b"IEND", b"")


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))
