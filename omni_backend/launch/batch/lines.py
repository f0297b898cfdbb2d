"""Defines the lines of a batch's input file and of its output file, as OpenAI's Batch API has them."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

Json = dict[str, Any]

ID_PREFIX = "batch_req_"
SPEECH = "/v1/audio/speech"
VIDEOS = "/v1/videos"
# The routes that a line may name, each with the kind of pipeline that usually serves it.
KIND_OF_ROUTE = {
    "/v1/chat/completions": "text",
    "/v1/completions": "text",
    "/v1/responses": "text",
    "/v1/embeddings": "embedding",
    "/v1/rerank": "embedding",
    "/v2/rerank": "embedding",
    "/rerank": "embedding",
    "/v1/images/generations": "image",
    "/v1/images/edits": "image",
    SPEECH: "speech",
    "/v1/audio/transcriptions": "speech",
    "/v1/audio/translations": "speech",
    VIDEOS: "video",
}


class InputLine(msgspec.Struct, kw_only=True):
    custom_id: str | int
    method: Literal["POST", "post"] = "POST"
    url: str
    body: Json


@dataclass(frozen=True)
class Request:
    """Holds a valid input line, ready to be sent."""

    line: int  # its number in the input file, from 1
    digest: str
    custom_id: str | int
    url: str
    body: bytes


class Response(msgspec.Struct):
    status_code: int
    request_id: str | None
    body: Json | None


class Error(msgspec.Struct, kw_only=True):
    code: str
    message: str
    param: str | None = None
    line: int | None = None


class OutputLine(msgspec.Struct):
    """Holds one line of the output. It has an `error` exactly if its request failed."""

    id: str
    custom_id: str | int | None
    response: Response | None
    error: Error | None


def digest_of(value: object) -> str:
    """Hashes a JSON value, regardless of its spacing and the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def output_id(digest: str, models: str) -> str:
    """Makes an output line's `id` from the digests of its request and, if they are known, of the models.

    A later run reads from these ids which requests are done. So the output file is the only state of a batch.
    """
    return f"{ID_PREFIX}{digest}_{models}".removesuffix("_")


def split_output_id(line_id: str) -> tuple[str, str]:
    """Returns the two arguments of `output_id`."""
    digest, _, models = line_id.removeprefix(ID_PREFIX).partition("_")
    return digest, models
