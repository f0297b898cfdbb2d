"""Loads a stage from its settings."""

import hashlib
import logging
import time
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from omni_backend.config.roles import TEXT
from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.engine.core import Entry, Identity
from omni_backend.engine.engine import Parts
from omni_backend.engine.sizing import size_stage
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.kv.pool import PagePool
from omni_backend.models.registry import load_runner, locate
from omni_backend.scheduler.scheduler import Scheduler
from omni_backend.transfer.registry import make_connector
from omni_backend.worker.cache import KVCache
from omni_backend.worker.chunks import Processor
from omni_backend.worker.device import choose_block_size, choose_placement
from omni_backend.worker.profiler import Profiler
from omni_backend.worker.worker import Worker

log = logging.getLogger(__name__)


def build_stage(pipeline: PipelineConfig, stage: str, replica: int = 0) -> Parts:
    config, role, transfer = pipeline.stages[stage], pipeline.role(stage), pipeline.kv_transfer_config
    scheduler_class = _scheduler_class(config)
    placement = choose_placement(pipeline, stage, replica)
    profiler = Profiler(Path(config.profiler), pipeline.stage_model(stage, replica)) if config.profiler else None
    outlet = pipeline.outlet(stage)
    processor = _processor(outlet.processor) if outlet and outlet.processor else None
    checkpoint = locate(pipeline, stage)
    runner = load_runner(checkpoint, pipeline, stage, placement)
    layout = Layout(
        runner.layers, runner.heads, runner.head_dim, choose_block_size(pipeline, stage), placement.dtype_name
    )
    pages, limits = size_stage(pipeline, stage, runner, layout, placement)
    runner.max_model_len = limits.max_model_len
    log.info("%s: %d pages of %d bytes, %s, on %s", stage, pages, layout.page_bytes, limits, placement)

    cache = KVCache(layout, pages, placement)
    # The layers are left out: a consumer may keep fewer than its producer.
    facts = (checkpoint.digest(), layout.heads, layout.head_dim, layout.block_size, layout.dtype, transfer.kv_connector)
    fingerprint = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    return Parts(
        Identity(pipeline.stage_model(stage, replica), time.time_ns(), role, fingerprint, layout),
        scheduler_class(PagePool(pages), limits),
        Worker(runner, cache, placement, processor),
        make_connector(transfer, cache.memory, layout),
        transfer,
        profiler,
        connects=any(stage in (edge.source, edge.target) and edge.type != TEXT for edge in pipeline.edges),
    )


def _imported(setting: str, name: str) -> Any:
    try:
        return resolve_name(name)
    except Exception as error:  # importing runs the module
        raise StartError(f"{setting}: cannot import {name}: {error}") from None


def _processor(name: str) -> Processor:
    if not callable(found := _imported("processor", name)):
        raise StartError(f"processor: {name} is not a function")
    return found


def _scheduler_class(config: StageConfig) -> type[Scheduler[Entry]]:
    if config.scheduler_cls is None:
        return Scheduler
    found = _imported("scheduler_cls", config.scheduler_cls)
    if not (isinstance(found, type) and issubclass(found, Scheduler)):
        raise StartError(f"scheduler_cls: {config.scheduler_cls} is not a subclass of omni_backend.scheduler.Scheduler")
    return found
