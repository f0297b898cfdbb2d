"""Reads a batch's input file, and turns each of its lines into a request or an error."""

import io
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import msgspec

from omni_backend.errors import StartError, shown
from omni_backend.launch.batch.lines import KIND_OF_ROUTE, SPEECH, Error, InputLine, Request, digest_of

log = logging.getLogger(__name__)

MAX_LINE_CHARACTERS = 256 << 20
MAX_SKIPPED_PARTS = 16  # of that size. An input such as /dev/zero would otherwise be read forever.
BYTE_ORDER_MARK = "\ufeff"
_STREAMING_FIELDS = ("stream", "stream_options", "stream_format", "partial_images")


@dataclass(frozen=True)
class BadLine:
    """Holds an input line that cannot be sent."""

    line: int
    custom_id: str | int | None
    error: Error


def bad_line(line: int, custom_id: str | int | None, code: str, message: str, param: str | None = None) -> BadLine:
    return BadLine(line, custom_id, Error(code=code, message=message, param=param, line=line))


def read_input(path: Path) -> Iterator[Request | BadLine]:
    """Yields an item for each line that is not blank. The file is read once, so it may be a pipe."""
    warned = False
    for number, text in _numbered_lines(path):
        if text is None:
            yield bad_line(number, None, "request_too_large", f"the line has over {MAX_LINE_CHARACTERS} characters")
            continue
        if number == 1 and (text == "[" or text.startswith("[{")):
            raise StartError(f"{path}: is a JSON array; write one request on each line, as `jq -c '.[]'` does")
        try:
            line = _parse(number, text)
            item = line if isinstance(line, BadLine) else _request(number, line)
        except RecursionError:
            yield bad_line(number, None, "invalid_json_line", "the line's JSON is nested too deeply")
            continue
        if isinstance(line, InputLine) and line.body.get("stream") and not warned:
            log.warning("%s, line %d: stream has no effect, since a batch has only whole responses", path, number)
            warned = True
        yield item


def _numbered_lines(path: Path) -> Iterator[tuple[int, str | None]]:
    """Yields each line that is not blank, with its number. The text of a line that is too long is None."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        # With surrogateescape, bytes that are not UTF-8 fail only their own line.
        reader = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        number = 0
        try:
            while text := reader.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(text) > MAX_LINE_CHARACTERS and not text.endswith("\n"):
                    yield number, None
                    _skip_rest_of_line(reader, path)
                    continue
                text = text.removeprefix(BYTE_ORDER_MARK).strip()  # files that were joined have a mark each
                if text:
                    yield number, text
        except UnicodeDecodeError as error:
            raise StartError(f"{path}: is not valid {error.encoding}: {error.reason}") from None


def _skip_rest_of_line(reader: TextIO, path: Path) -> None:
    for _ in range(MAX_SKIPPED_PARTS):
        part = reader.readline(MAX_LINE_CHARACTERS)
        if not part or part.endswith("\n"):
            return
    raise StartError(f"{path}: is not a file of lines")


def _parse(number: int, text: str) -> InputLine | BadLine:
    try:
        fields = msgspec.json.decode(text.encode())
    except UnicodeEncodeError:
        return bad_line(number, None, "invalid_json_line", "the line is not valid UTF-8; save the file as UTF-8")
    except msgspec.DecodeError as error:
        return bad_line(number, None, "invalid_json_line", f"the line must be one JSON object: {error}")
    try:
        line = msgspec.convert(fields, InputLine)
    except msgspec.ValidationError as error:
        custom_id = fields.get("custom_id") if isinstance(fields, dict) else None
        if type(custom_id) not in (str, int):
            custom_id = None
        return bad_line(number, custom_id, "invalid_request", f"the line must have custom_id, url and body: {error}")
    if line.url not in KIND_OF_ROUTE:
        message = f"url: must be one of {', '.join(KIND_OF_ROUTE)}, not {shown(line.url)}"
        return bad_line(number, line.custom_id, "invalid_url", message, param="url")
    return line


def _request(number: int, line: InputLine) -> Request:
    body = {name: value for name, value in line.body.items() if name not in _STREAMING_FIELDS}
    digest = digest_of([line.custom_id, line.url, line.body])
    if line.url == SPEECH:
        body["stream_format"] = "json"
    return Request(line=number, digest=digest, custom_id=line.custom_id, url=line.url, body=msgspec.json.encode(body))
