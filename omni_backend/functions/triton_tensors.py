"""Converts between the values that pass between stages and the tensors of another Triton model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from omni_backend.config.chat import Message, parse_messages
from omni_backend.config.graph import graph_of
from omni_backend.config.nodes import Source
from omni_backend.config.settings import PipelineConfig
from omni_backend.config.signature import PASSED, Port, Type
from omni_backend.config.values import Chat, Files, Json, Tensor, Text, Value
from omni_backend.errors import Code, RequestError, invalid
from omni_backend.functions.annotations import Slot
from omni_backend.functions.conversion import WrongOutput, from_python, image_file, image_in, to_python
from omni_backend.functions.media_types import Audio, Video
from omni_backend.media.video_input import read_info
from omni_backend.messages import Add

_PNG_START = b"\x89PNG\r\n\x1a\n"
_AUDIO = Slot(Port(Type.AUDIO), Audio)
_VIDEO = Slot(Port(Type.VIDEO), Video)


class TensorConverter:
    """Converts for one stage. The model's config gives each tensor's form, and the graph says what it carries."""

    def __init__(self, pipeline: PipelineConfig, stage: str) -> None:
        config = pipeline.stages[stage]
        assert config.signature
        self._model = config.triton_model
        self._batched = config.signature.batched
        graph = graph_of(pipeline)
        self._node = graph.nodes[stage]
        taken = set(graph.outputs.values())
        for node in graph.nodes.values():
            taken.update(node.sources.values())
        self._needed_outputs = [
            name for name in self._node.outputs if Source(stage, name) in taken or (config.gate and _is_verdict(name))
        ]
        # An empty list asks for all outputs. A gate does so, in case the model has a verdict that its signature lacks.
        self.requested_outputs = [] if config.gate else self._needed_outputs

    def inputs(self, add: Add) -> dict[str, Tensor]:
        """Returns the model's inputs. Raises RequestError if a value does not fit its config."""
        tensors = {}
        for name, value in add.inputs.items():
            port = self._node.inputs[name]
            source = self._node.sources[name]
            field = source.name if source.stage is None else str(source)
            tensor = _as_tensor(field, value, port, is_from_stage=source.stage is not None)
            found = Port(Type.TENSOR, tensor.datatype, tensor.shape)
            if not port.accepts(found):
                raise invalid(field, f"is {found}, and the model {self._model} takes {name} as {port.type_name}")
            if self._batched:
                tensor = msgspec.structs.replace(tensor, shape=(1, *tensor.shape))
            tensors[name] = tensor
        return tensors

    def values(self, outputs: Mapping[str, Tensor], add: Add) -> dict[str, Value]:
        """Returns the model's outputs as the types that the graph takes them as."""
        for name in outputs:
            if self._node.gate and _is_verdict(name) and name not in self._node.outputs:
                raise RequestError(Code.INTERNAL, f"the model {self._model} gives {name}, which its signature lacks")
        values = {}
        for name in self._needed_outputs:
            port = self._node.outputs[name]
            if name not in outputs and port.optional:
                continue
            try:
                if name not in outputs:
                    raise invalid(name, "is missing")
                tensor = _without_batch_axis(name, outputs[name]) if self._batched else outputs[name]
                values[name] = _as_value(name, tensor, port, add.formats.get(name))
            except (RequestError, WrongOutput) as error:  # A wrong output is not the client's fault.
                raise RequestError(Code.INTERNAL, f"the model {self._model} gave a wrong output: {error}") from None
        return values


def _is_verdict(output: str) -> bool:
    return output.lower() == PASSED


def _as_tensor(field: str, value: Value, port: Port, is_from_stage: bool) -> Tensor:
    match value:
        case Tensor():
            return value
        case Text():
            elements = [value.text.encode()]
        case Json():
            elements = [value.source.encode()]
        case Chat():
            elements = [msgspec.json.encode([_as_json(field, message) for message in value.messages])]
        case Files(type=Type.IMAGE) if port.datatype == "UINT8":
            return Tensor.of(np.asarray(image_in(field, value)))
        case Files(type=Type.IMAGE):
            _check_count(field, len(value.files), port)
            elements = [_as_png(field, file, is_from_stage) for file in value.files]
        case Files(type=Type.AUDIO) if not is_from_stage:
            elements = list(_as_wav(field, value).files)
        case Files():
            _check_count(field, len(value.files), port)
            elements = list(value.files)
            if not is_from_stage:  # Only a video is left. A corrupt or huge one could fail the model's whole batch.
                for file in elements:
                    read_info(field, file)
    return Tensor("BYTES", _shape_for(len(elements), port.dims), elements=tuple(elements))


