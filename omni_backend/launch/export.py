"""Writes a pipeline as a plain Triton model repository."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from omni_backend.config.pipeline_file import FILE_NAME, dump_pipeline
from omni_backend.config.query import RETURNS
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError

log = logging.getLogger(__name__)

Tensor = tuple[str, str, int]  # name, type, length
MARK = "# Written by omni export."

_INPUTS: list[Tensor] = [
    ("text_input", "STRING", 1),
    ("sampling_parameters", "STRING", 1),
    ("image", "STRING", -1),
    ("stream", "BOOL", 1),
    ("health_check", "BOOL", 1),
    ("exclude_input_in_output", "BOOL", 1),
    *((f"return_{name}", "BOOL", 1) for name in RETURNS),
]
_TEXT_INPUTS: list[Tensor] = [("messages", "STRING", 1), ("session_id", "STRING", 1), ("end_of_segment", "BOOL", 1)]
_TEXT_OUTPUTS: list[Tensor] = [
    ("text_output", "STRING", -1),
    ("finish_reason", "STRING", -1),
    ("cumulative_logprob", "FP32", -1),
    ("logprobs", "STRING", -1),
    ("num_input_tokens", "UINT32", 1),
    ("num_output_tokens", "UINT32", -1),
]
_PARSED_OUTPUTS: list[Tensor] = [
    ("reasoning_output", "STRING", -1),
    ("tool_calls", "STRING", -1),
    ("prompt_logprobs", "STRING", 1),
]


def repository_files(pipelines: Sequence[PipelineConfig], first: int = 0) -> dict[str, str]:
    """The content of each file, by its path in the repository. Replicas are numbered from `first`."""
    files: dict[str, str] = {}

    def add(model: str, module: str, config: str) -> None:
        if f"{model}/config.pbtxt" in files:
            raise StartError(f"name: two pipelines would both have a model named {model}")
        files[f"{model}/config.pbtxt"] = config
        files[f"{model}/1/model.py"] = f"from omni_backend.triton.{module} import TritonPythonModel  # noqa: F401\n"

    for pipeline in pipelines:
        # The server may run in another folder.
        stages = {
            name: replace(stage, model=stage.model and _absolute(stage.model))
            for name, stage in pipeline.stages.items()
        }
        pipeline = replace(pipeline, model=_absolute(pipeline.model), stages=stages)
        for model in pipeline.public_models:
            stream = model != pipeline.name
            inputs, outputs = _INPUTS + _TEXT_INPUTS, _TEXT_OUTPUTS + _PARSED_OUTPUTS
            if pipeline.draws:
                drawn = [(f"{pipeline.kind}_output", "STRING", -1), *[("progress", "STRING", 1)] * stream]
                inputs, outputs = [*_INPUTS, ("mask", "STRING", 1)], drawn + _TEXT_OUTPUTS
            if pipeline.kind == "speech":
                inputs = [*inputs, ("audio", "STRING", -1)]
                outputs = [*outputs, ("audio_output", "STRING", -1), ("transcript", "STRING", 1)]
            add(model, "public", _config(pipeline, inputs, [*outputs, ("stats", "STRING", 1)], {}, stream))
        for name, stage in pipeline.stages.items():
            inputs, outputs = [("secret", "STRING", 1), ("call", "STRING", 1)], [("reply", "STRING", 1)]
            for replica in range(first, first + stage.num_replicas):
                replica_id = {"stage": name} | ({"replica": str(replica)} if replica else {})
                add(pipeline.stage_model(name, replica), "stage", _config(pipeline, inputs, outputs, replica_id, False))
        files[f"{pipeline.name}/{FILE_NAME}"] = dump_pipeline(pipeline)
    return files


def export(pipelines: Sequence[PipelineConfig], folder: Path, first: int = 0) -> None:
    """Other models in the folder stay. A file of an earlier export that would change is saved beside the new one."""
    files = repository_files(pipelines, first)
    try:
        for model in {Path(name).parts[0] for name in files}:
            config = folder / model / "config.pbtxt"
            if config.parent.exists() and not (config.exists() and config.read_bytes().startswith(MARK.encode())):
                raise StartError(f"--output: {config.parent} exists, and omni export did not write it")
        for name, content in files.items():
            path = folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and path.read_bytes() != content.encode():
                log.warning("%s was different, and is saved as %s", path, _save(path).name)
            path.write_text(content, encoding="utf-8")
    except OSError as error:
        raise StartError(f"--output: {error}") from None


def _save(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    return Path(shutil.copy2(path, next(name for name in names if not name.exists())))


def _absolute(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).is_dir() else model


def _config(
    pipeline: PipelineConfig,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    stage: Mapping[str, str],
    decoupled: bool,
) -> str:
    optional = "" if stage else " optional: true"
    parameters = {"pipeline": pipeline.name} | dict(stage)
    lines = [
        f"{MARK} The settings are in {pipeline.name}/{FILE_NAME}.",
        'backend: "python"',
        "max_batch_size: 0",
        "instance_group { kind: KIND_MODEL count: 1 }",
        *["model_transaction_policy { decoupled: true }"] * decoupled,
        *(f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}' for key, value in parameters.items()),
        *(f'input {{ name: "{name}" data_type: TYPE_{kind} dims: {size}{optional} }}' for name, kind, size in inputs),
        *(f'output {{ name: "{name}" data_type: TYPE_{kind} dims: {size} }}' for name, kind, size in outputs),
    ]
    return "\n".join(lines) + "\n"
