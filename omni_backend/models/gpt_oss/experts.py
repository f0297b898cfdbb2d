"""Reads gpt-oss's experts, which a checkpoint has either unquantized or in MXFP4."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from omni_backend.errors import StartError
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import SavedMLP
from omni_backend.layers.saved import SavedLinear
from omni_backend.loading.weights import DummyWeights
from omni_backend.ops.grouped import MXFP4, GroupedMatrix, random_matrix
from omni_backend.sharing.origin import derive, origin_of


class SavedExperts(Sequence[SavedMLP]):
    """Reads an expert only when it is indexed, so that a rank reads only its own experts."""

    def __init__(self, loader: LayerLoader, config: Any) -> None:
        self._loader = loader
        self._count: int = config.num_local_experts
        self._hidden_size: int = config.hidden_size
        self._inner_size: int = config.intermediate_size
        quantization = getattr(config, "quantization_config", None) or {}
        self._is_dummy_mxfp4 = isinstance(loader.weights, DummyWeights) and quantization.get("quant_method") == "mxfp4"

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, expert: int) -> SavedMLP:  # type: ignore[override]
        gate_up = self._linear("gate_up_proj", expert, outputs=2 * self._inner_size, inputs=self._hidden_size)
        return SavedMLP(
            gate=gate_up.select_outputs(slice(0, None, 2)),  # the two projections' outputs alternate
            up=gate_up.select_outputs(slice(1, None, 2)),
            down=self._linear("down_proj", expert, outputs=self._hidden_size, inputs=self._inner_size),
        )

    def _linear(self, name: str, expert: int, outputs: int, inputs: int) -> SavedLinear:
        bias = self._loader.tensor(f"{name}_bias", self._count, outputs)[expert]
        layer = self._loader.name(name)
        if self._loader.has(f"{name}_blocks"):
            return SavedLinear.of_grouped(layer, self._mxfp4_weight(name, expert, outputs, inputs), bias)
        if self._is_dummy_mxfp4:
            weight = random_matrix(MXFP4, (outputs, inputs), self._loader.placement.device, seed=expert)
            origin = derive(origin_of(bias), "mxfp4")  # the bias tells this checkpoint, layer and expert from others
            return replace(SavedLinear.of_grouped(layer, weight, bias), origin=origin)
        return SavedLinear.of(layer, self._loader.tensor(name, self._count, inputs, outputs)[expert].T, bias)

    def _mxfp4_weight(self, name: str, expert: int, outputs: int, inputs: int) -> GroupedMatrix:
        sizes = (self._count, outputs, inputs // MXFP4.group_size)
        blocks = self._loader.tensor(f"{name}_blocks", *sizes, MXFP4.group_size // MXFP4.codes.per_byte)
        scales = self._loader.tensor(f"{name}_scales", *sizes)
        if inputs % MXFP4.group_size or not (blocks.dtype is scales.dtype is torch.uint8):
            raise StartError(f"model: {self._loader.name(name)} is not in MXFP4, which has bytes in whole blocks of 32")
        return GroupedMatrix(MXFP4.codes, inputs, MXFP4.group_size, blocks[expert].flatten(1), scales[expert])
