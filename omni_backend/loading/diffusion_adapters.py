"""LoRA adapters of diffusion models, as diffusers, kohya and peft save them. diffusers' converters name the layers."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_peft
from safetensors.torch import load_file
from torch import Tensor

from omni_backend.errors import shown
from omni_backend.host.adapter_files import DIFFUSERS_FILE, SECOND_FILE
from omni_backend.layers.linear import Lora
from omni_backend.loading.adapters import check_start, peft_scale, read_peft
from omni_backend.loading.checkpoint import Checkpoint

PartsLoras = dict[str, dict[str, Lora]]  # by the pipeline's part, and then by the layer
_KNOWN = r"(lora\d?[._](A|B|up|down)(\.\w+)?\.weight|\.alpha)$"
_UP = r"lora\d?[._](B|up)\."


def read_diffusion_adapter(path: Path, loader: Any) -> PartsLoras:
    """`path` is a file or a folder, and `loader` is the class that loads such a model's adapters in diffusers."""
    if (path / "adapter_config.json").is_file():
        return {"transformer": read_peft(Checkpoint(path))}
    if path.is_file():
        return _read_file(path, loader)
    files = {file.name: file for file in path.glob("*.safetensors")}
    second = files.pop(SECOND_FILE, None)
    if len(files) != 1 and DIFFUSERS_FILE not in files:
        raise ValueError(f"{path} has {len(files)} safetensors files; name one")
    found = _read_file(files.get(DIFFUSERS_FILE) or files.popitem()[1], loader)
    return found | ({"transformer_2": _read_file(second, loader)["transformer"]} if second else {})


def _read_file(file: Path, loader: Any) -> PartsLoras:
    if file.suffix != ".safetensors":
        raise ValueError("only safetensors are read")
    saved = load_file(file)
    if other := next((key for key in saved if not re.search(_KNOWN, key)), None):
        raise ValueError(f"it has {shown(other)}, which is not half of a linear layer's adapter")
    options = {"return_alphas": True} if "return_alphas" in inspect.signature(loader.lora_state_dict).parameters else {}
    tensors, *alphas, metadata = loader.lora_state_dict(
        str(file.parent), weight_name=file.name, use_safetensors=True, return_lora_metadata=True, **options
    )
    check_start(metadata or {})
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        part, name = _part_of(key)
        parts[part][name] = tensor
    found: PartsLoras = {}
    for part, own in parts.items():
        own = convert_state_dict_to_peft(convert_state_dict_to_diffusers(own)) if part.startswith("text") else own
        config = {name: value for key, value in (metadata or {}).items() for at, name in [_part_of(key)] if at == part}
        scales = {_part_of(key)[1]: float(value) for each in alphas for key, value in (each or {}).items()}
        found[part] = _paired(own, config, scales)
    kept = _nonzero(lora.up for loras in found.values() for lora in loras.values())
    if not found or kept < 0.999 * _nonzero(x for key, x in saved.items() if re.search(_UP, key)):
        raise ValueError("it has weights for which diffusers knows no layer of this model")
    return found


def _part_of(key: str) -> tuple[str, str]:
    """A transformer that saves its adapter by itself names no part."""
    part, _, name = key.partition(".")
    return (part, name) if re.fullmatch(r"(transformer|text_encoder|unet)(_\d)?", part) else ("transformer", key)


def _paired(tensors: dict[str, Tensor], config: dict[str, object], alphas: dict[str, float]) -> dict[str, Lora]:
    loras = {}
    for key in tensors:
        layer = key.rpartition(".lora_")[0]
        halves = [f"{layer}.lora_{half}.weight" for half in "AB"]
        if key not in halves or not all(half in tensors for half in halves):
            raise ValueError(f"it has {shown(key)}, which is not half of a linear layer's adapter")
        if key == halves[0]:
            down, up = (tensors[half].float() for half in halves)
            rank = len(down)
            scale = peft_scale(config, layer, rank) if config else alphas.get(f"{layer}.alpha", rank) / rank
            loras[layer] = Lora(down, up * scale)
    return loras


def _nonzero(tensors: Iterable[Tensor]) -> int:
    return sum(int(x.float().count_nonzero()) for x in tensors)
