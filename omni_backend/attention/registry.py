"""The attention backends. A new one is a file beside this, and a line here."""

from collections.abc import Callable, Collection
from pkgutil import resolve_name

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.torch_backend import TorchAttention
from omni_backend.ops.device import Placement

# The fast ones, and where each can run. A stage takes the first that passes its check, and else the plain one.
BACKENDS: dict[str, tuple[str, Callable[[Placement], bool]]] = {
    "triton_attention": ("omni_backend.attention.triton_backend:TritonAttention", lambda at: at.uses_triton),
    "native_attention": ("omni_backend.attention.native_backend:NativeAttention", lambda at: at.uses_native),
}


def fast_backends(placement: Placement) -> dict[str, type[AttentionBackend]]:
    return {name: resolve_name(path) for name, (path, runs) in BACKENDS.items() if runs(placement)}


def choose_backend(placement: Placement, left_out: Collection[str] = ()) -> type[AttentionBackend]:
    return next((backend for name, backend in fast_backends(placement).items() if name not in left_out), TorchAttention)
