"""Compiles the kernels for a GPU that is not there, in a process without TRITON_INTERPRET:

python -m tests.support.compiler CAPABILITY DTYPE...

It prints a line of JSON for each kernel that a stage compiles, at start or afterwards.
"""

import json
import sys
from collections import deque

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from omni_backend.attention.batch import KVMode
from omni_backend.layers import kernel_check
from omni_backend.layers.block import Shape
from omni_backend.ops.device import Placement
from tests.support.kernels import Rows, random_stack

# Their layers' number does not matter. An expert's size stands for the MLP's.
PUBLISHED = {
    "OmniGen, Phi-3": Shape(1, 3072, 8192, 32, 32, 96, 1e-5),
    "BAGEL": Shape(1, 3584, 18944, 28, 4, 128, 1e-6, qk_norm=True, branched=True),
    "Cosmos3-Nano, Qwen3-8B": Shape(1, 4096, 12288, 32, 8, 128, 1e-6, qk_norm=True),
    "SenseNova-U1": Shape(1, 4096, 12288, 32, 8, 128, 1e-6, qk_norm=True, qk_norm_groups=2),
    "HunyuanImage-3": Shape(1, 4096, 3072, 32, 8, 128, 1e-5, qk_norm=True, norm_after_rope=True),
    "Qwen3-30B-A3B, Qwen3-Omni's thinker": Shape(1, 2048, 768, 32, 4, 128, 1e-6, qk_norm=True, experts=128, top_k=8),
    "Qwen3-Omni's talker": Shape(1, 1024, 384, 16, 2, 128, 1e-6, qk_norm=True),
    "Phi-4-mini": Shape(1, 3072, 8192, 24, 8, 128, 1e-5, rotary_dim=96),
    "SmolLM2-135M": Shape(1, 576, 1536, 9, 3, 64, 1e-5),
}
# With whether their norms are a sandwich.
DIFFUSION = {
    "FLUX, Qwen-Image": (Shape(1, 3072, 9216, 24, 24, 128, 1e-6, qk_norm=True, branched=True), False),
    "Z-Image": (Shape(1, 3840, 10240, 30, 30, 128, 1e-5, qk_norm=True), True),
    "Wan 14B": (Shape(1, 5120, 13824, 40, 40, 128, 1e-6), False),
}


class AbsentGpu:
    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def serve(placement):
    """Steps of many sizes, with and without graphs. Nothing is computed, so only what they launch counts."""
    shape = Shape(2, 128, 192, 4, 2, 64, 1e-5, branched=True)
    stack = random_stack(shape, placement, windows=(None, 48))
    rows = Rows(stack, 17, 400)
    yield stack.kernels.check(16)
    for counts in ([1], [16] * 17, [129, 1, 0, 3], [1] * 16, [1] * 17):
        rows.step(counts)
    for counts in ([16], [17, 17, 64], [1025] * 2):
        rows.step(counts, KVMode.UNCACHED, time_token=True, marks=True)
    for mode, counts in ((KVMode.STORED, [1] * 3), (KVMode.UNCACHED, [33, 33])):
        stack.capture(rows.cache, mode, 128)
        rows.step(counts, mode, marks=True)
    assert stack.replays == 2
    yield


def uses_of(shape):
    """With experts also in fp8, as Qwen publishes them."""
    uses = kernel_check.Uses({shape.intermediate_size}, vocabularies={151_936})
    if shape.experts:
        uses.experts = {(shape.intermediate_size, 0, 0, True), (shape.intermediate_size, 128, 128, True)}
        uses.scaled = {(shape.hidden_size, shape.heads * shape.head_dim, 128, False)}
    return uses


def check_diffusion(model, placement):
    shape, sandwich = DIFFUSION[model]
    uses = kernel_check.Uses({shape.intermediate_size}, modulations={sandwich})
    return kernel_check.check_kernels(shape, placement, 16, uses)


def main(capability, dtypes):
    seen, label = set(), {}

    def compile_instead(kernel, grid):
        def launch(*arguments, **options):
            built = kernel.run(*arguments, grid=grid, warmup=True, **options)
            if built.hash not in seen:
                seen.add(built.hash)
                sizes = {"code": len(built.asm["cubin"]), "shared": built.metadata.shared}
                print(json.dumps(label | {"kernel": built.name} | sizes), flush=True)

        return launch

    triton.runtime.driver.set_active(AbsentGpu(capability))
    JITFunction.__getitem__ = compile_instead
    kernel_check._Trial.compare = lambda trial, fast, plain: deque(fast(), 0) or None  # there is nothing to compare
    for dtype in dtypes:
        placement = Placement(torch.device("cpu"), getattr(torch, dtype), 1, kernels="triton")
        label.update(dtype=dtype, when="at start")
        for shape in PUBLISHED.values():
            kernel_check.check_kernels(shape, placement, 16, uses_of(shape))
        for model in DIFFUSION:
            check_diffusion(model, placement)
        for _ in serve(placement):
            label.update(when="while serving")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
