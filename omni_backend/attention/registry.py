"""Lists the fast attention backends, and chooses one for a stage. A new backend needs only an entry here."""

from collections.abc import Callable, Collection
from pkgutil import resolve_name
from typing import NamedTuple

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.torch_backend import TorchAttention
from omni_backend.ops.device import Placement


class BackendEntry(NamedTuple):
    path: str  # of its class, which is imported only where it can run
    can_run: Callable[[Placement], bool]


BACKENDS = {
    "triton_attention": BackendEntry(
        path="omni_backend.attention.triton_backend:TritonAttention",
        can_run=lambda placement: placement.uses_triton,
    ),
    "native_attention": BackendEntry(
        path="omni_backend.attention.native_backend:NativeAttention",
        can_run=lambda placement: placement.uses_native,
    ),
}


def fast_backends(placement: Placement) -> dict[str, type[AttentionBackend]]:
    return {name: resolve_name(entry.path) for name, entry in BACKENDS.items() if entry.can_run(placement)}


def choose_backend(placement: Placement, left_out: Collection[str] = ()) -> type[AttentionBackend]:
    """Returns the first fast backend that has not failed its check, or else the plain one."""
    for name, backend in fast_backends(placement).items():
        if name not in left_out:
            return backend
    return TorchAttention
