"""Serves /v1/embeddings."""

from typing import Any, Literal

import msgspec
from fastapi import APIRouter, Request
from pydantic import BaseModel, StrictInt
from starlette.responses import Response

from omni_backend.config.params import MAX_TEXTS
from omni_backend.errors import shown, warn
from omni_backend.gateway import openai_tokens, wire
from omni_backend.gateway.backend import Backend, Model, Triton
from omni_backend.gateway.errors import ApiError, bad
from omni_backend.gateway.fields import FailFastList, Json, ignored, refused
from omni_backend.gateway.further_outputs import outputs_field
from omni_backend.gateway.large_bodies import LargeBodyRoute, parse, parse_for
from omni_client import Result

# Clients send one of these if their user names no model.
OPENAI_MODELS = ("text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large")

router = APIRouter(route_class=LargeBodyRoute)
_vocabulary = openai_tokens.Vocabulary()


class Tokenizing(BaseModel):
    """Holds the fields that say how a text is tokenized. They go to the pipeline as they are."""

    prompt_name: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation: Literal["auto", "disabled"] | None = None


class EmbeddingBody(wire.Body, Tokenizing):
    input: str | FailFastList[str] | FailFastList[StrictInt] | FailFastList[FailFastList[StrictInt]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None  # vLLM's newer name for `normalize`
    tokenizer: Literal["openai", "model"] = "openai"  # whose token ids `input` has

    UNUSED = ignored("mm_processor_kwargs") | {
        "messages": refused("an embedding model here takes only input"),
        "add_special_tokens": refused("a text always gets its special tokens", True),
        "embed_dtype": refused("embeddings are in float32", "float32"),
        "endianness": refused("base64 is little-endian", "native", "little"),
        "truncation_side": refused("the model's tokenizer chooses the side"),
    }


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingBody, request: Request, triton: Triton) -> Response:
    model, name = await _choose(triton, body.model)
    result = await triton.answer(
        model,
        "",
        "input",
        dimensions=body.dimensions,
        normalize=body.use_activation if body.normalize is None else body.normalize,
        **await _inputs(body, request),
        **body.parameters(Tokenizing),
    )
    data = await parse(result.embeddings.nbytes, _data, result, body.encoding_format)
    content = {"object": "list", "data": data, "model": name} | closing_fields(result)
    return Response(msgspec.json.encode(content), media_type="application/json")


def closing_fields(result: Result) -> Json:
    """Returns a response's `usage`, and its `warnings` and `outputs` if it has any."""
    fields: Json = {"usage": {"prompt_tokens": result.num_input_tokens, "total_tokens": result.num_input_tokens}}
    if warnings := (result.stats or {}).get("warnings"):
        fields["warnings"] = warnings
    return fields | outputs_field(result)


def check_number_of_texts(field: str, count: int) -> None:
    if not 0 < count <= MAX_TEXTS:
        raise bad(field, f"must have 1 to {MAX_TEXTS} items, not {count}")


async def _choose(triton: Backend, name: str | None) -> tuple[Model, str]:
    """Returns the model, and its name in the response. OpenAI's names stand for a server's only embedding pipeline."""
    try:
        model = await triton.choose(name, "embedding")
    except ApiError as error:
        if error.code != "model_not_found" or name not in OPENAI_MODELS:
            raise
        pipelines = {model for _, model in await triton.models() if model.kind == "embedding"}
        if len(pipelines) != 1:
            raise
        (model,) = pipelines
        warn("model", f"there is none named {shown(name)}, so {shown(model.pipeline)} has answered")
        return model, model.pipeline
    return model, name or model.pipeline


async def _inputs(body: EmbeddingBody, request: Request) -> Json:
    """Returns the client's argument for `input`, which is either texts or token ids in the model's vocabulary."""
    items: list[Any] = [body.input] if isinstance(body.input, str) else body.input
    if items and isinstance(items[0], int):
        items = [items]
    check_number_of_texts("input", len(items))
    if isinstance(items[0], str):
        return {"texts": items}
    if body.tokenizer == "model":
        return {"prompt_token_ids": items}
    warn("input", "its token ids were read in OpenAI's vocabulary, cl100k_base, and the model got their text")
    encoding = await _vocabulary.get()
    texts = (openai_tokens.decode(encoding, f"input.{index}", ids) for index, ids in enumerate(items))
    return {"texts": await parse_for(request, list, texts)}


def _data(result: Result, encoding_format: str) -> list[msgspec.Raw]:
    """Returns the JSON of each embedding's object. One call for all of them would hold the GIL for too long."""
    data = []
    for index, row in enumerate(result.embeddings):
        embedding = wire.to_base64(row.astype("<f4").tobytes()) if encoding_format == "base64" else row.tolist()
        data.append(msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": index, "embedding": embedding})))
    return data
