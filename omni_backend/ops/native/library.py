"""Loads the kernels' machine code. It is compiled once for each CPU and version, and kept in the cache folder."""

import ctypes
import fcntl
import functools
import hashlib
import logging
import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import llvmlite
from llvmlite import binding as llvm

from omni_backend.errors import StartError
from omni_backend.host.cache import cache_folder
from omni_backend.ops import plain, sampling
from omni_backend.ops.native.arguments import KERNEL_ARGUMENTS, RUN_PROGRAM, symbol_of
from omni_backend.ops.native.target import Target

log = logging.getLogger(__name__)

COMPILE_SECONDS = 600
CHECKSUM_BYTES = hashlib.sha256().digest_size
FOLDER = Path(__file__).parent
SOURCES = [FOLDER / "arguments.py", FOLDER / "build.py", FOLDER / "target.py", *sorted(FOLDER.glob("kernels/*.py"))]
# The kernels import these from the plain ops.
SHARED_CONSTANTS = (
    (plain.RELU, plain.GELU_TANH, plain.CLAMPED_SWIGLU),
    (sampling.SPREAD, sampling.FIRST_MIX, sampling.SECOND_MIX, sampling.MOST_UNIFORM),
)


class Library:
    """Holds the kernels in executable memory."""

    def __init__(self, target: Target, machine_code: bytes) -> None:
        self.target = target
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        self.run_program = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._engine.get_function_address(RUN_PROGRAM))
        self.kernels = {each: self._engine.get_function_address(symbol_of(each)) for each in KERNEL_ARGUMENTS}


@functools.cache
def load_library(target: Target) -> Library:
    path = cache_folder() / f"kernels-{_digest(target)}.o"
    return Library(target, _read_cached(path) or _fill_cache(target, path))


def _read_cached(path: Path) -> bytes | None:
    """Returns the machine code in a cache file, unless it is missing or damaged. Damaged code would crash LLVM."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    machine_code = content[:-CHECKSUM_BYTES]
    return machine_code if content == _with_checksum(machine_code) else None


def _with_checksum(machine_code: bytes) -> bytes:
    return machine_code + hashlib.sha256(machine_code).digest()


def _fill_cache(target: Target, path: Path) -> bytes:
    """Compiles the kernels. Of the workers that start together, the first does so and the others read its result."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        cached = _read_cached(path)
        if cached:
            return cached
        log.info("compiling the native kernels for this CPU into %s", path)
        machine_code = _compile(target)
        try:
            path.write_bytes(_with_checksum(machine_code))
        except OSError as error:
            log.warning("cannot keep the native kernels, so the next start compiles them again: %s", error)
        return machine_code


def _digest(target: Target) -> str:
    """Hashes all that the machine code depends on. Machines with different CPUs may share a home folder."""
    versions = (metadata.version("numba"), llvmlite.__version__)
    digest = hashlib.sha256(repr((target, llvm.get_process_triple(), versions, SHARED_CONSTANTS)).encode())
    for source in SOURCES:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _compile(target: Target) -> bytes:
    # The user's own settings for Numba could turn compiling off, or add checks that need Numba at run time.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["NUMBA_OPT"] = "0"
    environment["NUMBA_CPU_NAME"] = target.cpu
    environment["NUMBA_CPU_FEATURES"] = target.features
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # so that it compiles the sources that were hashed
    with tempfile.NamedTemporaryFile() as output:
        command = [sys.executable, "-P", "-m", "omni_backend.ops.native.build", output.name]
        try:
            subprocess.run(command, env=environment, check=True, capture_output=True, timeout=COMPILE_SECONDS)
        except subprocess.CalledProcessError as error:
            cause = error.stderr.decode(errors="replace").strip()[-500:]
            raise StartError(f"kernels: the native kernels did not compile, so set it to torch: {cause}") from None
        except subprocess.TimeoutExpired:
            raise StartError(f"kernels: the native kernels did not compile within {COMPILE_SECONDS} s") from None
        return output.read()
