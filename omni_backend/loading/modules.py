"""Loads a module that runs as plain torch, such as a patch embedding or a vision encoder."""

from collections.abc import Callable

from omni_backend.loading.weights import M, Weights, placed
from omni_backend.ops.device import Placement


def load_module(weights: Weights, placement: Placement, build: Callable[[], M], prefix: str = "") -> M:
    """Builds a module, and copies to the device the weights that are saved under `prefix` with the module's names."""
    return placed(weights.module(build, prefix), placement.device, placement.dtype)
