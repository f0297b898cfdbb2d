"""The dense MLPs."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from omni_backend.layers.linear import NO_MAPPING, ColumnParallelLinear, RowParallelLinear, TokenwiseLayer
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.saved import SavedLinear
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops.plain import Activation

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


class SavedMLP(NamedTuple):
    gate: SavedLinear
    up: SavedLinear
    down: SavedLinear


def read_mlp(
    loader: LayerLoader, hidden_size: int, inner_size: int, names: Sequence[str] = MLP_NAMES, bias: bool = False
) -> SavedMLP:
    """Reads a gated MLP that is saved as three linear layers."""
    gate, up, down = names
    return SavedMLP(
        gate=loader.linear(gate, inner_size, hidden_size, bias),
        up=loader.linear(up, inner_size, hidden_size, bias),
        down=loader.linear(down, hidden_size, inner_size, bias),
    )


class GatedMLP(TokenwiseLayer):
    """Computes `down(activation(gate(x)) * up(x))`."""

    def __init__(self, loader: LayerLoader, saved: SavedMLP, activation: Activation = F.silu) -> None:
        super().__init__()
        self.gate_up_proj = ColumnParallelLinear(loader, saved.gate, saved.up)
        self.down_proj = RowParallelLinear(loader, saved.down)
        self.outputs = self.down_proj.outputs
        self._activation = activation
        self._kernels = loader.kernels
        loader.kernels.uses.activations.add((self.down_proj.inputs, activation))

    def compute(self, x: Tensor, tokens: TokenMapping = NO_MAPPING, out: Tensor | None = None) -> Tensor:
        gate_up = self.gate_up_proj.compute(x, tokens)
        inner = self._kernels.ops.gated_activation(gate_up, self._activation)
        return self.down_proj.compute(inner, tokens, out)

    def reduce(self, y: Tensor) -> Tensor:
        return self.down_proj.reduce(y)


class GeluMLP(TokenwiseLayer):
    """Computes `down(gelu(up(x)))`, with the tanh approximation of GELU unless it is `exact`."""

    def __init__(self, loader: LayerLoader, up: SavedLinear, down: SavedLinear, exact: bool = False) -> None:
        super().__init__()
        self.up_proj = ColumnParallelLinear(loader, up)
        self.down_proj = RowParallelLinear(loader, down)
        self.outputs = self.down_proj.outputs
        self._exact = exact
        self._kernels = loader.kernels

    @classmethod
    def load(cls, loader: LayerLoader, hidden_size: int, inner_size: int) -> "GeluMLP":
        """Loads one that diffusers' `FeedForward` has saved."""
        up = loader.linear("net.0.proj", inner_size, hidden_size, bias=True)
        down = loader.linear("net.2", hidden_size, inner_size, bias=True)
        return cls(loader, up, down)

    def compute(self, x: Tensor, tokens: TokenMapping = NO_MAPPING, out: Tensor | None = None) -> Tensor:
        inner = self._kernels.ops.gelu_(self.up_proj.compute(x, tokens), self._exact)
        return self.down_proj.compute(inner, tokens, out)

    def reduce(self, y: Tensor) -> Tensor:
        return self.down_proj.reduce(y)
