"""Reads and writes pipeline files. An error names the key, and the line or option that gave it."""

import os
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from omni_backend.config import migrations
from omni_backend.config.document import Document, Key
from omni_backend.config.fields import FieldError, checks_of, unknown
from omni_backend.config.graph import chain
from omni_backend.config.parallel import PARALLEL_KINDS
from omni_backend.config.query import check_defaults
from omni_backend.config.request_defaults import SETTING as DEFAULTS
from omni_backend.config.request_defaults import default_checks
from omni_backend.config.roles import CHUNKS, DRAWING, HANDOFFS, KINDS, TENSORS, Role, kind_of
from omni_backend.config.settings import (
    DEFAULT_MODEL,
    ConnectorConfig,
    Edge,
    PipelineConfig,
    StageConfig,
    TransferConfig,
    at_revision,
    default_model,
    plain_name,
)
from omni_backend.errors import StartError, shown

FILE_NAME = "pipeline.yaml"  # in an exported repository, inside the folder of the model NAME
MAX_FILE_BYTES = 1 << 20
StagesOf = Callable[[str, str], Mapping[str, Role]]  # from a model and a kind of pipeline
_KV_SETTINGS = {"block_size", "max_model_len", "max_rows_per_request", "expert_parallel_size"}
_PARALLEL_SETTINGS = {f"{kind}_parallel_size" for kind in PARALLEL_KINDS}
_MODEL_RUNNER_SETTINGS = _PARALLEL_SETTINGS | {"max_num_batched_tokens", "quantization", "enforce_eager", "kernels"}
_POOL_SETTINGS = {"gpu_memory_utilization", "kv_cache_memory_bytes", "enable_prefix_caching"}
# By role, the further settings that have no effect on a stage of a diffusion pipeline that has no KV cache.
_INEFFECTIVE_WITHOUT_KV = {
    Role.DRAW: {"kv_cache_memory_bytes"},
    Role.ENCODE: _MODEL_RUNNER_SETTINGS | {"gpu_memory_utilization", "step_execution"},
    Role.DENOISE: {"enable_prefix_caching"},
    Role.DIFFUSE: {"enable_prefix_caching"},
    Role.RENDER: _MODEL_RUNNER_SETTINGS | {"enable_prefix_caching", "step_execution", "cpu_offload"},
}
_ADAPTER_SETTINGS = ("lora_modules", "lora_folder", "max_loras", "max_lora_rank")
_PAGE_SETTINGS = _KV_SETTINGS - {"max_model_len"}
_INEFFECTIVE_FOR_EMBEDDINGS = _PAGE_SETTINGS.union(_POOL_SETTINGS, _ADAPTER_SETTINGS, _PARALLEL_SETTINGS)
_NOT_INHERITED = ("role", "function", "triton_model", "kind", "inputs", "prompt", "gate", "function_folder", "model")
_SHARED_WITH_CONSUMER = (
    *("dtype", "block_size", "model", "revision", "variant", "load_format", "chat_template"),
    *_ADAPTER_SETTINGS,
)


