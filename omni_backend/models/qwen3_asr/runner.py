"""Transcribes the audio in a request's messages with Qwen3-ASR.

Each window of a recording is an ordinary generation, so it is batched, cached and preempted like any other. A request
generates its windows one after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from typing import Any

import numpy as np
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import SpeechParams, TextParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import Code, RequestError, invalid, too_long, warn
from omni_backend.executor.result import Result
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.media.voice_activity import RATE
from omni_backend.messages import Add, Report, Transcript, TranscriptDelta
from omni_backend.models.qwen3_asr.model import Qwen3ASR, read_config
from omni_backend.models.qwen3_asr.output import OutputParser
from omni_backend.models.qwen3_asr.prompt import WINDOW_SAMPLES, PromptBuilder, language_name
from omni_backend.models.qwen3_asr.transcript import Recording
from omni_backend.ops.device import MemoryMeter, Placement
from omni_backend.runners.base import Batch, OverlappingRunner, RunnerSpec
from omni_backend.runners.media_encoder import advance_encoder, encoder_inputs, make_resumable
from omni_backend.runners.media_prompt import Media, Prompt, pieces_in
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.sampling_step import SamplingStep
from omni_backend.runners.transcription.windows import Window, open_windows
from omni_backend.runners.vision_runner import ENCODER_WORKSPACE_BYTES
from omni_backend.sampling.sampler import Choice, Pending, SamplerOutput, SamplingState
from omni_backend.scheduler.request import RequestSpec
from omni_backend.text.vocabulary import Vocabulary

MAX_MODEL_LEN = 4096  # holds a window, its transcript and a long context
# These bound what is generated for a window. Speech takes far fewer tokens, so only a loop reaches the bound.
MAX_TOKENS_PER_SECOND = 24
SPARE_TOKENS = 32
# This much of max_model_len is kept for a whole window, its marks and its transcript. The context gets the rest.
WINDOW_TOKENS = 1200
MAX_WARNINGS = 8  # They may have to fit in an HTTP header.


@dataclass(kw_only=True)
class WindowState(SamplingState):
    """Holds the generation of one window."""

    window: Window
    media: list[Media]
    output: OutputParser
    finished: bool = False


@dataclass(kw_only=True)
class TranscriptionState:
    add: Add
    params: SpeechParams
    language: str | None  # the model's name for the forced language
    before_audio: list[int]
    after_audio: list[int]
    recordings: list[Recording]
    current: WindowState = field(init=False)
    windows_done: int = 0
    warnings: list[str] = field(default_factory=list)
    unsent_progress: list[int] = field(default_factory=list)
    sent_characters: int = 0

    @property
    def recording(self) -> Recording | None:
        """Returns the recording that the current window belongs to, or None once all are finished."""
        return next((each for each in self.recordings if not each.reader.finished), None)


class Qwen3ASRRunner(OverlappingRunner[TranscriptionState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        config = read_config(checkpoint)
        self._model = Qwen3ASR(config, open_weights(checkpoint, placement, accepts_quantized=True), placement)
        self._model_runner = ModelRunner(self._model)
        self._prompts = PromptBuilder(checkpoint, config.audio)
        self._vocabulary = Vocabulary(self._prompts.tokenizer)
        make_resumable(self._model.audio_tower.layers)
        self.spec = RunnerSpec.paged(
            self._model_runner,
            max_model_len=min(self._model.max_model_len, MAX_MODEL_LEN),
            vocab_size=config.text.vocab_size,
            workspace_bytes=ENCODER_WORKSPACE_BYTES,
        )

    def prepare(self, add: Add) -> tuple[RequestSpec, TranscriptionState]:
        params = add.query.params
        assert isinstance(params, SpeechParams)
        _check_options(params)
        language = language_name(params.language)
        context_limit = max(self.max_model_len - WINDOW_TOKENS, 0)
        with_audio = [message for message in add.query.messages if message.audio]
        task = TranscriptionState(
            add=add,
            params=params,
            language=language,
            before_audio=self._prompts.before_audio(params.transcription_prompt, context_limit),
            after_audio=self._prompts.after_audio(language),
            recordings=[Recording(open_windows(message.audio, WINDOW_SAMPLES, params)) for message in with_audio],
        )
        if add.seqs:  # Only the profile run's request arrives with sequences. It has no audio.
            task.current = self._window_state(task, Window(0, 0, np.zeros(0, np.float32), speech=[]))
            return RequestSpec(add.seqs), task
        self._open_window(task)
        self._replay(task, np.frombuffer(b"".join(add.transcribed), np.int32).tolist())
        return self._job(task), task

    def advance_encoder(self, task: TranscriptionState, position: int, blocks_done: int) -> None:
        advance_encoder(task.current.media, position, blocks_done, self._encode)

    def profile_media(self, task: TranscriptionState, tokens: int, meter: MemoryMeter, room: int) -> None:
        self._encode(self._prompts.longest_window())

    def launch(self, batch: Batch[TranscriptionState], cache: KVCache, pending: Pending | None) -> SamplerOutput:
        states = [task.current for _, task in batch]
        step = SamplingStep(self._model, batch, states, pending)
        tokens = step.input_tokens().clamp(min=0)  # The audio's tokens are negative keys.
        hidden, cos_sin = self._model.step_inputs(tokens, step.metadata.kv_lens - 1)
        for piece in pieces_in(step.seqs, [state.media for state in states], self._encode):
            hidden[piece.where] = piece.encoded[0]
        keys_only = not step.sampling_requests
        hidden = self._model_runner.run(ModelInput(hidden, cos_sin, step.metadata, cache, keys_only=keys_only))
        return step.sample(hidden, self._model.compute_logits)

    def advance(self, task: TranscriptionState, output: Choice) -> Result:
        token, _ = output
        if token < 0:
            raise RequestError(Code.INTERNAL, "the model's output is not finite; try dtype float32")
        self._append(task, token)
        if not task.current.finished:
            return Result(token, output=_take_delta(task) if task.add.query.stream else None)
        self._close_window(task)
        if task.recording is None:
            transcript = Transcript(tuple(recording.text for recording in task.recordings))
            return Result(token, done=True, output=transcript, report=_report(task))
        self._open_window(task)
        return Result(token, output=_take_delta(task), then=self._job(task))

    def _encode(self, media: Media) -> list[Tensor]:
        return [self._model.encode_audio(media.features)]

    def _open_window(self, task: TranscriptionState) -> None:
        assert task.recording is not None
        task.current = self._window_state(task, task.recording.next_window())

    def _window_state(self, task: TranscriptionState, window: Window) -> WindowState:
        """A window without speech gets a step of one token, so that no step has to search a long silence."""
        if window.speech:
            prompt = self._prompts.build(task.before_audio, window.samples, task.after_audio)
            room = self.max_model_len - len(prompt.tokens)
            if room < 1:
                cause = f"a window of it takes {len(prompt.tokens)} tokens, and max_model_len is {self.max_model_len}"
                raise too_long("audio", cause, self.max_model_len)
            max_tokens = min(SPARE_TOKENS + ceil(MAX_TOKENS_PER_SECOND * window.seconds), room)
        else:
            prompt = Prompt([self._prompts.text_marker], media=[])
            max_tokens = 1
        return WindowState(
            params=TextParams(temperature=task.params.transcription_temperature, max_tokens=max_tokens),
            stream=(task.add.query.seed, task.add.index, task.windows_done),
            prompt=prompt.seq,
            written=[],
            window=window,
            media=prompt.media,
            output=OutputParser(self._vocabulary.text, self._prompts.text_marker, task.language),
        )

    def _job(self, task: TranscriptionState) -> RequestSpec:
        state = task.current
        seq = SequenceSpec((*state.prompt, *state.written), salt=task.params.cache_salt)
        return RequestSpec(
            (seq,),
            max_new_tokens=state.params.max_tokens - len(state.written),
            encoder_inputs=encoder_inputs(state.media, self._model.model_config),
        )

    def _append(self, task: TranscriptionState, token: int) -> None:
        """Adds a generated token to the current window, which may finish it."""
        state = task.current
        recording = task.recording
        assert recording is not None
        state.written.append(token)
        task.unsent_progress.append(token)
        if token in self._prompts.end_tokens or not state.window.speech:
            state.finished = True
            fresh = state.output.finish(cut_off=False)
        else:
            fresh = state.output.push(token)
            if len(state.written) >= state.params.max_tokens:
                state.finished = True
                fresh += state.output.finish(cut_off=True)
                _warn_of(task, f"was cut off after {len(state.written)} tokens")
        recording.add_text(fresh, state.output.language)

    def _close_window(self, task: TranscriptionState) -> None:
        state = task.current
        assert task.recording is not None
        if state.output.has_looped:
            _warn_of(task, "repeated itself, and the repetitions were left out")
        task.recording.finish_window(state.window, state.output, state.params.temperature)
        task.windows_done += 1

    def _replay(self, task: TranscriptionState, tokens: Sequence[int]) -> None:
        """Restores a request after a restart, from the tokens whose text the public model already has."""
        for token in tokens:
            self._append(task, token)
            if task.current.finished:
                self._close_window(task)
                self._open_window(task)
        _take_delta(task)


def _check_options(params: SpeechParams) -> None:
    if params.translate:
        raise invalid("translate", "this model only transcribes; Whisper also translates")
    if params.timestamps == "word":
        raise invalid("timestamps", "this model does not give the times of words; Whisper does")
    if params.timestamps:
        warn(
            "timestamps",
            f"this model gives no times, so a segment is a whole window of up to {WINDOW_SAMPLES // RATE} s",
        )


def _warn_of(task: TranscriptionState, problem: str) -> None:
    window = task.current.window
    task.warnings.append(f"audio: the transcript from {window.start / RATE:.1f} to {window.end / RATE:.1f} s {problem}")


def _take_delta(task: TranscriptionState) -> TranscriptDelta | None:
    """Returns the new text, if there is any. Its progress is the tokens that were generated since the last part."""
    text = task.recordings[-1].text
    if not task.params.transcribe or len(text) == task.sent_characters:
        return None
    delta = TranscriptDelta(text[task.sent_characters :], (np.array(task.unsent_progress, np.int32).tobytes(),))
    task.sent_characters = len(text)
    task.unsent_progress = []
    return delta


def _report(task: TranscriptionState) -> Report:
    facts: dict[str, Any] = {}
    if task.params.transcribe:
        recording = task.recordings[-1]
        facts["duration"] = recording.reader.length / RATE
        facts["language"] = (task.language or recording.language or "").lower()
        if task.params.timestamps:
            facts["segments"] = recording.segments
    return Report(tuple(task.warnings[:MAX_WARNINGS]), facts)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Qwen3ASRRunner:
    return Qwen3ASRRunner(checkpoint, placement)
