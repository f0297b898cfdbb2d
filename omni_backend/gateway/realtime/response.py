"""Runs one realtime response, and sends its events, from `response.created` to `response.done`."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from omni_backend.config.request_defaults import UNLIMITED
from omni_backend.gateway import wire
from omni_backend.gateway.audio import voice_name
from omni_backend.gateway.backend import Backend, Events, Model
from omni_backend.gateway.chat import with_reasoning_effort
from omni_backend.gateway.errors import ApiError
from omni_backend.gateway.fields import Json
from omni_backend.gateway.further_outputs import outputs_field
from omni_backend.gateway.generation import UsageTracker
from omni_backend.gateway.messages import Chat
from omni_backend.gateway.realtime.events import ResponseSettings
from omni_backend.gateway.realtime.items import Conversation, Item
from omni_backend.gateway.realtime.turns import BYTES_PER_MS
from omni_backend.gateway.response_events import new_id
from omni_backend.media.audio_encoder import TELEPHONE_RATE, Encoder


class Response:
    """Generates one response in the background, while the session goes on reading the client's events."""

    def __init__(
        self, send: Callable[..., Awaitable[None]], settings: ResponseSettings, conversation: Conversation
    ) -> None:
        self._send = send
        self._settings = settings
        self._conversation = conversation
        spoken = "audio" in settings.output_modalities
        self._answer = Item(new_id("item"), "assistant", spoken=spoken, status="in_progress")
        self._output: list[Item] = []  # the answer, once it has begun, and the function calls
        self._modality = "audio" if spoken else "text"
        self._text_event = "response.output_audio_transcript" if spoken else "response.output_text"
        self._id = new_id("resp")
        self._tracker = UsageTracker(prefix="", model="")
        self._outputs_field: Json = {}
        self._cancel_reason = ""
        self.active = True

    async def start(self, triton: Backend, model: Model, chat: Chat) -> None:
        await self._send("response.created", response=self._to_json("in_progress", None))
        if not self._settings.tools:  # with tools, the response may have only function calls and no message
            await self._begin_item(self._answer)
        results = triton.events(model, chat.messages, "item", **chat.files, **self._parameters(model))
        self._generation = asyncio.create_task(self._generate(results))
        self._finishing = asyncio.create_task(self._finish())

    async def cancel(self, reason: str) -> None:
        """Stops the generation, and returns once `response.done` has been sent, or cannot be."""
        self._cancel_reason = reason
        self._generation.cancel()
        await asyncio.gather(self._finishing, return_exceptions=True)

    def _parameters(self, model: Model) -> Json:
        """Converts the response's settings to the parameters of Triton's model."""
        settings = self._settings
        effort = settings.reasoning.effort if settings.reasoning else None
        parameters = settings.tool_parameters()
        parameters["temperature"] = settings.temperature
        parameters["stages"] = settings.stages
        parameters["outputs"] = settings.outputs
        parameters["separate_reasoning"] = True
        parameters["truncation"] = "disabled" if settings.truncation == "disabled" else "auto"
        parameters["chat_template_kwargs"] = with_reasoning_effort(None, effort)
        if settings.max_output_tokens == "inf":
            parameters |= UNLIMITED
        else:
            parameters["max_tokens"] = settings.max_output_tokens
        if self._answer.spoken:
            parameters["voice"] = voice_name(settings.audio.output.voice)
            parameters["speed"] = settings.audio.output.speed
        elif model.kind == "speech":
            parameters["modalities"] = ["text"]
        return parameters

    def _location(self, item: Item) -> Json:
        """Returns the fields by which an event refers to an output item."""
        location = {"response_id": self._id, "output_index": self._output.index(item), "item_id": item.id}
        if item.call_id:
            location["call_id"] = item.call_id
        else:
            location["content_index"] = 0
        return location

    async def _announce(self, item: Item, state: str, **fields: object) -> None:
        """Sends the events that say that an output item is `added` or `done`."""
        index = self._output.index(item)
        await self._send(f"response.output_item.{state}", response_id=self._id, output_index=index, item=item.to_json())
        if self._settings.conversation == "auto":
            await self._send(f"conversation.item.{state}", item=item.to_json(), **fields)

    async def _begin_item(self, item: Item) -> None:
        """Adds an item to the output, unless it is there already."""
        if item in self._output:
            return
        previous_id = None
        if self._settings.conversation == "auto":
            previous_id = self._conversation.insert(item)
        self._output.append(item)
        await self._announce(item, "added", previous_item_id=previous_id)
        if item is self._answer:
            await self._send("response.content_part.added", **self._location(item), part=self._content_part)

    @property
    def _content_part(self) -> Json:
        return {"type": self._modality, **self._answer.text_field}

    async def _generate(self, results: Events) -> str | None:
        """Sends the deltas of text, function calls and audio as they arrive, and returns the finish reason."""
        answer = self._answer
        audio_format = self._settings.audio.output.format.kind
        encoder = Encoder(audio_format)
        bytes_per_ms = BYTES_PER_MS if audio_format == "pcm" else TELEPHONE_RATE // 1000
        calls: list[Item] = []
        async with aclosing(results):
            async for result in results:
                self._tracker.count(result)
                if result.text:
                    await self._begin_item(answer)
                    answer.text += result.text
                    await self._send(f"{self._text_event}.delta", **self._location(answer), delta=result.text)
                if result.tool_calls:
                    for delta in result.tool_calls[0]:
                        await self._add_call_delta(calls, delta)
                is_last = result.stats is not None
                audio = encoder.push(result, is_last)
                if audio:
                    await self._begin_item(answer)
                    answer.milliseconds += math.ceil(len(audio) / bytes_per_ms)
                    await self._send(
                        "response.output_audio.delta", **self._location(answer), delta=wire.to_base64(audio)
                    )
        self._outputs_field = outputs_field(result)
        return result.finish_reasons[0]

    async def _add_call_delta(self, calls: list[Item], delta: Json) -> None:
        """Appends arguments to the last of the calls. A delta with an id begins a new call first."""
        function = delta["function"]
        if "id" in delta:
            call = Item(
                new_id("item"), "function_call", status="in_progress", call_id=delta["id"], name=function["name"]
            )
            calls.append(call)
            await self._begin_item(call)
        call = calls[-1]
        call.text += function["arguments"]
        await self._send("response.function_call_arguments.delta", **self._location(call), delta=function["arguments"])

    async def _finish(self) -> None:
        """Waits for the generation to end in any way, and then sends the closing events."""
        details: Json = {}
        await asyncio.wait([self._generation])
        try:
            if self._generation.cancelled():
                details = {"type": "cancelled", "reason": self._cancel_reason}
            elif self._generation.result() == "length":
                details = {"type": "incomplete", "reason": "max_output_tokens"}
        except ApiError as error:
            error.write_to_log()
            details = {"type": "failed", "error": error.body}
        finally:
            self.active = False
            for item in self._output:
                item.status = "incomplete" if details else "completed"
        for item in self._output:
            await self._end_item(item)
        status = details.get("type", "completed")
        await self._send("response.done", response=self._to_json(status, details or None))

    async def _end_item(self, item: Item) -> None:
        location = self._location(item)
        if item is self._answer:
            if item.spoken:
                await self._send("response.output_audio.done", **location)
            await self._send(f"{self._text_event}.done", **location, **item.text_field)
            await self._send("response.content_part.done", **location, part=self._content_part)
        elif item.status == "completed":  # a client runs the function on this event, so a partial call gets none
            await self._send("response.function_call_arguments.done", **location, name=item.name, arguments=item.text)
        await self._announce(item, "done")

    def _to_json(self, status: str, details: Json | None) -> Json:
        response = {
            "id": self._id,
            "object": "realtime.response",
            "status": status,
            "status_details": details,
            "output": [item.to_json() for item in self._output],
            "output_modalities": [self._modality],
            "metadata": self._settings.metadata,
            "usage": self._usage(),
            **self._outputs_field,
        }
        stats = self._tracker.stats or {}
        if stats.get("warnings"):
            response["warnings"] = stats["warnings"]
        return response

    def _usage(self) -> Json:
        return {
            "input_tokens": self._tracker.prompt_tokens,
            "output_tokens": self._tracker.completion_tokens,
            "total_tokens": self._tracker.total_tokens,
            "input_token_details": {
                "text_tokens": self._tracker.prompt_tokens,
                "audio_tokens": 0,
                "cached_tokens": self._tracker.cached_tokens,
                "cached_tokens_details": {"text_tokens": self._tracker.cached_tokens, "audio_tokens": 0},
            },
            "output_token_details": {"text_tokens": self._tracker.completion_tokens, "audio_tokens": 0},
        }
