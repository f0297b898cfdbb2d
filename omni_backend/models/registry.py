"""Which family serves which checkpoint. A new family is a folder beside this file, and a line here."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any

from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.roles import KINDS, Role
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError, shown
from omni_backend.models.checkpoint import Checkpoint
from omni_backend.models.piper.files import locate_voices

if TYPE_CHECKING:  # the command line checks a checkpoint without importing torch
    from omni_backend.worker.device import Placement
    from omni_backend.worker.runner import Runner

# Only architectures whose attention is plain softmax over a prefix or a window. Others add biases, caps, sinks
# or recurrent state, which paged attention would silently leave out.
LANGUAGE_MODELS = dict.fromkeys(("llama", "qwen2", "qwen3", "mistral", "phi3"), "causal_lm.runner")
_OMNI = "qwen3_omni_moe"
# For each job, the module that has the `load` of each architecture.
FAMILIES = {
    "text": LANGUAGE_MODELS,
    "image": {"OmniGenPipeline": "omnigen.runners", "llama": "sketch.runners"},
    "speech": {_OMNI: "qwen3_omni.thinker"},
    Role.TRANSCRIBE.value: {"whisper": "whisper.runner"},
    Role.SPEAK.value: {"piper": "piper.runner"},
    Role.TALK.value: {_OMNI: "qwen3_omni.talker"},
    Role.VOCODE.value: {_OMNI: "qwen3_omni.codec"},
}


def open_pipeline(source: str, model: str | None = None, overrides: Sequence[str] = ()) -> PipelineConfig:
    """As `load_pipeline`, with a speech pipeline's stages chosen by its checkpoint."""
    return load_pipeline(source, model, overrides, lambda name: Checkpoint.locate(name).architecture)


def locate(pipeline: PipelineConfig, stage: str) -> Checkpoint:
    if pipeline.role(stage) is Role.SPEAK:
        return locate_voices(pipeline.model_of(stage), pipeline.stages[stage].voices)
    return Checkpoint.locate(pipeline.model_of(stage))


def family_of(checkpoint: Checkpoint, pipeline: PipelineConfig, stage: str) -> str:
    role, outlet = pipeline.role(stage), pipeline.outlet(stage)
    job: str
    if role.value in FAMILIES:
        job, asker = role.value, f"a {role.value} stage"
    elif outlet and pipeline.role(outlet.target) is Role.TALK:
        job, asker = "speech", "the stage before a talk stage"
    else:
        job, asker = "image" if pipeline.kind == "image" else "text", f"the {pipeline.kind} pipeline"
    architecture = "piper" if role is Role.SPEAK else checkpoint.architecture
    if architecture not in FAMILIES[job]:
        other = next((kind for kind in KINDS if kind != job and architecture in FAMILIES.get(kind, ())), None)
        advice = f"it belongs in the {other} pipeline" if other else f"it serves {', '.join(FAMILIES[job])}"
        raise StartError(f"model: {asker} cannot serve the architecture {shown(architecture)}; {advice}")
    return FAMILIES[job][architecture]


def load_runner(checkpoint: Checkpoint, pipeline: PipelineConfig, stage: str, placement: Placement) -> Runner[Any]:
    family = family_of(checkpoint, pipeline, stage)
    try:
        load = import_module(f"omni_backend.models.{family}").load
        runner: Runner[Any] = load(checkpoint, pipeline.role(stage), placement, pipeline.stages[stage])
    except StartError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and pipeline.kind == "speech":
            raise StartError(f"stage {stage} needs {error.name}; install omni-backend[speech]") from None
        raise StartError(f"model: cannot load {checkpoint.folder}: {type(error).__name__}: {error}") from error
    return runner
