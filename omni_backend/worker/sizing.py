"""Chooses the size of a stage's pool, and the limits that its settings leave open."""

import gc
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import KVMode
from omni_backend.config.roles import TENSORS, Role
from omni_backend.config.settings import WHOLE_CHECKPOINT, PipelineConfig, StageConfig
from omni_backend.errors import StartError
from omni_backend.kv.layout import TENSOR_LAYOUT
from omni_backend.layers.sharding import state_pages
from omni_backend.ops.device import MemoryMeter
from omni_backend.runners.base import OverlappingRunner, Runner
from omni_backend.scheduler.limits import Limits
from omni_backend.worker.checkpoints import saved_adapter_elements
from omni_backend.worker.footprint import Footprint, process_bytes
from omni_backend.worker.load import LoadedRank
from omni_backend.worker.profile_run import profile_run

MIN_CPU_POOL_BYTES = 1 << 30
MAX_TENSOR_PAGES = 1 << 24  # in one request on a tensors edge


def size_stage(
    pipeline: PipelineConfig,
    stage: str,
    loaded: LoadedRank,
    budget: int | None,
    others_room: Callable[[], list[tuple[int, int]]] = list,
) -> tuple[int, Limits]:
    """Returns the number of pages in the pool, and the stage's limits.

    On a GPU, `budget` is the first rank's bytes in the memory plan. `others_room` returns, for each further rank, the
    bytes that it has for its pool and the bytes of its page. The rank with the least room decides for all.
    """
    config = pipeline.stages[stage]
    limits = _limits(config, loaded, pipeline.role(stage), on_gpu=budget is not None)
    if not loaded.layout.layers:
        return _size_without_kv(pipeline, stage, loaded, budget, limits)
    if budget is not None and loaded.store:
        budget -= loaded.store.budget_bytes
    needed = 0 if budget is None else _measure(pipeline, stage, loaded, budget, limits)
    own_room = pool_bytes(config, loaded.runner.spec.weight_bytes, budget, needed), loaded.layout.page_bytes
    memory, page_bytes = min([own_room, *others_room()], key=lambda room: room[0] // room[1])
    max_model_len = _fitting_length(config, limits, memory, page_bytes, loaded.runner.spec.fixed_length)
    return memory // page_bytes, replace(limits, max_model_len=max_model_len)


def _limits(config: StageConfig, loaded: LoadedRank, role: Role, on_gpu: bool) -> Limits:
    runner = loaded.runner
    layout = loaded.layout
    return Limits(
        block_size=layout.block_size,
        max_num_seqs=config.max_num_seqs,
        max_num_batched_tokens=config.max_num_batched_tokens or runner.spec.max_num_batched_tokens,
        max_model_len=asked_length(config, runner, on_gpu) if layout.layers else 0,
        max_queue_size=config.max_queue_size,
        max_rows_per_request=min(config.max_rows_per_request or runner.spec.max_seqs, runner.spec.max_seqs),
        enable_prefix_caching=config.enable_prefix_caching,
        admission_wait=config.admission_wait_ms / 1000,
        step_execution=config.step_execution,
        active_stream_window=config.active_stream_window,
        saturation=runner.spec.saturation,
        overlap=isinstance(runner, OverlappingRunner) and runner.spec.vocab_size > 0,
        cfg_parallel_size=config.cfg_parallel_size,
        windows=layout.windows,
        state_pages=state_pages(loaded.whole, config.parallel),
        hands_over=role.produces,
    )


def _measure(pipeline: PipelineConfig, stage: str, loaded: LoadedRank, budget: int, limits: Limits) -> int:
    """Returns the bytes of its GPU that the first rank needs beside its pool."""
    config = pipeline.stages[stage]
    runner = loaded.runner
    runner.max_model_len = limits.max_model_len
    cache = KVCache(loaded.layout, 1, loaded.placement)
    gc.collect()  # frees what loading has left on the GPU
    capture_graphs(runner, cache, pipeline.role(stage), limits)  # these graphs only serve to count their memory
    available = budget - process_bytes(config) - (config.kv_cache_memory_bytes or 0)
    return profile_run(runner, pipeline.params(), cache, limits, MemoryMeter(loaded.placement.device), available)


@torch.inference_mode()
def _size_without_kv(
    pipeline: PipelineConfig, stage: str, loaded: LoadedRank, budget: int | None, limits: Limits
) -> tuple[int, Limits]:
    """Fits the stage's VAE into its budget, and sizes the pool of its tensors edge if it has one."""
    config = pipeline.stages[stage]
    runner = loaded.runner
    if config.gpu_memory_utilization is not None and budget is None:
        raise StartError("gpu_memory_utilization: has no effect on a CPU")
    if runner.spec.chooses_tiles and budget is not None:
        footprint = Footprint.of(runner, config, loaded.placement.dtype_name, saved_adapter_elements(config))
        spare = max(budget - footprint.demand(config, 0).least, 0)
        meter = MemoryMeter(loaded.placement.device)
        runner.profile_media(None, limits.max_num_batched_tokens, meter, runner.spec.workspace_bytes + spare)
    if TENSORS not in pipeline.edge_types(stage):
        return 0, limits
    pages = (config.kv_cache_memory_bytes or MIN_CPU_POOL_BYTES) // TENSOR_LAYOUT.page_bytes
    if not pages:
        raise StartError(f"kv_cache_memory_bytes: a page of tensors has {TENSOR_LAYOUT.page_bytes} bytes")
    # No tokens tell what such a page holds, so the prefix cache must not share it.
    return pages, replace(limits, block_size=1, max_model_len=MAX_TENSOR_PAGES, enable_prefix_caching=False)


def held_before_loading(gpu: int) -> int:
    """Returns the bytes that this process already holds on a GPU, which a stage's measurements will include.

    They belong to the other stages, where a whole pipeline runs in one process.
    """
    return MemoryMeter(torch.device("cuda", gpu)).reset()


def capture_graphs(runner: Runner[Any], cache: KVCache, role: Role, limits: Limits) -> None:
    if role is Role.VOCODE:
        runner.capture(cache, limits)
    model_runner = runner.spec.model_runner
    if model_runner is None or not runner.spec.kv_layers:
        return
    if role is Role.DENOISE:
        model_runner.capture(cache, KVMode.UNCACHED, limits.max_num_batched_tokens)
    elif runner.spec.vocab_size:
        runner.capture(cache, limits)


def pool_bytes(config: StageConfig, weight_bytes: int, budget: int | None, needed: int) -> int:
    """Returns the size of one rank's pool. On a GPU, `needed` is what the rank has measured, with its weights."""
    if config.kv_cache_memory_bytes is not None:
        return config.kv_cache_memory_bytes
    if budget is None:
        return max(MIN_CPU_POOL_BYTES, weight_bytes)
    return max(budget - process_bytes(config) - needed, 0)


def asked_length(config: StageConfig, runner: Runner[Any], on_gpu: bool) -> int:
    """Returns the max_model_len that the settings ask for, and refuses settings of the pool that cannot hold."""
    limit = runner.spec.max_model_len
    length = limit if config.max_model_len in (None, WHOLE_CHECKPOINT) else config.max_model_len
    if length > limit:
        raise StartError(f"max_model_len: {length} is more than the {limit} that this model can take")
    if config.gpu_memory_utilization is not None and (not on_gpu or config.kv_cache_memory_bytes):
        raise StartError("gpu_memory_utilization: has no effect on a CPU, or beside kv_cache_memory_bytes")
    return length


def _fitting_length(config: StageConfig, limits: Limits, memory: int, page_bytes: int, is_fixed: bool) -> int:
    """Returns the max_model_len at which one request fits into the pool. It shortens only a default."""
    length = limits.max_model_len
    seqs = limits.max_rows_per_request
    pages_per_seq = memory // page_bytes // seqs
    longest = bisect_right(range(1, length + 1), pages_per_seq, key=limits.sequence_pages)
    if is_fixed and longest < length:
        longest = 0
    is_default = config.max_model_len is None and config.kv_cache_memory_bytes is None
    if longest == length or (is_default and longest):
        return longest
    request = f"one request of {length} tokens in {seqs} sequence(s)"
    advice = f"raise it to {seqs * limits.sequence_pages(length) * page_bytes}"
    if longest:
        advice += f", or lower max_model_len to {longest}"
    raise StartError(f"kv_cache_memory_bytes: a pool of {memory} bytes cannot hold {request}; {advice}")
