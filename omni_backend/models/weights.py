"""Loads a transformers or diffusers module strictly."""

from pathlib import Path
from typing import Any

from omni_backend.errors import StartError


def load_module(cls: Any, folder: Path, **options: Any) -> Any:
    """Both libraries fill missing weights with random ones and only warn, which would serve nonsense."""
    module, report = cls.from_pretrained(folder, use_safetensors=True, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise StartError(f"model: {folder} lacks {len(missing)} of its weights, such as {missing[0]}")
    return module.eval().requires_grad_(False)
