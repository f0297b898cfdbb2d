"""Reads the integer weights of checkpoints in compressed-tensors' format, as LLM Compressor writes them.

In `pack-quantized`, `weight_packed` is [outputs, words of inputs] in int32. In `int-quantized`, `weight` is
[outputs, inputs] in int8. `weight_scale` is [outputs, groups] in both.
"""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_backend.errors import StartError, shown
from omni_backend.loading.fp8 import Fp8Format
from omni_backend.loading.layer_names import LayerNames
from omni_backend.loading.quantized.base import (
    ALL_INPUTS,
    FLOATS,
    IntegerFormat,
    SavedLayer,
    as_bytes,
    read_bits,
    read_group_size,
    words_for,
)
from omni_backend.ops.grouped import Codes, GroupedMatrix, GroupFormat, pack_codes, unpack_codes

INTEGER_FORMATS = ("pack-quantized", "int-quantized", "naive-quantized")


class _Scheme(NamedTuple):
    """Describes the weights of one of the config's groups of layers."""

    targets: LayerNames  # these may also name classes, such as Linear
    codes: Codes
    group_size: int
    is_symmetric: bool


def read_compressed_tensors(config: Mapping[str, Any]) -> tuple[Fp8Format | None, IntegerFormat | None]:
    if config.get("transform_config"):
        raise StartError("model: compressed-tensors is not supported with a transform_config")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        raise StartError(f"model: compressed-tensors is not supported with the sparse format {shown(sparsity)}")
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        raise StartError("model: its compressed-tensors config has no config_groups with weights")
    ignored = LayerNames(config.get("ignore") or ())
    float_weights = [group["weights"] for group in groups if group["weights"].get("type") == "float"]
    schemes = [_scheme(group, config.get("format")) for group in groups if group["weights"].get("type") != "float"]
    fp8 = Fp8Format.of_compressed_tensors(float_weights, ignored) if float_weights else None
    return fp8, CompressedTensors(schemes, ignored) if schemes else None


def _scheme(group: Mapping[str, Any], default_format: Any) -> _Scheme:
    weights = group["weights"]
    saved_as = group.get("format") or default_format
    if weights.get("type", "int") != "int" or saved_as not in INTEGER_FORMATS:
        raise StartError(
            f"model: compressed-tensors' weights of the type {shown(weights.get('type'))} are not supported in the "
            f"format {shown(saved_as)}; integers must be in pack-quantized or int-quantized"
        )
    strategy = weights.get("strategy")
    if strategy not in ("group", "channel", "tensor"):
        raise StartError(f"model: compressed-tensors' integers are not supported with the strategy {shown(strategy)}")
    return _Scheme(
        targets=LayerNames(group.get("targets") or ()),
        codes=read_bits(weights, "num_bits", "compressed-tensors"),
        group_size=read_group_size(weights.get("group_size")) if strategy == "group" else ALL_INPUTS,
        is_symmetric=bool(weights.get("symmetric", True)),
    )


class CompressedTensors(IntegerFormat):
    def __init__(self, schemes: Sequence[_Scheme], ignored: LayerNames) -> None:
        self._schemes = schemes
        self._ignored = ignored

    def _scheme_of(self, name: str) -> _Scheme | None:
        """Returns the scheme that names a layer, else the one whose expression matches, else that of all `Linear`."""
        named = [scheme for scheme in self._schemes if scheme.targets.has_exactly(name)]
        matching = [scheme for scheme in self._schemes if scheme.targets.matches(name)]
        by_class = [scheme for scheme in self._schemes if scheme.targets.has_exactly("Linear")]
        return next(iter(named + matching + by_class), None)

    def has(self, layer: SavedLayer) -> bool:
        weight = layer.find("weight")
        return layer.find("weight_packed") is not None or (weight is not None and weight.dtype is torch.int8)

    def read(self, layer: SavedLayer) -> GroupedMatrix:
        # The config has the names of transformers' modules, which are not always those in the file.
        scheme = self._schemes[0] if len(self._schemes) == 1 else self._scheme_of(layer.name)
        if scheme is None:
            raise StartError(f"model: {layer.name} is quantized, and is among the targets of none of its config_groups")
        codes = scheme.codes
        if layer.find("weight_packed") is not None:
            words = layer.tensor("weight_packed", [torch.int32], (layer.outputs, words_for(layer.inputs, codes)))
            values = as_bytes(words)
        else:
            signed = layer.tensor("weight", [torch.int8], (layer.outputs, layer.inputs))
            values = pack_codes(_unsigned(signed, codes), codes)
        group_size = layer.group_size(scheme.group_size)
        scales = _for_each_group(layer, "weight_scale", FLOATS, group_size)
        zeros = None if scheme.is_symmetric else _zero_points(layer, codes, group_size)
        return layer.matrix(codes, group_size, values, scales, zeros, _group_of_input(layer))

    def expected(self, layer: SavedLayer) -> GroupFormat | None:
        scheme = self._scheme_of(layer.name)
        if scheme is None or self._ignored.matches(layer.name):
            return None
        group_size = layer.group_size(scheme.group_size)
        return GroupFormat(scheme.codes, group_size, torch.bfloat16, has_zeros=not scheme.is_symmetric)


def _unsigned(signed: Tensor, codes: Codes) -> Tensor:
    return signed.view(torch.uint8) + codes.default_zero  # which wraps around


def _for_each_group(layer: SavedLayer, part: str, dtypes: Sequence[torch.dtype], group_size: int) -> Tensor:
    """Returns a tensor as [outputs, groups]. With the strategy `tensor`, the file has only one value."""
    shapes: list[tuple[int, ...]] = [(layer.outputs, ceil(layer.inputs / group_size))]
    if group_size == layer.inputs:
        shapes += [(1,), ()]
    return layer.tensor(part, dtypes, *shapes).expand(shapes[0])


def _zero_points(layer: SavedLayer, codes: Codes, group_size: int) -> Tensor:
    saved = layer.find("weight_zero_point")
    if saved is None or saved.dtype is not torch.int32:
        return _unsigned(_for_each_group(layer, "weight_zero_point", [torch.int8], group_size), codes)
    shape = (words_for(layer.outputs, codes), ceil(layer.inputs / group_size))
    words = layer.tensor("weight_zero_point", [torch.int32], shape)
    return unpack_codes(as_bytes(words.T), codes)[:, : layer.outputs].T


def _group_of_input(layer: SavedLayer) -> Tensor | None:
    """Returns the groups of `actorder: group`. They are all -1, and unused, if calibration has not set them."""
    saved = layer.find("weight_g_idx")
    if saved is None or bool((saved == -1).all()):
        return None
    return layer.tensor("weight_g_idx", [torch.int32, torch.int64], (layer.inputs,))
