"""Compiles the kernel for this CPU, once, and keeps it on disk."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

from omni_backend.host.cache import cache_folder

SOURCES = Path(__file__).parent
FLAGS = ["-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-shared", "-fPIC"]
COMPILE_SECONDS = 120


class Unavailable(Exception):
    """The kernel cannot run this model here."""


def load_kernel(weight_bits: int, kv_bits: int, channels: int, source: str = "stack.c") -> ctypes.CDLL:
    return load_library(source, f"-DWEIGHT_BITS={weight_bits}", f"-DKV_BITS={kv_bits}", f"-DCHANNELS={channels}")


def load_library(source: str, *definitions: str) -> ctypes.CDLL:
    compiler, flags = shlex.split(os.environ.get("CC") or "cc"), shlex.split(os.environ.get("CFLAGS", ""))
    return _load(source, (*compiler, *FLAGS, *flags, *definitions), cache_folder())


@functools.cache
def _load(source: str, command: tuple[str, ...], cache: Path) -> ctypes.CDLL:
    # Machines may share a home folder, and a build for another CPU would crash.
    features = re.findall(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[:1]
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    key = hashlib.sha256(repr((source, command, platform.machine(), features, sources)).encode()).hexdigest()[:24]
    library = cache / f"kernel-{key}.so"
    try:
        return ctypes.CDLL(str(library))
    except OSError:
        pass
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, library.name)
            arguments = [*command, str(SOURCES / source), "-lm", "-o", str(draft)]
            subprocess.run(arguments, check=True, capture_output=True, timeout=COMPILE_SECONDS)
            draft.replace(library)
        return ctypes.CDLL(str(library))
    except subprocess.CalledProcessError as error:
        raise Unavailable(f"{command[0]} failed: {error.stderr.decode(errors='replace')[:300]}") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"it could not be built with {command[0]}: {error}") from None
