"""Transcribes the audio in a request's messages.

Each window is a part of its request, in the sense of `scheduler/parts.py`. So the windows of all requests share steps,
and each joins and leaves at any step.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import msgspec
import numpy as np
import torch
from transformers.models.whisper.tokenization_whisper import LANGUAGES

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import KVMode
from omni_backend.config.parallel import PARALLEL_KINDS
from omni_backend.config.params import SpeechParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import BLOCK_SIZE, WHOLE_CHECKPOINT, StageConfig
from omni_backend.errors import StartError, invalid
from omni_backend.executor.result import Result
from omni_backend.kv.layout import pages_for
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.voice_activity import RATE
from omni_backend.messages import Add, Report, Transcript, TranscriptDelta
from omni_backend.models.whisper.alignment import alignment_scores
from omni_backend.models.whisper.decoding import ScheduledWindow, WindowDecoder
from omni_backend.models.whisper.recording import Recording
from omni_backend.models.whisper.transcript import WindowTranscript
from omni_backend.models.whisper.vocabulary import ENGLISH
from omni_backend.models.whisper.window_state import DecodingOptions, WindowOutput, WindowState
from omni_backend.ops.device import MemoryMeter, Placement
from omni_backend.runners.base import Batch, Runner, RunnerSpec
from omni_backend.runners.transcription.windows import WindowReader, open_windows
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.parts import PartsUpdate
from omni_backend.scheduler.request import RequestSpec

# The windows that a step starts by default. On a CPU, the encoder is no faster for several than for one.
CPU_NEW_WINDOWS = 1
GPU_NEW_WINDOWS = 8
# The most windows of one request in a step. On a CPU, more would gain little and slow the other requests' steps.
CPU_REQUEST_WINDOWS = 12
GPU_REQUEST_WINDOWS = 64
# Detecting the speech for one window takes as long as many steps of a GPU, so these threads do it beside the steps.
# On a CPU, they would only take cores from the steps.
GPU_READER_THREADS = 4

RunningWindows = dict[int, tuple[Recording, WindowState]]  # by the number of the window's part
StepOutput = tuple[RunningWindows, list[WindowOutput]]


@dataclass
class TranscriptionState:
    recordings: list[Recording]  # one for each message that has audio
    params: SpeechParams
    running: RunningWindows = field(default_factory=dict)
    sent_windows: int = 0  # how many windows' text the client has got before the end
    last_update: PartsUpdate | None = None

    @property
    def ready(self) -> Recording | None:
        """Returns the first recording that has a window which may start."""
        return next((recording for recording in self.recordings if recording.ready), None)

    def read_window(self, threads: Executor | None = None) -> None:
        """Reads on in the first recording that has audio left."""
        for recording in self.recordings:
            if not recording.reader.finished:
                recording.read_window(threads)
                return


class Transcriber(Runner[TranscriptionState]):
    """Runs a `transcribe` stage."""

    def __init__(self, checkpoint: Checkpoint, placement: Placement, config: StageConfig) -> None:
        self._decoder = WindowDecoder(checkpoint, placement)
        self._vocabulary = self._decoder.vocabulary
        self._max_num_seqs = config.max_num_seqs
        model = self._decoder.model
        encoder = self._decoder.encoder
        on_cpu = placement.device.type == "cpu"
        self._reader_threads = None if on_cpu else ThreadPoolExecutor(GPU_READER_THREADS, "omni-audio")
        block_size = config.block_size or BLOCK_SIZE
        window_tokens = pages_for(model.encoder_tokens, block_size) * block_size + model.max_positions
        _check_settings(config, window_tokens, model.encoder_tokens)
        self._job = RequestSpec(
            rows=(SequenceSpec((0,) * window_tokens),),
            step_tokens=model.encoder_tokens,
            max_parts=CPU_REQUEST_WINDOWS if on_cpu else GPU_REQUEST_WINDOWS,
        )
        new_windows = CPU_NEW_WINDOWS if on_cpu else GPU_NEW_WINDOWS
        budget = config.max_num_batched_tokens or new_windows * model.encoder_tokens + config.max_num_seqs
        spec = RunnerSpec.paged(
            self._decoder.model_runner,
            workspace_bytes=encoder.workspace_bytes(budget // model.encoder_tokens),
            max_model_len=window_tokens,
            fixed_length=True,
            vocab_size=self._vocabulary.size,
            max_num_batched_tokens=budget,
        )
        self.spec = replace(spec, weight_bytes=spec.weight_bytes + encoder.weight_bytes)

    def prepare(self, add: Add) -> tuple[RequestSpec, TranscriptionState]:
        params = add.query.params
        assert isinstance(params, SpeechParams)
        if add.seqs:
            return self._job, self._profile_task(params)
        if params.timestamps == "word" and not self._decoder.alignment_heads:
            raise invalid("timestamps", "this checkpoint names no alignment_heads, which word timestamps need")
        if params.translate and not self._vocabulary.language_tokens:
            raise invalid("translate", "this model knows only English")
        language = self._vocabulary.language(params.language)
        # A retry samples at a higher temperature. A greedy request gets a fixed seed, so its transcript is repeatable.
        seed = add.query.seed if params.transcription_temperature else params.seed
        options = DecodingOptions(
            translate=params.translate,
            prompt=self._vocabulary.prompt(params.transcription_prompt),
            timestamps=params.timestamps,
            temperature=params.transcription_temperature,
            seed=seed or 0,
            max_positions=self._decoder.model.max_positions,
        )
        size = self._decoder.encoder.window_samples
        delivered = [msgspec.msgpack.decode(record, type=WindowTranscript) for record in add.transcribed]
        readers = [open_windows(message.audio, size, params) for message in add.query.messages if message.audio]
        recordings = [Recording(reader, language, options, self._vocabulary, delivered) for reader in readers]
        task = TranscriptionState(recordings, params, sent_windows=len(delivered))
        # A long recording is read only once it runs, since many may wait, and each would hold a minute of samples.
        if readers and readers[0].length <= size:
            task.read_window()
        return self._job, task

    def forward(self, batch: Batch[TranscriptionState], cache: KVCache) -> Iterator[StepOutput]:
        windows = []
        by_request = []
        for scheduled, task in batch:
            own: RunningWindows = {}
            for seq in scheduled.seqs:  # at most one of them is new
                is_new = seq.index not in task.running
                if not is_new:
                    own[seq.index] = task.running[seq.index]
                elif recording := task.ready:
                    own[seq.index] = recording, recording.ready[0]
                else:
                    continue
                _, state = own[seq.index]
                windows.append(ScheduledWindow.of(state, seq.block_table, is_new))
            by_request.append(own)
        outputs = self._decoder.step(windows, cache)
        return ((own, list(islice(outputs, len(own)))) for own in by_request)

    def advance(self, task: TranscriptionState, output: StepOutput) -> Result:
        windows, outputs = output
        for number in windows.keys() - task.running.keys():
            recording, _ = windows[number]
            recording.ready.popleft()
        task.running = {}
        for (number, (recording, state)), window_output in zip(windows.items(), outputs, strict=True):
            state.advance(window_output)
            if state.finished:
                recording.finish(state)
            else:
                task.running[number] = recording, state
        task.read_window(self._reader_threads)
        if all(recording.finished for recording in task.recordings):
            return _last_result(task)
        result = Result()
        if task.params.transcribe and len(task.running) < len(windows):
            result.output = _take_unsent(task)
        update = PartsUpdate(tuple(task.running), has_next=task.ready is not None)
        if update != task.last_update or not task.running:
            result.parts = update
            task.last_update = update
        return result

    def capture(self, cache: KVCache, limits: Limits) -> None:
        self._decoder.model_runner.capture(cache, KVMode.STORED, limits.max_num_seqs)
        self._decoder.encoder.capture()

    def profile_media(self, task: TranscriptionState, tokens: int, meter: MemoryMeter, room: int) -> None:
        """Runs what a step of new windows lacks: sampling for a full batch, and the alignment of the longest text."""
        model = self._decoder.model
        device = model.placement.device
        hidden = torch.zeros(self._max_num_seqs, model.model_config.hidden_size, device=device)
        logits = model.compute_logits(hidden.to(model.placement.dtype))
        self._decoder.choose_tokens(logits, [task.recordings[0].ready[0]] * len(logits))
        queries = torch.zeros(model.max_positions, model.model_config.head_dim, device=device)
        keys = torch.zeros(model.encoder_tokens, model.model_config.head_dim, device=device)
        heads = max(len(self._decoder.alignment_heads), 1)
        alignment_scores([queries] * heads, [keys] * heads, model.encoder_tokens)

    def _profile_task(self, params: SpeechParams) -> TranscriptionState:
        """Returns a task with a full window and the longest prompt, with which a GPU's peak memory is measured."""
        size = self._decoder.encoder.window_samples
        reader = WindowReader(iter([np.zeros(size, np.float32)]), size, size, detect=np.ones_like)
        options = DecodingOptions(prompt=(0,) * (self._decoder.model.max_positions // 2), temperature=1.0)
        task = TranscriptionState([Recording(reader, ENGLISH, options, self._vocabulary)], params)
        task.read_window()
        return task


def _check_settings(config: StageConfig, window_tokens: int, encoder_tokens: int) -> None:
    for kind in PARALLEL_KINDS:
        if getattr(config.parallel, kind) > 1:
            raise StartError(f"{kind}_parallel_size: Whisper cannot be split, so it can be 1; use num_replicas")
    if config.max_model_len not in (None, WHOLE_CHECKPOINT, window_tokens):
        raise StartError(f"max_model_len: each of Whisper's windows takes {window_tokens} tokens; leave it out")
    if config.max_num_batched_tokens and config.max_num_batched_tokens < encoder_tokens:
        raise StartError(f"max_num_batched_tokens: a window's first step takes {encoder_tokens} tokens; raise it")


def _text_of(transcripts: Sequence[WindowTranscript]) -> str:
    return "".join(transcript.text for transcript in transcripts).strip()


def _take_unsent(task: TranscriptionState) -> TranscriptDelta | None:
    """Returns the windows that have become final. A request that only transcribes has one recording."""
    transcripts = task.recordings[-1].transcripts()
    unsent = transcripts[task.sent_windows :]
    if not unsent:
        return None
    sent_text = _text_of(transcripts[: task.sent_windows])
    task.sent_windows = len(transcripts)
    return TranscriptDelta(_text_of(transcripts)[len(sent_text) :], tuple(map(msgspec.msgpack.encode, unsent)))


def _last_result(task: TranscriptionState) -> Result:
    texts = tuple(_text_of(recording.transcripts()) for recording in task.recordings)
    report = None
    if task.params.transcribe:
        report = Report(facts=_transcript_details(task.recordings[-1], task.params))
    return Result(done=True, output=Transcript(texts), report=report)


def _transcript_details(recording: Recording, params: SpeechParams) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "duration": recording.reader.length / RATE,
        "language": LANGUAGES.get(recording.language or ENGLISH),
    }
    transcripts = recording.transcripts()
    if params.timestamps:
        segments = [segment for transcript in transcripts for segment in transcript.segments]
        facts["segments"] = [{"id": index, **segment} for index, segment in enumerate(segments)]
    if params.timestamps == "word":
        facts["words"] = [word for transcript in transcripts for word in transcript.words]
    return facts


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Transcriber:
    return Transcriber(checkpoint, replace(placement, rounds_activations=True), config)
