"""Decides which stages a request needs."""

from collections.abc import Sequence

from msgspec.structs import replace

from omni_backend.config.params import ImageParams, SpeechParams
from omni_backend.config.query import ListInputs, ListVoices, Query, Tokenize, Validate
from omni_backend.config.roles import Role
from omni_backend.errors import invalid

_SPEECH_ROLES = (Role.SPEAK, Role.TALK, Role.VOCODE)
_TEXT_ROLES = (Role.GENERATE, Role.PREFILL, Role.DECODE)
_PROMPT_ROLES = (Role.GENERATE, Role.PREFILL, Role.DRAW, Role.ENCODE)


def route(roles: Sequence[Role], query: Query) -> list[int]:
    """Returns the indices of the consecutive stages that a request goes through.

    Raises RequestError if the request asks for something that no stage does.
    """
    params = query.params
    if isinstance(query.admin, ListInputs):
        return _first_with_role(roles, _PROMPT_ROLES, field="list_inputs", ability="answers a prompt")
    if isinstance(query.admin, Tokenize):
        return _first_with_role(roles, _TEXT_ROLES, field="tokenize", ability="generates text")
    if isinstance(query.admin, ListVoices):
        return _first_with_role(roles, _SPEECH_ROLES, field="list_voices", ability="speaks")
    if isinstance(params, ImageParams) and params.answers:
        return [0]
    if isinstance(query.admin, Validate):  # Without denoising, a decoder would have no latents to check.
        return [index for index, role in enumerate(roles) if role is not Role.RENDER]
    if isinstance(params, SpeechParams):
        needed = _roles_for_speech(roles, query, params)
        return [index for index, role in enumerate(roles) if role in needed]
    return list(range(len(roles)))


def _roles_for_speech(roles: Sequence[Role], query: Query, params: SpeechParams) -> set[Role]:
    needed = set(roles)
    if params.transcribe:
        if Role.TRANSCRIBE not in roles:
            raise invalid("transcribe", "this pipeline has no stage that transcribes")
        needed = {Role.TRANSCRIBE}
    elif params.verbatim:
        if roles[-1] not in _SPEECH_ROLES:
            raise invalid("verbatim", "this pipeline has no stage that speaks")
        if Role.SPEAK in roles:  # A talker, by contrast, needs the language model's embeddings of the text.
            needed = {Role.SPEAK}
    elif needed.isdisjoint(_TEXT_ROLES):
        field = "verbatim" if Role.SPEAK in roles else "transcribe"
        raise invalid(field, "must be true: no stage writes an answer")
    if not any(message.audio for message in query.messages):
        needed.discard(Role.TRANSCRIBE)
    if "audio" not in params.modalities:
        needed.difference_update(_SPEECH_ROLES)
    if needed.isdisjoint(_TEXT_ROLES) and any(message.images for message in query.messages):
        raise invalid("image", "this model reads no images")
    if params.language and Role.TRANSCRIBE not in roles:
        raise invalid("language", "this pipeline has no stage that transcribes")
    return needed


def _first_with_role(roles: Sequence[Role], wanted: Sequence[Role], field: str, ability: str) -> list[int]:
    for index, role in enumerate(roles):
        if role in wanted:
            return [index]
    raise invalid(field, f"this pipeline has no stage that {ability}")


def with_transcripts(query: Query, texts: Sequence[str]) -> Query:
    """Replaces the audio in a query's messages by its transcripts. `texts` has one for each message with audio."""
    transcripts = iter(texts)
    messages = []
    for message in query.messages:
        if message.audio:
            content = f"{next(transcripts)}\n{message.content}".strip()
            messages.append(replace(message, content=content, audio=(), places=(), placed_kinds=()))
        else:
            messages.append(message)
    return replace(query, messages=tuple(messages))
