"""Finds other models in Triton's model repositories, and reads a model's signature from its config.pbtxt."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format  # type: ignore[import-untyped]

from omni_backend.config.fields import unknown
from omni_backend.config.signature import DATATYPES, MAX_PORTS, Port, Signature, Type, port_name
from omni_backend.errors import shown

CONFIG_NAME = "config.pbtxt"
MAX_CONFIG_BYTES = 1 << 20
MAX_CAUSE_CHARACTERS = 300  # The parser quotes a whole line.
HOW_TO_DECLARE = (
    "give the stage a signature, such as "
    "signature: {inputs: {IMAGE: 'BYTES[1]'}, outputs: {SCORE: 'FP32[1]'}, batched: false}"
)


def model_folders(repositories: Sequence[Path]) -> dict[str, Path]:
    """Returns the folder of each model, by its name. Folders such as .git and __pycache__ are no models."""
    folders: dict[str, Path] = {}
    for repository in repositories:
        try:
            found = sorted(filter(_is_model, repository.iterdir()))
        except OSError as error:
            raise ValueError(f"cannot read the model repository {repository}: {error.strerror}") from None
        if (repository / CONFIG_NAME).exists():
            raise ValueError(f"{repository} is one model, and a model repository is the folder above it")
        for folder in found:
            if folder.name in folders:
                raise ValueError(f"two models are named {folder.name}: {folders[folder.name]} and {folder}")
            folders[folder.name] = folder
    return folders


def _is_model(path: Path) -> bool:
    return path.is_dir() and not path.name.startswith((".", "__")) and path.name != "lost+found"


def signature_of_triton_model(name: str, repositories: Sequence[Path]) -> Signature:
    """Returns the tensors that a caller of this model sees. A `reshape` in its config is hidden from callers."""
    if not repositories:
        raise ValueError(f"give the folder that has the model {name} with --model-repository, or {HOW_TO_DECLARE}")
    folders = model_folders(repositories)
    if name not in folders:
        raise ValueError(f"no --model-repository has this model: {unknown(name, folders)}")
    path = folders[name] / CONFIG_NAME
    config = _read_config(path)
    check_can_be_stage(name, folders)
    if not (config.input and config.output):
        raise ValueError(f"{path} does not list the model's inputs and outputs; list them there, or {HOW_TO_DECLARE}")
    return Signature(
        inputs=_ports(path, config.input, is_input=True),
        outputs=_ports(path, config.output, is_input=False),
        batched=config.max_batch_size > 0,
    )


def _read_config(path: Path) -> Any:
    """Returns a model's config. It is empty if there is no file, as for a model whose backend completes it."""
    from tritonclient.grpc.model_config_pb2 import ModelConfig  # imports gRPC, which most pipelines do not need

    try:
        with path.open("rb") as file:
            content = file.read(MAX_CONFIG_BYTES + 1)
    except FileNotFoundError:
        return ModelConfig()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} has more than {MAX_CONFIG_BYTES} bytes")
    try:
        # Triton takes comments in any encoding. It may also be newer than tritonclient, and know more fields.
        text = content.decode("utf-8-sig", errors="replace")
        return text_format.Parse(text, ModelConfig(), allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        raise ValueError(f"{path} is not a model's config: {str(error)[:MAX_CAUSE_CHARACTERS]}") from None


def check_can_be_stage(name: str, folders: dict[str, Path]) -> None:
    """Raises ValueError if a stage cannot call this model, or one of the models in its ensemble."""
    names = [name]
    for each in names:  # The list grows by the steps of each ensemble.
        config = _read_config(folders[each] / CONFIG_NAME)
        what = name if each == name else f"{each}, a step of the ensemble {name},"
        if config.model_transaction_policy.decoupled:
            raise ValueError(f"{what} is decoupled, and a stage needs a model that gives one response to each request")
        for control_input in config.sequence_batching.control_input:
            if any(_datatype(control) == "BYTES" for control in control_input.control):
                raise ValueError(f"{what} takes its sequence ids as strings, and a stage sends integers")
        steps = {step.model_name for step in config.ensemble_scheduling.step}
        names.extend(sorted((steps & folders.keys()) - set(names)))


def is_onnx_or_tensorrt(folder: Path) -> bool:
    """Tells whether a model is ONNX or TensorRT. If its config names no backend, Triton goes by the model's file."""
    config = _read_config(folder / CONFIG_NAME)
    if backend := config.backend or config.platform:
        return backend in ("onnxruntime", "onnxruntime_onnx", "tensorrt", "tensorrt_plan")
    return any(path.name in ("model.onnx", "model.plan") for path in folder.glob("*/model.*"))


def _ports(path: Path, tensors: Iterable[Any], is_input: bool) -> dict[str, str]:
    """Returns the tensors as a signature has them. One that a stage cannot use is left out, unless it is required."""
    ports = {}
    for tensor in tensors:
        optional = is_input and tensor.optional
        try:
            ports[tensor.name] = str(_port(tensor, optional))
        except ValueError as error:
            if is_input and not optional:
                raise ValueError(f"{path}: the input {shown(tensor.name)} {error}") from None
    if len(ports) > MAX_PORTS:
        raise ValueError(f"{path} has more than {MAX_PORTS} inputs or outputs; {HOW_TO_DECLARE}")
    return ports


def _port(tensor: Any, optional: bool) -> Port:
    port_name(tensor.name)
    datatype = _datatype(tensor)
    if datatype == "INVALID":
        raise ValueError(f"has no data_type; {HOW_TO_DECLARE}")
    if datatype not in DATATYPES:
        raise ValueError(f"is {datatype}, which NumPy does not have")
    if tensor.is_shape_tensor:
        raise ValueError("is a shape tensor, which a stage cannot send")
    # If the config has no `dims`, the backend completes them.
    return Port(Type.TENSOR, datatype, tuple(tensor.dims) or None, optional=optional)


def _datatype(tensor: Any) -> str:
    """Returns a config's `data_type` under the name that Triton's clients use."""
    types = tensor.DESCRIPTOR.fields_by_name["data_type"].enum_type.values_by_number
    name = types[tensor.data_type].name if tensor.data_type in types else "INVALID"
    return name.removeprefix("TYPE_").replace("STRING", "BYTES")
