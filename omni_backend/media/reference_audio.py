"""Reads the recording of a voice that is to be cloned, and refuses one that would give a wrong voice."""

import numpy as np

from omni_backend.errors import RequestError, invalid
from omni_backend.media.audio import Samples, decode_frames, resampled

MIN_SECONDS = 1  # These two limits are vLLM-Omni's.
MAX_SECONDS = 30
_PADDING_SECONDS = 0.2  # A lossy encoder adds silence, which must not take a recording past the limit.
_FRAME_SECONDS = 0.02
_SILENCE_DECIBELS = -60  # relative to full scale
_MIN_SOUND_SECONDS = 0.25  # so that a click in the silence does not count as sound
_UNKNOWN_WAV_SIZE = 0x7FFF_0000  # A program that writes to a pipe puts at least this size in the header.
_WAV_HEADER_SLACK = 64  # Some programs count the header's own bytes wrongly.


def read_reference(file: bytes, rate: int) -> Samples:
    """Returns a recording's mono samples at `rate`. Refuses one that is damaged, too short, too long or silent."""
    _check_wav_is_whole(file)
    blocks = []
    seconds = 0.0
    for block in resampled(decode_frames("ref_audio", file, strict=True), rate):
        blocks.append(block)
        seconds += len(block) / rate
        if seconds > MAX_SECONDS + _PADDING_SECONDS:
            raise _refusal(f"is longer than the limit of {MAX_SECONDS} s; 3 to 15 s of speech are enough")
    if round(seconds, 2) < MIN_SECONDS:
        raise _refusal(f"is too short: it lasts {seconds:.2f} s, and a voice needs at least {MIN_SECONDS} s")
    samples = np.concatenate(blocks)
    if _seconds_of_sound(samples, rate) < _MIN_SOUND_SECONDS:
        raise _refusal(f"is silent: less than {_MIN_SOUND_SECONDS} s of it is louder than {_SILENCE_DECIBELS} dBFS")
    return samples


def _check_wav_is_whole(file: bytes) -> None:
    """Refuses a WAV file that was cut off. FFmpeg would read its first part, which no longer fits the transcript."""
    if file[:4] != b"RIFF":
        return
    size = 8 + int.from_bytes(file[4:8], "little")
    if len(file) + _WAV_HEADER_SLACK < size < _UNKNOWN_WAV_SIZE:
        raise _refusal(f"is cut off: its header promises {size} bytes, and it has {len(file)}")


def _seconds_of_sound(samples: Samples, rate: int) -> float:
    frame_length = round(_FRAME_SECONDS * rate)
    frames = samples[: len(samples) - len(samples) % frame_length].reshape(-1, frame_length)
    levels = frames.std(axis=1)  # The deviation leaves out a constant offset, which nobody hears.
    return int(np.count_nonzero(levels > 10 ** (_SILENCE_DECIBELS / 20))) * _FRAME_SECONDS


def _refusal(cause: str) -> RequestError:
    return invalid("ref_audio", cause)
