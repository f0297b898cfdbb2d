"""Reads checkpoints in GPTQ's format, as GPTQModel, AutoGPTQ and optimum write them.

`qweight` is [words of inputs, outputs] and `qzeros` is [groups, words of outputs], both in int32. `scales` is
[groups, outputs], and `g_idx` gives each input's group.
"""

import re
from collections.abc import Mapping
from math import ceil
from typing import Any

import torch

from omni_backend.errors import StartError, shown
from omni_backend.loading.layer_names import LayerNames
from omni_backend.loading.quantized.base import (
    FLOATS,
    IntegerFormat,
    SavedLayer,
    as_bytes,
    read_bits,
    read_group_size,
    words_for,
)
from omni_backend.ops.grouped import Codes, GroupedMatrix, GroupFormat, unpack_codes

# The format `gptq` stores each word of zero points less this, which is 1 for each of them. `gptq_v2` does not.
ONES = {Codes.INT4: 0x11111111, Codes.INT8: 0x01010101}


class Gptq(IntegerFormat):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._version = config.get("checkpoint_format") or config.get("format") or "gptq"
        if config.get("is_marlin_format"):
            self._version = "marlin"
        if self._version not in ("gptq", "gptq_v2"):
            raise StartError(f"model: gptq is supported in the formats gptq and gptq_v2, not {shown(self._version)}")
        if config.get("pack_dtype", "int32") != "int32":
            raise StartError(f"model: gptq is supported with the pack_dtype int32, not {shown(config['pack_dtype'])}")
        for key in ("rotation", "adapter"):
            if config.get(key):
                raise StartError(f"model: gptq is not supported with its {key} {shown(config[key])}")
        self._config = {"group_size": 128} | dict(config)
        _codes_and_group_size(self._config)
        # GPTQModel's `dynamic` gives other settings to the layers that match a regular expression, or none at all.
        self._overrides: dict[re.Pattern[str], dict[str, Any] | None] = {}
        for key, changes in (config.get("dynamic") or {}).items():
            settings = None if key.startswith("-:") else self._config | (changes or {})
            if settings:
                _codes_and_group_size(settings)
            pattern = re.compile(key.removeprefix("-:").removeprefix("+:"))
            self._overrides.setdefault(pattern, settings)
        # optimum lists the layers of a block that it has quantized, in the groups that it has calibrated together.
        listed = [name for names in config.get("modules_in_block_to_quantize") or () for name in names]
        self._only_these = LayerNames(listed) if listed else None

    def _settings(self, name: str) -> dict[str, Any] | None:
        """Returns the settings of a layer, or None if `dynamic` leaves it unquantized."""
        return next((settings for pattern, settings in self._overrides.items() if pattern.match(name)), self._config)

    def has(self, layer: SavedLayer) -> bool:
        return layer.find("qweight") is not None

    def read(self, layer: SavedLayer) -> GroupedMatrix:
        codes, group_size = _codes_and_group_size(self._settings(layer.name) or self._config)
        group_size = layer.group_size(group_size)
        groups = ceil(layer.inputs / group_size)
        qweight = layer.tensor("qweight", [torch.int32], (words_for(layer.inputs, codes), layer.outputs))
        qzeros = layer.tensor("qzeros", [torch.int32], (groups, words_for(layer.outputs, codes)))
        scales = layer.tensor("scales", FLOATS, (groups, layer.outputs))
        group_of_input = None
        if self._config.get("desc_act") or layer.find("g_idx") is not None:
            group_of_input = layer.tensor("g_idx", [torch.int32, torch.int64], (layer.inputs,))
        if self._version == "gptq":
            qzeros = qzeros + ONES[codes]  # over whole words, as GPTQModel does: a zero point of 0 has borrowed a bit
        zeros = unpack_codes(as_bytes(qzeros), codes)[:, : layer.outputs]
        return layer.matrix(codes, group_size, as_bytes(qweight.T), scales.T, zeros.T, group_of_input)

    def expected(self, layer: SavedLayer) -> GroupFormat | None:
        settings = self._settings(layer.name)
        if settings is None or (layer.name == "lm_head" and not settings.get("lm_head")):
            return None
        if self._only_these and not self._only_these.matches(layer.name):
            return None
        codes, group_size = _codes_and_group_size(settings)
        return GroupFormat(codes, layer.group_size(group_size), torch.float16, has_zeros=not settings.get("sym", True))


def _codes_and_group_size(settings: Mapping[str, Any]) -> tuple[Codes, int]:
    return read_bits(settings, "bits", "gptq"), read_group_size(settings["group_size"])
