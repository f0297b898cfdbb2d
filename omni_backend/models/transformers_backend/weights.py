"""Gives a checkpoint's tensors by the names that they have in transformers' module.

Many published checkpoints have older names, or another layout, which transformers converts as it loads them. This file
applies the same conversions, to one tensor at a time.
"""

import copy
import re
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    build_glob_alternation,
    dot_natural_key,
    rename_source_key,
)
from transformers.pytorch_utils import Conv1D

from omni_backend.errors import StartError
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import SavedMLP
from omni_backend.layers.moe import read_experts
from omni_backend.layers.saved import SavedLinear
from omni_backend.loading.weights import Weights
from omni_backend.models.transformers_backend.library import join
from omni_backend.sharing.origin import derive, with_origin

# A quantized layer has one of these tensors in place of its weight.
_PACKED_WEIGHTS = (".qweight", ".weight_packed")


class _Conversion:
    """Holds the saved tensors from which one of transformers' converters makes some of the module's."""

    def __init__(self, converter: WeightConverter, target: str) -> None:
        self.converter = converter
        self.target = target  # the first tensor that it makes
        self.sources: dict[str, list[str]] = {pattern: [] for pattern in converter.source_patterns}

    @property
    def targets(self) -> list[str]:
        first, *_ = patterns = self.converter.target_patterns
        return [self.target.replace(first, pattern) for pattern in patterns]

    @property
    def only_stacks_experts(self) -> bool:
        kinds = [type(operation) for operation in self.converter.operations]
        return kinds in ([MergeModulelist], [MergeModulelist, Concatenate])

    def run(self, weights: Weights, module: Any) -> dict[str, Any]:
        converter = copy.deepcopy(self.converter)
        for pattern, names in self.sources.items():
            for name in names:
                load: Any = partial(_unquantized, weights, name)
                converter.add_tensor(self.target, name, pattern, load)
        return converter.convert(self.target, model=module, config=module.config)


def _unquantized(weights: Weights, name: str) -> Tensor:
    """Returns a tensor whose layout has to change. A weight in 8 bits would lose its scales on the way."""
    if not weights.has(name) or weights.tensor(name).itemsize == 1:
        raise StartError(f"model: {name} is quantized, and transformers' module needs it in another layout")
    return weights.tensor(name)


