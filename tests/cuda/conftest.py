"""These tests run the product's `cuda` path: on a real GPU if torch sees one, and else on the simulated devices."""

import gc
import os

import pytest
import torch

from tests.simulated_cuda.state import HARDWARE_VARIABLE, hardware, record

os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # cuDNN would round a VAE's float32 to TF32, and the CPU does not

# A worker of pytest-xdist has inherited the simulated devices, so torch sees them already.
SIMULATED = HARDWARE_VARIABLE in os.environ or not torch.cuda.is_available()
if SIMULATED:
    from tests.simulated_cuda import quick_start
    from tests.simulated_cuda.install import child_environment, install

    install()
    os.environ.update(child_environment())


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not SIMULATED:
        pytest.skip("needs the simulated device")


@pytest.fixture(autouse=True)
def no_faults():
    """A stage turns an error into a failed request or a slower kernel, so a test could pass in spite of one."""
    record.clear()
    # As in a new process. A stage of an earlier test has changed these.
    torch.cuda.set_device(0)
    torch.backends.cuda.enable_cudnn_sdp(True)
    yield
    assert record.faults == []


@pytest.fixture(autouse=True)
def shorter_starts(request, monkeypatch):
    if SIMULATED and not request.node.get_closest_marker("checks_kernels"):
        quick_start.install(monkeypatch.setattr)
        monkeypatch.setenv(quick_start.QUICK_START_VARIABLE, "1")
    if SIMULATED:  # a diffusion transformer's stage decodes its largest image as it starts
        monkeypatch.setattr("omni_backend.runners.dit.stages.LARGEST_SIDE", 384)


@pytest.fixture
def set_hardware(monkeypatch):
    """Changes the simulated GPUs for one test, also in the processes that it starts."""
    if not SIMULATED:
        pytest.skip("needs the simulated device")
    gc.collect()  # what earlier tests have left on the devices

    def set_hardware(**fields):
        for name, value in fields.items():
            monkeypatch.setattr(hardware, name, value)
        for name, value in child_environment().items():
            monkeypatch.setenv(name, value)

    return set_hardware


@pytest.fixture(scope="session")
def vocabulary(small_vocabulary):
    """A GPU's host may have no network. A small vocabulary also saves the interpreter time."""
    return small_vocabulary
