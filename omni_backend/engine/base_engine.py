"""Has what all kinds of engine share: the callers' mailboxes, the lock around the core, and the clock."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from omni_backend.engine.mailbox import Mailboxes, Respond
from omni_backend.executor.interface import WorkerLost
from omni_backend.messages import Call, Commands, Poll, Reply, Status
from omni_backend.recordings import unpack

log = logging.getLogger(__name__)

TICK_SECONDS = 0.2
IDLE_SECONDS = 0.9  # An idle stage answers its callers' polls this often.
JOIN_SECONDS = 30.0


class BaseEngine(ABC):
    """Takes calls from the public models, and sends them the events that a subclass posts to their mailboxes."""

    def __init__(self, incarnation: int, on_failure: Callable[[str], None]) -> None:
        """`on_failure` gets the cause of a fault that needs a restart."""
        self.retiring = False
        self._on_failure = on_failure
        self._mailboxes = Mailboxes(incarnation)
        self._lock = threading.Condition(threading.Lock())
        self._ended = threading.Event()
        self._active = threading.Event()  # set from the arrival of a command until the stage is idle again
        self._loops: dict[str, Callable[[], None]] = {"omni-clock": self._run_clock}  # Each gets a thread of this name.
        self._threads: list[threading.Thread] = []

    @property
    @abstractmethod
    def idle(self) -> bool:
        """Tells whether the stage has no work left. It takes no lock, so that the watchdog never has to wait."""

    def start(self) -> None:
        for name, loop in self._loops.items():
            thread = threading.Thread(target=self._run_guarded, args=(loop,), name=name, daemon=True)
            thread.start()
            self._threads.append(thread)

    def stop(self) -> None:
        """Disconnects all callers.

        They resend their requests to the next engine. That does not count towards the router's MAX_DEATHS.
        """
        with self._locked():
            self._end()

    def join(self) -> None:
        """Waits for the threads after `stop`. A running step first has to finish, or its worker to be killed."""
        for thread in self._threads:
            thread.join(JOIN_SECONDS)

    def call(self, call: Call, respond: Respond) -> None:
        """Takes a public model's call, and returns at once. `respond` is called once, from any thread."""
        with self._locked(wake=not isinstance(call, Poll)) as now:
            if isinstance(call, Poll):
                self._mailboxes.poll(call, respond, now)
            elif self._mailboxes.receive(call, respond, now):
                self._active.set()
                self._handle_commands(unpack(call, self._mailboxes.recordings_of(call.caller)), now)

    def fail(self, cause: str) -> None:
        with self._locked():
            self._end(cause)

    # A subclass defines these. They are called with the lock held.

    @abstractmethod
    def _handle_commands(self, call: Commands, now: float) -> None: ...

    @abstractmethod
    def _after_change(self, now: float) -> None:
        """Runs before the lock is released, unless the engine has ended."""

    @abstractmethod
    def _tick(self, now: float) -> None:
        """Runs every TICK_SECONDS, from a command's arrival until it calls `_stop_ticking`."""

    @abstractmethod
    def _with_load(self, reply: Reply) -> Reply:
        """Adds what a router needs in order to choose among the replicas."""

    @abstractmethod
    def _interrupted_callers(self) -> set[str]:
        """Returns the callers whose requests may have caused the engine's failure."""

    @abstractmethod
    def _close(self) -> None:
        """Runs once, when the engine ends."""

    @contextmanager
    def _locked(self, wake: bool = True) -> Iterator[float]:
        """Holds the core's lock and yields the time. Afterwards it sends the replies that have become due.

        An exception in the body ends the engine. With `wake`, a thread that waits on the lock goes on.
        """
        with self._lock:
            now = time.monotonic()
            try:
                yield now
                if not self._ended.is_set():
                    self._after_change(now)
            except WorkerLost as error:
                self._end(str(error))
            except Exception as error:
                log.exception("the stage's bookkeeping failed")
                self._end(repr(error))
            if wake:
                self._lock.notify_all()
            due = [(respond, self._with_status(reply)) for respond, reply in self._mailboxes.due(now)]
        for respond, reply in due:
            respond(reply)

    def _with_status(self, reply: Reply) -> Reply:
        if reply.status is not Status.SERVING:
            return reply
        return self._with_load(replace(reply, status=Status.RETIRING) if self.retiring else reply)

    def _end(self, failure: str | None = None) -> None:
        if self._ended.is_set():
            return
        self._mailboxes.close(self._interrupted_callers() if failure else ())
        self._ended.set()
        self._active.set()
        self._lock.notify_all()
        self._close()
        if failure:
            self._on_failure(failure)

    def _stop_ticking(self) -> None:
        self._active.clear()
        self._mailboxes.make_polls_due()

    def _run_guarded(self, loop: Callable[[], None]) -> None:
        """Runs a thread's loop, and ends the engine if the loop raises."""
        try:
            loop()
        except WorkerLost as error:
            self.fail(str(error))
        except Exception as error:
            log.exception("a thread of the stage failed")
            self.fail(repr(error))

    def _run_clock(self) -> None:
        while not self._ended.is_set():
            if self._active.wait(IDLE_SECONDS):
                with self._locked() as now:
                    if not self._ended.is_set():
                        self._tick(now)
                if self._active.is_set():
                    self._ended.wait(TICK_SECONDS)
            else:
                # An idle stage only answers polls. A full tick would wake the steps' thread and count the pages.
                with self._locked(wake=False) as now:
                    self._mailboxes.drop_silent(now, busy_callers=set)
                    self._mailboxes.make_polls_due()
