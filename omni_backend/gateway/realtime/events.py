"""Defines the events that a realtime client may send, and the session's settings."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import Field, TypeAdapter, model_validator

from omni_backend.gateway import wire
from omni_backend.gateway.audio import VoiceId
from omni_backend.gateway.fields import ONLY_FUNCTIONS, FailFastList, Json, StrictModel, ignored, no_effect, refused
from omni_backend.gateway.messages import IMAGE_DETAIL_FIELD
from omni_backend.gateway.realtime.items import MAX_ITEMS
from omni_backend.gateway.realtime.turns import TurnDetection
from omni_backend.gateway.responses import Reasoning
from omni_backend.gateway.tools import Tool, Tools
from omni_backend.media.audio_encoder import RATE, TELEPHONE_RATE

Id = Annotated[str, Field(min_length=1, max_length=128)]
_REQUIRED_ITEM_FIELDS = {
    "message": ("role", "content"),
    "function_call": ("name",),
    "function_call_output": ("call_id",),
}
_REPLACED_WHOLE = ("format", "tool_choice", "truncation")  # an update does not merge into these objects
NO_SCORES = no_effect("a transcript has no scores")
NOT_FILTERED = no_effect("input audio is not filtered")


class AudioFormat(StrictModel):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        expected = RATE if self.kind == "pcm" else TELEPHONE_RATE
        if self.rate not in (None, expected):
            raise ValueError(f"the rate of {self.type} is {expected}")
        self.rate = RATE if self.kind == "pcm" else None
        return self

    @property
    def kind(self) -> str:
        return self.type.removeprefix("audio/")


class Transcription(StrictModel):
    model: str | None = None  # In a conversation, the pipeline's own model transcribes, whichever is named here.
    language: str | None = None
    prompt: str | None = None

    UNUSED = ignored("delay") | {
        "keywords": no_effect("put them in the prompt"),
        "languages": no_effect("give one language, or none"),
    }

    @property
    def parameters(self) -> Json:
        """Returns these settings as the parameters of Triton's model."""
        return {"language": self.language, "transcription_prompt": self.prompt}


class AudioIn(StrictModel):
    format: AudioFormat = AudioFormat(rate=RATE)
    transcription: Transcription = Transcription()
    turn_detection: TurnDetection | Literal[False] = TurnDetection()

    UNUSED = {"noise_reduction": NOT_FILTERED}

    @model_validator(mode="wrap")
    @classmethod
    def _null_turns_detection_off(cls, fields: Any, validate: Any) -> Any:
        """Keeps an explicit null as False, since a null would otherwise stand for the default."""
        if isinstance(fields, dict) and "turn_detection" in fields and fields["turn_detection"] is None:
            fields = fields | {"turn_detection": False}
        return validate(fields)

    def to_json(self) -> Json:
        detection = self.turn_detection.to_json() if self.turn_detection else None
        return self.model_dump(exclude_none=True) | {"turn_detection": detection}


class AudioOut(StrictModel):
    format: AudioFormat = AudioFormat(rate=RATE)
    voice: str | VoiceId | None = None
    speed: float | None = None


class Audio(StrictModel):
    input: AudioIn = AudioIn()
    output: AudioOut = AudioOut()


class Content(StrictModel):
    type: Literal["input_text", "output_text", "input_audio", "output_audio", "input_image"]
    text: str = ""
    transcript: str = ""
    audio: str = ""
    image_url: str = ""

    UNUSED = IMAGE_DETAIL_FIELD

    @model_validator(mode="after")
    def _check_transcript(self) -> Self:
        if self.type == "output_audio" and self.audio and not (self.transcript or self.text):
            raise ValueError("needs a transcript, since a model reads its earlier answers as text")
        return self


class NewItem(StrictModel):
    type: Literal["message", "function_call", "function_call_output"]
    id: Id | None = None
    role: Literal["system", "user", "assistant"] | None = None
    content: FailFastList[Content] = []
    call_id: Id | None = None
    name: str = ""
    arguments: str = ""
    output: str = ""

    UNUSED = ignored("object", "status")

    @model_validator(mode="after")
    def _check_required_fields(self) -> Self:
        for name in _REQUIRED_ITEM_FIELDS[self.type]:
            if not getattr(self, name):
                raise ValueError(f"needs a {name}")
        return self


class Reference(StrictModel):
    type: Literal["item_reference"]
    id: str


class Settings(StrictModel, Tools, wire.GraphOptions):
    """Holds a session's settings."""

    type: Literal["realtime"] = "realtime"
    model: str | None = None
    instructions: str = ""
    tools: Annotated[FailFastList[Tool], ONLY_FUNCTIONS] = []
    output_modalities: FailFastList[Literal["text", "audio"]] = Field(default=["audio"], min_length=1)
    max_output_tokens: int | Literal["inf"] = "inf"
    temperature: float | None = None
    audio: Audio = Audio()
    reasoning: Reasoning | None = None
    # An object gives a retention ratio, which only serves to save on OpenAI's cache. It is treated as "auto".
    truncation: Literal["auto", "disabled"] | Json = "auto"
    metadata: dict[str, str] | None = None

    UNUSED = {
        **ignored("tracing", "id", "object"),
        "include": NO_SCORES,
        "prompt": refused(f"{wire.NO_STORE}; give instructions"),
    }


class ResponseSettings(Settings):
    """Holds the settings of one response, which may override the session's."""

    conversation: Literal["auto", "none"] = "auto"
    input: FailFastList[Annotated[NewItem | Reference, Field(discriminator="type")]] | None = Field(
        None, max_length=MAX_ITEMS
    )


class TranscriptionAudio(StrictModel):
    input: AudioIn = AudioIn()


class TranscriptionSettings(StrictModel, wire.GraphOptions):
    """Holds the settings of a session that only transcribes."""

    type: Literal["transcription"] = "transcription"
    audio: TranscriptionAudio = TranscriptionAudio()

    UNUSED = ignored("id", "object") | {"include": NO_SCORES}


S = TypeVar("S", bound=Settings)
M = TypeVar("M", bound=StrictModel)


def updated(settings: StrictModel, changes: Json, settings_class: type[M]) -> M:
    """Returns the settings with the changes merged in, object by object, and validated as `settings_class`."""

    def merge(key: str, old: Any, new: Any) -> Any:
        if key in _REPLACED_WHOLE or not (isinstance(old, dict) and isinstance(new, dict)):
            return new
        return old | {name: merge(name, old.get(name), value) for name, value in new.items()}

    return settings_class.model_validate(merge("", settings.model_dump(), changes))


class _Event(StrictModel):
    event_id: str | None = None


class SessionUpdate(_Event):
    type: Literal["session.update"]
    session: dict[str, Any]


class TranscriptionSessionUpdate(_Event):
    type: Literal["transcription_session.update"]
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


Event = (
    SessionUpdate
    | TranscriptionSessionUpdate
    | Append
    | BufferEvent
    | ItemCreate
    | ItemEvent
    | Truncate
    | ResponseCreate
    | ResponseCancel
)
parse_event = TypeAdapter[Event](Annotated[Event, Field(discriminator="type")]).validate_python
