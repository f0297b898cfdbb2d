"""Random batches on which a backend must equal torch's attention on each row alone, whatever else lies in the pool."""

import numpy as np
import torch
from hypothesis import strategies as st

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.kv.layout import Layout

MASKS = {
    "causal": lambda context, count: context + 1 + np.arange(count),
    "image": lambda context, count: np.full(count, context + count),
    "image after a time token": lambda context, count: np.array([context + 1] + [context + count] * (count - 1)),
    "text around an image": lambda context, count: (
        context + np.maximum(1 + np.arange(count), (np.arange(count) > 1) * (count - 2))
    ),
}
counts = st.one_of(st.just(1), st.just(33), st.integers(1, 150))
batches = {
    "seqs": st.lists(st.tuples(st.integers(0, 200), counts, st.sampled_from(sorted(MASKS))), min_size=1, max_size=4),
    "mode": st.sampled_from(KVMode),
    "window": st.sampled_from([None, None, 1, 7, 100]),
    # The heads for each head of keys, their size, and the block size.
    "shape": st.sampled_from([(1, 8, 4), (3, 16, 16), (2, 64, 5), (1, 96, 16), (1, 20, 1), (2, 128, 256)]),
}


def assert_equals_torch(backend, ops, placement, seqs, mode, window, shape, tolerance):
    torch.manual_seed(0)
    group, dim, size = shape
    device, dtype = placement.device, placement.dtype
    cache = KVCache(Layout((0, 1), 2, dim, size, placement.dtype_name), 1404 // size + 4, placement)
    cache.tensor[:] = torch.nan
    free, segments, inputs, expected = torch.randperm(cache.pages).tolist(), [], [], []
    for context, count, mask in seqs:
        context += mode is KVMode.NONE
        pages = [free.pop() for _ in range(-(-(context + count) // size))]
        q, (k, v) = torch.randn(count, 2 * group, dim).to(dtype), torch.randn(2, context + count, 2, dim).to(dtype)
        places = torch.arange(context + count * (mode is KVMode.STORED))
        where = torch.tensor(pages)[places // size], 1, slice(None), places % size
        cache.tensor[where] = torch.stack([k, v], dim=1)[places].to(device)
        kv_lens = np.minimum(MASKS[mask](context, count), context + count * (mode is not KVMode.NONE))
        segments.append(SeqMetadata(pages, context, kv_lens))
        inputs.append(torch.cat([q, k[context:], v[context:]], dim=1))
        distance = torch.tensor(kv_lens)[:, None] - torch.arange(context + count)
        visible, heads_first = (
            (distance > 0) & (distance <= (window or context + count)),
            (x.float().transpose(0, 1) for x in (q, k, v)),
        )
        found = torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, enable_gqa=True)
        expected.append(found.transpose(0, 1))

    q, k, v = torch.cat(inputs).to(device).split([2 * group, 2, 2], dim=1)
    before, attention = cache.tensor.to("cpu", copy=True), backend(cache, ops)
    attention.plan(AttentionMetadata.of(mode, segments))
    found = attention(1, q, *((None, None) if mode is KVMode.NONE else (k, v)), window)
    torch.testing.assert_close(found.float().cpu(), torch.cat(expected), atol=tolerance, rtol=0)
    torch.testing.assert_close(cache.tensor.cpu(), before, atol=0, rtol=0, equal_nan=True)
    if mode is KVMode.STORED:  # its slots are where these keys lie
        assert torch.equal(attention.store(1).keys[attention.slots], k)
