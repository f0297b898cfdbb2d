"""A whole pipeline on the GPU, in this process."""

import threading
from contextlib import contextmanager

import pytest
import torch
from huggingface_hub import constants, try_to_load_from_cache

from omni_backend.models.registry import open_pipeline
from omni_backend.worker.worker import Worker
from tests.simulated_cuda.state import record
from tests.support.local import assert_nothing_leaks, local


@contextmanager
def on_gpu(kind, model, *settings):
    """Checks that no kernel is left out at the start, that none compiles after it, and that no page leaks.

    Every pool starts full of NaN, so that reading a slot that was never written spoils the result.
    """
    settings = ["devices=0", "request_timeout=600", *settings]
    for stage in open_pipeline(kind, model and str(model), settings).stages.values():
        if (needed := max(stage.gpus, default=0) + 1) > torch.cuda.device_count():
            pytest.skip(f"needs {needed} GPUs")
    record.compiled.clear()
    with local(kind, model, *settings) as pipeline:
        for stage in pipeline.stages.values():
            assert not any(stage.parts.fallbacks.values())
            cache = stage.parts.worker.cache
            if cache.tensor.is_cuda:
                cache.tensor.fill_(torch.nan)
                torch.cuda.synchronize(cache.tensor.device)
        compiled_at_start = set(record.compiled)
        yield pipeline
        assert {variant: line for variant, line in record.compiled.items() if variant not in compiled_at_start} == {}
        assert_nothing_leaks(pipeline)


def needs_download(model, file="model.safetensors"):
    """Skips the test on a host without a network, unless the model is in its cache."""
    if constants.HF_HUB_OFFLINE and not try_to_load_from_cache(model, file):
        pytest.skip(f"needs {model} from the hub")


def cudnn_attention_plans():
    return {plan for plan in record.cudnn_plans if "attention" in plan[1]}


def replays(pipeline, stage):
    """Returns how many of the stage's steps were replayed from a graph."""
    return pipeline.stages[stage].parts.worker.runner.spec.model_runner.replays


def watch_waits(monkeypatch):
    """Returns a list that gets, for each step that a worker collects, the waits that the simulated device saw."""
    steps = []
    collect = Worker.collect

    def watched(worker):
        before = len(record.waits)
        has_work = worker._steps[0].launched != []  # all of its requests may have ended
        results = collect(worker)
        if has_work:
            steps.append([wait.functions for wait in record.waits[before:] if wait.thread == threading.get_ident()])
        return results

    monkeypatch.setattr(Worker, "collect", watched)
    return steps
