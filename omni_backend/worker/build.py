"""Loads a stage's worker from its settings."""

import gc
import logging
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from msgspec import structs

from omni_backend.attention.cache import KVCache
from omni_backend.config.roles import KV, TENSORS
from omni_backend.config.settings import PipelineConfig
from omni_backend.config.user_code import processor_named
from omni_backend.distributed.commands import ServedReplica
from omni_backend.distributed.connector import RanksConnector
from omni_backend.distributed.rank_workers import RankWorkers
from omni_backend.executor.interface import Identity, WorkerInfo
from omni_backend.kv.layout import TENSOR_LAYOUT, Layout
from omni_backend.ops.device import Placement
from omni_backend.ops.registry import KERNELS
from omni_backend.scheduler.limits import Limits
from omni_backend.transfer.connector import Connector
from omni_backend.transfer.fingerprint import fingerprint_of
from omni_backend.transfer.registry import make_connector
from omni_backend.transfer.ticket import Shard
from omni_backend.worker.estimate import plan_pipelines, without_sharing
from omni_backend.worker.load import LoadedRank, load_rank
from omni_backend.worker.memory_plan import MemoryBudget
from omni_backend.worker.placement import processes_sharing_cores
from omni_backend.worker.profiler import Profiler
from omni_backend.worker.sizing import capture_graphs, held_before_loading, size_stage
from omni_backend.worker.worker import Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    """Holds all that a stage has once it is loaded."""

    identity: Identity
    pages: int
    limits: Limits
    worker: Worker
    connector: Connector
    profiler: Profiler | None
    rank_workers: RankWorkers | None
    fallbacks: Mapping[str, bool]  # for each kernel, whether it is left out

    def describe(self) -> WorkerInfo:
        """Describes the worker to its engine. The connector must have started."""
        connector = self.connector
        if isinstance(connector, RanksConnector):
            shards = connector.shards
        else:
            shards = (Shard.of(0, self.identity.layout, self.pages, connector.address),)
        placement = self.worker.placement
        kernels = self.worker.runner.spec.kernels
        labels = {
            "device": str(placement.device),
            "dtype": placement.dtype_name,
            "kernels": kernels.name if kernels else "torch",
        }
        return WorkerInfo(replace(self.identity, shards=shards), self.pages, self.limits, labels, self.fallbacks)


def build_stage(
    pipeline: PipelineConfig,
    stage: str,
    replica: int = 0,
    memory_budgets: Sequence[MemoryBudget] | None = None,
    server_pid: int | None = None,
) -> Parts:
    """Loads one replica of a stage, and starts its further ranks.

    `memory_budgets` are its ranks' shares in the server's memory plan. Without them, the pipeline is planned alone.
    With `server_pid`, the weights are shared with the other workers of that tritonserver.
    """
    if memory_budgets is None:
        memory_budgets = plan_pipelines([without_sharing(pipeline)]).get(pipeline.stage_model(stage, replica), ())
    first_budget = memory_budgets[0] if memory_budgets else None
    if first_budget and first_budget.offloads:
        offloading = structs.replace(pipeline.stages[stage], cpu_offload=True)
        pipeline = structs.replace(pipeline, stages=pipeline.stages | {stage: offloading})
    served = None
    if server_pid:
        shared_bytes = tuple(sum(each.shared.values()) for each in memory_budgets)
        served = ServedReplica(server_pid, pipeline.stage_model(stage, replica), shared_bytes)
    rank_workers = None
    if pipeline.stages[stage].parallel.ranks > 1:
        budgets = [(each.gpu, each.budget) for each in memory_budgets]
        rank_workers = RankWorkers(pipeline, stage, replica, budgets, served)
    try:
        return _build(pipeline, stage, replica, first_budget, rank_workers, served)
    except BaseException:
        if rank_workers:
            rank_workers.close()
        raise


