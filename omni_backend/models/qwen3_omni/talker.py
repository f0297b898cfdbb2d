"""The talker. Each step reads the frame of codes before it and one more token of the thinker's, and writes a frame."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import Ints, last_of
from omni_backend.config.params import SpeechParams, TextParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import BLOCK_SIZE, StageConfig
from omni_backend.errors import Code, RequestError, invalid
from omni_backend.executor.result import Result
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.messages import Add
from omni_backend.models.qwen3_omni.parts import Tower, chunk_size, load_part
from omni_backend.models.qwen3_omni.predictor import TOP_P, Predictor
from omni_backend.ops.device import Placement, download, upload
from omni_backend.runners.base import Batch, OverlappingRunner
from omni_backend.runners.chunks import unpack_arrays
from omni_backend.runners.media_prompt import key_of
from omni_backend.runners.voices import choose_voice
from omni_backend.sampling.sampler import GREEDY_BELOW, Latest, Pending, SamplingState, lines_of, sample
from omni_backend.scheduler.request import RequestSpec

FIRST_FRAMES, FRAMES = 4, 25  # in a chunk; a frame lasts 80 ms
MAX_FRAMES = 4095
SPECIAL_CODES = 1024  # at the vocabulary's end
OPENING = 4  # the thinker's tokens in the prompt: three that open the assistant's turn, and its first


class Input(NamedTuple):
    embedding: Any  # the thinker's
    media: bool = False
    codes: Sequence[int] = ()


@dataclass
class TalkerState:
    first: SamplingState  # of each frame's first code
    others: SamplingState
    preamble: list[int]  # the codes that choose the voice
    max_frames: int
    given: list[list[int]]  # frames that an earlier attempt has had played
    prompt: list[Input] = field(default_factory=list)
    positions: Ints = field(default_factory=lambda: np.zeros((3, 0), np.int64))
    marks: Any = None  # the embeddings for the text's start, its end, and what follows that
    text: list[Any] = field(default_factory=list)
    opened: bool = False
    ended: bool = False
    key: int = 0  # of the prompt so far
    frames: list[list[int]] = field(default_factory=list)
    sent: int = 0

    @property
    def needs_input(self) -> bool:
        return not self.ended and len(self.text) < OPENING + len(self.frames)

    @property
    def spare_input(self) -> bool:
        return self.ended or len(self.text) > OPENING + len(self.frames)

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        arrays, keys = unpack_arrays(data), []
        if "prompt" in arrays:
            self.prompt += map(Input, arrays["prompt"], arrays["media"])
            self.positions = np.hstack([self.positions, arrays["positions"]])
            keys = arrays["keys"].tolist()
            self.key = keys[-1]
        self.marks = arrays.get("marks", self.marks)
        self.text.extend(arrays.get("text", ()))
        self.ended = last
        if not self.opened and (last or len(self.text) >= OPENING):
            start, _, pad = self.marks
            self.opened = True
            if len(self.text) < OPENING:  # there is nothing to say, which takes one step to report
                self.text, self.max_frames = [pad] * OPENING, 0
            texts = [*self.text[:3], pad, pad, pad, pad, start, self.text[3]]
            for text, codes in zip(texts, [[], [], [], *([code] for code in self.preamble)], strict=True):
                self.prompt.append(Input(text, codes=codes))
                self.key = key_of(self.key, text.tobytes(), codes)
                keys.append(self.key)
        return keys

    def input_at(self, place: int) -> Input:
        if (step := place - len(self.prompt)) < 0:
            return self.prompt[place]
        beyond = OPENING + step - len(self.text)
        text = self.text[OPENING + step] if beyond < 0 else self.marks[2 if beyond else 1]
        return Input(text, False, self.frames[step] if step < len(self.frames) else ())  # else it is pending


@dataclass
class Frames:
    """A step's outputs."""

    requests: int
    wanted: Ints  # the places of those that have a frame
    codes: Tensor
    on_host: Tensor

    def __iter__(self) -> Iterator[list[int] | None]:
        frames = dict(zip(self.wanted.tolist(), self.on_host.tolist(), strict=True))
        return map(frames.get, range(self.requests))


