import subprocess
import sys

PROGRAM = """
import os, signal, threading, time
from omni_backend.host.child import become_child
become_child("stage")
os.kill(os.getpid(), signal.SIGTERM)
os.kill(os.getpid(), signal.SIGINT)
threading.Thread(target=lambda: 1 / 0, name="collector").start()
time.sleep(60)
"""


def test_a_worker_ignores_the_servers_signals_and_ends_with_any_of_its_threads():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=30)
    assert done.returncode == 1 and "the thread collector failed" in done.stderr and "ZeroDivision" in done.stderr