def _build(
    pipeline: PipelineConfig,
    stage: str,
    replica: int,
    memory_budget: MemoryBudget | None,
    rank_workers: RankWorkers | None,
    served: ServedReplica | None,
) -> Parts:
    config = pipeline.stages[stage]
    profiler = Profiler(Path(config.profiler), pipeline.stage_model(stage, replica)) if config.profiler else None
    outlet = pipeline.outlet(stage)
    processor = processor_named(outlet.processor) if outlet and outlet.processor else None

    gpu = None
    budget = None
    if memory_budget:
        gpu = memory_budget.gpu
        budget = memory_budget.budget + held_before_loading(gpu)
    loaded = load_rank(pipeline, stage, 0, gpu, served)
    if loaded.store:
        gc.collect()
        gc.freeze()  # so that the worker's later collections do not take another third of a second each
        loaded.store.finish_loading()
    runner = loaded.runner
    fallbacks = _agree_on_kernels(loaded, rank_workers)
    pages, limits = size_stage(pipeline, stage, loaded, budget, rank_workers.room if rank_workers else list)
    runner.max_model_len = limits.max_model_len

    edge_types = pipeline.edge_types(stage)
    if TENSORS in edge_types:  # such pages lie in host memory, and only the first rank has them
        whole_layout = TENSOR_LAYOUT
        layout = TENSOR_LAYOUT
        pool_placement = Placement(torch.device("cpu"), torch.float32, threads=1)
    else:
        whole_layout = loaded.whole
        layout = loaded.layout
        pool_placement = loaded.placement
    _log_loaded(loaded.placement, pages, layout.page_bytes, limits)
    cache = KVCache(layout, pages, pool_placement)

    connector = make_connector(pipeline.kv_transfer_config, cache.memory, layout)
    if rank_workers and TENSORS in edge_types:
        rank_workers.allocate(0, connects=False)
    elif rank_workers:
        connector = RanksConnector(connector, layout, pages, rank_workers, connects=KV in edge_types)
    capture_graphs(runner, cache, pipeline.role(stage), limits)
    return Parts(
        identity=_identity(pipeline, stage, replica, loaded, whole_layout),
        pages=pages,
        limits=limits,
        worker=Worker(runner, cache, loaded.placement, processor),
        connector=connector,
        profiler=profiler,
        rank_workers=rank_workers,
        fallbacks={op: op in fallbacks for op in (*KERNELS, *loaded.checks, *fallbacks)},
    )


def _agree_on_kernels(loaded: LoadedRank, rank_workers: RankWorkers | None) -> Mapping[str, str]:
    """Joins the further ranks, and leaves out each kernel that has failed its check on any rank. Returns the causes."""
    placement = loaded.placement
    fallbacks = loaded.fallbacks
    if rank_workers:
        assert placement.rank is not None
        placement.adopt_thread()
        fallbacks = rank_workers.join(placement.rank, placement.device, fallbacks)
    if loaded.runner.spec.kernels:
        loaded.runner.spec.kernels.leave_out(fallbacks)
    for op, cause in fallbacks.items():
        log.warning("the kernel %s is left out, which makes this stage slower, because %s", op, cause)
    return fallbacks


def _identity(pipeline: PipelineConfig, stage: str, replica: int, loaded: LoadedRank, layout: Layout) -> Identity:
    config = pipeline.stages[stage]
    # The fingerprint leaves out the layers, since a consumer may keep fewer than its producer.
    connector_name = pipeline.kv_transfer_config.kv_connector
    page_format = (layout.heads, layout.head_dim, layout.block_size, layout.dtype, connector_name, *layout.groups)
    is_only_process = processes_sharing_cores(pipeline, stage) == 1
    takes_all_cores = loaded.placement.device.type == "cpu" and is_only_process and not config.cpu_threads
    return Identity(
        engine_id=pipeline.stage_model(stage, replica),
        incarnation=time.time_ns(),
        role=pipeline.role(stage),
        fingerprint=fingerprint_of(loaded.digest, page_format),
        layout=layout,
        cpu=socket.gethostname() if takes_all_cores else "",
    )


def _log_loaded(placement: Placement, pages: int, page_bytes: int, limits: Limits) -> None:
    pool = f", with {pages} pages of {page_bytes} bytes and max_model_len {limits.max_model_len}" if pages else ""
    log.info("loaded on %s in %s%s", placement.device, placement.dtype_name, pool)
