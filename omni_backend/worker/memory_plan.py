"""Places a server's stages on its GPUs, and shares the memory that their weights and peaks leave among their pools."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mean
from typing import Any

from msgspec import Struct, structs

from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.kv.layout import ITEM_BYTES
from omni_backend.layers.sharding import check_parallel
from omni_backend.worker.footprint import Demand, Footprint
from omni_backend.worker.placement import candidate_gpus

# Without gpu_memory_utilization: the first, and up to the second where the pools would be small or nothing would fit.
UTILIZATION = 0.9
MAX_UTILIZATION = 0.95
MARGIN_BYTES = 512 << 20  # of what is free, if others use the GPU too
HOST_PROCESS_BYTES = 2 << 30  # what a rank takes of the host's memory beside its offloaded weights


class Gpu(Struct, frozen=True):
    name: str
    total: int
    free: int
    has_fp8: bool = False
    claimed: int = 0  # by stages of this server that were planned earlier


class MemoryBudget(Struct, frozen=True):
    """One rank's, in bytes. The parts are estimates: the rank measures its peak, and its pool takes the rest."""

    gpu: int
    weights: int
    peak: int
    pool: int
    offloads: bool = False

    @property
    def budget(self) -> int:
        return self.weights + self.peak + self.pool


@dataclass(frozen=True)
class ReplicaFootprint:
    """One replica of a stage."""

    model: str  # its name in Triton
    pipeline: str
    stage: str
    replica: int
    config: StageConfig
    footprint: Footprint

    @property
    def demands(self) -> list[Demand]:
        return [self.footprint.demand(self.config, rank) for rank in range(self.config.parallel.ranks)]

    @property
    def offloaded(self) -> int:
        """The bytes that all of its ranks keep in host memory."""
        return sum(demand.offloaded for demand in self.demands)


MemoryPlan = dict[str, tuple[MemoryBudget, ...]]  # for each model, its ranks'


@dataclass(frozen=True, eq=False)
class _Placed:
    tenant: ReplicaFootprint
    demand: Demand
    gpu: int


class _DoesNotFit(Exception):
    def __init__(self, message: str, tenants: Sequence[ReplicaFootprint]) -> None:
        """`tenants` are those that ask for too much together, the largest first."""
        super().__init__(message)
        self.tenants = tenants
        self.largest = tenants[0]


class _GpuTooSmall(_DoesNotFit):
    def __init__(self, gpu: int, limit: int, ranks: Sequence[_Placed]) -> None:
        needs = (
            f"{rank.tenant.model} ({gigabytes(rank.demand.weights)} of weights, {gigabytes(rank.demand.peak)} at its "
            f"peak, and {gigabytes(rank.demand.least_pool)} of pages)"
            for rank in ranks
        )
        total = gigabytes(sum(rank.demand.least for rank in ranks))
        super().__init__(
            f"GPU {gpu} has {gigabytes(max(limit, 0))} for us, and would need {total}: {', '.join(needs)}",
            [rank.tenant for rank in sorted(ranks, key=lambda rank: -rank.demand.least)],
        )


class _HostTooSmall(_DoesNotFit):
    def __init__(self, limit: int, tenants: Sequence[ReplicaFootprint]) -> None:
        offloading = sorted((each for each in tenants if each.offloaded), key=lambda each: -each.offloaded)
        needs = ", ".join(f"{gigabytes(each.offloaded)} of {each.model}" for each in offloading)
        super().__init__(
            f"the host has {gigabytes(max(limit, 0))} for us, and cpu_offload would keep {needs} there", offloading
        )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def plan_memory(tenants: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], host_free: int) -> MemoryPlan:
    """`host_free` is the bytes of host memory that are available."""
    host_limit = host_free - HOST_PROCESS_BYTES * sum(tenant.config.parallel.ranks for tenant in tenants)
    try:
        return _plan_offloading(tenants, gpus, host_limit)
    except _DoesNotFit as error:
        for settings, changed in _remedies(tenants, gpus, error.largest):
            on_gpus = [tenant for tenant in changed if tenant.config.devices != "cpu"]
            on_cpu = sum(_bytes_on_cpu(tenant) for tenant in changed if tenant.config.devices == "cpu")
            if on_cpu > max(host_limit, 0):
                continue
            try:
                _plan_offloading(on_gpus, gpus, host_limit - on_cpu)
            except (_DoesNotFit, StartError):
                continue
            raise StartError(f"memory: {error}. It fits if {error.largest.pipeline} has {settings}") from None
        raise StartError(f"memory: {error}. No single setting makes it fit on this machine") from None


