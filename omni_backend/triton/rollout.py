"""Applies an edited pipeline file to a pipeline's other models, when Triton reloads one of its public models.

Each model reads the file only as it loads. So each model records the settings that it runs with, and the public
model reloads the models whose record differs from the file.
"""

import logging
import os
import secrets

import triton_python_backend_utils as pb
from msgspec.structs import replace

from omni_backend.config.graph import graph_of
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.functions.sources import source_digest
from omni_backend.host.processes import loads_models
from omni_backend.pipeline.replica_set import ReplicaSet
from omni_backend.triton.context import Context
from omni_backend.triton.recovery import LOAD, load_with_config, stored_config

log = logging.getLogger(__name__)

ROLLOUT = "rollout"  # This config parameter marks a model that a rollout has reloaded.


def note_settings(context: Context) -> None:
    """Records the settings that this instance of a model has read."""
    context.run.put(f"{context.instance.name}.settings", _settings(context.pipeline, context.parameters.get("stage")))


def roll_out(context: Context) -> None:
    """Reloads the models that run with other settings than the file's. Raises StartError if one does not load."""
    if not _operator_asked(context):
        return
    if context.older_instances():
        _check_export(context)
    # The lock keeps the two public models from reloading one stage twice.
    with context.run.turn(f"{context.pipeline.name}.rollout"):
        stages = [model for model, stage in _stage_models(context).items() if _is_outdated(context, model, stage)]
        _reload(context, stages)
    # The sibling may be loading too, and waiting for that lock.
    if _is_outdated(context, context.sibling, stage=None):
        _reload(context, [context.sibling])


def _operator_asked(context: Context) -> bool:
    """Tells whether the operator asked for this load, rather than a recovery or the sibling's rollout."""
    if LOAD in context.parameters or ROLLOUT in context.parameters:
        return False
    touched_for = context.run.marks(f"{context.model}.touched")
    context.run.unmark(f"{context.model}.touched")
    return touched_for != [_settings(context.pipeline, stage=None)]


def _settings(pipeline: PipelineConfig, stage: str | None) -> str:
    """Returns, as comparable text, the settings that a stage's model uses. For None, it is a public model's."""
    if stage is None:
        return repr(pipeline)
    own = replace(pipeline.stages[stage], num_replicas=1, default_sampling_params=None, prompt=None, inputs=None)
    edges = [edge for edge in pipeline.edges if stage in (edge.source, edge.target)]
    model = pipeline.model_of(stage) if stage in pipeline.model_stages else graph_of(pipeline).nodes[stage].outputs
    return repr((pipeline.kind_of(stage), model, own, edges, pipeline.kv_transfer_config, source_digest(own)))


def _check_export(context: Context) -> None:
    """Raises StartError if the edited file needs a model that the repository lacks."""
    pipeline = context.pipeline
    for stage, config in pipeline.stages.items():
        for replica in range(config.num_replicas):
            model = pipeline.stage_model(stage, replica)
            if not (context.repository / model).is_dir() and not context.run.has(model):
                advice = "export again after changing num_replicas or the stages' names"
                raise StartError(f"stages.{stage}: the repository has no model {model}; {advice}")


def _stage_models(context: Context) -> dict[str, str]:
    """Maps each replica's model to its stage. Producers come first, so that their consumers' streams can finish."""
    pipeline = context.pipeline
    members = ReplicaSet(context.run, pipeline.name).read()
    models = {}
    for stage, config in pipeline.stages.items():
        replicas = set(range(config.num_replicas)).union(members.get(stage, ()))
        for replica in sorted(replicas):
            models[pipeline.stage_model(stage, replica)] = stage
    return models


def _is_outdated(context: Context, model: str, stage: str | None) -> bool:
    with context.run.open_instances(model) as instances:
        names = [instance.name for instance in instances if instance.alive()]
    if not names:
        return False
    notes = context.run.marks(f"{names[-1]}.settings")  # An instance that has none yet is reading the file now.
    return bool(notes) and notes[0] != _settings(context.pipeline, stage)


def _reload(context: Context, models: list[str]) -> None:
    if not loads_models(context.run.server_pid):
        for model in models:
            _touch(context, model)
        return
    for index, model in enumerate(models):
        log.info("reloading %s, whose settings have changed", model)
        config = stored_config(context.run, model)
        # With this parameter, a stage would neither wait for its worker nor report a failed start.
        config["parameters"].pop(LOAD, None)
        try:
            load_with_config(config, {ROLLOUT: secrets.token_hex(8)})
        except pb.TritonModelException as error:
            rest = ", ".join(dict.fromkeys([*models[index:], context.sibling]))
            raise StartError(f"{model} did not load: {error}. Still to reload: {rest}") from None


def _touch(context: Context, model: str) -> None:
    """Makes a Triton that polls its repository reload a model. In that mode it refuses a request to load one."""
    context.run.put(f"{model}.touched", _settings(context.pipeline, stage=None))
    try:
        # Touching model.py would renew its __pycache__ during the load, which Triton takes for a further change.
        os.utime(context.repository / model / "1")
    except OSError as error:
        # Raising here would keep each public model from loading until the other has.
        log.error("%s is still to reload, since its folder cannot be touched: %s", model, error)
    else:
        log.info("Triton's next poll reloads %s, whose settings have changed", model)
