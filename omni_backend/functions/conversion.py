"""Converts between the values that pass between stages and the Python objects that a function takes and returns."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from omni_backend.config.chat import Message
from omni_backend.config.params import MAX_VIDEO_PIXELS
from omni_backend.config.signature import Port, Type
from omni_backend.config.values import DATATYPE_OF, Chat, Files, Json, Tensor, Text, Value
from omni_backend.errors import invalid, warn
from omni_backend.functions import library_types
from omni_backend.functions.annotations import Slot
from omni_backend.functions.media_types import Audio, Video
from omni_backend.media.images import decode_image, save_image
from omni_backend.media.video import save_video
from omni_backend.media.video_input import read_frames, read_info
from omni_backend.media.wav import wav_file

MAX_AUDIO_SECONDS = 3600
MAX_AUDIO_SAMPLES = 1 << 28  # which take 1 GiB
MAX_VIDEO_FRAMES = 3600


class WrongOutput(Exception):
    """Says how a function's result differs from its annotation. The message has none of the result's content."""


def to_python(name: str, value: Value, slot: Slot) -> Any:
    """Returns what a function gets for one input. Raises RequestError if the value is not fit for it."""
    match value:
        case Text():
            return checked(name, value.text, slot.annotation)
        case Json():
            try:
                return msgspec.json.decode(value.source, type=slot.annotation, dec_hook=library_types.from_json)
            except msgspec.DecodeError as error:
                raise invalid(name, str(error)) from None
        case Chat():
            return list(value.messages)
        case Tensor():
            return _tensor_in(name, value, slot)
        case Files(type=Type.IMAGE):
            return image_in(name, value)
        case Files(type=Type.AUDIO):
            return _audio_in(value)
        case Files():
            return _video_in(name, value)


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Returns a request's text or parameter if it fits its annotation, which may be a Literal."""
    try:
        return msgspec.convert(value, annotation)
    except msgspec.ValidationError as error:
        raise invalid(name, str(error)) from None


def image_in(name: str, value: Files) -> Image.Image:
    return decode_image(name, _only_file(name, value))


def _only_file(name: str, value: Files) -> bytes:
    if len(value.files) != 1:
        raise invalid(name, f"has {len(value.files)} files, and the stage takes one")
    return value.files[0]


def _tensor_in(name: str, value: Tensor, slot: Slot) -> Any:
    if slot.port.datatype not in ("", value.datatype):
        raise invalid(name, f"must have the datatype {slot.port.datatype}, not {value.datatype}")
    if not library_types.is_torch_tensor(slot.annotation):
        return value.array.copy()
    if value.datatype == "BYTES":
        raise invalid(name, "must have numbers, and has the datatype BYTES")
    return library_types.to_torch(value.array.copy())


