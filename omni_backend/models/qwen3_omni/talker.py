"""The talker's stage. Each step takes the previous audio frame and the thinker's next token, and samples a frame."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import Ints
from omni_backend.config.params import SpeechParams, TextParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import BLOCK_SIZE, StageConfig
from omni_backend.errors import Code, RequestError, invalid
from omni_backend.executor.result import Result
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.messages import Add
from omni_backend.models.qwen3_omni.config import next_chunk_size, read_config
from omni_backend.models.qwen3_omni.model import CodePredictorModel, TalkerModel
from omni_backend.models.qwen3_omni.predictor import TOP_K, TOP_P, CodePredictor
from omni_backend.models.qwen3_omni.talker_state import TalkerInput, TalkerState
from omni_backend.ops.device import Placement, download, upload
from omni_backend.runners.base import Batch, OverlappingRunner, RunnerSpec
from omni_backend.runners.media_prompt import step_positions
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.sampling_step import SamplingStep
from omni_backend.runners.voices import choose_voice
from omni_backend.sampling.sampler import GREEDY_BELOW, Pending, SamplerOutput, SamplingState, params_and_positions
from omni_backend.scheduler.request import RequestSpec

# A frame lasts 80 ms.
FIRST_CHUNK_FRAMES = 4
LARGEST_CHUNK_FRAMES = 25
MAX_FRAMES = 4095
NO_CODE = -1

# These are transformers' defaults.
DEFAULT_VOICE = "ethan"
TEMPERATURE = 0.9
REPETITION_PENALTY = 1.05


@dataclass
class TalkerOutput:
    """Holds the frames that a step has sampled, as [requests that sampled, code groups]."""

    first_codes: SamplerOutput
    frames: Tensor
    frames_on_host: Tensor

    def __iter__(self) -> Iterator[list[int] | None]:
        by_request = dict(zip(self.first_codes.wanted.tolist(), self.frames_on_host.tolist(), strict=True))
        return map(by_request.get, range(self.first_codes.requests))

    def frames_of(self, requests: Ints) -> Tensor:
        rows = self.first_codes.wanted.searchsorted(requests)
        return self.frames.index_select(0, upload(rows, self.frames.device))


class Talker(OverlappingRunner[TalkerState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement, stage: StageConfig) -> None:
        self._config = read_config(checkpoint).talker_config
        self._stage = stage
        self._device = placement.device
        weights = open_weights(checkpoint, placement)
        self._model = TalkerModel(self._config, weights, placement)
        self._model_runner = ModelRunner(self._model)
        # The predictor is small, and runs many times in each step.
        # So it runs on the first rank only, and is neither sharded nor offloaded.
        unsharded = replace(self._model.loader(weights).for_first_rank().placement, rank=None, offloads=False)
        predictor_model = CodePredictorModel(self._config.code_predictor_config, weights, unsharded)
        self._predictor = CodePredictor(predictor_model, stage.block_size or BLOCK_SIZE)
        extra_models = []
        if self._model.ranks.is_first:
            extra_models.append(predictor_model)
            self._model.kernels.others.append(predictor_model.kernels)
        # The default voice is listed first.
        self.voices = sorted(self._config.speaker_id, key=lambda name: name != DEFAULT_VOICE)
        self.spec = RunnerSpec.paged(
            self._model_runner,
            *extra_models,
            max_model_len=self._model.max_model_len,
            vocab_size=self._model.config.vocab_size,
        )

    def prepare(self, add: Add) -> tuple[RequestSpec, TalkerState]:
        params = add.query.params
        assert isinstance(params, SpeechParams)
        if params.speed != 1:
            raise invalid("speed", "this model speaks at one speed")
        temperature = params.voice_temperature
        if temperature is None:
            temperature = 0.0 if params.temperature < GREEDY_BELOW else TEMPERATURE
        first_code = TextParams(temperature=temperature, top_k=TOP_K, repetition_penalty=REPETITION_PENALTY)
        other_codes = TextParams(temperature=0.0 if temperature < GREEDY_BELOW else 1.0, top_p=TOP_P)
        played_codes = np.frombuffer(b"".join(add.spoken), np.int64)
        task = TalkerState(
            first_code=SamplingState(first_code, (add.query.seed, add.index, 0), (), []),
            other_codes=SamplingState(other_codes, (add.query.seed, add.index, 1), (), []),
            voice_codes=self._voice_codes(choose_voice(params.voice, self.voices)),
            max_frames=params.max_audio_tokens or MAX_FRAMES,
            played_frames=played_codes.reshape(-1, self._config.num_code_groups).tolist(),
        )
        if add.seqs:  # Only the profile run's requests arrive with sequences.
            blank = TalkerInput(np.zeros(self._config.thinker_hidden_size, np.float32))
            task.prompt = [blank] * len(add.seqs[0].tokens)
        return RequestSpec((SequenceSpec((), salt=params.cache_salt),), grows=True), task

    def capture(self, requests: int) -> None:
        self._predictor.capture(requests)

    def launch(self, batch: Batch[TalkerState], cache: KVCache, pending: Pending | None) -> TalkerOutput:
        tasks = [task for _, task in batch]
        pending_first_codes = pending._replace(outputs=pending.outputs.first_codes) if pending else None
        step = SamplingStep(self._model, batch, [task.first_code for task in tasks], pending_first_codes)
        inputs: list[TalkerInput] = []
        for task, seq in zip(tasks, step.seqs, strict=True):
            inputs += map(task.input_at, range(seq.start, seq.start + len(seq.tokens)))
        codes = self._input_codes(inputs)
        if pending:
            codes = step.with_pending(codes, pending.outputs.frames_of(pending.previous_indices))
        positions = step_positions(step.seqs, step.metadata, [task.positions for task in tasks])
        model_input = ModelInput(
            hidden=self._embed_codes(codes) + self._project(inputs),
            cos_sin=self._model.cos_sin(positions),
            # A request's LoRA adapter is for the thinker, so none is applied here.
            # In this stage the adapter's name only keeps different adapters from sharing cached pages.
            metadata=replace(step.metadata, adapters=("",)),
            cache=cache,
        )
        normed = self._model.final_norm(self._model_runner.run(model_input))
        first_codes = step.sample(normed, self._model.first_code_logits)
        if first_codes.tokens is None:
            frames = codes[:0]
        else:
            frames = self._complete_frames(step, tasks, step.last_hidden(normed), first_codes.tokens)
            first_codes = replace(first_codes, tokens=frames[:, 0])
        return TalkerOutput(first_codes, frames, download(frames))

    def advance(self, task: TalkerState, frame: list[int]) -> Result:
        if min(frame) < 0:
            raise RequestError(Code.INTERNAL, "the talker's output is not finite; try dtype float32")
        done = frame[0] == self._config.codec_eos_token_id or not task.max_frames
        if not done:
            task.frames.append(frame)
            task.first_code.written.append(frame[0])
            done = len(task.frames) >= min(task.max_frames, self.max_model_len - len(task.prompt))
        unsent = task.frames[task.sent_frames :]
        chunk_size = next_chunk_size(
            self._stage, task.sent_frames, default_first=FIRST_CHUNK_FRAMES, default_largest=LARGEST_CHUNK_FRAMES
        )
        chunks = []
        if unsent and (done or len(unsent) >= chunk_size):
            chunks.append({"codes": np.array(unsent, np.int64)})
            task.sent_frames = len(task.frames)
        # The next input includes a text token that may not have arrived, so its content cannot be hashed yet.
        # It gets a random id, which keeps other requests from finding its page in the prefix cache.
        next_key = -1 - secrets.randbits(62)
        return Result(next_key, done, chunks=chunks)

    def _voice_codes(self, voice: str) -> list[int]:
        """Returns the codes at the end of the talker's prompt, which select the voice."""
        config = self._config
        no_thinking = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        return [*no_thinking, config.speaker_id[voice], config.codec_pad_id, config.codec_bos_id]

    def _input_codes(self, inputs: Sequence[TalkerInput]) -> Tensor:
        codes = np.full((len(inputs), self._config.num_code_groups), NO_CODE, np.int64)
        for row, each in zip(codes, inputs, strict=True):
            row[: len(each.codes)] = each.codes
        return upload(codes, self._device)

    def _embed_codes(self, codes: Tensor) -> Tensor:
        """Adds up the embeddings of each token's codes."""
        in_range = codes.clamp(min=0)
        first = self._model.embed(in_range[:, :1])
        others = self._predictor.model.embed_all_groups(in_range[:, 1:])
        is_absent = codes[..., None] == NO_CODE
        return torch.cat([first, others], dim=1).masked_fill_(is_absent, 0).sum(1)

    def _project(self, inputs: Sequence[TalkerInput]) -> Tensor:
        """Projects the thinker's embeddings. Text and media each have their own projection."""
        on_host = np.stack([each.thinker_embedding for each in inputs])
        embeddings = upload(on_host, self._device).to(self._model.placement.dtype)
        hidden = self._model.text_projection(embeddings)
        media_indices = [index for index, each in enumerate(inputs) if each.is_media]
        if media_indices:
            media = upload(media_indices, self._device)
            hidden.index_copy_(0, media, self._model.hidden_projection(embeddings.index_select(0, media)))
        return hidden

    def _complete_frames(
        self, step: SamplingStep, tasks: Sequence[TalkerState], normed: Tensor, first_codes: Tensor
    ) -> Tensor:
        """Runs the code predictor after the first codes, and returns a full frame for each request that samples."""
        _, frame_counts = params_and_positions([task.first_code for task in tasks], step.pending_tokens)
        frame_indices = frame_counts[step.sampling_requests]
        sampling = [tasks[index] for index in step.sampling_requests]
        prompts = torch.stack([normed, self._model.embed(first_codes.clamp(min=0))], dim=1)
        other_codes = self._predictor.predict(prompts, [task.other_codes for task in sampling], frame_indices)
        frames = torch.cat([first_codes[:, None], other_codes], dim=1)
        # After a restart, the frames that the client has already received replace the sampled ones.
        # The audio then continues from them.
        played = {}
        for row, (task, index) in enumerate(zip(sampling, frame_indices.tolist(), strict=True)):
            if index < len(task.played_frames):
                played[row] = task.played_frames[index]
        if played:
            frames.index_copy_(0, upload(list(played), self._device), upload(list(played.values()), self._device))
        return frames


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Talker:
    return Talker(checkpoint, placement, config)
