"""Defines the talker's stage. Each step takes the previous audio frame and a token of text, and samples a frame."""

import secrets
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode
from omni_backend.config.params import SpeechParams
from omni_backend.config.settings import BLOCK_SIZE, StageConfig
from omni_backend.errors import Code, RequestError
from omni_backend.executor.result import Result
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.messages import Add, Report
from omni_backend.ops.device import download, upload
from omni_backend.ops.graph import GraphPool
from omni_backend.runners.base import Batch, OverlappingRunner, RunnerSpec, most_requests
from omni_backend.runners.chunks import Arrays, next_chunk_size
from omni_backend.runners.graphs import graph_sizes
from omni_backend.runners.media_prompt import step_positions
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.talker.frame import FIRST_ROW, FrameSampler
from omni_backend.runners.talker.graphs import SamplingGraphs, StepGraphs
from omni_backend.runners.talker.inputs import NO_ROW, FrameInputs, StepInputs, TokenInputs, frame_inputs, token_inputs
from omni_backend.runners.talker.model import PredictorModel, TalkerModel
from omni_backend.runners.talker.predictor import CodePredictor
from omni_backend.runners.talker.sampling import TalkerSampling
from omni_backend.runners.talker.state import TalkerState
from omni_backend.runners.talker.text import BlankText, TalkerInput, TalkerText
from omni_backend.sampling.sampler import Pending, SamplingState
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.request import RequestSpec

LARGEST_CHUNK_FRAMES = 25  # A frame lasts 80 ms.


@dataclass
class TalkerOutput:
    """Holds the frames that a step has sampled. They can be read once the device has done the step."""

    requests: int  # how many the step has
    sampling: Ints  # the indices of those that have sampled; each has a row of `frames`
    frames: Tensor | None = None  # on the host

    def __iter__(self) -> Iterator[list[int] | None]:
        frames = [] if self.frames is None else self.frames.tolist()
        by_request = dict(zip(self.sampling.tolist(), frames, strict=True))
        return map(by_request.get, range(self.requests))


