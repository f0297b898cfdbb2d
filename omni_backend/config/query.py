"""A client's request, parsed from its tensors. Nothing behind this door checks types or ranges again."""

import base64
import binascii
import re
import secrets
from collections.abc import Mapping, Sequence

from msgspec import Struct

from omni_backend.config.fields import FieldError, boolean, checks_of, parse_fields, parse_json, text
from omni_backend.config.params import MAX_PROMPT_BYTES, ImageParams, TextParams
from omni_backend.errors import invalid, shown

MAX_IMAGES = 8
MAX_IMAGE_BYTES = 32 << 20
RETURNS = ("finish_reason", "cumulative_logprob", "logprobs", "num_input_tokens", "num_output_tokens")


class Message(Struct, frozen=True):
    role: str
    content: str


class Query(Struct, frozen=True, omit_defaults=True):
    params: TextParams | ImageParams
    seed: int  # the one in `params`, or else a random one
    prompt: str = ""
    messages: tuple[Message, ...] = ()
    images: tuple[bytes, ...] = ()
    stream: bool = False
    echo: bool = False  # the answer starts with the prompt
    returns: tuple[str, ...] = ()


def parse_query(
    kind: type[TextParams] | type[ImageParams],
    tensors: Mapping[str, Sequence[object]],
    parameters: str,
    decoupled: bool,
) -> Query:
    """`tensors` has each input's elements, and `parameters` is the JSON of the request's own parameters."""
    try:
        return _parse(kind, tensors, parameters, decoupled)
    except FieldError as error:
        raise invalid(error.field, error.cause) from None


def _parse(
    kind: type[TextParams] | type[ImageParams],
    tensors: Mapping[str, Sequence[object]],
    parameters: str,
    decoupled: bool,
) -> Query:
    values = _values(tensors, parameters)
    # Triton's vLLM backend documents `stream` among the parameters as well as a tensor.
    in_values = parse_fields({"stream": boolean}, {"stream": values.pop("stream", None)})
    stream = bool(tensors["stream"][0]) if "stream" in tensors else in_values.get("stream", decoupled)
    if stream and not decoupled:
        raise FieldError("stream", "this model gives one response; use the model whose name ends in _stream")
    params = kind(**parse_fields(checks_of(kind), values))
    if isinstance(params, TextParams) and params.min_tokens > params.max_tokens:
        raise FieldError("min_tokens", f"{params.min_tokens} is more than max_tokens, which is {params.max_tokens}")
    if isinstance(params, ImageParams) and params.preview_every and not stream:
        raise FieldError("preview_every", "previews need a streamed request")

    if ("text_input" in tensors) == ("messages" in tensors):
        raise FieldError("text_input", "give it or messages, not both" if "messages" in tensors else "is required")
    exclude = tensors.get("exclude_input_in_output", [stream or "messages" in tensors])[0]
    if not exclude and (stream or "messages" in tensors):
        raise FieldError("exclude_input_in_output", "cannot be false in a stream or with messages")
    images = tensors.get("image", ())
    if len(images) > MAX_IMAGES:
        raise FieldError("image", f"there are {len(images)}, and the limit is {MAX_IMAGES}")
    return Query(
        params,
        seed=secrets.randbits(32) if params.seed is None else params.seed,
        prompt=_string(tensors, "text_input") if "text_input" in tensors else "",
        messages=_messages(_string(tensors, "messages")) if "messages" in tensors else (),
        images=tuple(_file(f"image[{i}]", image) for i, image in enumerate(images)),
        stream=stream,
        echo=not exclude,
        returns=tuple(name for name in RETURNS if tensors.get(f"return_{name}", [False])[0]),
    )


def _values(tensors: Mapping[str, Sequence[object]], parameters: str) -> dict[str, object]:
    own = {k: v for k, v in _object("parameters", parameters or "{}").items() if not k.startswith("triton_")}
    if "sampling_parameters" not in tensors:
        return own
    return own | _object("sampling_parameters", _string(tensors, "sampling_parameters"))


def _object(field: str, source: str) -> dict[str, object]:
    value = parse_json(field, source)
    if not isinstance(value, dict):
        raise FieldError(field, f"must be a JSON object, not {shown(value)}")
    return value


def _string(tensors: Mapping[str, Sequence[object]], name: str) -> str:
    value = tensors[name][0]
    assert isinstance(value, bytes)  # Triton has checked the tensor's type and shape
    if len(value) > MAX_PROMPT_BYTES:
        raise FieldError(name, f"has {len(value)} bytes, and the limit is {MAX_PROMPT_BYTES}")
    try:
        return value.decode()
    except UnicodeDecodeError as error:
        raise FieldError(name, f"is not UTF-8: {error.reason} at byte {error.start}") from None


def _messages(source: str) -> tuple[Message, ...]:
    chat = parse_json("messages", source)
    if not isinstance(chat, list) or not chat:
        raise FieldError("messages", "must be a JSON list of at least one message")
    messages = []
    for i, item in enumerate(chat):
        if not isinstance(item, dict) or item.keys() != {"role", "content"} or None in item.values():
            raise FieldError(f"messages[{i}]", "must be an object with role and content, and nothing else")
        try:
            messages.append(Message(**parse_fields({"role": text(64), "content": text(MAX_PROMPT_BYTES)}, item)))
        except FieldError as error:
            raise FieldError(f"messages[{i}].{error.field}", error.cause) from None
    return tuple(messages)


def _file(field: str, value: object) -> bytes:
    assert isinstance(value, bytes)
    if len(value) > MAX_IMAGE_BYTES:
        raise FieldError(field, f"has {len(value)} bytes, and the limit is {MAX_IMAGE_BYTES}")
    encoded = re.sub(rb"\Adata:[\w/+.-]{0,64};base64,", b"", value).translate(None, b" \t\r\n")
    try:
        return base64.b64decode(encoded, validate=True)
    except binascii.Error as error:
        raise FieldError(field, f"is not base64 ({error}); URLs and paths are not accepted") from None
