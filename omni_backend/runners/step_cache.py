"""First-block caching: a step whose first block does nearly what it last did reuses what the other blocks then added.

Each request decides for itself, inside a mixed batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Run = Callable[[Tensor, Sequence[int], range], Tensor]  # the tokens of these requests, through these layers
Watch = Callable[[int, Tensor], Tensor]  # of one request's tokens, those that decide


@dataclass(frozen=True)
class StepCache:
    threshold: float
    # What the first block and the others added, at the last step that was computed in full.
    first: Tensor | None = None
    rest: Tensor | None = None

    def of_first(self, tokens: int) -> "StepCache":
        """For a step of so many tokens, which are fewer once guidance has ended."""
        if self.first is None or self.rest is None or len(self.first) < tokens:
            return StepCache(self.threshold)
        return StepCache(self.threshold, self.first[:tokens], self.rest[:tokens])

    def holds_for(self, first: Tensor) -> bool:
        if self.first is None:
            return False
        return bool((first - self.first).float().abs().mean() < self.threshold * self.first.float().abs().mean())


def run_or_reuse(
    hidden: Tensor,
    sizes: list[int],
    caches: list[StepCache],
    depth: int,
    run: Run,
    watch: Watch = lambda index, first: first,
) -> tuple[Tensor, list[StepCache]]:
    """The blocks' output, and each request's cache for its next step."""
    everyone = range(len(sizes))
    if depth == 1 or not any(cache.threshold for cache in caches):
        return run(hidden, everyone, range(depth)), caches
    begun = run(hidden, everyone, range(1))
    firsts = [watch(index, first) for index, first in enumerate((begun - hidden).split(sizes))]
    outputs, caches = list(begun.split(sizes)), list(caches)
    changed = []
    for index, cache in enumerate(caches):
        if cache.rest is not None and cache.holds_for(firsts[index]):
            outputs[index] = outputs[index] + cache.rest
        else:
            changed.append(index)
    if changed:
        ended = run(torch.cat([outputs[index] for index in changed]), changed, range(1, depth))
        for index, output in zip(changed, ended.split([sizes[index] for index in changed]), strict=True):
            if threshold := caches[index].threshold:
                caches[index] = StepCache(threshold, firsts[index].clone(), output - outputs[index])
            outputs[index] = output
    return torch.cat(outputs), caches