class Talker(OverlappingRunner[TalkerState]):
    """Streams chunks of audio codes to a codec's stage. A family implements `make_text`."""

    def __init__(
        self,
        model: TalkerModel,
        predictor_model: PredictorModel,
        sampling: TalkerSampling,
        stage: StageConfig,
        *,
        first_chunk_frames: int,
        largest_chunk_frames: int = LARGEST_CHUNK_FRAMES,
        max_frames: int,
        modules: Sequence[nn.Module] = (),
    ) -> None:
        """The numbers of frames are defaults. `modules` hold any further weights of the first rank."""
        self._model = model
        self._model_runner = ModelRunner(model)
        self._sampling = sampling
        self._stage = stage
        self._first_chunk_frames = first_chunk_frames
        self._largest_chunk_frames = largest_chunk_frames
        self._max_frames = max_frames
        predictor = CodePredictor(predictor_model, stage.block_size or BLOCK_SIZE, sampling.predictor_top_k)
        self._sampler = FrameSampler(model, predictor, sampling)
        self._step_graphs: StepGraphs | None = None
        self._sampling_graphs: SamplingGraphs | None = None
        extra_modules = []
        if model.ranks.is_first:
            extra_modules = [predictor_model, *modules]
            model.kernels.others.append(predictor_model.kernels)
        self.spec = RunnerSpec.paged(
            self._model_runner, *extra_modules, max_model_len=model.max_model_len, vocab_size=model.config.vocab_size
        )

    @abstractmethod
    def make_text(self, add: Add, params: SpeechParams) -> TalkerText:
        """Checks a request, and returns its text, with as much of the prompt as is known already."""

    def prepare(self, add: Add) -> tuple[RequestSpec, TalkerState]:
        params = add.query.params
        assert isinstance(params, SpeechParams)
        if add.seqs:  # Only the profile run's requests arrive with sequences.
            text: TalkerText = BlankText(self._model.blank_text, len(add.seqs[0].tokens))
        else:
            text = self.make_text(add, params)
        first_code, other_codes = self._sampling.params_for(params)
        task = TalkerState(
            text=text,
            first_code=SamplingState(first_code, (add.query.seed, add.index, 0), (), []),
            other_codes=SamplingState(other_codes, (add.query.seed, add.index, 1), (), []),
            seen_codes=np.zeros(self.spec.vocab_size, bool),
            max_frames=params.max_audio_tokens or self._max_frames,
        )
        if played := b"".join(add.spoken):
            task.resume_after(np.frombuffer(played, np.int64).reshape(-1, self._sampler.groups).tolist())
        keys = (*text.keys, *task.take_played_keys())
        return RequestSpec((SequenceSpec(keys, salt=params.cache_salt),), grows=True), task

    @torch.inference_mode()
    def capture(self, cache: KVCache, limits: Limits) -> None:
        placement = self._model.placement
        requests = most_requests(limits)
        self._step_graphs = None  # frees the old graphs' memory before the new ones are captured
        self._sampling_graphs = None
        self._sampler.allocate(max(requests, graph_sizes(KVMode.STORED, requests)[-1]))
        kernels = self._sampler.predictor.model.kernels
        if not placement.uses_graphs or not kernels.capturable or "sample" in kernels.fallbacks:
            super().capture(cache, limits)
            return
        pool = GraphPool(placement)
        example = self._example_inputs()
        if self._model.kernels.capturable and not placement.rank and not placement.offloads:
            self._step_graphs = StepGraphs(self._sampler, cache, pool, example, requests, limits.max_num_batched_tokens)
        else:
            super().capture(cache, limits)
        self._sampling_graphs = SamplingGraphs(self._sampler, pool, example.frames, requests)

    def launch(self, batch: Batch[TalkerState], cache: KVCache, pending: Pending | None) -> TalkerOutput:
        seqs = [scheduled.seqs[0] for scheduled, _ in batch]
        # A request's LoRA adapter is for an earlier stage, so none is applied here.
        # In this stage the adapter's name only keeps different adapters from sharing cached pages.
        metadata = replace(AttentionMetadata.causal(seqs), adapters=("",))
        sampling = np.flatnonzero([scheduled.catches_up for scheduled, _ in batch])
        inputs = self._step_inputs(batch, metadata, sampling, pending)
        frames = self._replay(inputs, metadata) if len(sampling) else None
        if frames is None:
            hidden = self._run_blocks(inputs, metadata, cache)
            if not len(sampling):
                return TalkerOutput(len(batch), sampling)
            frames = self._sample(hidden, inputs.frames)
        frames = frames[: len(sampling)]
        # The next step overwrites the frames, so they are copied on a CPU too.
        return TalkerOutput(len(batch), sampling, frames.clone() if frames.is_cpu else download(frames))

    def advance(self, task: TalkerState, frame: list[int]) -> Result:
        if min(frame) < 0:
            raise RequestError(Code.INTERNAL, "the talker's output is not finite; try dtype float32")
        done = frame[0] == self._sampling.end_code or task.text.is_empty
        report = None
        task.last_played = None
        if not done:
            task.frames.append(frame)
            task.seen_codes[frame[0]] = True
            if limit := self._reached_limit(task):
                done = True
                report = Report(warnings=(f"{limit}: the audio was cut after {len(task.frames)} frames",))
        # The next input includes a text token that may not have arrived, so its content cannot be hashed yet.
        # It gets a random id, which keeps other requests from finding its page in the prefix cache.
        next_key = -1 - secrets.randbits(62)
        return Result(next_key, done, chunks=self._take_chunks(task, done), report=report)

    def _reached_limit(self, task: TalkerState) -> str | None:
        """Returns the name of the parameter or the setting that leaves no room for another frame."""
        if len(task.frames) >= task.max_frames:
            return "max_audio_tokens"
        if len(task.text.prompt) + len(task.frames) >= self.max_model_len:
            return "max_model_len"
        return None

    def _take_chunks(self, task: TalkerState, done: bool) -> list[Arrays]:
        """After a restart, it returns all played chunks at once, cut as before, since the codec counts them."""
        chunks = []
        while task.sent_frames < len(task.frames):
            size = next_chunk_size(
                self._stage,
                task.sent_frames,
                default_first=self._first_chunk_frames,
                default_largest=self._largest_chunk_frames,
            )
            frames = task.frames[task.sent_frames : task.sent_frames + size]
            if len(frames) < size and not done:
                break
            chunk: Arrays = {"codes": np.array(frames, np.int64)}
            if not task.sent_frames:
                chunk |= task.text.first_chunk
            task.sent_frames += len(frames)
            chunks.append(chunk)
        return chunks

    def _step_inputs(
        self, batch: Batch[TalkerState], metadata: AttentionMetadata, sampling: Ints, pending: Pending | None
    ) -> StepInputs:
        seqs = [scheduled.seqs[0] for scheduled, _ in batch]
        tasks = [task for _, task in batch]
        inputs: list[TalkerInput] = []
        for task, seq in zip(tasks, seqs, strict=True):
            inputs += map(task.input_at, range(seq.start, seq.start + len(seq.tokens)))
        pending_rows = np.full(len(inputs), NO_ROW, np.int64)
        if pending:
            previous_rows = pending.outputs.sampling.searchsorted(pending.previous_indices)
            pending_rows[metadata.first_tokens[pending.requests]] = FIRST_ROW + previous_rows
        positions = step_positions(seqs, metadata, [task.text.positions for task in tasks])
        last_tokens = metadata.counts.cumsum()[sampling] - 1
        return self._arrays(inputs, positions, pending_rows, [tasks[index] for index in sampling], last_tokens)

    def _example_inputs(self) -> StepInputs:
        """Returns the inputs of a step with one token and no frame."""
        zero = np.zeros(1, np.int64)
        return self._arrays([TalkerInput(self._model.blank_text)], zero, zero, [], zero[:0])

    def _arrays(
        self,
        inputs: Sequence[TalkerInput],
        positions: Ints,
        pending_rows: Ints,
        sampling_tasks: Sequence[TalkerState],
        last_tokens: Ints,
    ) -> StepInputs:
        groups = self._sampler.groups
        vocab_size = self.spec.vocab_size
        return StepInputs(
            tokens=token_inputs(self._model, groups, inputs, positions, pending_rows),
            text=self._model.text_arrays([each.text for each in inputs]),
            frames=frame_inputs(
                self._sampling, groups, vocab_size, sampling_tasks, last_tokens, pending_rows[last_tokens]
            ),
        )

    def _replay(self, inputs: StepInputs, metadata: AttentionMetadata) -> Tensor | None:
        frames = self._step_graphs.replay(inputs, metadata) if self._step_graphs else None
        if frames is not None:
            self._model_runner.replays += 1
        return frames

    def _run_blocks(self, inputs: StepInputs, metadata: AttentionMetadata, cache: KVCache) -> Tensor:
        device = self._model.placement.device
        tokens = TokenInputs(*(upload(array, device) for array in inputs.tokens))
        hidden = self._sampler.embed(tokens, [upload(array, device) for array in inputs.text])
        cos_sin = tokens.cos_sin.transpose(0, 1).contiguous()
        return self._model_runner.run(ModelInput(hidden, cos_sin, metadata, cache))

    def _sample(self, hidden: Tensor, frames: FrameInputs) -> Tensor:
        device = self._model.placement.device
        if len(hidden) > len(frames.last_tokens):
            hidden = hidden.index_select(0, upload(frames.last_tokens, device))
        sampled = self._sampling_graphs.replay(hidden, frames) if self._sampling_graphs else None
        if sampled is not None:
            return sampled
        return self._sampler.sample(hidden, FrameInputs(*(upload(array, device) for array in frames)))
