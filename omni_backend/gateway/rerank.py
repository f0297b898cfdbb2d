"""Serves /v1/rerank, in the shape that vLLM, Cohere and Jina share."""

import secrets

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.responses import Response

from omni_backend.gateway import wire
from omni_backend.gateway.backend import Triton
from omni_backend.gateway.embeddings import Tokenizing, check_number_of_texts, closing_fields
from omni_backend.gateway.fields import FailFastList, Json, no_effect, refused
from omni_backend.gateway.large_bodies import LargeBodyRoute

router = APIRouter(route_class=LargeBodyRoute)


class Document(BaseModel, extra="allow"):
    """As in Cohere's API, only `text` is ranked. Other fields, such as an id, come back with the result."""

    text: str


class RerankBody(wire.Body, Tokenizing):
    query: str
    documents: FailFastList[str | Document]
    top_n: int = Field(default=0, ge=0)  # 0 asks for all
    return_documents: bool = True
    use_activation: bool | None = None

    UNUSED = {
        "max_chunks_per_doc": no_effect("a long document is truncated, and not split", 1),
        "max_tokens_per_doc": no_effect("truncate_prompt_tokens limits a query and a document together", 0),
        "rank_fields": refused("only the field text is ranked", ["text"]),
        "truncation_side": refused("the model's tokenizer chooses the side"),
    }


@router.post("/v1/rerank")
@router.post("/v2/rerank", include_in_schema=False)  # Cohere's client calls this path.
@router.post("/rerank", include_in_schema=False)
async def rerank(body: RerankBody, triton: Triton) -> Response:
    check_number_of_texts("documents", len(body.documents))
    model = await triton.choose(body.model, "embedding")
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    options = body.parameters(Tokenizing) | {"use_activation": body.use_activation}
    answer = await triton.answer(model, "", "documents", query=body.query, texts=texts, **options)

    best_first = sorted(range(len(texts)), key=lambda index: -answer.scores[index])
    results = []
    for index in best_first[: body.top_n or None]:
        result: Json = {"index": index, "relevance_score": answer.scores[index]}
        if body.return_documents:
            document = body.documents[index]
            result["document"] = {"text": document} if isinstance(document, str) else dict(document)
        results.append(result)
    content = {"id": f"rerank-{secrets.token_hex(12)}", "model": body.model or model.pipeline, "results": results}
    return wire.as_json(content | closing_fields(answer))
