"""Reads and writes pipeline files. An error names the key, and the line or option that gave it."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from omni_backend.config import migrations
from omni_backend.config.document import Document, Key
from omni_backend.config.fields import FieldError, checks_of, parse_fields, unknown
from omni_backend.config.graph import build_graph, outputs_to_store
from omni_backend.config.nodes import Graph
from omni_backend.config.parameter_groups import Group, ParameterGroups
from omni_backend.config.query import check_defaults
from omni_backend.config.request_defaults import SETTING as DEFAULTS
from omni_backend.config.roles import CHUNKS, DRAWING, HANDOFFS, KINDS, TEXT_TO_SPEECH_ROLES, Role
from omni_backend.config.settings import (
    DEFAULT_MODEL,
    ConnectorConfig,
    Edge,
    PipelineConfig,
    StageConfig,
    TransferConfig,
    at_revision,
    plain_name,
)
from omni_backend.config.signature import Signature
from omni_backend.config.stage_settings import NOT_INHERITED, check_revision, configure_stages
from omni_backend.errors import StartError, shown

FILE_NAME = "pipeline.yaml"  # in an exported repository, inside the folder of the model NAME
MAX_FILE_BYTES = 1 << 20
StagesOf = Callable[[str, str], Mapping[str, Role]]  # from a model and a kind of pipeline
SignatureOf = Callable[[StageConfig], Signature]  # of a function or a Triton model. It raises ValueError.
_WHAT_A_STAGE_IS = ("role", "function", "triton_model")


def load_pipeline(
    source: str,
    model: str | None = None,
    overrides: Sequence[str] = (),
    stages_of: StagesOf = lambda model, kind: {},
    stage_kinds: Mapping[str, str] | None = None,
    signature_of: SignatureOf | None = None,
) -> PipelineConfig:
    """Builds and checks a pipeline's settings.

    `source` is a kind of pipeline or the path of a file. Each override is `dotted.key=value` or `--flag=value`.
    `stages_of` gives a checkpoint's own stages, if it has any. `stage_kinds` has the kind of each such stage's name.
    Without `signature_of`, the file must have the signatures, as an export does.
    """
    document = Document()
    if source in KINDS:
        document.tree["kind"] = source
    else:
        _read(document, Path(os.path.expanduser(source)))
    if model is not None:
        document.put(("model",), model, "--model")
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals or not key:
            raise StartError(f"--set: expected dotted.key=value, not {shown(override)}")
        origin = "--set"
        if key.startswith("--"):
            origin = key
            key = key.removeprefix("--").replace("-", "_")
        document.merge_option(tuple(key.strip().split(".")), value, origin)
    try:
        return _build(document, stages_of, stage_kinds or {}, signature_of or _stored_signature)
    except FieldError as error:
        raise document.error(tuple(error.field.split(".")), error.cause) from None


def dump_pipeline(config: PipelineConfig) -> str:
    tree = msgspec.to_builtins(config)
    if not any(stage.own_role for stage in config.stages.values()):  # without roles, the kind implies the edges
        tree.pop("edges", None)
    return yaml.safe_dump(tree, sort_keys=False)


def check_placement(config: PipelineConfig, on_ray: bool) -> None:
    for name, stage in config.stages.items():
        if stage.resources and not on_ray:
            raise StartError(f"stages.{name}.resources: needs omni serve --ray-address")
        if stage.gpus and on_ray:
            raise StartError(f"stages.{name}.devices: with --ray-address Ray chooses the GPUs, so give auto or cpu")


def _read(document: Document, path: Path) -> None:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise StartError(f"pipeline: not one of {', '.join(KINDS)}, and not a readable file: {error}") from None
    if len(content) > MAX_FILE_BYTES:
        raise StartError(f"pipeline: {path} is larger than {MAX_FILE_BYTES} bytes")
    document.merge_file(content, str(path))
    for section in (document.tree, *document.section(("stages",)).values()):
        if isinstance(section, dict):
            _resolve_paths(section, path.parent)


def _resolve_paths(section: dict[str, Any], folder: Path) -> None:
    """Resolves a section's relative paths against the pipeline file's folder.

    A model or adapter that is not found there may be a hub id, so it is left unchanged.
    """

    def beside(place: object) -> str:
        return os.path.join(folder, os.path.expanduser(place)) if isinstance(place, str) and place else ""

    for key in ("chat_template", "lora_folder", "voice_folder"):
        if path := beside(section.get(key)):
            section[key] = path
    if os.path.isdir(path := beside(section.get("model"))):
        section["model"] = os.path.realpath(path)
    if section.get("function"):
        section["function_folder"] = beside(section.get("function_folder") or ".")
        if os.path.isfile(path):  # A function's model may be a single file.
            section["model"] = os.path.realpath(path)
    if isinstance(adapters := section.get("lora_modules"), dict):
        for name, place in adapters.items():
            if os.path.exists(path := beside(place)):
                adapters[name] = os.path.realpath(path)


def _build(
    document: Document, stages_of: StagesOf, stage_kinds: Mapping[str, str], signature_of: SignatureOf
) -> PipelineConfig:
    """Builds the pipeline. Each stage inherits the top-level settings that have an effect on it."""
    stage_checks = checks_of(StageConfig)
    shared_checks = {key: check for key, check in stage_checks.items() if key not in NOT_INHERITED}
    sections = ("stages", "edges", "kv_transfer_config", DEFAULTS)
    top = document.parse((), checks_of(PipelineConfig) | shared_checks, *sections)
    shared = {key: top.pop(key) for key in shared_checks if key in top}
    own = {stage: _own_settings(document, stage, signature_of) for stage in document.section(("stages",))}
    check_revision(top.get("model"), shared.get("revision"), "revision")
    roles = _roles(
        top, own, lambda model, kind: stages_of(at_revision(model, shared.get("revision")), kind), stage_kinds
    )
    declared = {stage: StageConfig(**own.get(stage, {})) for stage in roles}
    graph = build_graph(declared, roles, _edges(document), top.get("outputs", {}), top.get("kind"))
    kind = graph.kind
    top["kind"] = kind
    top["outputs"] = outputs_to_store(graph, list(roles), top.get("outputs"))
    if kind in (*DRAWING, "embedding") and (given := sorted(top.keys() & {"session_timeout", "max_sessions"})):
        raise FieldError(given[0], f"a pipeline that {'draws' if kind in DRAWING else 'embeds'} has no conversations")
    speaks_text = any(role in TEXT_TO_SPEECH_ROLES for role in roles.values())
    if not speaks_text and (given := sorted(top.keys() & {"voice_folder", "max_voices"})):
        raise FieldError(given[0], "no stage of this pipeline turns text into speech")

    migrated = migrations.stage_defaults(top.pop("version", migrations.FORMAT_VERSION))
    stages = configure_stages(graph, own, shared, migrated, top.get("model", DEFAULT_MODEL))
    defaults: dict[str, Any] = {"name": kind.partition("-")[0], "model": DEFAULT_MODEL}
    transfer = _transfer(document, graph)
    if transfer.kv_connector == "inline" and any(stage.parallel.ranks > 1 for stage in stages.values()):
        raise FieldError("kv_transfer_config.kv_connector", "inline cannot reach a stage's further ranks")
    pipeline = PipelineConfig(
        version=migrations.FORMAT_VERSION,
        stages=stages,
        edges=graph.edges,
        kv_transfer_config=transfer,
        **defaults | top,
    )
    return _with_request_defaults(pipeline, graph, document)


def _own_settings(document: Document, stage: str, signature_of: SignatureOf) -> dict[str, Any]:
    """Returns the settings that the file gives one stage, with the signature of a function or a Triton model."""
    at = ("stages", stage)
    own = document.parse(at, checks_of(StageConfig), DEFAULTS, "signature")
    if "signature" in document.section(at):
        own["signature"] = Signature(**document.parse((*at, "signature"), checks_of(Signature)))
    given = [key for key in _WHAT_A_STAGE_IS if key in own]
    if len(given) > 1:
        raise FieldError(f"stages.{stage}.{given[1]}", f"give it or {given[0]}, not both")
    if given and given[0] != "role":
        try:
            own["signature"] = signature_of(StageConfig(**own))
        except ValueError as error:
            raise FieldError(f"stages.{stage}.{given[0]}", str(error)) from None
    return own


def _stored_signature(stage: StageConfig) -> Signature:
    if stage.signature is None:
        raise ValueError("its signature is missing; write the repository again with omni export")
    return stage.signature


def _with_request_defaults(pipeline: PipelineConfig, graph: Graph, document: Document) -> PipelineConfig:
    """Adds each `default_sampling_params`. They come last, since the graph decides which parameters exist."""
    groups = ParameterGroups(pipeline, graph)
    stages = {}
    given: dict[tuple[Group, str], Any] = {}
    for name, stage in pipeline.stages.items():
        at = ("stages", name, DEFAULTS)
        own = document.parse(at, groups.default_checks_for(name))
        for parameter, value in own.items():
            if given.setdefault((groups.of_stage(name), parameter), value) != value:
                raise document.error((*at, parameter), "another stage has another value, and a request has only one")
        stages[name] = replace(stage, default_sampling_params=own or None)
    shared = document.parse((DEFAULTS,), groups.default_checks_for(None))
    pipeline = replace(pipeline, stages=stages, default_sampling_params=shared or None)

    groups = ParameterGroups(pipeline, graph)
    for group in (groups.main, *groups.others):
        try:
            if group.params_class:
                check_defaults(group.params_class, group.defaults)
            else:
                parse_fields(group.checks, group.defaults)
        except FieldError as error:
            raise FieldError(f"{DEFAULTS}.{error.field}", error.cause) from None
        adapter = group.defaults.get("lora")
        if group.params_class and adapter and adapter not in group.adapters:
            raise FieldError(f"{DEFAULTS}.lora", f"lora_modules has no adapter {shown(adapter)}")
    return pipeline


def _roles(
    top: dict[str, Any], own: Mapping[str, Mapping[str, Any]], stages_of: StagesOf, stage_kinds: Mapping[str, str]
) -> dict[str, Role]:
    if any(key in values for values in own.values() for key in _WHAT_A_STAGE_IS):
        for stage, values in own.items():
            if values.keys().isdisjoint(_WHAT_A_STAGE_IS):
                raise FieldError(f"stages.{stage}", "needs a role, function or triton_model, since another has one")
            try:
                plain_name(stage)
            except ValueError as error:
                raise FieldError("stages", f"a stage's name {error}") from None
        return {stage: role for stage, values in own.items() if (role := StageConfig(**values).own_role)}
    kind = top.setdefault("kind", _infer_kind(top.get("name"), set(own), stage_kinds))
    roles = KINDS[kind]
    if top.get("model", DEFAULT_MODEL) != DEFAULT_MODEL:
        roles = dict(stages_of(top["model"], kind)) or roles
    for stage in own:
        if stage not in roles:
            raise FieldError(f"stages.{stage}", unknown(stage, roles).cause)
    return roles


def _edges(document: Document) -> list[Edge]:
    names = {"from": "source", "to": "target", "type": "type", "processor": "processor"}
    checks = {key: checks_of(Edge)[name] for key, name in names.items()}
    edges = []
    for index in document.section(("edges",)):
        values = document.parse(("edges", index), checks)
        if not {"from", "to"} <= values.keys():
            raise document.error(("edges", index), "the edge dangles: it needs both from and to")
        edges.append(Edge(**{names[key]: value for key, value in values.items()}))
    return edges


def _transfer(document: Document, graph: Graph) -> TransferConfig:
    at: Key = ("kv_transfer_config",)
    extra = document.parse((*at, "kv_connector_extra_config"), checks_of(ConnectorConfig))
    transfer = document.parse(at, checks_of(TransferConfig), "kv_connector_extra_config")
    types = {edge.type for edge in graph.edges}
    configures_handoff = bool(transfer.keys() - {"kv_connector"})
    configures_connector = bool(transfer or extra)
    if not HANDOFFS & types and (configures_handoff or (configures_connector and CHUNKS not in types)):
        raise document.error(at, f"this pipeline {'' if len(graph.nodes) > 1 else 'has one stage, and '}moves no pages")
    if transfer.get("kv_connector") == "inline" and (extra or "kv_lease_duration" in transfer):
        raise document.error(at, "the inline connector has no lease and no kv_connector_extra_config")
    if transfer.get("kv_connector") == "inline" and CHUNKS in types:
        raise document.error(at, "the inline connector carries no chunks")
    return TransferConfig(**transfer, kv_connector_extra_config=ConnectorConfig(**extra))


def _infer_kind(name: str | None, stages: set[str], stage_kinds: Mapping[str, str]) -> str:
    if stages & KINDS["text-split"].keys():
        return "text-split"
    if stages & {"asr", "tts"}:
        return "speech"
    if known := sorted(stages & stage_kinds.keys()):
        return stage_kinds[known[0]]
    # A video pipeline has the same stages as an image pipeline, so it is never inferred, and needs `kind: video`.
    return name if name in KINDS and name != "video" and "diffusion" not in stages else "image"
