"""Loads a stage's worker from its settings."""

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
from omni_backend.distributed.connector import RanksConnector
from omni_backend.distributed.rank_workers import RankWorkers
from omni_backend.executor.interface import Identity, WorkerInfo
from omni_backend.kv.layout import TENSOR_LAYOUT
from omni_backend.ops.device import Placement
from omni_backend.ops.registry import KERNELS
from omni_backend.runners.adapter_manager import AdapterManager
from omni_backend.scheduler.limits import Limits
from omni_backend.transfer.connector import Connector
from omni_backend.transfer.fingerprint import fingerprint_of
from omni_backend.transfer.registry import make_connector
from omni_backend.transfer.ticket import Shard
from omni_backend.worker.estimate import plan_pipelines
from omni_backend.worker.load import load_rank
from omni_backend.worker.memory_plan import MemoryBudget
from omni_backend.worker.profiler import Profiler
from omni_backend.worker.sizing import capture_graphs, held_before_loading, size_stage
from omni_backend.worker.worker import Worker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Parts:
    identity: Identity
    pages: int
    limits: Limits
    worker: Worker
    connector: Connector
    profiler: Profiler | None
    rank_workers: RankWorkers | None
    fallbacks: Mapping[str, bool]
    adapter_slots: AdapterManager | None = None

    def describe(self) -> WorkerInfo:
        """Once the connector has started."""
        connector = self.connector
        placement = self.worker.placement
        kernels = self.worker.runner.spec.kernels
        own = Shard.of(0, self.identity.layout, self.pages, connector.address)
        identity = replace(self.identity, shards=connector.shards if isinstance(connector, RanksConnector) else (own,))
        labels = {"device": str(placement.device), "dtype": placement.dtype_name}
        labels["kernels"] = kernels.name if kernels else "torch"
        return WorkerInfo(identity, self.pages, self.limits, labels, self.fallbacks)


def build_stage(
    pipeline: PipelineConfig, stage: str, replica: int = 0, memory_budgets: Sequence[MemoryBudget] | None = None
) -> Parts:
    """`allotments` are its ranks' in the server's memory plan. Without them, the pipeline is planned alone."""
    if memory_budgets is None:
        memory_budgets = plan_pipelines([pipeline]).get(pipeline.stage_model(stage, replica), ())
    if memory_budgets and memory_budgets[0].offloads:
        offloading = {stage: structs.replace(pipeline.stages[stage], cpu_offload=True)}
        pipeline = structs.replace(pipeline, stages=pipeline.stages | offloading)
    budgets = [(each.gpu, each.budget) for each in memory_budgets]
    rank_workers = RankWorkers(pipeline, stage, replica, budgets) if pipeline.stages[stage].parallel.ranks > 1 else None
    try:
        return _build(pipeline, stage, replica, memory_budgets[0] if memory_budgets else None, rank_workers)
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
) -> Parts:
    config = pipeline.stages[stage]
    transfer = pipeline.kv_transfer_config
    model = pipeline.stage_model(stage, replica)
    profiler = Profiler(Path(config.profiler), model) if config.profiler else None
    outlet = pipeline.outlet(stage)
    processor = processor_named(outlet.processor) if outlet and outlet.processor else None
    gpu, budget = (
        (memory_budget.gpu, memory_budget.budget + held_before_loading(memory_budget.gpu))
        if memory_budget
        else (None, None)
    )
    loaded = load_rank(pipeline, stage, 0, gpu)
    runner = loaded.runner
    placement = loaded.placement
    fallbacks = loaded.fallbacks
    whole = loaded.whole
    layout = loaded.layout
    if rank_workers:
        assert placement.rank is not None
        placement.adopt_thread()
        fallbacks = rank_workers.join(placement.rank, placement.device, fallbacks)
    if runner.spec.kernels:
        runner.spec.kernels.leave_out(fallbacks)
    for op, cause in fallbacks.items():
        log.warning("the kernel %s is left out, which makes this stage slower, because %s", op, cause)
    pages, limits = size_stage(pipeline, stage, loaded, budget, rank_workers.room if rank_workers else list)
    runner.max_model_len = limits.max_model_len
    pool_placement = placement
    of_tensors = TENSORS in pipeline.edge_types(stage)
    if of_tensors:  # which only the first rank has
        whole = TENSOR_LAYOUT
        layout = TENSOR_LAYOUT
        pool_placement = Placement(torch.device("cpu"), torch.float32, 1)
    _log_loaded(placement, pages, layout.page_bytes, limits)

    cache = KVCache(layout, pages, pool_placement)
    connector = make_connector(transfer, cache.memory, layout)
    if rank_workers and of_tensors:
        rank_workers.allocate(0, connects=False)
    elif rank_workers:
        connector = RanksConnector(connector, layout, pages, rank_workers, connects=KV in pipeline.edge_types(stage))
    capture_graphs(runner, cache, pipeline.role(stage), limits)
    # The layers are left out, since a consumer may keep fewer than its producer. Groups of layers must be equal.
    facts = (whole.heads, whole.head_dim, whole.block_size, whole.dtype, transfer.kv_connector, *whole.groups)
    fingerprint = fingerprint_of(loaded.digest, facts)
    alone = config.num_replicas * config.parallel.ranks == 1
    cpu = socket.gethostname() if placement.device.type == "cpu" and alone and not config.cpu_threads else ""
    return Parts(
        Identity(model, time.time_ns(), pipeline.role(stage), fingerprint, whole, cpu=cpu),
        pages,
        limits,
        Worker(runner, cache, placement, processor),
        connector,
        profiler,
        rank_workers=rank_workers,
        fallbacks={op: op in fallbacks for op in (*KERNELS, *loaded.checks, *fallbacks)},
        adapter_slots=runner.spec.adapters,
    )


def _log_loaded(placement: Placement, pages: int, page_bytes: int, limits: Limits) -> None:
    pool = f", with {pages} pages of {page_bytes} bytes and max_model_len {limits.max_model_len}" if pages else ""
    log.info("loaded on %s in %s%s", placement.device, placement.dtype_name, pool)
