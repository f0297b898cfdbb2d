"""Samples the next token of all of a step's requests, with a number of tensor operations independent of batch size."""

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

GREEDY_BELOW = 1e-5  # sampling is greedy below this temperature
# How long a step waits for the masks of quick grammars, and how much longer for each of them.
MASK_WAIT_SECONDS = 0.002
WAIT_SECONDS_PER_MASK = 0.0005
# A request's parameters as bytes. Joining those of a step's requests gives an array with a column for each parameter.
PACKED_PARAMS = np.dtype(
    [
        ("key", "u8"),  # the seed of the request's noise
        ("settings", "f4", 3),  # the temperature, top_p and min_p
        ("penalties", "f4", 3),  # for repetition, presence and frequency
        ("top_k", "i4"),
        ("min_tokens", "i4"),
        ("logprobs", "i4"),  # -1 for none
        ("forced_tokens", "i4"),
        ("has_penalties", "i4"),
        ("has_logit_bias", "i4"),
        ("has_grammar", "i4"),
    ]
)
NO_PENALTIES = (1.0, 0.0, 0.0)
# The constants of the SplitMix64 generator: its increment, the shift and the factor of each round, and its last shift.
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
SPLITMIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
SPLITMIX_LAST_SHIFT = 31

HEAVIEST_FIELDS: dict[str, Any] = {
    "temperature": 1.0,
    "top_p": 0.9,
    "top_k": 50,
    "repetition_penalty": 1.1,
    "logprobs": 20,
}
HEAVIEST = TextParams(**HEAVIEST_FIELDS)  # the parameters with which the sampler takes the most memory

Choice = tuple[int, Scores | None]  # the token is -1 where the logits are not finite


class GrammarMatcher(Protocol):
    """Says which tokens may come next."""

    @property
    def slow(self) -> bool:
        """Tells whether its masks take too long for a step to wait for them at all."""

    def expect(self, written: Sequence[int], latest: int | None = None) -> Future[bytes]:
        """Returns a future for the bitmask of the tokens that may follow `written` and `latest`.

        Token 0 is the lowest bit. The future fails if the grammar cannot be followed.
        """


@dataclass
class SamplingState:
    """Holds all that a request's next token depends on, beside the logits.

    So a request that is preempted or restarted goes on as it would have.
    """

    params: TextParams
    stream: tuple[int, ...]  # identifies its random stream: the seed, the index among `n`, and any further numbers
    prompt: Sequence[int]
    written: list[int]  # the generated tokens, which are only ever appended to
    ends: Collection[int] = field(default=(), kw_only=True)  # the stop tokens
    logprobs: int | None = field(default=None, kw_only=True)  # the number of top log probabilities to return
    script: Sequence[int] = field(default=(), kw_only=True)  # forced tokens, with which the answer starts
    guide: GrammarMatcher | None = field(default=None, kw_only=True)

    @cached_property
    def packed_params(self) -> bytes:
        """Returns the parameters that never change, as one element of `PACKED_PARAMS`."""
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
            penalties != NO_PENALTIES,
            bool(params.logit_bias),
            self.guide is not None,
        )

    @cached_property
    def logit_bias(self) -> NDArray[np.float64]:
        """Returns pairs of a token and its bias."""
        return np.array(self.params.logit_bias)

    @cached_property
    def token_counts(self) -> "_TokenCounts":
        # Only the repetition penalty applies to the prompt's tokens.
        return _TokenCounts(self.prompt if self.params.repetition_penalty != 1 else ())


class _TokenCounts:
    """Holds the tokens that the penalties apply to, and how often each has been generated."""

    def __init__(self, prompt: Sequence[int]) -> None:
        self.tokens = array("i", set(prompt))
        self.counts = array("i", [0]) * len(self.tokens)
        self._indices = {token: index for index, token in enumerate(self.tokens)}
        self._num_counted = 0

    def update(self, generated: Sequence[int]) -> "_TokenCounts":
        """Counts the tokens that have been generated since the last call."""
        for token in generated[self._num_counted :]:
            if token not in self._indices:
                self._indices[token] = len(self.tokens)
                self.tokens.append(token)
                self.counts.append(0)
            self.counts[self._indices[token]] += 1
        self._num_counted = len(generated)
        return self


class Pending(NamedTuple):
    """Lists the requests whose input token the previous step is still sampling. The host does not have it yet."""

    outputs: Any  # the previous step's outputs
    requests: Ints  # their indices in this step
    previous_indices: Ints  # their indices in the previous step
    wait: Callable[[], object]  # waits for the previous step


class Latest(NamedTuple):
    """Holds the tokens that the previous step has sampled for some requests, which their states do not have yet."""

    requests: Ints  # their indices in this step
    tokens: Tensor
    on_host: Callable[[], list[int]] = list  # waits for the previous step; -1 where it sampled nothing


