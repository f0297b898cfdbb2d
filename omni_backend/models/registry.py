"""Finds the model family that serves a checkpoint.

A family is a group of architectures that share an implementation. To add one, create a folder beside this file, define
`FAMILY` in its `__init__.py`, and add the folder's name to `FAMILIES`.

A pipeline's kind is what it serves, such as text, speech, image or video. A job is a key of `Family.runners`: it says
what a stage has to do, and so selects the module that loads the stage.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from omni_backend.config.pipeline_file import load_pipeline
from omni_backend.config.roles import DRAWING, KINDS, SPEECH_ROLES, TENSORS, Role, kind_of
from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.config.signature import Signature
from omni_backend.errors import StartError, shown
from omni_backend.functions.declaration import signature_of_function
from omni_backend.loading.checkpoint import CONFIGS, MODULAR_INDEX, PIPELINE_INDEX, Checkpoint
from omni_backend.loading.triton_config import signature_of_triton_model
from omni_backend.runners.family import Family

FAMILIES = (
    "causal_lm",
    "vision_lm",
    "gemma3",
    "gpt_oss",
    "qwen3_5",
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
    "qwen3_tts",
    "whisper",
    "qwen3_asr",
    "piper",
    "embedding",
    "stand_in",
)
# This family is not among those, since it takes a checkpoint only if none of them does, or if `model_impl` asks for it.
TRANSFORMERS_BACKEND: Family = import_module(f"{__package__}.transformers_backend").FAMILY
ENTRY_POINTS = "omni_backend.families"
# If several kinds of pipeline can serve a checkpoint, the first of these is chosen.
_KINDS_BY_PREFERENCE = ("text", "speech", "image", "video")
# A stage with one of these roles has the role's name as its job.
_ROLE_JOBS = (Role.DRAW, Role.TRANSCRIBE, *SPEECH_ROLES)
_ARCHITECTURE_FILES = ("config.json", PIPELINE_INDEX, MODULAR_INDEX)


def families() -> list[Family]:
    """Returns all families. Plug-ins from other packages come first, so that they can replace a built-in family."""
    plug_ins = [_load_plug_in(point) for point in entry_points(group=ENTRY_POINTS)]
    return plug_ins + [import_module(f"{__package__}.{name}").FAMILY for name in FAMILIES]


def open_pipeline(
    source: str, model: str | None = None, overrides: Sequence[str] = (), repositories: Sequence[Path] = ()
) -> PipelineConfig:
    """Loads a pipeline's config as `load_pipeline` does, and lets the checkpoint's family choose the stages.

    A stage's `triton_model` is looked for in the `repositories`.
    """
    # A family may have stage names of its own, such as "thinker". This maps each of them to its kind of pipeline.
    kind_of_stage = {}
    for family in families():
        for stage in family.stages:
            if stage not in KINDS[_kind_of_family(family)]:
                kind_of_stage[stage] = _kind_of_family(family)
    return load_pipeline(source, model, overrides, _stages_of, kind_of_stage, partial(_signature_of, repositories))


def _signature_of(repositories: Sequence[Path], stage: StageConfig) -> Signature:
    if stage.triton_model:
        return stage.signature or signature_of_triton_model(stage.triton_model, repositories)
    return signature_of_function(stage)


def kind_of_model(model: str) -> str:
    """Returns the kind of pipeline that serves a checkpoint."""
    checkpoint = Checkpoint.locate(model, CONFIGS)
    known = families()
    # An embedding model may have a language model's architecture, as Qwen3-Embedding does.
    if _match(checkpoint, _families_serving("embedding", known)):
        return "embedding"
    # A family that lists the architecture takes precedence over one that only recognizes the checkpoint's files.
    for find in (_match_by_name, _match):
        for kind in _KINDS_BY_PREFERENCE:
            if family := find(checkpoint, _families_serving(kind, known)):
                return family.kind_of(checkpoint) if family.kind_of else kind
    if _recognizes(TRANSFORMERS_BACKEND, checkpoint):
        return "text"
    names = _architecture_names(_families_serving("text", known))
    raise StartError(
        f"model: no pipeline serves the architecture {shown(checkpoint.architecture)}; text serves {names}"
    )


def find_family(pipeline: PipelineConfig, stage: str) -> tuple[Family, str, Checkpoint]:
    """Returns a stage's family, the name of the module that loads the stage, and the checkpoint.

    Only the checkpoint's config files are downloaded, and not its weights.
    """
    job, job_description = _job(pipeline, stage)
    model = pipeline.model_of(stage)
    model_impl = pipeline.stages[stage].model_impl
    if model_impl == "transformers" and job == "text":
        return TRANSFORMERS_BACKEND, TRANSFORMERS_BACKEND.runners[job], Checkpoint.locate(model, CONFIGS)
    # A pipeline's settings also reach its speech stages, which have only one implementation.
    # The family of embedding models reads `model_impl` itself.
    exempt_roles = (Role.TRANSCRIBE, *SPEECH_ROLES, Role.EMBED)
    if model_impl == "transformers" and pipeline.role(stage) not in exempt_roles:
        raise StartError(f"model_impl: the transformers backend only generates text, and cannot run {job_description}")
    known = families()
    candidates_for_job = [family for family in known if job in family.runners]

    # A family that defines `locate` serves checkpoints without a config.json.
    # It is the fallback for a checkpoint that no other family matches.
    with_configs = [family for family in candidates_for_job if not family.locate]
    without_configs = next((family for family in candidates_for_job if family.locate), None)
    if without_configs:
        is_matched = with_configs and _match(Checkpoint.locate(model, _ARCHITECTURE_FILES), with_configs)
        if not is_matched:
            return without_configs, without_configs.runners[job], Checkpoint(Path(model))

    checkpoint = Checkpoint.locate(model, CONFIGS)
    family = _match(checkpoint, with_configs)
    if family:
        if family.configs != CONFIGS:
            checkpoint = Checkpoint.locate(model, family.configs)
        return family, family.runners[job], checkpoint

    architecture = checkpoint.architecture
    other_kinds = [
        kind for kind in KINDS if kind != job and _family_listing(architecture, _families_serving(kind, known))
    ]
    if other_kinds:
        advice = f"it belongs in the {other_kinds[0]} pipeline"
    elif job == "text" and _recognizes(TRANSFORMERS_BACKEND, checkpoint):
        if model_impl == "auto":
            return TRANSFORMERS_BACKEND, TRANSFORMERS_BACKEND.runners[job], checkpoint
        advice = "it has no native model, so set model_impl to auto"
    else:
        advice = f"it serves {_architecture_names(candidates_for_job)}"
    raise StartError(f"model: {job_description} cannot serve the architecture {shown(architecture)}; {advice}")


def _load_plug_in(point: EntryPoint) -> Family:
    """Returns the family that another package registers as an entry point.

    An entry point whose name is JOB.ARCHITECTURE points to the module that loads the stage for that job. Any other
    entry point must point to a `Family`.
    """
    job, dot, architecture = point.name.partition(".")
    if dot:
        return Family((architecture,), {job: point.value})
    try:
        family = point.load()
    except Exception as error:  # Importing the plug-in runs its code, which may raise anything.
        raise StartError(f"the family {shown(point.name)} of another package did not load: {error!r}") from None
    if not isinstance(family, Family):
        raise StartError(f"the entry point {shown(point.name)} of {ENTRY_POINTS} is not a Family")
    return family


def _job(pipeline: PipelineConfig, stage: str) -> tuple[str, str]:
    """Returns a stage's job, and a description of the stage for error messages."""
    role = pipeline.role(stage)
    outgoing_edge = pipeline.outlet(stage)
    kind = pipeline.kind_of(stage)
    description = f"the {kind} pipeline" if kind == pipeline.kind else f"the {kind} stage {stage}"
    if kind in ("video", "embedding"):
        return kind, description
    if TENSORS in pipeline.edge_types(stage):
        return "tensors", "a stage with a tensors edge"
    if role in _ROLE_JOBS:
        return role.value, f"a {role.value} stage"
    if outgoing_edge and pipeline.role(outgoing_edge.target) is Role.TALK:
        return "speech", "the stage before a talk stage"
    return "image" if kind == "image" else "text", description


