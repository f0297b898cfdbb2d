"""Steps that are replayed from graphs equal those of the plain ops."""

from dataclasses import replace

import pytest
import torch

from omni_backend.attention.metadata import KVMode
from omni_backend.ops.kernels.decode_attention import max_splits, target_splits
from omni_backend.runners import graphs
from tests.support.kernels import DTYPES, FAST, PLAIN, Seqs, assert_near, random_runner, sizes

SHAPE = sizes(2, 64, 96, 4, 2, 16)
IN_CI = [(torch.float32, False), (torch.bfloat16, True)]  # of the denoising steps: with a time token, with two branches


def both(shape, dtype, mode, max_tokens, branched=False):
    ours = Seqs(random_runner(shape, replace(FAST, dtype=dtype), (None, 40), branched), 27, 128)
    theirs = Seqs(random_runner(shape, PLAIN, (None, 40), branched), 27, 128)
    ours.runner.capture(ours.cache, mode, max_tokens)

    def replays(*arguments, **options):
        """Whether the step was replayed."""
        before = ours.runner.replays
        assert_near(ours.step(*arguments, **options), theirs.step(*arguments, **options), dtype)
        assert_near(ours.cache.tensor, theirs.cache.tensor, dtype)  # so padding has stored nothing
        return ours.runner.replays > before

    return ours, replays


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_decodes_of_any_number_and_length(dtype):
    _, replays = both(SHAPE, dtype, KVMode.STORED, 8)
    assert not replays([62, 7, 100, 15, 1, 1, 1, 1, 1])
    # Each size after a larger step, whose rows still lie in the buffers, and over the ends of pages.
    for counts in ([1] * 8, [1] * 5, [0, 1, 1, 1], [1, 0, 0, 1, 1, 1], [0, 0, 1], [1, 1]):
        assert replays(counts)
    assert not replays([1] * 9)
    assert not replays([1, 2])


@pytest.mark.parametrize(
    ("dtype", "branched"),
    [
        pytest.param(dtype, branched, marks=() if (dtype, branched) in IN_CI else pytest.mark.long)
        for dtype in DTYPES
        for branched in (False, True)
    ],
    ids=str,
)
def test_small_denoising_steps_of_any_sizes(dtype, branched):
    _, replays = both(SHAPE, dtype, KVMode.UNCACHED, 128, branched)
    options = {"mode": KVMode.UNCACHED, "time_token": not branched, "marks": branched}
    assert not replays([62, 7, 100])
    for counts in ([64, 64], [17, 5, 70], [0, 66], [9, 9, 0, 9], [3]):
        assert replays(counts, **options)
    assert not replays([65, 64], **options)
    assert not replays([3] * 27, **options)  # more tiles, and more marks, than a graph has


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_nan_in_one_step_does_not_reach_the_next_through_the_padding():
    ours, _ = both(SHAPE, torch.float32, KVMode.UNCACHED, 64)
    step = ours.batch([60], KVMode.UNCACHED)
    with torch.inference_mode():
        assert ours.runner.run(replace(step, hidden=step.hidden * torch.nan)).isnan().all()
    assert ours.step([10], KVMode.UNCACHED).isfinite().all()
    assert ours.runner.replays == 2


def test_a_step_with_more_pages_than_the_static_plan_holds_runs_without_a_graph(monkeypatch):
    beside_pages = 8 + 4 * max_splits(2, target_splits(FAST.device, SHAPE.kv_heads))
    monkeypatch.setattr(graphs, "PLAN_SIZE", beside_pages + 10)  # each of these sequences has 8
    _, replays = both(SHAPE, torch.float32, KVMode.STORED, 2)
    replays([120, 120])
    assert replays([1]) and not replays([1, 1])


def test_without_the_kernel_that_skips_padding_there_are_no_graphs():
    seqs = Seqs(random_runner(SHAPE, FAST), 1, 16)
    seqs.runner.kernels.leave_out({"rope_store": "it differed"})
    seqs.runner.capture(seqs.cache, KVMode.STORED, 8)
    assert seqs.step([1]).isfinite().all() and not seqs.runner.replays
