"""Reads a tool call's arguments as they are generated, and turns them into JSON. Each format has a reader."""

from omni_backend.text.arguments.base import ArgumentReader
from omni_backend.text.arguments.json_object import JsonReader
from omni_backend.text.arguments.literal import LiteralReader
from omni_backend.text.arguments.tagged import TaggedReader
from omni_backend.text.call_format import CallFormat, LiteralArguments, TaggedArguments
from omni_backend.text.signature import Signature


def reader_for(call_format: CallFormat, signature: Signature, opened_by_brace: bool) -> ArgumentReader:
    """Returns the reader of one call's arguments. If they open with a brace, that has been read already."""
    arguments = call_format.arguments
    if isinstance(arguments, LiteralArguments):
        return LiteralReader(arguments.quote, opened_by_brace)
    if isinstance(arguments, TaggedArguments) and not opened_by_brace:
        return TaggedReader(arguments, signature)
    return JsonReader()
