"""Serves /tokenize and /detokenize, as vLLM does."""

from fastapi import APIRouter, Request
from starlette.responses import Response

from omni_backend.gateway import wire
from omni_backend.gateway.backend import Task, Triton
from omni_backend.gateway.chat import TEMPLATE_FIELDS, Templating, with_reasoning_effort
from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import FailFastList, ignored
from omni_backend.gateway.large_bodies import LargeBodyRoute, parse_for
from omni_backend.gateway.messages import ChatMessage, chat_of

router = APIRouter(route_class=LargeBodyRoute)


class TokenizeBody(wire.Body, Templating):
    prompt: str | None = None
    messages: FailFastList[ChatMessage] | None = None
    add_special_tokens: bool | None = None
    reasoning_effort: str | None = None
    return_token_strs: bool = False

    UNUSED = TEMPLATE_FIELDS | ignored("response_format")  # the format is never written into the prompt


class DetokenizeBody(wire.Body):
    tokens: FailFastList[int]


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, request: Request, triton: Triton) -> Response:
    if (body.prompt is None) == (body.messages is None):
        raise bad("prompt", "give it or messages, and not both")
    kinds = ("text", "speech") if body.prompt is None else ("text",)
    model = await triton.choose(body.model, *kinds, tasks=[Task.ANSWER])
    options = body.parameters(Templating)
    options["tokenize"] = True
    options["add_special_tokens"] = body.add_special_tokens
    options["chat_template_kwargs"] = with_reasoning_effort(body.chat_template_kwargs, body.reasoning_effort)
    if body.messages is None:
        answer = await triton.answer(model, body.prompt, "prompt", **options)
    else:
        chat = await parse_for(request, chat_of, body.messages, model)
        answer = await triton.answer(model, chat.messages, "messages", **options, **chat.files)
    stats = answer.stats or {}
    return wire.as_json(
        {
            "count": len(stats["tokens"]),
            "max_model_len": stats["max_model_len"],
            "tokens": stats["tokens"],
            "token_strs": stats["token_strs"] if body.return_token_strs else None,
        }
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeBody, triton: Triton) -> Response:
    model = await triton.choose(body.model, "text")
    answer = await triton.answer(
        model, "", "tokens", prompt_token_ids=body.tokens, tokenize=True, add_special_tokens=False
    )
    stats = answer.stats or {}
    return wire.as_json({"prompt": stats["prompt"]})
