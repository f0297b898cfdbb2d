"""Transcribes the audio in a request's messages, in one step."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from transformers import AutoFeatureExtractor, AutoTokenizer, WhisperForConditionalGeneration
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE
from transformers.utils import logging

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import SpeechParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid, shown
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.pretrained import load_pretrained
from omni_backend.media.audio import Samples, read_recording
from omni_backend.messages import Add, Transcript
from omni_backend.ops.device import Placement
from omni_backend.scheduler.request import Job
from omni_backend.worker.result import Result
from omni_backend.worker.runner import Batch, Runner, weight_bytes


@dataclass(frozen=True)
class TranscriptionState:
    recordings: list[Samples]
    language: str | None


class Transcriber(Runner[TranscriptionState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        logging.set_verbosity_error()  # `generate` has remarks on Whisper's own defaults at every call
        self._placement = placement
        self._model = load_pretrained(
            WhisperForConditionalGeneration, checkpoint, "", placement.device, placement.dtype
        )
        self._features: Any = AutoFeatureExtractor.from_pretrained(checkpoint.folder)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self._languages = {name.strip("<|>") for name in getattr(self._model.generation_config, "lang_to_id", ())}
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
        language = params.language and TO_LANGUAGE_CODE.get(params.language.lower(), params.language.lower())
        if language and language not in (self._languages or {"en"}):
            raise invalid("language", f"this model does not know {shown(params.language)}; give a code such as en")
        rate = self._features.sampling_rate
        recordings = [read_recording(message.audio, rate) for message in add.query.messages if message.audio]
        return Job((), step_tokens=1), TranscriptionState(
            recordings, language if language and self._languages else None
        )

    def forward(self, batch: Batch[TranscriptionState], cache: KVCache) -> Sequence[Transcript]:
        # What is longer than Whisper's window is decoded in another way, which must not touch its neighbours.
        groups = defaultdict(list)
        for _, task in batch:
            for samples in task.recordings:
                groups[task.language, len(samples) > self._features.n_samples].append(samples)
        texts = {
            id(samples): text
            for key, group in groups.items()
            for samples, text in zip(group, self._transcribe(group, *key), strict=True)
        }
        return [Transcript(tuple(texts[id(samples)] for samples in task.recordings)) for _, task in batch]

    def advance(self, task: TranscriptionState, output: Transcript) -> Result:
        return Result(done=True, output=output)

    def _transcribe(self, recordings: list[Samples], language: str | None, long: bool) -> list[str]:
        inputs = self._features(
            recordings,
            sampling_rate=self._features.sampling_rate,
            padding="longest" if long else "max_length",
            truncation=False,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self._placement.device, self._placement.dtype)
        options = {"task": "transcribe", "language": language} if self._languages else {}
        tokens = self._model.generate(**inputs, return_timestamps=long, **options)
        return [text.strip() for text in self._tokenizer.batch_decode(tokens, skip_special_tokens=True)]


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Transcriber:
    return Transcriber(checkpoint, placement)
