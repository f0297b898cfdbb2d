"""A mixture of experts."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.layers.final_weight import final_weight
from omni_backend.layers.kernel_uses import ExpertsUse
from omni_backend.layers.linear import NO_MAPPING, TokenwiseLayer, concatenate_biases, place_matrix
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import MLP_NAMES, SavedMLP, read_mlp
from omni_backend.layers.saved import SavedLinear
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops import grouped
from omni_backend.ops.experts import ALIGNMENT, Experts, Routing
from omni_backend.ops.fp8 import Scale
from omni_backend.ops.grouped import GroupedMatrix
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.plain import Activation
from omni_backend.sharing.origin import Origin, derive

ExpertParts = Sequence[Sequence[SavedLinear]]  # for each expert, the saved layers that make one of its matrices


def read_experts(
    loader: LayerLoader, count: int, hidden_size: int, inner_size: int, names: Sequence[str] = MLP_NAMES
) -> list[SavedMLP]:
    """Reads a layer's experts, in either of two formats.

    Published checkpoints have separate tensors for each expert. transformers fuses all experts into the two tensors
    `gate_up_proj` and `down_proj`.
    """
    if not loader.has("gate_up_proj"):
        return [read_mlp(loader.at(index), hidden_size, inner_size, names) for index in range(count)]
    return read_fused_experts(loader, count, hidden_size, inner_size)


def read_fused_experts(
    loader: LayerLoader, count: int, hidden_size: int, inner_size: int, transposed: bool = False
) -> list[SavedMLP]:
    gate_ups = loader.fused_linears("gate_up_proj", count, 2 * inner_size, hidden_size, transposed)
    downs = loader.fused_linears("down_proj", count, hidden_size, inner_size, transposed)
    experts = []
    for gate_up, down in zip(gate_ups, downs, strict=True):
        gate, up = gate_up.split_outputs(inner_size, inner_size)
        experts.append(SavedMLP(gate, up, down))
    return experts


class FusedMoE(TokenwiseLayer):
    """Routes each token to its `top_k` experts, and sums their outputs, weighted by the router's softmax.

    Expert parallelism gives each rank some of the experts. Tensor parallelism gives each rank a shard of each of those.
    LoRA adapters do not apply to experts.
    """

    router: Tensor
    router_bias: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None

    def __init__(
        self,
        loader: LayerLoader,
        router: SavedLinear,
        experts: Sequence[SavedMLP],
        *,
        top_k: int,
        renormalize: bool,
        activation: Activation = F.silu,
    ) -> None:
        """With `renormalize`, the weights of a token's chosen experts add up to 1."""
        super().__init__()
        self.outputs = router.inputs
        self._ranks = loader.ranks
        self._kernels = loader.kernels
        self._own_experts = loader.ranks.own_experts(len(experts))
        self._top_k = top_k
        self._renormalize = renormalize
        self._activation = activation
        float_router = loader.shared(derive("router", router.origin), lambda: _float_router(loader, router))
        self.register_buffer("router", float_router)
        self.register_buffer("router_bias", None if router.bias is None else loader.place(router.bias).float())
        own = [experts[index] for index in self._own_experts]
        # Sharding may have to read the weights, so it is left until they turn out not to be in shared memory.
        shards = cache(lambda: [_shard(loader, expert) for expert in own])
        inner = loader.ranks.tensor_shard(own[0].gate.outputs)
        origin = derive(inner, *(part.origin for expert in own for part in expert))

        def gate_ups() -> ExpertParts:
            return [(shard.gate, shard.up) for shard in shards()]

        def downs() -> ExpertParts:
            return [(shard.down,) for shard in shards()]

        self.gate_up = _stack(loader, derive(origin, "gate_up"), gate_ups)
        self.down = _stack(loader, derive(origin, "down"), downs)
        has_biases = own[0].gate.bias is not None
        gate_up_bias = None
        down_bias = None
        if has_biases:
            origin = derive(origin, *(part.bias_origin for expert in own for part in expert))
            gate_up_bias = loader.shared(derive(origin, "gate_up"), lambda: _stack_biases(loader, gate_ups()))
            down_bias = loader.shared(derive(origin, "down"), lambda: _stack_biases(loader, downs()))
        self.register_buffer("gate_up_bias", gate_up_bias)
        self.register_buffer("down_bias", down_bias)
        use = ExpertsUse(
            hidden_size=self.outputs,
            inner_size=self.down.inputs,
            experts=len(experts),
            top_k=top_k,
            normalised=renormalize,
            activation=activation,
            gate_up_scale_width=self.gate_up.scale_width,
            down_scale_width=self.down.scale_width,
            has_biases=has_biases,
            gate_up_format=_group_format(self.gate_up),
            down_format=_group_format(self.down),
        )
        loader.kernels.uses.experts.add(use)
        loader.kernels.uses.activations.add((self.down.inputs, activation))

    def compute(
        self, x: Tensor, tokens: TokenMapping = NO_MAPPING, out: Tensor | None = None, routing: Routing | None = None
    ) -> Tensor:
        """With `routing`, this layer's own router is not used."""
        experts = Experts(
            router=self.router,
            own=self._own_experts,
            gate_up=self.gate_up,
            down=self.down,
            top_k=self._top_k,
            normalised=self._renormalize,
            router_bias=self.router_bias,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            routing=routing,
        )
        y = self._kernels.ops.experts(x, experts, self._activation, tokens.kv_slots)
        return y if out is None else out.copy_(y)

    def reduce(self, y: Tensor) -> Tensor:
        return self._ranks.all_reduce(y)


