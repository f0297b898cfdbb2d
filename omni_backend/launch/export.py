"""Writes a pipeline as a plain Triton model repository."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from omni_backend.config.graph import graph_of
from omni_backend.config.pipeline_file import FILE_NAME, dump_pipeline
from omni_backend.config.query import MAX_FILES, RETURNS
from omni_backend.config.roles import SPEECH_ROLES
from omni_backend.config.settings import PipelineConfig
from omni_backend.config.signature import Port, Type
from omni_backend.errors import StartError
from omni_backend.functions.sources import source_files

log = logging.getLogger(__name__)

MARK = "# Written by omni export."
FUNCTIONS = "1/functions"  # in a public model's folder. Beside the version folder 1, Triton would warn about it.


class Tensor(NamedTuple):
    name: str
    data_type: str = "STRING"
    length: int | list[int] = 1  # a list gives the length of each axis


ANY_LENGTH = -1
_INPUTS = [
    Tensor("text_input"),
    Tensor("sampling_parameters"),
    Tensor("image", length=ANY_LENGTH),
    Tensor("stream", "BOOL"),
    Tensor("health_check", "BOOL"),
    Tensor("exclude_input_in_output", "BOOL"),
    *(Tensor(f"return_{name}", "BOOL") for name in RETURNS),
]
_TEXT_INPUTS = [
    Tensor("messages"),
    Tensor("video", length=ANY_LENGTH),
    Tensor("session_id"),
    Tensor("end_of_segment", "BOOL"),
]
_TEXT_OUTPUTS = [
    Tensor("text_output", length=ANY_LENGTH),
    Tensor("finish_reason", length=ANY_LENGTH),
    Tensor("cumulative_logprob", "FP32", ANY_LENGTH),
    Tensor("logprobs", length=ANY_LENGTH),
    Tensor("num_input_tokens", "UINT32"),
    Tensor("num_output_tokens", "UINT32", ANY_LENGTH),
]
_PARSED_OUTPUTS = [
    Tensor("reasoning_output", length=ANY_LENGTH),
    Tensor("tool_calls", length=ANY_LENGTH),
    Tensor("prompt_logprobs"),
]
_EMBEDDING_INPUTS = [
    Tensor("text_input", length=ANY_LENGTH),
    Tensor("query"),
    Tensor("sampling_parameters"),
    Tensor("health_check", "BOOL"),
]
_EMBEDDING_OUTPUTS = [
    Tensor("embedding", "FP32", [ANY_LENGTH, ANY_LENGTH]),
    Tensor("score", "FP32", ANY_LENGTH),
    Tensor("num_input_tokens", "UINT32"),
]
_STAGE_INPUTS = [Tensor("secret"), Tensor("call")]
_STAGE_OUTPUTS = [Tensor("reply")]


def repository_files(pipelines: Sequence[PipelineConfig], first: int = 0) -> dict[str, str]:
    """Returns the content of each file, by its path in the repository. Replicas are numbered from `first`."""
    files: dict[str, str] = {}

    def add(model: str, module: str, config: str) -> None:
        if f"{model}/config.pbtxt" in files:
            raise StartError(f"name: two pipelines would both have a model named {model}")
        files[f"{model}/config.pbtxt"] = config
        files[f"{model}/1/model.py"] = f"from omni_backend.triton.{module} import TritonPythonModel  # noqa: F401\n"

    for pipeline in map(_with_absolute_paths, pipelines):
        for model in pipeline.public_models:
            add(model, "public", _public_config(pipeline, streams=model != pipeline.name))
        for name, stage in pipeline.stages.items():
            for replica in range(first, first + stage.num_replicas):
                add(pipeline.stage_model(name, replica), "stage", _stage_config(pipeline, name, replica))
        files[f"{pipeline.name}/{FILE_NAME}"] = dump_pipeline(pipeline)
    return files


def export(pipelines: Sequence[PipelineConfig], folder: Path, first: int = 0, copy_functions: bool = True) -> None:
    """Writes the pipelines' models into a folder, and leaves any other models there alone.

    If a file of an earlier export would change, a backup of it is saved beside the new one.
    Without `copy_functions`, the functions run from their own folders, where they find all their data files.
    """
    files: dict[str, bytes] = {}
    if copy_functions:
        pipelines = [_with_own_functions(pipeline, files) for pipeline in pipelines]
    else:
        pipelines = [_with_functions_in_place(pipeline) for pipeline in pipelines]
    files |= {name: text.encode() for name, text in repository_files(pipelines, first).items()}
    try:
        for model in {Path(name).parts[0] for name in files}:
            config = folder / model / "config.pbtxt"
            is_ours = config.exists() and config.read_bytes().startswith(MARK.encode())
            if config.parent.exists() and not is_ours:
                raise StartError(f"--output: {config.parent} exists, and omni export did not write it")
        for pipeline in pipelines:
            for path in list((folder / pipeline.name).glob(f"{FUNCTIONS}*/**/*.py")):
                if str(path.relative_to(folder)) not in files:  # It could hide a module that is now installed.
                    log.warning("%s is no longer used, and is saved as %s", path, _back_up(path).name)
                    path.unlink()
        for name, content in files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and path.read_bytes() != content:
                backup = _back_up(path)
                log.warning("%s was different, and is saved as %s", path, backup.name)
            path.write_bytes(content)
    except OSError as error:
        raise StartError(f"--output: {error}") from None


def _back_up(path: Path) -> Path:
    candidates = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    backup = next(candidate for candidate in candidates if not candidate.exists())
    shutil.copy2(path, backup)
    return backup


def _with_own_functions(pipeline: PipelineConfig, files: dict[str, bytes]) -> PipelineConfig:
    """Adds the functions' modules to the export's `files`, and returns the pipeline that uses those copies."""
    stages = dict(pipeline.stages)
    copies: dict[str | None, str] = {}  # by original folder. They are relative to the pipeline file.
    for name, stage in pipeline.stages.items():
        if not stage.function:
            continue
        copy = None
        if sources := source_files(stage):
            copy = copies.setdefault(stage.function_folder, f"{FUNCTIONS}_{name}" if copies else FUNCTIONS)
            files |= {f"{pipeline.name}/{copy}/{path}": content for path, content in sources.items()}
        stages[name] = replace(stage, function_folder=copy)
    return replace(pipeline, stages=stages)


def _with_functions_in_place(pipeline: PipelineConfig) -> PipelineConfig:
    """Makes the functions' folders absolute. An installed function needs none."""
    stages = dict(pipeline.stages)
    for name, stage in pipeline.stages.items():
        if stage.function_folder:
            is_installed = not source_files(stage, with_data=False)
            folder = None if is_installed else str(Path(stage.function_folder).resolve())
            stages[name] = replace(stage, function_folder=folder)
    return replace(pipeline, stages=stages)