def _check_count(field: str, count: int, port: Port) -> None:
    if count > 1 and math.prod(_shape_for(count, port.dims)) != count:
        raise invalid(field, f"has {count} files, and the model takes {port.type_name}")


def _shape_for(count: int, dims: Sequence[int] | None) -> tuple[int, ...]:
    """Lays elements out along the first axis that can have this length. The caller checks that the shape fits."""
    if dims is None:
        return (count,)
    shape = [1] * len(dims)
    axis = next((axis for axis, length in enumerate(dims) if length in (-1, count)), None)
    if axis is not None:
        shape[axis] = count
    return tuple(shape)


def _as_png(field: str, file: bytes, is_from_stage: bool) -> bytes:
    """A client's file is always decoded here, so that a corrupt or huge one cannot fail the model's whole batch."""
    if is_from_stage and file.startswith(_PNG_START):
        return file
    return image_file(image_in(field, Files(Type.IMAGE, (file,))), "png").files[0]


def _as_wav(field: str, recording: Files) -> Files:
    converted = from_python(to_python(field, recording, _AUDIO), _AUDIO, None)
    assert isinstance(converted, Files)
    return converted


def _as_json(field: str, message: Message) -> dict[str, Any]:
    """Returns a message in OpenAI's form."""
    if message.files:
        raise invalid(field, "has an image, a video or audio, and a Triton model gets a chat as JSON, without files")
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning_content:
        fields["reasoning_content"] = message.reasoning_content
    if message.tool_call_id:
        fields["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return fields


def _without_batch_axis(name: str, tensor: Tensor) -> Tensor:
    if tensor.shape[:1] != (1,):
        raise invalid(name, f"has the shape {list(tensor.shape)}, which must start with the batch size, 1")
    return msgspec.structs.replace(tensor, shape=tensor.shape[1:])


def _as_value(name: str, tensor: Tensor, port: Port, file_format: str | None) -> Value:
    found = Port(Type.TENSOR, tensor.datatype, tensor.shape)
    if port.type is Type.TENSOR:
        if not port.accepts(found):  # Triton does not check a Python model's outputs against its config.
            raise invalid(name, f"is {found}, and is declared as {port.type_name}")
        return tensor
    if port.type is Type.IMAGE and tensor.datatype == "UINT8" and tensor.data and found.can_carry(Type.IMAGE):
        return image_file(Image.fromarray(tensor.array), file_format)
    if len(tensor.elements) != 1:
        raise invalid(name, f"is {found}, which is not one {port.type_name} value")
    return _parsed(name, tensor.elements[0], port.type, file_format)


def _parsed(name: str, content: bytes, content_type: Type, file_format: str | None) -> Value:
    files = Files(content_type, (content,))
    match content_type:
        case Type.IMAGE:
            image = image_in(name, files)
            keeps_file = content.startswith(_PNG_START) and file_format in (None, "png")  # and so its transparency
            return files if keeps_file else image_file(image, file_format)
        case Type.AUDIO:
            return _as_wav(name, files)
        case Type.VIDEO:
            return _video(name, files, file_format)
    try:
        text = content.decode()
        if content_type is Type.TEXT:
            return Text(text)
        if content_type is Type.MESSAGES:
            return Chat(parse_messages(text, {"image": (), "video": (), "audio": ()}))
        return Json(msgspec.json.encode(msgspec.json.decode(text)).decode())
    except (ValueError, msgspec.DecodeError, RecursionError):
        # The cause would quote the output, which a gate may not have seen yet.
        raise invalid(name, f"is not valid {content_type.value} in UTF-8") from None


def _video(name: str, files: Files, file_format: str | None) -> Value:
    """Keeps the file, with its sound, unless the client has asked for another format."""
    if file_format in (None, "mp4") and files.files[0][4:8] == b"ftyp":
        read_info(name, files.files[0])
        return files
    return from_python(to_python(name, files, _VIDEO), _VIDEO, file_format)
