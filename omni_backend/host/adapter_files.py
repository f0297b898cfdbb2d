"""The files of an adapter that is loaded while the server runs."""

import hashlib
from pathlib import Path

PEFT_FILE = "adapter_model.safetensors"
FILES = ("adapter_config.json", PEFT_FILE)
DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
SECOND_FILE = "transformer_2.safetensors"  # for a pipeline's second transformer


def files_of(path: Path) -> list[Path]:
    """A diffusion model's adapter may be one file, or a folder without peft's config."""
    if path.is_file():
        return [path]
    return [path / name for name in FILES] if (path / FILES[0]).exists() else sorted(path.glob("*.safetensors"))


def version_of(path: Path) -> str:
    """Changes when they are written again. Raises OSError if one is missing."""
    if not (facts := [(found.st_size, found.st_mtime_ns) for found in map(Path.stat, files_of(path))]):
        raise FileNotFoundError(path)
    return "@" + hashlib.sha256(repr((str(path), facts)).encode()).hexdigest()[:32]
