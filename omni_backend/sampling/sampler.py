"""Chooses the next token of all a step's requests, in as many tensor operations for many of them as for two."""

import hashlib
import struct
from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.attention.metadata import Ints
from omni_backend.config.params import TextParams
from omni_backend.ops.device import download, upload
from omni_backend.ops.sampling import Rules, Sample
from omni_backend.sampling.logprobs import StepScores
from omni_backend.text.vocabulary import Scores

GREEDY_BELOW = 1e-5
# How long a step waits for the masks of quick grammars, and how much longer for each of them.
MASK_WAIT_SECONDS = 0.002
WAIT_SECONDS_PER_MASK = 0.0005
LINE = np.dtype(
    [("key", "u8"), ("settings", "f4", 3), ("penalties", "f4", 3)]
    + [(name, "i4") for name in ("top_k", "min_tokens", "logprobs", "scripted", "penalised", "biased", "guided")]
)
NEUTRAL = (1.0, 0.0, 0.0)  # of the penalties: for repetition, presence and frequency

HEAVIEST_FIELDS: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 0.9,
    "top_k": 50,
    "repetition_penalty": 1.1,
    "logprobs": 20,
}
HEAVIEST = TextParams(**HEAVIEST_FIELDS)  # with these, the sampler takes the most memory

Choice = tuple[int, Scores | None]  # the token is -1 where the logits are not finite


class GrammarMatcher(Protocol):
    """Says which tokens may come next."""

    @property
    def slow(self) -> bool:
        """Tells whether its masks take too long for a step to wait for them at all."""

    def expect(self, written: Sequence[int], latest: int | None = None) -> Future[bytes]:
        """Returns a mask with one bit for each token, the lowest first. It fails if the grammar cannot be followed."""


@dataclass
class SamplingState:
    """A draw depends only on these, so a request that is preempted or restarted goes on as it would have."""

    params: TextParams
    stream: tuple[int, ...]  # the seed, which of `n` this is, and whatever else tells draws apart
    prompt: Sequence[int]
    written: list[int]  # only ever appended to
    ends: Collection[int] = field(default=(), kw_only=True)  # the tokens that end it
    logprobs: int | None = field(default=None, kw_only=True)  # how many to give beside the chosen token's
    script: Sequence[int] = field(default=(), kw_only=True)  # its first tokens, whatever the logits say
    guide: GrammarMatcher | None = field(default=None, kw_only=True)

    @cached_property
    def line(self) -> bytes:
        """What never changes, as a `LINE`."""
        params = self.params
        key = hashlib.sha256(repr(self.stream).encode()).digest()[:8]
        greedy = params.temperature < GREEDY_BELOW or params.top_p == 0
        penalties = (params.repetition_penalty, params.presence_penalty, params.frequency_penalty)
        return key + struct.pack(
            "=6f7i",
            0.0 if greedy else params.temperature,
            params.top_p,
            params.min_p,
            *penalties,
            params.top_k,
            params.min_tokens,
            -1 if self.logprobs is None else self.logprobs,
            len(self.script),
            penalties != NEUTRAL,
            bool(params.logit_bias),
            self.guide is not None,
        )

    @cached_property
    def biases(self) -> NDArray[np.float64]:
        return np.array(self.params.logit_bias)

    @cached_property
    def tally(self) -> "_Tally":
        return _Tally(self.prompt if self.params.repetition_penalty != 1 else ())


