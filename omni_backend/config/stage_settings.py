"""Gives each stage its settings, and refuses those that would have no effect."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from omni_backend.config.fields import FieldError
from omni_backend.config.graph import inputs_to_store
from omni_backend.config.nodes import Graph
from omni_backend.config.parallel import PARALLEL_KINDS
from omni_backend.config.parameter_groups import main_chains_of
from omni_backend.config.params import PARAMS_OF_KIND
from omni_backend.config.roles import CHUNKS, DRAWING, HANDOFFS, KINDS, SPEECH_ROLES, TENSORS, Role
from omni_backend.config.settings import DEFAULT_MODEL, ROLE_MODELS, Edge, StageConfig, default_model
from omni_backend.config.signature import Signature
from omni_backend.errors import StartError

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
_PAGED_STAGE_SETTINGS = _KV_SETTINGS | _MODEL_RUNNER_SETTINGS | _POOL_SETTINGS | {"cpu_offload"}
_FOR_CODECS = {"kernels", "enforce_eager", "enable_prefix_caching"}  # those of a paged stage that a codec has too
_PAGE_SETTINGS = _KV_SETTINGS - {"max_model_len"}
_INEFFECTIVE_FOR_EMBEDDINGS = _PAGE_SETTINGS.union(_POOL_SETTINGS, _ADAPTER_SETTINGS, _PARALLEL_SETTINGS)
NOT_INHERITED = ("role", "function", "triton_model", "kind", "inputs", "prompt", "gate", "function_folder", "model")
_SHARED_WITH_CONSUMER = (
    *("dtype", "block_size", "model", "revision", "variant", "load_format", "chat_template"),
    *_ADAPTER_SETTINGS,
)
_FOR_THE_PIPELINES_MODEL = {"revision", "variant"}  # At the top level, these apply only to the pipeline's model.
_FOR_CALLS = {"inputs", "gate", "signature", "max_num_seqs", "max_queue_size", "step_timeout", "num_replicas"}
_FOR_TRITON_MODELS = _FOR_CALLS | {"triton_model"}
_FOR_FUNCTIONS = _FOR_CALLS.union(
    ("function", "function_folder", "model", "admission_wait_ms"),
    ("devices", "gpu_memory_utilization", "cpu_threads", "resources"),
)


def configure_stages(
    graph: Graph,
    own: Mapping[str, Mapping[str, Any]],
    shared: Mapping[str, Any],
    migrated: Mapping[str, Any],
    pipeline_model: str,
) -> dict[str, StageConfig]:
    """Returns the stages in the graph's order.

    `own` has each stage's settings, `shared` the top-level ones, and `migrated` the defaults of an older format.
    """
    roles = {name: node.role for name, node in graph.nodes.items()}
    model_count = sum(role.is_model for role in roles.values())
    main_chains = main_chains_of(graph)
    stages = {}
    unused = set(shared)  # the top-level settings that no stage has inherited so far
    takes_model = False
    for stage, role in roles.items():
        chain = graph.chain_of(stage)
        values = dict(own.get(stage, {}))
        ineffective = _without_effect(stage, role, graph.edges, chain.kind)
        if refused := _non_default(ineffective, values):
            raise FieldError(f"stages.{stage}.{refused[0]}", f"has no effect on this {role.value} stage")
        if values.get("kind", chain.kind) != chain.kind:
            raise FieldError(f"stages.{stage}.kind", f"this stage is of the kind {chain.kind}")

        # From here on, `ineffective` also has what the stage may set itself, but does not inherit from the top level.
        model = values.get("model")
        if role.is_model:
            is_of_another_kind = bool(main_chains) and PARAMS_OF_KIND[chain.kind] is not PARAMS_OF_KIND[graph.kind]
            if is_of_another_kind and pipeline_model != DEFAULT_MODEL and role not in ROLE_MODELS:
                values.setdefault("model", DEFAULT_MODEL)  # The pipeline's model would not fit this stage.
            model = values.get("model") or default_model(role, pipeline_model, model_count)
            if "model" not in values and model == pipeline_model:
                takes_model = True
            else:
                ineffective |= _FOR_THE_PIPELINES_MODEL
            if main_chains and chain not in main_chains:
                ineffective.update(_ADAPTER_SETTINGS)
            if role is Role.TRANSCRIBE and model_count > 1:
                ineffective |= _PAGED_STAGE_SETTINGS  # At the top level, these are meant for the language model.
            values["kind"] = None if chain.kind == graph.kind else chain.kind
            if graph.kind == "speech" or roles != KINDS[graph.kind]:
                values["role"] = role.value  # An export must not need the checkpoint to know its stages.
        else:
            ineffective |= _only_for_models(values["signature"])
        values["inputs"] = inputs_to_store(graph, stage, values.get("inputs"))

        unused &= ineffective
        inherited = {key: value for key, value in {**migrated, **shared}.items() if key not in ineffective}
        stages[stage] = StageConfig(**inherited | values)
        _check_devices(stages[stage], f"stages.{stage}.devices" if "devices" in values else "devices")
        _check_adapters(stages[stage], inherited | values)
        check_revision(model, stages[stage].revision, f"stages.{stage}.revision")
    if refused := _non_default(unused, shared):
        raise FieldError(refused[0], "has no effect on any stage of this pipeline")
    if pipeline_model != DEFAULT_MODEL and not takes_model:
        raise FieldError("model", "no stage takes it; give it as the stage's own model")
    for edge in graph.edges:
        if edge.type in HANDOFFS:
            _check_can_share_pages(stages[edge.source], stages[edge.target])
    return stages


def _only_for_models(signature: Signature) -> set[str]:
    """Returns the top-level GPU settings that a function or a Triton model does not inherit.

    The top-level `gpu_memory_utilization` is the models' share. A function without a `device` argument gets no GPU.
    """
    if signature.takes_device:
        return {"gpu_memory_utilization"}
    return {"gpu_memory_utilization", "devices"}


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


def check_revision(model: str | None, revision: str | None, field: str) -> None:
    if model and revision and Path(model).is_dir():
        raise FieldError(field, "has no effect on a model that is a folder")


def _check_adapters(stage: StageConfig, values: Mapping[str, Any]) -> None:
    if stage.load_format == "dummy" and (given := _non_default({"lora_modules", "lora_folder"}, values)):
        raise FieldError(given[-1], "an adapter needs the real weights, and load_format is dummy")
    if not stage.lora_folder and (given := _non_default({"max_loras", "max_lora_rank"}, values)):
        raise FieldError(given[0], "has no effect without lora_folder")


def _without_effect(stage: str, role: Role, edges: Sequence[Edge], kind: str) -> set[str]:
    """Returns the names of the settings that have no effect on this stage."""
    if not role.is_model:
        effective = _FOR_FUNCTIONS if role is Role.FUNCTION else _FOR_TRITON_MODELS
        return set(StageConfig.__struct_fields__) - effective
    own = [edge for edge in edges if stage in (edge.source, edge.target)]
    streams = [edge for edge in own if edge.type == CHUNKS]
    ineffective = _ineffective_engine_settings(role, own)
    if role is Role.SPEAK:
        ineffective |= {"devices", "dtype", "load_format", "variant"}
    else:
        ineffective.add("voices")
    if kind in DRAWING or role not in (Role.GENERATE, Role.PREFILL, Role.DECODE):
        ineffective |= {"chat_template", "generation_config"}
    if kind not in DRAWING:
        ineffective.add("safety_checker")
    if not streams and role is not Role.SPEAK:
        ineffective.add("active_stream_window")
    if not any(edge.source == stage for edge in streams) and role is not Role.SPEAK:
        ineffective |= {"first_chunk_size", "chunk_size"}
    return ineffective | {"signature", "function_folder"}


def _ineffective_engine_settings(role: Role, edges: Sequence[Edge]) -> set[str]:
    """Returns the settings of the KV cache, the model runner and adapters that a stage with these edges lacks."""
    if role is Role.DRAW or any(edge.type == TENSORS for edge in edges):
        return _KV_SETTINGS | _INEFFECTIVE_WITHOUT_KV[role]
    if role is Role.EMBED:
        return set(_INEFFECTIVE_FOR_EMBEDDINGS)
    ineffective: set[str] = set()
    if not role.paged:
        ineffective |= _PAGED_STAGE_SETTINGS
    if role is Role.VOCODE:
        ineffective -= _FOR_CODECS
    if not role.paged or role in (Role.TRANSCRIBE, *SPEECH_ROLES):
        ineffective.update(_ADAPTER_SETTINGS)
    if role is not Role.DENOISE:
        ineffective.add("cfg_parallel_size")
    return ineffective


def _non_default(keys: set[str], values: Mapping[str, Any]) -> list[str]:
    return sorted(key for key in keys & values.keys() if values[key] != getattr(StageConfig(), key))