def _bytes_on_cpu(tenant: ReplicaFootprint) -> int:
    """Returns the size of its weights on a CPU, where `auto` may be float32."""
    footprint = tenant.footprint
    values = (footprint.other_bytes + footprint.block_bytes) // footprint.item_bytes
    return values * ITEM_BYTES.get(tenant.config.dtype, 4)


def _plan_offloading(tenants: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], host_limit: int) -> MemoryPlan:
    """Where they do not fit, those that leave cpu_offload open get it, the largest first."""
    try:
        return _plan(tenants, gpus, host_limit)
    except _GpuTooSmall as error:
        open_ones = [each for each in error.tenants if each.config.cpu_offload is None]
        if (first := next((each for each in open_ones if each.footprint.can_offload), None)) is None:
            raise
        offloaded = replace(first, config=structs.replace(first.config, cpu_offload=True))
        try:
            return _plan_offloading([offloaded if each is first else each for each in tenants], gpus, host_limit)
        except _HostTooSmall as host_error:
            raise _DoesNotFit(f"{error}; {host_error}", error.tenants) from None


def _plan(tenants: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], host_limit: int) -> MemoryPlan:
    if sum(tenant.offloaded for tenant in tenants) > max(host_limit, 0):
        raise _HostTooSmall(host_limit, tenants)
    placed = _place(tenants, gpus)
    pools: dict[_Placed, int] = {}
    for index, gpu in enumerate(gpus):
        pools |= _share(index, gpu, [rank for rank in placed if rank.gpu == index])
    return {
        tenant.model: tuple(
            MemoryBudget(rank.gpu, rank.demand.weights, rank.demand.peak, pools[rank], bool(tenant.config.cpu_offload))
            for rank in placed
            if rank.tenant is tenant
        )
        for tenant in tenants
    }


def _limit(gpu: Gpu, utilization: float) -> int:
    return min(int(utilization * gpu.total) - gpu.claimed, gpu.free - MARGIN_BYTES)


def _place(tenants: Sequence[ReplicaFootprint], gpus: Sequence[Gpu]) -> list[_Placed]:
    """Those that name their GPUs go first. The others go, the largest first, where the most room is left."""
    room = [_limit(gpu, MAX_UTILIZATION) for gpu in gpus]
    placed = []
    for tenant in sorted(tenants, key=lambda each: (not each.config.gpus, -each.demands[0].least)):
        candidates = candidate_gpus(tenant.config, len(gpus))
        demands = tenant.demands
        if tenant.config.gpus:  # dealt out to the replicas' ranks in turn, and again from the first
            first = tenant.replica * len(demands)
            chosen = [candidates[(first + rank) % len(candidates)] for rank in range(len(demands))]
        else:
            chosen = sorted(candidates, key=lambda index: -room[index])
        for demand, index in zip(demands, chosen, strict=False):
            room[index] -= demand.least
            placed.append(_Placed(tenant, demand, index))
    return placed


