"""Converts between a stage's payloads, the values that other stages take, and the payloads that a client gets."""

from collections.abc import Sequence

from omni_backend.config.chat import Message
from omni_backend.config.nodes import Node
from omni_backend.config.params import EmbeddingParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.signature import Type
from omni_backend.config.values import Chat, Files, Json, Tensor, Text, Value
from omni_backend.errors import Code, RequestError
from omni_backend.media.wav import read_wav, wav_file
from omni_backend.messages import (
    AudioOutput,
    EmbeddingOutput,
    ImageOutput,
    Payload,
    TextOutput,
    Transcript,
    TranscriptDelta,
    Values,
)
from omni_backend.pipeline.stage_inputs import last_user_index, with_transcripts

END_OF_TEXT = TextOutput(tokens=[], text="", prompt_tokens=0, finish_reason="stop")
_FLOAT32_BYTES = 4


def output_name(node: Node, payload: Payload) -> str:
    """Returns the name of the output that a model's payload belongs to. Each model's stage gives one kind of value."""
    if isinstance(payload, TextOutput | TranscriptDelta | Transcript):
        return "text"
    return next(iter(node.outputs))


def model_values(node: Node, payloads: Sequence[Payload], query: Query, request: Query) -> dict[str, Value]:
    """Joins all payloads of a model's stage. `query` is what the stage got, and `request` is the client's."""
    if node.role is Role.TRANSCRIBE:
        texts = [text for payload in payloads if isinstance(payload, Transcript) for text in payload.texts]
        return transcribed_values(with_transcripts(query.messages, texts))
    match payloads[-1] if payloads else None:
        case TextOutput():
            return {"text": Text("".join(each.text for each in payloads if isinstance(each, TextOutput)))}
        case ImageOutput(file) as payload:
            name = output_name(node, payload)
            return {name: Files(node.outputs[name].type, (file,))}
        case EmbeddingOutput(values, width):
            # A request to an embedding pipeline may have several texts, so its tensor has a row for each.
            has_rows = isinstance(request.params, EmbeddingParams)
            shape = (len(values) // (width * _FLOAT32_BYTES), width) if has_rows else (width,)
            return {"embedding": Tensor("FP32", shape, values)}
        case AudioOutput():
            return {"audio": _joined_audio([each for each in payloads if isinstance(each, AudioOutput)])}
    return {}


def transcribed_values(messages: tuple[Message, ...]) -> dict[str, Value]:
    index = last_user_index(messages)
    return {"messages": Chat(messages), "text": Text("" if index is None else messages[index].content)}


def joined_pieces(node: Node, pieces: Sequence[Values]) -> dict[str, Value]:
    """Joins the pieces of a function's outputs."""
    values: dict[str, Value] = {}
    for name, port in node.outputs.items():
        parts = [piece.values[name] for piece in pieces if name in piece.values]
        if port.type is Type.TEXT and (parts or (port.streams and not port.optional)):
            values[name] = Text("".join(part.text for part in parts if isinstance(part, Text)))
        elif port.type is Type.AUDIO and len(parts) > 1:
            values[name] = _joined_audio([_audio_output(part) for part in parts])
        elif parts:
            values[name] = parts[-1]
    return values


def client_payload(main_output: str, value: Value) -> Payload:
    """Turns a function's or a Triton model's value into the payload that a model would send for a main output."""
    if isinstance(value, Text):
        return TextOutput(tokens=[], text=value.text, prompt_tokens=0)
    if isinstance(value, Files):
        return _audio_output(value) if value.type is Type.AUDIO else ImageOutput(value.files[0])
    assert isinstance(value, Tensor)
    if value.datatype != "FP32" or len(value.shape) not in (1, 2) or not value.data:
        found = f"{value.datatype}{list(value.shape)}"
        message = f"{main_output}: must be FP32 with one or two axes, and the stage gave {found}"
        raise RequestError(Code.INTERNAL, message)
    return EmbeddingOutput(value.data, width=value.shape[-1], prompt_tokens=0)


def is_true(value: Value | None) -> bool:
    """Tells whether a gate's verdict lets the request pass. It must be JSON's true, or BOOL and all true."""
    if isinstance(value, Tensor):
        return value.datatype == "BOOL" and bool(value.data) and all(value.data)
    return value == Json("true")


def _audio_output(value: Value) -> AudioOutput:
    assert isinstance(value, Files)
    samples, rate = read_wav(value.files[0])
    return AudioOutput(samples, rate)


def _joined_audio(pieces: Sequence[AudioOutput]) -> Files:
    rates = {piece.rate for piece in pieces}
    if len(rates) > 1:
        raise RequestError(Code.INTERNAL, f"the pieces of a stage's audio have different rates: {sorted(rates)}")
    return Files(Type.AUDIO, (wav_file(b"".join(piece.samples for piece in pieces), rates.pop()),))
