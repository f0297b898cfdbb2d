"""Tool calls and reasoning in the formats that are not plain JSON: tags, Gemma's, Python's, and gpt-oss's channels."""

import json
from contextlib import ExitStack
from typing import NamedTuple

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from omni_backend.config.chat import Message
from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.config.structured import structured_outputs, tool_choice
from omni_backend.messages import Add
from omni_backend.text.chat_template import ChatTemplate
from omni_backend.text.control_tokens import ControlTokens
from tests.support.call_formats import END_OF_TURN, TEMPLATES, save_model
from tests.support.local import chat, local, result

EDIT = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "line": {"type": "integer", "minimum": 1, "maximum": 99},
        "dry": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "mode": {"$ref": "#/$defs/Mode"},
        "code": {"type": "string", "pattern": "^[a-c]{2}</parameter>$"},
        "spans": {"type": "array", "items": {"$ref": "#/$defs/Span"}, "maxItems": 2},
    },
    "required": ["line"],
    "additionalProperties": False,
    "$defs": {
        "Mode": {"enum": ["add", "7", "Köln"]},
        "Span": {"type": "object", "properties": {"tag": {"enum": ["a}", 'b"']}}, "additionalProperties": False},
    },
}
EITHER = {"anyOf": [{"const": {"a": 1}}, {"const": {"b": "x"}}]}  # not a list of parameters
SCHEMAS = {"edit": EDIT, "either": EITHER, "now": {"type": "object", "properties": {}, "additionalProperties": False}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]
STRICT_TOOLS = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}, *TOOLS[1:]]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"


class Answer(NamedTuple):
    reasoning: str
    text: str
    calls: list
    finish_reason: str


@pytest.fixture(scope="module")
def pipelines(tmp_path_factory, small_vocabulary):
    with ExitStack() as stack:
        folders = {name: save_model(tmp_path_factory.mktemp(name), name, small_vocabulary) for name in TEMPLATES}
        yield {name: stack.enter_context(local("text", folder)) for name, folder in folders.items()}


def runner_of(pipeline):
    return pipeline.stages["ar"].parts.worker.runner


def begin(runner, tools=TOOLS, **options):
    params = TextParams(max_tokens=1000, tools=json.dumps(tools) if tools else "", **options)
    _, task = runner.prepare(Add("a", Query(params, 0, messages=(Message("user", "Hi"),), chat=True, stream=True), 0))
    return task


def outputs_for(pipeline, text, **options):
    """Returns what is sent when the model writes this text, and then ends its turn."""
    runner = runner_of(pipeline)
    task = begin(runner, **options)
    tokens = runner.tokenizer.encode(text + END_OF_TURN, add_special_tokens=False)
    return [runner.advance(task, (token, None)).output for token in tokens if not task.finish_reason]


def read(pipeline, text, **options):
    outputs = outputs_for(pipeline, text, **options)
    calls = {}
    for delta in (delta for output in outputs for delta in output.calls):
        name, arguments = calls.get(delta.index, (delta.name, ""))
        calls[delta.index] = name, arguments + delta.arguments
    finish_reason = outputs[-1].finish_reason
    if finish_reason == "tool_calls":
        calls = {index: (name, json.loads(arguments)) for index, (name, arguments) in calls.items()}
    reasoning = "".join(output.reasoning for output in outputs)
    return Answer(reasoning, "".join(output.text for output in outputs), list(calls.values()), finish_reason)


def as_the_template_writes(pipeline, calls):
    tokenizer = runner_of(pipeline).tokenizer
    tool_calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    turn = tokenizer.apply_chat_template(
        [{"role": "assistant", "content": "", "tool_calls": tool_calls}], tokenize=False
    )
    turn = turn.removeprefix("<|im_start|>assistant\n").removeprefix("<|start|>assistant")
    return turn.removesuffix("\n").removesuffix(END_OF_TURN)


