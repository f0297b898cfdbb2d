"""Ends an `omni serve` that is a private server when its owner, the program that started it, has ended."""

import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omni_backend.gateway.video_store import FOLDER_VARIABLE
from omni_backend.host import rundir
from omni_backend.host.processes import wait_for_end
from omni_backend.host.sweep import sweep_after
from omni_backend.launch.server import TritonStartError

STOP_SECONDS = 10.0  # a private server that has not stopped after this long is killed


@contextmanager
def owned_by(pid: int) -> Iterator[None]:
    """Sends this process SIGTERM once the process `pid` has ended. The gateway's video jobs last only as long."""
    with tempfile.TemporaryDirectory(prefix=_videos_prefix(os.getpid())) as folder:
        os.environ[FOLDER_VARIABLE] = folder
        threading.Thread(target=_stop_after, args=[pid], name="omni-owner", daemon=True).start()
        try:
            yield
        except TritonStartError as error:
            sys.exit(str(error))  # After a last line that does not start with "omni:", the owner shows the log.


def remove_videos(server_pid: int) -> None:
    """Removes the folder of video jobs that a private server leaves if it does not end in order."""
    for folder in Path(tempfile.gettempdir()).glob(f"{_videos_prefix(server_pid)}*"):
        shutil.rmtree(folder, ignore_errors=True)


def _videos_prefix(server_pid: int) -> str:
    return f"omni-backend-videos-{server_pid}-"


def _stop_after(pid: int) -> None:
    # PR_SET_PDEATHSIG would not do, because it fires when the owner's starting thread ends.
    wait_for_end(pid)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(STOP_SECONDS)
    # The hub's library does not return before its running downloads have ended.
    sweep_after(os.getpid(), rundir.ROOT)
    remove_videos(os.getpid())
    os._exit(1)
