"""Computes attention in our GPU kernels, which read the pages in place.

An image that is being denoised attends to itself in torch's dense kernel, whose shape does not depend on the prompt.
Our kernel then merges the prompt's pages in. In a graph ours does both, so one graph serves any mix of small images.
"""

from collections.abc import Callable
from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from omni_backend.attention.backend import DEFAULT_SOFTMAX, AttentionBackend, Softmax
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
from omni_backend.ops.kernels.softmax import PagedKV
from omni_backend.ops.kernels.tiled_attention import NO_DENSE_CALL, TILE_COLUMNS, Tile, tiled_attention, tiling
from omni_backend.ops.registry import Ops

SPARE_TILES = 16  # in a graph of denoising, where each sequence may end in a tile that is not full
MIN_DENSE_TOKENS = 32  # a shorter sequence gains nothing by a dense call, and cuDNN refuses a sequence of one token
_TILE_COLUMNS: int = TILE_COLUMNS.value
_SPLIT_COLUMNS: int = SPLIT_COLUMNS.value


class _Sequence(NamedTuple):
    first_token: int  # among the step's
    num_queries: int
    first_page: int
    paged_len: int
    context: int


class _ImageRun(NamedTuple):
    """Describes adjacent sequences of one length in a denoising step. They share a dense call, if they have one."""

    tokens: slice
    seqs: int
    tiles: slice
    has_dense_call: bool


