"""Reads a diffusion pipeline's LoRA adapter, whichever trainer saved it.

`read_layers` works out each saved layer's scale and its part of the pipeline. `match_layers` then finds its module.
diffusers' converters are not used for this, since they leave out some layers, and the alphas of others.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

import torch
from diffusers.models.normalization import AdaLayerNormContinuous, RMSNorm
from torch import Tensor, nn

from omni_backend.errors import shown
from omni_backend.host.adapter_files import PART, PEFT_CONFIG, SECOND_FILE, files_of
from omni_backend.layers.lora.update import LayerUpdate, Lora, Updates
from omni_backend.loading.adapters import AdapterFiles
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.lora_file import Options, check_options, check_update, read_lora_file, read_peft_config
from omni_backend.loading.trainer_names import trainer_names
from omni_backend.loading.weights import layer_key

Adaptable: TypeAlias = nn.Linear | nn.Conv2d | nn.Conv3d | nn.LayerNorm | nn.GroupNorm | nn.RMSNorm | RMSNorm
Match = Callable[[list["SavedLayer"], Mapping[str, nn.Module], int | None], dict[nn.Module, LayerUpdate]]

_ADAPTABLE_PARTS = ("transformer", "transformer_2", "text_encoder", "text_encoder_2")
# The prefixes of trainers' keys, with the parts that each may mean. The first part that the pipeline has is taken.
# With no parts, a prefix means the file's own part, which is usually the denoiser.
_PREFIXES: dict[str, tuple[str, ...]] = {
    r"lora_te1?_|text_encoders\.(?!clip_g\.|t5xxl\.)\w+\.transformer\.": ("text_encoder",),
    r"lora_te2_|text_encoders\.clip_g\.transformer\.": ("text_encoder_2",),
    r"lora_te3_|text_encoders\.t5xxl\.transformer\.": ("text_encoder_3", "text_encoder_2", "text_encoder"),
    r"pipe\.dit2\.": ("transformer_2",),
    r"(lora_unet|lora_transformer|lycoris)_+|(transformer|unet|pipe\.dit|(model\.)?diffusion_model)\.": (),
}
_WRAPPERS = re.compile(r"base_model\.model\.|_orig_mod\.")  # of peft and of torch.compile
# Which of these a text encoder's layers lie under depends on the class and on the release of transformers.
_TEXT_MODEL = re.compile(r"^(text_model_|language_model_|model_)+")
# Before it used peft, diffusers saved attention's adapters as PROCESSOR.to_q_lora.
_PROCESSOR = re.compile(r"(?:processor_)?to_(q|k|v|out)_lora$")


class UnknownLayerError(ValueError):
    """An adapter changes a layer that the model does not have under that name."""


@dataclass(frozen=True)
class SavedLayer:
    key: str  # its name in the file
    part: str  # of the pipeline
    name: str  # its name within that part
    update: LayerUpdate


def adaptable_parts(model_index: Mapping[str, Any]) -> list[str]:
    """Returns the transformers and text encoders that a diffusion transformer's pipeline has."""
    return [part for part in _ADAPTABLE_PARTS if any(model_index.get(part) or ())]


def diffusion_adapters(
    checkpoint: Checkpoint,
    parts: Collection[str],
    models: Mapping[str, nn.Module],
    block_lists: Collection[str] = (),
    match: Match | None = None,
) -> AdapterFiles:
    """Describes the adapters of a diffusers pipeline that has these `parts`, of which this stage has `models`.

    `block_lists` names the transformers' children that run as our own layers. Their modules in `models` need no
    weights, and serve only to find the layer that an adapter means.
    """
    keys = {}
    library_layers = {}
    for part, model in models.items():
        for name, module in model.named_modules():
            keys[module] = layer_key(part, name)
            is_ours = part.startswith("transformer") and name.partition(".")[0] in block_lists
            if not is_ours:
                library_layers[keys[module]] = module

    def read(path: Path, max_rank: int | None) -> Updates:
        updates = (match or match_layers)(read_layers(path, parts), models, max_rank)
        return {keys[module]: update for module, update in updates.items()}

    return AdapterFiles(checkpoint, read, lambda key: True, library_layers, has_all_layers=True)


def read_layers(place: Path, parts: Collection[str]) -> list[SavedLayer]:
    """Reads the adapter in a file or a folder, for a pipeline that has these parts."""
    files = files_of(place)
    layers = []
    for name, path in files.items():
        if not name.endswith(".safetensors"):
            continue
        own_part = _part_of_file(name, parts)
        saved_layers, header_options = read_lora_file(path)
        config = files.get(str(PurePosixPath(name).with_name(PEFT_CONFIG)))
        if config and name != SECOND_FILE:
            options = {own_part: read_peft_config(config)}
        else:
            options = _options_by_part(header_options, own_part, parts)
        for key, saved in saved_layers.items():
            part, layer = split_part(key, own_part, parts)
            if part not in parts:
                raise ValueError(f"it changes {shown(part)}, and only {', '.join(parts)} can be adapted")
            update = saved.scaled(layer, options.get(part, {}))
            layers.append(SavedLayer(key=key, part=part, name=layer, update=update))
    return layers


def match_layers(
    layers: Iterable[SavedLayer], models: Mapping[str, nn.Module], max_rank: int | None = None
) -> dict[nn.Module, LayerUpdate]:
    """Returns what an adapter adds to each module of `models`. The stage that has another part matches its layers."""
    indexes = {part: _LayerIndex(part, model) for part, model in models.items()}
    updates: dict[nn.Module, LayerUpdate] = {}
    for layer in layers:
        if layer.part not in indexes:
            continue
        for module, update in indexes[layer.part].match(layer).items():
            if module in updates:
                raise ValueError(f"it changes one layer twice, the second time as {shown(layer.key)}")
            check_update(layer.key, update, _shape_of(module), max_rank)
            updates[module] = update
    return updates


