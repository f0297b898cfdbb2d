"""Measures the speed that quantization and step reuse gain, and the quality that they lose."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.bench.contest import OURS, Figure, contest
from omni_backend.bench.machine import placement_of
from omni_backend.bench.options import Options
from omni_backend.bench.serving import serving
from omni_backend.bench.text import generate_texts
from omni_backend.bench.work import generate_images, omnigen, pixel_errors
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.kv.layout import Layout
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import read_causal_config
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.models.causal_lm.llama import LlamaForCausalLM
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.text_runner import load_causal_lm

PASSAGES = 32
THRESHOLDS = (0.05, 0.1, 0.2)


def run(options: Options) -> Iterator[Figure]:
    if "steps" in options.parts:
        yield from _step_reuse(options)
    if "quantization" in options.parts:
        plain_scores = _score_passages(options, None)
        for method in ("fp8" if options.device == "cuda" else "int8", "int4"):
            yield _quantization(options, method, *plain_scores)


def _step_reuse(options: Options) -> Iterator[Figure]:
    lengths = [20, 100, 200, 300]
    with omnigen(options) as folder, serving("image", folder, options) as ours:
        plain = partial(generate_images, ours.client, lengths, len(lengths), options)
        for threshold in THRESHOLDS:
            yield contest(
                suite="quality",
                work=f"step_cache_threshold {threshold}",
                unit="images/s",
                amount=len(lengths),
                runners={OURS: partial(plain, step_cache_threshold=threshold), "without": plain},
                compare=_image_loss,
                rounds=options.rounds,
            )


def _quantization(options: Options, method: str, plain_loss: Tensor, plain_likeliest: Tensor) -> Figure:
    loss, likeliest = _score_passages(options, method)
    agreement = (likeliest == plain_likeliest).float().mean()
    remark = f"perplexity {loss.exp():.2f}, against {plain_loss.exp():.2f}; "
    remark += f"the same likeliest token {agreement:.1%} of the time"
    with (
        serving("text", DEFAULT_MODEL, options, f"quantization={method}") as quantized,
        serving("text", DEFAULT_MODEL, options) as plain,
    ):
        runners = {
            OURS: partial(generate_texts, quantized.client, 1, options),
            "without": partial(generate_texts, plain.client, 1, options),
        }
        return contest(
            suite="quality",
            work=f"{method}, text, 1 client",
            unit="tokens/s",
            amount=options.tokens,
            runners=runners,
            compare=lambda ours, theirs: remark,
            rounds=options.rounds,
        )


def _image_loss(ours: list[list[Any]], theirs: list[list[Any]]) -> str:
    errors = np.stack(pixel_errors(ours, theirs))
    return f"pixel error {errors.mean():.1f} of 255 on average, {errors.max()} at most"


@torch.inference_mode()
def _score_passages(options: Options, quantization: str | None) -> tuple[Tensor, Tensor]:
    """Returns the mean loss on passages of Python's own manual, and the likeliest token at each position."""
    placement = replace(placement_of(options), quantization=quantization)
    checkpoint = Checkpoint.locate(DEFAULT_MODEL)
    runner = load_causal_lm(LlamaForCausalLM, checkpoint, placement, read_causal_config(checkpoint))
    model = runner.model
    config = runner.config
    tokenizer = load_tokenizer(checkpoint.folder)
    length = options.tokens
    texts = (tokenizer.encode(text, verbose=False) for _, text in sorted(topics.items()))
    passages = [tokens for tokens in texts if len(tokens) > length][:PASSAGES]
    layout = Layout(tuple(range(config.num_layers)), config.kv_heads, config.head_dim, length, options.dtype)
    cache = KVCache(layout, len(passages), placement)  # each passage has one page
    losses = []
    likeliest = []
    for position in range(length):
        seqs = [SeqMetadata([page], position, np.array([position + 1])) for page in range(len(passages))]
        metadata = AttentionMetadata.of(KVMode.STORED, seqs)
        inputs = torch.tensor([tokens[position] for tokens in passages], device=placement.device)
        step = ModelInput(model.embed(inputs), model.cos_sin(metadata.kv_lens - 1), metadata, cache)
        logits = model.compute_logits(runner.run(step))
        targets = torch.tensor([tokens[position + 1] for tokens in passages])
        losses.append(torch.nn.functional.cross_entropy(logits.cpu(), targets))
        likeliest.append(logits.argmax(1).cpu())
    return torch.stack(losses).mean(), torch.cat(likeliest)
