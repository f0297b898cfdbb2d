"""Describes how a model writes its tool calls, and infers that from sample calls that its chat template renders."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

PROBE_ID = "probeid00"  # stands for a call's id in a CallFormat
PROBE_NAME = "call_name"

_PROBE_ARGUMENTS = {"key_a": "value_a", "key_b": "value_b"}
_JSON_ARGUMENTS = r'\{\s*"key_a":\s*"value_a",\s*"key_b":\s*"value_b"\s*\}'
_MARKUP_IN_A_STRING = '<a href="&">\nb'
_GAP = ".{0,64}?"
# Llama 4's template puts these around a message's text, before its calls. The model does not write them there.
_LLAMA_4_EMPTY_TEXT = "<|python_start|><|python_end|>"


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments as XML-like tags, as in Qwen3-Coder: `<parameter=city>Oslo</parameter>`.

    An argument is: key_opening KEY key_closing VALUE value_closing terminator. A string has no quotes or escapes.
    """

    key_opening: str
    key_closing: str
    value_closing: str
    terminator: str  # white space


@dataclass(frozen=True)
class LiteralArguments:
    """Arguments with unquoted keys: Python's `city="Oslo", days=2`, or Gemma's `{city:<|"|>Oslo<|"|>,days:2}`."""

    sign: str  # between a key and its value
    separator: str
    quote: str  # the marker around a string that has no escapes. It is empty if strings have ordinary quotes.
    in_braces: bool


@dataclass(frozen=True)
class CallFormat:
    """Describes a model's tool calls: opening NAME middle ARGUMENTS (between NAME middle ARGUMENTS)* closing."""

    opening: str
    middle: str
    closing: str
    between: str | None = None  # None if an answer has one call at most
    arguments: TaggedArguments | LiteralArguments | None = None  # None for a JSON object
    end_token: str = ""  # ends an answer with calls, if that is another token than the one that ends a plain answer

    @property
    def marked(self) -> bool:
        """Tells whether calls start with a tag. Without one, a call looks like any JSON, so it must come first."""
        tag = self.opening.lstrip("[ ")
        return bool(tag) and not tag.startswith("{")

    @property
    def markup(self) -> list[str]:
        """Lists the texts that a parser looks for. Their special tokens must stay in the decoded text."""
        texts = [self.opening, self.middle, self.closing, self.between or ""]
        if isinstance(self.arguments, TaggedArguments):
            texts += [self.arguments.key_opening, self.arguments.key_closing, self.arguments.value_closing]
        if isinstance(self.arguments, LiteralArguments):
            texts.append(self.arguments.quote)
        return texts

    def is_opened_by(self, token: str) -> bool:
        return self.opening.split()[:1] == [token]


def infer_call_format(
    plain_head: str,
    plain_tail: str,
    render_calls: Callable[[int, dict[str, object]], str],
    added_tokens: Collection[str],
) -> CallFormat | None:
    """Returns the format in which a template writes calls, or None if it is not one that we can parse.

    `plain_head` and `plain_tail` are what the template writes before and after the text of a plain answer.
    `render_calls` renders the same chat, whose answer has a number of calls of PROBE_NAME with the given arguments.
    """

    def calls(count: int, arguments: dict[str, object]) -> tuple[str, str]:
        text = render_calls(count, arguments).removeprefix(plain_head.rstrip()).strip()
        return _without_ending(text.removeprefix(_LLAMA_4_EMPTY_TEXT), plain_tail.strip(), added_tokens)

    one, end_token = calls(1, dict(_PROBE_ARGUMENTS))
    two, _ = calls(2, dict(_PROBE_ARGUMENTS))
    if found := re.fullmatch(f"({_GAP}){PROBE_NAME}({_GAP}){_JSON_ARGUMENTS}(.*)", one, re.S):
        both = re.search(f"{_JSON_ARGUMENTS}(.*?){PROBE_NAME}", two, re.S)
        opening, middle, closing = found.groups()
        return CallFormat(opening, middle, closing, both[1] if both else None, end_token=end_token)

    words = (PROBE_NAME, "key_a", "value_a", "key_b", "value_b")
    found = re.fullmatch("".join(f"({_GAP}){word}" for word in words) + "(.*)", one, re.S)
    if not found:
        return None
    opening, before_key, before_value, between_arguments, _, after_value = found.groups()
    arguments: TaggedArguments | LiteralArguments
    if before_key in ("(", "{"):
        middle, arguments, arguments_end = _literal_arguments(before_key, before_value, between_arguments)
    else:
        tags_name_types = calls(1, {"key_a": 7}) != calls(1, {"key_a": "7"})
        with_markup, _ = calls(1, {"key_a": _MARKUP_IN_A_STRING})
        escapes_strings = with_markup != calls(1, {"key_a": "value_a"})[0].replace("value_a", _MARKUP_IN_A_STRING)
        if "<" not in before_key or tags_name_types or escapes_strings:
            return None
        middle, arguments, arguments_end = _tagged_arguments(before_key, before_value, between_arguments, after_value)
    if not _is_complete(arguments) or not after_value.startswith(arguments_end):
        return None
    both = re.search(f"value_b{re.escape(arguments_end)}(.*?){PROBE_NAME}", two, re.S)
    closing = after_value.removeprefix(arguments_end)
    return CallFormat(opening, middle, closing, both[1] if both else None, arguments, end_token)


def _without_ending(calls: str, plain_ending: str, added_tokens: Collection[str]) -> tuple[str, str]:
    """Removes what ends the turn. Returns the rest, and the token that ends the turn if it is not the usual one.

    The rest is empty if the turn ends in neither way.
    """
    if calls.endswith(plain_ending):
        return calls.removesuffix(plain_ending).rstrip(), ""
    end_token = max((token for token in added_tokens if calls.endswith(token)), key=len, default="")
    if not end_token:
        return "", ""
    return calls.removesuffix(end_token).rstrip(), end_token


def _literal_arguments(bracket: str, before_value: str, between_arguments: str) -> tuple[str, LiteralArguments, str]:
    """Returns a call's `middle`, the format of its arguments, and the text with which they end after a string."""
    sign = before_value[:1]
    quote = before_value[1:].strip()
    in_braces = bracket == "{"
    arguments = LiteralArguments(
        sign=sign,
        separator=between_arguments.removeprefix(quote),
        quote="" if quote in ("'", '"') else quote,
        in_braces=in_braces,
    )
    if in_braces:
        return "", arguments, quote + "}"
    return bracket, arguments, quote


def _tagged_arguments(
    before_key: str, before_value: str, between_arguments: str, after_value: str
) -> tuple[str, TaggedArguments, str]:
    """Returns the same as `_literal_arguments`."""
    middle, bracket, tag = before_key.rpartition("<")
    key_opening = bracket + tag
    argument_end = between_arguments.removesuffix(key_opening)
    value_closing = argument_end.rstrip()
    terminator = argument_end.removeprefix(value_closing) if after_value.startswith(argument_end) else ""
    return middle, TaggedArguments(key_opening, before_value, value_closing, terminator), value_closing + terminator


def _is_complete(arguments: TaggedArguments | LiteralArguments) -> bool:
    """Tells whether a parser could find where each key and each value ends."""
    if isinstance(arguments, LiteralArguments):
        return arguments.sign in (":", "=") and arguments.separator.strip() == ","
    return len(arguments.key_opening) > 1 and bool(arguments.key_closing.strip()) and bool(arguments.value_closing)
