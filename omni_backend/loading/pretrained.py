"""Loads a model of transformers or diffusers that runs as it is, such as a VAE or an encoder.

Only the library knows how its module's tensors follow from a checkpoint, so the first worker calls `from_pretrained`,
and moves each tensor to shared memory. A later worker builds the module from its config, and finds the tensors there.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.variants import DIFFUSERS, TRANSFORMERS, variant_of
from omni_backend.loading.weights import (
    DummyWeights,
    dummy_origin,
    empty_module,
    lacks,
    named_tensors,
    placed,
    refuse_quantized,
)
from omni_backend.sharing.origin import Origin, deferred, derive, is_deferred, origin_of_files
from omni_backend.sharing.store import exclusively, shared_fact

Prepare = Callable[[Any], None]


def stem_of(cls: Any) -> str:
    """Returns how the names of this class's weights files start."""
    return TRANSFORMERS if _is_of_transformers(cls) else DIFFUSERS


def load_pretrained(
    cls: Any,
    checkpoint: Checkpoint,
    subfolder: str,
    device: torch.device,
    dtype: torch.dtype,
    prepare: Prepare | None = None,
    channels_last: bool = False,
) -> Any:
    """Returns the module on the device.

    `prepare` gets it first, while its weights are on the device `meta`. It may delete or replace submodules, and
    replace a weight by a view of it. `channels_last` is the layout for the weights of 2D convolutions.
    """
    refuse_quantized(checkpoint.folder / subfolder)
    saved = _SavedModule(cls, checkpoint, subfolder, device, dtype)
    with exclusively(saved.origin):
        module = saved.open()
        if prepare:
            prepare(module)
        return placed(module, device, channels_last=channels_last, only=is_deferred)


class _SavedTensor(NamedTuple):
    first_name: str  # tied weights have several names
    shape: torch.Size
    dtype: torch.dtype


class _Index(NamedTuple):
    """Describes a module as `from_pretrained` returns it."""

    weights: dict[str, _SavedTensor]
    # The buffers that are not saved, such as RoPE's frequencies, from `torch.save`. A module may change those in place,
    # so each worker has its own.
    computed: bytes


class _SavedModule:
    """Reads a module's weights from the checkpoint, but only once one of them is asked for."""

    def __init__(
        self, cls: Any, checkpoint: Checkpoint, subfolder: str, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._cls = cls
        self._checkpoint = checkpoint
        self._folder = checkpoint.folder / subfolder
        self._device = device
        self._dtype = dtype
        self._loaded: Any = None  # the module, if this worker has had to load it
        self._unread: dict[str, Tensor] = {}
        self.origin = derive(self._files_origin(), cls, dtype, str(checkpoint.variant))

    def open(self) -> Any:
        """Returns the module, with a deferred tensor in place of each weight."""
        index = shared_fact(derive(self.origin, "index"), self._load)
        module = empty_module(self._from_config) if self._loaded is None else self._loaded
        self._loaded = None
        computed = torch.load(io.BytesIO(index.computed), weights_only=True)
        stand_ins: dict[str, Tensor] = {}
        for name, layer, attribute, tensor in named_tensors(module):
            if name in computed:
                setattr(layer, attribute, computed[name].to(self._device))
                continue
            saved = index.weights[name]
            if saved.first_name not in stand_ins:
                stand_ins[saved.first_name] = self._deferred(saved, isinstance(tensor, nn.Parameter))
            setattr(layer, attribute, stand_ins[saved.first_name])
        return module

    def _files_origin(self) -> Origin:
        if self._checkpoint.dummy:
            return derive(dummy_origin(self._folder), origin_of_files(self._folder.glob("config.json")))
        return origin_of_files(Checkpoint(self._folder).files(("*.safetensors", "*.index.json", "config.json")))

    def _deferred(self, saved: _SavedTensor, is_parameter: bool) -> Tensor:
        name = saved.first_name
        tensor = deferred(derive(self.origin, name), saved.shape, saved.dtype, lambda: self._take(name))
        return nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor

    def _take(self, name: str) -> Tensor:
        """Returns a weight and forgets it, so that the module is never in memory twice."""
        if name not in self._unread:
            self._load()
            self._loaded = None  # it would keep all of its weights
        return self._unread.pop(name)

    def _load(self) -> _Index:
        module = self._with_dummy_weights() if self._checkpoint.dummy else self._from_pretrained()
        saved_names = module.state_dict().keys()
        first_names: dict[Tensor, str] = {}
        weights = {}
        computed = {}
        for name, _, _, tensor in named_tensors(module):
            if name not in saved_names and not isinstance(tensor, nn.Parameter):
                computed[name] = tensor
                continue
            weights[name] = _SavedTensor(first_names.setdefault(tensor, name), tensor.shape, tensor.dtype)
        self._loaded = module
        self._unread = {name: tensor.detach() for tensor, name in first_names.items()}
        file = io.BytesIO()
        torch.save(computed, file)
        return _Index(weights, file.getvalue())

    def _from_pretrained(self) -> Any:
        module, report = self._cls.from_pretrained(
            self._folder,
            dtype=self._dtype,
            variant=variant_of(self._folder, stem_of(self._cls), self._checkpoint.variant),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):  # both libraries only warn, and would serve nonsense
            raise lacks(self._folder, missing)
        return module.eval().requires_grad_(False)

    def _with_dummy_weights(self) -> Any:
        module = DummyWeights(self._device, self._dtype).module(self._from_config)
        saved_names = module.state_dict().keys()
        for name, layer, attribute, tensor in named_tensors(module):
            if name in saved_names and tensor.is_floating_point() and tensor.dtype != self._dtype:
                setattr(layer, attribute, tensor.to(self._dtype))
        if _is_of_transformers(self._cls):
            module.tie_weights()
        return module

    def _from_config(self) -> Any:
        """Builds the module as `from_pretrained` does before it reads the weights."""
        if _is_of_transformers(self._cls):
            return _transformers_module(self._cls, self._folder, self._dtype)
        with _default_dtype(self._dtype):
            return self._cls.from_config(self._cls.load_config(self._folder))


def _is_of_transformers(cls: Any) -> bool:
    from transformers import PreTrainedModel

    return issubclass(cls, PreTrainedModel)


def _transformers_module(cls: Any, folder: Path, dtype: torch.dtype) -> Any:
    from transformers import GenerationConfig

    module = cls._from_config(cls.config_class.from_pretrained(folder), dtype=dtype)
    if (folder / "generation_config.json").exists():
        module.generation_config = GenerationConfig.from_pretrained(folder)
    return module


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)
