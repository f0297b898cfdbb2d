"""Gives the simulated devices to a child process, such as a worker or a rank, as soon as it has imported torch.

Importing torch here would be simpler. But a worker must load NIXL before torch, and other processes never need it.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

# After the first module of a pair is imported, the second one's `install` is called.
HOOKS = {"torch": "tests.simulated_cuda.install"}
if os.environ.get("SIMULATED_CUDA_QUICK_START"):
    HOOKS["omni_backend.worker.sizing"] = "tests.simulated_cuda.quick_start"


class _HookFinder:
    def find_spec(self, name, path, target=None):
        if name not in HOOKS:
            return None
        spec = PathFinder.find_spec(name, path)
        run_module = spec.loader.exec_module

        def run_and_install(module):
            run_module(module)
            import_module(HOOKS[name]).install()

        spec.loader.exec_module = run_and_install
        return spec


sys.meta_path.insert(0, _HookFinder())
