"""Compares a language model with transformers in each way that a pipeline can run it."""

import pytest
import torch

from tests.support.local import assert_nothing_leaks, cached_tokens, greedy, local, result, tokens
from tests.support.text import PROMPTS, Reference, words

NEW_TOKENS = 14


def split_cases(in_ci, long):
    """Returns pytest's cases of a kind of pipeline and its settings. Ranks are given as in "tensor=2 expert=2"."""

    def with_ranks(sizes, marks=()):
        settings = [f"stages.ar.{size.replace('=', '_parallel_size=')}" for size in sizes.split()]
        return pytest.param("text", settings, id=sizes, marks=marks)

    cases = [
        pytest.param("text", [], id="one stage"),
        pytest.param("text-split", ["kernels=torch"], id="prefill and decode"),
    ]
    cases += [with_ranks(sizes) for sizes in in_ci]
    cases += [with_ranks(sizes, pytest.mark.long) for sizes in long]
    return cases


def assert_text_equals_transformers(folder, kind, settings):
    """Checks greedy tokens alone, in a chunked batch and on a prefix hit, and the log probabilities of a prompt."""
    reference = Reference(folder)
    prompts = [words(70), *PROMPTS[3:6], words(17)]
    wanted = [reference.greedy(prompt, NEW_TOKENS) for prompt in prompts]
    assert len(set(wanted[0])) > NEW_TOKENS // 2, "a model that repeats itself would hide an error"
    with local(kind, folder, "max_num_batched_tokens=25", *settings) as pipeline:
        assert tokens(greedy(pipeline, prompts[0], NEW_TOKENS, cache_salt="alone")) == wanted[0]
        for _ in ("cold", "cached"):
            asked = [greedy(pipeline, prompt, NEW_TOKENS) for prompt in prompts]
            assert [tokens(responses) for responses in asked] == wanted
        assert cached_tokens(greedy(pipeline, prompts[0], 1).last(), next(iter(pipeline.stages))) >= 64
        entries = result(greedy(pipeline, prompts[0], 1, prompt_logprobs=0)).prompt_logprobs
        assert_nothing_leaks(pipeline)

    prompt_ids = torch.tensor(reference.tokenizer.encode(prompts[0]))
    with torch.no_grad():
        logprobs = reference.model(prompt_ids[None, :-1]).logits[0].log_softmax(1)
    found = [score["logprob"] for entry in entries[1:] for score in entry.values()]
    torch.testing.assert_close(torch.tensor(found), logprobs.gather(1, prompt_ids[1:, None])[:, 0], atol=1e-3, rtol=0)
