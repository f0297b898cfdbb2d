"""Serves /v1/responses. The gateway stores no response, so each request brings its whole conversation."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, BeforeValidator, Field
from starlette.responses import Response

from omni_backend.config.request_defaults import UNLIMITED
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Task, Triton
from omni_backend.gateway.chat import TEMPLATE_FIELDS, with_reasoning_effort
from omni_backend.gateway.errors import ApiError
from omni_backend.gateway.fields import FailFastList, Json, StrictModel, ignored, no_effect, refused
from omni_backend.gateway.generation import COMMON_FIELDS
from omni_backend.gateway.large_bodies import LargeBodyRoute, parse_for
from omni_backend.gateway.messages import CACHE_CONTROL_FIELDS, IMAGE_DETAIL_FIELD, Chat, Content, File
from omni_backend.gateway.response_events import ResponseEvents
from omni_backend.gateway.response_tools import ResponseTools, arguments_of, function_name

router = APIRouter(route_class=LargeBodyRoute)
_STATELESS = f"{wire.NO_STORE}, so send the whole conversation as input"


class Part(StrictModel):
    type: Literal["input_text", "output_text", "reasoning_text", "refusal", "input_image"]
    text: str = ""
    refusal: str = ""
    image_url: str = ""

    UNUSED = (
        ignored("annotations", "logprobs", "parsed")
        | CACHE_CONTROL_FIELDS
        | IMAGE_DETAIL_FIELD
        | {"file_id": refused(wire.NO_STORE)}
    )


class _Item(StrictModel):
    UNUSED = ignored("id", "status", "phase", "provider_data", "caller", "created_by")


class Message(_Item):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: str | FailFastList[Part]


class _Call(_Item):
    call_id: str
    name: str
    namespace: str = ""

    UNUSED = ignored("parsed_arguments", "async")


class Call(_Call):
    type: Literal["function_call"]
    arguments: str


class CustomCall(_Call):
    type: Literal["custom_tool_call"]
    input: str

    @property
    def arguments(self) -> str:
        return arguments_of(self.input)


class CallOutput(_Item):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | FailFastList[Part]

    UNUSED = ignored("name", "namespace")


class ReasoningItem(_Item):
    type: Literal["reasoning"]
    content: FailFastList[Part] = []

    UNUSED = ignored("summary", "encrypted_content")


def _default_to_message(item: Any) -> Any:
    """Gives an input item without a type the type `message`."""
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "message"}
    return item


TypedItem = Annotated[Message | Call | CustomCall | CallOutput | ReasoningItem, Field(discriminator="type")]
Item = Annotated[TypedItem, BeforeValidator(_default_to_message)]


class Text(StrictModel):
    format: Json = {"type": "text"}

    UNUSED = {"verbosity": no_effect("no model here has such a setting", "medium")}


class Reasoning(StrictModel):
    effort: str | None = None

    UNUSED = ignored("context", "mode", "experimental") | dict.fromkeys(
        ("summary", "generate_summary"), no_effect("the whole reasoning is given", "auto")
    )


class _Sampling(BaseModel):
    """Holds the sampling parameters. Triton's models know them by the same names."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: str | FailFastList[str] | None = None
    logit_bias: Json | None = None
    structured_outputs: Json | None = None
    truncation: str | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: FailFastList[int] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class ResponseBody(wire.Body, ResponseTools, _Sampling):
    input: str | FailFastList[Item] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Json | None = None
    include: FailFastList[str] = []
    top_logprobs: int = 0
    metadata: Json = {}
    stream: bool = False

    UNUSED = {
        **COMMON_FIELDS,
        **TEMPLATE_FIELDS,
        **ignored("client_metadata", "storage_routing", "access_programs", "background_options"),
        "image": no_effect("an image is read at the model's own resolution"),
        "include_reasoning": no_effect("the whole reasoning is given", True),
        "enable_response_messages": refused("is not supported", False),
        **ignored("stream_options", "max_tool_calls"),  # that limit counts only the calls of OpenAI's built-in tools
        **dict.fromkeys(
            ("previous_response_id", "previous_input_messages", "conversation", "prompt"), refused(_STATELESS)
        ),
        "background": refused(f"{wire.NO_STORE}, so an answer must be waited for", False),
        "store": no_effect(wire.NO_STORE, False),
        "moderation": no_effect("this server moderates nothing", "auto"),
        "context_management": refused("is not supported; set truncation to auto"),
    }

    def chat(self) -> Chat:
        """Converts the instructions and the input to a chat. A reasoning item belongs to the item after it."""
        chat = Chat("input")
        if self.instructions:
            chat.add("system", [self.instructions])
        if isinstance(self.input, str):
            chat.add("user", [self.input])
            return chat
        reasoning = ""
        for index, item in enumerate(self.input):
            if isinstance(item, ReasoningItem):
                reasoning = "".join(part.text for part in item.content)
                continue
            if isinstance(item, Call | CustomCall):
                chat.add_call(item.call_id, function_name(item.name, item.namespace), item.arguments)
            elif isinstance(item, CallOutput):
                chat.add("tool", _content(f"input.{index}.output", item.output), tool_call_id=item.call_id)
            else:
                chat.add(item.role, _content(f"input.{index}.content", item.content))
            chat.add_reasoning(reasoning)
            reasoning = ""
        return chat

    @property
    def response_format(self) -> Json:
        """Returns `text.format` in the form of the chat route's `response_format`."""
        if self.text.format.get("type") == "json_schema":
            return {"type": "json_schema", "json_schema": self.text.format}
        return self.text.format

    @property
    def echoed(self) -> Json:
        """Returns the request's fields that the response object repeats."""
        names = {"instructions", "max_output_tokens", "text", "reasoning", "metadata", "temperature", "top_p"}
        return self.model_dump(include={*names, "truncation", *ResponseTools.model_fields}) | {"store": False}


