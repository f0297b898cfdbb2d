"""Gives a function's worker the GPU that the server's memory plan has for it.

The plan needs torch, which the worker must not import. So a child process asks for it.
"""

import os
import pickle
import subprocess
import sys

from omni_backend.errors import StartError
from omni_backend.executor.interface import WorkerSpec
from omni_backend.host.rundir import RunDir

ASK_SECONDS = 3600.0


def planned_gpu(spec: WorkerSpec) -> int | None:
    if spec.known_on_cpu or not spec.pipeline.stages[spec.stage].function_asks_for_gpu:
        return None
    command = [sys.executable, "-P", "-m", __name__]
    try:
        answer = pickle.loads(subprocess.check_output(command, input=pickle.dumps(spec), timeout=ASK_SECONDS))
    except subprocess.SubprocessError as error:
        raise StartError(f"memory: the plan could not be read: {error}") from None
    if isinstance(answer, StartError):
        raise answer
    return answer


def show_only(gpu: int | None) -> None:
    """Hides all other GPUs from this process, since their memory may belong to other stages' pools."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpu is None:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)


def main() -> None:
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # what libraries print must not mix with the answer
        from omni_backend.worker.server_plan import memory_budgets_in

        spec = pickle.load(sys.stdin.buffer)
        run = RunDir(spec.server_pid)
        try:
            budgets = memory_budgets_in(run, spec.repository, spec.pipeline, spec.stage, spec.replica)
            pickle.dump(budgets[0].gpu if budgets else None, answer)
        except StartError as error:
            pickle.dump(StartError(str(error)), answer)


if __name__ == "__main__":
    main()
