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


def nixl_package() -> str:
    spec = find_spec("torch")
    assert spec is not None and spec.origin is not None
    cuda = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return f"nixl_cu{cuda.partition('.')[0] if cuda else 12}"


def load_nixl() -> Any:
    """Its bindings, rather than its `_api`, whose agent has a progress thread that spins while idle.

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