class LibraryWeights:
    """Implements `SavedTensors` for the module's names. Adapters know a layer by the module's name too."""

    def __init__(self, weights: Weights, module: Any, converts: bool = True) -> None:
        """Without `converts`, the tensors already have the module's names and layout."""
        self._weights = weights
        self._module = module
        self._converted_origin = derive(weights.origin, type(module), module.config.to_json_string())
        self._own_names = dict.fromkeys(module.state_dict(), True)
        self._transposed = {name for name, layer in module.named_modules() if isinstance(layer, Conv1D)}
        self._tied: dict[str, str] = module.get_expanded_tied_weights_keys(all_submodels=True)
        transforms = get_model_conversion_mapping(module) if converts else []
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._saved_names: dict[str, str] = {}  # of the tensors that are only renamed
        self._conversions: dict[str, _Conversion] = {}
        for saved_name in sorted(map(_as_weight, weights.names), key=dot_natural_key):
            self._add(saved_name)

    def _add(self, saved_name: str) -> None:
        name, pattern = self._rename(saved_name)
        if pattern is None:
            self._saved_names[name] = saved_name
            return
        if name not in self._conversions:
            converter = next(each for each in self._converters if pattern in each.source_patterns)
            conversion = _Conversion(converter, name)
            self._conversions |= dict.fromkeys([name, *conversion.targets], conversion)
        self._conversions[name].sources.setdefault(pattern, []).append(saved_name)

    def _rename(self, saved_name: str) -> tuple[str, str | None]:
        """Returns the module's name for a saved tensor, and the pattern of the converter that takes it, if one does."""
        prefix = self._module.base_model_prefix
        name, pattern = rename_source_key(saved_name, self._renamings, self._converters, prefix, self._own_names)
        if name not in self._own_names and saved_name in self._own_names:
            return saved_name, None
        return name, pattern

    def own_name(self, layer: str) -> str:
        """Returns the module's name for a layer that an adapter names, perhaps as an older transformers did."""
        if f"{layer}.weight" in self._own_names:
            return layer
        name, pattern = self._rename(f"{layer}.weight")
        return layer if pattern else name.removesuffix(".weight")

    def source_of(self, name: str) -> str:
        """Returns the tensor that gives `name` its values. Of tied tensors, a checkpoint may have saved any one."""
        if self._is_saved(name):
            return name
        source = self._tied.get(name, name)
        group = [source, *(target for target, other in self._tied.items() if other == source)]
        return next(filter(self._is_saved, group), source)

    def _is_saved(self, name: str) -> bool:
        return name in self._saved_names or name in self._conversions

    def has(self, name: str) -> bool:
        return self._is_saved(self.source_of(name))

    def layer_key(self, name: str) -> str:
        return name

    def tensor(self, name: str, *sizes: int) -> Tensor:
        name = self.source_of(name)
        if name not in self._conversions:
            return self._weights.tensor(self._saved_names.get(name, name), *sizes)
        converted = self._conversions[name].run(self._weights, self._module)[name]
        tensor = converted[0] if isinstance(converted, list) else converted
        return with_origin(tensor, derive(self._converted_origin, name))

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> SavedLinear:
        weight_name = self.source_of(f"{name}.weight")
        saved_name = self._saved_names.get(weight_name, weight_name)
        if weight_name in self._conversions:
            saved = SavedLinear.of(name, self.tensor(weight_name))
        elif name in self._transposed and self._weights.has(saved_name):
            saved = SavedLinear.of(name, _unquantized(self._weights, saved_name).T)
        else:
            saved = self._weights.linear(saved_name.removesuffix(".weight"), outputs, inputs)
        saved_bias = self.tensor(f"{name}.bias", outputs) if bias else None
        return replace(saved, source=replace(saved.source, layer=name), bias=saved_bias)

    def fused_linears(self, name: str, weights: Tensor, transposed: bool) -> list[SavedLinear]:
        return self._weights.fused_linears(self._saved_names.get(name, name), weights, transposed)

    def experts(self, loader: LayerLoader, count: int, hidden_size: int, inner_size: int) -> list[SavedMLP]:
        """Reads the experts that `loader` points to. If they are saved one by one, they may be quantized."""
        stacked: list[list[str]] = []  # the saved names of all gate, all up and all down projections
        for name in ("gate_up_proj", "down_proj"):
            conversion = self._conversions.get(loader.name(name))
            if conversion and conversion.only_stacks_experts:
                stacked += conversion.sources.values()
        if [len(names) for names in stacked] != [count] * 3:
            return read_experts(loader, count, hidden_size, inner_size)
        saved = replace(loader, weights=self._weights, prefix="")
        experts = []
        for names in zip(*stacked, strict=True):
            gate, up, down = (name.removesuffix(".weight") for name in names)
            expert = SavedMLP(
                gate=saved.linear(gate, inner_size, hidden_size),
                up=saved.linear(up, inner_size, hidden_size),
                down=saved.linear(down, hidden_size, inner_size),
            )
            experts.append(expert)
        return experts


def _as_weight(saved_name: str) -> str:
    """Returns the name that a quantized layer's weight would have. The conversions know only that name."""
    if saved_name.endswith(_PACKED_WEIGHTS):
        return saved_name.rpartition(".")[0] + ".weight"
    return saved_name


def float32_pattern(module: Any, dtype: torch.dtype) -> re.Pattern[str] | None:
    """Returns a pattern that finds the parameters which transformers keeps in float32 in a model of 16 bits."""
    names = module._get_dtype_plan(dtype)
    return build_glob_alternation(list(names))[0] if names else None


def load_own_tensors(layer: nn.Module, loader: LayerLoader, float32_names: re.Pattern[str] | None) -> None:
    """Gives a module that stays transformers' own its parameters and buffers, apart from its submodules'.

    `loader` points to the module. The parameters that the pattern `float32_names` finds are kept in float32.
    """
    for name, parameter in list(layer.named_parameters(recurse=False)):
        if isinstance(layer, nn.Linear) and name == "weight":
            saved = loader.linear("", *parameter.shape).dequantized().weight
        else:
            saved = loader.tensor(name, *parameter.shape)
        if saved.itemsize == 1 and parameter.itemsize > 1:
            raise StartError(f"model: {loader.name(name)} is quantized, and only linear layers can be")
        stays_float32 = float32_names and float32_names.search(join(loader.prefix, name))
        placed = loader.place(saved, torch.float32 if stays_float32 else parameter.dtype)
        setattr(layer, name, nn.Parameter(placed, requires_grad=False))
    for name, buffer in list(layer.named_buffers(recurse=False)):
        is_saved = name not in layer._non_persistent_buffers_set and loader.has(name)
        setattr(layer, name, loader.place(loader.tensor(name, *buffer.shape) if is_saved else buffer, buffer.dtype))
