"""Cleans up after a server whose owner dies just after it. Ray kills an actor's children first, and then the actor.

If the owner keeps running, it cleans up itself, and kills this process with the rest of the server's process group.
"""

import subprocess
import sys
import time
from pathlib import Path

from omni_backend.host import rundir
from omni_backend.host.processes import start_time_of

SECONDS = 10.0


def sweep_after(owner: int, folder: Path) -> None:
    """Starts the clean-up in a new process, since a model whose server has died may lose the GIL at any moment."""
    subprocess.Popen([sys.executable, "-P", "-m", __name__, str(owner), folder], stdin=subprocess.DEVNULL)


def _sweep(owner: int, folder: Path) -> None:
    deadline = time.monotonic() + SECONDS
    while time.monotonic() < deadline:
        if start_time_of(owner) is None:
            rundir.remove_stale()
            if not folder.exists():
                return
        time.sleep(0.1)


if __name__ == "__main__":
    _sweep(int(sys.argv[1]), Path(sys.argv[2]))
