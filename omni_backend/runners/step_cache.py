"""First-block caching. If a step's first block adds nearly what it added before, the other blocks are skipped.

What they added at the last full step is then used again. Each request decides for itself, inside a mixed batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

RunBlocks = Callable[[Tensor, Sequence[int], range], Tensor]  # from packed tokens, their requests' indices, and blocks
DecidingTokens = Callable[[int, Tensor], Tensor]  # from a request's index and its tokens, to those that are compared


@dataclass(frozen=True)
class StepCache:
    """Holds what the blocks added to one request's tokens, at its last step that ran all of them."""

    threshold: float  # 0 turns the cache off
    first_residual: Tensor | None = None  # of the first block
    other_residual: Tensor | None = None  # of all the other blocks together

    def of_first(self, tokens: int) -> "StepCache":
        """Returns the cache of the first tokens. A step has fewer tokens once guidance has ended."""
        if self.first_residual is None or self.other_residual is None or len(self.first_residual) < tokens:
            return StepCache(self.threshold)
        return StepCache(self.threshold, self.first_residual[:tokens], self.other_residual[:tokens])

    def holds_for(self, first_residual: Tensor) -> bool:
        """Tells whether the first block's residual has changed by less than the threshold, as a share of its size."""
        if self.first_residual is None:
            return False
        change = (first_residual - self.first_residual).float().abs().mean()
        size = self.first_residual.float().abs().mean()
        return bool(change < self.threshold * size)


def run_or_reuse(
    hidden: Tensor,
    sizes: list[int],
    caches: list[StepCache],
    num_layers: int,
    run: RunBlocks,
    deciding_tokens: DecidingTokens = lambda index, tokens: tokens,
) -> tuple[Tensor, list[StepCache]]:
    """Returns the blocks' output, and each request's cache for its next step. `sizes` counts each request's tokens."""
    all_requests = range(len(sizes))
    if num_layers == 1 or not any(cache.threshold for cache in caches):
        return run(hidden, all_requests, range(num_layers)), caches

    after_first = run(hidden, all_requests, range(1))
    residuals = (after_first - hidden).split(sizes)
    first_residuals = [deciding_tokens(index, residual) for index, residual in enumerate(residuals)]
    outputs = list(after_first.split(sizes))
    misses = []
    for index, cache in enumerate(caches):
        if cache.other_residual is not None and cache.holds_for(first_residuals[index]):
            outputs[index] = outputs[index] + cache.other_residual
        else:
            misses.append(index)
    if not misses:
        return torch.cat(outputs), caches

    after_last = run(torch.cat([outputs[index] for index in misses]), misses, range(1, num_layers))
    new_caches = list(caches)
    for index, output in zip(misses, after_last.split([sizes[index] for index in misses]), strict=True):
        threshold = caches[index].threshold
        if threshold:
            new_caches[index] = StepCache(threshold, first_residuals[index].clone(), output - outputs[index])
        outputs[index] = output
    return torch.cat(outputs), new_caches
