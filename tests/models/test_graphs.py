"""Pipelines in which one of our models takes another's output."""

import base64
import io
import json

import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoTokenizer

from omni_backend.config.settings import DEFAULT_MODEL
from omni_backend.errors import RequestError
from tests.support.local import assert_nothing_leaks, chat, local

RELAY = """stages:
  draft: {role: generate, prompt: "Name a fruit that is {text}.", default_sampling_params: {max_tokens: 12}}
  polish: {role: generate, prompt: "Repeat this: {text}"}
  index: {role: embed, inputs: {text: draft.text}}
outputs: {text_output: polish.text, draft: draft.text, vector: index.embedding}
"""
GREEDY = {"temperature": 0, "stages": {"polish": {"max_tokens": 10}}}


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    file = tmp_path_factory.mktemp("graphs") / "relay.yaml"
    file.write_text(RELAY)
    with local(str(file)) as pipeline:
        yield pipeline
        assert_nothing_leaks(pipeline)


@pytest.fixture(scope="module")
def answer_of():
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)

    def answer_of(history, text, max_tokens):
        messages = [*history, {"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        return tokenizer.decode(tokens, skip_special_tokens=True)

    return answer_of


@pytest.mark.parametrize("history", [[], [{"role": "system", "content": "Answer in French."}]], ids=["alone", "chat"])
def test_a_prompt_is_the_users_last_message_and_braces_in_a_text_stay_text(relay, answer_of, history):
    response = chat(relay, [*history, {"role": "user", "content": "{yellow}"}], **GREEDY).last()
    draft = response["draft"][0].decode()
    assert draft == answer_of(history, "Name a fruit that is {yellow}.", 12)
    assert response["text_output"][0].decode() == answer_of(history, f"Repeat this: {draft}", 10)
    assert response["vector"].shape == (1, 384)


def test_only_the_last_models_text_is_streamed(relay):
    whole = relay.submit("red", **GREEDY).last()
    responses = list(relay.submit("red", stream=True, **GREEDY))
    assert len(responses) > 1
    assert b"".join(response["text_output"][0] for response in responses) == whole["text_output"][0]
    assert ["draft" in response for response in responses] == [False] * (len(responses) - 1) + [True]


def test_an_earlier_models_error_names_its_stage(relay):
    with pytest.raises(RequestError, match=r"in stage draft"):
        relay.submit("red", stages={"draft": {"logit_bias": {"999999": 1}}}).last()


def test_a_language_model_leaves_out_an_image_that_another_stage_takes(tmp_path, omnigen_folder):
    (tmp_path / "p.yaml").write_text(
        f"model: {omnigen_folder}\nstages: {{rewrite: {{role: generate}}, ar: {{role: prefill}}, d: {{role: denoise}}}}"
    )
    file = io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(file, "png")
    with local(str(tmp_path / "p.yaml")) as pipeline:
        options = {"height": 32, "width": 32, "num_inference_steps": 1, "max_tokens": 4, "place_images": True}
        response = pipeline.submit("make it blue", [base64.b64encode(file.getvalue())], **options).last()
    stats = json.loads(response["stats"][0])
    assert "image: was left out, since this model reads only text (in stage rewrite)" in stats["warnings"]
    assert stats["tokens"]["input_images"] > 0
