"""Random batches on which a backend must equal torch on each sequence alone, whatever else lies in the pool."""

import numpy as np
import torch
from hypothesis import strategies as st

from omni_backend.attention.backend import Softmax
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
PLAIN = (None, None, False)
counts = st.one_of(st.just(1), st.just(33), st.integers(1, 150))
batches = {
    "seqs": st.lists(st.tuples(st.integers(0, 200), counts, st.sampled_from(sorted(MASKS))), min_size=1, max_size=4),
    "mode": st.sampled_from(KVMode),
    "window": st.sampled_from([None, None, 1, 7, 100]),
    # The scale, the soft cap, and whether there are sinks.
    "softmax": st.sampled_from(
        [PLAIN, PLAIN, (0.07, None, False), (0.1, 1.5, False), (None, None, True), (0.1, 2.0, True)]
    ),
    # The heads for each head of keys, their size, and the block size.
    "shape": st.sampled_from([(1, 8, 4), (3, 16, 16), (2, 64, 5), (1, 96, 16), (1, 20, 1), (2, 128, 256)]),
}


def attend_densely(q, k, v, visible, scale, soft_cap, sinks):
    """Attends in torch's own function if that can, and else from the definition. Heads come first."""
    if soft_cap is None and sinks is None:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    k, v = (x.repeat_interleave(len(q) // len(x), dim=0) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[2] ** -0.5)
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is None:
        return scores.softmax(2) @ v
    with_sinks = torch.cat([scores, sinks[:, None, None].expand(-1, q.shape[1], 1)], dim=2)
    return with_sinks.softmax(2)[..., :-1] @ v


def assert_equals_torch(backend, ops, placement, seqs, mode, window, shape, tolerance, softmax=PLAIN):
    torch.manual_seed(0)
    group, dim, size = shape
    scale, soft_cap, has_sinks = softmax
    sinks = torch.linspace(-1, 5, 2 * group) if has_sinks else None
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
        keys = torch.arange(context + count)
        visible = keys < torch.tensor(kv_lens)[:, None]
        if window:  # a query that also sees later keys looks back from itself, as in transformers
            window_ends = np.minimum(kv_lens, context + 1 + np.arange(count))
            visible &= keys >= torch.tensor(window_ends)[:, None] - window
        heads_first = [x.float().transpose(0, 1) for x in (q, k, v)]
        found = attend_densely(*heads_first, visible, scale, soft_cap, sinks)
        expected.append(found.transpose(0, 1))

    q, k, v = torch.cat(inputs).to(device).split([2 * group, 2, 2], dim=1)
    before, attention = cache.tensor.to("cpu", copy=True), backend(cache, ops)
    attention.plan(AttentionMetadata.of(mode, segments))
    own = (None, None) if mode is KVMode.NONE else (k, v)
    found = attention(1, q, *own, window, Softmax(scale, soft_cap, sinks.to(device) if has_sinks else None))
    torch.testing.assert_close(found.float().cpu(), torch.cat(expected), atol=tolerance, rtol=0)
    torch.testing.assert_close(cache.tensor.cpu(), before, atol=0, rtol=0, equal_nan=True)
    if mode is KVMode.STORED:  # its slots are where these keys lie
        assert torch.equal(attention.store(1).keys[attention.slots], k)
