"""Runs the first stage of the image families whose denoising attends to a KV cache, such as BAGEL.

The stage prefills the prompt, may generate text, and hands its KV pages to the denoising stage.

A span is the range of tokens that stands for one input image. Its embeddings come from an encoder, and its tokens
attend to each other in both directions.
"""

import functools
import hashlib
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import structs
from PIL import Image
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Flags, prompt_segment
from omni_backend.config.params import FOR_TEXT, ImageParams, TextParams
from omni_backend.executor.result import Result
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.layers.branches import has_branches
from omni_backend.messages import Add
from omni_backend.ops.device import MemoryMeter, upload
from omni_backend.runners.autoregressive import GenerationState, TextGenerator
from omni_backend.runners.base import Batch, OverlappingRunner
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.sampling_step import SamplingStep
from omni_backend.sampling.sampler import HEAVIEST, Choice, Pending, SamplerOutput
from omni_backend.scheduler.output import ScheduledSequence
from omni_backend.scheduler.request import RequestSpec

MAX_TAIL_TOKENS = 8192  # the capacity of `PrefillRunner._tails`, the host's cache of span embeddings


@dataclass(frozen=True)
class Prompt:
    """Holds one phase of a request: either sequences to prefill and hand over, or one sequence to generate from."""

    seqs: tuple[SequenceSpec, ...]
    family: Any = None  # whatever `encode` needs, such as the images behind the spans
    facts: Mapping[str, int] = field(default_factory=dict)  # metadata for the next stage, which gets no images
    sampling: TextParams | None = None  # if text is generated
    stop_tokens: Collection[int] = ()
    silent: bool = False  # the generated text is not sent to the client. Only one of a request's prompts may send text.


class TokenLayout(NamedTuple):
    """Describes consecutive tokens of a step."""

    cos_sin: Tensor  # RoPE's cosines and sines, as [2, tokens, pairs]
    second_branch: Flags | None = None


class ScheduledSpan(NamedTuple):
    """Describes the part of a span that a step computes."""

    span: Span
    tokens: slice  # among its sequence's scheduled tokens
    cached: int  # how many of the span's first tokens the prefix cache already has


@dataclass
class PrefillState:
    add: Add
    prompt: Prompt
    generating: GenerationState | None = None


