"""What a model learns from Triton when it starts."""

import faulthandler
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import triton_python_backend_utils as pb

from omni_backend.config.pipeline_file import FILE_NAME, check_placement, load_pipeline
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.host import logs, rundir
from omni_backend.host.liveness_lock import LivenessLock
from omni_backend.host.orphans import follow_server
from omni_backend.host.threads import lasting
from omni_backend.loading.hub import PINS_VARIABLE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    model: str
    pipeline: PipelineConfig
    parameters: dict[str, str]
    run: rundir.RunDir
    repository: Path
    life: LivenessLock

    @property
    def replica(self) -> int:
        return int(self.parameters.get("replica", 0))

    @property
    def sibling(self) -> str:
        """A public model's."""
        return next(model for model in self.pipeline.public_models if model != self.model)

    def other_lives(self) -> tuple[list[str], list[str]]:
        """This model's earlier and later ones, of those that have not ended."""
        with self.run.lives(self.model) as lives:
            names = [life.name for life in lives if life.alive()]
        return [name for name in names if name < self.life.name], [name for name in names if name > self.life.name]

    def leave(self) -> None:
        self.life.resident.remove_shared_memory()  # Triton does not, if its exit timeout runs out
        self.run.leave(self.life)
        logs.flush()


@contextmanager
def starting(args: dict[str, str]) -> Iterator[Context]:
    """A StartError in here reaches Triton's log, and `omni serve`, as one plain line."""
    model = args["model_name"]
    logs.start(logs.line_format(model))
    faulthandler.enable()  # a crash in a library then shows where it was called from
    rundir.remove_stale()
    run = rundir.RunDir(os.getppid())
    life = run.enter(model)
    os.environ.setdefault(PINS_VARIABLE, str(run.path))
    lasting("omni-orphan", lambda: follow_server(run)).start()
    try:
        _check_shared_memory(run)
        yield _read(args, run, life)
    except BaseException as error:
        if isinstance(error, StartError):
            run.mark(f"{model}.error", str(error))
        run.leave(life)
        logs.flush()
        if isinstance(error, StartError):
            raise pb.TritonModelException(str(error)) from None
        raise
    run.put(f"{model}.config", args["model_config"])
    life.serve()
    run.bury(model)


def _read(args: dict[str, str], run: rundir.RunDir, life: LivenessLock) -> Context:
    config = json.loads(args["model_config"])
    parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
    if sum(group["count"] for group in config["instance_group"]) != 1:
        raise StartError("instance_group: must have a count of 1, because a caller cannot choose an instance")
    repository = Path(parameters.get("repository") or Path(args["model_repository"]).parent)
    path = repository / parameters["pipeline"] / FILE_NAME
    pipeline = load_pipeline(str(path))
    check_placement(pipeline, on_ray=False)  # `omni serve` keeps to itself what is for Ray
    context = Context(args["model_name"], pipeline, parameters, run, repository, life)
    stages = (pipeline.stage_model(stage, context.replica) for stage in pipeline.stages)
    if context.model not in (*pipeline.public_models, *stages):
        raise StartError(f"name: {path} has no model {context.model}; export again after changing name or kind")
    return context


def _check_shared_memory(run: rundir.RunDir) -> None:
    free = shutil.disk_usage(rundir.ROOT).free
    if free < rundir.AMPLE_BYTES and run.mark("short-of-shared-memory"):
        log.warning(
            "%s has %d MB free, and Triton passes every request and response through it. Large ones will fail. "
            "Give it 1 GB: --shm-size=1g in Docker, or an emptyDir with medium: Memory in Kubernetes",
            rundir.ROOT,
            free >> 20,
        )
