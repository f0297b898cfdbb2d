"""The image families with a handoff, against their references. tests/e2e/test_families.py does it through Triton."""

import pytest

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
