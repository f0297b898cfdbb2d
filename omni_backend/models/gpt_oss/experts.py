"""Reads gpt-oss's experts, which a checkpoint has either unquantized or in MXFP4."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import SavedMLP
from omni_backend.layers.saved import SavedLinear

MXFP4_BLOCK_SIZE = 32  # inputs that share a scale. Two of them fill a byte.


class SavedExperts(Sequence[SavedMLP]):
    """Reads an expert only when it is indexed, so that a rank dequantizes only its own experts."""

    def __init__(self, loader: LayerLoader, config: Any) -> None:
        self._loader = loader
        self._count: int = config.num_local_experts
        self._hidden_size: int = config.hidden_size
        self._inner_size: int = config.intermediate_size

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
        return SavedLinear.of(self._loader.name(name), self._transposed_weight(name, expert, outputs, inputs).T, bias)

    def _transposed_weight(self, name: str, expert: int, outputs: int, inputs: int) -> Tensor:
        if not self._loader.has(f"{name}_blocks"):
            return self._loader.tensor(name, self._count, inputs, outputs)[expert]
        sizes = (self._count, outputs, inputs // MXFP4_BLOCK_SIZE)
        blocks = self._loader.tensor(f"{name}_blocks", *sizes, MXFP4_BLOCK_SIZE // 2)
        scales = self._loader.tensor(f"{name}_scales", *sizes)
        return convert_moe_packed_tensors(blocks[expert, None], scales[expert, None])[0]
