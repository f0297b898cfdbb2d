"""Computes attention in plain torch, after gathering each sequence's keys and values from their pages."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.attention.backend import DEFAULT_SOFTMAX, AttentionBackend, Softmax
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode
from omni_backend.ops.device import upload

PADDING_POSITION = 1 << 40  # no query sees a key at this position
MAX_GATHERED = 1 << 15  # keys in one call, unless one sequence has more. This bounds a step's memory.
MAX_SCORES = 1 << 24  # that `_attend_with_scores` holds at a time


class _Member(NamedTuple):
    """Holds some queries of one sequence, and the keys that they may see."""

    queries: Ints  # indices into the step's tokens
    positions: Ints  # of those queries in their sequence
    slots: Ints  # of the keys in pages
    own: Ints  # indices of the step's unstored keys, which follow those in pages


@dataclass
class _Group:
    """Holds members with equally many queries and about as many keys, padded for one call."""

    queries: Tensor  # [members, queries]
    slots: Tensor  # [members, keys in pages]
    own: Tensor  # [members, own keys]
    key_positions: Tensor  # [members, 1, 1, keys]
    kv_lens: Tensor  # [members, 1, queries, 1]
    window_ends: Tensor  # like `kv_lens`: the positions from which the windows count back
    sees_all: bool
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor | None:
        """Returns the mask to add to the scores, or None if every query sees every key."""
        if self.sees_all and window is None:
            return None
        if window not in self.masks:
            visible = self.key_positions < self.kv_lens
            if window is not None:
                visible &= self.key_positions >= self.window_ends - window
            self.masks[window] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self.masks[window]


class TorchAttention(AttentionBackend):
    def plan(self, metadata: AttentionMetadata) -> None:
        if metadata.mode is KVMode.STORED:
            self.slots = self._upload(metadata.slots(self.cache))
        self._groups = []
        for members in self._members_by_size(metadata):
            most_keys = max(len(member.slots) + len(member.own) for member in members)
            per_group = max(MAX_GATHERED // max(most_keys, 1), 1)
            for first in range(0, len(members), per_group):
                self._groups.append(self._group(members[first : first + per_group], metadata.kv_lens))

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        window: int | None = None,
        softmax: Softmax = DEFAULT_SOFTMAX,
    ) -> Tensor:
        out = q.new_empty(q.shape)
        paged_keys, paged_values = self.cache.slots(layer)
        needs_scores = softmax.soft_cap is not None or softmax.sinks is not None
        attend = _attend_with_scores if needs_scores else _attend_fused
        for group in self._groups:
            queries = _pick(q, group.queries).transpose(1, 2)
            keys = _gather(paged_keys, k, group)
            values = _gather(paged_values, v, group)
            attended = attend(queries, keys, values, group.mask(window, q.dtype), softmax)
            out.index_copy_(0, group.queries.flatten(), attended.transpose(1, 2).flatten(0, 1))
        return out

    def _members_by_size(self, metadata: AttentionMetadata) -> list[list[_Member]]:
        """Sorts the step's queries into lists of members that can share a call."""
        by_size = defaultdict(list)  # by the number of queries, of keys in pages, and of own keys
        first_tokens = metadata.first_tokens
        first_pages = metadata.first_pages
        paged_lens = metadata.paged_lens
        for seq, count in enumerate(metadata.counts):
            queries = first_tokens[seq] + np.arange(count)
            positions = metadata.contexts[seq] + np.arange(count)
            paged_len = int(paged_lens[seq])
            pages = metadata.pages[first_pages[seq] :][: metadata.page_counts[seq]]
            page_slots = pages[:, None] * self.cache.page_stride + np.arange(self.cache.layout.block_size)
            slots = page_slots.ravel()[:paged_len]
            if metadata.mode is not KVMode.UNCACHED:
                length_class = paged_len.bit_length()  # so that padding at most doubles a sequence's keys
                by_size[count, length_class, 0].append(_Member(queries, positions, slots, own=queries[:0]))
                continue
            # An image needs no mask if it is not padded, and goes apart from any token that sees only a part of it.
            sees_all = metadata.kv_lens[queries] == paged_len + count
            for part in (sees_all, ~sees_all):
                if part.any():
                    member = _Member(queries[part], positions[part], slots, own=queries)
                    by_size[len(member.queries), paged_len, count].append(member)
        return list(by_size.values())

    def _group(self, members: list[_Member], step_kv_lens: Ints) -> _Group:
        queries = np.stack([member.queries for member in members])
        positions = np.stack([member.positions for member in members])
        own = np.stack([member.own for member in members])
        paged_lens = np.array([len(member.slots) for member in members])[:, None]
        paged_positions = np.arange(paged_lens.max())
        padded_positions = np.where(paged_positions < paged_lens, paged_positions, PADDING_POSITION)
        key_positions = np.hstack([padded_positions, paged_lens + np.arange(own.shape[1])])
        # Padding repeats the sequence's own slots. Any other slot may hold a NaN, which no mask can hide.
        slots = np.stack([np.resize(member.slots, len(paged_positions)) for member in members])
        kv_lens = step_kv_lens[queries]
        window_ends = np.minimum(kv_lens, positions + 1)
        return _Group(
            queries=self._upload(queries),
            slots=self._upload(slots),
            own=self._upload(own),
            key_positions=self._upload(key_positions[:, None, None, :]),
            kv_lens=self._upload(kv_lens[:, None, :, None]),
            window_ends=self._upload(window_ends[:, None, :, None]),
            sees_all=bool((kv_lens == key_positions.shape[1]).all()),
        )

    def _upload(self, array: Ints) -> Tensor:
        return upload(array, self.cache.tensor.device)


