"""gpt-oss against transformers, on prompts that are longer than its window."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Mxfp4Config

from tests.support.gpt_oss import save_random_gpt_oss, save_random_mxfp4_gpt_oss
from tests.support.local import greedy, local, result, tokens
from tests.support.parity import assert_text_equals_transformers, split_cases
from tests.support.text import Reference, words

CASES = split_cases(
    in_ci=["tensor=2"], long=["expert=2", "sequence=2", "pipeline=2", "tensor=2 expert=2", "tensor=2 sequence=2"]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small_vocabulary):
    return save_random_gpt_oss(tmp_path_factory.mktemp("gpt_oss"), small_vocabulary)


@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_text_equals_transformers(folder, kind, settings):
    assert_text_equals_transformers(folder, kind, settings)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_a_checkpoint_in_mxfp4_equals_transformers_dequantized_one(tmp_path, small_vocabulary, ranks):
    folder = save_random_mxfp4_gpt_oss(tmp_path / "mxfp4", small_vocabulary)
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=Mxfp4Config(dequantize=True)
    )
    reference = Reference(save_random_gpt_oss(tmp_path / "plain", small_vocabulary, intermediate_size=96))
    reference.model.load_state_dict(model.state_dict())
    with local("text", folder, f"stages.ar.pipeline_parallel_size={ranks}") as pipeline:
        assert tokens(greedy(pipeline, words(20), 12)) == reference.greedy(words(20), 12)


def test_experts_in_int8_keep_their_biases(folder):
    def logprobs(*settings):
        with local("text", folder, *settings) as pipeline:
            entries = result(greedy(pipeline, words(30), 1, prompt_logprobs=0)).prompt_logprobs
        return torch.tensor([score["logprob"] for entry in entries[1:] for score in entry.values()])

    assert 0 < (logprobs("quantization=int8") - logprobs()).abs().median() < 0.1
