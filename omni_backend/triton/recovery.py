"""Notices that the process which Triton runs for a model has died, and loads the model again if the server allows that.

Those processes hold no weights, so this is rare. A stage's model restarts its worker by itself.
"""

import json
import logging
import math
import secrets
import signal
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton_python_backend_utils as pb

from omni_backend.host.liveness_lock import LivenessLock
from omni_backend.host.processes import loads_models
from omni_backend.host.rundir import RunDir
from omni_backend.host.threads import lasting

log = logging.getLogger(__name__)

LOAD = "load"  # a parameter in the config of a model that is loaded while the server runs
FIRST_PAUSE = 1.0
LAST_PAUSE = 30.0
SUCCESSION_SECONDS = 5.0  # in which a failed call may still have gone to a model's predecessor


def load(config: dict[str, Any], **parameters: str) -> None:
    """Loads a model that has died, or a further replica. A stage then keeps trying to start its worker."""
    parameters[LOAD] = secrets.token_hex(8)  # Triton does not load a model again if nothing in it has changed
    load_with_config(config, parameters)


def load_with_config(config: dict[str, Any], parameters: Mapping[str, str]) -> None:
    """Asks Triton to load a model. One with the parameter `repository` is a stage that has no folder there."""
    config["parameters"].update({key: {"string_value": value} for key, value in parameters.items()})
    source = b"from omni_backend.triton.stage import TritonPythonModel\n"
    files = {"files": {"file:1/model.py": source}} if "repository" in config["parameters"] else {}
    pb.load_model(config["name"], config=json.dumps(config), **files)


class Watcher:
    """Both public models watch every other model of their pipeline. The first to notice a death acts on it."""

    def __init__(self, run: RunDir, model: str, died: Callable[[], None], restarted: Callable[[], None]) -> None:
        self._run = run
        self._model = model
        self._died = died
        self._restarted = restarted
        self._can_load = loads_models(run.server_pid)
        self._closed = threading.Event()

    def start(self) -> None:
        lasting("omni-watch", self._watch).start()

    def close(self) -> None:
        self._closed.set()

    def expected_back(self) -> bool:
        """Whether requests should wait for a model that does not answer. Not if it was unloaded."""
        with self._run.lives(self._model) as lives:
            if any(life.alive() for life in lives):
                return True
        return bool(lives) and self._can_load and not self._run.marked(f"{self._model}.failing")

    def stalled(self, since: float) -> None:
        if self._can_load:
            self.kill(since)

    def kill(self, called_at: float) -> None:
        """The life that a call went to."""
        with self._run.lives(self._model) as lives:
            life = _newest(lives, before=called_at)
            if life and life.alive() and called_at > life.serving_since + SUCCESSION_SECONDS:
                log.error("%s does not answer; killing it", self._model)
                life.resident.signal(signal.SIGKILL)

    def _watch(self) -> None:
        while not self._closed.is_set():
            with self._run.lives(self._model) as lives:
                if life := _newest(lives):
                    life.alive(wait=True)
                    if self._is_in_charge(life):
                        self._bury(life)
            self._closed.wait(0.2)  # there is nothing to wait on until the model has started

    def _is_in_charge(self, life: LivenessLock) -> bool:
        """Whether Triton still sends it the model's requests."""
        with self._run.lives(self._model) as lives:
            newest = _newest(lives)
        return newest is not None and newest.name == life.name and not self._closed.is_set()

    def _bury(self, life: LivenessLock) -> None:
        log.error("the process of %s has died", self._model)
        self._died()
        life.resident.remove_shared_memory()
        pause = FIRST_PAUSE
        # The other public model waits here, and takes over if this one dies in the middle.
        with self._run.turn(self._model):
            while self._can_load and self._is_in_charge(life):
                try:
                    load(json.loads(self._run.marks(f"{self._model}.config")[0]))
                except Exception as error:
                    log.error("%s did not load; trying again in %g s: %s", self._model, pause, error)
                    if pause > FIRST_PAUSE:
                        self._run.put(f"{self._model}.failing", str(error))
                    self._closed.wait(pause)
                    pause = min(2 * pause, LAST_PAUSE)
                else:
                    self._restarted()
                    break
        while self._is_in_charge(life):
            self._closed.wait(1)


def _newest(lives: Sequence[LivenessLock], before: float = math.inf) -> LivenessLock | None:
    return next((life for life in reversed(lives) if 0 < life.serving_since < before), None)
