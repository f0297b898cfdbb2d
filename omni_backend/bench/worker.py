"""Times single steps of a Llama with random weights, with and without `enforce_eager`."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import LlamaConfig

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.bench.contest import OURS, Cost, Disagreement, Figure, contest
from omni_backend.bench.machine import block_weights, flops, placement_of
from omni_backend.bench.options import Options
from omni_backend.kv.layout import Layout, pages_for
from omni_backend.layers.model import Model
from omni_backend.loading.weights import DummyWeights
from omni_backend.models.causal_lm.llama import LlamaForCausalLM
from omni_backend.ops.device import Placement
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner

SMOLLM2_135M = {"num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9}
LLAMA_1B = {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32}
SIZES = {"cpu": SMOLLM2_135M | {"num_key_value_heads": 3}, "cuda": LLAMA_1B | {"num_key_value_heads": 8}}
BLOCK_SIZE = 16
STEPS = 8  # in a round


@torch.inference_mode()
def run(options: Options) -> Iterator[Figure]:
    placement = placement_of(options)
    ours = _random_llama(options, placement)
    eager = _random_llama(options, replace(placement, eager=True, kernels="torch"))
    config = ours.config
    length = options.tokens
    pages_per_seq = pages_for(length + 1, BLOCK_SIZE)
    layout = Layout(tuple(range(config.num_layers)), config.kv_heads, config.head_dim, BLOCK_SIZE, options.dtype)
    cache = KVCache(layout, options.clients * pages_per_seq, placement)
    cache.tensor.normal_()
    ours.capture(cache, KVMode.STORED, options.clients)

    for work, seqs, context, tokens in (
        ("decode, 1 request", 1, length, 1),
        (f"decode, {options.clients} requests", options.clients, length, 1),
        (f"prefill, {length} tokens", 1, 0, length),
    ):
        kv_lens = context + 1 + np.arange(tokens)
        pages = np.arange(seqs * pages_per_seq).reshape(seqs, -1).tolist()
        metadata = AttentionMetadata.of(KVMode.STORED, [SeqMetadata(own, context, kv_lens) for own in pages])
        angles = torch.rand(seqs * tokens, config.head_dim // 2, device=placement.device)
        hidden = torch.randn(seqs * tokens, config.hidden_size, device=placement.device, dtype=placement.dtype)
        step = ModelInput(hidden, torch.stack([angles.cos(), angles.sin()]), metadata, cache)
        bytes_read = block_weights(config) * placement.dtype.itemsize + seqs * context * layout.page_bytes / BLOCK_SIZE
        contenders = {OURS: partial(_steps, ours, step), "enforce_eager": partial(_steps, eager, step)}
        costs = dict.fromkeys(contenders, Cost(flops(config, seqs * tokens, float(kv_lens.mean())), bytes_read))
        yield contest("worker", work, "ms", STEPS, contenders, partial(_compare, options), options.rounds, costs)


def _random_llama(options: Options, placement: Placement) -> ModelRunner[Model]:
    config = LlamaConfig.from_dict({"vocab_size": 16, **SIZES[options.device]})
    weights = DummyWeights(placement.device, placement.dtype)
    return ModelRunner(LlamaForCausalLM(config, weights, placement, prefix="model", has_head=False))


def _steps(runner: ModelRunner[Model], step: ModelInput, round_number: int) -> Tensor:
    for _ in range(STEPS):
        hidden = runner.run(step)
    return hidden.float().cpu()


def _compare(options: Options, ours: list[Tensor], theirs: list[Tensor]) -> str:
    error = float((ours[-1] - theirs[-1]).norm() / theirs[-1].norm())
    tolerance = 1e-3 if options.exact else 0.1
    if not error < tolerance:
        raise Disagreement(f"the hidden states differ by {error:.1e}")
    return f"relative error {error:.0e}"
