"""Threads for the processes that Triton starts. Those must not exit, so a loop that fails is run again."""

import logging
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

PAUSE_SECONDS = 1.0


def lasting(name: str, loop: Callable[[], None]) -> threading.Thread:
    """A thread, not yet started, that ends only when `loop` returns."""

    def run() -> None:
        while True:
            try:
                return loop()
            except Exception:
                log.exception("the thread %s failed, and starts again", name)
            time.sleep(PAUSE_SECONDS)

    return threading.Thread(target=run, name=name, daemon=True)
