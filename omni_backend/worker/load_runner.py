"""Loads one stage's runner from its family's module."""

import logging
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from omni_backend.config.parallel import PARALLEL_KINDS
from omni_backend.config.roles import Role
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.layers.sharding import check_parallel
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.registry import TRANSFORMERS_BACKEND
from omni_backend.ops.device import Placement
from omni_backend.runners.base import Runner, RunnerSpec
from omni_backend.worker.placement import choose_dtype, keeps_fp8

log = logging.getLogger(__name__)


def load_runner(
    module: str, checkpoint: Checkpoint, pipeline: PipelineConfig, stage: str, placement: Placement
) -> Runner[Any]:
    config = pipeline.stages[stage]
    kind = pipeline.kind_of(stage)
    try:
        if kind == "video":
            import_module("av")
        runner: Runner[Any] = import_module(module).load(checkpoint, pipeline.role(stage), placement, config)
    except StartError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and kind in ("speech", "video"):
            raise StartError(f"stage {stage} needs {error.name}; install omni-backend[{kind}]") from None
        raise StartError(f"model: cannot load {checkpoint.folder}: {type(error).__name__}: {error}") from error
    _check_settings(runner.spec, checkpoint, pipeline, stage)
    if config.language_model_only and module not in TRANSFORMERS_BACKEND.runners.values():
        log.warning("language_model_only has no effect on stage %s, which is not in the transformers backend", stage)
    if runner.spec.kernels and runner.spec.vocab_size:
        runner.spec.kernels.uses.vocabularies.add(runner.spec.vocab_size)
    runner.max_model_len = runner.spec.max_model_len
    return runner


def _check_settings(spec: RunnerSpec, checkpoint: Checkpoint, pipeline: PipelineConfig, stage: str) -> None:
    """Refuses the settings that this runner cannot honour."""
    parallel = pipeline.stages[stage].parallel
    # A stage that only decodes latents has nothing to adapt, and gets the same requests as the stages before it.
    if spec.adapters is None and pipeline.role(stage) is not Role.RENDER:
        if checkpoint.adapters:
            raise StartError(f"lora_modules: stage {stage} of this model takes no adapters")
        if checkpoint.spare:
            raise StartError(f"lora_folder: stage {stage} of this model takes no adapters")
    if spec.model_runner:
        check_parallel(spec.model_runner.config, parallel, spec.max_seqs)
        return
    for kind in PARALLEL_KINDS:
        if getattr(parallel, kind) > 1:
            raise StartError(f"{kind}_parallel_size: stage {stage} of this model cannot be split, so it can be 1")
    if pipeline.stages[stage].cpu_offload and pipeline.role(stage).paged and not spec.encoder_bytes:
        raise StartError(f"cpu_offload: stage {stage} of this model has no blocks to offload")


def load_on_meta(module: str, checkpoint: Checkpoint, pipeline: PipelineConfig, stage: str) -> Runner[Any]:
    """Loads the whole stage from its configs. The runner has all of its sizes and no weights, and cannot run."""
    placement = Placement(
        device=torch.device("meta"),
        dtype=getattr(torch, choose_dtype(pipeline, stage)),
        threads=1,
        quantization=pipeline.stages[stage].quantization,
        kernels="torch",
        keeps_fp8=keeps_fp8(pipeline, stage),
    )
    return load_runner(module, replace(checkpoint, dummy=True), pipeline, stage, placement)
