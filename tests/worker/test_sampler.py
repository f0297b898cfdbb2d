"""The sampler, on each form of its op: plain torch, and the CPU's kernel. tests/cuda does the same for the GPU's."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from omni_backend.config.params import TextParams
from omni_backend.ops import sampling
from omni_backend.ops.registry import choose_ops
from omni_backend.sampling.sampler import Latest, SamplingState, sample
from tests.support.kernels import FAST, NATIVE

FORMS = ["torch", "native"]
FILTERS = [
    {"temperature": 2},
    {"temperature": 0.5},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"temperature": 1.5, "top_k": 12, "top_p": 0.8, "min_p": 0.05},
    {"repetition_penalty": 1.8, "top_p": 0.9},
]
PROMPT = [3, 7, 7, 20]
VOCABULARY_SIZES = [1, 37, 70_001]
WITH_BAD_LOGITS = [{"temperature": 0}, {}, {"top_p": 0.5}, {"top_k": 1}, {"min_p": 0.5}]


def choices(form, logits, states):
    if form == "triton":
        draws = sample(choose_ops(FAST, 16).sample, logits.to(FAST.device), states, range(len(states)))
        torch.cuda.synchronize()
    else:
        op = choose_ops(NATIVE, 16).sample if form == "native" else sampling.sample
        draws = sample(op, logits, states, range(len(states)))
    return list(draws)


def drawn(*arguments):
    return [token for token, _ in choices(*arguments)]


def state(seed=0, written=(), **options):
    return SamplingState(TextParams(**options), (seed, 0), PROMPT, list(written))


def noise(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def exact(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, repetition_penalty=1.0):
    """transformers' distribution."""
    warpers = [RepetitionPenaltyLogitsProcessor(repetition_penalty), TemperatureLogitsWarper(float(temperature))]
    warpers.append(TopKLogitsWarper(top_k or len(logits)))
    if top_p < 1:
        warpers.append(TopPLogitsWarper(top_p))
    warpers.append(MinPLogitsWarper(min_p))
    scores = logits[None].clone()
    for warper in warpers:
        scores = warper(torch.tensor([PROMPT]), scores)
    return scores[0].softmax(0)


@given(
    st.integers(0, 99), st.sampled_from([1, 5, 300]), st.sampled_from([0.01, 0.5, 0.9, 1.0]), st.sampled_from([0, 0.2])
)
def test_the_filters_keep_what_transformers_keeps(seed, top_k, top_p, min_p):
    logits = 3 * noise(1, 200, seed=seed)
    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    found = []

    def note_weights(logits, rules):
        found.append(sampling.weights(logits, rules)[0])
        return logits.argmax(1)

    sample(note_weights, logits, [state(**filters)], [0])
    torch.testing.assert_close(found[0] / found[0].sum(), exact(logits[0], **filters))


def misfit(tokens, probabilities):
    """Pearson's statistic, in its standard deviations."""
    counts = torch.tensor(tokens).bincount(minlength=len(probabilities))
    possible = probabilities > 0
    assert not counts[~possible].any()
    expected = probabilities[possible] * len(tokens)
    freedom = int(possible.sum()) - 1
    return (float(((counts[possible] - expected) ** 2 / expected).sum()) - freedom) / (2 * freedom) ** 0.5


