"""Detects the death of a model's stub process, and loads the model again if the server allows that.

A stub holds no weights, so this is rare. A worker's death is not handled here: its stage's model restarts it.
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
from omni_backend.host.threads import restarting_thread

log = logging.getLogger(__name__)

LOAD = "load"  # This config parameter marks a model that `load` has loaded.
FIRST_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 30.0
HANDOVER_SECONDS = 5.0  # For this long after a reload, a failed call may still have gone to the old instance.
WATCH_SECONDS = 0.2


def stored_config(run: RunDir, model: str) -> dict[str, Any]:
    """Returns the config with which a model last loaded."""
    return json.loads(run.marks(f"{model}.config")[0])


def load(config: dict[str, Any], **parameters: str) -> None:
    """Loads a model that has died, or a further replica. A stage then keeps trying to start its worker."""
    parameters[LOAD] = secrets.token_hex(8)  # Triton does not load a model again if nothing in it has changed.
    load_with_config(config, parameters)


def load_with_config(config: dict[str, Any], parameters: Mapping[str, str]) -> None:
    """Asks Triton to load a model. A model with the parameter `repository` is a stage that has no folder there."""
    config["parameters"].update({key: {"string_value": value} for key, value in parameters.items()})
    if "repository" in config["parameters"]:
        files = {"file:1/model.py": b"from omni_backend.triton.stage import TritonPythonModel\n"}
        pb.load_model(config["name"], config=json.dumps(config), files=files)
    else:
        pb.load_model(config["name"], config=json.dumps(config))


class Watcher:
    """Watches the stub of one model, and loads the model again when the stub dies.

    Both public models watch every other model of their pipeline. The first to notice a death acts on it.
    """

    def __init__(self, run: RunDir, model: str, on_death: Callable[[], None], on_restart: Callable[[], None]) -> None:
        self._run = run
        self._model = model
        self._on_death = on_death
        self._on_restart = on_restart
        self._can_load = loads_models(run.server_pid)
        self._closed = threading.Event()

    def start(self) -> None:
        restarting_thread("omni-watch", self._watch).start()

    def close(self) -> None:
        self._closed.set()

    def expected_back(self) -> bool:
        """Tells whether requests should wait for the model while it does not answer. They do not after an unload."""
        with self._run.open_instances(self._model) as instances:
            if any(instance.alive() for instance in instances):
                return True
        has_died = bool(instances)  # An instance that is unloaded removes its lock file, and one that dies does not.
        return has_died and self._can_load and not self._run.marked(f"{self._model}.failing")

    def stalled(self, since: float) -> None:
        """Kills a stub that has not answered a call, provided that the model can be loaded again."""
        if self._can_load:
            self.kill(since)

    def kill(self, called_at: float) -> None:
        """Kills the stub of the model instance that got a call at this time."""
        with self._run.open_instances(self._model) as instances:
            instance = _newest(instances, before=called_at)
            if instance and instance.alive() and called_at > instance.serving_since + HANDOVER_SECONDS:
                log.error("%s does not answer; killing it", self._model)
                instance.process.signal(signal.SIGKILL)

    def _watch(self) -> None:
        while not self._closed.is_set():
            with self._run.open_instances(self._model) as instances:
                if instance := _newest(instances):
                    instance.alive(wait=True)
                    if self._is_current(instance):
                        self._recover(instance)
            self._closed.wait(WATCH_SECONDS)  # There is no lock to wait on until the model has started.

    def _is_current(self, instance: LivenessLock) -> bool:
        """Tells whether Triton still sends the model's requests to this instance, and this watcher is open."""
        with self._run.open_instances(self._model) as instances:
            newest = _newest(instances)
        return newest is not None and newest.name == instance.name and not self._closed.is_set()

    def _recover(self, instance: LivenessLock) -> None:
        """Cleans up after a dead instance, and returns once a new one has replaced it."""
        log.error("the process of %s has died", self._model)
        self._on_death()
        instance.process.remove_shared_memory()
        backoff = FIRST_BACKOFF_SECONDS
        # The other public model waits here, and takes over if this one dies meanwhile.
        with self._run.turn(self._model):
            while self._can_load and self._is_current(instance):
                try:
                    load(stored_config(self._run, self._model))
                except Exception as error:
                    log.error("%s did not load; trying again in %g s: %s", self._model, backoff, error)
                    if backoff > FIRST_BACKOFF_SECONDS:
                        self._run.put(f"{self._model}.failing", str(error))
                    self._closed.wait(backoff)
                    backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
                else:
                    self._on_restart()
                    break
        while self._is_current(instance):
            self._closed.wait(1)


def _newest(instances: Sequence[LivenessLock], before: float = math.inf) -> LivenessLock | None:
    """Returns the newest instance that began to serve before this time."""
    for instance in reversed(instances):
        if 0 < instance.serving_since < before:
            return instance
    return None
