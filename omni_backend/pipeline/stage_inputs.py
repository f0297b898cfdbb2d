"""Turns a request, and the values that earlier stages gave, into what a chain's first stage gets."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from omni_backend.config.chat import Message
from omni_backend.config.nodes import Node, Source
from omni_backend.config.params import MAX_PROMPT_BYTES, EmbeddingParams, ImageParams, SpeechParams
from omni_backend.config.prompt_template import fields_of, fill
from omni_backend.config.query import Query
from omni_backend.config.roles import VOICE_ROLES, Role
from omni_backend.config.signature import Type
from omni_backend.config.values import Chat, Files, Json, Text, Value
from omni_backend.errors import invalid

Inputs = Mapping[str, Value]  # by the name of a stage's input
_NO_MESSAGE = Message("user", "")


def request_value(query: Query, name: str) -> Value | None:
    """Returns one of a request's inputs. A chat's text and files are those of the user's last message."""
    inputs = query.for_graph.inputs if query.for_graph else {}
    if name in inputs:
        return inputs[name]
    if name == "mask":
        return Files(Type.IMAGE, (query.mask,)) if query.mask else None
    if name in ("text", "messages"):
        _check_has_one_text(query)
    messages = query.messages or (_as_message(query),)
    if name == "messages":
        return Chat(messages)
    index = last_user_index(messages)
    message = _NO_MESSAGE if index is None else messages[index]
    if name == "text":
        return Text(message.content)
    files = {"image": message.images, "video": message.videos, "audio": message.audio}.get(name)
    return Files(Type(name), files) if files else None


def _check_has_one_text(query: Query) -> None:
    if getattr(query.params, "prompt_token_ids", ()):
        raise invalid("prompt_token_ids", "a stage of this pipeline needs the text; give text_input")
    if len(query.texts) > 1:
        raise invalid("text_input", "a stage of this pipeline takes one text, so send each in a request of its own")


def _as_message(query: Query) -> Message:
    inputs = query.for_graph.inputs if query.for_graph else {}
    content = query.texts[0] if query.texts else query.prompt
    return Message("user", content, images=query.images, videos=_files(inputs, "video"), audio=_files(inputs, "audio"))


def last_user_index(messages: Sequence[Message]) -> int | None:
    return next((index for index in reversed(range(len(messages))) if messages[index].role == "user"), None)


def with_transcripts(messages: Sequence[Message], texts: Sequence[str]) -> tuple[Message, ...]:
    """Replaces the audio in a chat by its transcripts. `texts` has one for each message with audio."""
    transcripts = iter(texts)
    transcribed = []
    for message in messages:
        if message.audio:
            content = f"{next(transcripts)}\n{message.content}".strip()
            transcribed.append(replace(message, content=content, audio=(), places=(), placed_kinds=()))
        else:
            transcribed.append(message)
    return tuple(transcribed)


def without_prompt(query: Query) -> Query:
    """Returns a query for a stage that gets the prompt only as pages, chunks or values."""
    return replace(query, prompt="", messages=(), images=(), mask=None, texts=())


def with_recording_for(role: Role, query: Query) -> Query:
    """Leaves out the recording of the voice, which is large, unless a stage with this role chooses the voice."""
    params = query.params
    if role in VOICE_ROLES or not (isinstance(params, SpeechParams) and (params.ref_audio or params.stored_voice)):
        return query
    return replace(query, params=replace(params, ref_audio=b"", stored_voice=None))


def model_query(base: Query, node: Node, inputs: Inputs, keeps_history: bool) -> Query:
    """Returns `base` with the prompt and the files that a model's `inputs` hold.

    A language model gets them as the user's last message, and with `keeps_history` also the rest of the chat.
    """
    query = without_prompt(base)
    history = _messages(inputs)
    if node.role is Role.TRANSCRIBE:
        if "audio" in inputs and node.sources["audio"] != Source(None, "audio"):
            history = _with_last_user_message(history, Message("user", "", audio=_files(inputs, "audio")))
        return replace(query, messages=history)
    text = _text(node, inputs)
    if isinstance(base.params, EmbeddingParams):
        return replace(query, texts=(text,))
    if isinstance(base.params, ImageParams):
        mask = base.mask if node.sources.get("image") == Source(None, "image") else None
        return replace(query, prompt=text, images=_files(inputs, "image"), mask=mask)
    index = last_user_index(history)
    asked = _NO_MESSAGE if index is None else history[index]
    message = _with_content(asked, text, _files(inputs, "image"), _files(inputs, "video"))
    if not (history and keeps_history):
        history = (message,)
    elif message != asked:
        history = _with_last_user_message(history, message)
    return replace(query, messages=history, chat=True)


def _with_last_user_message(messages: tuple[Message, ...], message: Message) -> tuple[Message, ...]:
    """Replaces the user's last message, or adds one to a chat that has none."""
    index = last_user_index(messages)
    if index is None:
        return *messages, message
    return *messages[:index], message, *messages[index + 1 :]


def _with_content(message: Message, text: str, images: tuple[bytes, ...], videos: tuple[bytes, ...]) -> Message:
    if (text, images, videos) == (message.content, message.images, message.videos):
        return message
    return replace(message, content=text, images=images, videos=videos, places=(), placed_kinds=())


def _text(node: Node, inputs: Inputs) -> str:
    if node.prompt is None:
        return _as_text(inputs["text"])
    text = fill(node.prompt, {name: _as_text(inputs[name]) for name in fields_of(node.prompt)})
    if len(text.encode()) > MAX_PROMPT_BYTES:
        raise invalid("text_input", f"the prompt of stage {node.name} is over the limit of {MAX_PROMPT_BYTES} bytes")
    return text


def _as_text(value: Value) -> str:
    assert isinstance(value, Text | Json)
    return value.text if isinstance(value, Text) else value.source


def _files(inputs: Inputs, name: str) -> tuple[bytes, ...]:
    value = inputs.get(name)
    return value.files if isinstance(value, Files) else ()


def _messages(inputs: Inputs) -> tuple[Message, ...]:
    value = inputs.get("messages")
    return value.messages if isinstance(value, Chat) else ()
