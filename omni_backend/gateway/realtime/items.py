"""Holds a realtime session's conversation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from omni_backend.config.params import MAX_PROMPT_BYTES
from omni_backend.config.query import MAX_FILES
from omni_backend.gateway.errors import bad
from omni_backend.gateway.fields import Json
from omni_backend.gateway.messages import Chat, File

MAX_ITEMS = 1024
MAX_BYTES = 32 << 20
CHARACTERS_PER_MS = 0.015  # the approximate pace of speech
MESSAGE_OVERHEAD_BYTES = 256  # allows for the JSON around an item's text


@dataclass(eq=False)
class Item:
    """Holds one item of the conversation: a message, a function call, or a function's output."""

    id: str
    role: str  # a message's role, or else function_call or function_call_output
    text: str = ""  # for a function call, its arguments
    images: list[bytes] = field(default_factory=list)
    audio: list[bytes] = field(default_factory=list)  # WAV files, until they are transcribed
    spoken: bool = False
    status: str = "completed"
    milliseconds: int = 0  # the duration of an answer's audio
    call_id: str = ""
    name: str = ""

    @property
    def size(self) -> int:
        return len(self.text) + sum(map(len, self.images + self.audio))

    @property
    def text_field(self) -> Json:
        """Returns the text under the key that OpenAI's API uses for this kind of item."""
        key = "transcript" if self.spoken else "text"
        return {key: self.text}

    def to_json(self) -> Json:
        common: Json = {"id": self.id, "object": "realtime.item", "type": self.role, "status": self.status}
        if self.role == "function_call":
            return common | {"call_id": self.call_id, "name": self.name, "arguments": self.text}
        if self.role == "function_call_output":
            return common | {"call_id": self.call_id, "output": self.text}
        content = []
        if self.status != "in_progress":
            direction = "output" if self.role == "assistant" else "input"
            modality = "audio" if self.spoken else "text"
            content.append({"type": f"{direction}_{modality}", **self.text_field})
        return common | {"type": "message", "role": self.role, "content": content}

    def truncate(self, milliseconds: int) -> None:
        """Shortens an answer to the part that was played, so that the model does not remember saying the rest."""
        is_complete = self.status == "completed"
        if is_complete and milliseconds >= self.milliseconds:
            return
        characters_per_ms = len(self.text) / self.milliseconds if is_complete else CHARACTERS_PER_MS
        self.text = self.text[: int(characters_per_ms * milliseconds)]
        self.milliseconds = milliseconds


class Conversation:
    """Holds a session's items in order, within limits on their number and size."""

    def __init__(self) -> None:
        self._items: list[Item] = []
        self.truncates = True  # at a limit, the oldest items are dropped; otherwise a new item is refused

    def find(self, item_id: str) -> Item:
        for item in self._items:
            if item.id == item_id:
                return item
        raise bad("item_id", "no item has it")

    def insert(self, item: Item, after: str | None = None) -> str | None:
        """Inserts an item after the one with the id `after`, or at the end. Returns the id of the item before it."""
        if any(other.id == item.id for other in self._items):
            raise bad("item.id", "is in use")
        if after is None:
            index = len(self._items)
        elif after == "root":
            index = 0
        else:
            index = self._items.index(self.find(after)) + 1
        previous_id = self._items[index - 1].id if index else None

        # The change is made on a copy, so that a refused item drops nothing.
        kept = self._items.copy()
        kept.insert(index, item)
        size = sum(other.size for other in kept)
        droppable = (other for other in self._items if self.truncates and other.role != "system")
        while len(kept) > MAX_ITEMS or size > MAX_BYTES:
            oldest = next(droppable, None)
            if oldest is None:
                raise bad("item", f"the conversation is at its limit of {MAX_ITEMS} items or {MAX_BYTES} bytes")
            kept.remove(oldest)
            size -= oldest.size
        self._items = kept
        return previous_id

    def remove(self, item: Item) -> None:
        self._items = [other for other in self._items if other is not item]

    def latest(self) -> list[Item]:
        """Returns the newest items that fit in one request, and every system message.

        Triton's model then drops those that exceed its context length.
        """
        kept: list[Item] = []
        num_images = 0
        num_audio = 0
        size = 0
        for item in reversed(self._items):
            num_images += len(item.images)
            num_audio += len(item.audio)
            size += len(json.dumps(item.text)) + MESSAGE_OVERHEAD_BYTES
            files_fit = num_images <= MAX_FILES["image"] and num_audio <= MAX_FILES["audio"]
            fits = files_fit and size <= MAX_PROMPT_BYTES // 2
            is_newest = not kept
            if fits or is_newest or not self.truncates or item.role == "system":
                kept.append(item)
        return kept[::-1]


def chat_of(instructions: str, items: Sequence[Item]) -> Chat:
    chat = Chat("item")
    if instructions:
        chat.add("system", [instructions])
    for item in items:
        if item.role == "function_call":
            chat.add_call(item.call_id, item.name, item.text)
        elif item.role == "function_call_output":
            chat.add("tool", [item.text], tool_call_id=item.call_id)
        elif item.size:  # an answer that failed, or was interrupted at once, is empty
            images = [File("image", file) for file in item.images]
            audio = [File("audio", file) for file in item.audio]
            chat.add(item.role, [*images, *audio, item.text])
    return chat
