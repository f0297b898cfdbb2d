"""Turns the arguments of the clients' methods for voices into a request's, for both clients."""

import io
import os
import wave
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A file's content, its path, or samples with their rate.
Recording = bytes | str | os.PathLike[str] | tuple[NDArray[Any], int]


def as_file(recording: Any) -> bytes | str | os.PathLike[str]:
    """Returns a recording as a file. Samples are 16-bit integers, or floats from -1 to 1, with any channels last."""
    if isinstance(recording, bytes | str | os.PathLike):
        return recording
    match recording:
        case [np.ndarray() as samples, int() | np.integer() as rate] if samples.ndim in (1, 2) and rate > 0:
            return _wav_file(samples, int(rate))
    raise TypeError("ref_audio: must be a file's content, its path, or a pair of a numpy array and its sample rate")


def _wav_file(samples: NDArray[Any], rate: int) -> bytes:
    channels = samples.shape[1] if samples.ndim == 2 else 1
    if not 0 < channels <= 8:
        raise ValueError(f"ref_audio: has the shape {samples.shape}, and must have a row for each sample")
    if samples.dtype.kind == "f":
        if not (np.abs(samples) <= 2).all():  # Resampling can overshoot 1 a little.
            raise ValueError("ref_audio: floating-point samples must be from -1 to 1")
        samples = (samples.astype(np.float32) * 32768).round().clip(-32768, 32767)
    elif samples.dtype != np.int16:
        raise TypeError(f"ref_audio: the samples must be int16 or floats, not {samples.dtype}")
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setnchannels(channels)
        writer.setsampwidth(2)
        writer.setframerate(rate)
        writer.writeframes(samples.astype("<i2").tobytes())
    return file.getvalue()
