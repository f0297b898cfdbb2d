"""Transcribes the audio in a request's messages. A step hears one window of each recording, which is 30 s."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoFeatureExtractor, AutoTokenizer, WhisperForConditionalGeneration
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE
from transformers.utils import logging

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import SpeechParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid, shown, warn
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.pretrained import load_pretrained
from omni_backend.media.audio import MAX_SECONDS, MAX_TRANSCRIBED_SECONDS, Samples, blocks_of
from omni_backend.media.inputs import read_once
from omni_backend.media.voice_activity import has_speech
from omni_backend.messages import Add, Report, Transcript
from omni_backend.models.whisper.segments import Heard, segments_of, words_of
from omni_backend.ops.device import Placement
from omni_backend.scheduler.request import Job
from omni_backend.worker.result import Result
from omni_backend.worker.runner import Batch, Runner, weight_bytes

# Whisper makes words up for silence and noise. White noise reaches 0.15, and one word at -50 dB about 0.4.
SPEECH_THRESHOLD = 0.25


class Style(NamedTuple):
    """Windows are decoded together if this is the same."""

    language: str | None
    translate: bool
    prompt: tuple[int, ...]
    temperature: float
    timestamps: str | None  # those that the client wants
    seed: int  # 0 unless it samples


@dataclass
class Recording:
    """It is decoded as it is heard: a small file can hold an hour, and many may be waiting."""

    blocks: Iterator[Samples]
    length: int  # in samples, as `done`
    style: Style
    done: int = 0
    ahead: Samples = field(default_factory=lambda: np.zeros(0, np.float32))  # decoded, from `done` on
    tokens: list[int] = field(default_factory=list)
    segments: list[dict[str, Any]] = field(default_factory=list)
    words: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class TranscriptionState:
    recordings: list[Recording]
    params: SpeechParams

    @property
    def unfinished(self) -> list[Recording]:
        return [each for each in self.recordings if each.done < each.length]


def _length(blocks: Callable[[], Iterator[Samples]]) -> int:
    return sum(map(len, blocks()))


class Transcriber(Runner[TranscriptionState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        logging.set_verbosity_error()  # `generate` has remarks on Whisper's own defaults at every call
        self._placement = placement
        self._model = load_pretrained(
            WhisperForConditionalGeneration, checkpoint, "", placement.device, placement.dtype
        )
        self._features: Any = AutoFeatureExtractor.from_pretrained(checkpoint.folder)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self._generation, self._rate = self._model.generation_config, self._features.sampling_rate
        self._languages = {at: name.strip("<|>") for name, at in getattr(self._generation, "lang_to_id", {}).items()}
        self.saturation = 1 if placement.device.type == "cpu" else 16
        config, self.weight_bytes = self._model.config, weight_bytes(self._model)
        cached = (
            2 * config.decoder_layers * (config.max_source_positions + config.max_target_positions) * config.d_model
        )
        encoding = 4 * config.max_source_positions * config.encoder_ffn_dim
        self.workspace_bytes = self.saturation * (cached + encoding) * placement.dtype.itemsize

    def prepare(self, add: Add) -> tuple[Job, TranscriptionState]:
        params = add.query.params
        assert isinstance(params, SpeechParams)
        if params.timestamps == "word" and not getattr(self._generation, "alignment_heads", None):
            raise invalid("timestamps", "this checkpoint names no alignment_heads, which those of words need")
        heat = params.transcription_temperature
        style = Style(
            self._language(params),
            *(params.translate, self._prompt(params.transcription_prompt), heat, params.timestamps),
            add.query.seed if heat else 0,
        )
        limit, recordings = MAX_TRANSCRIBED_SECONDS if params.transcribe else MAX_SECONDS, []
        for message in add.query.messages:
            if message.audio:
                blocks = partial(blocks_of, message.audio, self._rate, limit)
                length = read_once(message.audio, partial(_length, blocks))
                recordings.append(Recording(blocks(), length, style))
        return Job((), step_tokens=1), TranscriptionState(recordings, params)

    def forward(self, batch: Batch[TranscriptionState], cache: KVCache) -> Sequence[list[Heard | None]]:
        groups, heard = defaultdict(list), dict[int, Heard]()
        for recording in (each for _, task in batch for each in task.unfinished):
            if has_speech(self._window(recording), SPEECH_THRESHOLD):
                groups[recording.style, recording.style.temperature and id(recording)].append(recording)
        for (style, _), group in groups.items():
            heard |= zip(map(id, group), self._hear([*map(self._window, group)], style), strict=True)
        return [[heard.get(id(recording)) for recording in task.unfinished] for _, task in batch]

    def advance(self, task: TranscriptionState, output: list[Heard | None]) -> Result:
        for recording, heard in zip(task.unfinished, output, strict=True):
            taken = self._take(recording, heard) if heard else self._features.n_samples
            recording.done, recording.ahead = recording.done + taken, recording.ahead[taken:]
        if task.unfinished:
            return Result()
        last, facts = task.recordings[-1], dict[str, Any]()
        if task.params.transcribe:
            facts = {"duration": last.length / self._rate, "language": LANGUAGES.get(last.style.language or "en")}
            facts |= {"segments": last.segments} if task.params.timestamps else {}
            facts |= {"words": last.words} if task.params.timestamps == "word" else {}
        texts = tuple(self._text(each.tokens).strip() for each in task.recordings)
        return Result(done=True, output=Transcript(texts), report=Report(facts=facts) if facts else None)

    def _language(self, params: SpeechParams) -> str | None:
        if params.translate and not self._languages:
            raise invalid("translate", "this model knows only English")
        name = (params.language or "").lower()
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        if code and code not in (self._languages.values() or {"en"}):
            raise invalid("language", f"this model does not know {shown(params.language)}; give a code such as en")
        return code if code and self._languages else None

    def _prompt(self, text: str) -> tuple[int, ...]:
        if not text.strip():
            return ()
        try:
            first, *words = self._tokenizer.get_prompt_ids(text).tolist()
        except ValueError:
            raise invalid("transcription_prompt", "has one of the model's special tokens") from None
        if len(words) > (most := self._model.config.max_target_positions // 2 - 1):
            warn("transcription_prompt", f"only its last {most} tokens count")
        return first, *words[-most:]

    def _window(self, recording: Recording) -> Samples:
        parts, missing = [recording.ahead], self._features.n_samples - len(recording.ahead)
        while missing > 0 and (block := next(recording.blocks, None)) is not None:
            parts.append(block)
            missing -= len(block)
        recording.ahead = np.concatenate(parts)
        return recording.ahead[: self._features.n_samples]

    def _text(self, tokens: Sequence[int]) -> str:
        return str(self._tokenizer.decode([token for token in tokens if token < self._tokenizer.eos_token_id]))

    def _hear(self, windows: list[Samples], style: Style) -> list[Heard]:
        device = self._placement.device
        inputs = self._features(windows, sampling_rate=self._rate, return_attention_mask=True, return_tensors="pt")
        options: dict[str, Any] = {"prompt_ids": torch.tensor(style.prompt, device=device)} if style.prompt else {}
        if self._languages:
            options |= {"task": "translate" if style.translate else "transcribe", "language": style.language}
        if style.temperature:
            torch.manual_seed(style.seed)  # `generate` takes no generator, and nothing else draws in this process
        encoded = self._model.get_encoder()(inputs.input_features.to(device, self._placement.dtype))
        found = self._model.generate(
            encoder_outputs=encoded,
            attention_mask=inputs.attention_mask.to(device),
            return_timestamps=True,  # without them, Whisper often stops at the first pause
            return_token_timestamps=style.timestamps == "word",
            temperature=max(style.temperature, 1e-3) if style.temperature else 0.0,
            force_unique_generate_call=True,
            **options,
        )
        sequences = found["sequences"] if style.timestamps == "word" else found
        times = found["token_timestamps"].tolist() if style.timestamps == "word" else [[]] * len(windows)
        parts = zip(sequences, times, encoded.last_hidden_state, strict=True)
        return [self._heard(*each, style) for each in parts]

    def _heard(self, sequence: Tensor, times: list[float], encoded: Tensor, style: Style) -> Heard:
        tokens, end = sequence.tolist(), self._tokenizer.eos_token_id
        start = len(style.prompt)
        stop = tokens.index(end, start) if end in tokens[start:] else len(tokens)
        language = next((self._languages[token] for token in tokens[start:stop] if token in self._languages), None)
        logprobs, silence = [0.0] * stop, 0.0
        if style.timestamps:
            sequence = sequence.to(encoded.device)  # with word timestamps, `generate` returns it on the CPU
            logits = self._model(encoder_outputs=(encoded[None],), decoder_input_ids=sequence[None, :stop]).logits
            scores = F.log_softmax(logits[0].float(), 1)
            logprobs[1:] = scores[:-1].gather(1, sequence[1:stop, None])[:, 0].tolist()
            silence = float(scores[start, self._generation.no_timestamps_token_id - 1].exp())
        return Heard(tokens[start:stop], times[start : stop + 1], logprobs[start:], silence, language)

    def _take(self, recording: Recording, heard: Heard) -> int:
        """Returns how many of the window's samples are done with."""
        style, size, offset = recording.style, len(self._window(recording)), recording.done / self._rate
        recording.style = style._replace(language=heard.language)
        first_time, last = self._generation.no_timestamps_token_id + 1, recording.done + size == recording.length
        segments, seconds = segments_of(heard.tokens, first_time, size / self._rate, last)
        for start, end, places in segments:
            spoken = [at for at in places if heard.tokens[at] < self._tokenizer.eos_token_id]
            if not (text := self._text(tokens := [heard.tokens[at] for at in spoken])).strip():
                continue
            recording.tokens += tokens
            recording.segments.append(
                {"id": len(recording.segments), "seek": recording.done // self._features.hop_length}
                | {"start": round(offset + start, 2), "end": round(offset + end, 2), "text": text, "tokens": tokens}
                | {
                    "temperature": style.temperature,
                    "avg_logprob": sum(heard.logprobs[at] for at in spoken) / len(spoken),
                }
                | {"compression_ratio": len(text.encode()) / len(zlib.compress(text.encode()))}
                | {"no_speech_prob": heard.silence}
            )
            recording.words += words_of(heard, spoken, self._text, offset, end) if heard.times else []
        return round(seconds * self._rate)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Transcriber:
    return Transcriber(checkpoint, placement)
