"""Writes torch traces of the steps of requests that ask for one."""

import logging
import os
import time
from pathlib import Path

import torch
from torch._C._profiler import _ExperimentalConfig

from omni_backend.errors import StartError

log = logging.getLogger(__name__)

MAX_STEPS = 100  # in one trace
MAX_TRACES = 20  # of one stage; older ones are removed


class Profiler:
    def __init__(self, folder: Path, name: str) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StartError(f"profiler: {error}") from None
        if not os.access(folder, os.W_OK):
            raise StartError(f"profiler: cannot write to {folder}")
        self._folder = folder
        self._name = name
        self._trace: torch.profiler.profile | None = None
        self._steps = 0  # how many steps in a row have had a request that asks for a trace

    def follow(self, wanted: bool) -> None:
        """Starts or ends a trace. The steps' thread calls it before each step, and when it has no step to run."""
        self._steps = self._steps + 1 if wanted else 0
        try:
            if self._steps == 1:
                # The diffusers backend runs its steps on a thread of its own.
                all_threads = _ExperimentalConfig(profile_all_threads=True)
                self._trace = torch.profiler.profile(record_shapes=True, experimental_config=all_threads)
                self._trace.start()
            elif self._trace and (not wanted or self._steps > MAX_STEPS):
                trace = self._trace
                self._trace = None
                trace.stop()
                self._save(trace)
        except Exception:  # a full disk must not stop the stage
            log.exception("a trace was lost")

    def _save(self, trace: torch.profiler.profile) -> None:
        path = self._folder / f"{self._name}.{time.time_ns()}.trace.json"
        newest_first = sorted(self._folder.glob(f"{self._name}.*.trace.json"), reverse=True)
        for old in newest_first[MAX_TRACES - 1 :]:
            old.unlink()
        trace.export_chrome_trace(str(path))
        log.info("wrote %s", path)
