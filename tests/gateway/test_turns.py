import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_backend.gateway.errors import ApiError
from omni_backend.gateway.realtime.turns import BYTES_PER_MS, MAX_BYTES, Detection, Listening


def sound(*spans):
    """Milliseconds of silence and of noise, in turn."""
    rng = np.random.default_rng(0)
    return b"".join(rng.normal(0, 3000 * (at % 2), 24 * ms).astype("<i2").tobytes() for at, ms in enumerate(spans))


@given(st.integers(301, 9999))
def test_speech_is_found_however_it_arrives_and_a_click_or_a_pause_is_no_turn(size):
    audio, listening = sound(400, 20, 580, 400, 300, 400, 900), Listening()
    found = [each for at in range(0, len(audio), size) for each in listening.append(audio[at : at + size], Detection())]
    assert found == [(700, None), (2600, audio[700 * BYTES_PER_MS : 2600 * BYTES_PER_MS])]


def test_silence_is_not_kept_and_the_buffer_is_bounded():
    listening = Listening()
    assert not list(listening.append(sound(5000), Detection()))
    assert len(listening.take_all()) == 300 * BYTES_PER_MS
    with pytest.raises(ApiError, match="more than 120 s"):
        list(listening.append(bytes(MAX_BYTES + 1), None))
