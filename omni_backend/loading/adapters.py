"""LoRA adapters in peft's format."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from safetensors.torch import load_file
from torch import Tensor

from omni_backend.errors import StartError, shown
from omni_backend.host.adapter_files import PEFT_FILE
from omni_backend.layers.linear import Lora
from omni_backend.loading.checkpoint import Checkpoint

# What only chose the layers, or matters only in training. Any other option that is set changes the arithmetic.
_HARMLESS = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("inference_mode", "lora_dropout", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("r", "lora_alpha", "alpha_pattern", "rank_pattern", "use_rslora", "megatron_core", "qalora_group_size"),
}
_PLAIN = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def read_adapters(
    adapters: Mapping[str, Checkpoint],
    adaptable: str,
    weight_of: Callable[[str], Tensor | None],
    max_rank: float = math.inf,
) -> dict[str, dict[str, Lora]]:
    """For each linear layer, by its name, what each adapter adds. `adaptable` matches the names that may have one."""
    found: dict[str, dict[str, Lora]] = defaultdict(dict)
    for name, adapter in adapters.items():
        try:
            for layer, lora in read_peft(adapter).items():
                if not re.fullmatch(adaptable, layer) or (weight := weight_of(f"{layer}.weight")) is None:
                    raise ValueError(
                        f"it changes {shown(layer)}; only a block's attention and dense MLP can be adapted"
                    )
                check_lora(layer, lora, weight, max_rank)
                found[layer][name] = lora
        except Exception as error:  # safetensors' errors have no base class of their own
            raise StartError(f"lora_modules.{name}: {str(error).removeprefix('model: ')}") from None
    return dict(found)


def check_lora(layer: str, lora: Lora, weight: Tensor, max_rank: float) -> None:
    if (len(lora.up), *lora.down.shape[1:]) != weight.shape or (len(lora.down),) != lora.up.shape[1:]:
        raise ValueError(f"it is for a model of other sizes, as {layer} shows")
    if len(lora.down) > max_rank:
        raise ValueError(f"it has the rank {len(lora.down)}, and max_lora_rank is {max_rank}")
    if not (lora.down.isfinite().all() and lora.up.isfinite().all()):  # they would reach every request
        raise ValueError(f"its weights for {layer} are not finite")


def read_peft(adapter: Checkpoint) -> dict[str, Lora]:
    config = adapter.read_json("adapter_config.json")
    if config.get("peft_type") != "LORA":
        raise ValueError(f"its peft_type is {shown(config.get('peft_type'))}, and not LORA")
    for key, value in config.items():
        if value and key not in _HARMLESS and value not in _PLAIN.get(key, ()):
            raise ValueError(f"its option {shown(key)} is not supported")
    if not (adapter.folder / PEFT_FILE).is_file():
        raise ValueError(f"{adapter.folder} has no {PEFT_FILE}")
    tensors, loras = load_file(adapter.folder / PEFT_FILE), {}
    for key, down in tensors.items():
        match = re.fullmatch(r"(base_model\.model\.(.+)\.lora_)([AB])\.weight", key)
        if not match or not all(f"{match[1]}{half}.weight" in tensors for half in "AB"):
            raise ValueError(f"it has {shown(key)}, which is not half of a linear layer's adapter")
        if match[3] == "A":
            layer = match[2]
            scale = peft_scale(config, layer, len(down))
            loras[layer] = Lora(down.float(), tensors[f"{match[1]}B.weight"].float() * scale)
    if not loras:
        raise ValueError("it has no weights")
    return loras


def check_start(options: Mapping[str, object]) -> None:
    """Of the options in a diffusers file, which start with a part's name or with none."""
    for key, value in options.items():
        if key.endswith("init_lora_weights") and value not in (False, *_PLAIN["init_lora_weights"]):
            raise ValueError(f"it began with {shown(value)}, which changes the model's own weights")


def peft_scale(config: Mapping[str, object], layer: str, found_rank: int) -> float:
    if (rank := _value(config, "rank_pattern", "r", layer)) != found_rank:
        raise ValueError(f"its config has the rank {rank} for {layer}, and its weights {found_rank}")
    return _value(config, "alpha_pattern", "lora_alpha", layer) / (rank**0.5 if config.get("use_rslora") else rank)


def _value(config: Mapping[str, object], patterns: str, default: str, layer: str) -> float:
    special = config.get(patterns) or {}
    assert isinstance(special, dict)
    value = next((v for key, v in special.items() if re.fullmatch(rf"(.*\.)?({key})", layer)), config.get(default))
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"its {default} is {shown(value)}, and not a number")
    return value
