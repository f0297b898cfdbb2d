"""What the first stages of the image families share: they read a prompt, may think, and then hand over their rows."""

import functools
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from msgspec import structs
from torch import Tensor, nn

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Flags, ForwardBatch, last_of, prompt_segment
from omni_backend.config.params import FOR_TEXT, ImageParams, TextParams
from omni_backend.executor.result import Result
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.layers.stack import Stack
from omni_backend.messages import Add
from omni_backend.ops.device import MemoryMeter, upload
from omni_backend.runners.autoregressive import GenerationState, TextGenerator
from omni_backend.runners.base import Batch, OverlappingRunner
from omni_backend.sampling.sampler import HEAVIEST, Choice, Pending, SamplerOutput, latest_of, sample
from omni_backend.scheduler.output import ScheduledSequence
from omni_backend.scheduler.request import RequestSpec

MAX_TAIL_TOKENS = 8192  # of embeddings that are kept on the host


@dataclass(frozen=True)
class Prompt:
    """Rows to hand over, or one row to write on from."""

    seqs: tuple[SequenceSpec, ...]
    family: Any = None  # whatever `encode` needs, such as the images behind the spans
    facts: Mapping[str, int] = field(default_factory=dict)  # for the next stage, which sees no images
    writes: TextParams | None = None
    ends: Collection[int] = ()  # the tokens that end the writing
    silent: bool = False  # the client does not get what is written. A request has one writing that is not.


@dataclass(frozen=True)
class Tokens:
    """A scheduled row, ready for the blocks."""

    hidden: Tensor
    cos_sin: Tensor  # the cosines and sines, as [2, tokens, pairs]
    generation: Flags | None = None


@dataclass
class PrefillState:
    add: Add
    prompt: Prompt
    generating: GenerationState | None = None


class PrefillRunner(OverlappingRunner[PrefillState]):
    """Each prompt after the first is a new job, which finds in the prefix cache what the one before has computed."""

    stack: Stack
    workspace_bytes = 3 << 30  # about what a VAE takes to encode 1024x1024
    text_generator: TextGenerator  # this, `words`, `written_cos_sin` and `logits` are needed only if it writes
    words: nn.Embedding

    @abstractmethod
    def first(self, add: Add) -> Prompt:
        """Checks the request. Several threads may be in here, also during a step."""

    def then(self, add: Add, prompt: Prompt, written: Sequence[int]) -> Prompt:
        """What follows a writing, whose end token is the last of `written`. It runs between steps."""
        raise NotImplementedError

    @abstractmethod
    def embed(self, prompt: Prompt, scheduled: ScheduledSequence) -> Tokens:
        """The tokens may go on beyond their row, with what has been written. Those of spans are filled in later."""

    def encode(self, prompt: Prompt, span: Span) -> Tensor:
        """The embeddings of all of a span's tokens."""
        raise NotImplementedError

    def encode_largest(self, tokens: int) -> None:
        """For a profile run: encodes the largest input image that a step of so many tokens can take."""

    def profile_media(self, task: PrefillState, tokens: int, meter: MemoryMeter, room: int) -> None:
        self.encode_largest(tokens)

    def written_cos_sin(self, seqs: Sequence[SequenceSpec], places: Sequence[int]) -> Tensor:
        """For one token of each row, beyond its prompt."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def prepare(self, add: Add) -> tuple[RequestSpec, PrefillState]:
        if add.seqs:  # only a profile run brings its own
            task = PrefillState(add, Prompt(add.seqs, writes=HEAVIEST if self.vocab_size else None))
        else:
            task = PrefillState(add, self.first(add))
        return self._job(task), task

    def launch(self, batch: Batch[PrefillState], cache: KVCache, pending: Pending | None) -> SamplerOutput:
        seqs = [(seq, task.prompt) for scheduled, task in batch for seq in scheduled.seqs]
        ends = np.cumsum([len(scheduled.seqs) for scheduled, _ in batch])  # of each request's rows
        wanted = [at for at, (scheduled, task) in enumerate(batch) if task.generating and scheduled.catches_up]
        latest, parts = latest_of(pending), list[Tokens]()
        for decodes, neighbours in groupby(seqs, _decodes):
            if decodes:
                parts.append(self._written_inputs(list(neighbours)))
            else:
                parts += [self._inputs(prompt, seq, cache.layout.block_size) for seq, prompt in neighbours]
        plan = _plan(seqs, parts)
        hidden, cos_sin = torch.cat([part.hidden for part in parts]), torch.cat([part.cos_sin for part in parts], dim=1)
        if latest:
            places = upload(plan.first_tokens[ends[latest.requests] - 1], hidden.device)
            hidden.index_copy_(0, places, self.words(latest.tokens))
        hidden = self.stack.run(hidden, ForwardBatch(cache, plan, cos_sin, keys_only=not wanted))
        logits = self.logits(last_of([seq for seq, _ in seqs], (ends[wanted] - 1).tolist(), hidden)) if wanted else None
        return sample(self.stack.kernels.ops.sample, logits, [task.generating for _, task in batch], wanted, latest)

    def advance(self, task: PrefillState, output: Choice | None) -> Result:
        if task.generating is None:
            return Result(done=True)
        result = self.text_generator.advance(task.generating, output)
        if task.prompt.silent:
            result.output = None
        if not (result.done and task.add.transfer_id):  # without one, the text is the answer
            return result
        task.prompt = self.then(task.add, task.prompt, task.generating.written)
        return replace(result, done=False, then=self._job(task))

    def _written_inputs(self, seqs: Sequence[tuple[ScheduledSequence, Prompt]]) -> Tokens:
        hidden = self.words(upload([seq.tokens[0] for seq, _ in seqs], self.stack.placement.device))
        return Tokens(hidden, self.written_cos_sin([each.seqs[0] for _, each in seqs], [seq.start for seq, _ in seqs]))

    def _inputs(self, prompt: Prompt, scheduled: ScheduledSequence, block_size: int) -> Tokens:
        tokens, seq = self.embed(prompt, scheduled), prompt.seqs[scheduled.index]
        if prompt.family is None and self.stack.shape.branched:  # a profile run: half in each branch takes the most
            return replace(tokens, generation=np.arange(len(scheduled.tokens)) % 2 == 1)
        for span, place, skipped in spans_in(scheduled, seq):
            key, needed = (seq.salt, span.digest), place.stop - place.start
            if (tail := self._tails.get(key)) is not None and len(tail) >= needed:
                tokens.hidden[place] = upload(tail[-needed:], tokens.hidden.device)
            else:
                tokens.hidden[place] = (encoded := self.encode(prompt, span))[skipped:]
                self._tails[key] = encoded[-block_size:].to("cpu", copy=True)
            self._tails.move_to_end(key)
            if len(self._tails) > max(MAX_TAIL_TOKENS // block_size, 1):
                self._tails.popitem(last=False)
        return tokens

    @functools.cached_property
    def _tails(self) -> OrderedDict[tuple[str, bytes], Tensor]:
        """The last page of each recent span's embeddings, which is all that a hit inside the span usually lacks."""
        return OrderedDict()

    def _job(self, task: PrefillState) -> RequestSpec:
        prompt, task.generating = task.prompt, None
        if prompt.writes is None:
            return RequestSpec(prompt.seqs, facts=dict(prompt.facts))
        (seq,), add = prompt.seqs, structs.replace(task.add, delivered=()) if prompt.silent else task.add
        task.generating = self.text_generator.begin(add, prompt.writes, seq.tokens, self.max_model_len, prompt.ends)
        return RequestSpec(
            (structs.replace(seq, tokens=seq.tokens + add.delivered),), max_new_tokens=task.generating.tokens_left
        )


