"""A bounded load on a server, from threads."""

import threading
import time
from dataclasses import dataclass
from itertools import count

from omni_client import OmniError

MAX_REQUESTS = 200_000


@dataclass
class Outcome:
    number: int
    started: float
    seconds: float
    result: object = None
    error: OmniError | None = None


class Load:
    """Calls `ask(number)` again and again from each of `callers` threads, until the block ends."""

    def __init__(self, ask, callers, pause_after_error=0.05, pause=0):
        """A `pause` between a caller's requests leaves the cores to a worker that is starting."""
        self._pause = pause
        self.outcomes, self._numbers, self._stop = [], count(), threading.Event()
        self._started = {}
        self._threads = [
            threading.Thread(target=self._call, args=(ask, pause_after_error), daemon=True) for _ in range(callers)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._stop.set()
        deadline = time.monotonic() + 120
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        assert not any(thread.is_alive() for thread in self._threads), "a request hangs"
        assert len(self.outcomes) == next(self._numbers), "a caller crashed"

    @property
    def errors(self):
        return [outcome.error for outcome in self.outcomes if outcome.error]

    def successes_since(self, moment):
        return sum(outcome.started > moment and not outcome.error for outcome in self.outcomes)

    def all_started_after(self, moment):
        """Whether every earlier request has ended."""
        return all(self._started.get(thread, 0) > moment for thread in self._threads)

    def _call(self, ask, pause_after_error):
        while not self._stop.is_set() and len(self.outcomes) < MAX_REQUESTS:
            outcome = Outcome(next(self._numbers), time.monotonic(), 0)
            self._started[threading.current_thread()] = outcome.started
            try:
                outcome.result = ask(outcome.number)
            except OmniError as error:
                outcome.error = error
            outcome.seconds = time.monotonic() - outcome.started
            self.outcomes.append(outcome)
            self._stop.wait(pause_after_error if outcome.error else self._pause)
