"""Puts our linear layers into a denoiser of diffusers, so that it gets our quantization formats and CPU kernels."""

import torch
from torch import Tensor, nn

from omni_backend.layers.linear import ReplicatedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.saved import SavedLinear


class DenoiserLinear(nn.Linear):
    """Takes the place of an `nn.Linear`. It is one itself, so that adapters find it and apply to it."""

    def __init__(self, loader: LayerLoader, name: str, original: nn.Linear) -> None:
        nn.Module.__init__(self)
        self.in_features = original.in_features
        self.out_features = original.out_features
        self.layer = ReplicatedLinear(loader, SavedLinear.of(name, original.weight, original.bias))
        if loader.placement.offloads:  # the GPU may have no room for all layers, even quantized
            self.layer.cpu()
        # Denoisers read a weight's dtype, and adapters its shape. This stand-in has both, and takes no memory.
        # It holds NaN, so a denoiser that computes with it fails its requests, and gives no wrong image.
        nan = torch.full((), torch.nan, dtype=original.weight.dtype, device=loader.placement.device)
        vars(self).update(weight=nan.expand(original.weight.shape), bias=None)

    def forward(self, input: Tensor) -> Tensor:
        """The argument has `nn.Linear`'s name for it, since AnimateDiff passes it by that name."""
        x = input.to(self.weight.dtype)  # under autocast, it may have another dtype
        tokens = x.reshape(-1, self.in_features).contiguous()
        return self.layer.compute(tokens).reshape(*x.shape[:-1], self.out_features)


def replace_linears(denoiser: nn.Module, loader: LayerLoader) -> None:
    """Replaces the linear layers in the denoiser's blocks, which are the members of its module lists.

    As in the families, the embeddings and the output layer stay as they are. So do the layers that diffusers keeps in
    float32.
    """
    names = set()
    for list_name, blocks in denoiser.named_modules():
        if not isinstance(blocks, nn.ModuleList):
            continue
        for name, module in blocks.named_modules(prefix=list_name):
            if type(module) is nn.Linear and module.weight.dtype == loader.placement.dtype:
                names.add(name)
    for name in sorted(names):  # one at a time, so that each original weight is freed at once
        original = denoiser.get_submodule(name)
        assert isinstance(original, nn.Linear)
        denoiser.set_submodule(name, DenoiserLinear(loader, name, original))