def _content(path: str, parts: str | list[Part]) -> Content:
    if isinstance(parts, str):
        return [parts]
    content: list[str | File] = []
    for index, part in enumerate(parts):
        if part.type == "input_image":
            image = wire.inline_file(f"{path}.{index}.image_url", part.image_url)
            content.append(File("image", image))
        else:
            content.append(part.text or part.refusal)
    return content


@router.post("/v1/responses")
async def responses(body: ResponseBody, triton: Triton, request: Request) -> Response:
    model = await triton.choose(body.model, "text", "speech", tasks=[Task.ANSWER])
    chat = await parse_for(request, body.chat)
    options: Json = dict(UNLIMITED) if body.max_output_tokens is None else {"max_tokens": body.max_output_tokens}
    options |= body.parameters(_Sampling)
    options |= body.tool_parameters()
    options |= chat.files
    options["response_format"] = body.response_format
    options["separate_reasoning"] = True
    options["chat_template_kwargs"] = with_reasoning_effort(body.chat_template_kwargs, body.reasoning.effort)
    if body.top_logprobs or "message.output_text.logprobs" in body.include:
        options["logprobs"] = body.top_logprobs
    if model.kind == "speech":
        options["modalities"] = ["text"]
    answer = ResponseEvents(body.model or model.pipeline, body.echoed, body.top_logprobs, body.offered)

    async def events() -> AsyncGenerator[Json, None]:
        try:
            async with aclosing(triton.events(model, chat.messages, "input", **options)) as results:
                async for result in results:
                    for event in answer.add(result):
                        yield event
        except ApiError as error:
            if not (answer.started and body.stream):
                raise _with_route_field_name(error) from None
            yield answer.fail(error)

    if body.stream:
        return await wire.server_sent(events())
    all_events = [event async for event in events()]
    return wire.as_json(all_events[-1]["response"])


def _with_route_field_name(error: ApiError) -> ApiError:
    """Returns the error with its field named as this route names it."""
    names = {"max_tokens": "max_output_tokens", "response_format": "text.format", "messages": "input"}
    if error.param in names:
        return error.renamed(names[error.param])
    return error
