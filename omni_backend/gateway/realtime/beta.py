"""Converts a transcription session's settings from and to their form in the beta version of OpenAI's Realtime API."""

from typing import Any, Literal

from omni_backend.gateway.fields import Json, StrictModel, ignored
from omni_backend.gateway.realtime.events import NO_SCORES, NOT_FILTERED

_FORMATS = {"pcm16": "audio/pcm", "g711_ulaw": "audio/pcmu", "g711_alaw": "audio/pcma"}


class BetaSettings(StrictModel):
    input_audio_format: Literal["pcm16", "g711_ulaw", "g711_alaw"] | None = None
    input_audio_transcription: dict[str, Any] | None = None
    turn_detection: dict[str, Any] | None = None

    UNUSED = {
        **ignored("client_secret", "modalities", "id", "object"),
        "include": NO_SCORES,
        "input_audio_noise_reduction": NOT_FILTERED,
    }


def current_form(session: Json) -> Json:
    """Returns the changes in a `transcription_session.update` as those of a `session.update`."""
    given = BetaSettings.model_validate(session)
    audio_in: Json = {}
    if given.input_audio_format:
        audio_in["format"] = {"type": _FORMATS[given.input_audio_format]}
    if given.input_audio_transcription:
        audio_in["transcription"] = given.input_audio_transcription
    if "turn_detection" in session:  # A null turns it off.
        audio_in["turn_detection"] = given.turn_detection
    return {"audio": {"input": audio_in}}


def older_form(audio_in: Json) -> Json:
    """Returns a session's `audio.input` as the fields of a beta session."""
    format_name = next(name for name, media_type in _FORMATS.items() if media_type == audio_in["format"]["type"])
    return {
        "input_audio_format": format_name,
        "input_audio_transcription": audio_in["transcription"],
        "turn_detection": audio_in["turn_detection"],
    }
