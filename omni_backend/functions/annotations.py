"""Reads a function's inputs, outputs and parameters from its annotations."""

import collections.abc as abc
import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec
import numpy as np
from msgspec.structs import replace
from PIL import Image

from omni_backend.config.chat import Message
from omni_backend.config.signature import MAX_PORTS, PASSED, Port, Signature, Type
from omni_backend.config.values import DATATYPE_OF
from omni_backend.functions import library_types
from omni_backend.functions.media_types import Audio, Video

CONSTRUCTOR_SETTINGS = ("device", "model")
_CLASS_TYPES: dict[Any, Type] = {str: Type.TEXT, Image.Image: Type.IMAGE, Audio: Type.AUDIO, Video: Type.VIDEO}
_PARAMETER_TYPES: dict[Any, str] = {bool: "boolean", int: "integer", float: "number", str: "string"}
_ITERATORS = (abc.Iterator, abc.Generator, abc.Iterable, abc.AsyncIterator, abc.AsyncGenerator, abc.AsyncIterable)
_SUPPORTED = (
    "str, PIL.Image.Image, omni_backend.Audio, omni_backend.Video, list[omni_backend.Message], a numpy array, "
    "a torch tensor, or a type that JSON can hold"
)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Slot:
    """Describes one input or output, for the graph and for Python."""

    port: Port
    annotation: Any  # for one request's value, without None
    default: Any = None  # what the function gets if an optional input is missing


@dataclass(frozen=True)
class Declaration:
    """Holds all that a function's annotations say."""

    inputs: dict[str, Slot]
    outputs: dict[str, Slot]
    parameters: dict[str, Any]  # the annotation of each request parameter
    result_class: type | None  # the dataclass whose fields are the outputs, if there is one
    batched: bool
    streams: bool
    is_async: bool
    settings: dict[str, bool]  # the CONSTRUCTOR_SETTINGS that a class takes, and whether it requires each

    @property
    def signature(self) -> Signature:
        return Signature(
            inputs={name: str(slot.port) for name, slot in self.inputs.items()},
            outputs={name: str(slot.port) for name, slot in self.outputs.items()},
            parameters={name: _parameter_type(annotation) or "" for name, annotation in self.parameters.items()},
            batched=self.batched,
            takes_device="device" in self.settings,
        )


def declaration_of(target: Any) -> Declaration:
    """Reads a function, or a class whose instances are called. Raises ValueError if it cannot be a stage."""
    function = _called_function(target)
    signature = inspect.signature(function)
    inputs = {}
    parameters = {}
    lists = []
    for name, parameter in signature.parameters.items():
        annotation = _annotation_of(parameter, function)
        if _is_request_parameter(annotation, parameter.default):
            parameters[name] = annotation
            continue
        if _is_batch(annotation):
            lists.append(name)
            annotation = get_args(annotation)[0]
        inputs[name] = _input(name, annotation, parameter.default, batched=name in lists)
    singles = [name for name in inputs if name not in lists]
    if lists and singles:
        raise ValueError(
            f"{lists[0]} is a list, which takes several requests at once, and {singles[0]} is not; "
            "make every input a list, or write Sequence[...] for one request's JSON list"
        )

    if signature.return_annotation is signature.empty:
        raise ValueError("it has no return annotation; write -> None if it returns nothing")
    returned = _evaluated("its return annotation", signature.return_annotation, function)
    streams = _streams(function, returned)
    if streams and lists:
        raise ValueError("a generator serves one request, so its inputs cannot be lists")
    if streams:
        returned = get_args(returned)[0]
    elif lists:
        returned = _element_of_batch(returned)
    outputs, result_class = _outputs(returned, streams)
    if max(len(inputs), len(outputs), len(parameters)) > MAX_PORTS:
        raise ValueError(f"it has more than {MAX_PORTS} inputs, outputs or parameters")
    return Declaration(
        inputs=inputs,
        outputs=outputs,
        parameters=parameters,
        result_class=result_class,
        batched=bool(lists),
        streams=streams,
        is_async=_is(inspect.iscoroutinefunction, function) or _is(inspect.isasyncgenfunction, function),
        settings=_constructor_settings(target) if inspect.isclass(target) else {},
    )


