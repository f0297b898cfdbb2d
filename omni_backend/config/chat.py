"""Parses a chat's messages from their JSON."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from omni_backend.config.fields import FieldError, parse_fields, parse_json, text
from omni_backend.config.params import MAX_PROMPT_BYTES
from omni_backend.errors import shown


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON, unless the model generated it wrongly


class Visual(NamedTuple):
    kind: str  # image or video
    file: bytes
    position: int  # in its message's content


class Message(Struct, frozen=True, omit_defaults=True):
    role: str
    content: str
    images: tuple[bytes, ...] = ()
    audio: tuple[bytes, ...] = ()  # the pieces of one recording
    videos: tuple[bytes, ...] = ()
    # The position in `content`, and the kind, of each image and video. Without these, all come before the text.
    places: tuple[int, ...] = ()
    placed_kinds: tuple[str, ...] = ()
    reasoning_content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""

    @property
    def size(self) -> int:
        calls = sum(len(call.name) + len(call.arguments) for call in self.tool_calls)
        return len(self.content) + len(self.reasoning_content) + calls + sum(map(len, self.files))

    @property
    def files(self) -> tuple[bytes, ...]:
        return self.images + self.videos + self.audio

    def visuals(self) -> list[Visual]:
        """Returns the images and the videos in their order in the message."""
        kinds = self.placed_kinds or _kinds(self.images, self.videos)
        places = self.places or (0,) * len(kinds)
        files = {"image": iter(self.images), "video": iter(self.videos)}
        return [Visual(kind, next(files[kind]), place) for kind, place in zip(kinds, places, strict=True)]


def _kinds(images: Sequence[bytes], videos: Sequence[bytes]) -> tuple[str, ...]:
    return ("image",) * len(images) + ("video",) * len(videos)


_prompt_text = text(MAX_PROMPT_BYTES)


def _tool_calls(value: object) -> tuple[ToolCall, ...]:
    def call(each: object) -> ToolCall:
        match each:
            case {"function": {"name": name, "arguments": arguments}} if isinstance(each, dict):
                return ToolCall(_prompt_text(each.get("id") or ""), _prompt_text(name), _prompt_text(arguments))
        raise ValueError(f"each must have a function with a name and arguments, not {shown(each)}")

    if not isinstance(value, list):
        raise ValueError(f"must be a list, not {shown(value)}")
    return tuple(map(call, value))


_CHECKS = {
    "role": text(64),
    "content": _prompt_text,
    "reasoning_content": _prompt_text,
    "tool_calls": _tool_calls,
    "tool_call_id": _prompt_text,
}


def parse_messages(source: str, all_files: Mapping[str, Sequence[bytes]]) -> tuple[Message, ...]:
    """Parses a chat. Each image, video or audio part takes the next such file, and the last message takes the rest."""
    chat = parse_json("messages", source)
    if not isinstance(chat, list) or not chat:
        raise FieldError("messages", "must be a JSON list of at least one message")
    files = {kind: list(of_kind) for kind, of_kind in all_files.items()}
    messages = []
    for index, item in enumerate(chat):
        if not isinstance(item, dict) or item.get("role") is None or not _has_content(item):
            raise FieldError(f"messages[{index}]", "must be an object with role and content")
        try:
            messages.append(_message(item, files))
        except FieldError as error:
            raise FieldError(f"messages[{index}].{error.field}", error.cause) from None
    messages[-1] = with_files(messages[-1], files)
    return tuple(messages)


def _message(item: dict[str, object], files: dict[str, list[bytes]]) -> Message:
    """Parses one message, and takes the files that its parts name out of `files`."""
    content = item.get("content")
    taken: dict[str, list[bytes]] = {kind: [] for kind in files}
    places = []
    placed_kinds = []
    if isinstance(content, list):
        texts = []
        length = 0
        for part in content:
            texts.append(_part(part, files, taken))
            length += len(texts[-1])
            if part["type"] in ("image", "video"):
                places.append(length)
                placed_kinds.append(part["type"])
        content = "".join(texts)
    fields = parse_fields(_CHECKS, item | {"content": "" if content is None else content})
    return replace(with_files(Message(**fields), taken), places=tuple(places), placed_kinds=tuple(placed_kinds))


def with_files(message: Message, files: Mapping[str, Sequence[bytes]]) -> Message:
    """Adds files of each kind. Images and videos go after the text if the message places others, and else before it."""
    if message.places:
        kinds = _kinds(files["image"], files["video"])
        places = message.places + (len(message.content),) * len(kinds)
        message = replace(message, places=places, placed_kinds=message.placed_kinds + kinds)
    return replace(
        message,
        images=(*message.images, *files["image"]),
        videos=(*message.videos, *files["video"]),
        audio=(*message.audio, *files["audio"]),
    )


def _has_content(item: dict[str, object]) -> bool:
    return item.get("content") is not None or bool(item.get("tool_calls"))


def _part(part: object, left: dict[str, list[bytes]], taken: dict[str, list[bytes]]) -> str:
    match part:
        case {"type": "text", "text": str(part_text), **rest} if not rest:
            return part_text
        case {"type": "image" | "video" | "audio" as kind, **rest} if not rest:
            if not left[kind]:
                raise FieldError("content", f"has more parts of the type {kind} than that tensor has files")
            taken[kind].append(left[kind].pop(0))
            return ""
    cause = f"must be a string, or a list of text, image, video and audio parts; it has {shown(part)}"
    raise FieldError("content", cause)
