"""Loads a model of transformers or diffusers that runs as it is, such as a VAE or an encoder."""

from typing import Any

import torch

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.variants import DIFFUSERS, TRANSFORMERS, variant_of
from omni_backend.loading.weights import DummyWeights, lacks, placed, refuse_quantized


def stem_of(cls: Any) -> str:
    from transformers import PreTrainedModel

    return TRANSFORMERS if issubclass(cls, PreTrainedModel) else DIFFUSERS


def load_pretrained(cls: Any, checkpoint: Checkpoint, subfolder: str, device: torch.device, dtype: torch.dtype) -> Any:
    folder = checkpoint.folder / subfolder
    refuse_quantized(folder)
    if checkpoint.dummy:
        return _dummy(cls, checkpoint, subfolder, device, dtype)
    options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
    variant = variant_of(folder, stem_of(cls), checkpoint.variant)
    module, report = cls.from_pretrained(folder, dtype=dtype, variant=variant, **options)
    if missing := sorted(report["missing_keys"]):  # both libraries only warn, and would serve nonsense
        raise lacks(folder, missing)
    return module.eval().requires_grad_(False).to(device)


def _dummy(cls: Any, checkpoint: Checkpoint, subfolder: str, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import GenerationConfig, PreTrainedModel

    folder, weights = checkpoint.folder / subfolder, DummyWeights(device, dtype)
    if not issubclass(cls, PreTrainedModel):
        return placed(weights.module(lambda: cls.from_config(cls.load_config(folder))), device, dtype)
    module = placed(weights.module(lambda: cls._from_config(cls.config_class.from_pretrained(folder))), device, dtype)
    module.tie_weights()
    if (folder / "generation_config.json").exists():
        module.generation_config = GenerationConfig.from_pretrained(folder)
    return module
