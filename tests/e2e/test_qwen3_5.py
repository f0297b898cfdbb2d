"""Qwen3.5 through Triton, with its recurrent state handed over by NIXL, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.qwen3_5 import save_text_only
from tests.support.server import Served
from tests.support.text import PROMPTS, Reference, tokens_in, words

pytestmark = pytest.mark.timeout(600)
SETTINGS = ["dtype=float32", "block_size=4", "max_num_batched_tokens=24", "max_model_len=120"]
NEW_TOKENS = 70


def pool_of(stage, pages):
    """A page has 2 KiB with any ranks, since it must hold one head of the state."""
    return f"stages.{stage}.kv_cache_memory_bytes={pages * 2048}"


# Each pool has room for the states of two requests, which then outgrow the rest. A whole state has 36 pages.
CASES = [
    pytest.param(
        "text-split",
        ["stages.prefill.pipeline_parallel_size=2", "stages.decode.tensor_parallel_size=2", pool_of("decode", 104)],
        id="from pipeline ranks to tensor ranks",
    ),
    pytest.param("text-split", [pool_of("decode", 176)], id="prefill and decode", marks=pytest.mark.long),
    pytest.param("text", [pool_of("ar", 176)], id="one stage", marks=pytest.mark.long),
]


@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_alone_in_chunks_on_a_prefix_hit_and_in_a_batch_that_is_preempted(tmp_path, small_vocabulary, kind, settings):
    reference = Reference(save_text_only(tmp_path, small_vocabulary))
    prompts = [words(42), words(9), PROMPTS[0], PROMPTS[4]]
    wanted = [reference.greedy(prompt, NEW_TOKENS) for prompt in prompts]
    options = [f"--set={each}" for each in SETTINGS + settings]

    def generate(prompt):
        return tokens_in(server.client.text(prompt, max_tokens=NEW_TOKENS, temperature=0, logprobs=0).logprobs[0])

    with Served(kind, "--model", tmp_path, *options, name="text") as server, ThreadPoolExecutor(4) as pool:
        assert generate(prompts[0]) == wanted[0]
        assert generate(prompts[0]) == wanted[0]
        first_stage = "ar" if kind == "text" else "prefill"
        assert server.metric("omni_prefix_cache_hit_tokens_total", stage=first_stage) == 40
        assert list(pool.map(generate, prompts)) == wanted
        server.assert_nothing_leaks()
        assert server.metric("omni_preemptions_total") > 0
