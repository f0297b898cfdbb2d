import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_backend.gateway.errors import ApiError
from omni_backend.gateway.realtime.turns import BYTES_PER_MS, MAX_BYTES, InputAudioBuffer, TurnDetection
from omni_backend.media.voice_activity import VoiceActivity


def sound(*spans):
    """Milliseconds of silence and of noise, in turn."""
    rng = np.random.default_rng(0)
    return b"".join(rng.normal(0, 3000 * (at % 2), 24 * ms).astype("<i2").tobytes() for at, ms in enumerate(spans))


def loud(frame):
    return float(frame.std() > 0.02)


@given(st.integers(301, 9999))
def test_speech_is_found_however_it_arrives_and_a_click_or_a_pause_is_no_turn(size):
    audio, buffer = sound(400, 20, 604, 400, 300, 420, 900), InputAudioBuffer(loud)
    found = [
        each for at in range(0, len(audio), size) for each in buffer.append(audio[at : at + size], TurnDetection())
    ]
    assert found == [(724, None), (2656, audio[724 * BYTES_PER_MS : 2656 * BYTES_PER_MS])]


def test_loud_noise_is_not_speech():
    assert not list(InputAudioBuffer(VoiceActivity()).append(sound(300, 3000, 900), TurnDetection()))


def test_silence_is_not_kept_and_the_buffer_is_bounded():
    buffer = InputAudioBuffer(loud)
    assert not list(buffer.append(sound(4992), TurnDetection()))
    assert len(buffer.take_all()) == 300 * BYTES_PER_MS
    with pytest.raises(ApiError, match="more than 120 s"):
        list(buffer.append(bytes(MAX_BYTES + 1), None))
