"""Places a server's stages on its GPUs, and gives each rank a memory budget.

A rank needs memory for three things: its weights, its peak during a step, and its pool, which holds the pages of its KV
cache. The memory that weights and peaks leave on a GPU is divided among the pools. Weights that several ranks
share on a GPU count once.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from statistics import mean
from typing import Any

from msgspec import Struct, structs

from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.kv.layout import ITEM_BYTES
from omni_backend.layers.sharding import check_parallel
from omni_backend.worker.footprint import Demand, Footprint
from omni_backend.worker.placement import candidate_gpus
from omni_backend.worker.shared_sizes import SharedSizes, duplicate_bytes, union

UTILIZATION = 0.9  # the default of gpu_memory_utilization
MAX_UTILIZATION = 0.95  # the default is raised up to this, if the stages would not fit or their pools would be small
MARGIN_BYTES = 512 << 20  # the plan leaves this much of a GPU's free memory unused, for other programs
HOST_PROCESS_BYTES = 2 << 30  # what a rank takes of the host's memory beside its offloaded weights
# For each `quantization` that the plan suggests: the bytes of a weight with its scale, in a block and in the LM head.
QUANTIZED_WEIGHT_BYTES = {"fp8": (1.0, 1.0), "int4": (4.5 / 8, 8.5 / 8)}


class Gpu(Struct, frozen=True):
    name: str
    total: int
    free: int
    has_fp8: bool = False
    claimed: int = 0  # the bytes in the budgets of this server's stages that were planned earlier
    shared: dict[str, int] = {}  # the shared weights among those


class MemoryBudget(Struct, frozen=True):
    """Holds one rank's share of a GPU, in bytes.

    The parts are estimates. The rank measures its real peak, and its pool takes the rest of the budget.
    """

    gpu: int
    weights: int
    peak: int
    pool: int
    offloads: bool = False
    shared: dict[str, int] = {}  # the pieces of `weights` that lie in shared memory. Other budgets may have them too.
    spare_pool: int = 0  # the part of `pool` that the rank can do without

    @property
    def budget(self) -> int:
        return self.weights + self.peak + self.pool


@dataclass(frozen=True)
class ReplicaFootprint:
    """Holds the settings and the memory needs of one replica of a stage."""

    model: str  # its name in Triton
    pipeline: str
    stage: str
    number: int  # its index among the stage's replicas
    config: StageConfig
    footprint: Footprint
    checkpoint: str = ""  # identifies its files

    @cached_property
    def demands(self) -> list[Demand]:
        demands = []
        for rank in range(self.config.parallel.ranks):
            shared = self.footprint.shared_sizes(self.config, rank, self.checkpoint)
            demands.append(replace(self.footprint.demand(self.config, rank), shared=shared))
        return demands

    @property
    def offloaded(self) -> int:
        """Returns the bytes that all of its ranks keep in host memory."""
        return sum(demand.offloaded for demand in self.demands)


MemoryPlan = dict[str, tuple[MemoryBudget, ...]]  # for each Triton model, a budget for each of its ranks


@dataclass(frozen=True, eq=False)
class _PlacedRank:
    replica: ReplicaFootprint
    demand: Demand
    gpu: int


class _DoesNotFit(Exception):
    def __init__(self, message: str, replicas: Sequence[ReplicaFootprint]) -> None:
        """`replicas` are those that do not fit together, with the largest first."""
        super().__init__(message)
        self.replicas = replicas


class _GpuTooSmall(_DoesNotFit):
    def __init__(self, gpu: int, limit: int, least: int, ranks: Sequence[_PlacedRank]) -> None:
        needs = ", ".join(
            f"{rank.replica.model} ({gigabytes(rank.demand.weights)} of weights, {gigabytes(rank.demand.peak)} at its "
            f"peak, and {gigabytes(rank.demand.least_pool)} of pages)"
            for rank in ranks
        )
        message = f"GPU {gpu} has {gigabytes(max(limit, 0))} for us, and would need {gigabytes(least)}"
        if saved := sum(rank.demand.least for rank in ranks) - least:
            message += f", after sharing weights has saved {gigabytes(saved)}"
        message += f": {needs}"
        largest_first = sorted(ranks, key=lambda rank: -rank.demand.least)
        super().__init__(message, [rank.replica for rank in largest_first])


class _HostTooSmall(_DoesNotFit):
    def __init__(self, limit: int, replicas: Sequence[ReplicaFootprint]) -> None:
        offloading = [replica for replica in replicas if replica.offloaded]
        offloading.sort(key=lambda replica: -replica.offloaded)
        needs = ", ".join(f"{gigabytes(replica.offloaded)} of {replica.model}" for replica in offloading)
        message = f"the host has {gigabytes(max(limit, 0))} for us, and cpu_offload would keep {needs} there"
        super().__init__(message, offloading)


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def total_bytes(budgets: Sequence[MemoryBudget]) -> int:
    """Returns the memory that the ranks on one GPU take together."""
    return sum(rank.budget for rank in budgets) - duplicate_bytes(rank.shared for rank in budgets)


def bytes_shared_with_others(rank: MemoryBudget, plan: MemoryPlan) -> int:
    others = [other for ranks in plan.values() for other in ranks if other.gpu == rank.gpu and other is not rank]
    return duplicate_bytes([rank.shared, union(other.shared for other in others)])


def plan_memory(replicas: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], host_free_bytes: int) -> MemoryPlan:
    """Returns a memory budget for each rank of each replica.

    If the replicas do not fit, it raises a `StartError` that gives their sizes. The error also suggests a setting with
    which they would fit, if there is one.
    """
    processes = sum(replica.config.parallel.ranks for replica in replicas)
    host_limit = host_free_bytes - HOST_PROCESS_BYTES * processes
    try:
        return _plan_with_offloading(replicas, gpus, host_limit)
    except _DoesNotFit as error:
        largest = error.replicas[0]
        for settings, changed in _remedies(replicas, gpus, largest):
            if _fits(changed, gpus, host_limit):
                raise StartError(f"memory: {error}. It fits if {largest.pipeline} has {settings}") from None
        raise StartError(f"memory: {error}. No single setting makes it fit on this machine") from None


def _fits(replicas: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], host_limit: int) -> bool:
    on_gpus = [replica for replica in replicas if replica.config.devices != "cpu"]
    cpu_bytes = sum(_bytes_on_cpu(replica) for replica in replicas if replica.config.devices == "cpu")
    if cpu_bytes > max(host_limit, 0):
        return False
    try:
        _plan_with_offloading(on_gpus, gpus, host_limit - cpu_bytes)
    except (_DoesNotFit, StartError):
        return False
    return True


def _bytes_on_cpu(replica: ReplicaFootprint) -> int:
    """Returns the size of a replica's weights on a CPU, where the dtype `auto` may be float32."""
    footprint = replica.footprint
    quantized = footprint.quantized
    plain_bytes = footprint.other_bytes + footprint.block_bytes - quantized.fp8_bytes - quantized.grouped_bytes
    values = plain_bytes // footprint.item_bytes + quantized.fp8_bytes
    return quantized.grouped_bytes + values * ITEM_BYTES.get(replica.config.dtype, ITEM_BYTES["float32"])


