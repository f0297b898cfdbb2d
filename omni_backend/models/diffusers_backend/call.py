"""Calls a diffusers pipeline, and suspends the call after each denoising step until the engine asks for the next.

A call is a greenlet, and all calls of a stage run on one lasting thread. torch keeps cuDNN's plans for each thread, so
with a thread for each call they would be built again for every request, and never freed.
"""

import copy
import inspect
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet

from omni_backend.errors import RequestError, as_request_error, invalid
from omni_backend.loading.checkpoint import first_line
from omni_backend.messages import Progress

T = TypeVar("T")
_SAFETY_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")  # in a pipeline's output


@dataclass(frozen=True)
class Generated:
    images: Any  # [requests, height, width, 3], from 0 to 1
    blanked: list[bool]  # by the checkpoint's safety checker


State = Progress | Generated | RequestError


class CallThread:
    """Owns the thread on which a stage's calls take turns. The thread ends when this object is freed."""

    def __init__(self, adopt_thread: Callable[[], None]) -> None:
        self._work: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        weakref.finalize(self, self._work.put, None).atexit = False
        threading.Thread(target=_serve, args=(self._work, adopt_thread), name="omni-draw", daemon=True).start()

    def run(self, function: Callable[[], T]) -> T:
        """Runs a function on the thread, and waits for its result."""
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self._work.put(work)
        return future.result()

    def abandon(self, call: greenlet) -> None:
        """Has the thread unwind a call's frames, which hold its tensors. A finalizer may call this at any time."""
        self._work.put(call.throw)


def _serve(work: SimpleQueue[Callable[[], object] | None], adopt_thread: Callable[[], None]) -> None:
    adopt_thread()
    with torch.inference_mode():  # once for all calls, since the greenlets of a thread share this mode
        while function := work.get():
            function()
            del function  # or it would keep its result alive until the next step


class Call:
    """Runs one call of a pipeline, a step at a time.

    Only its requests may refer to it, so that it is freed with the last of them. That ends its greenlet.
    """

    def __init__(self, pipeline: Any, arguments: dict[str, Any], thread: CallThread) -> None:
        self._thread = thread
        run_pipeline = partial(_run, _copy_for_call(pipeline), arguments)
        self._greenlet = thread.run(lambda: greenlet(run_pipeline))  # it belongs to the thread that makes it
        weakref.finalize(self, thread.abandon, self._greenlet).atexit = False

    def step(self) -> State:
        """Runs the next denoising step. The call is over unless this returns a `Progress`."""
        return self._thread.run(self._greenlet.switch)


def _copy_for_call(shared: Any) -> Any:
    """Copies a pipeline without its weights, since a call keeps its state in the pipeline and in the scheduler."""
    pipeline = copy.copy(shared)

    def check_inputs(*arguments: Any, **options: Any) -> Any:
        try:
            return shared.check_inputs(*arguments, **options)
        except ValueError as error:
            raise invalid("sampling_parameters", f"{type(shared).__name__} says: {first_line(error)}") from None

    vars(pipeline).update(scheduler=copy.deepcopy(shared.scheduler), check_inputs=check_inputs)
    return pipeline


def _run(pipeline: Any, arguments: dict[str, Any]) -> Generated | RequestError:
    steps_done = 0
    caller = getcurrent().parent
    assert caller is not None

    def on_step_end(*callback_arguments: Any) -> Any:
        nonlocal steps_done
        steps_done += 1
        # Some schedulers take more steps than were asked for, and an edit skips the first ones.
        steps = pipeline.num_timesteps if "strength" in arguments else len(pipeline.scheduler.timesteps)
        if steps_done < steps:
            caller.switch(Progress(steps_done, steps))
        return callback_arguments[-1]  # the tensors that a callback may replace

    callback: dict[str, Any]
    if "callback_on_step_end" in inspect.signature(pipeline.__call__).parameters:
        callback = {"callback_on_step_end": on_step_end}
    else:
        callback = {"callback": on_step_end, "callback_steps": 1}
    vae = getattr(pipeline, "vae", None)
    vae_dtype = vae.dtype if vae else None
    try:
        output = pipeline(**arguments, **callback, output_type="np")
        return Generated(output.images, _blanked_images(output))
    except Exception as error:
        if vae and vae.dtype != vae_dtype:  # SDXL casts its VAE to float32 while it decodes
            vae.to(vae_dtype)
        failure = as_request_error(error)
        # The error is rebuilt without its traceback, whose frames hold the call's tensors.
        return RequestError(failure.code, failure.message, failure.details)


def _blanked_images(output: Any) -> list[bool]:
    checks = [getattr(output, name) for name in _SAFETY_FLAGS if getattr(output, name, None) is not None]
    return [any(flags[index] for flags in checks) for index in range(len(output.images))]
