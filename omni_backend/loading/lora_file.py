"""Reads one safetensors file of a LoRA adapter: groups its tensors by layer, and works out their scale.

Every tensor of the file is either used or refused.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from omni_backend.errors import shown
from omni_backend.layers.lora.update import LayerUpdate, Lora
from omni_backend.loading.checkpoint import Checkpoint, first_line

Options = Mapping[str, Any]  # the fields of peft's LoraConfig

# A matrix is LAYER.lora_A.weight, LAYER.lora_down.weight, LAYER.lora.down.weight, LAYER.lora_linear_layer.down.weight
# or LAYER.down.weight, and likewise with B or up. A raw state dict of peft's has the adapter's name before `weight`.
_MATRIX = re.compile(
    r"(?P<layer>.+?)\.(?:lora_(?P<letter>A|B)|(?:lora_|lora\.|lora_linear_layer\.)?(?P<word>down|up))"
    r"(?:\.[\w-]+)?\.weight"
)
_ROLES = {"A": "down", "B": "up", "down": "down", "up": "up"}
# The other tensors of a layer, by the ends of their keys. ComfyUI saves a norm's changes as w_norm and b_norm.
_OTHER_ROLES = {
    r"\.alpha$": "alpha",
    r"\.(diff|w_norm)$": "weight",
    r"\.(diff_b|b_norm)$": "bias",
    r"\.lora_B(\.[\w-]+)?\.bias$": "up_bias",  # with peft's lora_bias
}
_UNSUPPORTED = {
    r"\.dora_scale$|\.lora_magnitude_vector": "belongs to DoRA",
    r"\.lokr_": "belongs to LoKr",
    r"\.hada_": "belongs to LoHa",
    r"^bundle_emb\.": "is a trained embedding",
}
_DIFFUSERS_OPTIONS = "lora_adapter_metadata"  # in the file's header

# These choose the layers and tensors, set the scale, or matter only in training. Any other changes the arithmetic.
_HARMLESS_OPTIONS = {
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",  # says that the model's own weight is saved transposed, as GPT-2's are
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_bias",
    "lora_dropout",
    "megatron_core",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "target_modules",
    "task_type",
    "use_rslora",
}
# The other initialisations, such as PiSSA, also change the model's own weights.
_HARMLESS_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


@dataclass(frozen=True)
class SavedLora:
    """Holds one layer's tensors as they were saved."""

    lora: Lora | None = None  # not yet scaled
    alpha: float | None = None
    up_bias: Tensor | None = None  # is scaled like `up`
    weight: Tensor | None = None  # this and the next are added as they are
    bias: Tensor | None = None

    def scaled(self, layer: str, options: Options) -> LayerUpdate:
        """Multiplies `up` by alpha / rank. The layer's own alpha comes first, then peft's options, then the rank."""
        weight = _copied(self.weight)
        bias = _copied(self.bias)
        if self.lora is None:
            return LayerUpdate(weight=weight, bias=bias)
        rank = len(self.lora.down)
        if self.alpha is not None:
            scale = self.alpha / rank
        elif options:
            scale = _peft_scale(options, layer, rank)
        else:
            scale = 1.0
        if self.up_bias is not None:
            bias = self.up_bias.float() * scale
        lora = Lora(self.lora.down.to(torch.float32, copy=True), self.lora.up.float() * scale)
        return LayerUpdate(lora, weight, bias)


def _copied(tensor: Tensor | None) -> Tensor | None:
    """Copies a tensor out of the mapped file, which may be overwritten later."""
    return None if tensor is None else tensor.to(torch.float32, copy=True)


def read_lora_file(path: Path) -> tuple[dict[str, SavedLora], Options]:
    """Returns the layers by their names in the file, and the options that diffusers saves in its header."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            header = file.metadata() or {}
    except SafetensorError as error:
        raise ValueError(f"its file cannot be read ({first_line(error)}); only safetensors are read") from None
    options = json.loads(header.get(_DIFFUSERS_OPTIONS, "{}"))
    if not isinstance(options, dict):
        raise ValueError(f"its {_DIFFUSERS_OPTIONS} is not a JSON object")
    return pair_tensors(tensors), options


def pair_tensors(tensors: Mapping[str, Tensor]) -> dict[str, SavedLora]:
    """Groups a state dict's tensors by layer."""
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        layer, role = _parse_key(key)
        if role in layers[layer]:
            raise ValueError(f"it has two {role} tensors for {shown(layer)}")
        layers[layer][role] = tensor
    if not layers:
        raise ValueError("it has no weights")
    return {layer: _paired(layer, own) for layer, own in layers.items()}


