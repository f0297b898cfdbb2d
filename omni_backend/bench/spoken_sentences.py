"""Has Piper's voices speak the transcription suite's sentences. Every run gets the same audio."""

import functools
import io
import wave
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import soxr

from omni_backend.bench.sentences import SENTENCES
from omni_backend.config.params import SpeechParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import ROLE_MODELS, StageConfig
from omni_backend.errors import StartError
from omni_backend.media.audio import Samples, at_speed, to_pcm
from omni_backend.media.voice_activity import RATE
from omni_backend.models.piper.files import locate_voices, voice_files
from omni_backend.models.piper.runner import Speaker
from omni_backend.ops.device import cores

CLIP_SECONDS = 6
MIN_SPEECH_SECONDS = 5  # in such a clip
PAUSE_SECONDS = 0.5  # between the sentences of a long recording
FAST_SPEED = 1.6
SIGNAL_TO_NOISE_DB = 5


class Recording(NamedTuple):
    text: str
    samples: Samples

    @property
    def seconds(self) -> float:
        return len(self.samples) / RATE

    def file(self) -> bytes:
        """Returns the recording as a WAV file."""
        content = io.BytesIO()
        with wave.open(content, "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(to_pcm(self.samples))
        return content.getvalue()


def clips(count: int) -> list[Recording]:
    """Returns different recordings of exactly CLIP_SECONDS, each of one sentence."""
    fitting = (each for each in _spoken() if MIN_SPEECH_SECONDS <= each.seconds <= CLIP_SECONDS)
    chosen = list(islice(fitting, count))
    if len(chosen) < count:
        raise StartError(f"--clients: only {len(chosen)} of the sentences fit a clip of {CLIP_SECONDS} s")
    return [Recording(text, np.pad(samples, (0, CLIP_SECONDS * RATE - len(samples)))) for text, samples in chosen]


def long_recording(seconds: float) -> Recording:
    """Joins whole sentences until they last that long."""
    pause = np.zeros(int(PAUSE_SECONDS * RATE), np.float32)
    texts: list[str] = []
    parts: list[Samples] = []
    while sum(map(len, parts)) < seconds * RATE:
        text, samples = _speak(len(texts) % len(SENTENCES))
        texts.append(text)
        parts += [samples, pause]
    return Recording(" ".join(texts), np.concatenate(parts))


def hard_sentences(count: int) -> list[Recording]:
    """Returns the first sentences. Of each four, one is clear, one noisy, one fast, and one both noisy and fast."""
    recordings = []
    for index, (text, samples) in enumerate(islice(_spoken(), count)):
        if index % 4 in (2, 3):
            samples = at_speed(samples, RATE, FAST_SPEED)
        if index % 4 in (1, 3):
            samples = _with_noise(samples, seed=index)
        recordings.append(Recording(text, samples))
    return recordings


def _with_noise(samples: Samples, seed: int) -> Samples:
    level = samples.std() / 10 ** (SIGNAL_TO_NOISE_DB / 20)
    noisy = samples + np.random.default_rng(seed).normal(0, level, len(samples))
    return (noisy / max(np.abs(noisy).max(), 1)).astype(np.float32)


def _spoken() -> Iterator[Recording]:
    return map(_speak, range(len(SENTENCES)))


@functools.cache
def _speak(index: int) -> Recording:
    speaker = _speaker()
    name = speaker.voices[index % len(speaker.voices)]
    audio = speaker.speak(speaker.voice(SpeechParams(voice=name)), SENTENCES[index])
    samples = np.frombuffer(audio.samples, np.int16).astype(np.float32) / np.iinfo(np.int16).max
    return Recording(SENTENCES[index], soxr.resample(samples, audio.rate, RATE))


@functools.cache
def _speaker() -> Speaker:
    files = voice_files(locate_voices(ROLE_MODELS[Role.SPEAK], None), None)
    return Speaker(files, cores(), StageConfig())
