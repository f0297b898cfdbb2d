"""Reads a checkpoint's weights. Only the tensors that a model asks for are read, and a missing one is an error.

With `load_format: dummy`, the weights are random instead.
"""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from math import ceil, prod
from pathlib import Path
from typing import TypeVar

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor, nn

from omni_backend.errors import StartError, shown
from omni_backend.layers.saved import WEIGHT_NAMES, SavedLinear, SavedWeight
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.fp8 import SCALE_NAMES, Fp8Format
from omni_backend.loading.quantized import read_formats
from omni_backend.loading.quantized.base import IntegerFormat, SavedLayer
from omni_backend.loading.quantized.config import find_quantization_config
from omni_backend.loading.variants import DIFFUSERS as DIFFUSERS
from omni_backend.loading.variants import index_names, variant_of
from omni_backend.ops.device import Placement
from omni_backend.ops.fp8 import FP8, Scale
from omni_backend.ops.grouped import GroupedMatrix, random_matrix
from omni_backend.sharing.origin import Origin, derive, origin_of_files, with_origin
from omni_backend.sharing.store import place

M = TypeVar("M", bound=nn.Module)
State = dict[str, Tensor]


def layer_key(part: str, name: str) -> str:
    """Returns the key under which adapters refer to a layer. `part` is a pipeline's component, such as "vae"."""
    return f"{part}/{name}" if part else name


def lacks(folder: Path, missing: list[str]) -> StartError:
    return StartError(f"model: {folder} lacks {len(missing)} of its weights, such as {missing[0]}")


def refuse_quantized(folder: Path) -> None:
    if find_quantization_config(folder):
        raise StartError("model: quantized checkpoints are not supported here; use the unquantized one")


def _with_scale(linear: SavedLinear, read_scale: Callable[[], Scale]) -> SavedLinear:
    return linear.changed(lambda saved: replace(saved, scale=read_scale()), "scaled")


