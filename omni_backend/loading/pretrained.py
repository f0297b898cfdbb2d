"""Loads a model of transformers or diffusers that runs as it is, such as a VAE or an encoder."""

from pathlib import Path
from typing import Any

import torch

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.variants import DIFFUSERS, TRANSFORMERS, variant_of
from omni_backend.loading.weights import DummyWeights, lacks, placed, refuse_quantized


def stem_of(cls: Any) -> str:
    """Returns how the names of this class's weights files start."""
    from transformers import PreTrainedModel

    return TRANSFORMERS if issubclass(cls, PreTrainedModel) else DIFFUSERS


def load_pretrained(cls: Any, checkpoint: Checkpoint, subfolder: str, device: torch.device, dtype: torch.dtype) -> Any:
    folder = checkpoint.folder / subfolder
    refuse_quantized(folder)
    if checkpoint.dummy:
        return _with_dummy_weights(cls, folder, device, dtype)
    module, report = cls.from_pretrained(
        folder,
        dtype=dtype,
        variant=variant_of(folder, stem_of(cls), checkpoint.variant),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):  # both libraries only warn, and would serve nonsense
        raise lacks(folder, missing)
    return module.eval().requires_grad_(False).to(device)


def _with_dummy_weights(cls: Any, folder: Path, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import GenerationConfig, PreTrainedModel

    weights = DummyWeights(device, dtype)
    if not issubclass(cls, PreTrainedModel):
        config = cls.load_config(folder)
        return placed(weights.module(lambda: cls.from_config(config)), device, dtype)
    config = cls.config_class.from_pretrained(folder)
    module = placed(weights.module(lambda: cls._from_config(config)), device, dtype)
    module.tie_weights()
    if (folder / "generation_config.json").exists():
        module.generation_config = GenerationConfig.from_pretrained(folder)
    return module
