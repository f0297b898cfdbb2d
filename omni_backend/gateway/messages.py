"""Validates the chat route's messages, and converts them to the form that Triton's models take."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from omni_backend.config.params import MAX_PROMPT_BYTES
from omni_backend.config.query import MAX_FILES
from omni_backend.gateway import wire
from omni_backend.gateway.backend import Model
from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import FailFastList, Json, StrictModel, ignored, no_effect, refused
from omni_backend.gateway.spoken_answers import transcript_of

IMAGE_DETAIL_FIELD = {"detail": no_effect("an image is read at the model's own resolution", "auto", "high", "original")}
CACHE_CONTROL_FIELDS = ignored("cache_control", "prompt_cache_breakpoint")  # every prefix is cached anyway


class Url(StrictModel):
    url: str

    UNUSED = IMAGE_DETAIL_FIELD


class InputAudio(StrictModel):
    data: str

    UNUSED = ignored("format")  # the format is detected from the file


class _Part(StrictModel):
    UNUSED = CACHE_CONTROL_FIELDS | ignored("uuid")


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


class VideoPart(_Part):
    type: Literal["video_url"]
    video_url: Url | str


Part = Annotated[TextPart | RefusalPart | ImagePart | VideoPart | AudioPart | AudioUrlPart, Field(discriminator="type")]


class Function(StrictModel):
    name: str
    arguments: str = ""

    UNUSED = ignored("parsed_arguments")


class ToolCall(StrictModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: Function

    UNUSED = ignored("index", "provider_specific_fields")


class PreviousAudio(StrictModel):
    id: str = ""
    transcript: str | None = None

    UNUSED = ignored("data", "expires_at", "format")  # a model reads its earlier answers as text


class ChatMessage(StrictModel):
    """Holds one message. It accepts every field of a response's message, since clients send those back unchanged."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[Part] | None = None
    tool_calls: FailFastList[ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    refusal: str = ""
    audio: PreviousAudio | None = None

    UNUSED = {
        **ignored("name", "annotations", "parsed", "provider_specific_fields"),
        **CACHE_CONTROL_FIELDS,
        "function_call": refused("is OpenAI's former name; use tool_calls"),
    }

    @property
    def has_recording(self) -> bool:
        parts = self.content if isinstance(self.content, list) else []
        return any(isinstance(part, AudioPart | AudioUrlPart) for part in parts)


class File(NamedTuple):
    kind: str  # image, video or audio
    content: bytes


Content = Sequence[str | File]


@dataclass
class Chat:
    """Builds a chat as Triton's models take it: messages with a placeholder for each file, and the files beside them.

    A chat that the model would refuse for its size is refused as it grows, before it is encoded and sent.
    """

    field_name: str  # the request's field that holds the chat, for error messages
    messages: list[Json] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    videos: list[bytes] = field(default_factory=list)
    audio: list[bytes] = field(default_factory=list)
    _characters: int = 0

    def add(self, role: str, content: Content, **fields: str) -> None:
        """Adds a message, with those of the further fields that are not empty. Adjacent texts are joined as lines."""
        self._count(role, *fields.values())
        parts: list[Json] = []
        for is_file, adjacent in groupby(content, lambda part: isinstance(part, File)):
            if is_file:
                parts += [self._add_file(file) for file in adjacent if isinstance(file, File)]
            else:
                text = text_of(list(adjacent))
                self._count(text)
                parts.append({"type": "text", "text": text})
        message: Json = {"role": "system" if role == "developer" else role, "content": parts}
        if all(part["type"] == "text" for part in parts):
            message["content"] = parts[0]["text"] if parts else ""
        message |= {name: value for name, value in fields.items() if value}
        self.messages.append(message)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        """Adds a tool call to the last message if that is the assistant's, and otherwise to a new one."""
        self._count(call_id, name, arguments)
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.add("assistant", ())
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self.messages[-1].setdefault("tool_calls", []).append(call)

    def add_reasoning(self, reasoning: str) -> None:
        """Adds reasoning to the last message, if that message is the assistant's."""
        if reasoning and self.messages[-1]["role"] == "assistant":
            self._count(reasoning)
            self.messages[-1]["reasoning_content"] = reasoning

    def _add_file(self, file: File) -> Json:
        files = {"image": self.images, "video": self.videos, "audio": self.audio}[file.kind]
        limit = MAX_FILES[file.kind]
        if len(files) >= limit:
            raise bad(file.kind, f"there are more than the limit of {limit}")
        files.append(file.content)
        return {"type": file.kind}

    def _count(self, *texts: str) -> None:
        self._characters += sum(len(text) for text in texts)
        if self._characters > MAX_PROMPT_BYTES:
            raise bad(self.field_name, f"has more text than the limit of {MAX_PROMPT_BYTES} bytes")

    @property
    def files(self) -> Json:
        return {"images": self.images, "videos": self.videos, "audio": self.audio}


def text_of(content: Content) -> str:
    return "\n".join(part for part in content if isinstance(part, str))


def content_of(index: int, message: ChatMessage) -> Content:
    """Returns a message's texts and decoded files. `index` is the message's index, for error messages."""
    path = f"messages.{index}"
    if message.content is None and message.role != "assistant":
        raise bad(f"{path}.content", "is required")
    if message.audio and not (message.content or message.refusal):
        return [_transcript(f"{path}.audio.id", message.audio)]
    if not isinstance(message.content, list):
        return [message.content or message.refusal]
    return [_read_part(f"{path}.content.{number}.{part.type}", part) for number, part in enumerate(message.content)]


def _transcript(path: str, audio: PreviousAudio) -> str:
    if audio.transcript is not None:
        return audio.transcript
    return transcript_of(path, audio.id)


def _read_part(path: str, part: Part) -> str | File:
    match part:
        case TextPart():
            return part.text
        case RefusalPart():
            return part.refusal
        case ImagePart():
            return File("image", _file_at(path, part.image_url))
        case VideoPart():
            return File("video", _file_at(path, part.video_url))
        case AudioPart():
            return File("audio", wire.inline_file(path, part.input_audio.data))
        case AudioUrlPart():
            return File("audio", _file_at(path, part.audio_url))


def _file_at(path: str, url: Url | str) -> bytes:
    return wire.inline_file(path, url if isinstance(url, str) else url.url)


def chat_of(messages: Sequence[ChatMessage], model: Model) -> Chat:
    """Converts the chat route's messages for the given pipeline."""
    chat = Chat("messages")
    for index, message in enumerate(messages):
        content = content_of(index, message)
        reasoning = message.reasoning_content or message.reasoning
        if model.kind == "speech":  # a speech model takes a message's files before its text
            content = sorted(content, key=lambda part: isinstance(part, str))
        chat.add(message.role, content, reasoning_content=reasoning, tool_call_id=message.tool_call_id)
        for call in message.tool_calls:
            chat.add_call(call.id, call.function.name, call.function.arguments)
    if chat.audio and model.kind == "text" and "audio" not in model.inputs:
        raise bad("messages", "this model reads only text; audio needs a speech pipeline")
    return chat
