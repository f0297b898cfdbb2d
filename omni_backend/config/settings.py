"""Defines a pipeline's settings, with their defaults and limits. None leaves the choice to the stage."""

import os
from importlib.metadata import entry_points
from typing import Annotated, Any

from msgspec import Struct

from omni_backend.config.fields import boolean, byte_size, choice, integer, matching, number, text, token_count
from omni_backend.config.migrations import known_version
from omni_backend.config.parallel import PARALLEL_KINDS, ParallelConfig
from omni_backend.config.params import MAX_TIMEOUT, PARAMS_OF_KIND, Params
from omni_backend.config.prompt_template import prompt_template
from omni_backend.config.roles import CHUNKS, DRAWING, HANDOFFS, KINDS, Role
from omni_backend.config.signature import Signature, by_name
from omni_backend.errors import shown

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These roles have their own default checkpoint, in place of the pipeline's `model`.
ROLE_MODELS = {
    Role.TRANSCRIBE: "openai/whisper-tiny",
    Role.SPEAK: "rhasspy/piper-voices",
    Role.EMBED: "sentence-transformers/all-MiniLM-L6-v2",
}
BLOCK_SIZE = 16
CONNECTOR_GROUP = "omni_backend.connectors"  # the entry point group in which packages register connectors
MAX_REPLICAS = 1024
MAX_ADAPTERS = 256
WHOLE_CHECKPOINT = -1  # as max_model_len, it asks for the checkpoint's whole context length
_PATH = r"[^\x00-\x1f]{1,4096}"
_VLLM_DTYPES = {"half": "float16", "float": "float32"}


def _model_len(value: object) -> int:
    return WHOLE_CHECKPOINT if str(value) in ("auto", "-1") else int(token_count(1, 1 << 24)(value))


def _dtype(value: object) -> str:
    name: str = choice("auto", "float32", "bfloat16", "float16", *_VLLM_DTYPES)(value)
    return _VLLM_DTYPES.get(name, name)


def _model_impl(value: object) -> str:
    """Takes vLLM's `vllm` for `native`."""
    return "native" if value == "vllm" else str(choice("auto", "native", "transformers")(value))


def _generation_config(value: object) -> bool:
    """Takes a boolean, or vLLM's `auto` for the checkpoint's defaults and `vllm` for the server's own."""
    return value == "auto" if value in ("auto", "vllm") else boolean(value)


def _resources(value: object) -> dict[str, float]:
    if not isinstance(value, dict) or not value:
        raise ValueError("must map names of Ray's custom resources to amounts")
    if own := sorted(value.keys() & {"CPU", "GPU", "memory", "object_store_memory", "bundle"}):
        raise ValueError(f"{own[0]} is not a custom resource; cores follow from cpu_threads, and GPUs from the ranks")
    name = matching(r"[\w:./-]{1,128}", "named with letters, digits and _:./-")
    amounts = {name(key): number(0.0001, 1e9)(amount) for key, amount in value.items()}
    if any(amount > 1 and amount % 1 for amount in amounts.values()):
        raise ValueError("an amount above 1 must be whole")
    return amounts


def _connector(value: object) -> object:
    own = ("nixl", "mooncake", "inline")
    return value if value in own else choice(*own, *sorted(entry_points(group=CONNECTOR_GROUP).names))(value)


def _names(value: object) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    if len(names) > 64 or not all(name and isinstance(name, str) for name in names):
        raise ValueError(f"must be a name or a list of up to 64, not {shown(value)}")
    return tuple(map(text(1024), names))


def _path(value: object) -> str:
    return os.path.abspath(os.path.expanduser(matching(_PATH, "a path")(value)))


def _absolute_folder(value: object) -> str:
    if not os.path.isabs(path := os.path.expanduser(matching(_PATH, "the absolute path of a folder")(value))):
        raise ValueError(f"must be the absolute path of a folder, not {shown(value)}")
    return path


def _checkpoint(value: object) -> str:
    return os.path.expanduser(matching(_PATH, "a hub id or a folder")(value))


