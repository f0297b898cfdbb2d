"""Runs one command with a deadline."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

GRACE_SECONDS = 10  # after SIGINT, in which pytest writes its results and a server stops


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if the command ran out of time
    seconds: float
    stdout: str
    stderr: str

    @property
    def passed(self) -> bool:
        return self.status == 0

    @property
    def verdict(self) -> str:
        if self.status is None:
            return "FAILED: out of time"
        return "passed" if self.passed else f"FAILED: exit status {self.status}"


def run_until(command: Sequence[str], environment: Mapping[str, str], seconds: float) -> Outcome:
    """Ends the command within `seconds`, and with it every process of its group, which may hold the GPU."""
    started = time.monotonic()
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        process = subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        status = None
        try:
            status = process.wait(max(seconds - GRACE_SECONDS, 0))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        texts = []
        for file in (stdout, stderr):
            file.seek(0)
            texts.append(file.read().decode(errors="replace"))
    return Outcome(status, time.monotonic() - started, stdout=texts[0], stderr=texts[1])
