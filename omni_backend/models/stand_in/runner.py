"""Loads the stand-in model. The host does all its usual work for a step, and a simulated GPU takes `step_seconds`."""

import time
from collections.abc import Callable
from dataclasses import replace

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.causal_lm import runner as causal_lm
from omni_backend.ops.device import Placement, Stream
from omni_backend.runners.text_runner import TextRunner


class StandInStream(Stream):
    """Simulates a GPU stream that runs steps in order. A step starts only after the host has launched all of it."""

    def __init__(self, seconds: float) -> None:
        self.asynchronous = True
        self._step_seconds = seconds
        self._free_at = 0.0

    def fence(self) -> Callable[[], object]:
        """Queues one step, and returns a function that sleeps until that step would have finished."""
        done_at = max(self._free_at, time.monotonic()) + self._step_seconds
        self._free_at = done_at
        return lambda: time.sleep(max(done_at - time.monotonic(), 0))


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> TextRunner:
    runner = causal_lm.load(Checkpoint(checkpoint.folder / "model", dummy=True), role, placement, config)
    stream = StandInStream(checkpoint.read_json("config.json")["step_seconds"])
    runner.spec = replace(runner.spec, stream=stream)
    return runner
