"""The adaptive norms of a diffusion transformer, whose scale and shift follow from the timestep's embedding."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from omni_backend.layers.branches import branched
from omni_backend.layers.forward_batch import Conditioning, ForwardBatch
from omni_backend.layers.kernel_uses import ModulationUse
from omni_backend.layers.linear import RowParallelLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.norm import NormWeight
from omni_backend.layers.saved import SavedLinear
from omni_backend.sharing.origin import derive, origin_of


class Modulation(NamedTuple):
    """Modulates one attention or MLP. Each tensor is [conditioning rows, width] in float32."""

    shift: Tensor | None  # None for an RMS norm
    scale: Tensor  # multiplies the norm as it stands, so it includes the 1
    gate: Tensor  # multiplies the layer's output


class Residual(NamedTuple):
    """Stands for `hidden + gate * output`. The kernel of the next norm computes that sum."""

    hidden: Tensor
    output: Tensor | None = None
    gate: Tensor | None = None


class AdaLayerNorm(nn.Module):
    """A layer norm that is scaled and shifted. It also adds the previous layer's gated output, in the same kernel."""

    _sandwich = False

    def __init__(self, loader: LayerLoader, width: int, eps: float) -> None:
        super().__init__()
        self._eps = eps
        self._kernels = loader.kernels
        loader.kernels.uses.modulations.add(ModulationUse(width, self._sandwich))

    def forward(self, residual: Residual, modulation: Modulation, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Returns the modulated norm of the residual stream, and the stream itself."""
        scale = modulation.scale
        # The op takes a tensor also for a gate or a shift that it does not read.
        gate = scale if residual.gate is None else residual.gate
        shift = scale if modulation.shift is None else modulation.shift
        token_rows = conditioning_of(batch).of_tokens
        hidden, normed = self._kernels.ops.add_modulate(
            residual.hidden, residual.output, gate, scale, shift, token_rows, self._eps, self._sandwich
        )
        return normed, hidden

    def sum(self, residual: Residual, batch: ForwardBatch) -> Tensor:
        """Returns the residual stream after the last block, where no norm follows."""
        assert residual.gate is not None
        unused = Modulation(shift=residual.gate, scale=residual.gate, gate=residual.gate)
        _, hidden = self(residual, unused, batch)
        return hidden


class AdaSandwichNorm(AdaLayerNorm):
    """An RMS norm that is scaled. The previous layer's output goes through an RMS norm too, before it is gated."""

    _sandwich = True


class ModulationSplit(nn.Module):
    """Cuts a projection of the timestep's embedding into a shift, a scale and a gate for each of some layers."""

    offsets: Tensor

    def __init__(self, loader: LayerLoader, layers: int, learned_offsets: Tensor | None = None) -> None:
        """`learned_offsets` has as many values as a row of the projection, and is added to each row."""
        super().__init__()
        if learned_offsets is None:
            learned_offsets = torch.zeros(3 * layers)
        device = loader.placement.device

        def with_unit_scales() -> Tensor:
            offsets = learned_offsets.to(device, torch.float32, copy=True).view(layers, 3, 1, -1)
            offsets[:, 1].add_(1)  # a scale of 0 must leave the norm as it is
            return offsets

        origin = derive("offsets", layers, origin_of(learned_offsets))
        self.register_buffer("offsets", loader.shared(origin, with_unit_scales))
        self._layers = layers

    def forward(self, projected: Tensor) -> list[Modulation]:
        by_layer = projected.unflatten(1, (self._layers, 3, -1)).permute(1, 2, 0, 3)
        table = projected.new_empty(by_layer.shape, dtype=torch.float32)
        torch.add(by_layer, self.offsets, out=table)
        return [Modulation(*layer) for layer in table]


class ConditioningLinear(nn.Module):
    """Projects the timestep's embedding. The ranks share it out, since it holds up to a third of a block's weights."""

    def __init__(self, loader: LayerLoader, *branches: SavedLinear) -> None:
        """A double-stream block has the image's layer and then the text's."""
        super().__init__()
        self.linear = branched([RowParallelLinear(loader, saved) for saved in branches])
        self._own_channels = loader.ranks.shard(branches[0].inputs)

    def forward(self, batch: ForwardBatch) -> Tensor:
        conditioning = conditioning_of(batch)
        return self.linear(conditioning.values[:, self._own_channels], conditioning.rows)


class ModulationLinear(nn.Module):
    """Computes a block's modulations from the timestep's embedding, with weights of the block's own."""

    def __init__(self, loader: LayerLoader, *branches: SavedLinear, layers: int) -> None:
        super().__init__()
        self.linear = ConditioningLinear(loader, *branches)
        self.split = ModulationSplit(loader, layers)

    def forward(self, batch: ForwardBatch) -> list[Modulation]:
        return self.split(self.linear(batch))


def conditioning_of(batch: ForwardBatch) -> Conditioning:
    assert batch.conditioning is not None
    return batch.conditioning


def weights_by_row(weight: NormWeight, batch: ForwardBatch) -> Tensor:
    """Returns a norm's weights as [vectors, conditioning rows, width], with the changes of each row's adapter."""
    conditioning = conditioning_of(batch)
    table, rows = weight.table(conditioning.rows)
    by_row = table.expand(len(conditioning.values), -1, -1) if rows is None else table[rows]
    return by_row.transpose(0, 1)