class Weights(ABC):
    """Gives a model its tensors by name.

    The tensors are memory-mapped, and take no memory until they are copied. So a rank pays only for its own shard.

    The arguments `sizes` and `expected` say what the model's config implies. Only dummy weights use them.
    """

    def __init__(self, origin: Origin) -> None:
        self.origin = origin  # of all the tensors together
        self.names: list[str] = []
        self.fp8: Fp8Format | None = None
        self.integers: IntegerFormat | None = None
        self._grouped_shapes: dict[str, torch.Size] = {}  # of the layers with integer weights that have been read
        self.part = ""  # the folder within the checkpoint

    @abstractmethod
    def tensor(self, name: str, *sizes: int) -> Tensor: ...

    @abstractmethod
    def optional(self, name: str, *sizes: int, expected: bool = True) -> Tensor | None: ...

    @abstractmethod
    def module(
        self,
        build: Callable[[], M],
        prefix: str = "",
        aliases: Mapping[str, str] | None = None,
        convert: Callable[[State], State] | None = None,
    ) -> M:
        """Builds a module of transformers or diffusers, whose parameters are the memory-mapped weights.

        The caller can delete the submodules that it does not need, and then call `placed` to copy the rest to the
        device.

        `aliases` maps a name in the module's state dict to the saved tensor to use if that name is not saved, as with
        tied embeddings. `convert` turns all of the checkpoint's tensors into the module's state dict.
        """

    def layer_key(self, name: str) -> str:
        return layer_key(self.part, name)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> SavedLinear:
        saved_bias = self.tensor(f"{name}.bias", outputs) if bias else None
        layer = SavedLayer(name, outputs, inputs, self.optional)
        read_grouped = self.integers and self._grouped(self.integers, layer)
        if read_grouped:
            self._grouped_shapes[name] = torch.Size([outputs, inputs])
            return SavedLinear.unread(
                self.layer_key(name),
                shape=(outputs, inputs),
                origin=derive(self.origin, name, outputs, inputs),
                read=lambda: SavedWeight.of_grouped(read_grouped()),
                bias=saved_bias,
            )
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        if weight.ndim != 2:
            raise StartError(f"model: {name}.weight has the shape {list(weight.shape)}, and is not a matrix")
        return self.scaled(name, SavedLinear.of(self.layer_key(name), weight, saved_bias))

    def fused_linears(self, name: str, weights: Tensor, transposed: bool) -> list[SavedLinear]:
        """Splits `weights`, the saved tensor `name`, into the experts' layers. Its fp8 scales are laid out alike."""
        linears = [SavedLinear.of(name, weight.T if transposed else weight) for weight in weights]
        if weights.itemsize > 1:
            return linears
        scales = self.optional(f"{name}_scale_inv")
        if not self.fp8 or weights.dtype is not FP8 or scales is None or scales.shape[:1] != weights.shape[:1]:
            raise StartError(f"model: {name} is in {weights.dtype}, and lacks fp8 scales or a quantization_config")
        scaled = []
        for linear, saved in zip(linears, scales, strict=True):
            scale = partial(self.fp8.scale, name, saved.t() if transposed else saved, linear.outputs, linear.inputs)
            scaled.append(_with_scale(linear, scale))
        return scaled

    def _grouped(self, integers: IntegerFormat, layer: SavedLayer) -> Callable[[], GroupedMatrix] | None:
        """Returns a function that reads a layer's weight, or None if that is not in integers."""
        return partial(integers.read, layer) if integers.has(layer) else None

    def scaled(self, name: str, linear: SavedLinear) -> SavedLinear:
        """Adds the layer's scale, if its weight is in fp8."""
        if linear.weight.itemsize > 1:
            return linear
        scale_names = [f"{name}.{each}" for each in SCALE_NAMES if self.has(f"{name}.{each}")]
        if not (self.fp8 and scale_names and linear.weight.dtype is FP8):
            raise StartError(f"model: {name} is in {linear.weight.dtype}, and has no fp8 scale or quantization_config")
        scale = partial(self.fp8.scale, name, self.tensor(scale_names[0]), linear.outputs, linear.inputs)
        return _with_scale(linear, scale)

    def has(self, name: str) -> bool:
        """Tells whether a tensor is saved. For dummy weights it is always False."""
        return self.optional(name, expected=False) is not None

    def has_linear(self, name: str) -> bool:
        """Tells whether a linear layer is saved. A quantized one may have no tensor with the name `weight`."""
        return any(self.has(f"{name}.{part}") for part in WEIGHT_NAMES)

    def weight_shapes(self, pattern: str) -> dict[str, torch.Size]:
        """Returns the shape of the weight of each saved layer whose name matches.

        A file does not give the shape of packed integers, so such a layer is included only once it has been read.
        """
        layers = [name.removesuffix(".weight") for name in self.names if name.endswith(".weight")]
        shapes = {name: self.tensor(f"{name}.weight").shape for name in layers if re.fullmatch(pattern, name)}
        return shapes | {name: shape for name, shape in self._grouped_shapes.items() if re.fullmatch(pattern, name)}

    def prefix_of(self, name: str, prefixes: Sequence[str]) -> str:
        """Returns the first prefix under which the tensor `name` is saved. If there is none, returns `prefixes[0]`."""
        return next((prefix for prefix in prefixes if self.has(f"{prefix}.{name}")), prefixes[0])


