"""Random blocks and batches for the tests of stacks and kernels."""

import platform
from dataclasses import replace

import numpy as np
import torch
from omni_backend.layers.block import Layer, Mlp
from omni_backend.runners.make_stack import make_stack

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, ForwardBatch, KVMode, SeqMetadata
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.layers.linear import Linear
from omni_backend.ops.device import Placement

DEVICE = torch.device("cuda", 0)  # real or simulated, and only for the tests in tests/cuda
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
FAST = Placement(DEVICE, torch.float32, 1, kernels="triton")
PLAIN = Placement(torch.device("cpu"), torch.float32, 1, kernels="torch")
# Of the CPU kernel: narrower vectors than this machine may have, and no bfloat16 instructions.
BUILDS = ["", *["-mno-avx512f", "-mno-avx"] * (platform.machine() == "x86_64")]


def assert_near(ours, theirs, dtype=torch.float32):
    """By the largest error, beside the largest value. A NaN must be where the other has one."""
    ours, theirs = ours.float().cpu(), theirs.float().cpu()
    limit = TOLERANCE[dtype] * max(float(theirs.nan_to_num().abs().max()), 1)
    torch.testing.assert_close(ours, theirs, atol=limit, rtol=0, equal_nan=True)


def random_stack(shape, placement, windows=()):
    generator = torch.Generator().manual_seed(0)

    def linear(outputs, inputs):
        return Linear(torch.randn(outputs, inputs, generator=generator) / inputs**0.5)

    def norm(size):
        return 1 + 0.2 * torch.randn(size, generator=generator)

    def branch():
        width, inner, dim = shape.hidden_size, shape.intermediate_size, shape.head_dim
        q, k, v = (linear(heads * dim, width) for heads in (shape.heads, shape.kv_heads, shape.kv_heads))
        mlp = Mlp(linear(inner, width), linear(inner, width), linear(width, inner))
        return Layer(norm(width), q, k, v, linear(width, shape.heads * dim), norm(width), mlp, norm(dim), norm(dim))

    def layer(index):
        window = windows[index] if windows else None
        return replace(branch(), window=window, generation=branch() if shape.branched else None)

    return make_stack(shape, layer, placement)


class Rows:
    """Some rows in a pool that is full of NaN, whose pages lie scattered."""

    def __init__(self, stack, count, longest, block_size=16):
        shape, each = stack.shape, pages_for(longest, block_size)
        layout = Layout(
            tuple(range(shape.num_layers)), shape.kv_heads, shape.head_dim, block_size, stack.placement.dtype_name
        )
        self.stack, self.cache = stack, KVCache(layout, count * each + 1, stack.placement)
        self.cache.tensor[:] = torch.nan
        self._generator = torch.Generator().manual_seed(0)
        self._pages = (torch.randperm(count * each, generator=self._generator) + 1).view(count, each).tolist()
        self._done = [0] * count

    def batch(self, counts, mode=KVMode.STORED, time_token=False, marks=False):
        """The hidden states and the batch for so many tokens in each row: of text, or else of an image."""
        segments = []
        for seq, count in enumerate(counts):
            start, generation = self._done[seq], None
            if not count:
                continue
            kv_lens = start + 1 + np.arange(count)
            if mode is KVMode.STORED:
                self._done[seq] += count
            else:
                kv_lens[time_token:] = start + count
                generation = np.pad(np.ones(count - 2, bool), 1) if marks else None
            pages = self._pages[seq][: pages_for(self._done[seq], self.cache.layout.block_size)]
            segments.append(SeqMetadata(pages, start, kv_lens, generation=generation))
        shape, placement = self.stack.shape, self.stack.placement
        hidden = torch.randn(sum(counts), shape.hidden_size, generator=self._generator)
        angles = 6 * torch.rand(sum(counts), shape.rope_pairs, generator=self._generator)
        cos_sin = torch.stack([angles.cos(), angles.sin()]).to(placement.device)
        return hidden.to(placement.device, placement.dtype), ForwardBatch(
            self.cache, AttentionMetadata.of(mode, segments), cos_sin
        )

    @torch.inference_mode()
    def step(self, counts, *arguments, **options):
        return self.stack.run(*self.batch(counts, *arguments, **options)).float().cpu()
