"""Sets up and ends a child process that holds weights, such as a worker."""

import ctypes
import logging
import os
import signal
import sys
import threading
from typing import NoReturn

from omni_backend.host import logs

log = logging.getLogger(__name__)

PR_SET_PDEATHSIG = 1
CLUSTER_VARIABLE = "OMNI_ON_CLUSTER"  # is set for the processes of a replica that Ray has placed


def child_environment() -> dict[str, str]:
    """Returns an environment in which a child finds the same modules as this process."""
    search_path = os.pathsep.join(filter(None, [*sys.path, os.getenv("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": search_path}


def become_child(name: str) -> None:
    """Makes this process exit when its parent dies, even while it is frozen, and when any of its own threads fails."""
    for number in (signal.SIGINT, signal.SIGTERM):  # these are meant for the server, which then drains
        signal.signal(number, signal.SIG_IGN)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    logs.start(logs.line_format(name))
    threading.excepthook = _thread_failed


def exit_now(status: int) -> NoReturn:
    """Exits without the libraries' clean-up, which may wait for a peer or a device."""
    logs.flush()
    os._exit(status)


def _thread_failed(failure: threading.ExceptHookArgs) -> None:
    log.critical("the thread %s failed", failure.thread and failure.thread.name, exc_info=failure.exc_value)
    exit_now(1)
