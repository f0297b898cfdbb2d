"""Makes one memory plan for all stages of a Triton server. The first stage to start makes it, and the others read it.

Planning imports every family and opens every GPU. A worker must keep neither, so a child process does it.
"""

import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from omni_backend.config.pipeline_file import FILE_NAME, load_pipeline
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.host.memory import available_bytes
from omni_backend.host.processes import flags
from omni_backend.host.rundir import RunDir
from omni_backend.host.worker_lock import WorkerLock, asking_to_stop
from omni_backend.worker.estimate import replica_footprints, visible_gpus
from omni_backend.worker.memory_plan import Gpu, MemoryBudget, MemoryPlan, plan_memory, total_bytes
from omni_backend.worker.placement import wants_gpu
from omni_backend.worker.second_copy import least_disruptive, plans_with_smaller_pools
from omni_backend.worker.shared_sizes import union
from omni_backend.worker.weights_version import checkpoint_version

log = logging.getLogger(__name__)

PLAN_SECONDS = 3600.0  # a family of another package may have to fetch its weights for it
STOP_SECONDS = 180.0  # for another stage to finish its requests, and for its worker to exit
_FILE = "memory-plan.json"
_MAIN = "from omni_backend.worker.server_plan import main; main()"


class _StageToPlan(NamedTuple):
    pipeline: PipelineConfig
    stage: str
    replicas: list[int]


def memory_budgets_in(
    run: RunDir, repository: Path, pipeline: PipelineConfig, stage: str, replica: int
) -> tuple[MemoryBudget, ...]:
    """Returns a budget for each of a replica's ranks, or none on the CPU.

    A model that is loaded later is planned into what the earlier ones have left.
    """
    if not wants_gpu(pipeline, stage):
        return ()
    model = pipeline.stage_model(stage, replica)
    with run.turn("memory-plan"):
        plan = msgspec.json.decode("".join(run.marks(_FILE)) or "{}", type=MemoryPlan)
        replaced: tuple[MemoryBudget, ...] = ()
        if run.marks(f"{model}.planned") != [_settings(pipeline, stage)]:  # the settings or the checkpoint has changed
            replaced = plan.pop(model, ())
        if model in plan:
            return plan[model]
        for outdated in _outdated_and_stopped(run, pipeline):
            plan.pop(outdated, None)
        named_models = flags(run.server_pid, "--load-model")
        stages = [_StageToPlan(pipeline, stage, [replica])]
        stages += _unplanned(repository, named_models, planned={*plan, model})
        earlier = plan
        plan = _plan_in_child(stages, earlier, replaced)
        _stop_workers(run, [each for each in earlier if plan[each] != earlier[each]])
        run.put(_FILE, msgspec.json.encode(plan))
        for each in stages:
            for number in each.replicas:
                planned_model = each.pipeline.stage_model(each.stage, number)
                run.put(f"{planned_model}.planned", _settings(each.pipeline, each.stage))
    return plan[model]


def check_memory(pipelines: Sequence[PipelineConfig]) -> None:
    """Raises a `StartError` if a server with these pipelines would not fit."""
    stages = []
    for pipeline in pipelines:
        for stage, config in pipeline.stages.items():
            if wants_gpu(pipeline, stage):
                stages.append(_StageToPlan(pipeline, stage, list(range(config.num_replicas))))
    if stages:
        _plan_in_child(stages, {}, ())


def _stop_workers(run: RunDir, models: Sequence[str]) -> None:
    """Stops the workers whose pools must shrink. Their successors wait for the lock on the plan, and then read it."""
    if models:
        log.info("restarting %s with smaller KV caches, to make room for the new weights", ", ".join(models))
    with asking_to_stop(run, models):
        for model in models:
            if not WorkerLock(run, model).wait_until_free(STOP_SECONDS):
                raise StartError(f"memory: the new weights need memory of {model}, whose worker has not stopped")


def _settings(pipeline: PipelineConfig, stage: str) -> str:
    return repr((checkpoint_version(pipeline, stage), pipeline.stages[stage]))


def _outdated_and_stopped(run: RunDir, pipeline: PipelineConfig) -> list[str]:
    """Returns the pipeline's models that do not serve, and were planned with other settings or another checkpoint.

    Their budgets must not keep the new weights out, where a GPU has no room for both the old and the new.
    """
    models = []
    for stage, config in pipeline.stages.items():
        for number in range(config.num_replicas):
            model = pipeline.stage_model(stage, number)
            with run.open_instances(model) as instances:
                is_serving = any(instance.serving_since and instance.alive() for instance in instances)
            if not is_serving and run.marks(f"{model}.planned") != [_settings(pipeline, stage)]:
                models.append(model)
    return models


