"""Which family serves which checkpoint. A new family is a folder beside this file, and a line here."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.metadata import entry_points
from itertools import chain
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
_ROLE_JOBS = (Role.DRAW, Role.TRANSCRIBE, Role.SPEAK, Role.TALK, Role.VOCODE)
_NAMING = ("config.json", "model_index.json")  # the files that name an architecture


def families() -> list[Family]:
    """Other packages' come first. An entry point is a Family, or is named JOB.ARCHITECTURE and is a module."""
    found = []
    for point in entry_points(group=ENTRY_POINTS):
        job, dot, architecture = point.name.partition(".")
        try:
            found.append(Family((architecture,), {job: point.value}) if dot else point.load())
        except Exception as error:  # importing runs the module
            raise StartError(f"the family {shown(point.name)} of another package did not load: {error!r}") from None
        if not isinstance(found[-1], Family):
            raise StartError(f"the entry point {shown(point.name)} of {ENTRY_POINTS} is not a Family")
    return found + [import_module(f"{__package__}.{name}").FAMILY for name in FAMILIES]


def open_pipeline(source: str, model: str | None = None, overrides: Sequence[str] = ()) -> PipelineConfig:
    """As `load_pipeline`, with the stages chosen by the checkpoint."""
    kinds = {stage: _kind(each) for each in families() for stage in each.stages if stage not in KINDS[_kind(each)]}
    return load_pipeline(source, model, overrides, _stages_of, kinds)


def kind_of_model(model: str) -> str:
    """The pipeline that a checkpoint belongs in."""
    checkpoint, known = Checkpoint.locate(model, CONFIGS), families()
    kinds = "text", "speech", "image", "video"
    named = (kind for kind in kinds if _by_name(checkpoint, _serving(kind, known)))
    if kind := next(chain(named, (kind for kind in kinds if _match(checkpoint, _serving(kind, known)))), None):
        return kind
    if (checkpoint.folder / "model_index.json").exists():
        return "image"
    names = ", ".join(name for family in _serving("text", known) for name in family.architectures)
    raise StartError(
        f"model: no pipeline serves the architecture {shown(checkpoint.architecture)}; text serves {names}"
    )


def find_family(pipeline: PipelineConfig, stage: str) -> tuple[Family, str, Checkpoint]:
    """With the module that loads the stage, and the checkpoint. Only its configs are fetched, if it has any."""
    (job, asker), model, known = _job(pipeline, stage), pipeline.model_of(stage), families()
    able = [family for family in known if job in family.runners]
    plain = [family for family in able if not family.locate]
    own_way = next((family for family in able if family.locate), None)
    if own_way and not (plain and _match(Checkpoint.locate(model, _NAMING), plain)):
        return own_way, own_way.runners[job], Checkpoint(Path(model))
    checkpoint = Checkpoint.locate(model, CONFIGS)
    if family := _match(checkpoint, plain):
        checkpoint = checkpoint if family.configs == CONFIGS else Checkpoint.locate(model, family.configs)
        return family, family.runners[job], checkpoint
    architecture = checkpoint.architecture
    other = next((kind for kind in KINDS if kind != job and _named(architecture, _serving(kind, known))), None)
    names = ", ".join(name for family in able for name in family.architectures)
    advice = f"it belongs in the {other} pipeline" if other else f"it serves {names}"
    raise StartError(f"model: {asker} cannot serve the architecture {shown(architecture)}; {advice}")


def _job(pipeline: PipelineConfig, stage: str) -> tuple[str, str]:
    """And who asks for it, in an error's words."""
    role, outlet = pipeline.role(stage), pipeline.outlet(stage)
    if pipeline.kind == "video":
        return "video", "the video pipeline"
    if TENSORS in pipeline.edge_types(stage):
        return "tensors", "a stage with a tensors edge"
    if role in _ROLE_JOBS:
        return role.value, f"a {role.value} stage"
    if outlet and pipeline.role(outlet.target) is Role.TALK:
        return "speech", "the stage before a talk stage"
    return "image" if pipeline.kind == "image" else "text", f"the {pipeline.kind} pipeline"


def _kind(family: Family) -> str:
    return "video" if family.runners.keys() == {"video"} else kind_of(list(family.stages.values()))


def _serving(kind: str, known: Iterable[Family]) -> list[Family]:
    return [family for family in known if kind in family.runners or (family.stages and _kind(family) == kind)]


def _named(architecture: str, candidates: Iterable[Family]) -> Family | None:
    return next((family for family in candidates if architecture in family.architectures), None)


def _by_name(checkpoint: Checkpoint, candidates: Sequence[Family]) -> Family | None:
    with suppress(StartError):  # it has no readable config
        family = _named(checkpoint.architecture, candidates)
        if family and not (family.declines and family.declines(checkpoint)):
            return family
    return None


def _match(checkpoint: Checkpoint, candidates: Sequence[Family]) -> Family | None:
    if family := _by_name(checkpoint, candidates):
        return family
    return next((family for family in candidates if family.recognizes and family.recognizes(checkpoint)), None)


def _stages_of(model: str, kind: str) -> Mapping[str, Role]:
    candidates = _serving(kind, families())
    if not any(family.stages for family in candidates):
        return {}
    try:
        family = _match(Checkpoint.locate(model, _NAMING), candidates)
    except StartError:
        if kind in DRAWING:  # the stages will say so; an export does not need the checkpoint
            return {}
        raise
    return family.stages if family else {}
