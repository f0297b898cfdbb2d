"""The settings that Qwen3-Omni's stages share."""

from typing import Any

from transformers import Qwen3OmniMoeConfig

from omni_backend.errors import StartError
from omni_backend.loading.checkpoint import Checkpoint


def read_config(checkpoint: Checkpoint) -> Any:
    """Returns transformers' config of the whole model."""
    config = Qwen3OmniMoeConfig.from_pretrained(checkpoint.folder)
    if not config.enable_audio_output:
        raise StartError("model: this Qwen3-Omni has no talker")
    return config
