"""How NIXL is set up for a host that has GPUs."""

import logging
import os
import subprocess
import sys
from ctypes.util import find_library
from types import SimpleNamespace

import pytest

from omni_backend.config.settings import TransferConfig
from omni_backend.errors import StartError
from omni_backend.transfer import nixl_build, peers, probe

START = """
import os, torch
from omni_backend.config.settings import ConnectorConfig, TransferConfig
from omni_backend.transfer.probe import _End
_End(TransferConfig(kv_connector_extra_config=ConnectorConfig("tcp")), "cpu", 0).connector.close()
print(os.environ["UCX_CUDA_IPC_ENABLE_GET_ZCOPY"], os.environ["UCX_CUDA_IPC_CACHE"])
"""


def torch_built_for(cuda, folder):
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text("raise SystemExit('torch was imported before NIXL')")
    (folder / "torch/version.py").write_text(f"cuda = {cuda!r}")
    return folder


@pytest.mark.parametrize(("cuda", "package"), [("13.0", "nixl_cu13"), ("12.8", "nixl_cu12"), (None, "nixl_cu12")])
def test_the_build_follows_torchs_cuda_and_loads_before_torch(tmp_path, cuda, package):
    program = "from omni_backend.transfer.nixl_build import load_nixl; print(load_nixl().__name__)"
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=torch_built_for(cuda, tmp_path), capture_output=True, text=True, timeout=60
    )
    assert done.stdout == f"{package}._bindings\n", done.stderr


def test_a_cuda_without_a_build_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(nixl_build, "runpy", SimpleNamespace(run_path=lambda path: {"cuda": "14.1"}))
    with pytest.raises(StartError, match="this torch needs the package nixl-cu14"):
        nixl_build.load_nixl()


@pytest.mark.system
def test_beside_the_systems_rdma_providers_a_process_exits_cleanly_and_ucx_keeps_its_rdma_modules():
    assert find_library("efa"), "this test needs Debian's ibverbs-providers"
    program = f"{START}print(open('/proc/self/maps').read())"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    for library in ("libuct_ib.so", "libuct_ib_mlx5.so", "libuct_ib_efa.so", "libefa.so"):
        assert library in done.stdout


@pytest.mark.system
@pytest.mark.parametrize("given", [None, "off"])
def test_over_tcp_a_cpu_stage_starts_on_a_host_with_a_gpu_and_cuda_ipc_reads_are_on_and_not_cached(tmp_path, given):
    """NIXL looks for GPUs in /sys, where a mount namespace of the test's own shows it one."""
    (tmp_path / "0000:01:00.0").mkdir()
    for name, value in (("vendor", "0x10de"), ("class", "0x030200")):
        (tmp_path / "0000:01:00.0" / name).write_text(value)
    inside = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount --bind "$0" /sys/bus/pci/devices && exec "$@"',
        tmp_path,
    ]
    if subprocess.run([*inside, "true"], capture_output=True, timeout=60).returncode:
        pytest.skip("this user cannot make a mount namespace")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("UCX_")}
    environment |= {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": given} if given else {}
    done = subprocess.run(
        [*inside, sys.executable, "-c", START], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.splitlines()[-1:] == [f"{given or 'on'} n"], done.stderr


@pytest.mark.parametrize("least", [1e6, 1e13])
def test_a_slow_path_is_logged_once_with_its_rate(monkeypatch, caplog, least):
    monkeypatch.setitem(peers.SLOW_RATE, "cpu", least)
    with caplog.at_level(logging.WARNING):
        assert probe.measure_rate(TransferConfig(), "cpu", "cpu") > 1e6
    assert sum("GB/s in each of 2 threads" in message for message in caplog.messages) == (least > 1e6)
