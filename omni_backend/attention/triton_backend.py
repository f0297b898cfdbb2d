"""Attention in our kernels, which read the pages where they lie.

An image that is being denoised attends to itself in torch's dense kernel, whose shape does not depend on the prompt,
and ours merges the prompt's pages in. In a graph ours does both, so that one graph serves any mix of small images.
"""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode
from omni_backend.ops.device import upload, upload_into
from omni_backend.ops.kernels.decode_attention import (
    SPLIT_COLUMNS,
    decode_attention,
    max_splits,
    plan_splits,
    target_splits,
)
from omni_backend.ops.kernels.softmax import TILE_COLUMNS, PagedKV
from omni_backend.ops.kernels.tiled_attention import tiled_attention, tiling
from omni_backend.ops.registry import Ops

SPARE_TILES = 16  # in a graph of denoising: each row may end in a tile that is not full
MIN_DENSE_TOKENS = 32  # shorter rows gain nothing by a dense call, and cuDNN refuses a row of one
_TILE_COLUMNS: int = TILE_COLUMNS.value
_SPLIT_COLUMNS: int = SPLIT_COLUMNS.value


class _Neighbours(NamedTuple):
    """Adjacent rows of one length, which share a dense call if they have one."""

    tokens: slice
    seqs: int
    tiles: slice
    dense: bool


class TritonAttention(AttentionBackend):
    capturable = True

    def __init__(self, cache: KVCache, ops: Ops) -> None:
        super().__init__(cache, ops)
        pool = cache.tensor
        self._tile_rows = tiling(cache.layout.head_dim, pool.itemsize, pool.device).rows
        self._target_splits = target_splits(pool.device, cache.layout.heads)

    def plan(self, plan: AttentionMetadata) -> None:
        splits, tiles, self._neighbours = self._tables(plan, dense=self.ops.dense_attention is not None)
        self._place(plan, len(plan.kv_lens), splits, tiles, lambda array: upload(array, self.cache.tensor.device))

    def plan_static(self, plan: AttentionMetadata, tokens: int, buffer: Tensor) -> bool:
        splits, tiles, self._neighbours = self._tables(plan, dense=False)
        denoises = plan.mode is KVMode.UNCACHED
        most_splits = 0 if denoises else max_splits(tokens, self._target_splits)
        most_tiles = tokens // self._tile_rows + SPARE_TILES if denoises else 0
        size = 2 * (tokens + 1) + _SPLIT_COLUMNS * most_splits + _TILE_COLUMNS * most_tiles + len(plan.pages) + 2
        if len(plan.kv_lens) > tokens or len(splits) > most_splits or len(tiles) > most_tiles or size > len(buffer):
            return False

        def into_buffer(array: Ints) -> Tensor:
            upload_into(buffer, array)
            return buffer

        self._place(plan, tokens, _padded(splits, most_splits, 0), _padded(tiles, most_tiles, 0), into_buffer)
        return True

    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, window: int | None = None
    ) -> Tensor:
        cache, out, q = self.cache, q.new_empty(q.shape), _heads_adjacent(q)
        paged = PagedKV(
            *cache.slots(layer), self._pages, self._kv_lens, cache.page_stride, cache.layout.block_size, window
        )
        if len(self._splits):
            decode_attention(q, paged, self._splits, out)
        own = None
        if self._mode is KVMode.UNCACHED:
            assert k is not None and v is not None
            own = _heads_adjacent(k), _heads_adjacent(v)
        if own and self._neighbours and window is None:
            assert self.ops.dense_attention is not None
            for call in self._neighbours:
                batch = [x[call.tokens].unflatten(0, (call.seqs, -1)).transpose(1, 2) for x in (q, *own)]
                dense = self.ops.dense_attention(*batch) if call.dense else None
                tiled_attention(q, paged, self._tiles[call.tiles], out, own, dense)
        elif len(self._tiles):
            tiled_attention(q, paged, self._tiles, out, own)
        return out

    def _tables(self, plan: AttentionMetadata, dense: bool) -> tuple[Ints, Ints, list[_Neighbours]]:
        """Returns the splits of the rows with one query, the tiles of the others, and in denoising their groups."""
        plan.check(self.cache)
        firsts, uncached = plan.first_tokens, plan.mode is KVMode.UNCACHED
        lines = np.column_stack([firsts, plan.counts, plan.first_pages, plan.paged_lens])
        single = (plan.counts == 1) & (not uncached)
        tiles: list[tuple[int, ...]] = []
        calls = []
        for count, neighbours in groupby(lines[~single].tolist(), lambda line: line[1]):
            seqs, first_tile, merged = list(neighbours), len(tiles), dense and uncached and count >= MIN_DENSE_TOKENS
            for batch, (first, _, first_page, paged) in enumerate(seqs):
                # A token that sees only a part of its image, as a time token does, cannot use the dense call's result.
                apart = count
                if merged:
                    apart = np.flatnonzero(plan.kv_lens[first : first + count] < paged + count).max(initial=-1) + 1
                for start, stop, source in ((0, apart, -1), (apart, count, batch)):
                    for at in range(start, stop, self._tile_rows):
                        tiles.append((first + at, min(self._tile_rows, stop - at), first_page, paged, first, source))
            if dense and uncached:
                tokens = slice(seqs[0][0], seqs[-1][0] + count)
                calls.append(_Neighbours(tokens, len(seqs), slice(first_tile, len(tiles)), merged))
        decodes = firsts[single]
        splits = plan_splits(decodes, plan.first_pages[single], plan.kv_lens[decodes], self._target_splits)
        return splits, np.array(tiles, np.int64).reshape(-1, _TILE_COLUMNS), calls

    def _place(
        self, plan: AttentionMetadata, tokens: int, splits: Ints, tiles: Ints, to_device: Callable[[Ints], Tensor]
    ) -> None:
        """In one copy. Each part starts at a multiple of 16 bytes, or its kernel would be compiled again."""
        stored, even = plan.mode is KVMode.STORED, tokens + tokens % 2
        slots = plan.slots(self.cache) if stored else plan.kv_lens[:0]
        parts = [_padded(plan.kv_lens, even, 0), _padded(slots, even, -1), splits.ravel(), tiles.ravel()]
        placed = to_device(np.concatenate([*parts, _padded(plan.pages, len(plan.pages) + 1, 0)]))
        sizes = [len(part) for part in parts]
        self._kv_lens, own_slots, split_table, tile_table, self._pages = placed.split(
            [*sizes, len(placed) - sum(sizes)]
        )
        self._splits = split_table.view(len(splits), _SPLIT_COLUMNS)
        self._tiles = tile_table.view(len(tiles), _TILE_COLUMNS)
        self._mode, self.slots = plan.mode, own_slots[:tokens] if stored else None


def _padded(array: Ints, length: int, value: int) -> Ints:
    return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), value)])


def _heads_adjacent(x: Tensor) -> Tensor:
    """The kernels take any stride from one token to the next, and no other."""
    return x if x.stride()[1:] == (x.shape[2], 1) and x.stride(0) % x.shape[2] == 0 else x.contiguous()