def _plan_with_offloading(replicas: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], host_limit: int) -> MemoryPlan:
    """Plans the replicas. Until they fit, it turns on cpu_offload for the largest one that leaves that unset."""
    try:
        return _plan(replicas, gpus, host_limit)
    except _GpuTooSmall as error:
        candidates = [each for each in error.replicas if each.config.cpu_offload is None and each.footprint.can_offload]
        if not candidates:
            raise
        largest = candidates[0]
        offloaded = replace(largest, config=structs.replace(largest.config, cpu_offload=True))
        changed = [offloaded if replica is largest else replica for replica in replicas]
        try:
            return _plan_with_offloading(changed, gpus, host_limit)
        except _HostTooSmall as host_error:
            raise _DoesNotFit(f"{error}; {host_error}", error.replicas) from None


def _plan(replicas: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], host_limit: int) -> MemoryPlan:
    if sum(replica.offloaded for replica in replicas) > max(host_limit, 0):
        raise _HostTooSmall(host_limit, replicas)
    try:
        return _budgets(replicas, gpus, _place(replicas, gpus, gathers=False))
    except _GpuTooSmall:
        with suppress(_GpuTooSmall):
            return _budgets(replicas, gpus, _place(replicas, gpus, gathers=True))
        raise


def _budgets(replicas: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], placed: Sequence[_PlacedRank]) -> MemoryPlan:
    pools: dict[_PlacedRank, int] = {}
    for index, gpu in enumerate(gpus):
        pools |= _pool_sizes(index, gpu, [rank for rank in placed if rank.gpu == index])
    plan: MemoryPlan = {replica.model: () for replica in replicas}
    for rank in placed:
        budget = MemoryBudget(
            gpu=rank.gpu,
            weights=rank.demand.weights,
            peak=rank.demand.peak,
            pool=pools[rank],
            offloads=bool(rank.replica.config.cpu_offload),
            shared=dict(rank.demand.shared),
            spare_pool=pools[rank] - rank.demand.least_pool,
        )
        plan[rank.replica.model] += (budget,)
    return plan


