"""Makes threads for Triton's stubs. A stub must never exit, so a loop that fails is run again."""

import logging
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

PAUSE_SECONDS = 1.0


def restarting_thread(name: str, loop: Callable[[], None]) -> threading.Thread:
    """Returns a thread, not yet started, that runs `loop` again after each exception, until `loop` returns."""

    def run() -> None:
        while True:
            try:
                return loop()
            except Exception:
                log.exception("the thread %s failed, and starts again", name)
            time.sleep(PAUSE_SECONDS)

    return threading.Thread(target=run, name=name, daemon=True)
