"""Which stages a request needs."""

from collections.abc import Sequence

from msgspec.structs import replace

from omni_backend.config.params import ImageParams, SpeechParams
from omni_backend.config.query import ListInputs, ListVoices, Query, Tokenize, Validate
from omni_backend.config.roles import Role
from omni_backend.errors import invalid

_SOUND = (Role.SPEAK, Role.TALK, Role.VOCODE)
_WRITES = (Role.GENERATE, Role.PREFILL, Role.DECODE)
_READS_PROMPT = (Role.GENERATE, Role.PREFILL, Role.DRAW, Role.ENCODE)


def route(roles: Sequence[Role], query: Query) -> list[int]:
    """Neighbours, in order. Raises if the request asks for what none of them does."""
    params = query.params
    if isinstance(query.admin, ListInputs):
        return _first(roles, _READS_PROMPT, "list_inputs", "answers a prompt")
    if isinstance(params, ImageParams) and params.answers:
        return [0]
    if isinstance(query.admin, Tokenize):
        return _first(roles, _WRITES, "tokenize", "writes")
    if isinstance(query.admin, ListVoices):
        return _first(roles, _SOUND, "list_voices", "speaks")
    if isinstance(query.admin, Validate):
        return [index for index, role in enumerate(roles) if role is not Role.RENDER]
    if not isinstance(params, SpeechParams):
        return list(range(len(roles)))
    wanted = set(roles)
    if params.transcribe:
        if Role.TRANSCRIBE not in roles:
            raise invalid("transcribe", "this pipeline has no stage that transcribes")
        wanted = {Role.TRANSCRIBE}
    elif params.verbatim:
        if roles[-1] not in _SOUND:
            raise invalid("verbatim", "this pipeline has no stage that speaks")
        wanted = {Role.SPEAK} if Role.SPEAK in roles else wanted
    elif not wanted & set(_WRITES):
        raise invalid("verbatim" if Role.SPEAK in roles else "transcribe", "must be true: no stage writes an answer")
    if not any(message.audio for message in query.messages):
        wanted.discard(Role.TRANSCRIBE)
    if "audio" not in params.modalities:
        wanted -= set(_SOUND)
    if wanted.isdisjoint(_WRITES) and any(message.images for message in query.messages):
        raise invalid("image", "this model reads no images")
    if params.language and Role.TRANSCRIBE not in roles:
        raise invalid("language", "this pipeline has no stage that transcribes")
    return [index for index, role in enumerate(roles) if role in wanted]


def _first(roles: Sequence[Role], wanted: Sequence[Role], field: str, verb: str) -> list[int]:
    if not (found := [index for index, role in enumerate(roles) if role in wanted]):
        raise invalid(field, f"this pipeline has no stage that {verb}")
    return found[:1]


def with_transcripts(query: Query, texts: Sequence[str]) -> Query:
    heard = iter(texts)
    messages = [
        replace(message, content=f"{next(heard)}\n{message.content}".strip(), audio=(), image_places=())
        if message.audio
        else message
        for message in query.messages
    ]
    return replace(query, messages=tuple(messages))
