"""Implements `omni doctor`, which says whether pipelines could start on this machine, and how. It reads no weights."""

import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib import import_module, metadata
from pathlib import Path

import torch

from omni_backend.config.graph import graph_of
from omni_backend.config.nodes import Graph, Node
from omni_backend.config.roles import DIRECT_EDGES
from omni_backend.config.settings import PipelineConfig
from omni_backend.config.user_code import processor_named
from omni_backend.engine.extensions import scheduler_class_of
from omni_backend.errors import StartError
from omni_backend.functions.sources import source_files
from omni_backend.host import rundir
from omni_backend.host.permissions import can_write
from omni_backend.launch.sources import check_paths
from omni_backend.launch.tritonserver import command
from omni_backend.models.registry import find_family
from omni_backend.ops.device import capability, cores
from omni_backend.transfer.nixl_build import nixl_package
from omni_backend.transfer.probe import measure_rate
from omni_backend.worker.estimate import plan_pipelines, visible_gpus
from omni_backend.worker.load import LoadedRank
from omni_backend.worker.load_runner import load_on_meta
from omni_backend.worker.memory_plan import MemoryPlan, bytes_shared_with_others, gigabytes
from omni_backend.worker.placement import choose_placement, wants_gpu
from omni_backend.worker.sizing import size_stage


def examine(pipelines: Sequence[PipelineConfig]) -> None:
    """Prints all that it finds, and then raises if anything would keep the pipelines from starting."""
    plan: MemoryPlan = {}
    sections: dict[str, Callable[[], Iterator[str]]] = {
        "Devices": _devices,
        "Triton": _triton,
        "/dev/shm": _shared_memory,
        "Settings": partial(_settings, pipelines),
    }
    sections |= {f"Graph of {pipeline.name}": partial(_graph, pipeline) for pipeline in pipelines}
    sections["Memory plan"] = partial(_memory, pipelines, plan)
    for pipeline in pipelines:
        for stage in pipeline.model_stages:
            sections[pipeline.stage_model(stage)] = partial(_stage, pipeline, stage, plan)
        for stage, config in pipeline.stages.items():
            if config.function:
                sections[pipeline.stage_model(stage)] = partial(_function, pipeline, stage, plan)
    sections["Handoff"] = partial(_handoffs, pipelines, plan)
    failed = []
    for title, lines in sections.items():
        print(title, flush=True)
        try:
            for line in lines():
                print(f"  {line}", flush=True)
        except StartError as error:
            print(f"  FAILED: {error}", flush=True)
            failed.append(title)
    if failed:
        raise StartError(f"this could not start; see {', '.join(failed)}")


