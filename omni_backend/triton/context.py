"""Sets up a Triton model's process when the model loads, and reads the model's config and pipeline file."""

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
from omni_backend.host.threads import restarting_thread
from omni_backend.loading.hub import PINS_VARIABLE

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Context:
    """Holds what one instance of a Triton model knows of itself and of its server."""

    model: str
    pipeline: PipelineConfig
    parameters: dict[str, str]  # those of the model's config
    run: rundir.RunDir
    repository: Path
    instance: LivenessLock

    @property
    def replica(self) -> int:
        return int(self.parameters.get("replica", 0))

    @property
    def sibling(self) -> str:
        """Returns the name of the pipeline's other public model. Only a public model has one."""
        return next(model for model in self.pipeline.public_models if model != self.model)

    def live_instances(self) -> list[str]:
        """Returns the names of this model's instances that have not ended. The names sort by start time."""
        with self.run.open_instances(self.model) as instances:
            return [instance.name for instance in instances if instance.alive()]

    def older_instances(self) -> list[str]:
        return [name for name in self.live_instances() if name < self.instance.name]

    def newer_instances(self) -> list[str]:
        return [name for name in self.live_instances() if name > self.instance.name]

    def leave(self) -> None:
        """Cleans up after this instance, when Triton unloads it."""
        self.instance.process.remove_shared_memory()  # Triton leaves it behind if its exit timeout runs out.
        self.run.leave(self.instance)
        logs.flush()


@contextmanager
def starting(args: dict[str, str]) -> Iterator[Context]:
    """Wraps a model's `initialize`, and yields its context.

    A StartError in the body reaches Triton's log and `omni serve` as one line, without a traceback.
    """
    model = args["model_name"]
    logs.start(logs.line_format(model))
    faulthandler.enable()  # A crash in a library then shows where the library was called from.
    rundir.remove_stale()
    run = rundir.RunDir(os.getppid())
    instance = run.enter(model)
    os.environ.setdefault(PINS_VARIABLE, str(run.path))
    restarting_thread("omni-orphan", lambda: follow_server(run)).start()
    try:
        _check_shared_memory(run)
        yield _read_context(args, run, instance)
    except BaseException as error:
        if isinstance(error, StartError):
            run.mark(f"{model}.error", str(error))
        run.leave(instance)
        logs.flush()
        if isinstance(error, StartError):
            raise pb.TritonModelException(str(error)) from None
        raise
    run.put(f"{model}.config", args["model_config"])
    instance.serve()
    run.remove_dead_instances(model)


def _read_context(args: dict[str, str], run: rundir.RunDir, instance: LivenessLock) -> Context:
    config = json.loads(args["model_config"])
    parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
    if sum(group["count"] for group in config["instance_group"]) != 1:
        raise StartError("instance_group: must have a count of 1, because a caller cannot choose an instance")
    repository = Path(parameters.get("repository") or Path(args["model_repository"]).parent)
    path = repository / parameters["pipeline"] / FILE_NAME
    pipeline = load_pipeline(str(path))
    check_placement(pipeline, on_ray=False)  # `omni serve` does not export the settings that are for Ray.
    context = Context(
        model=args["model_name"],
        pipeline=pipeline,
        parameters=parameters,
        run=run,
        repository=repository,
        instance=instance,
    )
    stage_models = [pipeline.stage_model(stage, context.replica) for stage in pipeline.stages]
    if context.model not in pipeline.public_models and context.model not in stage_models:
        raise StartError(f"name: {path} has no model {context.model}; export again after changing name or kind")
    return context


def _check_shared_memory(run: rundir.RunDir) -> None:
    free = shutil.disk_usage(rundir.ROOT).free
    if free < rundir.LOW_SPACE_BYTES and run.mark("short-of-shared-memory"):
        log.warning(
            "%s has %d MB free, and Triton passes every request and response through it. Large ones will fail. "
            "Give it 1 GB: --shm-size=1g in Docker, or an emptyDir with medium: Memory in Kubernetes",
            rundir.ROOT,
            free >> 20,
        )
