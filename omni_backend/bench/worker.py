"""The worker suite: single steps of a model with random weights, beside enforce_eager. It needs only torch."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, ForwardBatch, KVMode, SeqMetadata
from omni_backend.bench.contest import OURS, Cost, Disagreement, Figure, contest
from omni_backend.bench.machine import block_weights, flops, placement_of
from omni_backend.bench.options import Options
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.layers.block import Block, Shape
from omni_backend.layers.linear import Linear
from omni_backend.layers.stack import Stack
from omni_backend.runners.make_stack import stack_of

SHAPES = {"cpu": Shape(30, 576, 1536, 9, 3, 64, 1e-5), "cuda": Shape(16, 2048, 8192, 32, 8, 64, 1e-5)}
STEPS = 8  # in a round


def random_blocks(shape: Shape) -> Iterator[Block]:
    generator = torch.Generator().manual_seed(0)

    def linear(outputs: int, inputs: int) -> Linear:
        return Linear(torch.randn(outputs, inputs, generator=generator) / inputs**0.5)

    width, inner = shape.hidden_size, shape.intermediate_size
    for _ in range(shape.num_layers):
        qkv, out = (
            linear((shape.heads + 2 * shape.kv_heads) * shape.head_dim, width),
            linear(width, shape.heads * shape.head_dim),
        )
        yield Block(
            torch.ones(1, width), qkv, out, torch.ones(1, width), linear(2 * inner, width), linear(width, inner)
        )


@torch.inference_mode()
def run(options: Options) -> Iterator[Figure]:
    placement, shape, length, size = placement_of(options), SHAPES[options.device], options.tokens, 16
    placements = {OURS: placement, "enforce_eager": replace(placement, eager=True, kernels="torch")}
    stacks = {name: stack_of(shape, random_blocks(shape), each) for name, each in placements.items()}
    pages = pages_for(length + 1, size)
    layout = Layout(tuple(range(shape.num_layers)), shape.kv_heads, shape.head_dim, size, options.dtype)
    cache = KVCache(layout, options.clients * pages, placement)
    cache.tensor.normal_()
    stacks[OURS].capture(cache, KVMode.STORED, options.clients)

    def steps(stack: Stack, hidden: Tensor, step: ForwardBatch, number: int) -> Tensor:
        return [stack.run(hidden, step) for _ in range(STEPS)][-1].float().cpu()

    def compare(ours: list[Tensor], theirs: list[Tensor]) -> str:
        error = float((ours[-1] - theirs[-1]).norm() / theirs[-1].norm())
        if not error < (1e-3 if options.exact else 0.1):
            raise Disagreement(f"the hidden states differ by {error:.1e}")
        return f"relative error {error:.0e}"

    for work, seqs, context, tokens in (
        ("decode, 1 request", 1, length, 1),
        (f"decode, {options.clients} requests", options.clients, length, 1),
        (f"prefill, {length} tokens", 1, 0, length),
    ):
        kv_lens = context + 1 + np.arange(tokens)
        segments = [SeqMetadata(range(seq * pages, (seq + 1) * pages), context, kv_lens) for seq in range(seqs)]
        angles = torch.rand(seqs * tokens, shape.head_dim // 2, device=placement.device)
        hidden = torch.randn(seqs * tokens, shape.hidden_size, device=placement.device, dtype=placement.dtype)
        step = ForwardBatch(
            cache, AttentionMetadata.of(KVMode.STORED, segments), torch.stack([angles.cos(), angles.sin()])
        )
        read = block_weights(shape) * placement.dtype.itemsize + seqs * context * layout.page_bytes / size
        costs = dict.fromkeys(stacks, Cost(flops(shape, seqs * tokens, float(kv_lens.mean())), read))
        runners = {name: partial(steps, stack, hidden, step) for name, stack in stacks.items()}
        yield contest("worker", work, "ms", STEPS, runners, compare, options.rounds, costs)
