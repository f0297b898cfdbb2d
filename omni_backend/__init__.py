"""Serves multi-stage generative models on NVIDIA Triton Inference Server."""

import os
from typing import TYPE_CHECKING

from omni_backend.errors import InvalidRequest, StartError

if TYPE_CHECKING:
    from omni_backend.launch.omni import Omni

__all__ = ["InvalidRequest", "Omni", "StartError"]

# Before any library is imported, in every process of ours. An operator can still turn them on.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


def __getattr__(name: str) -> "type[Omni]":
    """Imports `Omni` on first use, since every process of a server imports this package, and needs no client."""
    if name != "Omni":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from omni_backend.launch.omni import Omni

    return Omni