def _devices() -> Iterator[str]:
    yield f"{cores()} CPU core(s); torch {torch.__version__}, " + (
        f"CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    )
    for index, gpu in enumerate(visible_gpus()):
        major, minor = capability(torch.device("cuda", index))
        memory = f"{gigabytes(gpu.free)} free of {gigabytes(gpu.total)}"
        yield f"GPU {index}: {gpu.name}, compute capability {major}.{minor}, {memory}"


def _triton() -> Iterator[str]:
    arguments, environment = command(["--help"])
    try:
        done = subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        raise StartError(f"{arguments[0]} does not run: {error}") from None
    if "--model-repository" not in done.stderr + done.stdout:
        raise StartError(f"{arguments[0]} does not run: {done.stderr.strip()[-300:]}")
    wheel = "pytriton" in arguments[0]
    yield arguments[0] + (f", from nvidia-pytriton {metadata.version('nvidia-pytriton')}" if wheel else "")


def _shared_memory() -> Iterator[str]:
    try:
        usage = shutil.disk_usage(rundir.ROOT)
    except OSError as error:
        raise StartError(f"Triton's Python backend needs it: {error}") from None
    yield f"{usage.free >> 20} MiB free of {usage.total >> 20}"
    if usage.free < rundir.LOW_SPACE_BYTES:
        yield "warning: requests and responses pass through it, so large ones may fail; give Docker --shm-size=1g"


def _settings(pipelines: Sequence[PipelineConfig]) -> Iterator[str]:
    for pipeline in pipelines:
        check_paths(pipeline)
        for edge in pipeline.edges:
            if edge.processor:
                processor_named(edge.processor)
        for stage in pipeline.stages.values():
            scheduler_class_of(stage)
            if stage.profiler and not can_write(Path(stage.profiler)):
                raise StartError(f"profiler: cannot write to {stage.profiler}")
    yield "the paths and the Python names in them exist"


def _graph(pipeline: PipelineConfig) -> Iterator[str]:
    """Lists each stage with the sources of its inputs, and then the outputs that clients get."""
    graph = graph_of(pipeline)
    for name, node in graph.nodes.items():
        stage = pipeline.stages[name]
        target = stage.function or stage.triton_model or pipeline.model_of(name)
        yield f"{name}: {node.role.value} {target}" + (", a gate" if node.gate else "")
        yield from _ports(graph, node)
    for name, source in graph.outputs.items():
        yield f"output {name} <- {source} ({graph.port_of(source).type_name})"


def _ports(graph: Graph, node: Node) -> Iterator[str]:
    edge = next((edge for edge in graph.edges if edge.target == node.name and edge.type in DIRECT_EDGES), None)
    for name, source in node.sources.items():
        way = f", on a {edge.type} edge" if edge else ""
        yield f"  {name} <- {source} ({graph.port_of(source).type_name}{way})"
    for name, port in node.outputs.items():
        yield f"  gives {name} ({port})"


def _memory(pipelines: Sequence[PipelineConfig], plan: MemoryPlan) -> Iterator[str]:
    plan |= plan_pipelines(pipelines)
    if not plan:
        yield "no stage is on a GPU"
    for model, ranks in plan.items():
        for number, rank in enumerate(ranks):
            sizes = f"weights {gigabytes(rank.weights)}, peak {gigabytes(rank.peak)}, pool {gigabytes(rank.pool)}"
            if shared := bytes_shared_with_others(rank, plan):
                sizes += f"; {gigabytes(shared)} of the weights are shared"
            yield f"{model}{f' rank {number}' if len(ranks) > 1 else ''}: GPU {rank.gpu}, {sizes}"


def _gpu_of(pipeline: PipelineConfig, stage: str, plan: MemoryPlan) -> int | None:
    if ranks := plan.get(pipeline.stage_model(stage)):
        return ranks[0].gpu
    if wants_gpu(pipeline, stage):
        raise StartError("it has no place in the memory plan")
    return None


def _function(pipeline: PipelineConfig, stage: str, plan: MemoryPlan) -> Iterator[str]:
    config = pipeline.stages[stage]
    gpu = _gpu_of(pipeline, stage, plan)
    yield f"{config.function} on {'cpu' if gpu is None else f'cuda:{gpu}'}"
    if not source_files(config, with_data=False):
        yield "its module is installed"
        return
    try:
        yield f"an export takes along {', '.join(sorted(source_files(config)))}"
    except StartError as error:  # `omni serve` does not copy the data files.
        yield f"it can be served, but not exported: {error}"


def _stage(pipeline: PipelineConfig, stage: str, plan: MemoryPlan) -> Iterator[str]:
    family, module, checkpoint = find_family(pipeline, stage)
    placement = choose_placement(pipeline, stage, _gpu_of(pipeline, stage, plan))
    yield f"{pipeline.model_of(stage)} on {placement.device}"
    if not family.loads_dummy:
        try:
            import_module(module)
        except ImportError as error:
            raise StartError(f"it needs {error.name}") from None
        yield "its checkpoint can be checked only by loading it"
        return
    config = pipeline.stages[stage]
    runner = load_on_meta(module, checkpoint, pipeline, stage)
    layout = runner.spec.layout(config, placement.dtype_name)
    yield f"weights {gigabytes(runner.spec.weight_bytes)}, in {placement.dtype_name}"
    if placement.device.type == "cpu" and runner.spec.kv_layers and config.parallel.ranks == 1:
        loaded = LoadedRank(runner, placement, layout, layout.with_side_layers(runner.spec.side_width), "", {})
        pages, limits = size_stage(pipeline, stage, loaded, None)
        yield f"{pages} pages, max_model_len {limits.max_model_len}"
    if runner.spec.kernels is None or placement.kernels == "torch":
        yield "it runs in plain torch"
        return
    placement.adopt_thread()
    for op, cause in runner.spec.kernels.check(layout.block_size, placement).items():
        if cause and placement.uses_native:
            raise StartError(f"kernel {op} differs from the plain op, because {cause}; set kernels to torch")
        verdict = f"would be left out, because {cause}" if cause else "equals the plain op"
        yield f"kernel {op}: {verdict}"


def _handoffs(pipelines: Sequence[PipelineConfig], plan: MemoryPlan) -> Iterator[str]:
    package = nixl_package().replace("_", "-")
    yield f"NIXL: {package} {metadata.version(package)}"
    measured = set()
    for pipeline in pipelines:
        config = pipeline.kv_transfer_config
        for edge in pipeline.edges:
            if edge.type not in DIRECT_EDGES:
                continue
            gpus = (_gpu_of(pipeline, stage, plan) for stage in (edge.source, edge.target))
            source, target = ("cpu" if gpu is None else f"cuda:{gpu}" for gpu in gpus)
            if config.kv_connector != "inline" and (config, source, target) not in measured:
                measured.add((config, source, target))
                rate = measure_rate(config, source, target)
                yield f"{config.kv_connector} from {source} to {target}: {gigabytes(rate)}/s"
