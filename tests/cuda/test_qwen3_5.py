"""On the GPU's path, with graphs and two steps in flight, Qwen3.5 equals transformers."""

import pytest

from omni_backend.bench import published
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.models.registry import open_pipeline
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.request import RequestSpec
from omni_backend.scheduler.snapshots import snapshot_positions
from omni_backend.worker.estimate import footprint_of, plan_pipelines
from tests.cuda.on_gpu import on_gpu, replays
from tests.cuda.test_memory import with_budgets
from tests.support import forked_ranks
from tests.support.local import cached_tokens, greedy
from tests.support.qwen3_5 import FEW_HEADS, assert_equal, save_text_only
from tests.support.text import PROMPTS, Reference, words

pytestmark = pytest.mark.timeout(300)

SETTINGS = ("block_size=4", "max_num_batched_tokens=40", "max_num_seqs=4", "max_model_len=64")
ROOMY = "kv_cache_memory_bytes=1MiB"
PAGE_BYTES = 2048
STATE_PAGES = 2 * 2 + 2  # in two layers, a page for each value head and one for the convolution


@pytest.fixture(scope="module")
def folder(tmp_path_factory, vocabulary):
    return save_text_only(tmp_path_factory.mktemp("qwen3_5"), vocabulary, **FEW_HEADS)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


def test_alone_in_a_chunked_batch_and_on_a_prefix_hit(folder, reference):
    with on_gpu("text", folder, *SETTINGS, ROOMY) as pipeline:
        replays_at_start = replays(pipeline, "ar")
        assert_equal(pipeline, reference, [words(38)], 4)
        assert replays(pipeline, "ar") - replays_at_start == 3
        assert cached_tokens(greedy(pipeline, words(38), 1).last(), "ar") == 36
        # Three decodes are padded to a graph of four.
        assert_equal(pipeline, reference, [words(38), PROMPTS[1] + words(45), PROMPTS[4]], 7)


def test_a_preempted_request_resumes_to_the_same_tokens(folder, reference):
    pool = f"kv_cache_memory_bytes={(4 * STATE_PAGES + 10) * PAGE_BYTES}"
    with on_gpu("text", folder, *SETTINGS, pool) as pipeline:
        assert_equal(pipeline, reference, [words(15), words(14) + PROMPTS[4]], 10)
        assert pipeline.stages["ar"].totals["omni_preemptions_total"] > 0


def test_split_into_prefill_and_decode(folder, reference):
    with on_gpu("text-split", folder, *SETTINGS, ROOMY, "kv_transfer_config.kv_connector=inline") as pipeline:
        for _ in ("cold", "cached"):
            assert_equal(pipeline, reference, [words(22), PROMPTS[4]], 4)
        assert replays(pipeline, "decode") > 0


@pytest.mark.parametrize("kind", ["tensor", pytest.param("pipeline", marks=pytest.mark.long)])
def test_with_experts_over_two_ranks(tmp_path, vocabulary, monkeypatch, kind):
    forked_ranks.install(monkeypatch)
    folder = save_text_only(tmp_path, vocabulary, experts=True, **FEW_HEADS | {"linear_num_key_heads": 2})
    with on_gpu("text", folder, *SETTINGS, ROOMY, "devices=0,1", f"{kind}_parallel_size=2") as pipeline:
        assert_equal(pipeline, Reference(folder), [words(22), PROMPTS[4]], 4)
        assert replays(pipeline, "ar") > 0


def test_the_published_9b_model_has_the_state_and_the_snapshots_that_the_manual_says(tmp_path):
    pipeline = open_pipeline("text", str(published.qwen3_5_9b(tmp_path)), ["devices=0", "dtype=bfloat16"])
    footprint = footprint_of(pipeline, "ar")
    layout = footprint.layout
    assert 17.8e9 < footprint.block_bytes + footprint.other_bytes < 18e9
    assert (layout.state_pages, layout.page_bytes) == (101, 512 << 10)
    limits = Limits(layout.block_size, 1, footprint.max_num_batched_tokens, 1 << 20, 1, 1, state_pages=101)
    job = RequestSpec((SequenceSpec((0,) * 9000),))
    assert snapshot_positions(limits, job, hit=0, cached=0, usable=9000 // 16) == [4096, 8192, 8992]


def test_on_a_small_gpu_the_plan_makes_room_for_the_states_of_sixteen_requests(tmp_path, set_hardware):
    total = 23_500 * 10**6
    set_hardware(memory_bytes=total)
    pipeline = open_pipeline("text", str(published.qwen3_5_9b(tmp_path)))
    ((rank,),) = plan_pipelines([pipeline]).values()
    pages_per_request = 2048 // 16 + 2 * 101
    assert rank.pool // (512 << 10) == pytest.approx(16 * pages_per_request, abs=1)
    assert 0.9 * total < rank.budget < 0.95 * total


@pytest.mark.simulated
def test_a_full_batch_stays_within_the_memory_that_the_start_has_measured(folder):
    with with_budgets("text", folder, "max_num_seqs=6", "max_num_batched_tokens=48", "max_model_len=128") as pipeline:
        for responses in [pipeline.submit(words(20 * n + 3), max_tokens=4, top_p=0.9) for n in range(6)]:
            responses.last()
