"""Applies an edited pipeline file to a pipeline's other models, when Triton reloads one of its public models.

Each model reads the file only as it loads. So each leaves a note of the settings that it runs with, and the public
model reloads those whose note differs from the file.
"""

import json
import logging
import os
import secrets

import triton_python_backend_utils as pb
from msgspec.structs import replace

from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.host.processes import loads_models
from omni_backend.pipeline.replica_set import ReplicaSet
from omni_backend.triton.context import Context
from omni_backend.triton.recovery import LOAD, load_with_config

log = logging.getLogger(__name__)

ROLLOUT = "rollout"  # a parameter in the config of a model that was reloaded from here


def note_settings(context: Context) -> None:
    """Records the settings that this instance of a model has read."""
    context.run.put(f"{context.life.name}.settings", _settings(context.pipeline, context.parameters.get("stage")))


def roll_out(context: Context) -> None:
    """Reloads the models that run with other settings than the file's. Raises StartError if one does not load."""
    if not _operator_asked(context):
        return
    if context.other_lives()[0]:
        _check_export(context)
    # The lock keeps the two public models from reloading one stage twice.
    with context.run.turn(f"{context.pipeline.name}.rollout"):
        stages = [model for model, stage in _stage_models(context).items() if _is_outdated(context, model, stage)]
        _reload(context, stages)
    # The sibling may be loading too, and waiting for that lock.
    if _is_outdated(context, context.sibling, stage=None):
        _reload(context, [context.sibling])


def _operator_asked(context: Context) -> bool:
    """Tells a load of the operator's from the recovery of a dead model, and from the sibling's rollout."""
    if LOAD in context.parameters or ROLLOUT in context.parameters:
        return False
    touched_for = context.run.marks(f"{context.model}.touched")
    context.run.unmark(f"{context.model}.touched")
    return touched_for != [_settings(context.pipeline, stage=None)]


def _settings(pipeline: PipelineConfig, stage: str | None) -> str:
    """Describes what a stage's model, or else a public model, takes from the file."""
    if stage is None:
        return repr(pipeline)
    own = replace(pipeline.stages[stage], num_replicas=1, default_sampling_params=None)
    edges = [edge for edge in pipeline.edges if stage in (edge.source, edge.target)]
    return repr((pipeline.kind, pipeline.model_of(stage), own, edges, pipeline.kv_transfer_config))


def _check_export(context: Context) -> None:
    pipeline = context.pipeline
    for stage, config in pipeline.stages.items():
        for replica in range(config.num_replicas):
            model = pipeline.stage_model(stage, replica)
            if not (context.repository / model).is_dir() and not context.run.has(model):
                advice = "export again after changing num_replicas or the stages' names"
                raise StartError(f"stages.{stage}: the repository has no model {model}; {advice}")


def _stage_models(context: Context) -> dict[str, str]:
    """Gives the stage of each replica's model. Producers come first, so that their consumers' streams can finish."""
    pipeline = context.pipeline
    members = ReplicaSet(context.run, pipeline.name).read()
    models = {}
    for stage, config in pipeline.stages.items():
        for replica in sorted({*range(config.num_replicas), *members.get(stage, ())}):
            models[pipeline.stage_model(stage, replica)] = stage
    return models


def _is_outdated(context: Context, model: str, stage: str | None) -> bool:
    with context.run.lives(model) as lives:
        instances = [life.name for life in lives if life.alive()]
    if not instances:
        return False
    notes = context.run.marks(f"{instances[-1]}.settings")  # one that has none yet is reading the file just now
    return bool(notes) and notes[0] != _settings(context.pipeline, stage)


def _reload(context: Context, models: list[str]) -> None:
    if not loads_models(context.run.server_pid):
        for model in models:
            _touch(context, model)
        return
    for index, model in enumerate(models):
        log.info("reloading %s, whose settings have changed", model)
        config = json.loads(context.run.marks(f"{model}.config")[0])
        config["parameters"].pop(LOAD, None)  # with it, a stage would not wait for its worker, nor report its failure
        try:
            load_with_config(config, {ROLLOUT: secrets.token_hex(8)})
        except pb.TritonModelException as error:
            rest = ", ".join(dict.fromkeys([*models[index:], context.sibling]))
            raise StartError(f"{model} did not load: {error}. Still to reload: {rest}") from None


def _touch(context: Context, model: str) -> None:
    """Makes a Triton that polls its repository reload a model. In that mode it refuses a request to load one."""
    context.run.put(f"{model}.touched", _settings(context.pipeline, stage=None))
    try:
        # To touch model.py would renew its __pycache__ during the load, which Triton takes for a further change.
        os.utime(context.repository / model / "1")
    except OSError as error:
        # To fail here would keep each public model from loading until the other has.
        log.error("%s is still to reload, since its folder cannot be touched: %s", model, error)
    else:
        log.info("Triton's next poll reloads %s, whose settings have changed", model)
