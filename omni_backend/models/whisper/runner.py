"""Transcribes the audio in a request's messages.

A step decodes one window of a recording once, so a long recording does not hold up other requests.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import SpeechParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid, shown, warn
from omni_backend.executor.result import Result
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.audio import MAX_SECONDS, MAX_TRANSCRIBED_SECONDS, Samples, blocks_of
from omni_backend.media.inputs import read_once
from omni_backend.media.voice_activity import RATE, speech_probabilities
from omni_backend.messages import Add, Report, Transcript
from omni_backend.models.whisper.attempts import Attempt
from omni_backend.models.whisper.decoding import DecodingOptions, WindowDecoder
from omni_backend.models.whisper.recording import Recording
from omni_backend.models.whisper.windows import Window, WindowReader
from omni_backend.ops.device import Placement
from omni_backend.runners.base import Batch, Runner, RunnerSpec
from omni_backend.scheduler.request import RequestSpec
from omni_backend.text.control_tokens import ControlTokens


@dataclass
class TranscriptionState:
    recordings: list[Recording]
    params: SpeechParams

    @property
    def unfinished(self) -> list[Recording]:
        return [recording for recording in self.recordings if not recording.reader.finished]


@dataclass
class WindowStep:
    """Holds the window that a step decodes for one recording, and the result."""

    recording: Recording
    window: Window
    attempt: Attempt | None = None  # stays None for a window without speech


def _count_samples(blocks: Callable[[], Iterator[Samples]]) -> int:
    return sum(map(len, blocks()))


class Transcriber(Runner[TranscriptionState]):
    """Runs a `transcribe` stage."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._decoder = WindowDecoder(checkpoint, placement)
        self._control_tokens = ControlTokens(self._decoder.tokenizer)
        saturation = 1 if placement.device.type == "cpu" else 16  # the most windows in one step
        config = self._decoder.model.config
        positions = config.max_source_positions + config.max_target_positions
        kv_elements = 2 * config.decoder_layers * positions * config.d_model
        encoder_elements = 4 * config.max_source_positions * config.encoder_ffn_dim
        self.spec = RunnerSpec(
            weight_bytes=weight_bytes(self._decoder.model),
            workspace_bytes=saturation * (kv_elements + encoder_elements) * placement.dtype.itemsize,
            saturation=saturation,
        )

    def prepare(self, add: Add) -> tuple[RequestSpec, TranscriptionState]:
        params = add.query.params
        assert isinstance(params, SpeechParams)
        if params.timestamps == "word" and not getattr(self._decoder.model.generation_config, "alignment_heads", None):
            raise invalid("timestamps", "this checkpoint names no alignment_heads, which word timestamps need")
        # A retry samples at a higher temperature. A greedy request gets a fixed seed, so its transcript is repeatable.
        seed = add.query.seed if params.transcription_temperature else params.seed
        options = DecodingOptions(
            language=self._language(params),
            translate=params.translate,
            prompt=self._prompt(params.transcription_prompt),
            timestamps=params.timestamps,
            temperature=params.transcription_temperature,
            seed=seed or 0,
        )
        limit = MAX_TRANSCRIBED_SECONDS if params.transcribe else MAX_SECONDS
        recordings = []
        for message in add.query.messages:
            if message.audio:
                blocks = partial(blocks_of, message.audio, RATE, limit)
                length = read_once(message.audio, partial(_count_samples, blocks))
                reader = WindowReader(
                    blocks(), length=length, size=self._decoder.features.n_samples, detect=speech_probabilities
                )
                recordings.append(Recording(reader, options, self._decoder))
        return RequestSpec((), step_tokens=1), TranscriptionState(recordings, params)

    def forward(self, batch: Batch[TranscriptionState], cache: KVCache) -> Sequence[WindowStep]:
        steps = []
        for _, task in batch:
            recording = task.unfinished[0]
            steps.append(WindowStep(recording, recording.reader.window()))
        groups = defaultdict(list)
        for step in steps:
            if step.window.speech:
                groups[step.recording.options_for(step.window)].append(step)
        for options, group in groups.items():
            if options.temperature:
                # A batch shares one random generator, so a window's tokens would depend on its neighbours.
                for step in group:
                    self._decode([step], options)
            else:
                self._decode(group, options)
        return steps

    def advance(self, task: TranscriptionState, output: WindowStep) -> Result:
        output.recording.advance(output.window, output.attempt)
        if task.unfinished:
            return Result()
        texts = tuple(self._decoder.text_of(recording.tokens).strip() for recording in task.recordings)
        report = None
        if task.params.transcribe:
            report = Report(facts=_transcript_details(task.recordings[-1], task.params))
        return Result(done=True, output=Transcript(texts), report=report)

    def _decode(self, steps: Sequence[WindowStep], options: DecodingOptions) -> None:
        attempts = self._decoder.decode([step.window for step in steps], options)
        for step, attempt in zip(steps, attempts, strict=True):
            step.attempt = attempt

    def _language(self, params: SpeechParams) -> str | None:
        """Returns the code of the requested language.

        It is None if the language is to be detected, or the model knows only English.
        """
        languages = self._decoder.languages
        if params.translate and not languages:
            raise invalid("translate", "this model knows only English")
        name = (params.language or "").lower()
        code = TO_LANGUAGE_CODE.get(name)
        if not code:
            code = name.replace("_", "-").partition("-")[0]  # drops the region of a locale such as pt_BR
        known_codes = languages.values() or {"en"}
        if code and code not in known_codes:
            raise invalid("language", f"this model does not know {shown(params.language)}; give a code such as en")
        return code if code and languages else None

    def _prompt(self, text: str) -> tuple[int, ...]:
        if not text.strip():
            return ()
        escaped = self._control_tokens.escape(" " + text.strip())
        tokens = self._control_tokens.encode(escaped, add_special_tokens=False)
        limit = self._decoder.model.config.max_target_positions // 2 - 1
        if len(tokens) > limit:
            warn("transcription_prompt", f"only its last {limit} tokens count")
        start_token = self._decoder.tokenizer.convert_tokens_to_ids("<|startofprev|>")
        return start_token, *tokens[-limit:]


def _transcript_details(recording: Recording, params: SpeechParams) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "duration": recording.reader.length / RATE,
        "language": LANGUAGES.get(recording.language or "en"),
    }
    if params.timestamps:
        facts["segments"] = recording.segments
    if params.timestamps == "word":
        facts["words"] = recording.words
    return facts


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Transcriber:
    return Transcriber(checkpoint, placement)
