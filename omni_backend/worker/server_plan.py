"""One memory plan for all the stages of a Triton server. The first of them to start makes it, and the others read it.

It is made in a process of its own: that imports every family, and opens every GPU, and must keep neither.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from omni_backend.config.pipeline_file import FILE_NAME, load_pipeline
from omni_backend.config.settings import PipelineConfig
from omni_backend.errors import StartError
from omni_backend.host.memory import available_bytes
from omni_backend.host.processes import flags
from omni_backend.host.rundir import RunDir
from omni_backend.worker.estimate import tenants_of, visible_gpus
from omni_backend.worker.memory_plan import MemoryBudget, MemoryPlan, plan_memory
from omni_backend.worker.placement import wants_gpu

PLAN_SECONDS = 3600.0  # a family of another package may have to fetch its weights for it
_FILE = "memory-plan.json"
_MAIN = "from omni_backend.worker.server_plan import main; main()"

Wanted = tuple[PipelineConfig, str, list[int]]  # a stage, and replicas of it


def memory_budgets_in(
    run: RunDir, repository: Path, pipeline: PipelineConfig, stage: str, replica: int
) -> tuple[MemoryBudget, ...]:
    """There are none on the CPU. A model that is loaded later is planned into what the earlier ones have left."""
    if not wants_gpu(pipeline, stage):
        return ()
    model = pipeline.stage_model(stage, replica)
    with run.turn("memory-plan"):
        plan = msgspec.json.decode("".join(run.marks(_FILE)) or "{}", type=MemoryPlan)
        if run.marks(f"{model}.planned") != [_settings(pipeline, stage)]:  # a reload has changed them
            plan.pop(model, None)
        if model not in plan:
            others = _unplanned(repository, flags(run.server_pid, "--load-model"), {*plan, model})
            plan |= _planned(wanted := [(pipeline, stage, [replica]), *others], plan)
            run.put(_FILE, msgspec.json.encode(plan))
            for its_pipeline, its_stage, replicas in wanted:
                for number in replicas:
                    run.put(
                        f"{its_pipeline.stage_model(its_stage, number)}.planned", _settings(its_pipeline, its_stage)
                    )
    return plan[model]


def _settings(pipeline: PipelineConfig, stage: str) -> str:
    return repr((pipeline.model_of(stage), pipeline.stages[stage]))


def check_memory(pipelines: Sequence[PipelineConfig]) -> None:
    """Raises if a server of these would not fit."""
    stages = [(pipeline, stage, config) for pipeline in pipelines for stage, config in pipeline.stages.items()]
    if wanted := [(p, stage, list(range(config.num_replicas))) for p, stage, config in stages if wants_gpu(p, stage)]:
        _planned(wanted, {})


def _unplanned(repository: Path, named: Sequence[str], planned: set[str]) -> list[Wanted]:
    """The repository's other stages: all, or those of the pipelines that the command line loads a model of."""
    wanted = []
    for path in sorted(repository.glob(f"*/{FILE_NAME}")):
        with suppress(StartError):  # its own models will say what is wrong with it
            pipeline = load_pipeline(str(path))
            models = {
                pipeline.stage_model(stage, replica): (stage, replica)
                for stage, config in pipeline.stages.items()
                for replica in range(config.num_replicas)
            }
            if not named or {"*", *models, *pipeline.public_models} & {*named} or models.keys() & planned:
                here = [
                    place for model, place in models.items() if model not in planned and (repository / model).is_dir()
                ]
                wanted += [(pipeline, stage, [r for s, r in here if s == stage]) for stage in dict(here)]
    return wanted


def _planned(wanted: Sequence[Wanted], earlier: MemoryPlan) -> MemoryPlan:
    command = [sys.executable, "-P", "-c", _MAIN]
    try:
        answer = subprocess.check_output(command, input=pickle.dumps((wanted, earlier)), timeout=PLAN_SECONDS)
    except subprocess.SubprocessError as error:
        raise StartError(f"memory: the plan could not be made: {error}") from None
    if isinstance(result := pickle.loads(answer), StartError):
        raise result
    return result


def _plan(wanted: Sequence[Wanted], earlier: MemoryPlan) -> MemoryPlan:
    """The first stage is the one that asks."""
    tenants = tenants_of(*wanted[0])
    for other in wanted[1:]:
        with suppress(StartError):  # it must not keep the others from starting, and will be refused when it asks
            tenants += tenants_of(*other)
    ranks = [rank for memory_budgets in earlier.values() for rank in memory_budgets]
    gpus = [
        replace(gpu, claimed=sum(rank.budget for rank in ranks if rank.gpu == index))
        for index, gpu in enumerate(visible_gpus())
    ]
    return plan_memory(sorted(tenants, key=lambda tenant: tenant.model), gpus, available_bytes())


def main() -> None:
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # libraries print
        try:
            pickle.dump(_plan(*pickle.load(sys.stdin.buffer)), answer)
        except StartError as error:
            pickle.dump(error, answer)
