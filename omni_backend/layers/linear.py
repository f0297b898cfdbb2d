"""The linear layers. Each takes its rank's shard of the saved weights, quantizes it, and applies adapters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from omni_backend.layers.final_weight import FinalWeight, final_weight, tied_weight
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.lora.slots import LinearSlots
from omni_backend.layers.saved import LinearSource, SavedLinear
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops import grouped
from omni_backend.ops.fp8 import Scale
from omni_backend.ops.matrix import Matrix
from omni_backend.sharing.origin import derive, values_of

NO_MAPPING = TokenMapping()


class TokenwiseLayer(nn.Module):
    """The base class of the layers that compute each token independently: a linear layer, an MLP, or an MoE.

    Where the output is a sum over ranks, `compute` returns this rank's partial sum, and `reduce` does the all-reduce. A
    model can add the partial sums of several layers and call `reduce` once, which saves an all-reduce.
    """

    outputs: int  # the number of output features on this rank

    def compute(self, x: Tensor, tokens: TokenMapping = NO_MAPPING, out: Tensor | None = None) -> Tensor:
        """Returns this rank's result, in `out` if that is given."""
        raise NotImplementedError

    def reduce(self, y: Tensor) -> Tensor:
        return y

    def forward(self, x: Tensor, tokens: TokenMapping = NO_MAPPING) -> Tensor:
        return self.reduce(self.compute(x, tokens))


class Linear(TokenwiseLayer):
    """Multiplies by a matrix that is already on the device. Models use its subclasses."""

    bias: Tensor | None

    def __init__(
        self, loader: LayerLoader, weight: FinalWeight, bias: Tensor | None = None, sources: Sequence[LinearSource] = ()
    ) -> None:
        super().__init__()
        self.quant_method, self.matrix = weight
        self.outputs = self.matrix.outputs
        self.inputs = self.matrix.inputs
        self.sources = tuple(sources)
        self.adapters: LinearSlots | None = None  # the adapter manager sets it
        self._kernels = loader.kernels
        self.quant_method.note_use(self.matrix, bias is not None, loader.kernels)
        self.register_buffer("bias", bias)

    def compute(self, x: Tensor, tokens: TokenMapping = NO_MAPPING, out: Tensor | None = None) -> Tensor:
        ops = self._kernels.ops
        y = self.quant_method.apply(ops, x, self.matrix, self.bias, out)
        if tokens.adapters and self.adapters:
            self.adapters.add_to(y, x, tokens.adapters, ops)
        return y

    def add_to(self, y: Tensor, x: Tensor, tokens: TokenMapping = NO_MAPPING) -> None:
        """Adds this rank's result to `y` in place, without a separate kernel for the sum. The layer has no bias."""
        assert self.bias is None
        ops = self._kernels.ops
        self.quant_method.add_to(ops, y, x, self.matrix)
        if tokens.adapters and self.adapters:
            self.adapters.add_to(y, x, tokens.adapters, ops)


class ReplicatedLinear(Linear):
    """A linear layer that is not sharded. Several `parts` are fused into one layer, with their outputs concatenated."""

    def __init__(self, loader: LayerLoader, *parts: SavedLinear) -> None:
        sources = [part.source for part in parts]
        origin = derive(*(part.origin for part in parts))
        weight = final_weight(loader, origin, lambda: place_matrix(loader, parts))
        super().__init__(loader, weight, _place_bias(loader, parts), sources)


class TiedLinear(Linear):
    """A linear layer whose weight is an embedding's. The two share their memory, unless the kernels need a copy."""

    def __init__(self, loader: LayerLoader, embedding: Tensor) -> None:
        super().__init__(loader, tied_weight(loader, embedding))


class ColumnParallelLinear(ReplicatedLinear):
    """A linear layer whose outputs are sharded over the ranks.

    Several `parts` that have the same input, such as the gate and up projections, are fused into one matrix product.
    """

    def __init__(self, loader: LayerLoader, *parts: SavedLinear) -> None:
        shards = [part.select_outputs(loader.ranks.shard(part.outputs)) for part in parts]
        super().__init__(loader, *shards)


class QKVParallelLinear(ReplicatedLinear):
    """Fuses the query, key and value projections, and shards them over the ranks by heads.

    If there are more ranks than KV heads, each KV head is replicated on adjacent ranks.
    """

    def __init__(self, loader: LayerLoader, q: SavedLinear, k: SavedLinear, v: SavedLinear, head_dim: int) -> None:
        shards = []
        for part in (q, k, v):
            heads = loader.ranks.own_heads(part.outputs // head_dim)
            shards.append(part.select_outputs(slice(heads.start * head_dim, heads.stop * head_dim)))
        super().__init__(loader, *shards)


class RowParallelLinear(ReplicatedLinear):
    """A linear layer whose inputs are sharded, as a column-parallel layer leaves them. `reduce` sums over the ranks."""

    def __init__(self, loader: LayerLoader, saved: SavedLinear) -> None:
        super().__init__(loader, saved.select_inputs(loader.ranks.shard(saved.inputs)))
        self._ranks = loader.ranks

    def reduce(self, y: Tensor) -> Tensor:
        return self._ranks.all_reduce(y)


def place_matrix(loader: LayerLoader, parts: Sequence[SavedLinear]) -> Matrix:
    """Copies saved weights to the device, concatenated along the output axis. Quantized weights stay quantized."""
    matrices = [part.grouped for part in parts if part.grouped]
    if len(matrices) == len(parts) and grouped.can_concatenate(matrices):
        return grouped.concatenate(matrices, loader.placement.device)
    scale_widths = {part.scale.width if part.scale else 0 for part in parts}
    if matrices or len(scale_widths) > 1:  # only some of the parts are quantized, or not all in the same way
        parts = [part.dequantized() for part in parts]
    scales = [part.scale for part in parts if part.scale]
    dtype = parts[0].weight.dtype if scales else loader.placement.dtype
    values = _concatenate(loader, [part.weight for part in parts], dtype)
    if not scales:
        return Matrix(values)
    scale_values = _concatenate(loader, [scale.values for scale in scales], torch.float32)
    return Matrix(values, Scale(scale_values, scales[0].width))


def _place_bias(loader: LayerLoader, parts: Sequence[SavedLinear]) -> Tensor | None:
    if all(part.bias is None for part in parts):
        return None
    origin = derive("bias", *(part.bias_origin for part in parts))
    return loader.shared(origin, lambda: concatenate_biases(loader, parts))


def concatenate_biases(loader: LayerLoader, parts: Sequence[SavedLinear]) -> Tensor:
    """Copies the parts' biases to the device. A part without one gets zeros."""
    biases = [torch.zeros(part.outputs) if part.bias is None else values_of(part.bias) for part in parts]
    return _concatenate(loader, biases, loader.placement.dtype)


def _concatenate(loader: LayerLoader, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Concatenates tensors on the device. Each is copied directly into the result, so none is in memory twice."""
    sizes = [len(tensor) for tensor in tensors]
    joined = torch.empty(sum(sizes), *tensors[0].shape[1:], dtype=dtype, device=loader.placement.device)
    for target, tensor in zip(joined.split(sizes), tensors, strict=True):
        target.copy_(tensor.detach())
    return joined
