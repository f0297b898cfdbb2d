"""Loads the build of NIXL that fits torch's CUDA.

Another build's UCX would not find its CUDA runtime, and would take a GPU's memory for the host's. The package `nixl`
chooses in the same way, but imports a CPU's torch to do it.
"""

import ctypes
import runpy
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from omni_backend.errors import StartError

CUDA_WITHOUT_GPU = "12"  # the build that is used with a torch for the CPU


def nixl_package() -> str:
    """Returns the name of the package to load. It reads torch's version without importing torch."""
    spec = find_spec("torch")
    assert spec is not None and spec.origin is not None
    cuda = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    major = cuda.partition(".")[0] if cuda else CUDA_WITHOUT_GPU
    return f"nixl_cu{major}"


def load_nixl() -> Any:
    """Returns NIXL's bindings. The agent in its `_api` module would have a progress thread that spins while idle.

    Call this before torch is imported: conda-forge's torch loads another protobuf, and NIXL then crashes as it loads.
    """
    package = nixl_package()
    if find_spec(package) is None:
        raise StartError(f"kv_connector: this torch needs the package {package.replace('_', '-')}")
    _load_system_libnl()
    return import_module(f"{package}._bindings")


def _load_system_libnl() -> None:
    """Keeps the system's libnl apart from the copy in NIXL's wheel.

    On a host with RDMA providers, UCX loads the system's libefa, and with it the system's libnl. If that is first
    loaded there, it binds to the wheel's copy, registers itself in that copy's lists, and the process crashes at exit.
    """
    with suppress(OSError):  # the system has none
        ctypes.CDLL("libnl-route-3.so.200")
