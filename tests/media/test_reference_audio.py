import numpy as np
import pytest

from omni_backend.errors import Code, RequestError
from omni_backend.media.reference_audio import read_reference
from tests.support.sound import audio_file, piped_file

RATE = 24_000


def tone(seconds, rate=16_000, level=0.5):
    return level * np.sin(2 * np.pi * 220 * np.arange(round(rate * seconds)) / rate)


def damaged(file):
    """Overwrites a few bytes in each tenth of a file, after its header."""
    file = bytearray(file)
    for start in range(len(file) // 5, len(file) - 300, len(file) // 10):
        file[start : start + 300] = np.random.default_rng(start).bytes(300)
    return bytes(file)


def click():
    samples = np.zeros(48_000)
    samples[20_000:20_100] = 0.9
    return samples


def test_samples_at_the_models_rate_are_unchanged():
    samples = tone(2, RATE).astype(np.float32)
    assert np.array_equal(read_reference(audio_file(samples, RATE, subtype="FLOAT"), RATE), samples)


@pytest.mark.parametrize("seconds", [1, 30])
@pytest.mark.parametrize(
    ("container", "codec"),
    [("webm", "libopus"), ("mp4", "aac"), ("mp3", "libmp3lame"), ("wav", "pcm_s16le"), ("flac", "flac")],
)
def test_what_browsers_phones_and_pipes_write_is_taken_at_both_limits(container, codec, seconds):
    samples = read_reference(piped_file(tone(seconds, 16_000), 16_000, container, codec), RATE)
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.2)
    assert np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples) == pytest.approx(220, abs=2)


def test_a_quiet_recording_and_a_tagged_one_are_taken():
    assert len(read_reference(audio_file(tone(2, level=0.004)), RATE)) == 2 * RATE
    tagged = audio_file(tone(2), kind="MP3") + b"TAG" + b"A title".ljust(125, b"\0")
    assert len(read_reference(tagged, RATE)) / RATE == pytest.approx(2, abs=0.1)


REFUSED = {
    "zeros": (lambda: audio_file(np.zeros(48_000)), "is silent"),
    "a muted microphone": (lambda: audio_file(np.random.default_rng(0).normal(0.02, 1e-4, 48_000)), "is silent"),
    "a click": (lambda: audio_file(click()), "is silent"),
    "short": (lambda: audio_file(tone(0.9)), "is too short: it lasts 0.90 s"),
    "no samples": (lambda: audio_file(np.zeros(0)), "is too short: it lasts 0.00 s"),
    "long": (lambda: audio_file(tone(31), kind="FLAC"), "is longer than the limit of 30 s"),
    "no file": (lambda: b"", "is not a sound or video file"),
    "text": (lambda: b"These are my words. " * 100, "is not a sound or video file"),
    "half a WAV file": (lambda: audio_file(tone(4))[:64_000], "is cut off"),
    "half a FLAC file": (lambda: audio_file(tone(8), kind="FLAC")[:30_001], "is corrupt"),
    "damaged FLAC": (lambda: damaged(audio_file(tone(8), kind="FLAC")), "is corrupt"),
    "damaged MP3": (lambda: damaged(audio_file(tone(8), kind="MP3")), "is corrupt"),
    "not numbers": (lambda: audio_file(np.full(32_000, np.nan), subtype="FLOAT"), "is corrupt"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_recording_that_would_give_a_wrong_voice_is_refused_with_the_cause(case):
    make, cause = REFUSED[case]
    with pytest.raises(RequestError, match=f"^ref_audio: {cause}") as refusal:
        read_reference(make(), RATE)
    assert (refusal.value.code, refusal.value.details.field) == (Code.INVALID_ARG, "ref_audio")
