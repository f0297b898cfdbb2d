"""Lets the test's own process stand for a tritonserver, with a real weight holder."""

import os
import re
import signal
import threading
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

from omni_backend import local_pipeline
from omni_backend.host.rundir import RunDir
from omni_backend.sharing.connect import holder_of
from omni_backend.worker.build import build_stage
from tests.support.server import eventually

MEMFD = "/memfd:omni-weights"


@contextmanager
def run_folder():
    run = RunDir(os.getpid())
    try:
        yield run
    finally:
        holder = holder_of(run)
        run.remove()  # first, or the stores would start another holder
        if holder:
            holder.signal(signal.SIGKILL)
            eventually(lambda: not holder.alive)
        for thread in threading.enumerate():  # or a late one would join the next test's holder
            if thread.name == "omni-weight-holder":
                thread.join(5)


@contextmanager
def sharing_stages():
    """The stages of each LocalPipeline share their weights, as a server's workers do."""
    with (
        run_folder() as run,
        mock.patch.object(local_pipeline, "build_stage", partial(build_stage, server_pid=os.getpid())),
    ):
        yield run


def held_segments(pid):
    """The bytes of RAM of each segment that a process has open, by its inode."""
    segments = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if os.readlink(link).startswith(MEMFD):
                status = link.stat()
                segments[status.st_ino] = status.st_blocks * 512
    return segments


def megabytes_read(server):
    """From the checkpoint, by each worker of a `Served` that has started so far."""
    return [float(size) for size in re.findall(r"of shared weights, and has read ([\d.]+) MB", server.log)]


def server_holder(server):
    """The weight holder of a `Served`. It waits for one that is alive."""
    run = RunDir(server.processes()["tritonserver"].pid)
    return psutil.Process(eventually(lambda: (holder := holder_of(run)).alive and holder).pid)
