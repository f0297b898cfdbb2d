"""Compiles the kernels that the published models launch as they start, for a simulated GPU:

python -m tests.cuda.compile_kernels CAPABILITY DTYPE

It prints, as JSON, the size of each compiled kernel's code and shared memory.
"""

import json
import sys
from dataclasses import replace

import torch

from omni_backend.layers import kernel_check
from tests.cuda.published_shapes import CODECS, DIFFUSION, PUBLISHED, check
from tests.simulated_cuda import quick_start
from tests.simulated_cuda.install import install
from tests.simulated_cuda.kernels import compile_only, computing_with
from tests.simulated_cuda.state import hardware
from tests.support.kernels import FAST


def main(capability, dtype):
    built = {}

    def compile_kernel(kernel, grid, arguments, options):
        result = compile_only(kernel, grid, arguments, options)
        built[result.hash] = {"kernel": result.name, "code": len(result.asm["cubin"]), "shared": result.metadata.shared}
        quick_start.compute_nothing(kernel, grid, arguments, options)

    install()
    hardware.capability = divmod(capability, 10)
    kernel_check._Trial.compare = quick_start.launch_without_comparing
    placement = replace(FAST, dtype=getattr(torch, dtype))
    with computing_with(compile_kernel):
        for uses in (PUBLISHED | CODECS | DIFFUSION).values():
            check(uses, placement)
    print(json.dumps(list(built.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
