"""Finds the family that serves a checkpoint. A new family is a folder beside this file, and a line in `FAMILIES`."""

from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.roles import DRAWING, KINDS, TENSORS, Role, kind_of
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError, shown
from omni_backend.loading.checkpoint import CONFIGS, Checkpoint
from omni_backend.runners.family import Family

FAMILIES = (
    "causal_lm",
    "vision_lm",
    "gemma3",
    "gpt_oss",
    "sketch",
    "omnigen",
    "hunyuan_image3",
    "bagel",
    "sensenova",
    "cosmos3",
    "flux",
    "flux2",
    "qwen_image",
    "z_image",
    "wan",
    "diffusers_backend",
    "qwen3_omni",
    "whisper",
    "piper",
    "stand_in",
)
ENTRY_POINTS = "omni_backend.families"
_KINDS_BY_PREFERENCE = ("text", "speech", "image", "video")  # for a checkpoint that several pipelines can serve
_ROLE_JOBS = (Role.DRAW, Role.TRANSCRIBE, Role.SPEAK, Role.TALK, Role.VOCODE)  # the roles that are jobs of their own
_NAMING = ("config.json", "model_index.json")  # the files that name an architecture


def families() -> list[Family]:
    """Returns all families. Those of other packages come first, so that they can replace ours."""
    plug_ins = [_load_plug_in(point) for point in entry_points(group=ENTRY_POINTS)]
    return plug_ins + [import_module(f"{__package__}.{name}").FAMILY for name in FAMILIES]


def open_pipeline(source: str, model: str | None = None, overrides: Sequence[str] = ()) -> PipelineConfig:
    """Loads a pipeline's config as `load_pipeline` does, and lets the checkpoint's family choose the stages."""
    kind_of_stage = {}  # for the stage names that only a family knows
    for family in families():
        for stage in family.stages:
            if stage not in KINDS[_kind(family)]:
                kind_of_stage[stage] = _kind(family)
    return load_pipeline(source, model, overrides, _stages_of, kind_of_stage)


def kind_of_model(model: str) -> str:
    """Returns the kind of pipeline that serves a checkpoint."""
    checkpoint = Checkpoint.locate(model, CONFIGS)
    known = families()
    for find in (_by_name, _match):  # a family that names the architecture goes before one that only recognizes it
        for kind in _KINDS_BY_PREFERENCE:
            if find(checkpoint, _serving(kind, known)):
                return kind
    if (checkpoint.folder / "model_index.json").exists():
        return "image"
    names = _architecture_names(_serving("text", known))
    raise StartError(
        f"model: no pipeline serves the architecture {shown(checkpoint.architecture)}; text serves {names}"
    )


def find_family(pipeline: PipelineConfig, stage: str) -> tuple[Family, str, Checkpoint]:
    """Returns a stage's family, the module that loads the stage, and the checkpoint. It fetches only configs."""
    job, job_description = _job(pipeline, stage)
    model = pipeline.model_of(stage)
    known = families()
    able = [family for family in known if job in family.runners]

    # A family with `locate` takes checkpoints that have no config.json. It gets whatever the others do not match.
    with_configs = [family for family in able if not family.locate]
    without_configs = next((family for family in able if family.locate), None)
    if without_configs:
        is_matched = with_configs and _match(Checkpoint.locate(model, _NAMING), with_configs)
        if not is_matched:
            return without_configs, without_configs.runners[job], Checkpoint(Path(model))

    checkpoint = Checkpoint.locate(model, CONFIGS)
    family = _match(checkpoint, with_configs)
    if family:
        if family.configs != CONFIGS:
            checkpoint = Checkpoint.locate(model, family.configs)
        return family, family.runners[job], checkpoint

    architecture = checkpoint.architecture
    other_kinds = [kind for kind in KINDS if kind != job and _named(architecture, _serving(kind, known))]
    advice = f"it belongs in the {other_kinds[0]} pipeline" if other_kinds else f"it serves {_architecture_names(able)}"
    raise StartError(f"model: {job_description} cannot serve the architecture {shown(architecture)}; {advice}")


def _load_plug_in(point: EntryPoint) -> Family:
    """An entry point is a `Family`, or it is named JOB.ARCHITECTURE and is the module that loads that job's stage."""
    job, dot, architecture = point.name.partition(".")
    if dot:
        return Family((architecture,), {job: point.value})
    try:
        family = point.load()
    except Exception as error:  # importing runs the module
        raise StartError(f"the family {shown(point.name)} of another package did not load: {error!r}") from None
    if not isinstance(family, Family):
        raise StartError(f"the entry point {shown(point.name)} of {ENTRY_POINTS} is not a Family")
    return family


def _job(pipeline: PipelineConfig, stage: str) -> tuple[str, str]:
    """Returns a stage's key in `Family.runners`, and the words by which an error describes the stage."""
    role = pipeline.role(stage)
    outlet = pipeline.outlet(stage)
    if pipeline.kind == "video":
        return "video", "the video pipeline"
    if TENSORS in pipeline.edge_types(stage):
        return "tensors", "a stage with a tensors edge"
    if role in _ROLE_JOBS:
        return role.value, f"a {role.value} stage"
    if outlet and pipeline.role(outlet.target) is Role.TALK:
        return "speech", "the stage before a talk stage"
    job = "image" if pipeline.kind == "image" else "text"
    return job, f"the {pipeline.kind} pipeline"


def _kind(family: Family) -> str:
    """Returns the kind of pipeline that a family's own stages form."""
    return "video" if family.runners.keys() == {"video"} else kind_of(list(family.stages.values()))


def _serving(kind: str, known: Iterable[Family]) -> list[Family]:
    return [family for family in known if kind in family.runners or (family.stages and _kind(family) == kind)]


def _architecture_names(candidates: Iterable[Family]) -> str:
    return ", ".join(name for family in candidates for name in family.architectures)


def _named(architecture: str, candidates: Iterable[Family]) -> Family | None:
    return next((family for family in candidates if architecture in family.architectures), None)


def _by_name(checkpoint: Checkpoint, candidates: Sequence[Family]) -> Family | None:
    """Returns the first family that names the checkpoint's architecture, unless it declines the checkpoint."""
    try:
        family = _named(checkpoint.architecture, candidates)
        if family and family.declines and family.declines(checkpoint):
            return None
    except StartError:  # the checkpoint has no readable config
        return None
    return family


def _match(checkpoint: Checkpoint, candidates: Sequence[Family]) -> Family | None:
    """Returns the family that names the checkpoint's architecture, or else the first that recognizes its files."""
    if family := _by_name(checkpoint, candidates):
        return family
    return next((family for family in candidates if family.recognizes and family.recognizes(checkpoint)), None)


def _stages_of(model: str, kind: str) -> Mapping[str, Role]:
    """Returns the stages of the model's family. It is empty if those are the usual stages of this kind of pipeline."""
    candidates = _serving(kind, families())
    if not any(family.stages for family in candidates):
        return {}
    try:
        family = _match(Checkpoint.locate(model, _NAMING), candidates)
    except StartError:
        if kind in DRAWING:  # an export does not need the checkpoint, and a stage that starts reports the error
            return {}
        raise
    return family.stages if family else {}
