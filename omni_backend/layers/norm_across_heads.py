"""An RMS norm over all the heads of the queries or the keys together."""

import torch
from torch import Tensor, nn

from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.norm import NormWeight
from omni_backend.layers.saved import SavedVector
from omni_backend.layers.token_mapping import TokenMapping


class RMSNormAcrossHeads(nn.Module):
    """Each tensor rank has some of the heads, so the ranks add up their sums of squares."""

    def __init__(self, loader: LayerLoader, *weights: SavedVector, eps: float) -> None:
        """It has a weight for each of the projections that it norms."""
        super().__init__()
        self._width = len(weights[0].values)
        own_channels = loader.ranks.shard(self._width)
        self.weight = NormWeight(loader, [[weight.select(own_channels) for weight in weights]])
        self._eps = eps
        self._ranks = loader.ranks

    def forward(self, projections: Tensor, tokens: TokenMapping) -> None:
        """Norms in place the first of the projections that lie side by side, one for each weight."""
        table, rows = self.weight.table(tokens)
        _, count, channels = table.shape
        x = projections.unflatten(1, (-1, channels))[:, :count]
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).square_()
        mean_squares = self._ranks.all_reduce(squares.contiguous()) / self._width
        x.mul_(mean_squares.add_(self._eps).rsqrt_())
        x.mul_(table if rows is None else table[rows])