def _called_function(target: Any) -> Callable[..., Any]:
    """Returns the function that a request calls. Its signature has no `self`."""
    if not inspect.isclass(target):
        if not callable(target):
            raise ValueError(f"it is a {type(target).__name__}, and not a function or a class")
        is_instance = not (inspect.isroutine(target) or isinstance(target, partial) or hasattr(target, "__wrapped__"))
        return target.__call__ if is_instance else target
    if not any("__call__" in vars(base) for base in target.__mro__):
        raise ValueError("the class has no method __call__")
    name = "__call__"
    if library_types.is_torch_module(target) and target.__call__.__module__.startswith("torch."):
        name = "forward"  # The module's own __call__ passes any arguments on to it.
    method = getattr(target, name)
    takes_self = not isinstance(inspect.getattr_static(target, name), staticmethod | classmethod)
    return partial(method, None) if takes_self else method


def _innermost(function: Any) -> Any:
    """Looks through partials and decorators, for the function that the user wrote."""
    function = inspect.unwrap(function)
    return _innermost(function.func) if isinstance(function, partial) else function


def _is(test: Callable[[Any], bool], function: Any) -> bool:
    return test(function) or test(_innermost(function))


def _evaluated(subject: str, annotation: Any, function: Any) -> Any:
    """Evaluates an annotation that is, or contains, a string."""
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return get_type_hints(holder, getattr(_innermost(function), "__globals__", {}))["value"]
    except Exception as error:  # evaluating runs the annotation
        raise ValueError(f"{subject} cannot be evaluated: {error}") from None


def _annotation_of(parameter: inspect.Parameter, function: Any) -> Any:
    if parameter.kind in _VARIADIC or parameter.kind is parameter.POSITIONAL_ONLY:
        raise ValueError(f"it is called with keyword arguments, so it cannot have *, ** or / for {parameter.name}")
    if parameter.annotation is not parameter.empty:
        return _evaluated(f"the annotation of {parameter.name}", parameter.annotation, function)
    if type(parameter.default) in _PARAMETER_TYPES:
        return type(parameter.default)
    raise ValueError(f"its parameter {parameter.name} has no annotation")