def _attend_fused(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, softmax: Softmax) -> Tensor:
    """Attends in torch's own kernels. The tensors are [members, heads, tokens, head_dim]."""
    heads_per_kv_head = q.shape[1] // k.shape[1]
    # On a GPU, only torch's math kernel takes shared heads with any input, and that kernel keeps all scores.
    if q.is_cuda and heads_per_kv_head > 1:
        k = k.repeat_interleave(heads_per_kv_head, dim=1)
        v = v.repeat_interleave(heads_per_kv_head, dim=1)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=softmax.scale, enable_gqa=q.shape[1] > k.shape[1])


def _attend_with_scores(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, softmax: Softmax) -> Tensor:
    """Attends with a soft cap or sinks, which torch's kernels lack. It takes a few queries at a time, in float32."""
    members, heads, num_queries, head_dim = q.shape
    keys = k.float().mT
    values = v.float()
    by_kv_head = (members, k.shape[1], -1)  # the heads that share keys are multiplied as one matrix
    chunk_size = max(MAX_SCORES // (members * heads * k.shape[2]), 1)
    out = torch.empty_like(q)
    for first in range(0, num_queries, chunk_size):
        chunk = slice(first, first + chunk_size)
        queries = q[:, :, chunk].float() * softmax.scale_for(head_dim)
        scores = (queries.reshape(*by_kv_head, head_dim) @ keys).view(members, heads, -1, k.shape[2])
        if softmax.soft_cap is not None:
            scores = softmax.soft_cap * torch.tanh(scores / softmax.soft_cap)
        if mask is not None:
            scores += mask[:, :, chunk]
        log_sum = scores.logsumexp(3, keepdim=True)
        if softmax.sinks is not None:
            log_sum = torch.logaddexp(log_sum, softmax.sinks[:, None, None])
        weights = (scores - log_sum).exp().view(*by_kv_head, k.shape[2])
        out[:, :, chunk] = (weights @ values).view(queries.shape)
    return out


def _gather(paged: Tensor, own: Tensor | None, group: _Group) -> Tensor:
    gathered = _pick(paged, group.slots)
    if group.own.numel():
        assert own is not None
        gathered = torch.cat([gathered, _pick(own, group.own)], dim=1)
    return gathered.transpose(1, 2)


def _pick(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.index_select(0, indices.flatten()).unflatten(0, indices.shape)