@dataclass
class SamplerOutput:
    """Holds a step's tokens. On the host they can be read once the device has done the step."""

    requests: int  # how many the step has
    wanted: Ints  # the indices of those that have sampled; each has a row of the logits
    tokens: Tensor | None = None  # by row, on the device
    on_host: Tensor | None = None
    scores: StepScores | None = None
    late_masks: dict[int, Future[bytes]] = field(default_factory=dict)  # by row; these stand in place of a token

    def __iter__(self) -> Iterator[Choice | Future[bytes] | None]:
        tokens = [] if self.on_host is None else self.on_host.tolist()
        scores = self.scores.read(tokens) if self.scores else {}
        choices: list[Choice | Future[bytes] | None] = [None] * self.requests
        for row, (request, token) in enumerate(zip(self.wanted.tolist(), tokens, strict=True)):
            choices[request] = token, scores.get(row)
        for row, mask in self.late_masks.items():
            choices[self.wanted[row]] = mask
        return iter(choices)


def latest_of(pending: Pending | None) -> Latest | None:
    """Takes the pending requests' tokens from the previous step's output, without waiting for it."""
    if pending is None:
        return None
    previous: SamplerOutput = pending.outputs
    assert previous.tokens is not None
    rows = previous.wanted.searchsorted(pending.previous_indices)
    tokens = previous.tokens.index_select(0, upload(rows, previous.tokens.device))

    def on_host() -> list[int]:
        pending.wait()
        assert previous.on_host is not None
        return previous.on_host.numpy()[rows].tolist()

    return Latest(pending.requests, tokens.clamp(min=0), on_host)


def sample(
    sample_op: Sample,
    logits: Tensor | None,
    states: Sequence[Any],
    wanted: Sequence[int],
    latest: Latest | None = None,
) -> SamplerOutput:
    """Samples a token for the states at the indices `wanted`. `logits` has a row for each, and is not changed."""
    indices = np.array(wanted, np.int64)
    if logits is None:
        return SamplerOutput(len(states), indices)
    sampling: Sequence[SamplingState] = states if len(wanted) == len(states) else [states[index] for index in wanted]
    if latest:
        latest = latest._replace(requests=indices.searchsorted(latest.requests))
    params, positions = params_and_positions(sampling, latest)

    adjusted = _apply_logit_bias(logits, sampling, params)
    adjusted = _apply_penalties(adjusted, sampling, params, latest)
    adjusted = _apply_min_tokens(adjusted, sampling, params, positions)
    late_masks: dict[int, Future[bytes]] = {}
    grammar_rows = np.flatnonzero(params["has_grammar"])
    if len(grammar_rows):
        masks, late_masks = _masks(sampling, grammar_rows, latest)
        adjusted = _apply_masks(adjusted, grammar_rows, masks)
    tokens = sample_op(adjusted, _rules(adjusted, params, positions))

    forced_rows = np.flatnonzero(positions < params["forced_tokens"])
    if len(forced_rows):
        forced = [sampling[row].script[positions[row]] for row in forced_rows]
        tokens = tokens.index_copy(0, *upload(np.array([forced_rows, forced]), logits.device))
    scores = StepScores(logits, tokens, params["logprobs"]) if params["logprobs"].max() >= 0 else None
    return SamplerOutput(len(states), indices, tokens, download(tokens), scores, late_masks)


def params_and_positions(states: Sequence[SamplingState], latest: Latest | None = None) -> tuple[NDArray[Any], Ints]:
    """Returns the states' `PACKED_PARAMS`, and the position in its answer of the token that each samples next."""
    positions = np.array([len(state.written) for state in states])
    if latest:
        positions[latest.requests] += 1
    params = np.frombuffer(b"".join([state.packed_params for state in states]), PACKED_PARAMS)
    return params, positions


def random_keys(params: NDArray[Any], positions: Ints) -> NDArray[np.int32]:
    """Hashes each request's key with a token's position into two int32. The last axis of `positions` is by request."""
    bits = params["key"] + positions.astype(np.uint64) * np.uint64(SPLITMIX_INCREMENT)
    for shift, factor in SPLITMIX_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    bits = bits ^ (bits >> np.uint64(SPLITMIX_LAST_SHIFT))
    return np.ascontiguousarray(bits)[..., None].view(np.int32)


def _rules(logits: Tensor, params: NDArray[Any], positions: Ints) -> Rules:
    device = logits.device
    settings = params["settings"].copy()
    is_random = settings[:, 0] > 0
    return Rules(
        settings=upload(settings, device),
        keys=upload(random_keys(params, positions), device),
        floors=_top_k_floors(logits, params["top_k"], is_random),
        greedy=not is_random.any(),
        nucleus=bool((settings[is_random, 1] < 1).any()),
    )


def _top_k_floors(logits: Tensor, top_k: NDArray[np.int32], is_random: NDArray[np.bool_]) -> Tensor:
    """Returns the lowest logit that top_k leaves in each row."""
    floors = upload(np.full(len(top_k), -np.inf, np.float32), logits.device)
    rows = np.flatnonzero(is_random & (top_k > 0) & (top_k < logits.shape[1]))
    if not len(rows):
        return floors
    device_rows, last_kept = upload(np.array([rows, top_k[rows] - 1]), logits.device)
    highest = logits.index_select(0, device_rows).topk(int(top_k[rows].max())).values
    return floors.index_copy(0, device_rows, highest.gather(1, last_kept[:, None])[:, 0])


