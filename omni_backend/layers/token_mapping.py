"""Which weights each token of a step goes through: which of a block's two branches, and which adapter on top."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.metadata import AttentionMetadata, Ints
from omni_backend.layers.block import Block
from omni_backend.layers.linear import Adapters
from omni_backend.ops.device import upload

MAX_JOINED_ADAPTERS = 16  # of more, a step reads only those that it has, and so has no graph


@dataclass(frozen=True)
class TokenMapping:
    """The branch that has more tokens runs over all, and the other then writes over its own.

    An image has only a mark at each end in the other branch, so this is cheaper than sorting the tokens.
    """

    branches: Tensor | None = None  # for each token, 1 if it takes the generation branch; None if none does
    mostly_generation: bool = False
    others: Tensor | None = None  # the tokens of the other branch. One may be named twice.
    adapters: Adapters | None = None

    @classmethod
    def of(
        cls, plan: AttentionMetadata, device: torch.device, numbers: Mapping[str, int], tokens: Ints | None = None
    ) -> "TokenMapping":
        """For all of the plan's tokens, or for these."""
        chosen = slice(None) if tokens is None else tokens
        adapters = None
        if len(plan.adapters) > 1:
            own = adapter_numbers(plan, numbers)[chosen]
            adapters = Adapters(
                upload(own, device),
                np.unique(own).tolist() if max(numbers.values(), default=0) > MAX_JOINED_ADAPTERS else None,
            )
        if plan.generation is None:
            return cls(adapters=adapters)
        generation = plan.generation[chosen]
        mostly = bool(2 * generation.sum() > len(generation))
        others = np.flatnonzero(generation != mostly)
        branches = upload(generation.astype(np.int64), device)
        return cls(branches, mostly, upload(others, device) if len(others) else None, adapters)

    def apply(self, compute: Callable[[Block, Tensor, Adapters | None], Tensor], block: Block, x: Tensor) -> Tensor:
        """Something that is done to each token alone, with the weights of its branch."""
        main, other = (block.generation, block) if self.mostly_generation else (block, block.generation)
        assert main is not None
        y = compute(main, x, self.adapters)
        if self.others is not None:
            assert other is not None
            adapters = self.adapters and self.adapters._replace(
                numbers=self.adapters.numbers.index_select(0, self.others)
            )
            y.index_copy_(0, self.others, compute(other, x.index_select(0, self.others), adapters))
        return y


def adapter_numbers(plan: AttentionMetadata, numbers: Mapping[str, int]) -> Ints:
    """An adapter that changes none of a rank's layers has no number there."""
    return np.array([numbers.get(name, 0) for name in plan.adapters])[plan.adapter_ids].repeat(plan.counts)[:, None]