def _float_router(loader: LayerLoader, router: SavedLinear) -> Tensor:
    """Rounds the weights to the model's dtype, as transformers does, and returns them in float32.

    Scores in 16 bits would often tie.
    """
    rounded = router.dequantized().weight.to(loader.placement.device, loader.placement.dtype)
    return rounded.to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _group_format(matrix: Matrix) -> grouped.GroupFormat | None:
    return matrix.format if isinstance(matrix, GroupedMatrix) else None


def _in_stored_order(expert: SavedMLP) -> SavedMLP:
    """Sorts the inner channels as the down projection's columns are stored, so that it needs no order of its own."""
    down = expert.down
    if down.grouped is None or down.grouped.order is None:
        return expert
    order = down.grouped.order
    sorted_down = SavedLinear.of_grouped(down.source.layer, down.grouped.without_order(), down.bias)
    return SavedMLP(expert.gate.select_outputs(order), expert.up.select_outputs(order), sorted_down)


def _shard(loader: LayerLoader, expert: SavedMLP) -> SavedMLP:
    """Returns this tensor rank's shard of an expert, with its inner size zero-padded for the grouped GEMM."""
    expert = _in_stored_order(expert)
    inner = loader.ranks.tensor_shard(expert.gate.outputs)
    gate = expert.gate.select_outputs(inner)
    up = expert.up.select_outputs(inner)
    down = expert.down.select_inputs(inner)
    padding = -down.inputs % ALIGNMENT
    if not padding:
        return SavedMLP(gate, up, down)
    return SavedMLP(_padded(gate, outputs=padding), _padded(up, outputs=padding), _padded(down, inputs=padding))


def _padded(saved: SavedLinear, outputs: int = 0, inputs: int = 0) -> SavedLinear:
    weight = F.pad(saved.dequantized().weight, (0, inputs, 0, outputs))
    bias = None if saved.bias is None else F.pad(saved.bias, (0, outputs))
    return SavedLinear.of(saved.source.layer, weight, bias)


def _stack(loader: LayerLoader, origin: Origin, experts: Callable[[], ExpertParts]) -> Matrix:
    """Copies one matrix of each expert to the device, quantized, as [experts, outputs, inputs]."""
    return final_weight(loader, origin, lambda: _place_experts(loader, experts())).matrix


def _place_experts(loader: LayerLoader, experts: ExpertParts) -> Matrix:
    parts = [part for expert in experts for part in expert]
    if any(part.grouped for part in parts):  # each expert may have an order of its own, so they are placed one by one
        placed = [place_matrix(loader, expert) for expert in experts]
        matrices = [matrix for matrix in placed if isinstance(matrix, GroupedMatrix)]
        if len(matrices) == len(placed) and grouped.have_one_format(matrices):
            return grouped.stack(matrices)
        return Matrix(torch.stack([matrix.dequantized(loader.placement.dtype) for matrix in placed]))
    joined = place_matrix(loader, parts)
    by_expert = (len(experts), -1)
    scale = joined.scale and Scale(joined.scale.values.unflatten(0, by_expert), joined.scale_width)
    return Matrix(joined.values.unflatten(0, by_expert), scale)


def _stack_biases(loader: LayerLoader, experts: ExpertParts) -> Tensor:
    """Copies the biases that belong to `_stack`'s matrices to the device, as [experts, outputs].

    The tensor ranks' results are added up, so only the first rank has the down projection's bias. The others get zeros.
    """
    parts = [part for expert in experts for part in expert]
    return concatenate_biases(loader, parts).view(len(experts), -1)
