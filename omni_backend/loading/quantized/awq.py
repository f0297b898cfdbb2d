"""Reads checkpoints in AWQ's format GEMM, as AutoAWQ writes them.

`qweight` is [inputs, outputs / 8] and `qzeros` is [groups, outputs / 8], both in int32. `scales` is [groups, outputs].
"""

from collections.abc import Collection, Mapping
from math import ceil
from typing import Any

import torch
from torch import Tensor

from omni_backend.errors import StartError, shown
from omni_backend.loading.quantized.base import FLOATS, IntegerFormat, SavedLayer, as_bytes, read_group_size, words_for
from omni_backend.ops.grouped import Codes, GroupedMatrix, GroupFormat, pack_codes, unpack_codes

PLACE_IN_WORD = [0, 4, 1, 5, 2, 6, 3, 7]  # of each of eight adjacent outputs


class Awq(IntegerFormat):
    def __init__(self, config: Mapping[str, Any]) -> None:
        version = config.get("version") or config.get("format") or config.get("checkpoint_format") or "gemm"
        if str(version).lower() != "gemm" or config.get("backend") == "llm-awq":
            raise StartError(f"model: awq is supported in AutoAWQ's version gemm, and this one is {shown(version)}")
        if config.get("bits", 4) != 4:
            raise StartError(f"model: awq is supported in 4 bits, and its bits is {shown(config['bits'])}")
        self._group_size = read_group_size(config.get("group_size", 128))
        self._not_converted = ["lm_head", *(config.get("modules_to_not_convert") or ())]

    def has(self, layer: SavedLayer) -> bool:
        return layer.find("qweight") is not None

    def read(self, layer: SavedLayer) -> GroupedMatrix:
        group_size = layer.group_size(self._group_size)
        groups = ceil(layer.inputs / group_size)
        words = words_for(layer.outputs, Codes.INT4)
        qweight = layer.tensor("qweight", [torch.int32], (layer.inputs, words))
        qzeros = layer.tensor("qzeros", [torch.int32], (groups, words))
        scales = layer.tensor("scales", FLOATS, (groups, layer.outputs))
        # The codes are paired along the inputs before they are transposed, which halves the bytes to transpose.
        pairs = pack_codes(unpack_codes(as_bytes(qweight), Codes.INT4).T, Codes.INT4)
        zeros = unpack_codes(as_bytes(qzeros), Codes.INT4).T
        values = _in_output_order(pairs, layer.outputs)
        return layer.matrix(Codes.INT4, group_size, values, scales.T, _in_output_order(zeros, layer.outputs))

    def expected(self, layer: SavedLayer) -> GroupFormat | None:
        if any(str(part) in layer.name for part in self._not_converted):
            return None
        return GroupFormat(Codes.INT4, layer.group_size(self._group_size), torch.float16, has_zeros=True)

    def check_names(self, names: Collection[str]) -> None:
        # In some architectures, such as Falcon and GPT-NeoX, AutoAWQ also divides the MLP's activation by scales.
        for name in names:
            if name.endswith(".scales") and f"{name.removesuffix('.scales')}.qweight" not in names:
                raise StartError(f"model: awq with a scaled activation function is not supported, and it has {name}")


def _in_output_order(rows: Tensor, outputs: int) -> Tensor:
    by_word = rows.contiguous().unflatten(0, (-1, len(PLACE_IN_WORD)))
    return by_word[:, PLACE_IN_WORD].flatten(0, 1)[:outputs]
