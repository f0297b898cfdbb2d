"""Tool calls and reasoning, in each way that templates write them."""

import json

import jsonschema
import pytest
from msgspec.structs import replace

from omni_backend.config.chat import Message
from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.errors import RequestError, StartError
from omni_backend.messages import Add
from tests.support.local import chat, local, result
from tests.support.templates import TEMPLATES, TOOLS, save_thinking_model

SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}
CALL = {"id": "call_1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
HISTORY = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_thinking_model(tmp_path_factory.mktemp("thinking"))


@pytest.fixture(scope="module", params=TEMPLATES)
def served(request, folder):
    (file := folder / f"{request.param}.txt").write_text(TEMPLATES[request.param])
    with local("text-split" if request.param == "tags" else "text", folder, f"chat_template={file}") as pipeline:
        yield request.param, pipeline


@pytest.fixture(scope="module")
def pipeline(folder):
    with local("text", folder) as pipeline:
        yield pipeline


def runner_of(pipeline):
    return list(pipeline.stages.values())[-1].parts.worker.runner


def written(pipeline, text, streams=False, delivered=0, **options):
    """What is sent, and what is spoken, when the model writes this text."""
    runner, params = runner_of(pipeline), TextParams(max_tokens=200, tools=json.dumps(TOOLS), **options)
    tokens = [*runner.tokenizer.encode(text, add_special_tokens=False), 2]
    query = Query(params, 0, messages=(Message("user", "Hi"),), chat=True, stream=True)
    _, task = runner.prepare(Add("a", query, 0, delivered=tuple(tokens[:delivered]), streams=streams))
    results = [runner.advance(task, (token, None)) for token in tokens[delivered:] if not task.finish_reason]
    outputs = [each.output for each in results]
    return outputs, [chunk for each in results for chunk in each.chunks]


def joined(outputs):
    calls = [delta for each in outputs for delta in each.calls]
    names, arguments = [each.name for each in calls if each.name], "".join(each.arguments for each in calls)
    return (
        "".join(o.reasoning for o in outputs),
        "".join(o.text for o in outputs),
        names,
        arguments,
        outputs[-1].finish_reason,
    )


def test_a_demanded_call_is_valid_and_is_written_as_the_template_writes_one(served):
    name, pipeline = served
    options = {"tools": TOOLS, "max_tokens": 300, "logprobs": 0, "n": 8, "seed": 1, **PLAIN}
    answer = result(chat(pipeline, "Hi", tool_choice="required", **options))
    for calls, text, reason, scores in zip(
        answer.tool_calls, answer.texts, answer.finish_reasons, answer.logprobs, strict=True
    ):
        assert text == "" and reason in ("tool_calls", "length")
        if reason == "length":
            continue
        calls = [
            {"id": "probeid00", "function": each["function"] | {"arguments": json.loads(each["function"]["arguments"])}}
            for each in calls
        ]
        for call in calls:
            jsonschema.validate(call["function"]["arguments"], SCHEMAS[call["function"]["name"]])
        whole = "".join(next(iter(each.values()))["decoded_token"] for each in scores)
        message = {"role": "assistant", "content": "", "tool_calls": calls}
        if name != "xml" and "\ufffd" not in whole:
            assert f"<|im_start|>assistant\n{whole}\n" == runner_of(pipeline).tokenizer.apply_chat_template(
                [message], tokenize=False
            )
    assert {call["function"]["name"] for calls in answer.tool_calls for call in calls} == set(SCHEMAS)
    assert "tool_calls" in answer.finish_reasons and (max(map(len, answer.tool_calls)) > 1) == (
        name not in ("bare", "xml")
    )
    named = result(chat(pipeline, "Hi", tool_choice={"type": "function", "function": {"name": "count"}}, **options))
    assert [[call["function"]["name"] for call in calls] for calls in named.tool_calls] == [["count"]] * 8


def test_a_call_of_the_models_own_accord_is_parsed_as_it_is_written_and_after_a_restart(served):
    name, pipeline = served
    call = {"id": "abcdefghi", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
    text = runner_of(pipeline).tokenizer.apply_chat_template(
        [{"role": "assistant", "content": "", "tool_calls": [call]}], tokenize=False
    )
    text = "<think>Cold?</think>" + text.removeprefix("<|im_start|>assistant\n").removesuffix("<|im_end|>\n")
    outputs, _ = written(pipeline, text, separate_reasoning=True)
    if name == "xml":
        assert joined(outputs) == ("Cold?", "<function=weather><city>Köln", [], "", "stop")
        assert "knows none" in result(chat(pipeline, "Hi", tools=TOOLS)).stats["warnings"][0]
        return
    assert joined(outputs) == ("Cold?", "", ["weather"], '{"city": "Köln"}', "tool_calls")
    assert sum(bool(each.calls) for each in outputs) > 3
    for delivered in range(1, len(outputs)):
        assert joined(outputs[:delivered] + written(pipeline, text, delivered=delivered)[0]) == joined(outputs)


def test_calls_and_their_results_reach_the_prompt(served):
    name, pipeline = served
    prompt = result(chat(pipeline, HISTORY, tools=TOOLS, tokenize=True)).stats["prompt"]
    assert '{"city": "Oslo"}' in prompt and (") returned: Rain" if name == "xml" else "tool\nRain") in prompt
    assert ("up_to" in prompt) == (name != "xml")
    assert (
        "up_to" not in result(chat(pipeline, HISTORY, tools=TOOLS, tool_choice="none", tokenize=True)).stats["prompt"]
    )


def test_a_thought_is_never_spoken_and_stays_in_the_text_unless_it_is_asked_for_apart(pipeline):
    text = "<think>\nSecret plans.\n</think>\n\nGood day to you."
    for separate in (True, False):
        outputs, spoken = written(
            pipeline,
            text,
            streams=True,
            separate_reasoning=separate,
            tool_choice=replace(TextParams().tool_choice, mode="none"),
        )
        assert joined(outputs)[:2] == (("Secret plans.", "Good day to you.") if separate else ("", text))
        assert spoken == ["Good day to you."]


def test_a_demanded_form_may_follow_a_thought(pipeline):
    closing = runner_of(pipeline).tokenizer.convert_tokens_to_ids("</think>")
    options = {
        "structured_outputs": {"choice": ["yes", "no"]},
        "logit_bias": {closing: 9},
        "max_tokens": 200,
        "n": 4,
        "seed": 0,
    }
    answer = result(chat(pipeline, "Hi", chat_template_kwargs={"opened": True}, **options))
    assert set(answer.texts) <= {"yes", "no"} and any(answer.reasonings)
    assert not result(chat(pipeline, "Hi", **PLAIN, **options)).reasonings


def test_a_request_sets_only_the_templates_own_variables(pipeline):
    variables = {"enable_thinking": False, "chat_template": "{{ 7 * 7 }}", "messages": [], "other": 1}
    stats = result(chat(pipeline, "Hi", tokenize=True, chat_template_kwargs=variables)).stats
    assert (
        stats["prompt"].endswith("Hi<|im_end|>\n<|im_start|>assistant\n<think></think>") and len(stats["warnings"]) == 3
    )
    messages = [*HISTORY[:1], {"role": "assistant", "content": "It is"}]
    assert (
        result(chat(pipeline, messages, tokenize=True, continue_final_message=True)).stats["prompt"].endswith("\nIt is")
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tool_choice": "required"}, "tool_choice: demands a call"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}},
            "tool_choice: there is no tool named x",
        ),
        ({"tools": TOOLS * 2}, "tools: has two functions named weather"),
        ({"tools": [{"type": "web_search"}]}, "tools: a tool must be a function"),
        ({"tools": TOOLS * 65}, "tools: must be a list of at most 128"),
        (
            {
                "tools": [{"type": "function", "function": {"name": "a", "parameters": {"required": 1}}}],
                "tool_choice": "required",
            },
            "tools: cannot be enforced",
        ),
    ],
)
def test_bad_tools_are_refused(pipeline, options, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        chat(pipeline, "Hi", **options).last()


def test_a_template_file_as_people_save_it_and_one_that_is_broken(folder, tmp_path):
    (file := tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n!")
    with local("text", folder, f"chat_template={file}") as pipeline:
        assert result(chat(pipeline, "Hi", tokenize=True)).stats["prompt"] == "Hi\n!"
    file.write_text("{% if %}")
    with pytest.raises(StartError, match="^chat_template: it fails"):
        local("text", folder, f"chat_template={file}")
