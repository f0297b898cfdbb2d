"""Chooses the next token of all a step's requests, in as many tensor operations for many of them as for two."""

import hashlib
import struct
from array import array
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.attention.batch import Ints
from omni_backend.config.params import TextParams
from omni_backend.ops.device import download, upload
from omni_backend.ops.sampling import Rules, Sample
from omni_backend.worker.runner import Pending

GREEDY_BELOW = 1e-5
LINE = np.dtype(
    [("key", "u8"), ("settings", "f4", 3), ("penalties", "f4", 3)]
    + [(name, "i4") for name in ("top_k", "min_tokens", "logprobs", "scripted", "penalised")]
)
NEUTRAL = (1.0, 0.0, 0.0)  # of the penalties: for repetition, presence and frequency

Scores = list[tuple[int, float, int]]  # a token, its log probability and its rank: the chosen one, then the likeliest
Choice = tuple[int, Scores | None]  # the token is -1 where the logits are not finite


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

    @cached_property
    def line(self) -> bytes:
        """What never changes, as a `LINE`."""
        params, key = self.params, hashlib.sha256(repr(self.stream).encode()).digest()[:8]
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        return key + struct.pack(
            "=6f5i",
            *(params.temperature * (params.temperature >= GREEDY_BELOW), params.top_p, params.min_p),
            *penalties,
            *(params.top_k, params.min_tokens, -1 if self.logprobs is None else self.logprobs),
            *(len(self.script), penalties != NEUTRAL),
        )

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


class Latest(NamedTuple):
    """What the step before has drawn for some requests, which their states do not have yet."""

    requests: Ints  # their places in this step
    tokens: Tensor


@dataclass
class Draws:
    """A step's outputs. On the host they can be read once the device has done the step."""

    requests: int
    wanted: Ints  # the places of those that have sampled
    tokens: Tensor | None = None  # theirs, on the device
    on_host: Tensor | None = None
    scores: "_Scores | None" = None

    def __iter__(self) -> Iterator[Choice | None]:
        tokens = [] if self.on_host is None else self.on_host.tolist()
        scores = self.scores.read(tokens) if self.scores else {}
        choices: list[Choice | None] = [None] * self.requests
        for row, (place, token) in enumerate(zip(self.wanted.tolist(), tokens, strict=True)):
            choices[place] = token, scores.get(row)
        return iter(choices)


def latest_of(pending: Pending | None) -> Latest | None:
    if pending is None:
        return None
    before: Draws = pending.outputs
    assert before.tokens is not None
    rows = upload(before.wanted.searchsorted(pending.places), before.tokens.device)
    return Latest(pending.requests, before.tokens.index_select(0, rows).clamp(min=0))


def sample(
    draw: Sample,
    logits: Tensor | None,
    states: Sequence[Any],
    wanted: Sequence[int],
    latest: Latest | None = None,
) -> Draws:
    """`logits` are those of the states that are `wanted`, and are left as they are."""
    places = np.array(wanted, np.int64)
    if logits is None:
        return Draws(len(states), places)
    own: Sequence[SamplingState] = states if len(wanted) == len(states) else [states[place] for place in wanted]
    latest = latest and Latest(places.searchsorted(latest.requests), latest.tokens)
    lines, written = lines_of(own, latest)
    adjusted = _without_ends(_penalised(logits, own, lines, latest), own, np.flatnonzero(written < lines["min_tokens"]))
    tokens = draw(adjusted, _rules(adjusted, lines, written))
    if len(rows := np.flatnonzero(written < lines["scripted"])):
        given = [own[row].script[written[row]] for row in rows]
        tokens = tokens.index_copy(0, *upload(np.array([rows, given]), logits.device))
    scores = _Scores(logits, tokens, lines["logprobs"]) if lines["logprobs"].max() >= 0 else None
    return Draws(len(states), places, tokens, download(tokens), scores)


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
    device, settings, top_k = logits.device, lines["settings"].copy(), lines["top_k"]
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
    device, tallies = logits.device, [states[row].tally.of(states[row].written) for row in rows.tolist()]
    penalties = upload(lines["penalties"].copy(), device)
    numbers = b"".join([*(tally.tokens for tally in tallies), *(tally.counts for tally in tallies)])
    owners = rows.repeat([len(tally.tokens) for tally in tallies])
    requests, tokens, counts = upload(np.vstack([owners, np.frombuffer(numbers, np.int32).reshape(2, -1)]), device)

    def scores(requests: Tensor, tokens: Tensor, counts: Tensor) -> Tensor:
        found, (repetition, presence, frequency) = logits[requests, tokens], penalties[requests].T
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


class _Scores:
    """Log probabilities of the model's own distribution, before the penalties, the temperature and the filters."""

    def __init__(self, logits: Tensor, tokens: Tensor, asked: NDArray[np.int32]) -> None:
        self._rows = np.flatnonzero(asked >= 0)
        self._asked, at = asked[self._rows], upload(self._rows, logits.device)
        scores = logits.index_select(0, at).log_softmax(1)
        chosen = scores.gather(1, tokens.index_select(0, at).clamp(min=0)[:, None])
        likeliest = scores.topk(min(int(asked.max()), logits.shape[1]))
        self._parts = [download(each) for each in (chosen[:, 0], (scores > chosen).sum(1) + 1, *likeliest)]

    def read(self, tokens: Sequence[int]) -> dict[int, Scores]:
        found = {}
        columns = self._rows.tolist(), self._asked.tolist(), *(part.tolist() for part in self._parts)
        for row, asked, logprob, rank, values, likeliest in zip(*columns, strict=True):
            others = [
                (token, value, values.index(value) + 1) for token, value in zip(likeliest[:asked], values, strict=False)
            ]
            found[row] = [(tokens[row], logprob, rank), *others]
        return found
