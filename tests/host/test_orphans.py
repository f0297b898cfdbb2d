"""The processes of a server that has died."""

import subprocess
import sys

import psutil

from omni_backend.host.rundir import RunDir
from tests.support.server import eventually

# A model that wakes late, its worker that is slow to send its signals, and a model that cannot wake at all.
PROCESS = """
import signal, subprocess, sys, time
from omni_backend.host import child, orphans, processes, rundir

name, run = sys.argv[1], rundir.RunDir(int(sys.argv[2]))
wait, send = orphans.wait_for_end, processes.ProcessIdentity.signal
if name == "worker":
    child.become_child(name)
    processes.ProcessIdentity.signal = lambda *arguments: time.sleep(1) or send(*arguments)
else:
    life = run.enter(name)
if name == "late":
    subprocess.Popen([*sys.orig_argv[:3], "worker", sys.argv[2]])
if name == "frozen":
    print(flush=True)
    signal.pause()
orphans.wait_for_end = lambda pid: print(flush=True) or wait(pid) or time.sleep(0.3 * (name == "late"))
orphans.follow_server(run)
"""


def test_none_exits_while_another_is_still_ending_the_rest():
    server = subprocess.Popen(["sleep", "60"])
    run = RunDir(server.pid)
    frozen, late = (
        subprocess.Popen([sys.executable, "-c", PROCESS, name, str(server.pid)], stdout=subprocess.PIPE)
        for name in ("frozen", "late")
    )
    try:
        assert [each.stdout.readline() for each in (frozen, late, late)] == [b"\n"] * 3
        (worker,) = psutil.Process(late.pid).children()
        server.kill()
        eventually(lambda: None not in (frozen.poll(), late.poll()))
        eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
        assert not run.path.exists()
    finally:
        for each in (server, frozen, late):
            each.kill()
            each.wait()
