"""The child process of a stage's model. It has torch, the device, the weights and the connector."""

import faulthandler
import gc
import logging
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from omni_backend.errors import StartError, as_request_error
from omni_backend.executor.interface import WorkerSpec
from omni_backend.executor.step_codec import decode_steps, encode_results
from omni_backend.host.cache import move_read_only_caches
from omni_backend.host.child import become_child, exit_now
from omni_backend.host.orphans import follow_server
from omni_backend.host.rundir import RunDir
from omni_backend.transfer.nixl_build import load_nixl

if TYPE_CHECKING:
    from omni_backend.worker.local_executor import LocalExecutor

log = logging.getLogger(__name__)

BEAT_SECONDS = 1.0


def _load(spec: WorkerSpec) -> "LocalExecutor":
    # OpenMP's idle threads would spin for milliseconds, on cores that the next stage needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    move_read_only_caches()  # NVIDIA's own tritonserver has not passed through our script, which does this
    if spec.pipeline.uses_nixl:
        load_nixl()
    gc.disable()  # the imports make millions of objects that all stay
    from omni_backend.worker.build import build_stage
    from omni_backend.worker.local_executor import LocalExecutor
    from omni_backend.worker.server_plan import memory_budgets_in

    place = spec.pipeline, spec.stage, spec.replica
    executor = LocalExecutor(build_stage(*place, memory_budgets_in(RunDir(spec.server_pid), spec.repository, *place)))
    executor.warm_up()
    gc.collect()
    gc.freeze()  # else each full collection would hold up a step for a third of a second
    gc.enable()
    return executor


def _receive(line: Connection, decode: Callable[[bytes], Any] = pickle.loads) -> Any:
    try:
        return decode(line.recv_bytes())
    except (EOFError, OSError):  # the stage's model has gone
        exit_now(0)


class _Worker:
    """The executor's listener."""

    _executor: "LocalExecutor | None" = None

    def __init__(self, steps: Connection, questions: Connection, notices: Connection) -> None:
        self._steps = steps
        self._questions = questions
        self._notices = notices
        self._sending = threading.Lock()
        self.prepared = partial(self._tell, "prepared")
        self.rendered = partial(self._tell, "rendered")
        self.read_ended = partial(self._tell, "read_ended")
        self.resumed = partial(self._tell, "resumed")
        self.fail = partial(self._tell, "fail")

    def run(self) -> None:
        spec = _receive(self._notices)
        _start("omni-beat", self._beat)
        _start("omni-orphan", partial(follow_server, RunDir(spec.server_pid)))
        try:
            self._executor = executor = _load(spec)
        except StartError as error:
            self._steps.send(StartError(str(error)))
            return
        executor.start(self)
        _start("omni-notices", partial(self._obey, executor))
        _start("omni-questions", partial(self._answer, executor))
        executor.adopt_thread()
        self._steps.send(executor.info)
        while True:
            self._steps.send_bytes(encode_results(executor.step(_receive(self._steps, decode_steps))))
            executor.launch()

    def _tell(self, method: str, *arguments: Any) -> None:
        try:
            with self._sending:
                self._notices.send((method, *arguments))
        except OSError:
            exit_now(0)

    def _beat(self) -> None:
        while True:
            self._tell("beat", self._executor.longest_wait if self._executor else 0.0)
            time.sleep(BEAT_SECONDS)

    def _obey(self, executor: "LocalExecutor") -> None:
        while True:
            method, *arguments = _receive(self._notices)
            getattr(executor, method)(*arguments)
            del arguments

    def _answer(self, executor: "LocalExecutor") -> None:
        while True:
            method, *arguments = _receive(self._questions)
            try:
                answer = getattr(executor, method)(*arguments)
            except Exception as error:
                answer = as_request_error(error)
            self._questions.send(answer)
            del arguments, answer


def _start(name: str, loop: Callable[[], None]) -> None:
    threading.Thread(target=loop, name=name, daemon=True).start()


def main() -> None:
    faulthandler.enable()  # a crash in a library then shows where it was called from
    model, *descriptors = sys.argv[1:]
    become_child(model)
    for descriptor in map(int, descriptors):
        os.set_inheritable(descriptor, False)
    try:
        _Worker(*(Connection(int(descriptor)) for descriptor in descriptors)).run()
    except Exception:
        log.exception("the worker failed")
    exit_now(1)


if __name__ == "__main__":
    main()
