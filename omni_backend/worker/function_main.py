"""Runs the worker process of a stage that is a function or a Triton model. It imports torch only if a function does."""

import asyncio
import faulthandler
import inspect
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.executor.calls import CallWorkerInfo, Outcome
from omni_backend.executor.interface import WorkerSpec
from omni_backend.functions.annotations import Declaration
from omni_backend.functions.call_loops import (
    EngineConnection,
    Wanted,
    in_threads,
    serve_concurrently,
    serve_one_at_a_time,
)
from omni_backend.functions.calling import FunctionCall, Send
from omni_backend.functions.importing import described, import_function
from omni_backend.functions.triton_model import TritonModelCaller
from omni_backend.host.cache import move_read_only_caches
from omni_backend.host.child import become_child, exit_now
from omni_backend.host.orphans import follow_server
from omni_backend.host.rundir import RunDir
from omni_backend.messages import Add
from omni_backend.worker.function_device import planned_gpu, show_only

log = logging.getLogger(__name__)


def _labels(device: str) -> dict[str, str]:
    return {"device": device, "dtype": "", "kernels": ""}


def _serve_function(spec: WorkerSpec, engine: EngineConnection) -> None:
    config = spec.pipeline.stages[spec.stage]
    gpu = planned_gpu(spec)
    _set_up_for_user_code(config, gpu)
    target, declaration = _import_checked(config)
    info = CallWorkerInfo(
        labels=_labels("cpu" if gpu is None else f"cuda:{gpu}"),
        max_batch=config.max_num_seqs if declaration.batched else 1,
        max_calls=config.max_num_seqs if declaration.is_async and not declaration.batched else 1,
        sends_heartbeats=declaration.is_async,
    )

    def load() -> Callable[[Sequence[Add], Send], FunctionCall]:
        function = _build(target, declaration, config, device="cpu" if gpu is None else "cuda:0")
        engine.notify("loaded", info)
        return partial(FunctionCall, spec.stage, function, declaration)

    async def serve_async() -> None:
        new_call = load()  # A constructor may need the running loop, for example to open a client's session.
        await serve_concurrently(engine, lambda adds, send: new_call(adds, send).run_async())

    if declaration.is_async:
        asyncio.run(serve_async())
        return
    new_call = load()

    def call(adds: Sequence[Add], send: Send, wanted: Wanted) -> list[Outcome]:
        return new_call(adds, send).run(wanted)

    serve_one_at_a_time(engine, call)


def _serve_triton_model(spec: WorkerSpec, engine: EngineConnection) -> None:
    caller = TritonModelCaller(spec.pipeline, spec.stage, spec.server_pid)
    max_calls = spec.pipeline.stages[spec.stage].max_num_seqs
    info = CallWorkerInfo(
        labels=_labels("cpu"), max_batch=1, max_calls=max_calls, sends_heartbeats=True, runs_user_code=False
    )
    engine.notify("loaded", info)
    asyncio.run(serve_concurrently(engine, in_threads(caller.call, max_calls)))


def _set_up_for_user_code(config: StageConfig, gpu: int | None) -> None:
    show_only(gpu)
    move_read_only_caches()
    if config.cpu_threads:
        os.environ["OMP_NUM_THREADS"] = str(config.cpu_threads)
    # A function's own threads and child processes behave as they do in a script. This process has a process group of
    # its own, so the signals that are meant for the server do not reach it.
    threading.excepthook = threading.__excepthook__
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.stdout = sys.stderr  # What it prints then reaches the log at once.


def _import_checked(config: StageConfig) -> tuple[Any, Declaration]:
    try:
        target, declaration = import_function(config)
    except ValueError as error:
        raise StartError(f"function: {error}") from None
    for part in declaration.signature.__struct_fields__:
        real = getattr(declaration.signature, part)
        stored = getattr(config.signature, part, None)
        if real != stored:
            cause = f"its {part} are {real}, and the pipeline file has {stored}"
            raise StartError(f"function: the signature of {config.function} has changed: {cause}; export it again")
    return target, declaration


def _build(target: Any, declaration: Declaration, config: StageConfig, device: str) -> Any:
    if not inspect.isclass(target):
        return target
    settings = {"device": device, "model": config.model}
    try:
        return target(**{name: settings[name] for name in declaration.settings if settings[name] is not None})
    except (Exception, SystemExit) as error:
        log.exception("the constructor failed")
        raise StartError(f"function: building {config.function} failed with {described(error, config)}") from None


def main() -> None:
    faulthandler.enable()  # A crash in a library then shows where the library was called from.
    model, descriptor = sys.argv[1:]
    del sys.argv[1:]  # A function's module may parse the command line.
    become_child(model)
    os.set_inheritable(int(descriptor), False)
    engine = EngineConnection(Connection(int(descriptor)))
    try:
        spec = engine.receive()
        threading.Thread(target=follow_server, args=(RunDir(spec.server_pid),), name="omni-orphan", daemon=True).start()
        if spec.pipeline.stages[spec.stage].triton_model:
            _serve_triton_model(spec, engine)
        else:
            _serve_function(spec, engine)
    except StartError as error:
        engine.notify("loaded", StartError(str(error)))
    except Exception:
        log.exception("the worker failed")
    exit_now(1)


if __name__ == "__main__":
    main()
