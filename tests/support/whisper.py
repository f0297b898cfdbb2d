"""Speech for Whisper to hear, a view of its steps, and what transformers generates for the same windows."""

import base64
import json
import threading
from functools import cache

import numpy as np
import soxr
import torch
from piper import PiperVoice, SynthesisConfig
from transformers import (
    AutoFeatureExtractor,
    AutoTokenizer,
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
)

from omni_backend.media.voice_activity import RATE
from omni_backend.models.piper.files import locate_voices, voice_files
from tests.support.local import result
from tests.support.server import eventually
from tests.support.sound import audio_file

TINY = "openai/whisper-tiny"
SORRY = "We are sorry for the delay."
HOUSE = "The old house has a green door."
RIVER = "Nobody knew where the river ended. The children played outside until it was dark."


@cache
def _voice():
    return PiperVoice.load(voice_files(locate_voices("rhasspy/piper-voices", None), None)["en_US-john-medium"])


@cache
def say(text):
    style = SynthesisConfig(noise_scale=0, noise_w_scale=0, normalize_audio=False)
    samples = np.concatenate([chunk.audio_float_array for chunk in _voice().synthesize(text, style)])
    return soxr.resample(samples, _voice().config.sample_rate, RATE)


def save_random_whisper(folder, **generation):
    """Saves a small model with whisper-tiny's vocabulary and windows of 2 s, and changes its generation config."""
    config = WhisperConfig.from_pretrained(
        TINY,
        d_model=128,
        encoder_ffn_dim=128,
        decoder_ffn_dim=128,
        encoder_layers=1,
        decoder_layers=2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        max_source_positions=100,
        max_target_positions=12,
        init_std=0.2,  # so that attention is far from uniform
    )
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    WhisperFeatureExtractor(chunk_length=2).save_pretrained(folder)
    AutoTokenizer.from_pretrained(TINY).save_pretrained(folder)
    published = GenerationConfig.from_pretrained(TINY).to_diff_dict()
    values = published | {"max_length": 12, "alignment_heads": [[0, 1], [1, 0]]} | generation
    kept = {name: value for name, value in values.items() if value is not None}
    (folder / "generation_config.json").write_text(json.dumps(kept))
    return folder


def submit(pipeline, samples, **options):
    tensors = {"audio": [base64.b64encode(audio_file(samples))], "text_input": []}
    return pipeline.submit("", tensors=tensors, transcribe=True, **options)


def transcribe(pipeline, samples, **options):
    return result(submit(pipeline, samples, **options))


def runner_of(pipeline):
    return pipeline.stages["asr"].parts.worker.runner


class Steps:
    """Records the windows of each of a pipeline's steps. `before` is called before a step, with its number."""

    def __init__(self, pipeline, monkeypatch, before=lambda number: None):
        self.batches = []
        self.encoded = []  # each window, as often as the encoder has run on it
        decoder = runner_of(pipeline)._decoder
        step = decoder.step

        def record(windows, cache):
            before(len(self.batches))
            self.batches.append([window.state for window in windows])
            self.encoded += [window.state for window in windows if window.is_new]
            return step(windows, cache)

        monkeypatch.setattr(decoder, "step", record)

    @property
    def largest(self):
        return max(map(len, self.batches))


def steps_once_all_arrive(pipeline, monkeypatch, requests, at_step=0):
    """Holds one step back until so many requests are prepared. The event is set when that step is reached."""
    scheduler = pipeline.stages["asr"].engine.core.scheduler
    reached = threading.Event()

    def wait(number):
        if number == at_step:
            reached.set()
            eventually(lambda: sum(each.task is not None for each in list(scheduler.requests.values())) == requests)

    return Steps(pipeline, monkeypatch, wait), reached


class Library:
    """Runs transformers' Whisper in float32."""

    def __init__(self, model):
        self.model = WhisperForConditionalGeneration.from_pretrained(model, dtype=torch.float32)
        self._features = AutoFeatureExtractor.from_pretrained(model)

    @torch.inference_mode()
    def generate(self, samples, **options):
        inputs = self._features(samples, sampling_rate=RATE, return_attention_mask=True, return_tensors="pt")
        return self.model.generate(**inputs, return_timestamps=True, force_unique_generate_call=True, **options)

    def assert_same_tokens(self, state, **options):
        """Compares the prefix and the greedy tokens of a window's first attempt."""
        first = state._attempts[0]
        ours = [*state.prefix, *first.tokens]
        (theirs,) = self.generate(state.window.samples, max_new_tokens=len(first.logprobs), **options).tolist()
        assert ours + [self.model.config.eos_token_id] * first.ended == theirs
