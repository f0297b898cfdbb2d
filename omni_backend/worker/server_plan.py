"""Makes one memory plan for all stages of a Triton server. The first stage to start makes it, and the others read it.

Planning imports every family and opens every GPU. A worker must keep neither, so a child process does it.
"""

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
from omni_backend.worker.estimate import replica_footprints, visible_gpus
from omni_backend.worker.memory_plan import MemoryBudget, MemoryPlan, plan_memory
from omni_backend.worker.placement import wants_gpu

PLAN_SECONDS = 3600.0  # a family of another package may have to fetch its weights for it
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
        if run.marks(f"{model}.planned") != [_settings(pipeline, stage)]:  # a reload has changed the settings
            plan.pop(model, None)
        if model in plan:
            return plan[model]
        named_models = flags(run.server_pid, "--load-model")
        stages = [_StageToPlan(pipeline, stage, [replica])]
        stages += _unplanned(repository, named_models, planned={*plan, model})
        plan |= _plan_in_child(stages, plan)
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
        _plan_in_child(stages, {})


def _settings(pipeline: PipelineConfig, stage: str) -> str:
    return repr((pipeline.model_of(stage), pipeline.stages[stage]))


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


def _plan_in_child(stages: Sequence[_StageToPlan], earlier: MemoryPlan) -> MemoryPlan:
    command = [sys.executable, "-P", "-c", _MAIN]
    try:
        answer = subprocess.check_output(command, input=pickle.dumps((stages, earlier)), timeout=PLAN_SECONDS)
    except subprocess.SubprocessError as error:
        raise StartError(f"memory: the plan could not be made: {error}") from None
    result = pickle.loads(answer)
    if isinstance(result, StartError):
        raise result
    return result


def _plan(stages: Sequence[_StageToPlan], earlier: MemoryPlan) -> MemoryPlan:
    """Plans the stages into what an earlier plan has left. The first of them is the one that is starting."""
    starting, *others = stages
    replicas = replica_footprints(*starting)
    for other in others:
        with suppress(StartError):  # a broken stage is refused when it starts, and must not keep the others from it
            replicas += replica_footprints(*other)
    replicas.sort(key=lambda replica: replica.model)
    earlier_ranks = [rank for ranks in earlier.values() for rank in ranks]
    gpus = []
    for index, gpu in enumerate(visible_gpus()):
        claimed = sum(rank.budget for rank in earlier_ranks if rank.gpu == index)
        gpus.append(replace(gpu, claimed=claimed))
    return plan_memory(replicas, gpus, available_bytes())


def main() -> None:
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # what libraries print must not mix with the answer
        stages, earlier = pickle.load(sys.stdin.buffer)
        try:
            pickle.dump(_plan(stages, earlier), answer)
        except StartError as error:
            pickle.dump(error, answer)