@pytest.mark.parametrize("options", FILTERS, ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_frequencies_fit_the_exact_distribution(form, options):
    logits = noise(40)
    count = 20_000
    logits[11] = -torch.inf
    tokens = drawn(form, logits.expand(count, 40), [state(seed, **options) for seed in range(count)])
    assert misfit(tokens, exact(logits, **options)) < 4
    tilted = exact(logits, **options) ** 1.25
    assert misfit(tokens, tilted / tilted.sum()) > 4, "this test could not tell a temperature that is a fifth off"


def test_one_seeds_draws_fit_from_place_to_place_and_are_independent():
    logits = noise(6)
    states = [state() for _ in range(20_000)]
    for place, each in enumerate(states):
        each.written = range(place)
    tokens = np.array(drawn("native", logits.expand(len(states), 6), states))
    probabilities = logits.softmax(0)
    assert misfit(6 * tokens[::2] + tokens[1::2], probabilities.outer(probabilities).flatten()) < 4


def test_the_rare_tokens_of_a_large_vocabulary_get_their_share():
    logits = torch.zeros(50_000)
    logits[0] = np.log(9 * 49_999)
    tokens = np.array(drawn("native", logits.expand(6000, -1), [state(seed) for seed in range(6000)]))
    assert misfit(np.ceil(tokens / 10_000).astype(int), torch.tensor([0.9, *[0.02] * 5])) < 4


@pytest.mark.parametrize("size", VOCABULARY_SIZES)
@pytest.mark.parametrize("form", FORMS[1:])
def test_the_kernel_draws_the_plain_forms_tokens_alone_and_in_a_batch(form, size):
    mixed = [*FILTERS[:6], {"temperature": 0}, {"top_p": 1e-9}] * (1 if size > 1000 else 8)
    logits = (3 * noise(len(mixed), size)).bfloat16().float()  # with ties
    states = [state(seed, **options) for seed, options in enumerate(mixed)]
    expected = drawn("torch", logits, states)
    assert drawn(form, logits, states) == expected
    assert drawn(form, logits[3:4], states[3:4]) == expected[3:4]


@pytest.mark.parametrize("form", FORMS)
def test_top_p_0_gives_the_likeliest_token_and_the_first_of_a_tie(form):
    logits = noise(16, 37)
    logits[8:, [5, 30]] = 9
    states = [state(seed, top_p=0, temperature=2) for seed in range(16)]
    assert drawn(form, logits, states) == logits[:8].argmax(1).tolist() + [5] * 8


@pytest.mark.parametrize(
    ("penalty", "expected"),
    [({}, 0), ({"presence_penalty": 0.6}, 0), ({"frequency_penalty": 0.6}, 1), ({"presence_penalty": 1.1}, 1)],
)
def test_presence_counts_a_written_token_once_and_frequency_each_time(penalty, expected):
    draw = SamplingState(TextParams(temperature=0, **penalty), (0, 0), [1, 1], [0, 0])
    assert drawn("torch", torch.tensor([[2.0, 1.0]]), [draw]) == [expected]


@settings(max_examples=50)
@given(st.lists(st.lists(st.integers(0, 7), min_size=1, max_size=5), min_size=6, max_size=6), st.integers(0, 99))
def test_a_token_that_is_only_on_the_device_counts_as_written(histories, seed):
    options = [{"repetition_penalty": 3}, {"presence_penalty": 1}, {}, {"frequency_penalty": -1, "top_k": 4}]
    options += [{"min_tokens": 3, "frequency_penalty": 2}, {"repetition_penalty": 0.5}]
    logits = noise(6, 21, seed=seed)
    pending = np.array([0, 1, 2, 3, 4])
    seen = []

    def note(logits, rules):
        seen.append((logits, *rules[:3]))
        return logits.argmax(1)

    def states(cut):
        made = [
            state(seed, each[: len(each) - (cut and at in pending)], **options[at]) for at, each in enumerate(histories)
        ]
        return [replace(each, ends=[5]) for each in made]

    sample(note, logits, states(False), range(6))
    sample(note, logits, states(True), range(6), Latest(pending, torch.tensor([histories[at][-1] for at in pending])))
    torch.testing.assert_close(*seen, atol=0, rtol=0)


def test_log_probabilities_are_the_models_own_with_their_ranks():
    logits = torch.tensor([[0.0, 3.0, 3.0, 1.0]] * 3)
    params = TextParams(temperature=0, presence_penalty=2, frequency_penalty=2)
    scores = logits[0].log_softmax(0).tolist()
    states = [SamplingState(params, (0,), [], [1, 2], logprobs=asked) for asked in (0, None, 3)]
    (_, own), (_, none), (token, (chosen, *likeliest)) = choices("torch", logits, states)
    assert (token, own, none, chosen) == (3, [(3, scores[3], 3)], None, (3, scores[3], 3))
    assert sorted(likeliest) == [(1, scores[1], 1), (2, scores[2], 1), (3, scores[3], 3)]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", WITH_BAD_LOGITS)
@pytest.mark.parametrize("form", FORMS)
def test_logits_that_are_not_finite_give_no_token(form, bad, options):
    logits = torch.tensor([[1.0, bad, 0.0], [0.0, 99.0, 0.0], [-torch.inf] * 3])
    assert drawn(form, logits, [state(**options)] * 3) == [-1, 1, -1]
