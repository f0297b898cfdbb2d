"""Implements the model with which `omni serve` reloads a model of `--model-repository` whose stub has died.

Triton never restarts a stub, and `omni serve` closes the API with which an operator would. Only a model can still ask
for a load. That blocks the model's whole process, so this one does nothing else. No export has it.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

import psutil
import triton_python_backend_utils as pb

from omni_backend.host import logs
from omni_backend.host.processes import ProcessIdentity, command_line
from omni_backend.host.rundir import RunDir
from omni_backend.host.threads import restarting_thread
from omni_backend.triton.recovery import MAX_BACKOFF_SECONDS

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        logs.start(logs.line_format(args["model_name"]))
        listed = json.loads(Path(args["model_repository"], "repositories.json").read_text())
        self._repositories = [Path(path) for path in listed]
        self._run = RunDir(os.getppid())
        self._stubs: dict[int, tuple[str, ProcessIdentity]] = {}  # each stub's model and process, by its pid
        self._ended: set[int] = set()  # the stubs that had ended at the last look
        self._reload_at: dict[str, float] = {}  # by model
        self._closed = threading.Event()
        restarting_thread("omni-restarter", self._watch).start()

    def execute(self, requests: list[Any]) -> list[Any]:
        error = pb.TritonError("this model takes no requests", pb.TritonError.INVALID_ARG)
        return [pb.InferenceResponse(error=error) for _ in requests]

    def finalize(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(WATCH_SECONDS) and not self._run.marked("draining"):
            self._note_deaths()
            for model, due_at in list(self._reload_at.items()):
                if time.monotonic() >= due_at:
                    self._reload(model)
            self._find_stubs()

    def _find_stubs(self) -> None:
        for child in psutil.Process(self._run.server_pid).children():
            if child.pid not in self._stubs and (model := _model_of(child.pid, self._repositories)):
                self._stubs[child.pid] = (model, ProcessIdentity.of(child.pid))

    def _note_deaths(self) -> None:
        """Finds the stubs that have died. Triton removes the shared memory of one that it has ended itself."""
        ended = {pid for pid, (_, stub) in self._stubs.items() if not stub.alive}
        for pid in ended & self._ended:  # The second look has given Triton the time to do so.
            model, stub = self._stubs.pop(pid)
            is_ours = self._run.marked(f"{model}.config")  # An exported pipeline reloads its own models.
            if stub.has_shared_memory and not is_ours:
                log.error("the process of %s has died; loading the model again", model)
                stub.remove_shared_memory()
                self._reload_at[model] = time.monotonic()
        self._ended = ended

    def _reload(self, model: str) -> None:
        try:
            pb.unload_model(model)  # Triton does not load a model again if nothing in it has changed.
            pb.load_model(model)
        except pb.TritonModelException as error:
            log.error("%s did not load; trying again in %g s: %s", model, MAX_BACKOFF_SECONDS, error)
            self._reload_at[model] = time.monotonic() + MAX_BACKOFF_SECONDS
        else:
            del self._reload_at[model]


def _model_of(pid: int, repositories: Collection[Path]) -> str | None:
    """Returns the model of one of the repositories that a process is the stub of."""
    match command_line(pid):
        case [program, model_file, *_] if program.endswith("triton_python_backend_stub"):
            for folder in Path(model_file).parents:
                if folder.parent in repositories:
                    return folder.name
    return None
