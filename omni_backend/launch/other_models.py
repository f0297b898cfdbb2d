"""Lets `omni serve` load the models of `--model-repository` beside the pipelines' own."""

import argparse
import json
import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from omni_backend.config.settings import PipelineConfig
from omni_backend.config.signature import PASSED
from omni_backend.errors import StartError, shown
from omni_backend.host.rundir import RunDir
from omni_backend.loading.triton_config import CONFIG_NAME, check_can_be_stage, is_onnx_or_tensorrt, model_folders

RESTARTER = "omni.restarter"  # No pipeline's model has a dot in its name.
MAX_CAUSE_CHARACTERS = 1000
STDERR = 2
# Triton says why a model did not load only in its log, in a line such as this:
# E0104 13:43:52.668759 6272 model_lifecycle.cc:642] "failed to load 'nsfw' version 1: Internal: ..."
_LOAD_ERROR = re.compile(rb"E[^\]]* (model_lifecycle|model_repository_manager)\.cc:\d+\] (?P<message>.*)")


def add_repository_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model-repository",
        action="append",
        default=[],
        type=_repository_path,
        metavar="DIR",
        help="a folder of further Triton models, such as a stage's triton_model; repeat it for more",
    )


def _repository_path(value: str) -> Path:
    path = Path(value).expanduser()
    if not value or not path.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {shown(value)}")
    return path.resolve()


def other_models(repositories: Sequence[Path]) -> dict[str, Path]:
    try:
        return model_folders(repositories)
    except ValueError as error:
        raise StartError(f"--model-repository: {error}") from None


def check_other_models(pipelines: Sequence[PipelineConfig], repositories: Sequence[Path]) -> None:
    """Raises if one Triton could not serve the pipelines with just the models of these repositories beside them."""
    check_names(pipelines, repositories)
    check_gates(pipelines, repositories)
    folders = other_models(repositories)
    # Of a pipeline's two public models, the one with its name is not decoupled.
    own_names = {pipeline.name for pipeline in pipelines}
    for pipeline in pipelines:
        for stage, config in pipeline.stages.items():
            model = config.triton_model
            if model is None or model in own_names:
                continue
            # A stage that has a `signature` has not been checked against its model yet.
            try:
                if model not in folders:
                    raise ValueError(f"there is no model {model}; give the folder that has it with --model-repository")
                check_can_be_stage(model, folders)
            except ValueError as error:
                raise StartError(f"stages.{stage}.triton_model: {error}") from None


def check_names(pipelines: Sequence[PipelineConfig], repositories: Sequence[Path]) -> None:
    """Raises if another model has the name of one of the pipelines' own."""
    folders = other_models(repositories)
    for pipeline in pipelines:
        for name, folder in folders.items():
            if _is_model_of(pipeline, name):
                cause = f"{folder} has the name of a model of the pipeline {pipeline.name}"
                raise StartError(f"--model-repository: {cause}; rename the folder, or the pipeline")
        for stage, config in pipeline.stages.items():
            if config.triton_model and _is_model_of(pipeline, config.triton_model):
                raise StartError(f"stages.{stage}.triton_model: {config.triton_model} belongs to this pipeline itself")


def check_gates(pipelines: Sequence[PipelineConfig], repositories: Sequence[Path]) -> None:
    """Raises if a gate would let everything pass. An ONNX or TensorRT model cannot refuse a request by an error."""
    folders = other_models(repositories)
    for pipeline in pipelines:
        for stage, config in pipeline.stages.items():
            if not (config.gate and config.signature and config.triton_model in folders):
                continue
            if PASSED in map(str.lower, config.signature.outputs):
                continue
            try:
                never_refuses = is_onnx_or_tensorrt(folders[config.triton_model])
            except ValueError as error:
                raise StartError(f"stages.{stage}.triton_model: {error}") from None
            if never_refuses:
                cause = f"{config.triton_model} has no output named {PASSED}, so it would let everything pass"
                raise StartError(f"stages.{stage}.gate: {cause}; make the gate a function that judges its outputs")


def _is_model_of(pipeline: PipelineConfig, name: str) -> bool:
    """Tells whether the pipeline has a model of this name, or would get one with a further replica."""
    stage_models = "|".join(re.escape(pipeline.stage_model(stage)) for stage in pipeline.stages)
    return name in pipeline.public_models or bool(re.fullmatch(rf"({stage_models})(_[1-9]\d*)?", name))


def write_restarter(repository: Path, other_repositories: Sequence[Path]) -> None:
    """Adds the model that reloads another model whose process has died. See triton/restarter.py."""
    folder = repository / RESTARTER
    (folder / "1").mkdir(parents=True)
    (folder / "1/model.py").write_text("from omni_backend.triton.restarter import TritonPythonModel  # noqa: F401\n")
    (folder / "repositories.json").write_text(json.dumps([str(path) for path in other_repositories]))
    (folder / CONFIG_NAME).write_text('backend: "python"\ninstance_group { kind: KIND_MODEL count: 1 }\n')


def report_load_errors(triton_log: IO[bytes], copy: IO[bytes] | None, run: RunDir, models: Collection[str]) -> None:
    """Copies Triton's log to a file or to standard error. A model's failure to load becomes the start's error."""
    destination = copy.fileno() if copy else STDERR
    with triton_log:
        for line in triton_log:
            with suppress(OSError):
                unwritten = line
                while unwritten:
                    unwritten = unwritten[os.write(destination, unwritten) :]
            if cause := _load_error(line, models):
                run.mark("other-model.error", f"--model-repository: {cause}")


def _load_error(line: bytes, models: Collection[str]) -> str | None:
    match = _LOAD_ERROR.match(line)
    if match is None:
        return None
    message = match["message"].decode(errors="replace")
    with suppress(ValueError):
        message = str(json.loads(message))  # Triton escapes its messages as JSON strings.
    named = re.search(r"'([^']+)'|ensemble (\S+)", message)
    if named is None or (named[1] or named[2]) not in models:
        return None  # Our own models report their errors themselves.
    without_traceback = message.partition("\n\nAt:")[0]
    return " ".join(without_traceback.split())[:MAX_CAUSE_CHARACTERS]