class SafetensorsWeights(Weights):
    """Memory-maps the tensors of `{stem}.safetensors` or its variant, or of the shards that its index file lists."""

    def __init__(self, folder: Path, stem: str = "model", variant: str | None = None) -> None:
        self._folder = folder
        variant = variant_of(folder, stem, variant)
        single = f"{stem}.{variant}.safetensors" if variant else f"{stem}.safetensors"
        names = {single}
        index = next((name for name in index_names(stem, variant) if (folder / name).exists()), None)
        if index and not (folder / single).exists():
            names = set(Checkpoint(folder).read_json(index)["weight_map"].values())
        for name in sorted(names):
            if Path(name).is_absolute() or ".." in Path(name).parts or not (folder / name).is_file():
                raise StartError(f"model: {folder} has no file {shown(name)}; only safetensors are read")
        paths = [folder / name for name in sorted(names)]
        origin = origin_of_files(paths)
        self._files: dict[str, safe_open] = {}
        for path in paths:
            file = safe_open(path, "pt")
            self._files |= dict.fromkeys(file.keys(), file)
        if origin_of_files(paths) != origin:
            raise StartError(f"model: the files in {folder} have changed while they were being opened")
        super().__init__(origin)
        self.names = list(self._files)

    def tensor(self, name: str, *sizes: int) -> Tensor:
        if name not in self._files:
            raise lacks(self._folder, [name])
        return with_origin(self._files[name].get_tensor(name), derive(self.origin, name))

    def optional(self, name: str, *sizes: int, expected: bool = True) -> Tensor | None:
        return self.tensor(name) if name in self._files else None

    def module(
        self,
        build: Callable[[], M],
        prefix: str = "",
        aliases: Mapping[str, str] | None = None,
        convert: Callable[[State], State] | None = None,
    ) -> M:
        module = empty_module(build)
        if convert:
            module.load_state_dict(convert({name: self.tensor(name) for name in self.names}), assign=True)
            return module
        names = {own: prefix + own for own in module.state_dict()}
        for own, alias in (aliases or {}).items():
            if own in names and names[own] not in self._files:
                names[own] = alias
        state = self._dequantized_linears(module, prefix)
        names = {own: name for own, name in names.items() if own not in state}
        if missing := sorted(name for name in names.values() if name not in self._files):
            raise lacks(self._folder, missing)
        module.load_state_dict(state | {own: self.tensor(name) for own, name in names.items()}, assign=True)
        return module

    def _dequantized_linears(self, module: nn.Module, prefix: str) -> State:
        """Returns the weights of those of a library's linear layers that the checkpoint has quantized."""
        state = {}
        for own, layer in module.named_modules():
            if isinstance(layer, nn.Linear) and (self.fp8 or self.integers) and self.has_linear(prefix + own):
                saved = self.linear(prefix + own, layer.out_features, layer.in_features)
                state[f"{own}.weight"] = saved.dequantized().weight
        return state


class DummyWeights(Weights):
    """Generates random weights. A name gives the same tensor in every process. On `meta`, tensors have only shapes."""

    def __init__(self, device: torch.device, dtype: torch.dtype, origin: Origin = None) -> None:
        super().__init__(origin)
        self._device = device
        self._dtype = dtype

    def tensor(self, name: str, *sizes: int) -> Tensor:
        return with_origin(self._random(name, sizes), derive(self.origin, name, sizes, self._dtype))

    def _random(self, name: str, sizes: tuple[int, ...]) -> Tensor:
        if prod(sizes) == max(sizes, default=1):  # a bias, or a norm's weight
            return torch.full(sizes, 0.0 if name.endswith("bias") else 1.0, dtype=self._dtype, device=self._device)
        # The rows are overlapping views of one short vector of noise, each shifted by one element. So the tensor takes
        # almost no memory until it is copied, like a memory-mapped one.
        inputs = prod(sizes[1:])
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = (torch.randn(sizes[0] + inputs, generator=generator) / inputs**0.5).to(self._device, self._dtype)
        strides_in_row = [prod(sizes[axis + 1 :]) for axis in range(1, len(sizes))]
        return noise.as_strided(sizes, (1, *strides_in_row))

    def optional(self, name: str, *sizes: int, expected: bool = True) -> Tensor | None:
        return self.tensor(name, *sizes) if expected else None

    def _grouped(self, integers: IntegerFormat, layer: SavedLayer) -> Callable[[], GroupedMatrix] | None:
        form = integers.expected(layer)
        seed = zlib.crc32(layer.name.encode())
        return form and partial(random_matrix, form, (layer.outputs, layer.inputs), self._device, seed)

    def scaled(self, name: str, linear: SavedLinear) -> SavedLinear:
        if not (self.fp8 and self.fp8.covers(name)):
            return linear
        outputs, inputs = linear.shape
        factor = inputs**0.5  # scales the noise back to a standard deviation of about 1, which suits fp8
        width = self.fp8.block[1] if self.fp8.block else inputs
        values = torch.full((outputs, ceil(inputs / width)), 1 / factor, device=self._device)
        return linear.changed(lambda saved: SavedWeight((saved.values * factor).to(FP8), Scale(values, width)), "fp8")

    def module(
        self,
        build: Callable[[], M],
        prefix: str = "",
        aliases: Mapping[str, str] | None = None,
        convert: Callable[[State], State] | None = None,
    ) -> M:
        module = empty_module(build)
        state = {
            name: self.tensor(prefix + name, *x.shape) for name, x in module.named_parameters(remove_duplicate=False)
        }
        # The buffers keep the values from the module's constructor.
        module.load_state_dict(state, assign=True, strict=False)
        return module