def _usable_bytes(gpu: Gpu, utilization: float) -> int:
    """Returns the bytes of a GPU that this plan may give out."""
    return min(int(utilization * gpu.total) - gpu.claimed, gpu.free - MARGIN_BYTES)


def _least_bytes(demands: Sequence[Demand], present: SharedSizes) -> int:
    """Returns the least that these ranks need together on a GPU that has the shared weights `present` already."""
    return sum(demand.least for demand in demands) - duplicate_bytes([present, *(each.shared for each in demands)])


def _place(replicas: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], gathers: bool) -> list[_PlacedRank]:
    """Gives each rank a GPU.

    The replicas whose settings name their GPUs are placed first. The others follow from the largest to the smallest,
    each on the GPUs where it leaves the most memory. That spreads the work. With `gathers`, a rank instead goes where
    it finds most of its weights, if it fits there.
    """
    room = [_usable_bytes(gpu, MAX_UTILIZATION) for gpu in gpus]
    present = [dict(gpu.shared) for gpu in gpus]

    def merit(demand: Demand, index: int) -> tuple[int, int]:
        needed = _least_bytes([demand], present[index])
        found = demand.least - needed if gathers and needed <= room[index] else 0
        return found, room[index] - needed

    placed = []
    for replica in sorted(replicas, key=lambda each: (not each.config.gpus, -each.demands[0].least)):
        candidates = list(candidate_gpus(replica.config, len(gpus)))
        for rank, demand in enumerate(replica.demands):
            if replica.config.gpus:  # the replicas' ranks take the named GPUs in turn, and then start again
                index = candidates[(replica.number * len(replica.demands) + rank) % len(candidates)]
            else:
                index = max(candidates, key=partial(merit, demand))
                candidates.remove(index)
            room[index] -= _least_bytes([demand], present[index])
            present[index] |= demand.shared
            placed.append(_PlacedRank(replica, demand, index))
    return placed