def read_peft_config(path: Path) -> Options:
    config = Checkpoint(path.parent).read_json(path.name)
    if config.get("peft_type") != "LORA":
        raise ValueError(f"its peft_type is {shown(config.get('peft_type'))}, and not LORA")
    check_options(config)
    return config


def check_options(options: Options) -> None:
    """Refuses the options under which an adapter is not just a product of two matrices."""
    for key, value in options.items():
        if value and key not in _HARMLESS_OPTIONS and value not in _HARMLESS_VALUES.get(key, ()):
            raise ValueError(f"its option {shown(key)} is not supported with the value {shown(value)}")


def check_update(layer: str, update: LayerUpdate, shape: torch.Size, max_rank: int | None) -> None:
    """Refuses an adapter that does not fit a layer whose weight has this shape."""
    expected = []
    if update.lora:
        rank = len(update.lora.down)
        expected.append((update.lora.down, (rank, *shape[1:])))
        expected.append((update.lora.up, (shape[0], rank)))
    if update.weight is not None:
        expected.append((update.weight, tuple(shape)))
    if update.bias is not None:
        expected.append((update.bias, (shape[0],)))
    if any(tensor.shape != sizes for tensor, sizes in expected):
        raise ValueError(f"it is for a model of other sizes, as {layer} shows")
    if update.lora and max_rank is not None and rank > max_rank:
        raise ValueError(f"it has the rank {rank}, and max_lora_rank is {max_rank}")
    if not all(tensor.isfinite().all() for tensor, _ in expected):  # they would reach every request of a batch
        raise ValueError(f"its weights for {layer} are not finite")


def _parse_key(key: str) -> tuple[str, str]:
    """Returns the layer's name, and which of its tensors this is."""
    for ending, role in _OTHER_ROLES.items():
        if match := re.search(ending, key):
            return key[: match.start()], role
    if match := _MATRIX.fullmatch(key):
        return match["layer"], _ROLES[match["letter"] or match["word"]]
    for pattern, cause in _UNSUPPORTED.items():
        if re.search(pattern, key):
            raise ValueError(f"it has {shown(key)}, which {cause}; only a plain LoRA is supported")
    raise ValueError(f"it has {shown(key)}, which is not part of a plain LoRA")


def _paired(layer: str, tensors: Mapping[str, Tensor]) -> SavedLora:
    for role in ("weight", "bias", "up_bias"):
        if role in tensors and not tensors[role].is_floating_point():
            raise ValueError(f"its change to {shown(layer)} is not made of floating-point numbers")
    if "bias" in tensors and "up_bias" in tensors:
        raise ValueError(f"it changes the bias of {shown(layer)} twice")
    if tensors.keys() <= {"weight", "bias"}:
        return SavedLora(weight=tensors.get("weight"), bias=tensors.get("bias"))
    for role in ("down", "up"):
        if role not in tensors:
            raise ValueError(f"it lacks the {role} matrix of {shown(layer)}")
        matrix = tensors[role]
        if matrix.ndim < 2 or not matrix.numel() or not matrix.is_floating_point():
            raise ValueError(f"its {role} matrix of {shown(layer)} is not a matrix of floating-point numbers")
    alpha = tensors.get("alpha")
    if alpha is not None and (alpha.numel() != 1 or not math.isfinite(alpha.item())):
        raise ValueError(f"its alpha of {shown(layer)} is not one finite number")
    return SavedLora(
        lora=Lora(tensors["down"], tensors["up"].flatten(1)),  # a convolution's `up` has a kernel of one pixel
        alpha=None if alpha is None else float(alpha.item()),
        up_bias=tensors.get("up_bias"),
        weight=tensors.get("weight"),
        bias=tensors.get("bias"),
    )


def _peft_scale(options: Options, layer: str, saved_rank: int) -> float:
    rank = _option_for(layer, options, patterns="rank_pattern", default="r")
    if rank != saved_rank:
        raise ValueError(f"its config has the rank {rank} for {layer}, and its weights {saved_rank}")
    alpha = _option_for(layer, options, patterns="alpha_pattern", default="lora_alpha")
    if options.get("use_rslora"):
        return alpha / math.sqrt(rank)
    return alpha / rank


def _option_for(layer: str, options: Options, patterns: str, default: str) -> float:
    """Returns the value of the first pattern that matches the end of the layer's name, as peft does."""
    by_pattern = options.get(patterns) or {}
    if not isinstance(by_pattern, dict):
        raise ValueError(f"its {patterns} is {shown(by_pattern)}, and not a JSON object")
    matching = (value for pattern, value in by_pattern.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    value = next(matching, options.get(default))
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"its {default} is {shown(value)}, and not a number")
    return value