_ranks = integer(1, 64)
_revision = matching(r"(?!.*\.\.)\w[\w./-]{0,255}", "a branch, a tag or a commit")
_python_name = matching(r"\w+([.:]\w+)+", "a name such as package.module.name")
_triton_name = matching(r"\w[\w.+-]{0,127}", "the name of a model's folder")
_source = matching(r"none|[\w-]{1,64}\.\w[\w.:/-]{0,127}", "a stage's output such as rewrite.text")
plain_name = matching(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", "up to 64 letters, digits, _ and -")


def _adapters(value: object) -> dict[str, str] | None:
    if not isinstance(value, dict) or len(value) > MAX_ADAPTERS:
        raise ValueError(f"must map up to {MAX_ADAPTERS} names to files, folders or hub ids, not {shown(value)}")
    places = {plain_name(name): _checkpoint(place) for name, place in value.items()}
    return {name: os.path.realpath(at) if os.path.exists(at) else at for name, at in places.items()} or None


def default_model(role: Role, pipeline_model: str, stage_count: int) -> str:
    """Gives the checkpoint of a stage that names none. A pipeline's only model takes a `model` that was given."""
    if stage_count == 1 and pipeline_model != DEFAULT_MODEL:
        return pipeline_model
    return ROLE_MODELS.get(role, pipeline_model)


def at_revision(model: str, revision: str | None) -> str:
    return f"{model}@{revision}" if revision else model


class StageConfig(Struct, frozen=True, omit_defaults=True):
    # What the stage is. With none of these three, the pipeline's kind decides.
    role: Annotated[str | None, choice(*(role.value for role in Role if role.is_model))] = None
    function: Annotated[str | None, _python_name] = None
    triton_model: Annotated[str | None, _triton_name] = None

    # Its place in the graph.
    kind: Annotated[str | None, choice(*KINDS)] = None  # of its chain, if that is not the pipeline's
    inputs: Annotated[dict[str, str] | None, by_name(_source)] = None
    prompt: Annotated[str | None, prompt_template] = None
    gate: Annotated[bool, boolean] = False
    signature: Signature | None = None  # of its function or Triton model
    function_folder: Annotated[str | None, _path] = None  # where the function's module is looked for first

    model: Annotated[str | None, _checkpoint] = None
    revision: Annotated[str | None, _revision] = None
    variant: Annotated[str | None, matching(r"\w[\w-]{0,31}", "a name such as fp16")] = None
    devices: Annotated[str, matching(r"auto|cpu|\d{1,3}(, ?\d{1,3}){0,255}", 'auto, cpu, or GPUs such as "0,1"')] = (
        "auto"
    )
    cpu_threads: Annotated[int | None, integer(1, 1024)] = None
    dtype: Annotated[str, _dtype] = "auto"
    block_size: Annotated[int | None, integer(1, 1024)] = None
    max_num_seqs: Annotated[int, integer(1, 4096)] = 64
    max_num_batched_tokens: Annotated[int | None, token_count(1, 1 << 20)] = None
    max_model_len: Annotated[int | None, _model_len] = None
    max_queue_size: Annotated[int, integer(0, 100_000)] = 256
    max_rows_per_request: Annotated[int | None, integer(1, 8)] = None
    gpu_memory_utilization: Annotated[float | None, number(0, 1, above=True)] = None
    kv_cache_memory_bytes: Annotated[int | None, byte_size] = None
    enable_prefix_caching: Annotated[bool, boolean] = True
    admission_wait_ms: Annotated[float, number(0, 60_000)] = 0.0
    step_execution: Annotated[bool, boolean] = True
    step_timeout: Annotated[float, number(0.1, MAX_TIMEOUT)] = 300.0
    scheduler_cls: Annotated[str | None, _python_name] = None
    model_impl: Annotated[str, _model_impl] = "auto"
    language_model_only: Annotated[bool, boolean] = False
    load_format: Annotated[str, choice("auto", "dummy")] = "auto"
    kernels: Annotated[str, choice("auto", "triton", "native", "torch")] = "auto"
    enforce_eager: Annotated[bool, boolean] = False
    num_replicas: Annotated[int, integer(1, MAX_REPLICAS)] = 1
    resources: Annotated[dict[str, float] | None, _resources] = None
    active_stream_window: Annotated[int, integer(0, 4096)] = 0
    first_chunk_size: Annotated[int | None, integer(1, 4096)] = None
    chunk_size: Annotated[int | None, integer(1, 4096)] = None
    voices: Annotated[str | None, matching(r"\w[\w-]{0,63}(, ?\w[\w-]{0,63}){0,63}", "names with commas between")] = (
        None
    )
    quantization: Annotated[str | None, choice("int4", "int8", "fp8")] = None
    cpu_offload: Annotated[bool | None, boolean] = None
    share_weights: Annotated[bool, boolean] = True
    lora_modules: Annotated[dict[str, str] | None, _adapters] = None
    lora_folder: Annotated[str | None, _path] = None
    max_loras: Annotated[int, integer(1, 16)] = 4
    max_lora_rank: Annotated[int, integer(1, 512)] = 16
    chat_template: Annotated[str | None, _path] = None
    generation_config: Annotated[bool, _generation_config] = True
    default_sampling_params: dict[str, Any] | None = None
    safety_checker: Annotated[bool, boolean] = True
    profiler: Annotated[str | None, _absolute_folder] = None
    tensor_parallel_size: Annotated[int, _ranks] = 1
    cfg_parallel_size: Annotated[int, _ranks] = 1
    sequence_parallel_size: Annotated[int, _ranks] = 1
    pipeline_parallel_size: Annotated[int, _ranks] = 1
    expert_parallel_size: Annotated[int, _ranks] = 1

    @property
    def own_role(self) -> Role | None:
        if self.function:
            return Role.FUNCTION
        if self.triton_model:
            return Role.TRITON_MODEL
        return Role(self.role) if self.role else None

    @property
    def gpus(self) -> list[int]:
        """Returns the indices of the GPUs that `devices` names."""
        return [] if self.devices in ("auto", "cpu") else list(map(int, self.devices.split(",")))

    @property
    def function_asks_for_gpu(self) -> bool:
        """Tells whether the stage is a function that gets a GPU, if the machine has one."""
        if self.function is None or self.devices == "cpu":
            return False
        takes_device = self.signature is not None and self.signature.takes_device
        return takes_device or bool(self.gpus or self.gpu_memory_utilization)

    @property
    def parallel(self) -> ParallelConfig:
        return ParallelConfig(**{kind: getattr(self, f"{kind}_parallel_size") for kind in PARALLEL_KINDS})


class Edge(Struct, frozen=True, omit_defaults=True, rename={"source": "from", "target": "to"}):
    source: Annotated[str, plain_name]
    target: Annotated[str, plain_name]
    type: Annotated[str | None, choice("kv", "chunks", "text", "tensors")] = None
    processor: Annotated[str | None, _python_name] = None


class ConnectorConfig(Struct, frozen=True, omit_defaults=True):
    transport: Annotated[str, choice("auto", "tcp")] = "auto"
    net_devices: Annotated[str | None, matching(r"[\w:.,-]{1,256}", "network devices such as eth0 or mlx5_0:1")] = None


class TransferConfig(Struct, frozen=True, omit_defaults=True):
    kv_connector: Annotated[str, _connector] = "nixl"
    transfer_timeout: Annotated[float, number(0.1, 3600)] = 60.0
    kv_lease_duration: Annotated[float, number(1, 3600)] = 30.0
    kv_connector_extra_config: ConnectorConfig = ConnectorConfig()


class PipelineConfig(Struct, frozen=True, omit_defaults=True):
    version: Annotated[int, known_version]
    name: Annotated[str, plain_name]
    kind: Annotated[str, choice(*KINDS)]
    model: Annotated[str, _checkpoint]
    stages: dict[str, StageConfig]  # in order
    edges: tuple[Edge, ...] = ()
    outputs: Annotated[dict[str, str] | None, by_name(_source)] = None
    request_timeout: Annotated[float, number(0, MAX_TIMEOUT, above=True)] = 600.0
    session_timeout: Annotated[float, number(0.1, MAX_TIMEOUT)] = 300.0
    max_sessions: Annotated[int, integer(1, 100_000)] = 256
    voice_folder: Annotated[str | None, _path] = None
    max_voices: Annotated[int, integer(0, 100_000)] = 1000
    routing: Annotated[str, choice("cache", "round_robin")] = "cache"
    kv_transfer_config: TransferConfig = TransferConfig()
    served_model_name: Annotated[tuple[str, ...], _names] = ()
    default_sampling_params: dict[str, Any] | None = None

    @property
    def params(self) -> type[Params]:
        return PARAMS_OF_KIND[self.kind]

    @property
    def is_diffusion(self) -> bool:
        return self.kind in DRAWING

    @property
    def public_models(self) -> tuple[str, str]:
        return self.name, f"{self.name}_stream"

    @property
    def adapters(self) -> list[str]:
        return sorted({name for stage in self.stages.values() for name in stage.lora_modules or ()})

    @property
    def adapter_stage(self) -> StageConfig | None:
        """Returns the first stage that can load adapters at run time, or None."""
        return next((stage for stage in self.stages.values() if stage.lora_folder), None)

    @property
    def uses_nixl(self) -> bool:
        return self.kv_transfer_config.kv_connector == "nixl" and any(edge.type in HANDOFFS for edge in self.edges)

    def stage_model(self, stage: str, replica: int = 0) -> str:
        return f"{self.name}_{stage}_{replica}" if replica else f"{self.name}_{stage}"

    def role(self, stage: str) -> Role:
        return self.stages[stage].own_role or KINDS[self.kind][stage]

    @property
    def model_stages(self) -> dict[str, StageConfig]:
        """Returns the stages that load a checkpoint, which leaves out functions and Triton models."""
        return {name: stage for name, stage in self.stages.items() if self.role(name).is_model}

    def kind_of(self, stage: str) -> str:
        """Returns the kind of pipeline that a stage's model would have by itself."""
        return self.stages[stage].kind or self.kind

    def model_of(self, stage: str) -> str:
        own = self.stages[stage]
        model = own.model or default_model(self.role(stage), self.model, len(self.model_stages))
        return at_revision(model, own.revision)

    def edge_types(self, stage: str) -> set[str | None]:
        return {edge.type for edge in self.edges if stage in (edge.source, edge.target)}

    def outlet(self, stage: str) -> Edge | None:
        """Returns the edge on which a stage sends chunks, or None."""
        return next((edge for edge in self.edges if edge.source == stage and edge.type == CHUNKS), None)