class TritonAttention(AttentionBackend):
    capturable = True

    def __init__(self, cache: KVCache, ops: Ops) -> None:
        super().__init__(cache, ops)
        pool = cache.tensor
        self._tile_size = tiling(cache.layout.head_dim, pool.itemsize, pool.device).queries
        self._target_splits = target_splits(pool.device, cache.layout.heads)

    def plan(self, metadata: AttentionMetadata) -> None:
        def to_device(array: Ints) -> Tensor:
            return upload(array, self.cache.tensor.device)

        splits, tiles, self._image_runs = self._tables(metadata, may_call_dense=self.ops.dense_attention is not None)
        self._upload(metadata, len(metadata.kv_lens), splits, tiles, to_device)

    def plan_static(self, metadata: AttentionMetadata, tokens: int, buffer: Tensor) -> bool:
        def into_buffer(array: Ints) -> Tensor:
            upload_into(buffer, array)
            return buffer

        splits, tiles, self._image_runs = self._tables(metadata, may_call_dense=False)
        denoises = metadata.mode is KVMode.UNCACHED
        most_splits = 0 if denoises else max_splits(tokens, self._target_splits)
        most_tiles = tokens // self._tile_size + SPARE_TILES if denoises else 0
        if len(metadata.kv_lens) > tokens or len(splits) > most_splits or len(tiles) > most_tiles:
            return False
        # These are upper bounds for the parts that `_upload` joins, with their padding.
        kv_lens_and_slots_size = 2 * (tokens + 1)
        tables_size = _SPLIT_COLUMNS * most_splits + _TILE_COLUMNS * most_tiles
        pages_size = len(metadata.pages) + 2
        if kv_lens_and_slots_size + tables_size + pages_size > len(buffer):
            return False
        self._upload(metadata, tokens, _padded(splits, most_splits, 0), _padded(tiles, most_tiles, 0), into_buffer)
        return True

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
        q = _with_adjacent_heads(q)
        keys, values = self.cache.slots(layer)
        paged = PagedKV(
            keys=keys,
            values=values,
            pages=self._pages,
            kv_lens=self._kv_lens,
            page_stride=self.cache.page_stride,
            block_size=self.cache.layout.block_size,
            window=window,
            scale=softmax.scale_for(q.shape[2]),
            soft_cap=softmax.soft_cap,
            sinks=softmax.sinks,
        )
        if len(self._splits):
            decode_attention(q, paged, self._splits, out)
        own = None
        if self._mode is KVMode.UNCACHED:
            assert k is not None and v is not None
            own = (_with_adjacent_heads(k), _with_adjacent_heads(v))
        suits_dense_kernel = window is None and softmax.scale is None and softmax.soft_cap is None
        if own and self._image_runs and suits_dense_kernel:
            for run in self._image_runs:
                dense = self._dense_call(run, q, own) if run.has_dense_call else None
                tiled_attention(q, paged, self._tiles[run.tiles], out, own, dense)
        elif len(self._tiles):
            tiled_attention(q, paged, self._tiles, out, own)
        return out

    def _dense_call(self, run: _ImageRun, q: Tensor, own: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        assert self.ops.dense_attention is not None
        q, k, v = (x[run.tokens].unflatten(0, (run.seqs, -1)).transpose(1, 2) for x in (q, *own))
        return self.ops.dense_attention(q, k, v)

    def _tables(self, metadata: AttentionMetadata, may_call_dense: bool) -> tuple[Ints, Ints, list[_ImageRun]]:
        """Returns the splits of the sequences that decode, the tiles of the others, and a denoising step's runs."""
        metadata.check(self.cache)
        denoises = metadata.mode is KVMode.UNCACHED
        first_tokens = metadata.first_tokens
        first_pages = metadata.first_pages
        decodes = (metadata.counts == 1) & (not denoises)
        decode_tokens = first_tokens[decodes]
        splits = plan_splits(decode_tokens, first_pages[decodes], metadata.kv_lens[decode_tokens], self._target_splits)

        table = np.column_stack([first_tokens, metadata.counts, first_pages, metadata.paged_lens, metadata.contexts])
        others = map(_Sequence._make, table[~decodes].tolist())
        tiles: list[Tile] = []
        runs = []
        for count, group in groupby(others, lambda seq: seq.num_queries):
            seqs = list(group)
            first_tile = len(tiles)
            has_dense_call = may_call_dense and denoises and count >= MIN_DENSE_TOKENS
            for index, seq in enumerate(seqs):
                first_dense = _first_dense_query(seq, metadata.kv_lens) if has_dense_call else count
                tiles += self._tiles_of(seq, 0, first_dense, NO_DENSE_CALL)
                tiles += self._tiles_of(seq, first_dense, count, index)
            if may_call_dense and denoises:
                tokens = slice(seqs[0].first_token, seqs[-1].first_token + count)
                runs.append(_ImageRun(tokens, len(seqs), slice(first_tile, len(tiles)), has_dense_call))
        return splits, np.array(tiles, np.int64).reshape(-1, _TILE_COLUMNS), runs

    def _tiles_of(self, seq: _Sequence, start: int, stop: int, dense_index: int) -> list[Tile]:
        """Cuts a range of a sequence's queries into tiles."""
        return [
            Tile(
                first_token=seq.first_token + first,
                num_queries=min(self._tile_size, stop - first),
                first_page=seq.first_page,
                paged_len=seq.paged_len,
                first_position=seq.context + first,
                dense_index=dense_index,
            )
            for first in range(start, stop, self._tile_size)
        ]

    def _upload(
        self, metadata: AttentionMetadata, tokens: int, splits: Ints, tiles: Ints, to_device: Callable[[Ints], Tensor]
    ) -> None:
        """Uploads the plan in one copy. Each part starts at a multiple of 16 bytes, or its kernel would recompile."""
        stores = metadata.mode is KVMode.STORED
        even_tokens = tokens + tokens % 2
        slots = metadata.slots(self.cache) if stores else metadata.kv_lens[:0]
        parts = [
            _padded(metadata.kv_lens, even_tokens, 0),
            _padded(slots, even_tokens, -1),
            splits.ravel(),
            tiles.ravel(),
            _padded(metadata.pages, len(metadata.pages) + 1, 0),
        ]
        uploaded = to_device(np.concatenate(parts))
        sizes = [len(part) for part in parts[:-1]]
        sizes.append(len(uploaded) - sum(sizes))  # in a graph, the pages get the rest of the buffer
        self._kv_lens, padded_slots, split_table, tile_table, self._pages = uploaded.split(sizes)
        self._splits = split_table.view(len(splits), _SPLIT_COLUMNS)
        self._tiles = tile_table.view(len(tiles), _TILE_COLUMNS)
        self._mode = metadata.mode
        self.slots = padded_slots[:tokens] if stores else None


def _first_dense_query(seq: _Sequence, kv_lens: Ints) -> int:
    """Returns the index from which all queries see their whole image, as the dense call assumes.

    A query before it, such as OmniGen's time token, cannot use that call's result.
    """
    own_kv_lens = kv_lens[seq.first_token : seq.first_token + seq.num_queries]
    partial_viewers = np.flatnonzero(own_kv_lens < seq.paged_len + seq.num_queries)
    return int(partial_viewers.max(initial=-1)) + 1


def _padded(array: Ints, length: int, value: int) -> Ints:
    return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), value)])


def _with_adjacent_heads(x: Tensor) -> Tensor:
    """Copies a tensor unless each token's heads are adjacent. The kernels take a stride only between tokens."""
    is_adjacent = x.stride()[1:] == (x.shape[2], 1) and x.stride(0) % x.shape[2] == 0
    return x if is_adjacent else x.contiguous()
