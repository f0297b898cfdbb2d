"""The plain form of attention: it gathers the pages for torch's."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode
from omni_backend.ops.device import upload

NEVER = 1 << 40  # as the place of a key that is only padding
MAX_GATHERED = 1 << 15  # keys in one call, unless one row has more; so a step's memory does not grow with its rows


class _Member(NamedTuple):
    """Queries of one row."""

    queries: Ints  # places among the step's tokens
    slots: Ints  # of the keys in pages
    own: Ints  # places of the step's keys that follow those


@dataclass
class _Group:
    """Members with as many queries, and about as many keys, which are padded into one call."""

    queries: Tensor  # [members, queries]
    slots: Tensor  # [members, keys in pages]
    own: Tensor  # [members, own keys]
    key_numbers: Tensor  # [members, 1, 1, keys]: places in the row
    kv_lens: Tensor  # [members, 1, queries, 1]
    sees_all: bool
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def mask(self, window: int | None, dtype: torch.dtype) -> Tensor | None:
        if self.sees_all and window is None:
            return None
        if window not in self.masks:
            visible = self.key_numbers < self.kv_lens
            if window is not None:
                visible &= self.key_numbers >= self.kv_lens - window
            self.masks[window] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self.masks[window]


class TorchAttention(AttentionBackend):
    def plan(self, plan: AttentionMetadata) -> None:
        size, alike = self.cache.layout.block_size, defaultdict(list)
        uncached = plan.mode is KVMode.UNCACHED
        if plan.mode is KVMode.STORED:
            self.slots = self._tensor(plan.slots(self.cache))
        lines = zip(plan.first_tokens, plan.counts, plan.first_pages, plan.page_counts, plan.paged_lens, strict=True)
        for first, count, first_page, page_count, paged in lines:
            pages, queries = plan.pages[first_page : first_page + page_count], np.arange(first, first + count)
            slots = (pages[:, None] * self.cache.page_stride + np.arange(size)).ravel()[:paged]
            if not uncached:
                alike[count, int(paged).bit_length(), 0].append(_Member(queries, slots, queries[:0]))
                continue
            # An image is not padded, and goes apart from any token that sees only a part of it. So it needs no mask.
            whole = plan.kv_lens[queries] == paged + count
            for part in filter(len, (queries[whole], queries[~whole])):
                alike[len(part), paged, count].append(_Member(part, slots, queries))
        self._groups = []
        for members in alike.values():
            most = max(MAX_GATHERED // max(*(len(each.slots) + len(each.own) for each in members), 1), 1)
            self._groups += [self._group(members[at : at + most], plan.kv_lens) for at in range(0, len(members), most)]

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, window: int | None = None
    ) -> Tensor:
        out, (keys, values) = q.new_empty(q.shape), self.cache.slots(layer)
        shared = q.shape[1] // keys.shape[1]
        for group in self._groups:
            mask, gathered = group.mask(window, q.dtype), [_gather(keys, k, group), _gather(values, v, group)]
            if q.is_cuda:  # there only torch's math kernel, which keeps all scores, takes shared heads with any input
                gathered = [x.repeat_interleave(shared, dim=1) if shared > 1 else x for x in gathered]
            queries = _pick(q, group.queries).transpose(1, 2)
            found = F.scaled_dot_product_attention(
                queries, gathered[0], gathered[1], mask, enable_gqa=shared > 1 and not q.is_cuda
            )
            out.index_copy_(0, group.queries.flatten(), found.transpose(1, 2).flatten(0, 1))
        return out

    def _group(self, members: list[_Member], kv_lens: Ints) -> _Group:
        queries, own = np.stack([each.queries for each in members]), np.stack([each.own for each in members])
        paged = np.array([len(each.slots) for each in members])[:, None]
        places = np.arange(paged.max())
        numbers = np.hstack([np.where(places < paged, places, NEVER), paged + np.arange(own.shape[1])])
        # Padding repeats the row's own slots. Any other may hold a NaN, which no mask can hide.
        slots = np.stack([np.resize(each.slots, len(places)) for each in members])
        arrays = queries, slots, own, numbers[:, None, None, :], kv_lens[queries][:, None, :, None]
        queries_at, slots_at, own_at, numbers_at, kv_lens_at = map(self._tensor, arrays)
        sees_all = bool((kv_lens[queries] == numbers.shape[1]).all())
        return _Group(queries_at, slots_at, own_at, numbers_at, kv_lens_at, sees_all)

    def _tensor(self, array: Ints) -> Tensor:
        return upload(array, self.cache.tensor.device)


def _gather(paged: Tensor, own: Tensor | None, group: _Group) -> Tensor:
    gathered = _pick(paged, group.slots)
    if group.own.numel():
        assert own is not None
        gathered = torch.cat([gathered, _pick(own, group.own)], dim=1)
    return gathered.transpose(1, 2)


def _pick(tokens: Tensor, places: Tensor) -> Tensor:
    return tokens.index_select(0, places.flatten()).unflatten(0, places.shape)