class PrefillRunner(OverlappingRunner[PrefillState]):
    """Runs a request as a series of prompts. Each prompt reuses the previous one's tokens through the prefix cache.

    For example, the first prompt generates the model's reasoning, and the second prefills the sequences for the image.

    Only a family that generates text needs `text_generator`, `next_prompt`, `decode_cos_sin` and `compute_logits`.
    """

    text_generator: TextGenerator

    @abstractmethod
    def first_prompt(self, add: Add) -> Prompt:
        """Validates and tokenizes a request. Several threads may call it at once, also while a step runs."""

    def next_prompt(self, add: Add, prompt: Prompt, generated: Sequence[int]) -> Prompt:
        """Returns the prompt that follows the `generated` tokens, which include the stop token.

        It is called between steps.
        """
        raise NotImplementedError

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor:
        """Looks up the embeddings of a step's tokens. Those of the spans are replaced afterwards."""

    @abstractmethod
    def token_layout(self, prompt: Prompt, scheduled: ScheduledSequence) -> TokenLayout:
        """Describes a sequence's scheduled tokens. They may include generated tokens, which follow the prompt."""

    def encode(self, prompt: Prompt, span: Span) -> Tensor:
        """Returns the embeddings of all of a span's tokens."""
        raise NotImplementedError

    def encode_largest(self, tokens: int) -> None:
        """Encodes the largest input image that a step of so many tokens can take, for the profile run."""

    def decode_cos_sin(self, seqs: Sequence[SequenceSpec], indices: Sequence[int]) -> Tensor:
        """Returns RoPE's cosines and sines for one generated token of each sequence, at these indices."""
        raise NotImplementedError

    def compute_logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def profile_media(self, task: PrefillState, tokens: int, meter: MemoryMeter, room: int) -> None:
        self.encode_largest(tokens)

    def prepare(self, add: Add) -> tuple[RequestSpec, PrefillState]:
        if add.seqs:  # only the profile run brings its own sequences
            prompt = Prompt(add.seqs, sampling=HEAVIEST if self.spec.vocab_size else None)
        else:
            prompt = self.first_prompt(add)
        task = PrefillState(add, prompt)
        return self._begin_prompt(task), task

    def launch(self, batch: Batch[PrefillState], cache: KVCache, pending: Pending | None) -> SamplerOutput:
        model_runner = self.spec.model_runner
        assert model_runner is not None
        step = SamplingStep(model_runner.model, batch, [task.generating for _, task in batch], pending)
        seqs = [(seq, task.prompt) for scheduled, task in batch for seq in scheduled.seqs]
        hidden = self.embed(step.input_tokens())
        self._fill_spans(hidden, step.metadata, seqs, cache.layout.block_size)
        layouts = self._token_layouts(seqs)
        second_branch = _second_branch(layouts)
        _, first_task = batch[0]
        is_profile_run = bool(first_task.add.seqs)
        if is_profile_run and has_branches(model_runner.model):  # alternating branches take the most memory
            second_branch = np.arange(len(hidden)) % 2 == 1
        model_input = ModelInput(
            hidden=hidden,
            cos_sin=torch.cat([layout.cos_sin for layout in layouts], dim=1),
            metadata=replace(step.metadata, second_branch=second_branch),
            cache=cache,
            keys_only=not step.sampling_requests,
        )
        return step.sample(model_runner.run(model_input), self.compute_logits)

    def advance(self, task: PrefillState, output: Choice | None) -> Result:
        if task.generating is None:
            return Result(done=True)
        result = self.text_generator.advance(task.generating, output)
        if task.prompt.silent:
            result.output = None
        # Without a transfer id there is no next stage, and the text is the request's whole answer.
        if not (result.done and task.add.transfer_id):
            return result
        task.prompt = self.next_prompt(task.add, task.prompt, task.generating.written)
        return replace(result, done=False, then=self._begin_prompt(task))

    def _begin_prompt(self, task: PrefillState) -> RequestSpec:
        prompt = task.prompt
        task.generating = None
        if prompt.sampling is None:
            return RequestSpec(prompt.seqs, facts=dict(prompt.facts))
        (seq,) = prompt.seqs
        add = structs.replace(task.add, delivered=()) if prompt.silent else task.add
        task.generating = self.text_generator.begin(
            add, prompt.sampling, seq.tokens, self.max_model_len, prompt.stop_tokens
        )
        resumed = structs.replace(seq, tokens=seq.tokens + add.delivered)
        return RequestSpec((resumed,), max_new_tokens=task.generating.tokens_left)

    def _token_layouts(self, seqs: Sequence[tuple[ScheduledSequence, Prompt]]) -> list[TokenLayout]:
        """Describes all of the step's tokens. Adjacent decoding sequences share one call of `decode_cos_sin`."""
        layouts = []
        for are_decodes, group in groupby(seqs, _is_decode):
            neighbours = list(group)
            if are_decodes:
                specs = [prompt.seqs[0] for _, prompt in neighbours]
                indices = [seq.start for seq, _ in neighbours]
                layouts.append(TokenLayout(self.decode_cos_sin(specs, indices)))
            else:
                layouts += [self.token_layout(prompt, seq) for seq, prompt in neighbours]
        return layouts

    def _fill_spans(
        self,
        hidden: Tensor,
        metadata: AttentionMetadata,
        seqs: Sequence[tuple[ScheduledSequence, Prompt]],
        block_size: int,
    ) -> None:
        """Writes the spans' embeddings into `hidden`, and changes `metadata` so that a span's tokens see all of it."""
        for (scheduled, prompt), first in zip(seqs, metadata.first_tokens.tolist(), strict=True):
            seq = prompt.seqs[scheduled.index]
            if not seq.spans:
                continue
            tokens = slice(first, first + len(scheduled.tokens))
            if len(scheduled.tokens) > 1:
                metadata.kv_lens[tokens] = prompt_segment(scheduled, seq.spans).kv_lens
            for part in spans_in(scheduled, seq):
                hidden[tokens][part.tokens] = self._span_embeddings(prompt, seq, part, block_size, hidden.device)

    def _span_embeddings(
        self, prompt: Prompt, seq: SequenceSpec, part: ScheduledSpan, block_size: int, device: torch.device
    ) -> Tensor:
        """Returns the embeddings of a span's scheduled tokens. The image is encoded only if `_tails` lacks them."""
        key = (seq.salt, part.span.digest)
        needed = part.tokens.stop - part.tokens.start
        tail = self._tails.get(key)
        if tail is not None and len(tail) >= needed:
            embeddings = upload(tail[-needed:], device)
        else:
            encoded = self.encode(prompt, part.span)
            self._tails[key] = encoded[-block_size:].to("cpu", copy=True)
            embeddings = encoded[part.cached :]
        self._tails.move_to_end(key)
        if len(self._tails) > max(MAX_TAIL_TOKENS // block_size, 1):
            self._tails.popitem(last=False)
        return embeddings

    @functools.cached_property
    def _tails(self) -> OrderedDict[tuple[str, bytes], Tensor]:
        """Caches the embeddings of the last `block_size` tokens of each recent span.

        The prefix cache holds only full pages, so a hit usually ends just before the end of a span. With those last
        embeddings, the image need not be encoded again.
        """
        return OrderedDict()


def _is_decode(scheduled: tuple[ScheduledSequence, Prompt]) -> bool:
    seq, prompt = scheduled
    return len(seq.tokens) == 1 and seq.start >= len(prompt.seqs[seq.index].tokens)


def _second_branch(layouts: Sequence[TokenLayout]) -> Flags | None:
    if all(layout.second_branch is None for layout in layouts):
        return None
    flags = []
    for cos_sin, second_branch in layouts:
        flags.append(np.zeros(cos_sin.shape[1], bool) if second_branch is None else second_branch)
    return np.concatenate(flags)


def text_params(params: ImageParams, **defaults: Any) -> TextParams:
    """Returns the request's sampling parameters, with the family's `defaults` for those that it does not set.

    If the request sets no max_tokens, the default is lowered to what fits in max_model_len.
    """
    given = {name: getattr(params, name) for name in FOR_TEXT}
    chosen = defaults | {name: value for name, value in given.items() if value is not None}
    return TextParams(**chosen, fit_max_tokens=params.max_tokens is None)


def image_pixels(image: Image.Image) -> Tensor:
    """Returns an RGB image as [3, height, width] in uint8."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()


def image_digest(pixels: Tensor, noise: Tensor | None = None) -> bytes:
    """Hashes all that determines an input image's embeddings. `noise` is used to sample the VAE's posterior."""
    digest = hashlib.sha256(repr(pixels.shape).encode())
    digest.update(pixels.numpy().tobytes())
    if noise is not None:
        digest.update(noise.numpy().tobytes())
    return digest.digest()


def spans_in(scheduled: ScheduledSequence, seq: SequenceSpec) -> Iterator[ScheduledSpan]:
    """Yields the spans that end among a sequence's scheduled tokens."""
    for span in seq.spans:
        if scheduled.start < span.end <= scheduled.start + len(scheduled.tokens):
            cached = max(scheduled.start - span.start, 0)
            tokens = slice(span.start + cached - scheduled.start, span.end - scheduled.start)
            yield ScheduledSpan(span, tokens, cached)


def token_indices(scheduled: ScheduledSequence) -> Tensor:
    """Returns the index of each scheduled token in its sequence."""
    return torch.arange(scheduled.start, scheduled.start + len(scheduled.tokens))


def positions_by_span(seq: SequenceSpec, indices: Tensor) -> Tensor:
    """Returns the positions of the tokens at these indices, where all the tokens of a span share one position."""
    positions = indices
    for span in seq.spans:
        positions = positions - (indices - span.start).clamp(0, span.end - span.start - 1)
    return positions


def decode_positions_by_span(seqs: Sequence[SequenceSpec], indices: Sequence[int]) -> Tensor:
    """Does what `positions_by_span` does, for one token of each sequence that comes after all its spans."""
    shared = [sum(span.end - span.start - 1 for span in seq.spans) for seq in seqs]
    return torch.from_numpy(np.subtract(indices, shared))
