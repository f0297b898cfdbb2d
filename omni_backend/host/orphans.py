"""Ends a server's other processes once the server has died.

Triton's own watch ends an orphan in good order, which never finishes if a call to a dead stage is pending. And a
model's call to the dead server blocks with the GIL, which stops all of its threads. So every model and every worker
watches, and whichever wakes ends the others. A worker makes no such calls.

They take turns. Otherwise two could end each other, or a model its worker, before either reaches a frozen one.
"""

import fcntl
import os
import signal
import time
from contextlib import suppress

from omni_backend.host import rundir
from omni_backend.host.processes import Resident, wait_for_end
from omni_backend.host.sweep import sweep_after

TURN_SECONDS = 3  # a model may lose the GIL for good in its turn


def follow_server(run: rundir.RunDir) -> None:
    try:
        folder = os.open(run.path, os.O_RDONLY)  # it can still be locked once it has been removed
    except FileNotFoundError:  # its model has already left
        return
    wait_for_end(run.server_pid)
    try:
        with run.lives() as lives:
            found = [life.resident for life in lives if life.model != rundir.OWNER]
            owners = [life.resident for life in lives if life.model == rundir.OWNER]
        _wait_for_turn(folder)
        residents = {each.pid: each for each in (*found, Resident.of(os.getpid()))}
        for resident in residents.values():
            resident.remove_shared_memory()
        if owner := next((each for each in owners if each.alive), None):
            sweep_after(owner.pid, run.path)
        else:
            run.remove()
            rundir.remove_stale()  # an owner that was killed has left its repository
        for pid in sorted(residents.keys() - {os.getpid()}, key=os.getppid().__eq__):  # a worker dies with its model
            residents[pid].signal(signal.SIGKILL)
    finally:
        os._exit(1)


def _wait_for_turn(folder: int) -> None:
    deadline = time.monotonic() + TURN_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.02)
