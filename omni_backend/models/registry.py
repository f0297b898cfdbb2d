"""Which family serves which checkpoint. A new family is a folder beside this file, and a line here."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from omni_backend.config.settings import Role
from omni_backend.errors import StartError, shown
from omni_backend.models.checkpoint import Checkpoint

if TYPE_CHECKING:  # the command line checks a checkpoint without importing torch
    from omni_backend.worker.device import Placement
    from omni_backend.worker.runner import Runner

# Only architectures whose attention is plain softmax over a prefix or a window. Others add biases, caps, sinks
# or recurrent state, which paged attention would silently leave out.
_TEXT = dict.fromkeys(("llama", "qwen2", "qwen3", "mistral", "phi3"), "omni_backend.models.causal_lm.runner:load")
FAMILIES = {
    "text": _TEXT,
    "text-split": _TEXT,
    "image": {
        "OmniGenPipeline": "omni_backend.models.omnigen.runners:load",
        "llama": "omni_backend.models.sketch.runners:load",
    },
}


def family_of(checkpoint: Checkpoint, kind: str) -> str:
    architecture = checkpoint.architecture
    if architecture not in FAMILIES[kind]:
        other = next((other for other in FAMILIES if architecture in FAMILIES[other]), None)
        advice = f"it belongs in the {other} pipeline" if other else f"it serves {', '.join(FAMILIES[kind])}"
        raise StartError(f"model: the {kind} pipeline cannot serve the architecture {shown(architecture)}; {advice}")
    return FAMILIES[kind][architecture]


def load_runner(checkpoint: Checkpoint, kind: str, role: Role, placement: Placement) -> Runner[Any]:
    load = resolve_name(family_of(checkpoint, kind))
    try:
        runner: Runner[Any] = load(checkpoint, role, placement)
    except StartError:
        raise
    except Exception as error:
        raise StartError(f"model: cannot load {checkpoint.folder}: {type(error).__name__}: {error}") from error
    return runner
