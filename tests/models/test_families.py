"""The image families with a handoff, against their references. tests/e2e/test_families.py does it through Triton."""

from dataclasses import replace

import pytest

from omni_backend.kv.pool import PagePool
from omni_backend.runners.prefill import spans_in
from tests.support.families import PAGED, Family, answer_in, submit
from tests.support.local import assert_nothing_leaks, cached_tokens, local


@pytest.fixture(scope="module", params=PAGED)
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def pipeline(family):
    with local("image", family.folder, "block_size=4", "kv_cache_memory_bytes=64MiB", "max_model_len=2048") as running:
        for stage in running.stages.values():  # nothing may be read that was not written
            stage.parts.worker.cache.tensor[:] = float("nan")
        yield running
        assert_nothing_leaks(running)


def test_alone_and_on_a_prefix_hit(family, pipeline):
    for name, case in family.cases.items():
        cold, again = (submit(pipeline, case, cache_salt=name).last() for _ in range(2))
        for response in (cold, again):
            answer_in(response).assert_equals(family.expected(name))
        assert cached_tokens(cold, "ar") == 0 < cached_tokens(again, "ar"), name


def test_in_a_mixed_batch(family, pipeline):
    asked = [(name, submit(pipeline, case)) for name, case in [*family.cases.items()] * 2]
    for name, responses in asked:
        answer_in(responses.last()).assert_equals(family.expected(name))


def test_after_a_hit_inside_an_input_image_only_its_last_page_is_computed_and_nothing_is_encoded(
    family, pipeline, monkeypatch
):
    runner = pipeline.stages["ar"].parts.worker.runner
    encoded = []
    computed = []
    token_layout = runner.token_layout
    encode = runner.encode
    monkeypatch.setattr(runner, "encode", lambda prompt, span: encoded.append(span) or encode(prompt, span))

    def watched(prompt, scheduled):
        for _, tokens, _ in spans_in(scheduled, prompt.seqs[scheduled.index]):
            computed.append(tokens.stop - tokens.start)
        return token_layout(prompt, scheduled)

    monkeypatch.setattr(runner, "token_layout", watched)
    for name, case in family.cases.items():
        submit(pipeline, case, cache_salt=f"inside {name}").last()
        assert bool(encoded) == bool(case.images)
        encoded.clear()
        computed.clear()
        submit(pipeline, replace(case, prompt=f"now {case.prompt}"), cache_salt=f"inside {name}").last()
        assert not encoded and all(tokens <= 4 for tokens in computed), name


def test_a_hit_that_ends_anywhere_in_an_input_image_or_a_prompt_gives_the_same(family, pipeline):
    """Such hits occur when the pool has evicted a prompt's later pages."""
    pool = pipeline.stages["ar"].engine.core.scheduler.pool
    lookup = PagePool.lookup
    with_images = [name for name, case in family.cases.items() if case.images]
    for name in (with_images or ["unguided", "negative"])[:2]:  # Cosmos3 takes no images
        case = family.cases[name]
        submit(pipeline, case).last()
        whole = cached_tokens(submit(pipeline, case).last(), "ar") // 4
        assert whole > 2
        for pages in range(1, whole, max(whole // 9, 1)):
            pool.lookup = lambda hashes, pages=pages: lookup(pool, hashes)[:pages]
            try:
                answer_in(submit(pipeline, case).last()).assert_equals(family.expected(name))
            finally:
                del pool.lookup
