"""Models with sliding windows free their old pages, and still give the tokens that transformers gives."""

import pytest

from omni_backend.errors import StartError
from tests.support.local import assert_nothing_leaks, cached_tokens, greedy
from tests.support.sliding_window import (
    ARCHITECTURES,
    LAYER_BYTES,
    LAYERS_IN_PAGE,
    WINDOW_PAGES,
    Checkpoint,
    watch_pages_in_use,
)
from tests.support.text import PROMPTS, words


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory, small_vocabulary):
    return {name: Checkpoint(name, tmp_path_factory.mktemp("model"), small_vocabulary) for name in ARCHITECTURES}


@pytest.fixture(params=ARCHITECTURES)
def checkpoint(request, checkpoints):
    return checkpoints[request.param]


def test_a_chunked_batch_beyond_the_window_equals_transformers_cold_and_on_a_prefix_hit(checkpoint):
    prompts = [words(41), PROMPTS[0], PROMPTS[5], words(3)]
    with checkpoint.serve("text") as pipeline:
        checkpoint.assert_equal(pipeline, prompts, 20)
        assert cached_tokens(greedy(pipeline, words(41), 1).last(), "ar") == 40
        # This prompt leaves the cached one at pages that the window has long freed.
        branch = words(22) + PROMPTS[1]
        assert cached_tokens(greedy(pipeline, branch, 1).last(), "ar") == 20
        checkpoint.assert_equal(pipeline, [*prompts, branch], 20)
        assert_nothing_leaks(pipeline)


def test_a_decoding_sequence_holds_only_the_pages_that_its_window_reaches(checkpoint, monkeypatch):
    in_use = watch_pages_in_use(monkeypatch)
    with checkpoint.serve("text") as pipeline:
        greedy(pipeline, words(60), 21, ignore_eos=True).last()
    # The window takes three pages. A step in flight fills a fourth, and the next token starts a fifth.
    assert in_use[-1] == checkpoint.pages(80, window_pages=5)
    assert max(in_use) <= checkpoint.pages(80, WINDOW_PAGES)


@pytest.mark.parametrize("kind", ["text", "text-split"])
def test_a_pool_that_is_too_small_for_a_whole_sequence_serves_it(checkpoint, kind):
    pool = checkpoint.pool(checkpoint.pages(120, WINDOW_PAGES))
    with checkpoint.serve(kind, pool, "max_model_len=120") as pipeline:
        checkpoint.assert_equal(pipeline, [words(90), words(70) + PROMPTS[1]], 30)
        assert_nothing_leaks(pipeline)


def test_a_pool_that_is_too_small_for_the_windows_is_refused_with_the_size_that_would_do(checkpoints):
    checkpoint = checkpoints["two layers of three"]
    pages = checkpoint.pages(120, WINDOW_PAGES)
    with pytest.raises(StartError, match=f"raise it to {pages * LAYER_BYTES}, or lower max_model_len to 116"):
        checkpoint.serve("text", checkpoint.pool(pages - 1), "max_model_len=120")


@pytest.mark.parametrize("caching", ["true", "false"])
def test_preempted_requests_resume_to_the_same_tokens(checkpoint, caching):
    settings = (checkpoint.pool(checkpoint.pages(64, WINDOW_PAGES)), "max_model_len=64")
    with checkpoint.serve("text", *settings, f"enable_prefix_caching={caching}") as pipeline:
        checkpoint.assert_equal(pipeline, [words(1), words(2), PROMPTS[4]], 40)
        assert pipeline.stages["ar"].totals["omni_preemptions_total"] > 0
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize("connector", ["nixl", "inline"])
def test_a_handoff_moves_only_the_pages_that_the_windows_reach(checkpoint, connector):
    with checkpoint.serve("text-split", f"kv_transfer_config.kv_connector={connector}") as pipeline:
        checkpoint.assert_equal(pipeline, [words(41)], 8)
        moved = pipeline.stages["decode"].totals["omni_kv_transfer_bytes_total"]
        assert moved == checkpoint.pages(40, window_pages=3) * LAYERS_IN_PAGE[checkpoint.name] * LAYER_BYTES
        for length in (1, 24, 25, 26):
            for _ in ("cold", "cached"):
                checkpoint.assert_equal(pipeline, [words(length)], 8, cache_salt=str(length))
        assert_nothing_leaks(pipeline)


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        # The last rank has no layer of some groups.
        ("two layers of three", "stages.decode.pipeline_parallel_size=2"),
        pytest.param("two layers of three", "stages.prefill.pipeline_parallel_size=2", marks=pytest.mark.long),
        pytest.param("uneven groups", "stages.prefill.pipeline_parallel_size=2", marks=pytest.mark.long),
        pytest.param("uneven groups", "stages.decode.tensor_parallel_size=2", marks=pytest.mark.long),
    ],
)
def test_a_handoff_to_or_from_several_ranks_equals_transformers(checkpoints, name, ranks):
    checkpoint = checkpoints[name]
    with checkpoint.serve("text-split", "kv_cache_memory_bytes=1MiB", ranks) as pipeline:
        for _ in ("cold", "cached"):
            checkpoint.assert_equal(pipeline, [words(41), PROMPTS[0], PROMPTS[5]], 20)
        assert_nothing_leaks(pipeline)
