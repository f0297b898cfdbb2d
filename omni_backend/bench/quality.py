"""The quality suite: what quantization and step reuse gain, and what they lose."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.bench.contest import OURS, Figure, contest
from omni_backend.bench.machine import placement_of
from omni_backend.bench.options import Options
from omni_backend.bench.serving import serving
from omni_backend.bench.text import generate_texts
from omni_backend.bench.work import generate_images, omnigen, pixel_errors
from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.kv.layout import Layout
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.scheduler.output import ScheduledSequence, block_table

PASSAGES = 32
THRESHOLDS = (0.05, 0.1, 0.2)


def run(options: Options) -> Iterator[Figure]:
    if "steps" in options.parts:
        with omnigen(options) as folder, serving("image", folder, options) as ours:
            for threshold in THRESHOLDS:
                plain = partial(generate_images, ours.client, [20, 100, 200, 300], 4, options)
                runners = {OURS: partial(plain, step_cache_threshold=threshold), "without": plain}
                work = f"step_cache_threshold {threshold}"
                yield contest("quality", work, "images/s", 4, runners, _image_loss, options.rounds)
    if "quantization" in options.parts:
        kind = "fp8" if options.device == "cuda" else "int8"
        with (
            serving("text", DEFAULT_MODEL, options, f"quantization={kind}") as ours,
            serving("text", DEFAULT_MODEL, options) as whole,
        ):
            (loss, best), (their_loss, their_best) = (_read_along(options, each) for each in (kind, None))
            remark = f"perplexity {loss.exp():.2f}, against {their_loss.exp():.2f}; "
            remark += f"the same likeliest token {(best == their_best).float().mean():.1%} of the time"
            writers = {
                OURS: partial(generate_texts, ours.client, 1, options),
                "without": partial(generate_texts, whole.client, 1, options),
            }
            work = f"{kind}, text, 1 client"
            yield contest("quality", work, "tokens/s", options.tokens, writers, lambda *_: remark, options.rounds)


def _image_loss(ours: list[list[Any]], theirs: list[list[Any]]) -> str:
    errors = np.stack(pixel_errors(ours, theirs))
    return f"pixel error {errors.mean():.1f} of 255 on average, {errors.max()} at most"


@torch.inference_mode()
def _read_along(options: Options, quantization: str | None) -> tuple[Tensor, Tensor]:
    """The mean loss on passages of Python's own manual, and the likeliest token at each place."""
    from omni_backend.models.causal_lm.decoder import Decoder

    placement = replace(placement_of(options), quantization=quantization)
    decoder, length = Decoder(Checkpoint.locate(DEFAULT_MODEL), placement, writes=True), options.tokens
    texts = (decoder.tokenizer.encode(text, verbose=False) for _, text in sorted(topics.items()))
    passages = [tokens for tokens in texts if len(tokens) > length][:PASSAGES]
    layout = Layout(decoder.layers, decoder.heads, decoder.head_dim, length, options.dtype)
    cache, losses, best = KVCache(layout, len(passages), placement), [], []
    for place in range(length):
        pieces = [
            ScheduledSequence(0, block_table([page]), place, (tokens[place],)) for page, tokens in enumerate(passages)
        ]
        logits = decoder.run(pieces, cache, range(len(pieces)))
        assert logits is not None
        losses.append(torch.nn.functional.cross_entropy(logits.cpu(), torch.tensor([t[place + 1] for t in passages])))
        best.append(logits.argmax(1).cpu())
    return torch.stack(losses).mean(), torch.cat(best)