def _kind_of_family(family: Family) -> str:
    """Returns the kind of pipeline that consists of the stages in `family.stages`."""
    if family.runners.keys() == {"video"}:  # The roles alone do not tell a video pipeline from an image pipeline.
        return "video"
    return kind_of(list(family.stages.values()))


def _families_serving(kind: str, known: Iterable[Family]) -> list[Family]:
    return [family for family in known if kind in family.runners or (family.stages and _kind_of_family(family) == kind)]


def _architecture_names(candidates: Iterable[Family]) -> str:
    return ", ".join(name for family in candidates for name in family.architectures)


def _family_listing(architecture: str, candidates: Iterable[Family]) -> Family | None:
    return next((family for family in candidates if architecture in family.architectures), None)


def _match_by_name(checkpoint: Checkpoint, candidates: Sequence[Family]) -> Family | None:
    """Returns the first family that lists the checkpoint's architecture, or None if that family declines it."""
    try:
        family = _family_listing(checkpoint.architecture, candidates)
        if family and family.declines and family.declines(checkpoint):
            return None
    except StartError:  # the checkpoint has no readable config
        return None
    return family


def _match(checkpoint: Checkpoint, candidates: Sequence[Family]) -> Family | None:
    """Returns the family that lists the checkpoint's architecture, or else the first that recognizes its files."""
    if family := _match_by_name(checkpoint, candidates):
        return family
    return next((family for family in candidates if _recognizes(family, checkpoint)), None)


def _recognizes(family: Family, checkpoint: Checkpoint) -> bool:
    try:
        return family.recognizes is not None and family.recognizes(checkpoint)
    except StartError:  # a config that this family cannot read does not rule out the other families
        return False


def _stages_of(model: str, kind: str) -> Mapping[str, Role]:
    """Returns the stages that the model's family declares. An empty result selects the kind's default stages."""
    candidates = _families_serving(kind, families())
    if not any(family.stages for family in candidates):
        return {}
    try:
        family = _match(Checkpoint.locate(model, _ARCHITECTURE_FILES), candidates)
    except StartError:
        # An image or video pipeline can be exported without its checkpoint, so it gets the default stages here.
        # The stage reports the same error when it starts.
        if kind in DRAWING:
            return {}
        raise
    return family.stages if family else {}
