import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_backend.text.answer_parser import AnswerParser
from omni_backend.text.call_format import CallFormat
from omni_backend.text.call_parser import CallParser, CallSyntax
from omni_backend.text.reasoning import ReasoningFormat, ThoughtParser
from omni_backend.text.signature import Signature
from omni_backend.text.stop_strings import StopStrings

TAGGED = CallFormat(
    '<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", '}\n</tool_call>\n<tool_call>\n{"name": "'
)
BARE = CallFormat('{"name": "', '", "parameters": ', "}")
LISTED = CallFormat(
    '[TOOL_CALLS] [{"name": "', '", "arguments": ', ', "id": "probeid00"}]', ', "id": "probeid00"}, {"name": "'
)
MARKS = CallFormat("[TOOL_CALLS]", "[ARGS]", "", "[TOOL_CALLS]")
NUMBERED = CallFormat("<|call|>", ":0<|arguments|>", "", "<|call|>")
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
REVERSED = '<tool_call>\n{"arguments": %s, "name": "%s"}\n</tool_call>'
TRICKY = json.dumps({"a": {"b": '}"\\ </tool_call> {'}})
NESTED = '{"call": {"name": "add_all", "parameters": {}}}'
ADD = CALL % ("add", "{}")
FUNCTIONS = {"add": Signature({}), "add_all": Signature({})}
CUTS = st.lists(st.integers(0, 400), max_size=12)


def pushed(text, cuts, form=TAGGED, opened=False, several=True, stop=(), separates=True, before_form=False):
    """Returns the parts of each piece until the answer ends, and the reason to finish."""
    thoughts = ThoughtParser(ReasoningFormat("" if opened else "<think>", "</think>"), before_form=before_form)
    calls = CallParser(CallSyntax(form, FUNCTIONS), several=several) if separates else None
    parser = AnswerParser(thoughts, calls, StopStrings(stop), separates=separates)
    bounds = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    parts = []
    for at in range(len(cuts) + 1):
        last = at == len(cuts)
        parts.append(parser.push(text[bounds[at] : bounds[at + 1]], last))
        if reason := parser.finish_reason("stop" if last else None):
            return parts, reason


def parse(text, cuts, **options):
    parts, _ = pushed(text, cuts, **options)
    calls = []
    for delta in (delta for part in parts for delta in part.calls):
        if delta.name:
            calls.append((delta.name, ""))
        name, arguments = calls[delta.index]
        calls[delta.index] = name, arguments + delta.arguments
    return "".join(part.reasoning for part in parts), "".join(part.shown for part in parts), calls


