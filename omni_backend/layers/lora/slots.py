"""Holds the adapters of one layer. Each adapter has a numbered slot, which is the same in all layers."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from omni_backend.layers.lora.update import Updates
from omni_backend.layers.saved import LinearSource, VectorSource
from omni_backend.ops.device import Placement, upload
from omni_backend.ops.lora import AdapterMapping, LoraWeights
from omni_backend.ops.registry import Ops


def joined_rank(sources: Sequence[LinearSource], updates: Updates) -> int:
    """Returns an adapter's LoRA rank in a fused layer, which is the sum of its ranks in the fused `sources`."""
    layers = {source.layer for source in sources}
    loras = [updates[layer].lora for layer in layers if layer in updates]
    return sum(len(lora.down) for lora in loras if lora)


class LinearSlots:
    """Holds the LoRA matrices and the bias changes of all adapters in one linear layer.

    The slots lie one after another along the LoRA rank axis. The matrices are allocated once and written in place, so a
    CUDA graph also works with an adapter that is loaded after its capture.
    """

    def __init__(self, sources: Sequence[LinearSource], capacities: Sequence[int], placement: Placement) -> None:
        """`capacities` has the highest LoRA rank that each slot can hold, counted as in `joined_rank`."""
        self._sources = sources
        self._starts = list(accumulate(capacities, initial=0))
        self._outputs = sum(len(source.outputs) for source in sources)
        self._biases: dict[int, Tensor] = {}
        device = placement.device
        total = self._starts[-1]
        self._weights = LoraWeights(
            down=torch.zeros(total, len(sources[0].inputs), dtype=placement.dtype, device=device),
            up=torch.zeros(total, self._outputs, dtype=placement.dtype, device=device),
            owners=upload(np.arange(len(capacities)).repeat(capacities), device),
            used=[slice(0, 0)] * len(capacities),
            used_bounds=torch.zeros(len(capacities), 2, dtype=torch.int64, device=device),
        )
        self._has_ranks = total > 0

    def write(self, slot: int, updates: Updates) -> None:
        """Overwrites a slot with an adapter. The adapter's matrices are sharded in the same way as the layer."""
        weights = self._weights
        start = self._starts[slot]
        whole_slot = slice(start, self._starts[slot + 1])
        weights.down[whole_slot].zero_()
        weights.up[whole_slot].zero_()
        self._biases.pop(slot, None)
        ranks_of: dict[str, slice] = {}  # the rows of `down` for each saved layer. Sources from one layer share them.
        end = start
        column = 0
        for source in self._sources:
            columns = slice(column, column + len(source.outputs))
            column = columns.stop
            update = updates.get(source.layer)
            if update is None:
                continue
            if update.bias is not None and source.has_bias:
                self._bias(slot)[columns].copy_(update.bias[source.outputs])
            if update.lora is None:
                continue
            if source.layer not in ranks_of:
                ranks_of[source.layer] = slice(end, end + len(update.lora.down))
                end += len(update.lora.down)
            ranks = ranks_of[source.layer]
            weights.down[ranks].copy_(update.lora.down[:, source.inputs.start : source.inputs.stop])
            weights.up[ranks, columns].copy_(update.lora.up[source.outputs].T)
        weights.used[slot] = slice(start, end)
        weights.used_bounds[slot].copy_(torch.tensor([start, end]))

    def add_to(self, y: Tensor, x: Tensor, adapters: AdapterMapping, ops: Ops) -> None:
        if self._has_ranks:
            ops.add_lora(y, x, self._weights, adapters)
        if not self._biases:
            return
        for run in adapters.runs:
            if run.slot in self._biases:
                y[run.tokens].add_(self._biases[run.slot], alpha=run.scale)

    def _bias(self, slot: int) -> Tensor:
        if slot not in self._biases:
            self._biases[slot] = self._weights.up.new_zeros(self._outputs)
        return self._biases[slot]


class VectorSlots:
    """Holds what each adapter adds to a norm's weight or bias, which is a `NormWeight`."""

    def __init__(self, sources: Sequence[VectorSource | None], values: Tensor) -> None:
        self._sources = sources
        self._shape = values.shape
        self._device = values.device
        self._changes: dict[int, Tensor] = {}

    def write(self, slot: int, updates: Updates) -> None:
        self._changes.pop(slot, None)
        change = torch.zeros(self._shape)
        for row, source in zip(change.flatten(0, 1), self._sources, strict=True):
            if source is None or source.layer not in updates:
                continue
            added = getattr(updates[source.layer], source.parameter)
            if added is not None:
                row.copy_(added[source.channels])
        if change.any():
            self._changes[slot] = change.to(self._device)

    def table(self, values: Tensor, branches: Tensor | None, adapters: AdapterMapping) -> tuple[Tensor, Tensor | None]:
        """Returns a table of the norm's weights, and each token's row in it.

        The table starts with `values`, which has a row for each branch. For each run of tokens with an adapter, a copy
        of `values` follows, with that adapter's change added.
        """
        if not any(run.slot in self._changes for run in adapters.runs):
            return values, branches
        assert adapters.run_numbers is not None
        copies = [values]
        for run in adapters.runs:
            change = self._changes.get(run.slot)
            copies.append(values if change is None else values.add(change, alpha=run.scale).to(values.dtype))
        rows = adapters.run_numbers * len(values)
        return torch.cat(copies), rows if branches is None else rows + branches