class _Tally:
    """The tokens that the penalties apply to, and how often each has been written."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens = array("i", set(prompt))
        self.counts = array("i", bytes(4 * len(self.tokens)))
        self._places = {token: place for place, token in enumerate(self.tokens)}
        self._counted = 0

    def of(self, written: Sequence[int]) -> "_Tally":
        for token in written[self._counted :]:
            if (place := self._places.setdefault(token, len(self.tokens))) == len(self.tokens):
                self.tokens.append(token)
                self.counts.append(0)
            self.counts[place] += 1
        self._counted = len(written)
        return self


class Pending(NamedTuple):
    """The requests whose input is being sampled by the step before, and so is only on the device."""

    outputs: Any  # of that step
    requests: Ints  # their places in this step
    places: Ints  # and in that one
    wait: Callable[[], object]  # for that step


class Latest(NamedTuple):
    """What the step before has drawn for some requests, which their states do not have yet."""

    requests: Ints  # their places in this step
    tokens: Tensor
    on_host: Callable[[], list[int]] = list  # waits for that step; -1 where it sampled nothing


@dataclass
class SamplerOutput:
    """A step's outputs. On the host they can be read once the device has done the step."""

    requests: int
    wanted: Ints  # the places of those that have sampled
    tokens: Tensor | None = None  # theirs, on the device
    on_host: Tensor | None = None
    scores: StepScores | None = None
    late_masks: dict[int, Future[bytes]] = field(default_factory=dict)  # by row; these stand in place of a token

    def __iter__(self) -> Iterator[Choice | Future[bytes] | None]:
        tokens = [] if self.on_host is None else self.on_host.tolist()
        scores = self.scores.read(tokens) if self.scores else {}
        choices: list[Choice | Future[bytes] | None] = [None] * self.requests
        for row, (place, token) in enumerate(zip(self.wanted.tolist(), tokens, strict=True)):
            choices[place] = token, scores.get(row)
        for row, mask in self.late_masks.items():
            choices[self.wanted[row]] = mask
        return iter(choices)


def latest_of(pending: Pending | None) -> Latest | None:
    if pending is None:
        return None
    before: SamplerOutput = pending.outputs
    assert before.tokens is not None
    rows = before.wanted.searchsorted(pending.places)
    device = before.tokens.device

    def on_host() -> list[int]:
        pending.wait()
        assert before.on_host is not None
        return before.on_host.numpy()[rows].tolist()

    return Latest(pending.requests, before.tokens.index_select(0, upload(rows, device)).clamp(min=0), on_host)


def sample(
    draw: Sample,
    logits: Tensor | None,
    states: Sequence[Any],
    wanted: Sequence[int],
    latest: Latest | None = None,
) -> SamplerOutput:
    """`logits` are those of the states that are `wanted`, and are left as they are."""
    places = np.array(wanted, np.int64)
    if logits is None:
        return SamplerOutput(len(states), places)
    own: Sequence[SamplingState] = states if len(wanted) == len(states) else [states[place] for place in wanted]
    latest = latest and latest._replace(requests=places.searchsorted(latest.requests))
    lines, written = lines_of(own, latest)
    adjusted = _penalised(_biased(logits, own, lines), own, lines, latest)
    adjusted = _without_ends(adjusted, own, np.flatnonzero(written < lines["min_tokens"]))
    late_masks: dict[int, Future[bytes]] = {}
    if len(guided := np.flatnonzero(lines["guided"])):
        masks, late_masks = _masks(own, guided, latest)
        adjusted = _masked(adjusted, guided, masks)
    tokens = draw(adjusted, _rules(adjusted, lines, written))
    if len(rows := np.flatnonzero(written < lines["scripted"])):
        given = [own[row].script[written[row]] for row in rows]
        tokens = tokens.index_copy(0, *upload(np.array([rows, given]), logits.device))
    scores = StepScores(logits, tokens, lines["logprobs"]) if lines["logprobs"].max() >= 0 else None
    return SamplerOutput(len(states), places, tokens, download(tokens), scores, late_masks)


def lines_of(states: Sequence[SamplingState], latest: Latest | None = None) -> tuple[NDArray[Any], Ints]:
    """With the place of the token that each is about to draw."""
    written = np.array([len(state.written) for state in states])
    if latest:
        written[latest.requests] += 1
    return np.frombuffer(b"".join([state.line for state in states]), LINE), written


def keys_of(lines: NDArray[Any], places: Ints) -> NDArray[np.int32]:
    """Two words for each of `places`, whose last axis is that of `lines`. This is SplitMix64."""
    bits = lines["key"] + places.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return np.ascontiguousarray(bits ^ (bits >> np.uint64(31)))[..., None].view(np.int32)


def _rules(logits: Tensor, lines: NDArray[Any], written: Ints) -> Rules:
    device = logits.device
    settings = lines["settings"].copy()
    top_k = lines["top_k"]
    draws = settings[:, 0] > 0
    floors = upload(np.full(len(lines), -np.inf, np.float32), device)
    if len(rows := np.flatnonzero(draws & (top_k > 0) & (top_k < logits.shape[1]))):
        at, last = upload(np.array([rows, top_k[rows] - 1]), device)
        likeliest = logits.index_select(0, at).topk(int(top_k[rows].max())).values
        floors = floors.index_copy(0, at, likeliest.gather(1, last[:, None])[:, 0])
    hints = not draws.any(), bool((settings[draws, 1] < 1).any())
    return Rules(upload(settings, device), upload(keys_of(lines, written), device), floors, *hints)