def _decodes(scheduled: tuple[ScheduledSequence, Prompt]) -> bool:
    seq, prompt = scheduled
    return len(seq.tokens) == 1 and seq.start >= len(prompt.seqs[seq.index].tokens)


def _plan(seqs: Sequence[tuple[ScheduledSequence, Prompt]], parts: Sequence[Tokens]) -> AttentionMetadata:
    plan = AttentionMetadata.causal([seq for seq, _ in seqs])
    for (seq, prompt), first in zip(seqs, plan.first_tokens.tolist(), strict=True):
        if (spans := prompt.seqs[seq.index].spans) and len(seq.tokens) > 1:
            plan.kv_lens[first : first + len(seq.tokens)] = prompt_segment(seq, spans).kv_lens
    if all(part.generation is None for part in parts):
        return plan
    flags = [np.zeros(len(part.hidden), bool) if part.generation is None else part.generation for part in parts]
    return replace(plan, generation=np.concatenate(flags))


def text_params(params: ImageParams, **defaults: Any) -> TextParams:
    """The request's choices for its writing, over the family's. The family's max_tokens shrinks to what fits."""
    given = {name: getattr(params, name) for name in FOR_TEXT}
    chosen = defaults | {name: value for name, value in given.items() if value is not None}
    return TextParams(**chosen, fit_max_tokens=params.max_tokens is None)


def spans_in(scheduled: ScheduledSequence, seq: SequenceSpec) -> Iterator[tuple[Span, slice, int]]:
    """Each with its place among the scheduled tokens, and how many of its first tokens a cache hit has left out."""
    for span in seq.spans:
        if scheduled.start < span.end <= scheduled.start + len(scheduled.tokens):
            skipped = max(scheduled.start - span.start, 0)
            yield span, slice(span.start + skipped - scheduled.start, span.end - scheduled.start), skipped


def positions_by_span(seq: SequenceSpec, places: Tensor) -> Tensor:
    """For a family in which all the tokens of an image share one."""
    return places - sum((places - span.start).clamp(0, span.end - span.start - 1) for span in seq.spans)


def written_positions(seqs: Sequence[SequenceSpec], places: Sequence[int]) -> Tensor:
    """As `positions_by_span`, for one token of each row that comes after all its spans."""
    shared = [sum(span.end - span.start - 1 for span in seq.spans) for seq in seqs]
    return torch.from_numpy(np.subtract(places, shared))
