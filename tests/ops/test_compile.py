"""Every kernel compiles for every GPU, at the published models' shapes. That needs no GPU."""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
from triton.runtime.jit import KernelInterface

from omni_backend.ops import kernels

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}  # the most that one block can have
SAME_FOR_ALL_DTYPES = ("_sample", "_route", "_list_pairs")


def launched_kernels():
    """The public ones are only called by others."""
    modules = [
        importlib.import_module(f"{kernels.__name__}.{each.name}") for each in pkgutil.iter_modules(kernels.__path__)
    ]
    names = {name for module in modules for name, x in vars(module).items() if isinstance(x, KernelInterface)}
    return {name for name in names if name.startswith("_")}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("capability", SHARED_KIB)
def test_all_compile_at_start_and_fit_in_shared_memory(capability):
    dtypes = ["bfloat16", "float16", "float32"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.support.compiler", str(capability), *dtypes]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    built = [json.loads(line) for line in done.stdout.splitlines()]
    expected = {(k, d) for k in launched_kernels() for d in (dtypes[:1] if k in SAME_FOR_ALL_DTYPES else dtypes)}
    assert {(each["kernel"], each["dtype"]) for each in built} == expected
    assert [each for each in built if each["when"] != "at start"] == []
    assert [each for each in built if each["shared"] > SHARED_KIB[capability] << 10 or not each["code"]] == []