def _unplanned(repository: Path, named_models: Sequence[str], planned: set[str]) -> list[_StageToPlan]:
    """Returns the repository's stages that the server will load, and that have no budget yet."""
    stages = []
    for path in sorted(repository.glob(f"*/{FILE_NAME}")):
        try:
            pipeline = load_pipeline(str(path))
        except StartError:  # the pipeline's own models will report what is wrong with it
            continue
        if not _will_load(pipeline, named_models, planned):
            continue
        for stage, config in pipeline.stages.items():
            replicas = []
            for number in range(config.num_replicas):
                model = pipeline.stage_model(stage, number)
                if model not in planned and (repository / model).is_dir():
                    replicas.append(number)
            if replicas:
                stages.append(_StageToPlan(pipeline, stage, replicas))
    return stages


def _will_load(pipeline: PipelineConfig, named_models: Sequence[str], planned: set[str]) -> bool:
    """Tells whether the server loads a pipeline. `named_models` are the values of its option --load-model."""
    if not named_models or "*" in named_models:
        return True
    models = set(pipeline.public_models)
    for stage, config in pipeline.stages.items():
        models.update(pipeline.stage_model(stage, number) for number in range(config.num_replicas))
    return not models.isdisjoint({*named_models, *planned})


def _plan_in_child(stages: Sequence[_StageToPlan], earlier: MemoryPlan, replaced: Sequence[MemoryBudget]) -> MemoryPlan:
    command = [sys.executable, "-P", "-c", _MAIN]
    try:
        question = pickle.dumps((stages, earlier, replaced))
        answer = subprocess.check_output(command, input=question, timeout=PLAN_SECONDS)
    except subprocess.SubprocessError as error:
        raise StartError(f"memory: the plan could not be made: {error}") from None
    result = pickle.loads(answer)
    if isinstance(result, StartError):
        raise result
    return result


def _plan(stages: Sequence[_StageToPlan], earlier: MemoryPlan, replaced: Sequence[MemoryBudget]) -> MemoryPlan:
    """Adds the stages to an earlier plan. The first of them is the one that is starting.

    `replaced` are that stage's budgets from before a reload. If its new weights do not fit beside the old ones, which
    other stages still use, or would leave it little, the earlier pools are made smaller.
    """
    starting, *others = stages
    replicas = replica_footprints(*starting)
    for other in others:
        with suppress(StartError):  # a broken stage is refused when it starts, and must not keep the others from it
            replicas += replica_footprints(*other)
    replicas.sort(key=lambda replica: replica.model)
    gpus = visible_gpus()

    def added_to(kept: MemoryPlan) -> MemoryPlan:
        remaining = [_remaining(gpu, index, earlier, kept, replaced) for index, gpu in enumerate(gpus)]
        return kept | plan_memory(replicas, remaining, available_bytes())

    model = starting.pipeline.stage_model(starting.stage, starting.replicas[0])
    wanted = union(demand.shared for replica in replicas if replica.model == model for demand in replica.demands)
    present = union(rank.shared for ranks in earlier.values() for rank in ranks)
    if not (replaced and wanted.keys().isdisjoint(present)):
        return added_to(earlier)
    plans = []
    for kept in (earlier, *plans_with_smaller_pools(earlier, replaced)):
        with suppress(StartError):
            plans.append(added_to(kept))
    return least_disruptive(plans, model) if plans else added_to(earlier)  # which raises the error


def _remaining(gpu: Gpu, index: int, earlier: MemoryPlan, kept: MemoryPlan, replaced: Sequence[MemoryBudget]) -> Gpu:
    """Describes a GPU as it will be once the running stages have gone from their `earlier` budgets to `kept`."""
    before = [rank for ranks in earlier.values() for rank in ranks if rank.gpu == index]
    after = [rank for ranks in kept.values() for rank in ranks if rank.gpu == index]
    shared = union(rank.shared for rank in after)
    # The holder still has the replaced worker's weights. The new worker will either use them or have them freed.
    held = union(rank.shared for rank in replaced if rank.gpu == index)
    freed = sum(size for key, size in held.items() if key not in shared) + total_bytes(before) - total_bytes(after)
    return replace(gpu, claimed=total_bytes(after), shared=shared, free=min(gpu.free + freed, gpu.total))


def main() -> None:
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # what libraries print must not mix with the answer
        question = pickle.load(sys.stdin.buffer)
        try:
            pickle.dump(_plan(*question), answer)
        except StartError as error:
            pickle.dump(error, answer)