def load_pipeline(
    source: str,
    model: str | None = None,
    overrides: Sequence[str] = (),
    stages_of: StagesOf = lambda model, kind: {},
    stage_kinds: Mapping[str, str] | None = None,
) -> PipelineConfig:
    """Builds and checks a pipeline's settings.

    `source` is a kind of pipeline or the path of a file. Each override is `dotted.key=value` or `--flag=value`.
    `stages_of` gives a checkpoint's own stages, if it has any. `stage_kinds` has the kind of each such stage's name.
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
        return _build(document, stages_of, stage_kinds or {})
    except FieldError as error:
        raise document.error(tuple(error.field.split(".")), error.cause) from None


def dump_pipeline(config: PipelineConfig) -> str:
    tree = msgspec.to_builtins(config)
    if not any(stage.role for stage in config.stages.values()):  # without roles, the kind implies the edges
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

    for key in ("chat_template", "lora_folder"):
        if path := beside(section.get(key)):
            section[key] = path
    if os.path.isdir(path := beside(section.get("model"))):
        section["model"] = os.path.realpath(path)
    if isinstance(adapters := section.get("lora_modules"), dict):
        for name, place in adapters.items():
            if os.path.exists(path := beside(place)):
                adapters[name] = os.path.realpath(path)


def _build(document: Document, stages_of: StagesOf, stage_kinds: Mapping[str, str]) -> PipelineConfig:
    """Builds the pipeline. Each stage inherits the top-level settings that have an effect on it."""
    stage_checks = checks_of(StageConfig)
    shared_checks = {key: check for key, check in stage_checks.items() if key not in _NOT_INHERITED}
    sections = ("stages", "edges", "kv_transfer_config", DEFAULTS)
    top = document.parse((), checks_of(PipelineConfig) | shared_checks, *sections)
    shared = {key: top.pop(key) for key in shared_checks if key in top}
    own = {stage: document.parse(("stages", stage), stage_checks, DEFAULTS) for stage in document.section(("stages",))}
    _check_revision(top.get("model"), shared.get("revision"), "revision")
    roles = _roles(
        top, own, lambda model, kind: stages_of(at_revision(model, shared.get("revision")), kind), stage_kinds
    )
    order, edges = chain(roles, _edges(document) if "edges" in document.tree else None)
    kind = top.setdefault("kind", kind_of(list(roles.values())))
    if ("image" if kind in DRAWING else kind) != kind_of(list(roles.values())):
        raise FieldError("kind", f"these stages make a pipeline of the kind {kind_of(list(roles.values()))}")
    if kind in (*DRAWING, "embedding") and (given := sorted(top.keys() & {"session_timeout", "max_sessions"})):
        raise FieldError(given[0], f"a pipeline that {'draws' if kind in DRAWING else 'embeds'} has no conversations")

    migrated = migrations.stage_defaults(top.pop("version", migrations.FORMAT_VERSION))
    stages = {}
    unused = set(shared)  # the top-level settings that no stage has inherited so far
    pipeline_model = top.get("model", DEFAULT_MODEL)
    takes_model = False
    for stage in order:
        ineffective = _without_effect(stage, roles[stage], edges, kind)
        if refused := _non_default(ineffective, own.get(stage, {})):
            raise FieldError(f"stages.{stage}.{refused[0]}", f"has no effect on this {roles[stage].value} stage")
        own_model = own.get(stage, {}).get("model")
        model = own_model or default_model(roles[stage], pipeline_model, len(order))
        if not own_model and model == pipeline_model:
            takes_model = True
        else:
            ineffective |= {"revision", "variant"}  # at the top level, these apply only to the pipeline's model
        unused &= ineffective
        inherited = {key: value for key, value in (migrated | shared).items() if key not in ineffective}
        values = inherited | own.get(stage, {})
        if kind == "speech" or roles != KINDS[kind]:  # an export must not need the checkpoint to know its stages
            values["role"] = roles[stage].value
        stages[stage] = StageConfig(**values)
        _check_devices(stages[stage], f"stages.{stage}.devices" if "devices" in own.get(stage, {}) else "devices")
        _check_adapters(stages[stage], values)
        _check_revision(model, stages[stage].revision, f"stages.{stage}.revision")
    if refused := _non_default(unused, shared):
        raise FieldError(refused[0], "has no effect on any stage of this pipeline")
    if pipeline_model != DEFAULT_MODEL and not takes_model:
        raise FieldError("model", "no stage takes it; give it as the stage's own model")
    for before, after in pairwise(order):
        if roles[before].produces:
            _check_can_share_pages(stages[before], stages[after])

    defaults: dict[str, Any] = {"name": kind.partition("-")[0], "model": DEFAULT_MODEL}
    transfer = _transfer(document, edges)
    if transfer.kv_connector == "inline" and any(stage.parallel.ranks > 1 for stage in stages.values()):
        raise FieldError("kv_transfer_config.kv_connector", "inline cannot reach a stage's further ranks")
    pipeline = PipelineConfig(
        version=migrations.FORMAT_VERSION, stages=stages, edges=edges, kv_transfer_config=transfer, **defaults | top
    )
    return _with_request_defaults(pipeline, document)


def _with_request_defaults(pipeline: PipelineConfig, document: Document) -> PipelineConfig:
    """Adds each `default_sampling_params`. They come last, since the pipeline's kind decides which parameters exist."""
    checks = default_checks(pipeline.params)
    stages = {}
    given: dict[str, Any] = {}
    for name, stage in pipeline.stages.items():
        at = ("stages", name, DEFAULTS)
        own = document.parse(at, checks)
        for parameter, value in own.items():
            if given.setdefault(parameter, value) != value:
                raise document.error((*at, parameter), "another stage has another value, and a request has only one")
        stages[name] = replace(stage, default_sampling_params=own or None)
    pipeline = replace(pipeline, stages=stages, default_sampling_params=document.parse((DEFAULTS,), checks) or None)

    defaults = pipeline.request_defaults
    try:
        check_defaults(pipeline.params, defaults)
    except FieldError as error:
        raise FieldError(f"{DEFAULTS}.{error.field}", error.cause) from None
    adapter = defaults.get("lora")
    if adapter and adapter not in pipeline.adapters:
        raise FieldError(f"{DEFAULTS}.lora", f"lora_modules has no adapter {shown(adapter)}")
    return pipeline