def _apply_logit_bias(logits: Tensor, states: Sequence[SamplingState], params: NDArray[Any]) -> Tensor:
    rows = np.flatnonzero(params["has_logit_bias"])
    if not len(rows):
        return logits
    by_row = [states[row].logit_bias for row in rows.tolist()]
    tokens, biases = np.concatenate(by_row).T
    row_of_bias = rows.repeat([len(pairs) for pairs in by_row])
    indices = upload(np.array([row_of_bias, tokens], np.int64), logits.device)
    return logits.index_put(tuple(indices), upload(biases.astype(np.float32), logits.device), accumulate=True)


def _apply_penalties(
    logits: Tensor, states: Sequence[SamplingState], params: NDArray[Any], latest: Latest | None
) -> Tensor:
    penalized_rows = np.flatnonzero(params["has_penalties"])
    if not len(penalized_rows):
        return logits
    device = logits.device
    penalties = upload(params["penalties"].copy(), device)
    by_row = [states[row].token_counts.update(states[row].written) for row in penalized_rows.tolist()]
    host_rows = penalized_rows.repeat([len(each.tokens) for each in by_row])
    host_tokens = np.frombuffer(b"".join([each.tokens for each in by_row]), np.int32)
    host_counts = np.frombuffer(b"".join([each.counts for each in by_row]), np.int32)
    rows, tokens, counts = upload(np.array([host_rows, host_tokens, host_counts]), device)

    adjusted = logits.clone()
    if latest:
        # The host has not counted the latest tokens. Each is first penalized as if it were new. If it is not new, it
        # is among `tokens`, and the last assignment below replaces that value.
        latest_rows = upload(latest.requests, device)
        once = torch.ones_like(latest_rows)
        adjusted[latest_rows, latest.tokens] = _penalized(
            logits[latest_rows, latest.tokens], penalties[latest_rows], once
        )
        latest_of_row = tokens.new_full((len(params),), -1).index_copy(0, latest_rows, latest.tokens)
        counts = counts + (tokens == latest_of_row[rows])
    adjusted[rows, tokens] = _penalized(logits[rows, tokens], penalties[rows], counts)
    return adjusted


def _penalized(logits: Tensor, penalties: Tensor, counts: Tensor) -> Tensor:
    """Applies the penalties to single logits, whose tokens have been generated `counts` times."""
    repetition, presence, frequency = penalties.T
    logits = torch.where(logits > 0, logits / repetition, logits * repetition)
    is_present = counts > 0
    return logits - frequency * counts - presence * is_present


def _apply_min_tokens(logits: Tensor, states: Sequence[SamplingState], params: NDArray[Any], positions: Ints) -> Tensor:
    """Rules out the tokens that would end an answer before it has `min_tokens`."""
    rows = np.flatnonzero(positions < params["min_tokens"])
    forbidden = [(row, token) for row in rows.tolist() for token in states[row].ends]
    if not forbidden:
        return logits
    indices = upload(forbidden, logits.device).T
    return logits.index_put(tuple(indices), logits.new_full((), -torch.inf))


def _masks(
    states: Sequence[SamplingState], rows: Ints, latest: Latest | None
) -> tuple[dict[int, bytes], dict[int, Future[bytes]]]:
    """Returns, by row, the masks that are ready and those that are late or have failed.

    A mask depends on the previous step's token. The host waits for that while the device runs this step's forward pass.
    """
    sampled = dict(zip(latest.requests.tolist(), latest.on_host(), strict=True)) if latest else {}
    expected = {}
    quick = []
    for row in rows.tolist():
        guide = states[row].guide
        assert guide is not None
        if sampled.get(row) == -1:  # the previous step sampled no token for it, so this step's token is discarded
            continue
        expected[row] = guide.expect(states[row].written, sampled.get(row))
        if not guide.slow:
            quick.append(expected[row])
    wait(quick, MASK_WAIT_SECONDS + WAIT_SECONDS_PER_MASK * len(quick))
    ready = {row: mask.result() for row, mask in expected.items() if mask.done() and not mask.exception()}
    late = {row: mask for row, mask in expected.items() if row not in ready}
    return ready, late


def _apply_masks(logits: Tensor, rows: Ints, masks: dict[int, bytes]) -> Tensor:
    """Rules out the tokens that the rows' masks forbid. A row without a mask has none left, and so samples -1."""
    device = logits.device
    vocabulary = logits.shape[1]
    packed = np.zeros((len(rows), (vocabulary + 7) // 8), np.uint8)
    for index, row in enumerate(rows.tolist()):
        if row in masks:
            packed[index] = np.frombuffer(masks[row], np.uint8, packed.shape[1])
    bits = upload(packed, device)[..., None] >> torch.arange(8, dtype=torch.uint8, device=device)
    forbidden = (bits & 1).flatten(1)[:, :vocabulary] == 0
    device_rows = upload(rows, device)
    masked = logits.index_select(0, device_rows).masked_fill(forbidden, -torch.inf)
    return logits.index_copy(0, device_rows, masked)
