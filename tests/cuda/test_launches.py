"""What a step launches, and which tensors it makes."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from omni_backend.attention.metadata import KVMode
from tests.simulated_cuda.kernels import computing_with
from tests.simulated_cuda.quick_start import compute_nothing
from tests.simulated_cuda.state import record
from tests.support.kernels import FAST, Seqs, random_runner, sizes

pytestmark = pytest.mark.simulated

SHAPE = sizes(2, 32, 48, 4, 2, 16)
KERNELS = replace(FAST, eager=True, dtype=torch.bfloat16)
PLAIN = replace(KERNELS, kernels="torch")


class TensorWatch(TorchDispatchMode):
    """Notes the tensors that torch's operations make, and those that they compute from or copy."""

    def __init__(self):
        super().__init__()
        self.inputs, self.outputs = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view:
            self.outputs += [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_cuda]
            if "empty" not in op.__name__:
                self.inputs += [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
        return result


def watch_step(shape, placement, prompts, counts, mode):
    seqs = Seqs(random_runner(shape, placement), len(counts), 400)
    with computing_with(compute_nothing):
        seqs.step(prompts)
        step = seqs.batch(counts, mode, time_token=True)
        record.launches.clear()
        with torch.inference_mode(), TensorWatch() as watch:
            seqs.runner.run(step)
    watch.launches = list(record.launches)
    return watch, seqs.cache


@pytest.mark.parametrize(
    ("counts", "mode"), [([1] * 5, KVMode.STORED), ([65] * 4, KVMode.UNCACHED)], ids=["decode", "denoise"]
)
def test_a_dense_block_launches_ten_kernels(counts, mode):
    prompts = [3, 70, 20, 16, 33][: len(counts)]
    two, three = (watch_step(replace(SHAPE, num_layers=n), KERNELS, prompts, counts, mode)[0].launches for n in (2, 3))
    assert len(three) - len(two) == 10, three
    assert len(two) == 2 * 10 + 2, two  # beside the blocks: the plan's upload, and the last residual


def test_a_denoising_step_makes_no_tensor_of_queries_by_keys_and_copies_no_page():
    def tensor_sizes(placement, prompt, tokens):
        watch, cache = watch_step(SHAPE, placement, [prompt] * 2, [tokens] * 2, KVMode.UNCACHED)
        pool = cache.memory.untyped_storage().data_ptr()
        made = [x.numel() for x in watch.outputs if x.is_floating_point()]
        return made, any(x.untyped_storage().data_ptr() == pool for x in watch.inputs)

    (made, reads_pool), (longer, _) = tensor_sizes(KERNELS, 7, 300), tensor_sizes(KERNELS, 390, 300)
    assert not reads_pool and made == longer
    assert max(made) == 2 * 300 * (4 + 2 * 2) * 16 < 300 * 300  # the queries, keys and values
    assert tensor_sizes(PLAIN, 7, 300)[1], "the plain backend does gather pages, which this test must be able to see"


def test_the_plain_backend_gives_an_image_no_mask():
    """With a mask and shared heads, torch would keep all scores on a GPU."""
    watch, _ = watch_step(SHAPE, PLAIN, [7, 90], [300, 300], KVMode.UNCACHED)
    assert max(x.numel() for x in watch.outputs) < 300 * 300
