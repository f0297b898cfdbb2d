"""Chooses a request's next token."""

import hashlib
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from omni_backend.config.params import TextParams
from omni_backend.errors import Code, RequestError

GREEDY_BELOW = 1e-5


def sample(
    logits: Tensor,
    params: TextParams,
    stream: tuple[int, int],
    prompt: Sequence[int],
    written: Sequence[int],
    eos: Collection[int],
) -> int:
    """`stream` is the seed and which of `n` this is.

    The draw depends only on that and on the token's place, so a request that is preempted or
    restarted goes on as it would have.
    """
    if not logits.max().isfinite():
        raise RequestError(Code.INTERNAL, "the model's output is not finite; try dtype float32")
    logits = _penalised(logits, params, prompt, written)
    if len(written) < params.min_tokens and eos:
        logits = logits.index_fill(0, torch.tensor(list(eos), device=logits.device), -torch.inf)
    if params.temperature < GREEDY_BELOW:
        return int(logits.argmax())
    digest = hashlib.sha256(repr((stream, len(written))).encode()).digest()
    generator = torch.Generator(logits.device).manual_seed(int.from_bytes(digest[:8], "little"))
    # A race of exponentials. Unlike a walk along the cumulative sum, rounding hardly ever changes its winner.
    race = -torch.rand(logits.shape, generator=generator, device=logits.device).clamp_(min=1e-30).log_()
    return int((filtered(logits / params.temperature, params) / race).argmax())


def filtered(logits: Tensor, params: TextParams) -> Tensor:
    """Probabilities, with zero for the tokens that top_k, top_p and min_p rule out, in that order."""
    if 0 < params.top_k < len(logits):
        logits = logits.masked_fill(logits < logits.topk(params.top_k).values[-1], -torch.inf)
    probabilities = logits.softmax(0)
    if params.top_p < 1:
        # The tokens below this floor are together lighter than what top_p cuts, so they need no sorting.
        ranked = probabilities[probabilities >= (1 - params.top_p) / len(logits) / 2].sort(descending=True).values
        kept = ranked[ranked.cumsum(0) - ranked < params.top_p]
        probabilities = probabilities * (probabilities >= (kept[-1] if len(kept) else ranked[0]))
    if params.min_p:
        probabilities = probabilities * (probabilities >= params.min_p * probabilities.max())
    return probabilities


def _penalised(logits: Tensor, params: TextParams, prompt: Sequence[int], written: Sequence[int]) -> Tensor:
    if params.repetition_penalty != 1:
        seen = torch.tensor(list({*prompt, *written}), device=logits.device)
        scores, penalty = logits[seen], params.repetition_penalty
        logits = logits.index_put((seen,), torch.where(scores > 0, scores / penalty, scores * penalty))
    if written and (params.presence_penalty or params.frequency_penalty):
        counts = torch.tensor(written, device=logits.device).bincount(minlength=len(logits))
        logits = logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
    return logits
