"""Has a family load one stage's runner."""

from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from omni_backend.config.parallel import PARALLEL_KINDS
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.layers.sharding import check_parallel
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.ops.device import Placement
from omni_backend.runners.base import Runner
from omni_backend.worker.placement import choose_dtype, keeps_fp8


def load_runner(
    module: str, checkpoint: Checkpoint, pipeline: PipelineConfig, stage: str, placement: Placement
) -> Runner[Any]:
    config = pipeline.stages[stage]
    try:
        if pipeline.kind == "video":
            import_module("av")
        runner: Runner[Any] = import_module(module).load(checkpoint, pipeline.role(stage), placement, config)
    except StartError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and pipeline.kind in ("speech", "video"):
            raise StartError(f"stage {stage} needs {error.name}; install omni-backend[{pipeline.kind}]") from None
        raise StartError(f"model: cannot load {checkpoint.folder}: {type(error).__name__}: {error}") from error
    if checkpoint.adapters:
        raise StartError(f"lora_modules: stage {stage} of this model takes no adapters")
    if checkpoint.spare and not (runner.reads_adapters or (checkpoint.spare.layers and runner.stack)):
        raise StartError(f"lora_folder: stage {stage} of this model takes no adapters")
    if runner.stack:
        runner.stack.kernels.uses.vocabularies |= {runner.vocab_size} - {0}
        check_parallel(runner.stack.shape, config.parallel, runner.max_seqs)
    elif runner.dit:
        check_parallel(runner.dit.shape, config.parallel, runner.max_seqs)
    elif kind := next((kind for kind in PARALLEL_KINDS if getattr(config.parallel, kind) > 1), None):
        raise StartError(f"{kind}_parallel_size: stage {stage} of this model cannot be split, so it can be 1")
    return runner


def load_on_meta(module: str, checkpoint: Checkpoint, pipeline: PipelineConfig, stage: str) -> Runner[Any]:
    """The whole stage, from its configs. It has all its sizes and no weights, and cannot run."""
    quantization, dtype = pipeline.stages[stage].quantization, getattr(torch, choose_dtype(pipeline, stage))
    placement = Placement(
        torch.device("meta"), dtype, 1, quantization=quantization, kernels="torch", keeps_fp8=keeps_fp8(pipeline, stage)
    )
    return load_runner(module, replace(checkpoint, dummy=True), pipeline, stage, placement)