class Talker(OverlappingRunner[TalkerState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement, settings: StageConfig) -> None:
        self._talker, _ = load_part(checkpoint, "talker", placement)
        self._config, self._settings, self._placement = self._talker.config, settings, placement
        self._tower = tower = Tower(checkpoint, "talker", self._talker.model, placement)
        self.layers, self.heads, self.head_dim = tuple(range(tower.depth)), tower.heads, tower.head_dim
        self.max_model_len = self._config.text_config.max_position_embeddings
        self.stack, self.vocab_size = tower.stack, self._config.text_config.vocab_size
        tables = [self._talker.model.codec_embedding, *self._talker.code_predictor.model.codec_embedding]
        # One table for all groups of codes, which starts with a row of zeros for a code that is not there.
        self._table = F.pad(torch.cat([table.weight.data for table in tables]), (0, 0, 1, 0))
        self._offsets = np.cumsum([1, *(len(table.weight) for table in tables[:-1])])
        for table, first in zip(tables, self._offsets.tolist(), strict=True):
            table.weight.data = self._table[first : first + len(table.weight)]
        self._predictor = predictor = Predictor(
            self._talker.code_predictor,
            [table.weight for table in tables],
            placement,
            settings.block_size or BLOCK_SIZE,
        )
        tower.stack.kernels.others.append(predictor.stack.kernels)
        self.weight_bytes = weight_bytes(self._talker) + tower.stack.weight_bytes + predictor.stack.weight_bytes
        self._first_seqs = upload(self._offsets, placement.device)
        self._forbidden = torch.zeros(len(tables[0].weight), device=placement.device)
        self._forbidden[-SPECIAL_CODES:] = -torch.inf
        self._forbidden[self._config.codec_eos_token_id] = 0
        self.voices = sorted(self._config.speaker_id, key=lambda name: name != "ethan")  # transformers' default

    def prepare(self, add: Add) -> tuple[RequestSpec, TalkerState]:
        params, config = add.query.params, self._config
        assert isinstance(params, SpeechParams)
        if params.speed != 1:
            raise invalid("speed", "this model speaks at one speed")
        heat = params.voice_temperature
        if heat is None:
            heat = 0.0 if params.temperature < GREEDY_BELOW else 0.9
        voice = config.speaker_id[choose_voice(params.voice, self.voices)]
        thinking = [config.codec_nothink_id, config.codec_think_bos_id, config.codec_think_eos_id]
        task = TalkerState(
            SamplingState(
                TextParams(temperature=heat, top_k=50, repetition_penalty=1.05), (add.query.seed, add.index, 0), (), []
            ),
            SamplingState(
                TextParams(temperature=float(heat >= GREEDY_BELOW), top_p=TOP_P), (add.query.seed, add.index, 1), (), []
            ),
            [*thinking, voice, config.codec_pad_id, config.codec_bos_id],
            params.max_audio_tokens or MAX_FRAMES,
            np.frombuffer(b"".join(add.spoken), np.int64).reshape(-1, len(self._offsets)).tolist(),
        )
        if add.seqs:  # a profile run
            task.prompt = [Input(np.zeros(config.thinker_hidden_size, np.float32))] * len(add.seqs[0].tokens)
        return RequestSpec((SequenceSpec((), salt=params.cache_salt),), grows=True), task

    def capture(self, requests: int) -> None:
        self._predictor.capture(requests)

    def launch(self, batch: Batch[TalkerState], cache: KVCache, pending: Pending | None) -> Frames:
        scheduled_seqs, tasks = [scheduled.seqs[0] for scheduled, _ in batch], [task for _, task in batch]
        pairs = zip(tasks, scheduled_seqs, strict=True)
        inputs = [task.input_at(seq.start + at) for task, seq in pairs for at in range(len(seq.tokens))]
        step = self._tower.begin(scheduled_seqs, [task.positions for task in tasks], cache)
        seqs, latest, device = self._table_rows(inputs), None, self._placement.device
        if pending:
            before: Frames = pending.outputs
            codes = before.codes.index_select(0, upload(before.wanted.searchsorted(pending.places), device)).clamp(
                min=0
            )
            seqs.index_copy_(0, upload(step.plan.first_tokens[pending.requests], device), codes + self._first_seqs)
            latest = Latest(pending.requests, codes[:, 0])
        hidden = self._tower.stack.run(F.embedding(seqs, self._table).sum(1) + self._projected(inputs), step)
        wanted = [index for index, (scheduled, _) in enumerate(batch) if scheduled.catches_up]
        codes = seqs[:0]
        if wanted:
            codes = self._frames(
                self._talker.model.norm(last_of(scheduled_seqs, wanted, hidden)), tasks, wanted, latest
            )
        return Frames(len(batch), np.array(wanted, np.int64), codes, download(codes))

    def advance(self, task: TalkerState, frame: list[int]) -> Result:
        if min(frame) < 0:
            raise RequestError(Code.INTERNAL, "the talker's output is not finite; try dtype float32")
        done = frame[0] == self._config.codec_eos_token_id or not task.max_frames
        if not done:
            task.frames.append(frame)
            task.first.written.append(frame[0])
            done = len(task.frames) >= min(task.max_frames, self.max_model_len - len(task.prompt))
        unsent, chunks = task.frames[task.sent :], []
        if unsent and (done or len(unsent) >= chunk_size(self._settings, FIRST_FRAMES, FRAMES, task.sent)):
            chunks, task.sent = [{"codes": np.array(unsent, np.int64)}], len(task.frames)
        # The next input also holds text that may not have come yet, so its page is nobody else's to use.
        return Result(-1 - secrets.randbits(62), done, chunks=chunks)

    def _projected(self, inputs: Sequence[Input]) -> Tensor:
        device = self._placement.device
        given = upload(np.stack([each.embedding for each in inputs]), device).to(self._placement.dtype)
        hidden: Tensor = self._talker.text_projection(given)
        if media := [index for index, each in enumerate(inputs) if each.media]:
            places = upload(media, device)
            hidden.index_copy_(0, places, self._talker.hidden_projection(given.index_select(0, places)))
        return hidden

    def _table_rows(self, inputs: Sequence[Input]) -> Tensor:
        seqs = np.zeros((len(inputs), len(self._offsets)), np.int64)
        for seq, each in zip(seqs, inputs, strict=True):
            if each.codes:
                seq[: len(each.codes)] = self._offsets[: len(each.codes)] + each.codes
        return upload(seqs, self._placement.device)

    def _frames(self, hidden: Tensor, tasks: Sequence[TalkerState], wanted: list[int], latest: Latest | None) -> Tensor:
        """The talker gives each frame's first code, and the predictor the others."""
        logits, draw = self._talker.codec_head(hidden).float() + self._forbidden, self._tower.stack.kernels.ops.sample
        first = sample(draw, logits, [task.first for task in tasks], wanted, latest).tokens
        assert first is not None
        places = lines_of([task.first for task in tasks], latest)[1][wanted]
        frames = self._predictor(hidden, first, [tasks[index].others for index in wanted], places)
        pairs = enumerate(zip(wanted, places.tolist(), strict=True))
        if given := [[seq, *tasks[at].given[place]] for seq, (at, place) in pairs if place < len(tasks[at].given)]:
            played = upload(given, hidden.device)
            frames.index_copy_(0, played[:, 0], played[:, 1:])
        return frames


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Talker:
    return Talker(checkpoint, placement, config)
