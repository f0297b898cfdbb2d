"""Tries each new grammar in a child process, before the worker compiles it.

llguidance cannot be interrupted, and a short schema can keep it busy for hours or overflow its stack. A child can be
killed. A compiled grammar cannot leave its process, so the worker compiles again what the child has shown to be quick.
"""

import os
import queue
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import psutil

from omni_backend.errors import RequestError, as_request_error, invalid
from omni_backend.sampling.grammar_source import GrammarSource, GrammarSpec, write_grammar

MAX_CPU_SECONDS = 2.0  # not wall time, so that a busy machine refuses nothing
MAX_MEMORY_BYTES = 2 << 30
STACK_BYTES = 1 << 20  # less than a thread of the worker has, so that an overflow happens in the child
POLL_SECONDS = 0.02
FULL_PRIORITY_CPU_SECONDS = 0.2  # a child that works for longer on one grammar then yields its core to the steps
LOW_PRIORITY = 10
MAX_IDLE_CHILDREN = 4
WAIT_FOR_IDLE_SECONDS = 0.05  # a usual grammar takes a few milliseconds, and starting a child over a hundred


class _Child:
    def __init__(self) -> None:
        self.pipe, child_end = Pipe()
        with child_end:
            command = [sys.executable, "-P", "-m", __name__, str(child_end.fileno())]
            self.process = psutil.Popen(command, pass_fds=[child_end.fileno()], stdin=subprocess.DEVNULL)
        self.demoted = False

    def wait_until_ready(self, check_wanted: Callable[[], None]) -> None:
        while not self.pipe.poll(POLL_SECONDS):
            check_wanted()
        self.pipe.recv()

    def ask(self, spec: GrammarSpec, check_wanted: Callable[[], None]) -> GrammarSource | RequestError:
        """Has the child build the grammar. Raises EOFError or OSError if the child dies."""
        demote_at = self._cpu_seconds() + FULL_PRIORITY_CPU_SECONDS
        self.pipe.send(spec)
        while not self.pipe.poll(POLL_SECONDS):
            check_wanted()
            if not self.demoted and self._cpu_seconds() > demote_at:
                self._demote()
        return self.pipe.recv()

    def close(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()
        self.pipe.close()

    def _cpu_seconds(self) -> float:
        times = self.process.cpu_times()
        return times.user + times.system

    def _demote(self) -> None:
        self.demoted = True
        priority = max(self.process.nice(), LOW_PRIORITY)
        for thread in self.process.threads():  # on Linux, each has a priority of its own
            os.setpriority(os.PRIO_PROCESS, thread.id, priority)


_idle: queue.Queue[_Child] = queue.Queue(MAX_IDLE_CHILDREN)
_taking_child = threading.Lock()  # so that a burst of requests starts only as many children as it keeps busy


def checked_grammar(spec: GrammarSpec, check_wanted: Callable[[], None]) -> GrammarSource:
    """Returns a grammar that compiles within the limits. `check_wanted` raises once the request has ended."""
    with _taking_child:
        check_wanted()
        child = _idle_child() or _new_child(check_wanted)
    try:
        answer = child.ask(spec, check_wanted)
    except (EOFError, OSError):
        child.close()
        raise _cause_of_death(child.process.returncode, spec.field) from None
    except BaseException:
        child.close()
        raise
    _keep_or_close(child)
    if isinstance(answer, RequestError):
        raise answer
    return answer


def _idle_child() -> _Child | None:
    with suppress(queue.Empty):
        while True:
            child = _idle.get(timeout=WAIT_FOR_IDLE_SECONDS)
            if child.process.poll() is None:
                return child
            child.close()
    return None


def _new_child(check_wanted: Callable[[], None]) -> _Child:
    child = _Child()
    try:
        child.wait_until_ready(check_wanted)
    except BaseException:
        child.close()
        raise
    return child


def _keep_or_close(child: _Child) -> None:
    if not child.demoted:  # only root may raise a priority again
        with suppress(queue.Full):
            _idle.put_nowait(child)
            return
    child.close()


def _cause_of_death(status: int, field: str) -> Exception:
    if status == -signal.SIGPROF:
        return invalid(field, f"is too complex: compiling it takes more than {MAX_CPU_SECONDS:g} s")
    if status in (-signal.SIGSEGV, -signal.SIGABRT):
        return invalid(field, "is too complex: compiling it takes too much memory")
    return RuntimeError(f"the process that tries grammars ended with {status}")


def _serve(pipe: Connection) -> None:
    with suppress(EOFError, OSError):  # the worker has gone
        pipe.send("ready")
        while True:
            spec = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)  # its signal ends the process
            answer: GrammarSource | RequestError
            try:
                answer = write_grammar(spec)
            except RecursionError:
                answer = invalid(spec.field, "is too complex: it is nested too deeply")
            except Exception as error:
                answer = as_request_error(error)
            signal.setitimer(signal.ITIMER_PROF, 0)
            pipe.send(answer)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    if hard_limit == resource.RLIM_INFINITY or hard_limit > MAX_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, hard_limit))
    threading.stack_size(STACK_BYTES)
    server = threading.Thread(target=_serve, args=(Connection(int(sys.argv[1])),))
    server.start()
    server.join()


if __name__ == "__main__":
    main()
