"""The settings that Qwen3-Omni's stages share."""

from typing import Any

from transformers import Qwen3OmniMoeConfig

from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint


def read_config(checkpoint: Checkpoint) -> Any:
    """Returns transformers' config of the whole model."""
    config = Qwen3OmniMoeConfig.from_pretrained(checkpoint.folder)
    if not config.enable_audio_output:
        raise StartError("model: this Qwen3-Omni has no talker")
    return config


def next_chunk_size(stage: StageConfig, sent: int, *, default_first: int, default_largest: int) -> int:
    """Makes each chunk as large as all before it together, so that it is ready before they have been played."""
    first = stage.first_chunk_size or default_first
    if not sent:
        return first
    largest = stage.chunk_size or default_largest
    return min(max(first, sent), largest)
