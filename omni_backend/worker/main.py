"""Runs a stage's worker process, which has torch, the device, the weights and the connector."""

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

HEARTBEAT_SECONDS = 1.0


def _load(spec: WorkerSpec) -> "LocalExecutor":
    """Sets up the process, imports torch, and loads the stage's model."""
    # OpenMP's idle threads would spin for milliseconds, on cores that the next stage needs.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    move_read_only_caches()  # Our tritonserver script does this too, but NVIDIA's own binary bypasses the script.
    if spec.pipeline.uses_nixl:
        load_nixl()
    gc.disable()  # The imports make millions of objects, and none of them is garbage.
    from omni_backend.worker.build import build_stage
    from omni_backend.worker.local_executor import LocalExecutor
    from omni_backend.worker.server_plan import memory_budgets_in

    budgets = memory_budgets_in(RunDir(spec.server_pid), spec.repository, spec.pipeline, spec.stage, spec.replica)
    executor = LocalExecutor(build_stage(spec.pipeline, spec.stage, spec.replica, budgets, spec.server_pid))
    executor.warm_up()
    gc.collect()
    gc.freeze()  # Otherwise each full garbage collection would stall a step for a third of a second.
    gc.enable()
    return executor


def _receive(connection: Connection, decode: Callable[[bytes], Any] = pickle.loads) -> Any:
    try:
        return decode(connection.recv_bytes())
    except (EOFError, OSError):  # The engine's process has gone.
        exit_now(0)


class _WorkerProcess:
    """Passes the messages of the engine's `ProcessExecutor` to a `LocalExecutor`, and sends the callbacks back.

    There are three connections to the engine, and each is read by its own thread:

    - `steps` carries the scheduled steps and their results.
    - `calls` carries the other method calls that the engine waits for, and their return values.
    - `notifications` carries, in both directions, the method calls that need no answer.
    """

    _executor: "LocalExecutor | None" = None

    def __init__(self, steps: Connection, calls: Connection, notifications: Connection) -> None:
        self._steps = steps
        self._calls = calls
        self._notifications = notifications
        self._send_lock = threading.Lock()
        # These make this object the executor's `Listener`.
        self.prepared = partial(self._notify, "prepared")
        self.rendered = partial(self._notify, "rendered")
        self.read_ended = partial(self._notify, "read_ended")
        self.resumed = partial(self._notify, "resumed")
        self.fail = partial(self._notify, "fail")

    def run(self) -> None:
        """Loads the model, and runs steps until the process ends. It returns only if the model does not load."""
        spec = _receive(self._notifications)
        _start_thread("omni-heartbeat", self._send_heartbeats)
        _start_thread("omni-orphan", partial(follow_server, RunDir(spec.server_pid)))
        try:
            executor = _load(spec)
        except StartError as error:
            self._steps.send(StartError(str(error)))  # A subclass might not unpickle in a process without torch.
            return
        self._executor = executor
        executor.start(self)
        _start_thread("omni-notifications", partial(self._handle_notifications, executor))
        _start_thread("omni-calls", partial(self._handle_calls, executor))
        executor.adopt_thread()
        self._steps.send(executor.info)
        while True:
            planned = _receive(self._steps, decode_steps)
            self._steps.send_bytes(encode_results(executor.step(planned)))
            executor.launch()

    def _notify(self, method: str, *arguments: Any) -> None:
        try:
            with self._send_lock:
                self._notifications.send((method, *arguments))
        except OSError:
            exit_now(0)

    def _send_heartbeats(self) -> None:
        while True:
            longest_wait = self._executor.longest_wait if self._executor else 0.0
            self._notify("heartbeat", longest_wait)
            time.sleep(HEARTBEAT_SECONDS)

    def _handle_notifications(self, executor: "LocalExecutor") -> None:
        while True:
            method, *arguments = _receive(self._notifications)
            getattr(executor, method)(*arguments)
            del arguments  # They may hold large files, which should not stay in memory until the next message.

    def _handle_calls(self, executor: "LocalExecutor") -> None:
        while True:
            method, *arguments = _receive(self._calls)
            try:
                answer = getattr(executor, method)(*arguments)
            except Exception as error:
                answer = as_request_error(error)
            self._calls.send(answer)
            del arguments, answer


def _start_thread(name: str, loop: Callable[[], None]) -> None:
    threading.Thread(target=loop, name=name, daemon=True).start()


def main() -> None:
    faulthandler.enable()  # A crash in a library then shows where the library was called from.
    model, *descriptors = sys.argv[1:]
    become_child(model)
    for descriptor in descriptors:
        os.set_inheritable(int(descriptor), False)
    try:
        steps, calls, notifications = (Connection(int(descriptor)) for descriptor in descriptors)
        _WorkerProcess(steps, calls, notifications).run()
    except Exception:
        log.exception("the worker failed")
    exit_now(1)


if __name__ == "__main__":
    main()
