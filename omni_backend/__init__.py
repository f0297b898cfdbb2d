"""Serves multi-stage generative models on NVIDIA Triton Inference Server."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from omni_backend.errors import InvalidRequest, StartError

if TYPE_CHECKING:
    from omni_backend.config.chat import Message
    from omni_backend.functions.media_types import Audio, Video
    from omni_backend.launch.omni import Omni

__all__ = ["Audio", "InvalidRequest", "Message", "Omni", "StartError", "Video"]
_MODULE_OF = {
    "Audio": "functions.media_types",
    "Message": "config.chat",
    "Omni": "launch.omni",
    "Video": "functions.media_types",
}

# Before any library is imported, in every process of ours. An operator can still turn them on.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> type:
    """Imports a class on first use, since every process of a server imports this package, and few need these."""
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
