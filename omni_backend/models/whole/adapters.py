"""LoRA adapters, which diffusers reads and peft applies. A pipeline's parts have one in use at a time."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from omni_backend.errors import StartError, shown
from omni_backend.host.adapter_files import DIFFUSERS_FILE, PEFT_FILE
from omni_backend.loading.adapters import check_start
from omni_backend.loading.checkpoint import Checkpoint, first_line

_METADATA = "lora_adapter_metadata"  # peft's options, each after the name of its part
_HALF = re.compile(r".*lora(?:_linear_layer)?[._](?:(?P<up>B|up)|A|down)\.(?:default\.)?weight")
# Only these of peft's options are passed on. Others import modules, or change the weights that all requests use.
_PASSED = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "target_modules", "exclude_modules"}
_PASSED |= {"layers_to_transform", "layers_pattern"}


class Adapters:
    def __init__(self, pipeline: Any, adapters: dict[str, Checkpoint]) -> None:
        """Takes them out of `adapters`, if the pipeline's class has any."""
        self._pipeline = pipeline
        self._names: dict[str, str] = {}  # in peft, where a name is also an attribute's
        self._chosen: tuple[str | None, float] | None = None
        for name in list(adapters) if hasattr(pipeline, "load_lora_weights") else ():
            self._names[name] = f"adapter_{len(self._names)}"
            try:
                _load(pipeline, adapters.pop(name).folder, self._names[name])
            except Exception as error:  # of three libraries
                cause = " ".join(str(error).removeprefix("model: ").split())[:300] or first_line(error)
                raise StartError(f"lora_modules.{name}: {cause}") from None

    def choose(self, name: str | None, scale: float) -> None:
        """Only between steps."""
        if self._names and self._chosen != (name, scale):
            self._chosen = None
            if name:
                self._pipeline.enable_lora()
                self._pipeline.set_adapters([self._names[name]], [scale])
            else:
                self._pipeline.disable_lora()
            self._chosen = name, scale


def _load(pipeline: Any, place: Path, name: str) -> None:
    """diffusers only warns of what it leaves out, so the values that arrive are counted."""
    tensors, options = _read(place, pipeline._lora_loadable_modules)
    given, before = _count_up(tensors), sum(weight.numel() for _, weight in _weights(pipeline))
    with tempfile.TemporaryDirectory() as folder:  # it takes options only from a file
        save_file(tensors, Path(folder, DIFFUSERS_FILE), {_METADATA: json.dumps(options)} if options else None)
        pipeline.load_lora_weights(folder, name, weight_name=DIFFUSERS_FILE, use_safetensors=True)
    own = {key: weight for key, weight in _weights(pipeline) if f".{name}." in key}
    if sum(weight.numel() for _, weight in _weights(pipeline)) != before + sum(x.numel() for x in own.values()):
        raise ValueError("it changes the sizes of the model")
    if blank := [key for key, weight in own.items() if weight.is_meta]:
        raise ValueError(f"it lacks weights for {blank[0].partition('.lora_')[0]}")
    if (taken := sum(weight.numel() for key, weight in own.items() if ".lora_B." in key)) < given:
        raise ValueError(f"{type(pipeline).__name__} would leave out {1 - taken / given:.1%} of it")


def _weights(pipeline: Any) -> Iterator[tuple[str, Tensor]]:
    for name, part in pipeline.components.items():
        if isinstance(part, nn.Module):
            yield from part.named_parameters(name)


def _count_up(tensors: Mapping[str, Tensor]) -> int:
    """The values of the second halves, of which no converter changes the number."""
    count = 0
    for key, tensor in tensors.items():
        if not ((half := _HALF.fullmatch(key)) or key.endswith(".alpha")):
            raise ValueError(f"it has {shown(key)}, which is not part of a plain LoRA")
        if not tensor.isfinite().all():
            raise ValueError(f"its {shown(key)} is not finite")
        count += tensor.numel() if half and half["up"] else 0
    if not count:
        raise ValueError("it has no weights")
    return count


def _read(place: Path, parts: list[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """peft saves one part in a folder. Alone, it is the denoiser's."""
    folder = place.parent if place.name == PEFT_FILE else place
    denoiser = next(part for part in parts if not part.startswith("text_encoder"))
    saved = {denoiser: folder} if (folder / PEFT_FILE).exists() else {}
    saved |= {path.parent.name: path.parent for path in folder.glob(f"*/{PEFT_FILE}") if not saved}
    if not saved or (place / DIFFUSERS_FILE).exists():
        tensors, metadata = _open(_only_file(place))
        return tensors, _passed(json.loads(metadata.get(_METADATA, "{}")))
    tensors, options = {}, dict[str, Any]()
    for part, at in saved.items():
        tensors |= {f"{part}.{key.removeprefix('base_model.model.')}": x for key, x in _open(at / PEFT_FILE)[0].items()}
        options |= {f"{part}.{key}": x for key, x in Checkpoint(at).read_json("adapter_config.json").items()}
    return tensors, _passed(options)


def _only_file(place: Path) -> Path:
    files = [place] if place.is_file() else [*place.glob(DIFFUSERS_FILE)] or sorted(place.glob("*.safetensors"))
    if len(files) > 1:
        raise ValueError(f"{place} has several files, such as {files[0].name} and {files[1].name}; name one")
    if not files:
        raise ValueError(f"{place} has no adapter; only safetensors are read")
    return files[0]


def _open(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        file = safe_open(path, "pt")
    except Exception as error:  # safetensors' errors have no base class of their own
        raise ValueError(f"cannot read {path.name} ({first_line(error)}); only safetensors are read") from None
    return {key: file.get_tensor(key) for key in list(file.keys())}, file.metadata() or {}


def _passed(options: Mapping[str, Any]) -> dict[str, Any]:
    check_start(options)
    return {key: value for key, value in options.items() if key.partition(".")[2] in _PASSED}