def _share(index: int, gpu: Gpu, ranks: Sequence[_Placed]) -> dict[_Placed, int]:
    """Each rank's pool. Beyond its least, every pool gets as many tokens."""
    given = max((rank.tenant.config.gpu_memory_utilization or 0 for rank in ranks), default=0)
    least = sum(rank.demand.least for rank in ranks)
    most = _limit(gpu, max(MAX_UTILIZATION, given))
    if ranks and least > most:
        raise _GpuTooSmall(index, most, ranks)
    growing = [rank for rank in ranks if not rank.demand.fixed_pool]
    wanted = least + sum(rank.demand.wanted_pool - rank.demand.least_pool for rank in growing)
    spare = min(max(_limit(gpu, max(UTILIZATION, given)), wanted), most) - least
    tokens = dict.fromkeys(growing, spare // max(sum(rank.demand.token_bytes for rank in growing), 1))
    for pipeline in {rank.tenant.pipeline for rank in ranks if rank.tenant.config.gpu_memory_utilization}:
        own = [rank for rank in ranks if rank.tenant.pipeline == pipeline]
        cap = int(mean(filter(None, (rank.tenant.config.gpu_memory_utilization for rank in own))) * gpu.total)
        if (room := cap - sum(rank.demand.least for rank in own)) < 0:
            raise _GpuTooSmall(index, cap, own)
        capped = [rank for rank in own if rank in tokens]
        for rank in capped:
            tokens[rank] = min(tokens[rank], room // sum(each.demand.token_bytes for each in capped))
    return {rank: rank.demand.least_pool + tokens.get(rank, 0) * rank.demand.token_bytes for rank in ranks}


def _remedies(
    tenants: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], largest: ReplicaFootprint
) -> Iterator[tuple[str, list[ReplicaFootprint]]]:
    """Settings to try in the largest tenant's pipeline, the mildest first: on its stage, and then on all stages."""
    changes: list[dict[str, Any]] = [
        {"devices": "auto"},
        {"gpu_memory_utilization": None},
        {"kv_cache_memory_bytes": None, "max_model_len": None},
        *({f"{kind}_parallel_size": size} for kind in ("tensor", "pipeline") for size in range(2, len(gpus) + 1)),
        {"num_replicas": 1},
        {"cpu_offload": None},
        {"max_num_batched_tokens": largest.footprint.default_request_tokens or None},
        {"gpu_memory_utilization": 0.98},
    ]
    if all(gpu.has_fp8 for gpu in gpus):
        changes.append({"quantization": "fp8"})
    changes.append({"devices": "cpu"})
    own = [tenant for tenant in tenants if tenant.pipeline == largest.pipeline]
    others = [tenant for tenant in tenants if tenant.pipeline != largest.pipeline]
    for change in changes:
        for stages in ([largest.stage], dict.fromkeys(tenant.stage for tenant in own)):
            changed = [_changed(tenant, change) if tenant.stage in stages else tenant for tenant in own]
            settings = dict.fromkeys(
                f"no {key}" if value is None else f"--set stages.{after.stage}.{key}={value}"
                for before, after in zip(own, changed, strict=True)
                for key, value in change.items()
                if getattr(before.config, key) != getattr(after.config, key)
            )
            staying = [each for each in changed if each.replica < each.config.num_replicas]
            if settings:
                yield " ".join(settings), others + staying


def _changed(tenant: ReplicaFootprint, change: dict[str, Any]) -> ReplicaFootprint:
    """As it is, if its model cannot take the change."""
    config = structs.replace(tenant.config, **change)
    footprint = tenant.footprint
    shape = tenant.footprint.model
    if change.keys() <= {"devices", "num_replicas"}:
        return replace(tenant, config=config)
    if shape is None or (config.kv_cache_memory_bytes and config.gpu_memory_utilization):
        return tenant
    if change.keys() & {"cpu_offload", "max_num_batched_tokens"} and footprint.layout:
        return tenant
    if config.quantization != tenant.config.quantization:
        bfloat16 = footprint.layout.dtype == "bfloat16" if footprint.layout else config.dtype in ("auto", "bfloat16")
        if not bfloat16:
            return tenant
        footprint = replace(
            footprint, block_bytes=footprint.block_bytes // 2, largest_block=footprint.largest_block // 2
        )
    if config.parallel != tenant.config.parallel:
        try:
            check_parallel(shape, config.parallel, footprint.max_seqs)
        except StartError:
            return tenant
        if config.gpus:  # they would be too few for its ranks
            return tenant
    return replace(tenant, config=config, footprint=footprint)
