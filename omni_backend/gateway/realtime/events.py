"""What a realtime client may send."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, TypeAdapter, model_validator

from omni_backend.gateway import wire
from omni_backend.gateway.audio import VoiceId
from omni_backend.gateway.fields import ONLY_FUNCTIONS, Items, Json, Strict, hints, idle, refused
from omni_backend.gateway.messages import DETAIL
from omni_backend.gateway.realtime.items import MAX_ITEMS
from omni_backend.gateway.realtime.turns import Detection
from omni_backend.gateway.responses import Reasoning
from omni_backend.gateway.tools import Tool, Tools
from omni_backend.media.audio_encoder import RATE, TELEPHONE_RATE

Id = Annotated[str, Field(min_length=1, max_length=128)]


class AudioFormat(Strict):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _at_its_rate(self) -> Self:
        if self.rate not in (None, own := RATE if self.kind == "pcm" else TELEPHONE_RATE):
            raise ValueError(f"the rate of {self.type} is {own}")
        self.rate = RATE if self.kind == "pcm" else None
        return self

    @property
    def kind(self) -> str:
        return self.type.removeprefix("audio/")


class Transcription(Strict):
    model: str | None = None  # whichever is named, the pipeline's own transcribes
    language: str | None = None
    prompt: str | None = None

    UNUSED = hints("delay") | {
        "keywords": idle("put them in the prompt"),
        "languages": idle("give one language, or none"),
    }


class AudioIn(Strict):
    format: AudioFormat = AudioFormat(rate=RATE)
    transcription: Transcription = Transcription()
    turn_detection: Detection | Literal[False] = Detection()

    UNUSED = {"noise_reduction": idle("audio is heard as it comes")}

    @model_validator(mode="wrap")
    @classmethod
    def _null_turns_detection_off(cls, fields: Any, validate: Any) -> Any:
        off = isinstance(fields, dict) and fields.get("turn_detection", ...) is None
        return validate(fields | {"turn_detection": False} if off else fields)


class AudioOut(Strict):
    format: AudioFormat = AudioFormat(rate=RATE)
    voice: str | VoiceId | None = None
    speed: float | None = None


class Audio(Strict):
    input: AudioIn = AudioIn()
    output: AudioOut = AudioOut()


class Content(Strict):
    type: Literal["input_text", "output_text", "input_audio", "output_audio", "input_image"]
    text: str = ""
    transcript: str = ""
    audio: str = ""
    image_url: str = ""

    UNUSED = DETAIL

    @model_validator(mode="after")
    def _readable(self) -> Self:
        if self.type == "output_audio" and self.audio and not (self.transcript or self.text):
            raise ValueError("needs a transcript, since a model reads its earlier answers as text")
        return self


class NewItem(Strict):
    type: Literal["message", "function_call", "function_call_output"]
    id: Id | None = None
    role: Literal["system", "user", "assistant"] | None = None
    content: Items[Content] = []
    call_id: Id | None = None
    name: str = ""
    arguments: str = ""
    output: str = ""

    UNUSED = hints("object", "status")

    @model_validator(mode="after")
    def _whole(self) -> Self:
        needed = {"message": ("role", "content"), "function_call": ("name",), "function_call_output": ("call_id",)}
        if missing := [name for name in needed[self.type] if not getattr(self, name)]:
            raise ValueError(f"needs a {missing[0]}")
        return self


class Reference(Strict):
    type: Literal["item_reference"]
    id: str


class Settings(Strict, Tools):
    """A session's."""

    type: Literal["realtime"] = "realtime"
    model: str | None = None
    instructions: str = ""
    tools: Annotated[Items[Tool], ONLY_FUNCTIONS] = []
    output_modalities: Items[Literal["text", "audio"]] = Field(default=["audio"], min_length=1)
    max_output_tokens: int | Literal["inf"] = "inf"
    temperature: float | None = None
    audio: Audio = Audio()
    reasoning: Reasoning | None = None
    truncation: Literal["auto", "disabled"] | Json = "auto"  # a ratio to retain is only a way to save on the cache
    metadata: dict[str, str] | None = None

    UNUSED = {
        **hints("tracing", "id", "object"),
        "include": idle("a transcript has no scores"),
        "prompt": refused(f"{wire.NO_STORE}; give instructions"),
    }


class ResponseSettings(Settings):
    """A response can override the session's for itself."""

    conversation: Literal["auto", "none"] = "auto"
    input: Items[Annotated[NewItem | Reference, Field(discriminator="type")]] | None = Field(None, max_length=MAX_ITEMS)


S = TypeVar("S", bound=Settings)


def updated(settings: Settings, changes: Json, kind: type[S]) -> S:
    def merged(key: str, old: Any, new: Any) -> Any:
        if key in ("format", "tool_choice", "truncation") or not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        return old | {inner: merged(inner, old.get(inner), value) for inner, value in new.items()}

    return kind.model_validate(merged("", settings.model_dump(), changes))


class _Event(Strict):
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