def open_weights(
    checkpoint: Checkpoint,
    placement: Placement,
    folder: str = "",
    stem: str = "model",
    accepts_quantized: bool = False,
    own_format: str = "",
) -> Weights:
    """Opens the weights in one of a checkpoint's folders.

    A family passes `accepts_quantized` if it supports checkpoints in fp8 and in integers. It must then read every
    linear layer through `Weights.linear`.

    `own_format` names another `quant_method` of the checkpoint's quantization_config that is accepted. The family
    decodes the tensors of that format itself.
    """
    path = checkpoint.folder / folder
    if not accepts_quantized:
        refuse_quantized(path)
    quantization = find_quantization_config(path)
    fp8_format = None
    integers = None
    if quantization and quantization.get("quant_method") != own_format:
        fp8_format, integers = read_formats(quantization)
    if checkpoint.dummy:
        weights: Weights = DummyWeights(placement.device, placement.dtype, dummy_origin(path / stem))
    else:
        weights = SafetensorsWeights(path, stem, checkpoint.variant)
    if integers:
        integers.check_names(set(weights.names))
    weights.origin = derive(weights.origin, repr(quantization))  # the config says how to read the tensors
    weights.fp8 = fp8_format
    weights.integers = integers
    weights.part = folder
    return weights


def dummy_origin(path: Path) -> Origin:
    return derive("dummy", path)


def placed(
    module: M,
    device: torch.device,
    dtype: torch.dtype | None = None,
    channels_last: bool = False,
    only: Callable[[Tensor], bool] = lambda tensor: True,
) -> M:
    """Copies a module's weights to the device. Without `dtype`, each keeps its own. Tied weights stay tied.

    `channels_last` is the layout for the weights of 2D convolutions. The tensors that `only` rejects are left alone.
    """
    saved_names = module.state_dict().keys()
    copies: dict[Tensor, Tensor] = {}
    for name, layer, attribute, tensor in named_tensors(module):
        if not only(tensor):
            continue
        if tensor not in copies:
            copies[tensor] = _placed_tensor(tensor, device, dtype if name in saved_names else None, channels_last)
        setattr(layer, attribute, copies[tensor])
    return module


def _placed_tensor(tensor: Tensor, device: torch.device, dtype: torch.dtype | None, channels_last: bool) -> Tensor:
    if dtype is None or not tensor.is_floating_point():
        dtype = tensor.dtype
    layout = torch.channels_last if channels_last and tensor.ndim == 4 else torch.contiguous_format
    copy = place(tensor, device, dtype, layout)
    return nn.Parameter(copy, requires_grad=False) if isinstance(tensor, nn.Parameter) else copy


def named_tensors(module: nn.Module) -> list[tuple[str, nn.Module, str, Tensor]]:
    """Returns each parameter's and buffer's whole name, the submodule that has it, its name there, and the tensor."""
    found = []
    for prefix, layer in module.named_modules(remove_duplicate=False):
        parameters = layer.named_parameters(recurse=False, remove_duplicate=False)
        buffers = layer.named_buffers(recurse=False, remove_duplicate=False)
        for attribute, tensor in chain(parameters, buffers):
            found.append((f"{prefix}.{attribute}".removeprefix("."), layer, attribute, tensor))
    return found


def empty_module(build: Callable[[], M]) -> M:
    """Builds a module whose parameters take no memory."""
    with init_empty_weights():
        return build().requires_grad_(False).eval()
