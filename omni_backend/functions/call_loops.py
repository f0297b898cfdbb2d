"""Takes an engine's calls in the worker process: one at a time, or several at once on an event loop."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from omni_backend.errors import as_request_error
from omni_backend.executor.calls import Outcome
from omni_backend.functions.calling import Send
from omni_backend.host.child import exit_now
from omni_backend.messages import Add, Values

HEARTBEAT_SECONDS = 0.25
MAX_THREADS = 8192  # above any max_num_seqs, so that calls which hang in threads leave some for the others

Wanted = Callable[[], bool]
BlockingCall = Callable[[Sequence[Add], Send, Wanted], list[Outcome]]
AsyncCall = Callable[[Sequence[Add], Send], Coroutine[Any, Any, list[Outcome]]]


_thread_work: ContextVar[set[Future[Any]]] = ContextVar("thread_work")  # what the current call has given to threads


class _TrackedThreads(ThreadPoolExecutor):
    """Is the event loop's default executor, which `asyncio.to_thread` uses. It notes which call each task is for."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future = super().submit(function, *arguments, **keywords)
        unfinished = _thread_work.get(set())
        unfinished.add(future)
        future.add_done_callback(unfinished.discard)
        return future


async def _with_its_threads(call: Callable[[], Coroutine[Any, Any, list[Outcome]]]) -> list[Outcome]:
    """Makes a call. A cancel does not stop its threads, so a cancelled call lasts until they have ended.

    Thus the engine learns of a thread that hangs, and replaces the worker.
    """
    unfinished: set[Future[Any]] = set()
    _thread_work.set(unfinished)
    try:
        return await call()
    finally:
        task = asyncio.current_task()
        if task and task.cancelling():
            await asyncio.gather(*map(asyncio.wrap_future, unfinished.copy()), return_exceptions=True)


class EngineConnection:
    """Exchanges the messages of `executor.calls` with the engine. The process exits once the engine has gone."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self.fileno = connection.fileno

    def receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            exit_now(0)

    def notify(self, method: str, *arguments: Any) -> None:
        try:
            self._connection.send((method, *arguments))
        except OSError:
            exit_now(0)

    def is_quiet(self) -> bool:
        return not self._connection.poll()


def serve_one_at_a_time(engine: EngineConnection, call: BlockingCall) -> NoReturn:
    """Makes all calls on this thread. During a call, the only message that the engine sends is its cancel."""
    while True:
        method, call_id, *arguments = engine.receive()
        if method == "run":
            send = partial(engine.notify, "piece", call_id)
            engine.notify("finished", call_id, call(arguments[0], send, engine.is_quiet))
        del arguments  # They may hold large files, which should not stay in memory until the next message.


async def serve_concurrently(engine: EngineConnection, call: AsyncCall) -> NoReturn:
    """Makes each call in a task of its own. The heartbeats tell the engine that no call blocks the loop."""
    tasks: dict[int, asyncio.Task[list[Outcome]]] = {}
    has_tasks = asyncio.Event()

    def finish(call_id: int, count: int, task: asyncio.Task[list[Outcome]]) -> None:
        del tasks[call_id]
        engine.notify("finished", call_id, [None] * count if task.cancelled() else task.result())

    def receive() -> None:
        method, call_id, *arguments = engine.receive()
        if method == "run":
            adds = arguments[0]
            send = partial(engine.notify, "piece", call_id)
            tasks[call_id] = asyncio.create_task(_with_its_threads(partial(call, adds, send)))
            tasks[call_id].add_done_callback(partial(finish, call_id, len(adds)))
            has_tasks.set()
        elif call_id in tasks:
            tasks[call_id].cancel()

    loop = asyncio.get_running_loop()
    loop.set_default_executor(_TrackedThreads(MAX_THREADS))
    loop.add_reader(engine.fileno(), receive)
    while True:
        await has_tasks.wait()
        await asyncio.sleep(HEARTBEAT_SECONDS)
        engine.notify("heartbeat")
        if not tasks:
            has_tasks.clear()


def in_threads(call: Callable[[Add, Wanted], Values], threads: int) -> AsyncCall:
    """Adapts a thread-safe call that blocks, and that ends soon after it is no longer wanted."""
    executor = ThreadPoolExecutor(threads, "omni-call")

    def outcome_of(add: Add, cancelled: threading.Event) -> Outcome:
        try:
            return call(add, lambda: not cancelled.is_set())
        except Exception as error:
            return None if cancelled.is_set() else as_request_error(error)

    async def run(adds: Sequence[Add], send: Send) -> list[Outcome]:
        cancelled = threading.Event()
        future = asyncio.wrap_future(executor.submit(outcome_of, adds[0], cancelled))
        try:
            return [await asyncio.shield(future)]
        except asyncio.CancelledError:
            cancelled.set()
            return [await future]  # The call keeps its place among max_num_seqs until its thread is free.

    return run