def denoiser_of(parts: Collection[str]) -> str:
    return "unet" if "unet" in parts else "transformer"


def split_part(key: str, own_part: str, parts: Collection[str]) -> tuple[str, str]:
    """Splits a key into its part of the pipeline and the rest. A key that names no part is for `own_part`."""
    key = _WRAPPERS.sub("", key)
    for prefix, candidates in _PREFIXES.items():
        if match := re.match(prefix, key):
            present = [part for part in candidates if part in parts]
            part = (present or candidates or [own_part])[0]
            return part, key[match.end() :]
    first, _, rest = key.partition(".")
    if first in parts or re.fullmatch(PART, first):
        return first, rest
    return own_part, key


def _part_of_file(name: str, parts: Collection[str]) -> str:
    if name == SECOND_FILE:
        return "transformer_2"
    return PurePosixPath(name).parent.name or denoiser_of(parts)


def _options_by_part(saved: Options, own_part: str, parts: Collection[str]) -> dict[str, Options]:
    """Groups the options in a diffusers file, whose names have the same prefixes as its tensors."""
    grouped: dict[str, dict[str, object]] = {}
    for key, value in saved.items():
        part, option = split_part(key, own_part, parts)
        grouped.setdefault(part, {})[option] = value
    for options in grouped.values():
        check_options(options)
    return dict(grouped)


class _LayerIndex:
    """Finds a model's layers by any of their names. Dots and underscores count as the same, as kohya has no dots."""

    def __init__(self, part: str, model: nn.Module) -> None:
        self._part = part
        self._is_text_encoder = part.startswith("text_encoder")
        layers = {name: module for name, module in model.named_modules() if _is_adaptable(module)}
        self._own = {self._normalized(name): module for name, module in layers.items()}
        self._renamed: dict[str, list[Adaptable]] = {}
        for saved, names in trainer_names(model).items():
            if all(name in layers for name in names):
                self._renamed[self._normalized(saved)] = [layers[name] for name in names]
        # This norm's layer gives a scale and then a shift. In the original models, the shift comes first.
        self._swapped = {module.linear for module in model.modules() if isinstance(module, AdaLayerNormContinuous)}

    def match(self, layer: SavedLayer) -> dict[Adaptable, LayerUpdate]:
        name = self._normalized(layer.name)
        if name in self._own:
            module = self._own[name]
            return {module: _shaped_for(module, layer.update)}
        if name not in self._renamed:
            raise UnknownLayerError(
                f"it changes {shown(layer.key)}, which is no linear layer, convolution or norm "
                f"of this model's {self._part}"
            )
        # The original code may have one fused layer where diffusers has several.
        modules = self._renamed[name]
        sizes = [_shape_of(module)[0] for module in modules]
        if not _has_outputs(layer.update, sum(sizes)):
            raise ValueError(f"it is for a model of other sizes, as {layer.key} shows")
        updates = {}
        for module, outputs in zip(modules, torch.arange(sum(sizes)).split(sizes), strict=True):
            if module in self._swapped:
                outputs = outputs.roll(len(outputs) // 2)
            updates[module] = _shaped_for(module, _select_outputs(layer.update, outputs))
        return updates

    def _normalized(self, name: str) -> str:
        name = name.replace(".", "_")
        if self._is_text_encoder:
            return _PROCESSOR.sub(r"\1_proj", _TEXT_MODEL.sub("", name))
        return _PROCESSOR.sub(lambda match: "to_out_0" if match[1] == "out" else f"to_{match[1]}", name)


def _is_adaptable(module: nn.Module) -> bool:
    return isinstance(module, Adaptable) and module.weight is not None and getattr(module, "groups", 1) == 1


def _shape_of(module: Adaptable) -> torch.Size:
    assert module.weight is not None
    return module.weight.shape


def _has_outputs(update: LayerUpdate, outputs: int) -> bool:
    if update.lora and update.lora.up.shape != (outputs, len(update.lora.down)):
        return False
    return all(tensor is None or tensor.shape[:1] == (outputs,) for tensor in (update.weight, update.bias))


def _select_outputs(update: LayerUpdate, outputs: Tensor) -> LayerUpdate:
    return LayerUpdate(
        lora=update.lora and _without_unused_ranks(Lora(update.lora.down, update.lora.up[outputs])),
        weight=None if update.weight is None else update.weight[outputs],
        bias=None if update.bias is None else update.bias[outputs],
    )


def _shaped_for(module: Adaptable, update: LayerUpdate) -> LayerUpdate:
    """Gives `down` the layer's shape. One code base has a linear layer where another has a 1x1 convolution."""
    if update.lora is None:
        return update
    down = update.lora.down
    shape = _shape_of(module)
    if down.shape[1:].numel() != shape[1:].numel() or 2 not in (down.ndim, len(shape)):
        return update
    return replace(update, lora=Lora(down.reshape(len(down), *shape[1:]), update.lora.up))


def _without_unused_ranks(lora: Lora) -> Lora:
    """Drops the ranks that add nothing. Trainers fuse separate q, k and v adapters by padding each with zeros."""
    used = lora.up.any(dim=0)
    if used.all() or not used.any():
        return lora
    return Lora(lora.down[used], lora.up[:, used])
