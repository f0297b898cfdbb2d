"""Finds a function's signature in a child process, so that the caller imports none of the user's code."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from omni_backend.config.settings import StageConfig
from omni_backend.config.signature import Signature
from omni_backend.host.child import child_environment

IMPORT_SECONDS = 600.0  # A module may load its model as it is imported.


def signature_of_function(config: StageConfig) -> Signature:
    """Raises ValueError if the stage's function cannot be imported, or cannot be a stage."""
    # The answer goes to a file, since the module may print, or start a process that keeps a pipe open.
    with tempfile.NamedTemporaryFile(prefix="omni-signature-") as answer_file:
        status = _run_inspection(config, answer_file.name)
        answer = Path(answer_file.name).read_bytes()
    if not answer:
        raise ValueError(f"importing {config.function} ended its process, with the status {status}")
    signature: Signature | str = msgspec.json.decode(answer, type=Signature | str)
    if isinstance(signature, str):
        raise ValueError(signature)
    return signature


def _run_inspection(config: StageConfig, answer_path: str) -> int:
    stage = StageConfig(function=config.function, function_folder=config.function_folder, model=config.model)
    process = subprocess.Popen(
        [sys.executable, "-P", "-m", "omni_backend.functions.inspection", msgspec.json.encode(stage), answer_path],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        env=child_environment(),
        process_group=0,
    )
    try:
        return process.wait(IMPORT_SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(f"importing {config.function} has not ended in {IMPORT_SECONDS:g} s") from None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
