"""Audio files in, and samples out."""

import io
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from omni_backend.errors import Code, RequestError, invalid
from omni_backend.media.inputs import read_once

Samples = NDArray[np.float32]
MAX_SECONDS = 120
FORMATS = {"WAV", "WAVEX", "RF64", "FLAC", "MP3", "OGG"}
RATES = range(4000, 384_001)


class _Reader(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Else each read ends in a seek, which fails in a FLAC file that was written to a pipe."""
        return False


def read_recording(files: Sequence[bytes], rate: int) -> Samples:
    """Once for all of a request's outputs."""
    return read_once(tuple(files), lambda: open_recording(files, rate))


def open_recording(files: Sequence[bytes], rate: int) -> Samples:
    """The files one after another, in mono at `rate`."""
    pieces, seconds = [], 0.0
    for index, file in enumerate(files):
        samples, own_rate = _decode(f"audio[{index}]", file, MAX_SECONDS - seconds)
        seconds += len(samples) / own_rate
        pieces.append((own_rate, samples))
    if seconds < 0.05:
        raise invalid("audio", f"lasts {seconds:.3f} s, which is too short to hold a word")
    runs = [(own, np.concatenate([samples for _, samples in run])) for own, run in groupby(pieces, lambda p: p[0])]
    return np.concatenate([samples if own == rate else soxr.resample(samples, own, rate) for own, samples in runs])


def _decode(field: str, file: bytes, seconds: float) -> tuple[Samples, int]:
    """A header's length may be missing or false, so the samples are counted as they come."""
    blocks, length = [np.zeros(0, np.float32)], 0
    try:
        reader = _Reader(io.BytesIO(file))
    except soundfile.SoundFileError:
        raise invalid(field, "is not a WAV, FLAC, MP3 or Ogg file, or its header is corrupt") from None
    with reader:
        if reader.format not in FORMATS:
            raise invalid(field, f"is {reader.format}, and not a WAV, FLAC, MP3 or Ogg file")
        if reader.samplerate not in RATES:
            raise invalid(field, f"has {reader.samplerate} samples a second, not {RATES[0]} to {RATES[-1]}")
        try:
            while len(block := reader.read((1 << 22) // reader.channels, "float32", always_2d=True)):
                length += len(block)
                if length > seconds * reader.samplerate:
                    raise invalid("audio", f"is longer than the limit of {MAX_SECONDS} s")
                if not np.isfinite(block).all():
                    raise invalid(field, "is corrupt: it has samples that are not numbers")
                blocks.append(block.clip(-1, 1).mean(1))
        except soundfile.SoundFileError as error:
            raise invalid(field, f"is corrupt: {error}") from None
        return np.concatenate(blocks), reader.samplerate


def to_pcm(samples: Samples) -> bytes:
    if not np.isfinite(samples).all():
        raise RequestError(Code.INTERNAL, "the audio is not finite; try dtype float32")
    return bytes((samples * 32768).round().clip(-32768, 32767).astype("<i2").tobytes())
