"""What a realtime client may send."""

from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, model_validator

from omni_backend.gateway import wire
from omni_backend.gateway.audio import VoiceId
from omni_backend.gateway.chat import Empty
from omni_backend.gateway.realtime.turns import Detection

Id = Annotated[str, Field(min_length=1, max_length=128)]


class Pcm(wire.Strict):
    type: Literal["audio/pcm"] = "audio/pcm"
    rate: Literal[24000] = 24000


class Transcription(wire.Strict):
    model: str | None = None  # whichever is named, the pipeline's own transcribes
    language: str | None = None


class AudioIn(wire.Strict):
    format: Pcm = Pcm()
    transcription: Transcription = Transcription()
    turn_detection: Detection | Literal[False] = Detection()

    @model_validator(mode="wrap")
    @classmethod
    def _null_turns_detection_off(cls, fields: Any, validate: Any) -> Any:
        off = isinstance(fields, dict) and fields.get("turn_detection", ...) is None
        return validate(fields | {"turn_detection": False} if off else fields)


class AudioOut(wire.Strict):
    format: Pcm = Pcm()
    voice: str | VoiceId | None = None
    speed: float | None = None


class Audio(wire.Strict):
    input: AudioIn = AudioIn()
    output: AudioOut = AudioOut()


class Settings(wire.Strict):
    """A session's. A response can override them for itself."""

    type: Literal["realtime"] = "realtime"
    model: str | None = None
    instructions: str = ""
    output_modalities: wire.Items[Literal["text", "audio"]] = Field(default=["audio"], min_length=1)
    max_output_tokens: int | Literal["inf"] = "inf"
    temperature: float | None = None
    audio: Audio = Audio()
    tools: Empty = []
    tool_choice: Literal["auto", "none"] = "auto"
    metadata: dict[str, str] | None = None

    def updated(self, changes: dict[str, Any]) -> "Settings":
        def merged(old: Any, new: Any) -> Any:
            both = isinstance(old, dict) and isinstance(new, dict)
            return old | {key: merged(old.get(key), value) for key, value in new.items()} if both else new

        return Settings.model_validate(merged(self.model_dump(), changes))


class Content(wire.Strict):
    type: Literal["input_text", "output_text", "input_audio", "input_image"]
    text: str = ""
    audio: str = ""
    image_url: str = ""
    detail: Literal["auto", "high"] = "auto"


class NewItem(wire.Strict):
    type: Literal["message"]
    role: Literal["system", "user", "assistant"]
    content: wire.Items[Content] = Field(min_length=1)
    id: Id | None = None
    object: Literal["realtime.item"] = "realtime.item"
    status: str | None = None


class _Event(wire.Strict):
    event_id: str | None = None


class SessionUpdate(_Event):
    type: Literal["session.update"]
    session: dict[str, Any]


class Append(_Event):
    type: Literal["input_audio_buffer.append"]
    audio: str


class BufferEvent(_Event):
    type: Literal["input_audio_buffer.commit", "input_audio_buffer.clear"]


class ItemCreate(_Event):
    type: Literal["conversation.item.create"]
    item: NewItem
    previous_item_id: str | None = None


class ItemEvent(_Event):
    type: Literal["conversation.item.delete", "conversation.item.retrieve"]
    item_id: str


class Truncate(_Event):
    type: Literal["conversation.item.truncate"]
    item_id: str
    content_index: Literal[0] = 0
    audio_end_ms: int = Field(ge=0)


class ResponseCreate(_Event):
    type: Literal["response.create"]
    response: dict[str, Any] = {}


class ResponseCancel(_Event):
    type: Literal["response.cancel"]
    response_id: str | None = None


Event = SessionUpdate | Append | BufferEvent | ItemCreate | ItemEvent | Truncate | ResponseCreate | ResponseCancel
parse_event = TypeAdapter[Event](Annotated[Event, Field(discriminator="type")]).validate_python
