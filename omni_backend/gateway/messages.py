"""A chat's messages: as the chat route takes them, and as the server does."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from omni_backend.gateway import wire
from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import Items, Json, Strict, hints, idle, refused

DETAIL = {"detail": idle("an image is read at the model's own resolution", "auto", "high", "original")}
CACHE_MARKS = hints("cache_control", "prompt_cache_breakpoint")  # every prefix is cached


class Url(Strict):
    url: str

    UNUSED = DETAIL


class InputAudio(Strict):
    data: str

    UNUSED = hints("format")  # the file itself says


class _Part(Strict):
    UNUSED = CACHE_MARKS | hints("uuid")


class TextPart(_Part):
    type: Literal["text"]
    text: str


class RefusalPart(_Part):
    type: Literal["refusal"]
    refusal: str


class ImagePart(_Part):
    type: Literal["image_url"]
    image_url: Url | str


class AudioPart(_Part):
    type: Literal["input_audio"]
    input_audio: InputAudio


class AudioUrlPart(_Part):
    type: Literal["audio_url"]
    audio_url: Url


Part = Annotated[TextPart | RefusalPart | ImagePart | AudioPart | AudioUrlPart, Field(discriminator="type")]


class Function(Strict):
    name: str
    arguments: str = ""

    UNUSED = hints("parsed_arguments")


class ToolCall(Strict):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function

    UNUSED = hints("index", "provider_specific_fields")


class ChatMessage(Strict):
    """Clients send an answer back as they got it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""
    audio: Json = {}  # of which only the transcript can be read again

    UNUSED = {
        **hints("name", "annotations", "parsed", "provider_specific_fields"),
        **CACHE_MARKS,
        "function_call": refused("is OpenAI's former name; use tool_calls"),
    }


class File(NamedTuple):
    kind: str  # image or audio
    content: bytes


Content = Sequence[str | File]


@dataclass
class Chat:
    """As the server takes it: messages that point to the files."""

    messages: list[Json] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    audio: list[bytes] = field(default_factory=list)

    def add(self, role: str, content: Content, **more: object) -> None:
        """Neighbouring texts become lines of one."""
        parts: list[Json] = []
        for each in content:
            if isinstance(each, File):
                parts.append({"type": each.kind})
                (self.images if each.kind == "image" else self.audio).append(each.content)
            elif parts and parts[-1]["type"] == "text":
                parts[-1]["text"] += f"\n{each}"
            else:
                parts.append({"type": "text", "text": each})
        plain = all(part["type"] == "text" for part in parts)
        message = {"role": "system" if role == "developer" else role, "content": text_of(content) if plain else parts}
        self.messages.append(message | {name: value for name, value in more.items() if value})

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        """To the answer that it follows, if it follows one."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.add("assistant", ())
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self.messages[-1].setdefault("tool_calls", []).append(call)

    @property
    def files(self) -> Json:
        return {"images": self.images, "audio": self.audio}


def text_of(content: Content) -> str:
    return "\n".join(each for each in content if isinstance(each, str))


def content_of(at: int, message: ChatMessage) -> Content:
    if message.content is None and message.role != "assistant":
        raise bad(f"messages.{at}.content", "is required")
    if not isinstance(message.content, list):
        return [message.content or message.refusal or str(message.audio.get("transcript") or "")]
    return [_read(f"messages.{at}.content.{index}.{part.type}", part) for index, part in enumerate(message.content)]


def _read(name: str, part: Part) -> str | File:
    if isinstance(part, TextPart | RefusalPart):
        return part.text if isinstance(part, TextPart) else part.refusal
    if isinstance(part, ImagePart):
        return File(
            "image", wire.inline_file(name, part.image_url if isinstance(part.image_url, str) else part.image_url.url)
        )
    data = part.input_audio.data if isinstance(part, AudioPart) else part.audio_url.url
    return File("audio", wire.inline_file(name, data))


def chat_of(messages: Sequence[ChatMessage], kind: str) -> Chat:
    chat = Chat()
    for at, message in enumerate(messages):
        content, thought = content_of(at, message), message.reasoning_content or message.reasoning
        if kind == "speech":  # whose models take a message's files before its text
            content = sorted(content, key=lambda each: isinstance(each, str))
        chat.add(message.role, content, reasoning_content=thought, tool_call_id=message.tool_call_id)
        for call in message.tool_calls:
            chat.add_call(call.id, call.function.name, call.function.arguments)
    if chat.audio and kind == "text":
        raise bad("messages", "this model reads only text; audio needs a speech pipeline")
    return chat
