"""Answers of a demanded form. The model is random, so only the grammar keeps them right."""

import json
import re

import pytest

from omni_backend.errors import RequestError
from tests.support.local import assert_nothing_leaks, chat, greedy, local, result, tokens
from tests.support.schemas import closed_form
from tests.support.text import Reference, save_random_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture(scope="module")
def pipeline(folder):
    with local("text", folder) as pipeline:
        yield pipeline


def answers(pipeline, seeds):
    asked = [pipeline.submit(f"Form {seed}:", seed=seed, max_tokens=250, **closed_form(seed)[0]) for seed in seeds]
    found = list(map(result, asked))
    for seed, answer in zip(seeds, found, strict=True):
        assert answer.finish_reasons == ["stop"]
        closed_form(seed)[1](answer.text)
    return [answer.text for answer in found]


@pytest.mark.parametrize("kind", ["text", "text-split"])
def test_every_answer_is_valid_and_ends_and_is_the_same_under_preemption(folder, pipeline, kind):
    settings = ["kv_cache_memory_bytes=132KiB", "max_model_len=256", "block_size=2"]
    # The first stage waits for all requests, or each might end before the next one's grammar is compiled.
    first = "ar" if kind == "text" else "prefill"
    settings += [f"stages.{first}.max_num_seqs=60", f"stages.{first}.admission_wait_ms=10000"]
    if kind == "text-split":  # The decode stage compiles the grammars, so it must wait for its batch too.
        settings.append("stages.decode.admission_wait_ms=3000")
    with local(kind, folder, *settings) as cramped:
        assert answers(cramped, range(60)) == answers(pipeline, range(60))
        assert list(cramped.stages.values())[-1].totals["omni_preemptions_total"]
        assert_nothing_leaks(cramped)


def test_steps_that_are_launched_behind_each_other_have_the_same_masks_and_spare_the_neighbours(folder, pipeline):
    with local("text", folder) as behind:
        behind.stages["ar"].parts.worker._stream.asynchronous = True  # as on a GPU
        neighbour = greedy(behind, "Once", 30)
        assert answers(behind, range(20)) == answers(pipeline, range(20))
        assert tokens(neighbour) == Reference(folder).greedy("Once", 30)


def test_json_mode_and_grammars(pipeline):
    closing = pipeline.stages["ar"].parts.worker.runner.tokenizer.convert_tokens_to_ids(['"', "}", '"}'])
    options = {"logit_bias": dict.fromkeys(closing, 12), "max_tokens": 300, "n": 4, "seed": 0}
    answer = result(chat(pipeline, "Hi", response_format={"type": "json_object"}, **options))
    finished = [text for text, reason in zip(answer.texts, answer.finish_reasons, strict=True) if reason == "stop"]
    assert finished and all(isinstance(json.loads(text), dict) for text in finished)
    for grammar in ('root ::= "a" [0-9] ("+" [0-9])?', 'start: "a" D ("+" D)?\nD: /[0-9]/'):
        assert re.fullmatch(r"a\d(\+\d)?", result(chat(pipeline, "Hi", structured_outputs={"grammar": grammar})).text)


def test_the_grammar_decides_where_an_answer_ends(pipeline):
    answer = result(chat(pipeline, "Hi", structured_outputs={"choice": ["a"]}, min_tokens=9, ignore_eos=True))
    assert (answer.text, answer.finish_reasons) == ("a", ["stop"]) and answer.stats["warnings"][0].startswith(
        "min_tokens"
    )
    free = {"type": "array", "maxItems": 0, "x-guidance": {"whitespace_flexible": True}}
    assert result(chat(pipeline, "Hi", structured_outputs={"json": free}, logit_bias={216: 100, 198: 100})).text == "[]"


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "cannot be enforced: .*uniqueItems"),
        ({"json": {"$ref": "http://127.0.0.1:1/schema"}}, "cannot be enforced"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json": json.loads('{"items": ' * 70 + "{}" + "}" * 70)}, "is nested more than 64 deep"),
        ({"json": {"const": "x" * 200_000}}, "has 200.* bytes, and the limit is 131072"),
        ({"json": "{"}, "is not valid JSON"),
        ({"regex": "(a"}, "cannot be enforced"),
        ({"regex": "a{1000}{1000}{1000}(?=b)"}, "cannot be enforced"),
        ({"grammar": "root ::= ("}, "is not a grammar"),
        ({"choice": []}, "must have exactly one"),
        ({"regex": "a", "choice": ["a"]}, "must have exactly one"),
        ({"structural_tag": "a"}, "'structural_tag' is not supported"),
    ],
    ids=range(12),
)
def test_a_form_that_cannot_be_kept_is_refused(pipeline, form, message):
    with pytest.raises(RequestError, match=f"^structured_outputs: {message}"):
        chat(pipeline, "Hi", structured_outputs=form).last()
