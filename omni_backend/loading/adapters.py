"""Tells the adapter manager how to read a model's adapters, and reads those in peft's format."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import nn

from omni_backend.config.query import LoadedAdapter
from omni_backend.errors import StartError, invalid, shown
from omni_backend.host.adapter_files import PEFT_CONFIG, PEFT_FILE, files_of, reading
from omni_backend.layers.lora.update import Updates
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.lora_file import check_update, read_lora_file, read_peft_config
from omni_backend.loading.weights import Weights, layer_key

_MAX_CAUSE_CHARACTERS = 300


@dataclass(frozen=True)
class AdapterFiles:
    """Names a stage's adapters, and reads one into its changes to the model's layers."""

    checkpoint: Checkpoint
    read: Callable[[Path, int | None], Updates]  # from an adapter's file or folder, and the highest rank allowed
    is_adaptable: Callable[[str], bool]  # from a layer's key
    library_layers: Mapping[str, nn.Module] = field(default_factory=dict)  # that run as their library wrote them
    has_all_layers: bool = False  # `read` gives no layer that only another stage has

    @property
    def fixed(self) -> dict[str, Path]:
        return {name: adapter.folder for name, adapter in self.checkpoint.adapters.items()}

    @property
    def max_loras(self) -> int:
        return self.checkpoint.spare.count if self.checkpoint.spare else 0

    @property
    def max_rank(self) -> int:
        return self.checkpoint.spare.rank if self.checkpoint.spare else 0


def peft_adapters(
    checkpoint: Checkpoint, weights: Weights, adaptable: str, rename: Callable[[str], str] = str
) -> AdapterFiles:
    """Describes the adapters of a language model or a paged image family.

    `adaptable` matches the names of the layers that an adapter may change, in any of the pipeline's stages.
    `rename` turns an adapter's name of a layer into the checkpoint's.
    """
    part = weights.part
    shapes = weights.weight_shapes(adaptable) if checkpoint.adapters or checkpoint.spare else {}
    pattern = re.compile(f"{re.escape(layer_key(part, ''))}({adaptable})")
    return AdapterFiles(checkpoint, partial(_read_peft, part, shapes, rename), lambda key: bool(pattern.fullmatch(key)))


def peft_adapters_of(
    checkpoint: Checkpoint, shapes: Mapping[str, torch.Size], rename: Callable[[str], str]
) -> AdapterFiles:
    """Describes the adapters of a model that knows its adaptable layers' shapes. `rename` gives its name of a layer."""
    return AdapterFiles(checkpoint, partial(_read_peft, "", shapes, rename), shapes.__contains__)


def _read_peft(
    part: str, shapes: Mapping[str, torch.Size], rename: Callable[[str], str], folder: Path, max_rank: int | None
) -> Updates:
    files = files_of(folder)
    if files.keys() != {PEFT_CONFIG, PEFT_FILE}:
        raise ValueError(f"this model's adapters are folders with {PEFT_CONFIG} and {PEFT_FILE}")
    options = read_peft_config(files[PEFT_CONFIG])
    saved_layers, _ = read_lora_file(files[PEFT_FILE])
    updates = {}
    for saved_name, saved in saved_layers.items():
        adapter_name = saved_name.removeprefix("base_model.model.")
        layer = rename(adapter_name)
        if layer not in shapes:
            raise ValueError(f"it changes {shown(layer)}, which is not among the layers that can be adapted")
        key = layer_key(part, layer)
        if key in updates:
            raise ValueError(f"it changes {layer} twice")
        updates[key] = saved.scaled(adapter_name, options)
        check_update(layer, updates[key], shapes[layer], max_rank)
    return updates


@contextmanager
def reading_at_start(name: str) -> Iterator[None]:
    """Reports whatever is wrong with one of `lora_modules` as an error of that setting."""
    try:
        yield
    except Exception as error:  # the libraries' errors share no base class
        raise StartError(f"lora_modules.{name}: {_cause(error)}") from None


@contextmanager
def reading_for_request(adapter: LoadedAdapter) -> Iterator[Path]:
    """Yields the path of an adapter that was loaded while serving, and reports what is wrong with it to the client."""
    try:
        with reading(adapter.folder, adapter.version, adapter.copy) as path:
            yield path
    except OSError:
        raise invalid("lora", "its files have changed since it was loaded; load it again") from None
    except Exception as error:
        raise invalid("lora", _cause(error)) from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).removeprefix("model: ").split())[:_MAX_CAUSE_CHARACTERS] or type(error).__name__
