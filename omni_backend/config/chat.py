"""A chat's messages, parsed from their JSON."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from omni_backend.config.fields import FieldError, parse_fields, parse_json, text
from omni_backend.config.params import MAX_PROMPT_BYTES
from omni_backend.errors import shown


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str  # JSON, if the model wrote it well


class Message(Struct, frozen=True, omit_defaults=True):
    role: str
    content: str
    images: tuple[bytes, ...] = ()
    audio: tuple[bytes, ...] = ()  # the pieces of one recording
    image_places: tuple[int, ...] = ()  # in `content`, for the last of the images. The others stand before it.
    reasoning_content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""

    @property
    def size(self) -> int:
        calls = sum(len(call.name) + len(call.arguments) for call in self.tool_calls)
        return len(self.content) + len(self.reasoning_content) + calls + sum(map(len, self.images + self.audio))


_words = text(MAX_PROMPT_BYTES)


def _tool_calls(value: object) -> tuple[ToolCall, ...]:
    def call(each: object) -> ToolCall:
        match each:
            case {"function": {"name": name, "arguments": arguments}} if isinstance(each, dict):
                return ToolCall(_words(each.get("id") or ""), _words(name), _words(arguments))
        raise ValueError(f"each must have a function with a name and arguments, not {shown(each)}")

    if not isinstance(value, list):
        raise ValueError(f"must be a list, not {shown(value)}")
    return tuple(map(call, value))


_CHECKS = {
    "role": text(64),
    "content": _words,
    "reasoning_content": _words,
    "tool_calls": _tool_calls,
    "tool_call_id": _words,
}


def parse_messages(source: str, images: Sequence[bytes], audio: Sequence[bytes]) -> tuple[Message, ...]:
    """A part of the type image or audio takes the next of those files. The last message takes any that are left."""
    chat = parse_json("messages", source)
    if not isinstance(chat, list) or not chat:
        raise FieldError("messages", "must be a JSON list of at least one message")
    messages, left = [], {"image": list(images), "audio": list(audio)}
    for i, item in enumerate(chat):
        if not isinstance(item, dict) or item.get("role") is None or not _says_something(item):
            raise FieldError(f"messages[{i}]", "must be an object with role and content")
        taken: dict[str, list[bytes]] = {"image": [], "audio": []}
        places: list[int] = []
        try:
            if isinstance(parts := item.get("content"), list):
                item["content"] = ""
                for part in parts:
                    item["content"] += _part(part, left, taken)
                    places += [len(item["content"])] * (part["type"] == "image")
            fields = parse_fields(_CHECKS, item | {"content": "" if item.get("content") is None else item["content"]})
        except FieldError as error:
            raise FieldError(f"messages[{i}].{error.field}", error.cause) from None
        fields |= {"images": tuple(taken["image"]), "audio": tuple(taken["audio"])}
        messages.append(Message(**fields, image_places=tuple(places)))
    last = messages.pop()
    places = [*last.image_places, *[len(last.content)] * len(left["image"])] if last.image_places else []
    images, audio = (*last.images, *left["image"]), (*last.audio, *left["audio"])
    return *messages, replace(last, images=images, audio=audio, image_places=tuple(places))


def _says_something(item: dict[str, object]) -> bool:
    return item.get("content") is not None or bool(item.get("tool_calls"))


def _part(part: object, left: dict[str, list[bytes]], taken: dict[str, list[bytes]]) -> str:
    match part:
        case {"type": "text", "text": str(words), **rest} if not rest:
            return words
        case {"type": "image" | "audio" as kind, **rest} if not rest:
            if not left[kind]:
                raise FieldError("content", f"has more parts of the type {kind} than that tensor has files")
            taken[kind].append(left[kind].pop(0))
            return ""
    raise FieldError("content", f"must be a string, or a list of text, image and audio parts; it has {shown(part)}")
