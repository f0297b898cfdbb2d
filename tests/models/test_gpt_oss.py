"""gpt-oss against transformers, on prompts that are longer than its window, and its channels in a chat."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Mxfp4Config

from tests.support.gpt_oss import save_random_gpt_oss, save_random_mxfp4_gpt_oss
from tests.support.local import chat, greedy, local, result, tokens
from tests.support.parity import assert_text_equals_transformers, split_cases
from tests.support.text import Reference, words

CASES = split_cases(
    in_ci=["tensor=2"], long=["expert=2", "sequence=2", "pipeline=2", "tensor=2 expert=2", "tensor=2 sequence=2"]
)
SPECIAL_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
TEMPLATE = """{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' -}}
<|message|>{{ m.content }}<|end|>{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""
ANSWER = ["<|channel|>", "final", "<|message|>", "Paris"]
REASONING = ["<|channel|>", "analysis", "<|message|>", "Hmm", "<|end|>", "<|start|>", "assistant"]
END_OF_ANSWER = 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory, small_vocabulary):
    return save_random_gpt_oss(tmp_path_factory.mktemp("gpt_oss"), small_vocabulary)


@pytest.fixture(scope="module")
def harmony(tmp_path_factory, small_vocabulary):
    """Serves a model whose tokenizer has the harmony format's tokens."""
    vocabulary = tmp_path_factory.mktemp("harmony_tokens")
    tokenizer = AutoTokenizer.from_pretrained(small_vocabulary)
    tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
    tokenizer.add_tokens(["assistant", "analysis", "final", "Hmm", "Paris"])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(vocabulary)
    with local("text", save_random_gpt_oss(tmp_path_factory.mktemp("harmony"), vocabulary)) as pipeline:
        yield pipeline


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


@pytest.mark.parametrize(
    ("script", "reasoning", "text"),
    [(REASONING + ANSWER, "Hmm", "Paris"), (ANSWER, "", "Paris"), (["<"], "", "<"), (ANSWER[:1], "", "")],
    ids=["reasons", "does not", "starts like the header", "ends in the header"],
)
def test_a_chats_answer_is_the_final_channel_alone(harmony, monkeypatch, script, reasoning, text):
    """A random model would never keep to the format, so its logits are replaced by those of a script."""
    runner = harmony.stages["ar"].parts.worker.runner
    upcoming = iter(runner.tokenizer.convert_tokens_to_ids(script))

    def scripted_logits(hidden):
        return torch.eye(runner.size)[[next(upcoming, END_OF_ANSWER)]]

    monkeypatch.setattr(runner.spec.model_runner.model, "compute_logits", scripted_logits)
    answer = result(chat(harmony, "Where?", temperature=0, max_tokens=20))
    assert answer.text == text
    assert "".join(answer.reasonings) == reasoning


def test_an_answer_of_a_demanded_form_starts_in_the_final_channel(harmony):
    form = {"structured_outputs": json.dumps({"choice": ["yes", "no"]})}
    prompt = result(chat(harmony, "Well?", tokenize=True, **form)).stats["prompt"]
    assert prompt.endswith("<|end|><|start|>assistant<|channel|>final<|message|>")
    assert result(chat(harmony, "Well?", max_tokens=8, **form)).text in ("yes", "no")
