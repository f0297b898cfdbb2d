"""Every kernel compiles for every GPU, at the published models' shapes, with the Triton that users get."""

import importlib
import json
import pkgutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import triton
from triton.runtime.jit import KernelInterface

from omni_backend.attention.metadata import KVMode
from omni_backend.ops import kernels
from tests.simulated_cuda.kernels import computing_with
from tests.simulated_cuda.quick_start import compute_nothing
from tests.simulated_cuda.state import record
from tests.support.kernels import FAST, Seqs, random_runner, sizes
from tests.support.server import ROOT

pytestmark = pytest.mark.simulated

# What the CUDA build of each torch depends on. The CPU build, which the tests use, brings none.
TRITON_OF_TORCH = {"2.11.0": "3.6.0", "2.13.0": "3.7.1"}
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}  # the most that one block can have


def launched_kernels():
    """The public ones are only called by others."""
    modules = [
        importlib.import_module(f"{kernels.__name__}.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)
    ]
    names = {name for module in modules for name, x in vars(module).items() if isinstance(x, KernelInterface)}
    return {name for name in names if name.startswith("_")}


def test_the_kernels_are_compiled_by_the_triton_that_this_torch_brings():
    assert triton.__version__ == TRITON_OF_TORCH[torch.__version__.partition("+")[0]]


def test_steps_of_any_size_launch_only_what_the_start_has_compiled():
    placement = replace(FAST, dtype=torch.bfloat16)
    runner = random_runner(sizes(2, 128, 192, 4, 2, 64), placement, windows=(None, 48), branched=True)
    seqs = Seqs(runner, 17, 400)
    with computing_with(compute_nothing):
        runner.kernels.check(16)
        compiled_at_start = dict(record.compiled)
        for counts in ([1], [16] * 17, [129, 1, 0, 3], [1] * 16, [1] * 17):
            seqs.step(counts)
        for counts in ([16], [17, 17, 64], [1025] * 2):
            seqs.step(counts, KVMode.UNCACHED, time_token=True, marks=True)
        for mode, counts in ((KVMode.STORED, [1] * 3), (KVMode.UNCACHED, [33, 33])):
            runner.capture(seqs.cache, mode, 128)
            seqs.step(counts, mode, marks=True)
    assert runner.replays == 2
    assert record.compiled == compiled_at_start


# CI compiles for the H100, and for the GPUs with the least shared memory, in the type that a GPU serves in.
CASES = [
    pytest.param(capability, dtype, marks=() if capability in (89, 90) and dtype == "bfloat16" else pytest.mark.long)
    for capability in SHARED_KIB
    for dtype in ("bfloat16", "float16", "float32")
]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("capability", "dtype"), CASES)
def test_all_compile_and_fit_in_shared_memory(capability, dtype):
    """In a process of its own, since the interpreter changes `triton.language` for good."""
    command = [sys.executable, "-m", "tests.cuda.compile_kernels", str(capability), dtype]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = json.loads(done.stdout)
    assert {each["kernel"] for each in built} == launched_kernels()
    assert [each for each in built if each["shared"] > SHARED_KIB[capability] << 10 or not each["code"]] == []
