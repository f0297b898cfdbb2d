"""Finds a checkpoint's `quantization_config`, in the places where vLLM looks for it."""

from pathlib import Path
from typing import Any

from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint

KEY = "quantization_config"
OLD_KEY = "compression_config"  # of compressed-tensors' first releases
GPTQ_FILE = "quantize_config.json"
AWQ_FILE = "quant_config.json"
AWQ_RENAMED = {"w_bit": "bits", "q_group_size": "group_size"}


def find_quantization_config(folder: Path) -> dict[str, Any] | None:
    return _in_model_config(folder) or _in_own_file(folder)


def _in_model_config(folder: Path) -> dict[str, Any] | None:
    path = folder / "config.json"
    text = path.read_bytes() if path.is_file() else b""
    # A config that does not mention quantization is not parsed, since some families' configs are not valid JSON.
    if KEY.encode() not in text and OLD_KEY.encode() not in text:
        return None
    config = Checkpoint(folder).read_json(path.name)
    found = config.get(KEY) or (config.get("text_config") or {}).get(KEY) or config.get(OLD_KEY)
    if found and not isinstance(found, dict):
        raise StartError("model: its quantization_config is malformed: it is not a JSON object")
    return found or None


def _in_own_file(folder: Path) -> dict[str, Any] | None:
    """Reads the file of AutoGPTQ or AutoAWQ. Their older releases left config.json as it was."""
    index = folder / "model.safetensors.index.json"
    if index.is_file() and b".qweight" not in index.read_bytes():  # the file was copied from another checkpoint
        return None
    if (folder / GPTQ_FILE).is_file():
        return {"quant_method": "gptq"} | Checkpoint(folder).read_json(GPTQ_FILE)
    if (folder / AWQ_FILE).is_file():
        saved = Checkpoint(folder).read_json(AWQ_FILE)
        if "w_bit" in saved:  # other tools use this file's name too
            return {"quant_method": "awq"} | {AWQ_RENAMED.get(key, key): value for key, value in saved.items()}
    return None