def _members(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _without_none(annotation: Any) -> tuple[Any, bool]:
    """Returns the annotation without `| None`, and whether it had that."""
    others = [member for member in _members(annotation) if member is not NoneType]
    if not others:
        return NoneType, False
    return reduce(or_, others), NoneType in _members(annotation)


def _parameter_type(annotation: Any) -> str | None:
    annotation, _ = _without_none(annotation)
    if get_origin(annotation) is Literal:
        classes = {type(choice) for choice in get_args(annotation)}
        return _PARAMETER_TYPES.get(classes.pop()) if len(classes) == 1 else None
    return _PARAMETER_TYPES.get(annotation)


def _is_request_parameter(annotation: Any, default: Any) -> bool:
    if default is inspect.Parameter.empty:
        return False
    is_optional_text = default is None and _without_none(annotation)[0] is str
    return _parameter_type(annotation) is not None and not is_optional_text


def _is_batch(annotation: Any) -> bool:
    return get_origin(annotation) is list and get_args(annotation) not in ((), (Message,))


def _input(name: str, annotation: Any, default: Any, batched: bool) -> Slot:
    slot = _slot(f"its parameter {name}", annotation)
    if default is inspect.Parameter.empty or batched:
        return slot
    return Slot(replace(slot.port, optional=True), slot.annotation, default)


def _slot(subject: str, annotation: Any) -> Slot:
    annotation, optional = _without_none(annotation)
    annotation = _as_python_number(_without_alias(annotation))
    if annotation is Image:
        raise ValueError(f"{subject} has the module PIL.Image as its type; write Image.Image")
    port = _port(annotation)
    if port is None:
        raise ValueError(f"{subject} has the type {inspect.formatannotation(annotation)}, and must have {_SUPPORTED}")
    return Slot(replace(port, optional=optional), annotation)


def _without_alias(annotation: Any) -> Any:
    """Expands an alias that Python's `type` statement has made."""
    alias = get_origin(annotation) or annotation
    if not hasattr(alias, "__value__"):
        return annotation
    arguments = get_args(annotation)
    return alias.__value__[arguments] if arguments else alias.__value__


def _as_python_number(annotation: Any) -> Any:
    """Reads a numpy scalar's type, such as `np.float32`, as Python's own."""
    for numpy_type, python_type in ((np.floating, float), (np.integer, int)):
        if inspect.isclass(annotation) and issubclass(annotation, numpy_type):
            return python_type
    return annotation


def _port(annotation: Any) -> Port | None:
    if annotation in _CLASS_TYPES:
        return Port(_CLASS_TYPES[annotation])
    if _parameter_type(annotation) == "string":
        return Port(Type.TEXT)
    if get_origin(annotation) in (list, abc.Sequence) and get_args(annotation) == (Message,):
        return Port(Type.MESSAGES)
    if np.ndarray in (annotation, get_origin(annotation)):
        return _tensor_port(annotation)
    if library_types.is_torch_tensor(annotation):
        return Port(Type.TENSOR)
    if annotation in (Any, object, bytes, NoneType, Message):
        return None
    try:
        msgspec.json.schema(annotation, schema_hook=library_types.json_schema)
    except (TypeError, NameError):
        return None
    return Port(Type.JSON)


def _tensor_port(annotation: Any) -> Port:
    """Gives `NDArray[np.float32]` its datatype. One such as `NDArray[np.floating]` leaves it open."""
    scalars = [scalar for dtype in get_args(annotation)[1:] for scalar in get_args(dtype)]
    datatypes = [name for dtype, name in DATATYPE_OF.items() if dtype.type in scalars]
    return Port(Type.TENSOR, datatype=datatypes[0] if datatypes else "")


def _streams(function: Any, returned: Any) -> bool:
    is_generator = _is(inspect.isgeneratorfunction, function) or _is(inspect.isasyncgenfunction, function)
    is_iterator = get_origin(returned) in _ITERATORS and bool(get_args(returned))
    if is_generator and not is_iterator:
        raise ValueError("it is a generator, so its return annotation must be one such as Iterator[str]")
    return is_iterator


def _element_of_batch(returned: Any) -> Any:
    """Returns the annotation of one request's result, without the exceptions that may stand in for it."""
    if returned is NoneType:
        return NoneType
    if not _is_batch(returned):
        raise ValueError(
            "its inputs are lists, which take several requests at once, so it must return list[...] with a result "
            "for each; write Sequence[...] for one request's JSON list"
        )
    members = _members(get_args(returned)[0])
    results = [member for member in members if not (inspect.isclass(member) and issubclass(member, Exception))]
    return reduce(or_, results) if results else NoneType


def _outputs(returned: Any, streams: bool) -> tuple[dict[str, Slot], type | None]:
    if returned is NoneType:
        return {}, None
    result, optional = _without_none(returned)
    result_class = result if _has_fields(result) else None
    if result_class:
        slots = {name: _slot(f"the field {name}", field) for name, field in _fields(result_class).items()}
    else:
        slot = _slot("its result", result)
        slots = {PASSED if result is bool else slot.port.type.value: slot}
    outputs = {}
    for name, slot in slots.items():
        port = replace(slot.port, optional=optional or slot.port.optional, streams=streams)
        outputs[name] = Slot(port, slot.annotation)
    return outputs, result_class


def _has_fields(annotation: Any) -> bool:
    """Tells whether this is a dataclass or a NamedTuple of the user's."""
    if not inspect.isclass(annotation) or annotation in _CLASS_TYPES:
        return False
    return dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields")


def _fields(result_class: Any) -> Mapping[str, Any]:
    try:
        hints = get_type_hints(result_class)
    except Exception as error:  # evaluating runs the annotations
        raise ValueError(f"the annotations of {result_class.__name__} cannot be evaluated: {error}") from None
    if dataclasses.is_dataclass(result_class):
        return {field.name: hints[field.name] for field in dataclasses.fields(result_class)}
    return hints


def _constructor_settings(target: type) -> dict[str, bool]:
    settings = {}
    for name, parameter in inspect.signature(target).parameters.items():
        is_required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC
        if name in CONSTRUCTOR_SETTINGS:
            settings[name] = is_required
        elif is_required:
            raise ValueError(f"its constructor may require only device and model, and not {name}")
    return settings
