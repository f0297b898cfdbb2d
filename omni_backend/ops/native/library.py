"""Loads the native kernels' machine code from the cache folder, and compiles it first if it is not there.

A cache file is an object file followed by its SHA-256 checksum. Its name has a hash of the CPU type, the kernels'
sources and the compiler's version, so a change to any of them causes a new compilation.
"""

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
from omni_backend.ops import grouped, plain, recurrent, sampling
from omni_backend.ops.native.arguments import KERNEL_ARGUMENTS, RUN_PROGRAM, symbol_of
from omni_backend.ops.native.target import Target

log = logging.getLogger(__name__)

COMPILE_SECONDS = 600
CHECKSUM_BYTES = hashlib.sha256().digest_size
FOLDER = Path(__file__).parent
SOURCES = [FOLDER / "arguments.py", FOLDER / "build.py", FOLDER / "target.py", *sorted(FOLDER.glob("kernels/*.py"))]
# The kernels import these constants from modules outside SOURCES, so the cache key must include their values.
SHARED_CONSTANTS = (
    (plain.RELU, plain.GELU_TANH, plain.CLAMPED_SWIGLU),
    (recurrent.FIRST_TOKEN, recurrent.NUM_TOKENS, recurrent.HAS_STATE, recurrent.PAGES),
    (recurrent.L2_NORM_EPS, recurrent.SOFTPLUS_IS_LINEAR),
    (sampling.SPREAD, sampling.FIRST_MIX, sampling.SECOND_MIX, sampling.MOST_UNIFORM),
    grouped.FP4_VALUES,
)


class Library:
    """Loads the kernels' object file into executable memory.

    `kernels` maps each class of arguments to the address of its kernel. `run_program` executes a `Program`.
    """

    def __init__(self, target: Target, machine_code: bytes) -> None:
        self.target = target
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        self._engine.finalize_object()
        address_of = self._engine.get_function_address
        run_program_type = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
        self.run_program = run_program_type(address_of(RUN_PROGRAM))
        self.kernels = {arguments: address_of(symbol_of(arguments)) for arguments in KERNEL_ARGUMENTS}


@functools.cache
def load_library(target: Target) -> Library:
    path = cache_folder() / f"kernels-{_digest(target)}.o"
    return Library(target, _read_cached(path) or _fill_cache(target, path))


def _read_cached(path: Path) -> bytes | None:
    """Returns the machine code in a cache file, or None if the file is missing or corrupt.

    The checksum is needed because loading a corrupt object file would crash LLVM.
    """
    try:
        content = path.read_bytes()
    except OSError:
        return None
    machine_code = content[:-CHECKSUM_BYTES]
    return machine_code if content == _with_checksum(machine_code) else None


def _with_checksum(machine_code: bytes) -> bytes:
    return machine_code + hashlib.sha256(machine_code).digest()


def _fill_cache(target: Target, path: Path) -> bytes:
    """Compiles the kernels, writes them to the cache, and returns their machine code.

    When several workers start together, the one that gets the file lock compiles, and the others read its result.
    """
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
    """Returns the cache key, which is a hash of everything that the machine code depends on.

    The key includes the CPU type because machines with different CPUs may share one cache folder.
    """
    versions = (metadata.version("numba"), llvmlite.__version__)
    digest = hashlib.sha256(repr((target, llvm.get_process_triple(), versions, SHARED_CONSTANTS)).encode())
    for source in SOURCES:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _compile(target: Target) -> bytes:
    """Runs `build.py` in a subprocess, and returns the object file that it writes."""
    # Drop the user's NUMBA_* variables. They could disable compilation, or add checks that need Numba at run time.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["NUMBA_OPT"] = "0"  # `build.py` optimizes all kernels together, after linking them
    environment["NUMBA_CPU_NAME"] = target.cpu
    environment["NUMBA_CPU_FEATURES"] = target.features
    # The subprocess must import the same copy of the sources that `_digest` hashed.
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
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
