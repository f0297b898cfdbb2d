"""On the GPU's path, with graphs and two steps in flight, a sliding window frees its old pages and reads none again."""

import pytest

from tests.cuda.on_gpu import on_gpu, replays
from tests.support.local import cached_tokens, greedy
from tests.support.sliding_window import SMALL_PAGES, WINDOW_PAGES, Checkpoint, watch_pages_in_use
from tests.support.text import PROMPTS, words

pytestmark = pytest.mark.timeout(300)

MAX_MODEL_LEN = 48
DECODING_PAGES = 5  # The window takes three. A step in flight fills a fourth, and the next token starts a fifth.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, vocabulary):
    return Checkpoint("two layers of three", tmp_path_factory.mktemp("model"), vocabulary)


def serve(checkpoint, pages):
    settings = (checkpoint.pool(pages), "max_num_seqs=2", f"max_model_len={MAX_MODEL_LEN}")
    return on_gpu("text", checkpoint.folder, *SMALL_PAGES, *settings)


def test_replayed_decodes_run_in_a_pool_that_is_too_small_for_the_whole_sequence(checkpoint, monkeypatch):
    in_use = watch_pages_in_use(monkeypatch)
    with serve(checkpoint, checkpoint.pages(MAX_MODEL_LEN, WINDOW_PAGES)) as pipeline:
        replays_at_start = replays(pipeline, "ar")
        checkpoint.assert_equal(pipeline, [words(28)], 20)
        assert replays(pipeline, "ar") - replays_at_start == 19  # the first token comes from the prompt's last chunk
    assert in_use[-1] == checkpoint.pages(MAX_MODEL_LEN, DECODING_PAGES)


def test_a_preempted_request_resumes_to_the_same_tokens(checkpoint):
    with serve(checkpoint, checkpoint.pages(MAX_MODEL_LEN, WINDOW_PAGES)) as pipeline:
        checkpoint.assert_equal(pipeline, [words(9), PROMPTS[3]], 24)
        assert pipeline.stages["ar"].totals["omni_preemptions_total"] > 0
        assert replays(pipeline, "ar") > 20


def test_a_prefix_hit_takes_only_its_windows_pages_and_frees_them_as_it_decodes(checkpoint, monkeypatch):
    with serve(checkpoint, pages=64) as pipeline:
        greedy(pipeline, words(33), 1).last()
        in_use = watch_pages_in_use(monkeypatch)
        # The second prompt leaves the first at pages that the window has long freed, and that are still cached.
        for prompt, hit in [(words(33), 32), (words(22) + PROMPTS[1], 20)]:
            assert cached_tokens(greedy(pipeline, prompt, 1).last(), "ar") == hit
            checkpoint.assert_equal(pipeline, [prompt], 15)
        assert replays(pipeline, "ar") >= 2 * 14
    assert max(in_use) == checkpoint.pages(MAX_MODEL_LEN, DECODING_PAGES)
