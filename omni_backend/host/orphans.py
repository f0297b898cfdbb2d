"""Kills a server's remaining processes once tritonserver has died.

Triton's stubs try to shut down cleanly then, which never finishes if a call to a dead stage is pending. Also, a model's
call to the dead server blocks while it holds the GIL, which stops all of that model's threads. So every model and every
worker watches the server, and whichever wakes kills the others. A worker makes no such calls, so it always wakes.

A lock lets only one of them do so at a time. Otherwise two could kill each other, or a model could kill its worker,
before either has reached a frozen process.
"""

import fcntl
import os
import signal
import time
from contextlib import suppress

from omni_backend.host import rundir
from omni_backend.host.processes import ProcessIdentity, wait_for_end
from omni_backend.host.sweep import sweep_after

LOCK_SECONDS = 3  # the wait for the lock has a limit, because a model that holds it may lose the GIL for good


def follow_server(run: rundir.RunDir) -> None:
    """Blocks until the server has died, and then cleans up after it and exits."""
    try:
        folder = os.open(run.path, os.O_RDONLY)  # an open folder can still be locked after it has been removed
    except FileNotFoundError:  # this process's model has already been unloaded
        return
    wait_for_end(run.server_pid)
    try:
        _clean_up(run, folder)
    finally:
        os._exit(1)


def _clean_up(run: rundir.RunDir, folder: int) -> None:
    with run.open_instances() as instances:
        models = [instance.process for instance in instances if instance.model != rundir.OWNER]
        owners = [instance.process for instance in instances if instance.model == rundir.OWNER]
    _wait_for_lock(folder)
    processes = {process.pid: process for process in (*models, ProcessIdentity.of(os.getpid()))}
    for process in processes.values():
        process.remove_shared_memory()
    live_owners = [owner for owner in owners if owner.alive]
    if live_owners:
        sweep_after(live_owners[0].pid, run.path)
    else:
        run.remove()
        rundir.remove_stale()  # an owner that was killed has left its repository behind
    # Kill this process's parent last, because a worker dies with its model.
    parent = os.getppid()
    for pid in sorted(processes.keys() - {os.getpid()}, key=lambda pid: pid == parent):
        processes[pid].signal(signal.SIGKILL)


def _wait_for_lock(folder: int) -> None:
    deadline = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(0.02)
