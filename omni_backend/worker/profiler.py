"""Writes torch traces of the steps of requests that ask for one."""

import logging
import os
import time
from pathlib import Path

import torch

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
        self._folder, self._name = folder, name
        self._trace: torch.profiler.profile | None = None
        self._steps = 0

    def follow(self, wanted: bool) -> None:
        """Call it from the steps' thread, before each step and when there is none."""
        self._steps = self._steps + 1 if wanted else 0
        try:
            if self._steps == 1:
                self._trace = torch.profiler.profile(record_shapes=True)
                self._trace.start()
            elif self._trace and not 0 < self._steps <= MAX_STEPS:
                trace, self._trace = self._trace, None
                trace.stop()
                self._save(trace)
        except Exception:  # a full disk must not stop the stage
            log.exception("a trace was lost")

    def _save(self, trace: torch.profiler.profile) -> None:
        path = self._folder / f"{self._name}.{time.time_ns()}.trace.json"
        for old in sorted(self._folder.glob(f"{self._name}.*.trace.json"), reverse=True)[MAX_TRACES - 1 :]:
            old.unlink()
        trace.export_chrome_trace(str(path))
        log.info("wrote %s", path)