def _audio_in(value: Files) -> Audio:
    from omni_backend.media import audio  # It needs optional dependencies, from the extra `speech`.

    rate = audio.rate_of(value.files)
    limit = min(MAX_AUDIO_SECONDS, MAX_AUDIO_SAMPLES // rate)
    return Audio(np.concatenate(list(audio.blocks_of(value.files, rate, limit, least=0))), rate)


def _video_in(name: str, value: Files) -> Video:
    file = _only_file(name, value)
    info = read_info(name, file)
    max_frames = min(MAX_VIDEO_FRAMES, MAX_VIDEO_PIXELS // (info.width * info.height))
    if info.frames > max_frames:
        raise invalid(name, f"has {info.frames} frames, and a function takes at most {max_frames} of this size")
    if info.has_sound:
        warn(name, "has sound, which a function does not get")
    return Video(read_frames(name, file, info.in_file(range(info.frames)), scale=lambda frame: frame), info.fps)


def from_python(result: Any, slot: Slot, file_format: str | None) -> Value:
    """Returns the value for one of a function's outputs. Raises WrongOutput if it has another type."""
    match slot.port.type:
        case Type.TEXT:
            return _text(result)
        case Type.IMAGE:
            _expect(result, Image.Image)
            return image_file(result, file_format)
        case Type.AUDIO:
            return _audio_file(result)
        case Type.VIDEO:
            return _video_file(result, file_format or "mp4")
        case Type.MESSAGES:
            return _chat(result)
        case Type.TENSOR:
            return _tensor(result, slot.port)
        case _:
            return _json(result, slot.annotation)


def _expect(result: Any, expected: type) -> None:
    if not isinstance(result, expected):
        raise WrongOutput(f"must be of the type {expected.__name__}, not {type(result).__name__}")


def _text(result: Any) -> Text:
    _expect(result, str)
    try:
        return Text(result.encode().decode())  # This also turns a subclass, which only the worker knows, into str.
    except UnicodeEncodeError:
        raise WrongOutput("is not valid Unicode") from None


def image_file(image: Image.Image, file_format: str | None) -> Files:
    if not (image.width and image.height):
        raise WrongOutput("is an image without pixels")
    if image.mode in ("I", "F"):
        raise WrongOutput(f"has the mode {image.mode}, whose range is unknown; make the image from uint8 values")
    return Files(Type.IMAGE, (save_image(image, file_format or "png"),))


def _audio_file(result: Any) -> Files:
    from omni_backend.media import audio

    _expect(result, Audio)
    samples = library_types.to_numpy(result.samples)
    if not (isinstance(samples, np.ndarray) and samples.ndim == 1 and samples.dtype.kind == "f"):
        raise WrongOutput("must have its samples in a numpy array of floats with one axis")
    if result.rate not in audio.RATES:
        raise WrongOutput(f"must have a rate from {audio.RATES[0]} to {audio.RATES[-1]}")
    if not np.isfinite(samples).all():
        raise WrongOutput("has samples that are not finite")
    pcm = audio.to_pcm(samples.astype(np.float32, copy=False))
    return Files(Type.AUDIO, (wav_file(pcm, int(result.rate)),))


def _video_file(result: Any, file_format: str) -> Files:
    _expect(result, Video)
    frames = library_types.to_numpy(result.frames)
    if not (isinstance(frames, np.ndarray) and frames.dtype == np.uint8 and frames.shape[3:] == (3,) and frames.size):
        raise WrongOutput("must have its frames in a numpy array of uint8, as [frames, height, width, 3]")
    height, width = frames.shape[1:3]
    if file_format == "mp4" and (height % 2 or width % 2):
        raise WrongOutput(f"is {width}x{height}, and an mp4 file must have even sides")
    if not result.fps > 0:
        raise WrongOutput("must have an fps above 0")
    return Files(Type.VIDEO, (save_video(frames, (width, height), file_format, float(result.fps)),))


def _chat(result: Any) -> Chat:
    if not (isinstance(result, Sequence) and result and all(isinstance(each, Message) for each in result)):
        raise WrongOutput("must be a list of at least one Message")
    try:  # A Message does not check its fields when it is made.
        return Chat(msgspec.msgpack.decode(msgspec.msgpack.encode(result), type=tuple[Message, ...]))
    except (msgspec.MsgspecError, TypeError, UnicodeEncodeError) as error:
        raise WrongOutput(f"has a wrong Message: {error}") from None


def _tensor(result: Any, port: Port) -> Tensor:
    result = library_types.to_numpy(result)
    _expect(result, np.ndarray)
    if result.dtype.kind in "OSU":
        elements = [each.encode() if isinstance(each, str) else each for each in result.flat]
        if not all(isinstance(each, bytes) for each in elements):
            raise WrongOutput("is an array of objects, which must all be str or bytes")
        tensor = Tensor("BYTES", result.shape, elements=tuple(bytes(memoryview(each)) for each in elements))
    elif result.dtype in DATATYPE_OF:
        tensor = Tensor.of(result)
    else:
        raise WrongOutput(f"has the dtype {result.dtype}, which Triton does not have")
    if port.datatype not in ("", tensor.datatype):
        raise WrongOutput(f"must have the datatype {port.datatype}, not {tensor.datatype}")
    return tensor


def _json(result: Any, annotation: Any) -> Json:
    try:
        source = msgspec.json.encode(result, enc_hook=library_types.to_json)
        msgspec.json.decode(source, type=annotation, dec_hook=library_types.from_json)
    except (msgspec.MsgspecError, TypeError, UnicodeEncodeError, RecursionError) as error:
        raise WrongOutput(f"does not fit its annotation as JSON: {error}") from None
    return Json(source.decode())