def is_allowed(pipeline, text, **options):
    """Tells whether the request's grammar lets the model write this text, and then end its turn."""
    runner = runner_of(pipeline)
    guide = begin(runner, **options).guide
    tokens = runner.tokenizer.encode(text + END_OF_TURN, add_special_tokens=False)
    masks = (guide.expect(tokens[:at]).result() for at in range(len(tokens)))
    return all(mask[token // 8] & (1 << token % 8) for mask, token in zip(masks, tokens, strict=True))


STRINGS = st.lists(st.sampled_from([*"a7 \n\"'\\{}[](),:=<>é", "</param", "true", "<|"]), max_size=6).map("".join)
EDITS = st.fixed_dictionaries(
    {"line": st.integers(1, 99)},
    optional={
        "text": STRINGS,
        "dry": st.booleans(),
        "note": st.none() | STRINGS,
        "mode": st.sampled_from(["add", "7"]),
        "spans": st.lists(st.dictionaries(st.just("tag"), STRINGS), max_size=2),
    },
)


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=40)
@given(calls=st.lists(st.tuples(st.just("edit"), EDITS) | st.just(("now", {})), min_size=1, max_size=3))
def test_the_calls_that_a_template_writes_are_read_back(pipelines, name, calls):
    calls = calls[:1] if name == "harmony" else calls
    text = as_the_template_writes(pipelines[name], calls)
    assert read(pipelines[name], text) == Answer("", "", calls, "tool_calls")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_long_string_is_sent_as_it_is_written_and_a_call_that_is_cut_off_says_so(pipelines, name):
    text = as_the_template_writes(pipelines[name], [("edit", {"text": "a b c d e f g h i j k l STOP"})])
    outputs = outputs_for(pipelines[name], text.partition("STOP")[0])
    assert sum(bool(output.calls) for output in outputs) > 10
    assert outputs[-1].finish_reason == "length"


XML = "<tool_call>\n<function=edit>\n%s\n</function>\n</tool_call>"
COMMENTARY = "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>"
LINE = [("edit", {"line": 1})]
AS_MODELS_WRITE = {
    "text before tags": (
        "qwen3_coder",
        "<think>\nHm.\n</think>\n\nI will.\n\n" + XML % "<parameter=line>1</parameter>",
        ("Hm.", "I will.", LINE),
    ),
    "Python's constants in tags": (
        "qwen3_coder",
        XML % "<parameter=dry>\nTrue\n</parameter>\n<parameter=spans>\n[{'tag': None}]\n</parameter>",
        ("", "", [("edit", {"dry": True, "spans": [{"tag": None}]})]),
    ),
    "values that fit no type": (
        "qwen3_coder",
        XML % "<parameter=line>\nNaN\n</parameter>\n<parameter=x>\n[1]\n</parameter>\n<parameter=y>\n07\n</parameter>",
        ("", "", [("edit", {"line": "NaN", "x": [1], "y": "07"})]),
    ),
    "JSON in place of tags": ("qwen3_coder", XML % '{"line": 1}', ("", "", LINE)),
    "Gemma's thought": (
        "gemma4",
        "<|channel>thought\nHm.\n<channel|><|tool_call>call:edit{line:1}<tool_call|><|tool_response>not read",
        ("Hm.", "", LINE),
    ),
    "Python's notation": (
        "python",
        r"[edit(text='it\'s \x41\d', dry=False, spans=({'tag': None},), line=-1.5e3,)]",
        ("", "", [("edit", {"text": "it's A\\d", "dry": False, "spans": [{"tag": None}], "line": -1500})]),
    ),
    "a list that is no call": ("python", "[edit(1), see]", ("", "[edit(1), see]", [])),
    "Llama 4's tags": (
        "llama4",
        '<|python_start|>{"name": "edit", "parameters": {"line": 1}}<|python_end|>',
        ("", "", LINE),
    ),
    "a recipient after the channel": (
        "harmony",
        ANALYSIS + COMMENTARY % "edit" + '{"line": 1}<|call|>not read',
        ("Hm.", "", LINE),
    ),
    "a preamble": (
        "harmony",
        "<|channel|>commentary<|message|>I will.<|end|><|start|>assistant"
        + COMMENTARY % "edit"
        + '{"line": 1}<|call|>',
        ("", "I will.", LINE),
    ),
    "a call in the channel analysis": (
        "harmony",
        '<|channel|>analysis to=functions.edit code<|message|>{"line": 1}<|call|>',
        ("", "", LINE),
    ),
    "two thoughts": ("harmony", ANALYSIS + ANALYSIS + FINAL + "Yes <", ("Hm.\nHm.", "Yes <", [])),
}


@pytest.mark.parametrize("case", AS_MODELS_WRITE)
def test_what_models_write_beside_their_templates_is_read(pipelines, case):
    name, text, (reasoning, answer, calls) = AS_MODELS_WRITE[case]
    assert read(pipelines[name], text) == Answer(reasoning, answer, calls, "tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    ("name", "text", "reasoning", "answer"),
    [
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Paris", "Hm.", "Paris"),
        ("harmony", ANALYSIS + FINAL + "Paris", "Hm.", "Paris"),
        ("harmony", FINAL + "Paris", "", "Paris"),
        ("harmony", "<", "", "<"),
        ("harmony", "<|channel|>", "", ""),
    ],
    ids=["gemma", "reasons", "does not", "starts like a header", "ends in a header"],
)
def test_reasoning_in_a_channel_is_always_separated(pipelines, name, text, reasoning, answer):
    assert read(pipelines[name], text, tools=None) == Answer(reasoning, answer, [], "stop")


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_a_random_model_writes_for_a_demanded_call_is_valid(pipelines, name):
    tokenizer = runner_of(pipelines[name]).tokenizer
    # A random model would seldom end a free string or a thought, and never spell a closing tag.
    ends = ['"', '<|"|>', "</arg_value>", "</think>", "<channel|>", "<|end|>"]
    bias = {
        token: 6 for end in ends for token in tokenizer.encode(end, add_special_tokens=False) if end in tokenizer.vocab
    }
    options = {"tools": TOOLS, "max_tokens": 200, "n": 8, "seed": 1, "logit_bias": bias}
    for function, schema in SCHEMAS.items():
        choice = {"type": "function", "function": {"name": function}}
        answer = result(chat(pipelines[name], "Hi", tool_choice=choice, **options))
        assert "tool_calls" in answer.finish_reasons
        for calls, reason in zip(answer.tool_calls, answer.finish_reasons, strict=True):
            if reason != "length":
                (call,) = calls
                assert call["function"]["name"] == function
                jsonschema.validate(json.loads(call["function"]["arguments"]), schema)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm", "gemma4", "python"])
def test_a_strict_function_is_enforced_in_the_models_own_format(pipelines, name):
    pipeline = pipelines[name]

    def ended(text):
        return text.removesuffix("<|tool_response>")

    arguments = {"text": 'say "7"\n', "line": 7, "dry": True, "note": None, "mode": "7"}
    text = as_the_template_writes(pipeline, [("edit", arguments), ("either", {"any": "thing", "n": 1})])
    assert is_allowed(pipeline, ended(text), tools=STRICT_TOOLS)
    assert read(pipeline, text, tools=STRICT_TOOLS).calls[0] == ("edit", arguments)
    assert is_allowed(pipeline, "Any [words] <at> all.", tools=STRICT_TOOLS)
    for wrong in ({"line": 100}, {"text": "no line"}, {"line": 1, "mode": "other"}, {"line": 1, "other": 1}):
        assert not is_allowed(pipeline, ended(as_the_template_writes(pipeline, [("edit", wrong)])), tools=STRICT_TOOLS)


def test_a_constrained_string_between_tags_is_json_and_may_hold_the_closing_tag(pipelines):
    text = XML % '<parameter=line>\n1\n</parameter>\n<parameter=code>\n"ab</parameter>"\n</parameter>'
    assert is_allowed(pipelines["qwen3_coder"], text, tools=STRICT_TOOLS)
    answer = read(pipelines["qwen3_coder"], text, tools=STRICT_TOOLS)
    assert answer.calls == [("edit", {"line": 1, "code": "ab</parameter>"})]


def test_gpt_oss_may_reason_before_a_form_or_a_checked_call(pipelines):
    pipeline = pipelines["harmony"]
    form = {"tools": None, "structured_outputs": structured_outputs({"choice": ["yes", "no"]})}
    assert is_allowed(pipeline, ANALYSIS + FINAL + "yes", **form) and is_allowed(pipeline, FINAL + "no", **form)
    assert not is_allowed(pipeline, "yes", **form) and not is_allowed(pipeline, FINAL + "maybe", **form)
    assert read(pipeline, ANALYSIS + FINAL + "yes", **form) == Answer("Hm.", "yes", [], "stop")
    call = ANALYSIS + COMMENTARY % "edit"
    for options in ({"tools": STRICT_TOOLS}, {"tool_choice": tool_choice("required")}):
        assert is_allowed(pipeline, call + '{"line": 1}', **options)
        assert not is_allowed(pipeline, call + '{"line": 0}', **options)
    assert is_allowed(pipeline, ANALYSIS + FINAL + "Any words.", tools=STRICT_TOOLS)


def test_gpt_oss_sees_each_earlier_call_with_its_own_result(pipelines):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in ("now", "edit")]
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "edit", "content": "Edited"},
        {"role": "tool", "tool_call_id": "now", "content": "Noon"},
    ]
    prompt = result(chat(pipelines["harmony"], messages, tools=TOOLS, tokenize=True)).stats["prompt"]
    positions = [prompt.index(text) for text in ("Hm.", "functions.now", "Noon", "functions.edit", "Edited")]
    assert positions == sorted(positions)


@pytest.mark.parametrize(
    "value", ["{{ v | e }}", "{{ 'str:' if v is string else 'int:' }}{{ v }}"], ids=["escaped", "typed"]
)
def test_tags_that_would_be_misread_count_as_no_tool_support(small_vocabulary, value):
    tokenizer = AutoTokenizer.from_pretrained(small_vocabulary)
    control_tokens = ControlTokens(tokenizer)
    tokenizer.chat_template = TEMPLATES["glm"]
    assert ChatTemplate(tokenizer, control_tokens).own_format
    tokenizer.chat_template = TEMPLATES["glm"].replace("{{ v if v is string else v | tojson }}", value)
    assert ChatTemplate(tokenizer, control_tokens).own_format is None
