import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from omni_backend.runners.answer_parser import AnswerParser, CallFormat, CallParser, ThoughtParser

TAGGED = CallFormat('<tool_call>\n{"name": "', '", "arguments": ', "}\n</tool_call>", "unused")
BARE = CallFormat('{"name": "', '", "parameters": ', "}")
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
TRICKY = json.dumps({"a": {"b": '}"\\ </tool_call> {'}})


def parse(text, cuts, form=TAGGED, opened=False, several=True):
    thoughts = ThoughtParser("" if opened else "<think>", "</think>", opened)
    parser = AnswerParser(thoughts, CallParser(form, ["add", "add_all"], several), True)
    bounds = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    parts = [parser.push(text[bounds[at] : bounds[at + 1]], at == len(cuts)) for at in range(len(cuts) + 1)]
    calls = {}
    for delta in (delta for part in parts for delta in part.calls):
        name, arguments = calls.get(delta.index, ("", ""))
        calls[delta.index] = name + delta.name, arguments + delta.arguments
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), list(calls.values())


CASES = [
    ("Just <b>text</b> \n", {}, ("", "Just <b>text</b> \n", [])),
    ("\n<think>\n1 < 2\n\nso.\n</think>\n\nYes.", {}, ("1 < 2\n\nso.", "Yes.", [])),
    ("hm\n</think>\nNo <think>", {"opened": True}, ("hm", "No <think>", [])),
    ("<think>cut </thi", {}, ("cut </thi", "", [])),
    ("<thin", {}, ("", "<thin", [])),
    ("Sure.\n" + CALL % ("add_all", TRICKY), {}, ("", "Sure.", [("add_all", TRICKY)])),
    (f"<think>{CALL % ('add', '{}')}</think>Hi", {}, (CALL % ("add", "{}"), "Hi", [])),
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
]


@pytest.mark.parametrize(("text", "options", "expected"), CASES, ids=range(len(CASES)))
@given(cuts=st.lists(st.integers(0, 200), max_size=12))
def test_the_parts_are_the_same_however_the_text_comes(text, options, expected, cuts):
    assert parse(text, cuts, **options) == parse(text, range(len(text)), **options) == expected
