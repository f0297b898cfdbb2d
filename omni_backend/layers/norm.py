"""The RMS norms, and the weights that any norm is built from."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from omni_backend.layers.linear import NO_MAPPING
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.lora.slots import VectorSlots
from omni_backend.layers.saved import SavedVector
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops.plain import QkNorm
from omni_backend.sharing.origin import derive, origin_of, with_origin


class NormWeight(nn.Module):
    """Holds a norm's weight or bias for each branch. Adapters can change it."""

    values: Tensor

    def __init__(
        self, loader: LayerLoader, branches: Sequence[Sequence[SavedVector]], dtype: torch.dtype | None = None
    ) -> None:
        """Each branch has one or more vectors. `values` is [branches, vectors, channels]."""
        super().__init__()
        vectors = [vector for branch in branches for vector in branch]
        dtype = dtype or loader.placement.dtype
        origin = derive("norm", dtype, *(origin_of(vector.values) for vector in vectors))
        device = loader.placement.device
        stacked = loader.shared(origin, lambda: torch.stack([vector.values.to(device, dtype) for vector in vectors]))
        self.register_buffer("values", stacked.unflatten(0, (len(branches), -1)))
        self.sources = [vector.source for vector in vectors]
        self.adapters: VectorSlots | None = None  # the adapter manager sets it
        self._branches = len(branches)

    def table(self, tokens: TokenMapping) -> tuple[Tensor, Tensor | None]:
        """Returns a table like `values`, and each token's row in it. Without those, all tokens take the first row."""
        branches = tokens.branches if self._branches > 1 else None
        if tokens.adapters and self.adapters:
            return self.adapters.table(self.values, branches, tokens.adapters)
        return self.values, branches


class RMSNorm(nn.Module):
    """An RMS norm that also adds the previous layer's output to the residual stream, in the same kernel."""

    def __init__(
        self, loader: LayerLoader, *branches: SavedVector, eps: float, dtype: torch.dtype | None = None
    ) -> None:
        """A layer with two branches has a weight for each. The weights are kept in `dtype`, or else in the model's."""
        super().__init__()
        self.weight = NormWeight(loader, [[vector] for vector in branches], dtype)
        self._eps = eps
        self._kernels = loader.kernels
        loader.kernels.uses.rms_norms.add(len(branches[0].values))
        loader.kernels.uses.norm_dtypes.add(self.weight.values.dtype)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, tokens: TokenMapping = NO_MAPPING
    ) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum, which is the new residual."""
        table, rows = self.weight.table(tokens)
        residual, normed = self._kernels.ops.add_rms_norm(x, residual, table[:, 0], self._eps, rows)
        return normed, residual


class QKNorm(nn.Module):
    """An RMS norm over each head of the queries and the keys. The kernel that applies RoPE computes it."""

    def __init__(
        self,
        loader: LayerLoader,
        *branches: tuple[SavedVector, SavedVector],
        eps: float,
        after_rope: bool = False,
        groups: int = 1,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Each branch has the queries' weight and the keys'. `groups` equal parts of RoPE's pairs are normed apart."""
        super().__init__()
        self.weight = NormWeight(loader, branches, dtype)
        self.eps = eps
        self.after_rope = after_rope
        self.groups = groups
        loader.kernels.uses.norm_dtypes.add(self.weight.values.dtype)

    def operands(self, tokens: TokenMapping) -> tuple[QkNorm, Tensor | None]:
        table, rows = self.weight.table(tokens)
        return QkNorm(table, self.eps, self.after_rope, self.groups), rows


def zero_centered_norm(loader: LayerLoader, name: str, size: int, eps: float) -> RMSNorm:
    """Loads a norm that multiplies by `1 + weight`, as Gemma's and Qwen3.5's do."""
    return RMSNorm(loader, _one_plus_weight(loader, name, size), eps=eps, dtype=torch.float32)


def zero_centered_qk_norm(loader: LayerLoader, head_dim: int, eps: float) -> QKNorm:
    """Loads such norms for the queries and the keys, from `q_norm` and `k_norm`."""
    weights = (_one_plus_weight(loader, "q_norm", head_dim), _one_plus_weight(loader, "k_norm", head_dim))
    return QKNorm(loader, weights, eps=eps, dtype=torch.float32)


def _one_plus_weight(loader: LayerLoader, name: str, size: int) -> SavedVector:
    """Returns the sum in float32, since bfloat16 would round it coarsely."""
    saved = loader.vector(name, size)
    return replace(saved, values=with_origin(1 + saved.values.float(), derive(origin_of(saved.values), "plus one")))
