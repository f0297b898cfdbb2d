"""Implements the `tritonserver` script, which runs an installed Triton or else the nvidia-pytriton wheel's."""

import hashlib
import importlib.util
import os
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

from omni_backend.errors import StartError
from omni_backend.host.cache import cache_folder, move_read_only_caches

INSTALLED = "/opt/tritonserver/bin"  # in NVIDIA's container


def command(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Returns the command line and the environment that run tritonserver with these arguments."""
    given = {argument.partition("=")[0] for argument in arguments}
    # By default Triton listens on every interface. Its metrics use the HTTP address unless they are given their own.
    defaults = [f"{flag}=127.0.0.1" for flag in ("--http-address", "--grpc-address") if flag not in given]
    if not given & {"--http-address", "--metrics-address"}:
        defaults.append("--metrics-address=127.0.0.1")
    # A model's process takes its packages from the first python3 on PATH, and ignores PYTHONPATH.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = dict(os.environ, PATH=path)
    installed = _installed()
    if installed:
        return [installed, *defaults, *arguments], environment

    spec = importlib.util.find_spec("pytriton")
    if spec is None or spec.origin is None:
        raise StartError("there is no tritonserver on PATH, and nvidia-pytriton is not installed")
    package = Path(spec.origin).parent
    folder = _runtime_folder(package / "tritonserver")
    if "--backend-directory" not in given:
        defaults.append(f"--backend-directory={folder}")
    libraries = [
        sysconfig.get_config_var("LIBDIR"),
        package.parent / "nvidia_pytriton.libs",
        os.getenv("LD_LIBRARY_PATH"),
    ]
    environment["LD_LIBRARY_PATH"] = os.pathsep.join(str(each) for each in libraries if each)
    binary = package / "tritonserver/bin/tritonserver"
    if not os.access(binary, os.X_OK):
        binary.chmod(0o755)
    return [str(binary), *defaults, *arguments], environment


def _installed() -> str | None:
    """Finds a tritonserver binary. This console script has the same name, and is skipped."""
    for folder in [*os.get_exec_path(), INSTALLED]:
        found = shutil.which("tritonserver", path=folder)
        if found:
            with open(found, "rb") as file:
                if file.read(4) == b"\x7fELF":
                    return found
    return None


def _runtime_folder(wheel: Path) -> Path:
    """Returns a backend directory with copies of the Python backend and its stub, which the wheel keeps apart."""
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    stub = wheel / "python_backend_stubs" / version / "triton_python_backend_stub"
    if not stub.exists():
        raise StartError(f"nvidia-pytriton has no Python backend for Python {version}")
    cache = cache_folder()
    identity = repr((stub, stub.stat().st_size)).encode()
    folder = cache / f"backends-{hashlib.sha256(identity).hexdigest()[:16]}"
    if folder.exists():
        return folder
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, "backends/python")
            draft.mkdir(parents=True)
            for name in ("libtriton_python.so", "triton_python_backend_utils.py"):
                shutil.copy(wheel / "backends/python" / name, draft)
            Path(shutil.copy(stub, draft)).chmod(0o755)
            draft.parent.rename(folder)
    except OSError as error:
        if not folder.exists():  # if it does, another server has just made it
            raise StartError(f"cannot write to {cache}; set XDG_CACHE_HOME to a folder that can be: {error}") from None
    return folder


def main() -> None:
    move_read_only_caches()
    try:
        arguments, environment = command(sys.argv[1:])
    except StartError as error:
        sys.exit(f"tritonserver: {error}")
    os.execve(arguments[0], arguments, environment)