def _penalised(logits: Tensor, states: Sequence[SamplingState], lines: NDArray[Any], latest: Latest | None) -> Tensor:
    if not len(rows := np.flatnonzero(lines["penalised"])):
        return logits
    device = logits.device
    tallies = [states[row].tally.of(states[row].written) for row in rows.tolist()]
    penalties = upload(lines["penalties"].copy(), device)
    numbers = b"".join([*(tally.tokens for tally in tallies), *(tally.counts for tally in tallies)])
    owners = rows.repeat([len(tally.tokens) for tally in tallies])
    requests, tokens, counts = upload(np.vstack([owners, np.frombuffer(numbers, np.int32).reshape(2, -1)]), device)

    def scores(requests: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
        found = logits[requests, tokens]
        (repetition, presence, frequency) = penalties[requests].T
        return (
            torch.where(found > 0, found / repetition, found * repetition)
            - frequency * counts
            - presence * (counts > 0)
        )

    adjusted = logits.clone()
    if latest:  # as if it were new. If the tally has it, what follows writes over this.
        at = upload(latest.requests, device)
        adjusted[at, latest.tokens] = scores(at, latest.tokens, torch.ones_like(at))
        counts = counts + (tokens == tokens.new_full((len(lines),), -1).index_copy(0, at, latest.tokens)[requests])
    adjusted[requests, tokens] = scores(requests, tokens, counts)
    return adjusted


def _without_ends(logits: Tensor, states: Sequence[SamplingState], rows: Ints) -> Tensor:
    if not (pairs := [(row, token) for row in rows.tolist() for token in states[row].ends]):
        return logits
    return logits.index_put(tuple(upload(pairs, logits.device).T), logits.new_full((), -torch.inf))


def _biased(logits: Tensor, states: Sequence[SamplingState], lines: NDArray[Any]) -> Tensor:
    if not len(rows := np.flatnonzero(lines["biased"])):
        return logits
    biases = [states[row].biases for row in rows.tolist()]
    pairs = np.concatenate(biases)
    owners = rows.repeat([len(each) for each in biases])
    at = upload(np.array([owners, pairs[:, 0]], np.int64), logits.device)
    return logits.index_put(tuple(at), upload(pairs[:, 1].astype(np.float32), logits.device), accumulate=True)


def _masks(
    states: Sequence[SamplingState], rows: Ints, latest: Latest | None
) -> tuple[dict[int, bytes], dict[int, Future[bytes]]]:
    """Returns, by row, the masks that are ready and those that are late or have failed.

    Here the host needs the tokens of the step before. It waits for those while the device runs this one's blocks.
    """
    sampled = dict(zip(latest.requests.tolist(), latest.on_host(), strict=True)) if latest else {}
    expected = {}
    quick = []
    for row in rows.tolist():
        guide = states[row].guide
        assert guide is not None
        if sampled.get(row) == -1:  # the step before gave it no token, so this one's is thrown away
            continue
        expected[row] = guide.expect(states[row].written, sampled.get(row))
        if not guide.slow:
            quick.append(expected[row])
    wait(quick, MASK_WAIT_SECONDS + WAIT_SECONDS_PER_MASK * len(quick))
    ready = {row: mask.result() for row, mask in expected.items() if mask.done() and not mask.exception()}
    late = {row: mask for row, mask in expected.items() if row not in ready}
    return ready, late


def _masked(logits: Tensor, rows: Ints, masks: dict[int, bytes]) -> Tensor:
    """Rules out the tokens that the rows' masks forbid. A row without a mask has none left, and so samples -1."""
    device = logits.device
    vocabulary = logits.shape[1]
    packed = np.zeros((len(rows), (vocabulary + 7) // 8), np.uint8)
    for index, row in enumerate(rows.tolist()):
        if row in masks:
            packed[index] = np.frombuffer(masks[row], np.uint8, packed.shape[1])
    bits = upload(packed, device)[..., None] >> torch.arange(8, dtype=torch.uint8, device=device)
    forbidden = (bits & 1).flatten(1)[:, :vocabulary] == 0
    at = upload(rows, device)
    return logits.index_copy(0, at, logits.index_select(0, at).masked_fill(forbidden, -torch.inf))
