"""Chooses between a request's recording, a stored voice and a built-in voice, before a speech runner gets it."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from omni_backend.config.params import SpeechParams, StoredVoice
from omni_backend.config.query import Query
from omni_backend.config.voice_admin import CANNOT_CLONE, StoreVoice
from omni_backend.errors import invalid, shown, warn
from omni_backend.runners.base import Runner
from omni_backend.runners.voices import OPENAI_VOICES, find_voice


def list_voices(runner: Runner[Any]) -> dict[str, Any]:
    return {"voices": list(_built_in(runner)), "clones_voices": _clones(runner)}


def with_voice_chosen(query: Query, runner: Runner[Any]) -> Query:
    """Returns a query that has either `ref_audio`, or in `voice` a name that is no stored voice's."""
    params = query.params
    assert isinstance(params, SpeechParams)
    if params.ref_text.isspace():  # The model would take it as a transcript in which nothing is said.
        params = replace(params, ref_text="")
    if params.ref_audio:
        if not _clones(runner):
            raise invalid("ref_audio", CANNOT_CLONE)
        if isinstance(query.admin, StoreVoice) and find_voice(query.admin.name, _built_in(runner)):
            raise invalid("store_voice", f"{shown(query.admin.name)} is the name of a built-in voice")
        if params.voice is not None:
            warn("voice", "has no effect: ref_audio gives the voice")
        return replace(query, params=replace(params, voice=None))
    if params.voice is None:
        return replace(query, params=params)
    stored = params.stored_voice
    params = replace(params, stored_voice=None)
    if find_voice(params.voice or "", _built_in(runner)):
        if stored and _clones(runner):
            warn("voice", f"{shown(params.voice)} is a built-in voice, so the stored voice of that name is not used")
    elif stored:
        params = _with_recording(params, stored, runner)
    elif _clones(runner):
        others = ", ".join(_built_in(runner)) or "none"
        raise invalid("voice", f"no voice {shown(params.voice)} is stored, and the built-in voices are {others}")
    return replace(query, params=params)


def _with_recording(params: SpeechParams, stored: StoredVoice, runner: Runner[Any]) -> SpeechParams:
    if not _clones(runner):
        # With a problem, there may be no such voice. And OpenAI's clients must send one of its names to any model.
        if stored.problem or (params.voice or "").lower() in OPENAI_VOICES:
            return params
        raise invalid("voice", f"{shown(params.voice)} is a stored voice, and {CANNOT_CLONE}")
    if stored.problem:
        raise invalid("voice", f"the stored voice {shown(params.voice)} {stored.problem}")
    if params.task_type not in (None, "Base"):
        warn("task_type", "has no effect: a stored voice is always cloned")
    ref_text = params.ref_text or stored.ref_text
    return replace(
        params,
        voice=None,
        task_type=None,
        ref_audio=stored.recording,
        ref_text=ref_text,
        x_vector_only_mode=params.x_vector_only_mode or not ref_text,
    )


def _built_in(runner: Runner[Any]) -> Sequence[str]:
    return getattr(runner, "voices", ())


def _clones(runner: Runner[Any]) -> bool:
    return getattr(runner, "clones_voices", False)