CASES = [
    ("Just <b>text</b> \n", {}, ("", "Just <b>text</b> \n", [])),
    ("\n<think>\n1 < 2\n\nso.\n</think>\n\nYes.", {}, ("1 < 2\n\nso.", "Yes.", [])),
    ("hm\n</think>\nNo <think>", {"opened": True}, ("hm", "No <think>", [])),
    ("<think>cut </thi", {}, ("cut </thi", "", [])),
    ("<thin", {}, ("", "<thin", [])),
    ("Sure.\n" + CALL % ("add_all", TRICKY), {}, ("", "Sure.", [("add_all", TRICKY)])),
    (
        f"{CALL % ('add', '{}')}\n{CALL % ('add_all', TRICKY)}\nDone",
        {},
        ("", "Done", [("add", "{}"), ("add_all", TRICKY)]),
    ),
    (f"{CALL % ('add', '{}')}\n{CALL % ('add', TRICKY)}", {"several": False}, ("", "", [("add", "{}")])),
    ('<tool_call>{"name":"add","arguments":{"a": [1', {}, ("", "", [("add", '{"a": [1')])),
    (CALL % ("unknown", "{}"), {}, ("", CALL % ("unknown", "{}"), [])),
    ('{"name": "add", "parameters": {"a": 1}}', {"form": BARE}, ("", "", [("add", '{"a": 1}')])),
    ('{"name": "Ada"}', {"form": BARE}, ("", '{"name": "Ada"}', [])),
    ('As {"name": "add", "parameters": {}}', {"form": BARE}, ("", 'As {"name": "add", "parameters": {}}', [])),
    # Calls in a thought.
    (f"<think>So.\n{ADD}", {}, ("So.", "", [("add", "{}")])),
    (f"<think>So.\n{ADD}\n</think>\n\nHi", {}, ("So.", "Hi", [("add", "{}")])),
    (f"So.{ADD}{REVERSED % (TRICKY, 'add')}", {"opened": True}, ("So.", "", [("add", "{}"), ("add", TRICKY)])),
    (f"<think>{ADD}{ADD}", {"several": False}, ("", "", [("add", "{}")])),
    (f"<think>So {ADD}</think>{ADD}", {}, (f"So {ADD}", "", [("add", "{}")])),
    (f"<think>{ADD} would be wrong.</think>No", {}, (f"{ADD} would be wrong.", "No", [])),
    (f"<think>{ADD} or {CALL % ('add_all', '{}')}</think>", {}, (f"{ADD} or", "", [("add_all", "{}")])),
    (f"<think>{ADD[:42]}", {}, (ADD[:42], "", [])),
    # Other orders of a call's keys.
    ("Sure. " + REVERSED % (TRICKY, "add_all"), {}, ("", "Sure.", [("add_all", TRICKY)])),
    (f"{ADD}\n{REVERSED % (TRICKY, 'add')}", {}, ("", "", [("add", "{}"), ("add", TRICKY)])),
    (REVERSED % ("{}", "unknown"), {}, ("", REVERSED % ("{}", "unknown"), [])),
    ('<tool_call>{"name": "add"}</tool_call>', {}, ("", "", [("add", "{}")])),
    (f'{{"parameters": {NESTED}, "name": "add"}}', {"form": BARE}, ("", "", [("add", NESTED)])),
    ('{"type": "function", "name": "add", "arguments": {}}', {"form": BARE}, ("", "", [("add", "{}")])),
    ('{"name": "add"}', {"form": BARE}, ("", '{"name": "add"}', [])),
    (
        '{"name": "add", "parameters": {}}; {"parameters": {}, "name": "add"}',
        {"form": BARE},
        ("", "", [("add", "{}"), ("add", "{}")]),
    ),
    (
        '[TOOL_CALLS] [{"arguments": {}, "name": "add", "id": "a"}, {"name": "add_all", "arguments": {}}]',
        {"form": LISTED},
        ("", "", [("add", "{}"), ("add_all", "{}")]),
    ),
    ("[TOOL_CALLS]add[ARGS]{}[TOOL_CALLS]add[ARGS]{}", {"form": MARKS}, ("", "", [("add", "{}"), ("add", "{}")])),
    (f"{ADD.removesuffix('</tool_call>')}{ADD} Done", {}, ("", "Done", [("add", "{}"), ("add", "{}")])),
    ("<|call|>add:0<|arguments|>{}<|call|>add:1<|arguments|>{}", {"form": NUMBERED}, ("", "", [("add", "{}")] * 2)),
    # Stop strings.
    ("<think>Q: a</think>\n\nYes. Q: b", {"stop": ["Q:", "\n"]}, ("Q: a", "Yes. ", [])),
    (
        "<think>Q: a</think>\nYes. Q: b",
        {"stop": ["Q:"], "separates": False},
        ("Q: a", "<think>Q: a</think>\nYes. ", []),
    ),
    ("<tip", {"stop": ["<ti"], "separates": False}, ("", "", [])),
    (CALL % ("add", '{"Q:": 1}') + " So Q: b", {"stop": ["Q:", "\n"]}, ("", "So ", [("add", '{"Q:": 1}')])),
    (f"No Q: {ADD}", {"stop": ["Q:"]}, ("", "No ", [])),
    ("xabc", {"stop": ["abc", "b"]}, ("", "xa", [])),
    ("<think>a</think>\n\n\n b", {"before_form": True}, ("a", "\n b", [])),
]


@pytest.mark.parametrize(("text", "options", "expected"), CASES, ids=range(len(CASES)))
@given(cuts=CUTS)
def test_the_parts_are_the_same_however_the_text_comes(text, options, expected, cuts):
    assert parse(text, cuts, **options) == parse(text, range(len(text)), **options) == expected


MARKS_AND_SIGNS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS] [", "]", "{", "}", ", ", "\n"]
PARTS_OF_CALLS = ['{"name": "add", "arguments": ', '{"arguments": ', ', "name": "add"}', TRICKY]
FRAGMENTS = [*MARKS_AND_SIGNS, *PARTS_OF_CALLS, ADD, REVERSED % ("{}", "add"), " ", "Q:", "a"]


@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=10),
    form=st.sampled_from([TAGGED, BARE, LISTED]),
    opened=st.booleans(),
    cuts=CUTS,
)
def test_any_text_has_the_same_parts_at_any_cut_and_only_whole_calls_are_reported(fragments, form, opened, cuts):
    text = "".join(fragments)
    options = {"form": form, "opened": opened, "stop": ["Q:"]}
    whole = parse(text, [], **options)
    assert parse(text, cuts, **options) == parse(text, range(len(text)), **options) == whole
    _, reason = pushed(text, cuts, **options)
    _, _, calls = whole
    assert (reason == "stop") == (not calls)
    if reason == "tool_calls":
        assert all(arguments.endswith("}") for _, arguments in calls)


def test_an_answer_that_ends_inside_a_call_is_reported_as_cut_short():
    _, reason = pushed('<tool_call>{"name": "add", "arguments": {"a": ', [])
    assert reason == "length"
