"""Tells the layers which weights each token goes through: which of two branches, and which adapter on top."""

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

MAX_BRANCH_RUNS = 16  # with more runs, the tokens of the smaller branch are gathered
SMALL_BRANCH_SHARE = 1 / 32  # so are those of a branch that has less than this share of the tokens
MAX_ADAPTER_RUNS = 2  # with more runs, one product with all the adapters is cheaper


class BranchPart(NamedTuple):
    """Tokens that go through one branch together. A later part overwrites the results of an earlier one."""

    branch: int
    tokens: slice | Tensor  # a tensor of indices may name a token twice
    mapping: "TokenMapping"


@dataclass(frozen=True)
class TokenMapping:
    """Describes the rows of one tensor. The default has the first branch and no adapter for all of them."""

    adapters: AdapterMapping | None = None
    branches: Tensor | None = None  # 0 or 1 for each token
    parts: tuple[BranchPart, ...] = ()  # empty if all tokens take the first branch
    kv_slots: Tensor | None = None  # -1 for a graph's padding, which the experts skip


@dataclass(frozen=True)
class TokenAdapters:
    """Holds each token's adapter on the host."""

    slots: Ints
    scales: NDArray[np.float32]
    may_join: bool  # the model has few enough adapters for a step to read them all
    changes_norms: bool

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
        numbers = np.zeros(len(self.slots), np.int64)
        for number, run in enumerate(runs, start=1):
            numbers[run.tokens] = number
        return numbers


@dataclass(frozen=True)
class HostTokens:
    """Holds each token's branch and adapter on the host, from which a `TokenMapping` is made."""

    second_branch: Flags | None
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
        def mapping_of(index: slice | Ints) -> TokenMapping:
            return TokenMapping(self.adapters.select(index).upload(device) if self.adapters else None)

        runs = equal_runs(flags)
        larger = int(2 * flags.sum() > len(flags))
        others = np.flatnonzero(flags != larger)
        is_small = len(others) < SMALL_BRANCH_SHARE * len(flags)
        if len(runs) <= 2 or (len(runs) <= MAX_BRANCH_RUNS and not is_small):
            return tuple(BranchPart(int(flags[run.start]), run, mapping_of(run)) for run in runs)
        # The larger branch runs over all tokens, and the other overwrites its own. That is cheaper than sorting them.
        everything = slice(None)
        return (
            BranchPart(larger, everything, mapping_of(everything)),
            BranchPart(1 - larger, upload(others, device), mapping_of(others)),
        )


def equal_runs(*arrays: NDArray[np.generic]) -> list[slice]:
    """Splits the indices of equally long arrays wherever any of the arrays changes its value."""
    changes = np.logical_or.reduce([array[1:] != array[:-1] for array in arrays])
    starts = (np.flatnonzero(changes) + 1).tolist()
    return [slice(start, stop) for start, stop in pairwise([0, *starts, len(arrays[0])])]
