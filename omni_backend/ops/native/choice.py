"""Whether a stage runs in the CPU kernel."""

import logging
from collections.abc import Callable
from typing import TypeVar

from omni_backend.errors import StartError
from omni_backend.ops.device import Placement
from omni_backend.ops.native.build import Unavailable

log = logging.getLogger(__name__)

Native = TypeVar("Native")


def native_if_chosen(placement: Placement, suits: bool, make: Callable[[], Native]) -> Native | None:
    """`auto` tries it only on a model that it `suits`. `make` raises Unavailable for any that it cannot run."""
    preferred = placement.kernels == "auto" and placement.device.type == "cpu" and suits
    if not (preferred or placement.kernels == "native"):
        return None
    try:
        return make()
    except Unavailable as cause:
        refuse_if_required(placement, cause)
        log.warning("running in torch, which is slower than the CPU kernel, because %s", cause)
        return None


def refuse_if_required(placement: Placement, cause: Unavailable) -> None:
    if placement.kernels == "native":
        raise StartError(f"kernels: the CPU kernel cannot run this stage, because {cause}") from None