def _check_can_share_pages(producer: StageConfig, consumer: StageConfig) -> None:
    for setting in _SHARED_WITH_CONSUMER:
        if getattr(producer, setting) != getattr(consumer, setting):
            raise StartError(f"{setting}: pages move between the stages, so all need the same; set it at the top")


def _check_devices(stage: StageConfig, field: str) -> None:
    gpus = stage.gpus
    ranks = stage.parallel.ranks
    if len(gpus) % ranks:
        raise FieldError(field, f"names {len(gpus)} GPU(s), and each replica takes {ranks}, one for each rank")
    if any(len(set(gpus[first : first + ranks])) < ranks for first in range(0, len(gpus), ranks)):
        raise FieldError(field, "gives one GPU to two ranks of a replica")


def _check_revision(model: str | None, revision: str | None, field: str) -> None:
    if model and revision and Path(model).is_dir():
        raise FieldError(field, "has no effect on a model that is a folder")


def _check_adapters(stage: StageConfig, values: Mapping[str, Any]) -> None:
    if stage.load_format == "dummy" and (given := _non_default({"lora_modules", "lora_folder"}, values)):
        raise FieldError(given[-1], "an adapter needs the real weights, and load_format is dummy")
    if not stage.lora_folder and (given := _non_default({"max_loras", "max_lora_rank"}, values)):
        raise FieldError(given[0], "has no effect without lora_folder")


def _roles(
    top: dict[str, Any], own: Mapping[str, Mapping[str, Any]], stages_of: StagesOf, stage_kinds: Mapping[str, str]
) -> dict[str, Role]:
    if any("role" in values for values in own.values()):
        for stage, values in own.items():
            if "role" not in values:
                raise FieldError(f"stages.{stage}", "needs a role, since another stage has one")
            try:
                plain_name(stage)
            except ValueError as error:
                raise FieldError("stages", f"a stage's name {error}") from None
        return {stage: Role(values["role"]) for stage, values in own.items()}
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


def _without_effect(stage: str, role: Role, edges: Sequence[Edge], kind: str) -> set[str]:
    """Returns the names of the settings that have no effect on this stage."""
    own = [edge for edge in edges if stage in (edge.source, edge.target)]
    streams = [edge for edge in own if edge.type == CHUNKS]
    if role is Role.DRAW or any(edge.type == TENSORS for edge in own):
        ineffective = _KV_SETTINGS | _INEFFECTIVE_WITHOUT_KV[role]
    elif role is Role.EMBED:
        ineffective = set(_INEFFECTIVE_FOR_EMBEDDINGS)
    else:
        ineffective = set() if role.paged else _KV_SETTINGS | _MODEL_RUNNER_SETTINGS | _POOL_SETTINGS | {"cpu_offload"}
        if not role.paged or role is Role.TALK:
            ineffective |= set(_ADAPTER_SETTINGS)
        if role is not Role.DENOISE:
            ineffective.add("cfg_parallel_size")
    ineffective |= {"devices", "dtype", "load_format", "variant"} if role is Role.SPEAK else {"voices"}
    if kind in DRAWING or role not in (Role.GENERATE, Role.PREFILL, Role.DECODE):
        ineffective |= {"chat_template", "generation_config"}
    if kind not in DRAWING:
        ineffective.add("safety_checker")
    if not streams and role is not Role.SPEAK:
        ineffective.add("active_stream_window")
    if not any(edge.source == stage for edge in streams) and role is not Role.SPEAK:
        ineffective |= {"first_chunk_size", "chunk_size"}
    return ineffective


def _non_default(keys: set[str], values: Mapping[str, Any]) -> list[str]:
    return sorted(key for key in keys & values.keys() if values[key] != getattr(StageConfig(), key))


def _transfer(document: Document, edges: Sequence[Edge]) -> TransferConfig:
    at: Key = ("kv_transfer_config",)
    extra = document.parse((*at, "kv_connector_extra_config"), checks_of(ConnectorConfig))
    transfer = document.parse(at, checks_of(TransferConfig), "kv_connector_extra_config")
    types = {edge.type for edge in edges}
    configures_handoff = bool(transfer.keys() - {"kv_connector"})
    configures_connector = bool(transfer or extra)
    if not HANDOFFS & types and (configures_handoff or (configures_connector and CHUNKS not in types)):
        raise document.error(at, f"this pipeline {'' if edges else 'has one stage, and '}moves no pages")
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