def _pool_sizes(index: int, gpu: Gpu, ranks: Sequence[_PlacedRank]) -> dict[_PlacedRank, int]:
    """Returns the bytes of each rank's pool on one GPU.

    Every pool gets its minimum size. The rest of the memory is divided so that each pool that can grow gets the same
    number of additional tokens.
    """
    highest_setting = max((rank.replica.config.gpu_memory_utilization or 0 for rank in ranks), default=0)
    usual_limit = _usable_bytes(gpu, max(UTILIZATION, highest_setting))
    hard_limit = _usable_bytes(gpu, max(MAX_UTILIZATION, highest_setting))
    least = _least_bytes([rank.demand for rank in ranks], gpu.shared)
    if ranks and least > hard_limit:
        raise _GpuTooSmall(index, hard_limit, least, ranks)

    growing = [rank for rank in ranks if not rank.demand.fixed_pool]
    wanted = least + sum(rank.demand.wanted_pool - rank.demand.least_pool for rank in growing)
    limit = min(max(usual_limit, wanted), hard_limit)
    shared_tokens = _tokens_for_each(limit - least, growing)

    pools = {}
    for rank in ranks:
        pools[rank] = rank.demand.least_pool
        own = [other for other in ranks if other.replica.pipeline == rank.replica.pipeline]
        allowed_tokens = _tokens_within_setting(index, gpu, own)
        if not rank.demand.fixed_pool:
            tokens = shared_tokens if allowed_tokens is None else min(shared_tokens, allowed_tokens)
            pools[rank] += tokens * rank.demand.token_bytes
        if rank.demand.largest_pool is not None:
            pools[rank] = min(pools[rank], rank.demand.largest_pool)
    return pools


def _tokens_within_setting(index: int, gpu: Gpu, ranks: Sequence[_PlacedRank]) -> int | None:
    """Returns how many tokens above its minimum each pool may get under its pipeline's gpu_memory_utilization.

    `ranks` are one pipeline's ranks on this GPU. Returns None if none of them has that setting.
    """
    settings = [rank.replica.config.gpu_memory_utilization for rank in ranks]
    given = [setting for setting in settings if setting]
    if not given:
        return None
    limit = int(mean(given) * gpu.total)
    least = _least_bytes([rank.demand for rank in ranks], present={})
    if least > limit:
        raise _GpuTooSmall(index, limit, least, ranks)
    return _tokens_for_each(limit - least, [rank for rank in ranks if not rank.demand.fixed_pool])


def _tokens_for_each(spare_bytes: int, ranks: Sequence[_PlacedRank]) -> int:
    """Returns how many tokens each pool gets beyond its minimum. What one pool cannot use goes to the others."""
    token_bytes = sum(rank.demand.token_bytes for rank in ranks)
    tokens = spare_bytes // max(token_bytes, 1)
    for rank in ranks:
        demand = rank.demand
        others = [other for other in ranks if other is not rank]
        if demand.largest_pool is None or not others:
            continue
        most_growth = demand.largest_pool - demand.least_pool
        if tokens * demand.token_bytes > most_growth:
            return _tokens_for_each(spare_bytes - most_growth, others)
    return tokens


def _remedies(
    replicas: Sequence[ReplicaFootprint], gpus: Sequence[Gpu], largest: ReplicaFootprint
) -> Iterator[tuple[str, list[ReplicaFootprint]]]:
    """Yields changes that might make the replicas fit, each as command-line options and as the changed replicas.

    Each change is tried on the stage of `largest`, and then on all stages of its pipeline.
    """
    own = [replica for replica in replicas if replica.pipeline == largest.pipeline]
    others = [replica for replica in replicas if replica.pipeline != largest.pipeline]
    all_stages = {replica.stage for replica in own}
    for change in _changes_to_try(gpus, largest):
        for stages in ({largest.stage}, all_stages):
            settings, changed = _apply_change(own, stages, change)
            if settings:
                yield settings, others + changed


