"""Tells the layers which weights to apply to each token: which branch, and which LoRA adapter.

- A branch is one of two sets of weights in a layer, such as the text and image weights of a double-stream block. Most
  models have only the first branch. See `Branches`.
- A run is a stretch of consecutive tokens that have the same branch, or the same adapter.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.attention.metadata import Flags, Ints
from omni_backend.ops.device import upload
from omni_backend.ops.lora import AdapterMapping, AdapterRun

# Each run of a branch usually gets its own matrix product. With more runs than this, the tokens of the smaller branch
# are gathered into one product instead.
MAX_BRANCH_RUNS = 16
# The smaller branch's tokens are also gathered if they are less than this share of all tokens.
SMALL_BRANCH_SHARE = 1 / 32
# With more runs of adapters than this, one product over all adapter slots is cheaper than a product for each run.
MAX_ADAPTER_RUNS = 2


class BranchPart(NamedTuple):
    """Selects tokens that go through one branch in one call. Where parts overlap, the later part's result is kept."""

    branch: int
    tokens: slice | Tensor  # a tensor holds indices, which may repeat
    mapping: "TokenMapping"  # the adapters of these tokens


@dataclass(frozen=True)
class TokenMapping:
    """Gives the branch and the adapter of each token of a tensor. The default is the first branch and no adapter."""

    adapters: AdapterMapping | None = None
    branches: Tensor | None = None  # 0 or 1 for each token
    parts: tuple[BranchPart, ...] = ()  # empty if all tokens take the first branch
    # Each token's slot in the KV cache. The experts skip a graph's padding, which has -1.
    kv_slots: Tensor | None = None


@dataclass(frozen=True)
class TokenAdapters:
    """Holds each token's adapter on the host."""

    slots: Ints
    scales: NDArray[np.float32]
    may_join: bool  # the stage has few enough adapter slots for one matrix product over all of them
    changes_norms: bool  # an adapter of the step is not a plain LoRA, and may change a norm

    def select(self, index: slice | Ints) -> "TokenAdapters":
        return TokenAdapters(self.slots[index], self.scales[index], self.may_join, self.changes_norms)

    def upload(self, device: torch.device) -> AdapterMapping | None:
        if not self.slots.any():
            return None
        runs = [
            AdapterRun(tokens, int(self.slots[tokens.start]), float(self.scales[tokens.start]))
            for tokens in equal_runs(self.slots, self.scales)
            if self.slots[tokens.start]
        ]
        is_scaled = (self.scales != 1).any()
        return AdapterMapping(
            slots=upload(self.slots[:, None], device),
            scales=upload(self.scales[:, None], device) if is_scaled else None,
            runs=runs,
            joined=self.may_join and len(runs) > MAX_ADAPTER_RUNS,
            run_numbers=upload(self._run_numbers(runs), device) if self.changes_norms else None,
        )

    def _run_numbers(self, runs: list[AdapterRun]) -> Ints:
        """Returns the number of each token's run, counted from 1. A token without an adapter gets 0."""
        numbers = np.zeros(len(self.slots), np.int64)
        for number, run in enumerate(runs, start=1):
            numbers[run.tokens] = number
        return numbers


@dataclass(frozen=True)
class HostTokens:
    """Holds each token's branch and adapter on the host, from which a `TokenMapping` is made."""

    second_branch: Flags | None  # True for each token that takes the second branch. None if no token does.
    adapters: TokenAdapters | None

    def select(self, index: slice | Ints) -> "HostTokens":
        second_branch = None if self.second_branch is None else self.second_branch[index]
        return HostTokens(second_branch, self.adapters and self.adapters.select(index))

    def upload(self, device: torch.device, kv_slots: Tensor | None = None) -> TokenMapping:
        adapters = self.adapters.upload(device) if self.adapters else None
        if self.second_branch is None:
            return TokenMapping(adapters, kv_slots=kv_slots)
        branches = upload(self.second_branch.astype(np.int64), device)
        return TokenMapping(adapters, branches, self._parts(self.second_branch, device), kv_slots)

    def _parts(self, flags: Flags, device: torch.device) -> tuple[BranchPart, ...]:
        """Splits the tokens into the parts that `Branches` computes one by one. `flags` marks the second branch."""

        def mapping_of(index: slice | Ints) -> TokenMapping:
            return TokenMapping(self.adapters.select(index).upload(device) if self.adapters else None)

        runs = equal_runs(flags)
        larger_branch = int(2 * flags.sum() > len(flags))
        smaller_tokens = np.flatnonzero(flags != larger_branch)
        is_small = len(smaller_tokens) < SMALL_BRANCH_SHARE * len(flags)
        if len(runs) <= 2 or (len(runs) <= MAX_BRANCH_RUNS and not is_small):
            return tuple(BranchPart(int(flags[run.start]), run, mapping_of(run)) for run in runs)
        # The larger branch runs over all tokens, and the smaller branch then overwrites the results of its own tokens.
        # That is cheaper than sorting the tokens by branch.
        everything = slice(None)
        return (
            BranchPart(larger_branch, everything, mapping_of(everything)),
            BranchPart(1 - larger_branch, upload(smaller_tokens, device), mapping_of(smaller_tokens)),
        )


def equal_runs(*arrays: NDArray[np.generic]) -> list[slice]:
    """Splits the indices of equally long arrays wherever any of the arrays changes its value."""
    changes = np.logical_or.reduce([array[1:] != array[:-1] for array in arrays])
    starts = (np.flatnonzero(changes) + 1).tolist()
    return [slice(start, stop) for start, stop in pairwise([0, *starts, len(arrays[0])])]
