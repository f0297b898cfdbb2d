"""The layer norm."""

import torch
from torch import Tensor, nn

from omni_backend.layers.kernel_uses import ModulationUse
from omni_backend.layers.loader import LayerLoader
from omni_backend.ops.modulation import FIRST_ROW_FOR_ALL


class LayerNorm(nn.Module):
    """A layer norm that also adds the previous layer's output to the residual stream, in the same kernel.

    That kernel is a diffusion transformer's, with a gate of 1.
    """

    table: Tensor

    def __init__(self, loader: LayerLoader, width: int, eps: float) -> None:
        super().__init__()
        # The first checkpoints of BERT have TensorFlow's names.
        names = ("gamma", "beta") if loader.has("gamma") else ("weight", "bias")
        scale, shift = (loader.place(loader.tensor(name, width), torch.float32) for name in names)
        self.register_buffer("table", torch.stack([torch.ones_like(scale), scale, shift])[:, None])
        self._eps = eps
        self._kernels = loader.kernels
        loader.kernels.uses.modulations.add(ModulationUse(width, sandwich=False))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum, which is the new residual."""
        gate, scale, shift = self.table
        residual, normed = self._kernels.ops.add_modulate(x, residual, gate, scale, shift, FIRST_ROW_FOR_ALL, self._eps)
        return normed, residual