def _changes_to_try(gpus: Sequence[Gpu], largest: ReplicaFootprint) -> Iterator[dict[str, Any]]:
    """Yields changes of settings, the least disruptive first. The value None unsets a setting."""
    yield {"devices": "auto"}
    yield {"gpu_memory_utilization": None}
    yield {"share_weights": True}
    yield {"kv_cache_memory_bytes": None, "max_model_len": None}
    for kind in ("tensor", "pipeline"):
        for size in range(2, len(gpus) + 1):
            yield {f"{kind}_parallel_size": size}
    yield {"num_replicas": 1}
    yield {"cpu_offload": None}
    yield {"max_num_batched_tokens": largest.footprint.default_request_tokens or None}
    yield {"gpu_memory_utilization": 0.98}
    if all(gpu.has_fp8 for gpu in gpus):
        yield {"quantization": "fp8"}
    yield {"quantization": "int4"}
    yield {"devices": "cpu"}
    yield {"cpu_offload": True}  # for a stage with a KV cache, which is offloaded only if its settings say so


def _apply_change(
    replicas: Sequence[ReplicaFootprint], stages: Collection[str], change: dict[str, Any]
) -> tuple[str, list[ReplicaFootprint]]:
    """Changes the settings of these stages. Returns the change as command-line options, and the changed replicas.

    If the change lowers num_replicas, the surplus replicas are left out.
    """
    options = []
    remaining = []
    for before in replicas:
        after = _changed(before, change) if before.stage in stages else before
        for key, value in change.items():
            if getattr(before.config, key) != getattr(after.config, key):
                options.append(_as_option(after.stage, key, value))
        if after.number < after.config.num_replicas:
            remaining.append(after)
    return " ".join(dict.fromkeys(options)), remaining


def _as_option(stage: str, key: str, value: object) -> str:
    if value is None:
        return f"no {key}"
    return f"--set stages.{stage}.{key}={str(value).lower()}"


def _changed(replica: ReplicaFootprint, change: dict[str, Any]) -> ReplicaFootprint:
    """Returns the replica with the changed settings, or as it is if its model cannot take them."""
    config = structs.replace(replica.config, **change)
    footprint = replica.footprint
    if config.devices == "cpu" and _needs_gpu(config):
        return replica
    if change.keys() <= {"devices", "num_replicas", "share_weights"}:
        return replace(replica, config=config)
    if footprint.model is None or (config.kv_cache_memory_bytes and config.gpu_memory_utilization):
        return replica
    if "max_num_batched_tokens" in change and footprint.layout:
        return replica
    if config.parallel != replica.config.parallel:
        if config.gpus:  # the GPUs that the settings name would be too few for the new number of ranks
            return replica
        try:
            check_parallel(footprint.model, config.parallel, footprint.max_seqs)
        except StartError:
            return replica
    if config.quantization != replica.config.quantization:
        if not _can_quantize(footprint, config):
            return replica
        footprint = _quantized(footprint, config)
    return replace(replica, config=config, footprint=footprint)


def _can_quantize(footprint: Footprint, config: StageConfig) -> bool:
    if footprint.quantized.grouped_bytes:
        return False
    if config.quantization == "int4":
        return True
    dtype = footprint.layout.dtype if footprint.layout else config.dtype
    return dtype in ("auto", "bfloat16") and not footprint.quantized.fp8_bytes


def _quantized(footprint: Footprint, config: StageConfig) -> Footprint:
    """Estimates the sizes with the config's `quantization`. It leaves out what an untied LM head would save."""
    assert config.quantization is not None
    block_weight_bytes, head_weight_bytes = QUANTIZED_WEIGHT_BYTES[config.quantization]
    share = block_weight_bytes / (1 if footprint.quantized.fp8_bytes else footprint.item_bytes)
    return replace(
        footprint,
        block_sizes=tuple(int(size * share) for size in footprint.block_sizes),
        pieces=tuple(piece if piece.block is None else piece.scaled(share) for piece in footprint.pieces),
        other_bytes=footprint.other_bytes + int(footprint.quantized.tied_weights * head_weight_bytes),
    )


def _needs_gpu(config: StageConfig) -> bool:
    """Tells whether a stage has a setting that is refused on a CPU."""
    has_gpu_kernels = config.kernels == "triton" or config.quantization == "fp8"
    return bool(has_gpu_kernels or config.cpu_offload or config.gpu_memory_utilization)
