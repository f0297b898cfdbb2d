"""A stage's adapters: those that its settings name, and those that are loaded while it serves."""

import math
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.config.query import Query
from omni_backend.errors import StartError, invalid, shown
from omni_backend.host.adapter_files import version_of
from omni_backend.layers.linear import Lora
from omni_backend.loading.adapters import check_lora
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.diffusion_adapters import read_diffusion_adapter
from omni_backend.ops.device import Placement

Loras = Mapping[nn.Linear, Lora]
PARTS = ("transformer", "transformer_2", "text_encoder")


class Blocks(Protocol):
    def take_adapter(self, name: str, loras: dict[nn.Linear, Lora], keep: bool) -> object:
        """Takes those of its blocks out of `loras`. The stack has them for as long as the result lives."""


@dataclass(frozen=True)
class Adapter:
    name: str = ""
    loras: Loras | None = None  # of the layers that run as their libraries have them
    in_blocks: object = None

    @contextmanager
    def applied(self, scale: float | None) -> Iterator[None]:
        """To those layers. They are for one thread."""
        with ExitStack() as hooks:
            for layer, lora in (self.loras or {}).items():
                hooks.enter_context(layer.register_forward_hook(partial(_add, lora, 1.0 if scale is None else scale)))
            yield


def _add(lora: Lora, scale: float, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + scale * F.linear(F.linear(inputs[0].to(lora.down.dtype), lora.down), lora.up)


class Adapters:
    def __init__(
        self,
        checkpoint: Checkpoint,
        placement: Placement,
        loader: Any,
        models: Mapping[str, nn.Module],
        blocks: Blocks | None,
    ) -> None:
        """`models` are the pipeline's parts that this stage has. Another stage checks an adapter for the others."""
        self._placement, self._loader, self._models, self._blocks = placement, loader, models, blocks
        index = checkpoint.read_json("model_index.json")
        self._parts = [part for part in PARTS if any(index.get(part) or ())]
        self._spare, self._lock = checkpoint.spare, threading.Lock()
        self._loaded: dict[str, Adapter] = {}  # the longest unused first
        self._fixed = {"": Adapter()}
        for name, place in checkpoint.adapters.items():
            try:
                self._fixed[name] = self._read(name, place.folder, math.inf, keep=True)
            except Exception as error:  # safetensors' and the converters' errors are of many kinds
                raise StartError(f"lora_modules.{name}: {str(error).removeprefix('model: ')[:300]}") from None
        checkpoint.adapters.clear()

    def of(self, query: Query) -> Adapter:
        if query.adapter is None:
            return self._fixed[query.params.lora or ""]
        assert self._spare is not None
        path, version = Path(query.adapter.folder), query.adapter.version
        with self._lock:
            try:
                adapter = self._loaded.pop(version, None)
                if adapter is None:
                    adapter = self._read(version, path, self._spare.rank, keep=False)
                    if version_of(path) != version:
                        raise OSError
            except OSError:
                raise invalid("lora", "its files have changed since it was loaded; load it again") from None
            except Exception as error:
                raise invalid("lora", str(error).removeprefix("model: ")[:300]) from None
            self._loaded = dict([*self._loaded.items(), (version, adapter)][-self._spare.count :])
        return adapter

    def _read(self, name: str, path: Path, max_rank: float, keep: bool) -> Adapter:
        loras: dict[nn.Linear, Lora] = {}
        for part, own in read_diffusion_adapter(path, self._loader).items():
            if part not in self._parts:
                raise ValueError(f"it changes {shown(part)}, and only {', '.join(self._parts)} can be adapted")
            layers = dict(self._models[part].named_modules()) if part in self._models else None
            for key, lora in own.items() if layers else ():
                layer = layers and (layers.get(key) or layers.get(key.removeprefix("text_model.")))
                if not isinstance(layer, nn.Linear):
                    raise ValueError(f"it changes {shown(key)}, which is no linear layer of this model's {part}")
                check_lora(key, lora, layer.weight, max_rank)
                loras[layer] = lora
        in_blocks = self._blocks.take_adapter(name, loras, keep) if self._blocks else None
        return Adapter(name, {layer: lora.to(self._placement) for layer, lora in loras.items()}, in_blocks)
