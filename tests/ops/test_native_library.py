"""Compiling the native kernels, and their cache."""

import os
import subprocess
import sys

import pytest

from omni_backend.errors import StartError
from omni_backend.ops.native import library
from omni_backend.ops.native.target import host_target

WORKER = """
import logging, sys, torch
from omni_backend.ops.native.ops import NativeOps
logging.basicConfig(level=logging.INFO)
assert (NativeOps(threads=2).add(torch.ones(3, 32), torch.ones(3, 32)) == 2).all()
assert "numba" not in sys.modules
"""


def load_anew():
    return library.load_library.__wrapped__(host_target())


def test_two_workers_compile_once_with_a_read_only_home_and_no_programs(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "XDG_CACHE_HOME"}
    environment |= {"HOME": "/proc/home", "TMPDIR": str(tmp_path), "PATH": "", "NUMBA_DISABLE_JIT": "1"}
    command = [sys.executable, "-c", WORKER]
    workers = [subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    logs = "".join(worker.communicate()[1] for worker in workers)
    assert [worker.returncode for worker in workers] == [0, 0], logs
    assert logs.count("compiling the native kernels") == 1
    assert len(list(tmp_path.rglob("kernels-*.o"))) == 1


def test_a_damaged_file_is_compiled_again(tmp_path, monkeypatch):
    load_anew()
    name = f"kernels-{library._digest(host_target())}.o"
    whole = (library.cache_folder() / name).read_bytes()
    compiled = []

    def compile_at_once(target):
        compiled.append(target)
        return whole[: -library.CHECKSUM_BYTES]

    monkeypatch.setattr(library, "_compile", compile_at_once)
    monkeypatch.setattr(library, "cache_folder", lambda: tmp_path)
    for content, compiles in [(whole, 0), (b"", 1), (whole[:1000], 1), (b"?" + whole[1:], 1)]:
        compiled.clear()
        (tmp_path / name).write_bytes(content)
        load_anew()
        assert len(compiled) == compiles
        assert (tmp_path / name).read_bytes() == whole


def test_a_failure_to_compile_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(StartError, match="did not compile, so set it to torch"):
        load_anew()
    assert not list(tmp_path.glob("*.o"))