def _with_absolute_paths(pipeline: PipelineConfig) -> PipelineConfig:
    """Makes the models' folders absolute, because the server may run in another working directory."""
    stages = {}
    for name, stage in pipeline.stages.items():
        stages[name] = replace(stage, model=_absolute(stage.model)) if stage.model else stage
    return replace(pipeline, model=_absolute(pipeline.model), stages=stages)


def _absolute(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def _public_config(pipeline: PipelineConfig, streams: bool) -> str:
    if pipeline.is_diffusion:
        inputs = [*_INPUTS, Tensor("mask")]
        outputs = [Tensor(f"{pipeline.kind}_output", length=ANY_LENGTH)]
        if streams:
            outputs.append(Tensor("progress"))
        outputs += _TEXT_OUTPUTS
    elif pipeline.kind == "embedding":
        inputs = list(_EMBEDDING_INPUTS)
        outputs = list(_EMBEDDING_OUTPUTS)
    else:
        inputs = _INPUTS + _TEXT_INPUTS
        outputs = _TEXT_OUTPUTS + _PARSED_OUTPUTS
    if pipeline.kind == "speech":
        inputs.append(Tensor("audio", length=ANY_LENGTH))
        outputs += [Tensor("audio_output", length=ANY_LENGTH), Tensor("transcript")]
        if streams:
            outputs.append(Tensor("transcript_delta"))
    outputs.append(Tensor("stats"))
    graph = graph_of(pipeline)
    speaks = pipeline.kind == "speech" or any(node.role in SPEECH_ROLES for node in graph.nodes.values())
    if speaks and "ref_audio" not in graph.request_inputs:
        inputs.append(Tensor("ref_audio"))
    declared = {tensor.name for tensor in inputs}
    for name, port in graph.request_inputs.items():
        if name not in (*declared, "text", "messages"):
            inputs.append(_further_input(name, port))
    outputs += [_further_output(name, graph.port_of(source)) for name, source in graph.further_outputs.items()]
    return _config(pipeline, inputs, outputs, parameters={}, optional_inputs=True, decoupled=streams)


def _further_input(name: str, port: Port) -> Tensor:
    if port.type is Type.TENSOR:
        return Tensor(name, _data_type(port), list(port.dims or [ANY_LENGTH]))
    return Tensor(name, length=ANY_LENGTH if name in MAX_FILES else 1)


def _further_output(name: str, port: Port) -> Tensor:
    """Declares an output, whose first axis has an element for each of a request's `n` outputs."""
    if port.type is Type.TENSOR:
        return Tensor(name, _data_type(port), [ANY_LENGTH, *(port.dims or ())])
    return Tensor(name, length=ANY_LENGTH)


def _data_type(port: Port) -> str:
    """Returns a tensor's type as a config names it. A function need not declare the type of its array."""
    return "STRING" if port.datatype == "BYTES" else port.datatype or "FP32"


def _stage_config(pipeline: PipelineConfig, stage: str, replica: int) -> str:
    parameters = {"stage": stage}
    if replica:
        parameters["replica"] = str(replica)
    return _config(pipeline, _STAGE_INPUTS, _STAGE_OUTPUTS, parameters, optional_inputs=False, decoupled=False)


def _config(
    pipeline: PipelineConfig,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    parameters: Mapping[str, str],
    optional_inputs: bool,
    decoupled: bool,
) -> str:
    """Returns the text of a config.pbtxt."""
    lines = [
        f"{MARK} The settings are in {pipeline.name}/{FILE_NAME}.",
        'backend: "python"',
        "max_batch_size: 0",
        "instance_group { kind: KIND_MODEL count: 1 }",
    ]
    if decoupled:
        lines.append("model_transaction_policy { decoupled: true }")
    for key, value in {"pipeline": pipeline.name, **parameters}.items():
        lines.append(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}')
    optional = " optional: true" if optional_inputs else ""
    for name, data_type, length in inputs:
        lines.append(f'input {{ name: "{name}" data_type: TYPE_{data_type} dims: {length}{optional} }}')
    for name, data_type, length in outputs:
        lines.append(f'output {{ name: "{name}" data_type: TYPE_{data_type} dims: {length} }}')
    return "\n".join(lines) + "\n"
