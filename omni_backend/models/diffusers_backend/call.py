"""A pipeline's call, which is suspended after each denoising step until the engine asks for the next.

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
_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


@dataclass(frozen=True)
class Drawn:
    images: Any  # [requests, height, width, 3], from 0 to 1
    withheld: list[bool]  # by the checkpoint's safety checker


State = Progress | Drawn | RequestError


class CallThread:
    """The thread on which a stage's calls take turns. It ends when this object is freed."""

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
    """Only its requests may refer to it, so that it is freed with the last of them. That ends its greenlet."""

    def __init__(self, pipeline: Any, arguments: dict[str, Any], thread: CallThread) -> None:
        self._thread = thread
        run_pipeline = partial(_run, _own(pipeline), arguments)
        self._greenlet = thread.run(lambda: greenlet(run_pipeline))  # it belongs to the thread that makes it
        weakref.finalize(self, thread.abandon, self._greenlet).atexit = False

    def step(self) -> State:
        """It can be asked again only after a Progress."""
        return self._thread.run(self._greenlet.switch)


def _own(shared: Any) -> Any:
    """With the same weights. A call keeps its state in the pipeline and in the scheduler."""
    pipeline = copy.copy(shared)

    def check_inputs(*arguments: Any, **options: Any) -> Any:
        try:
            return shared.check_inputs(*arguments, **options)
        except ValueError as error:
            raise invalid("sampling_parameters", f"{type(shared).__name__} says: {first_line(error)}") from None

    vars(pipeline).update(scheduler=copy.deepcopy(shared.scheduler), check_inputs=check_inputs)
    return pipeline


def _run(pipeline: Any, arguments: dict[str, Any]) -> Drawn | RequestError:
    done = 0
    caller = getcurrent().parent
    assert caller is not None

    def stepped(*given: Any) -> Any:
        nonlocal done
        # Some schedulers take more than were asked for, and an edit skips the first.
        done, steps = done + 1, pipeline.num_timesteps if "strength" in arguments else len(pipeline.scheduler.timesteps)
        if done < steps:
            caller.switch(Progress(done, steps))
        return given[-1]

    vae = getattr(pipeline, "vae", None)
    dtype = vae and vae.dtype
    try:
        modern = "callback_on_step_end" in inspect.signature(pipeline.__call__).parameters
        hook = {"callback_on_step_end": stepped} if modern else {"callback": stepped, "callback_steps": 1}
        output = pipeline(**arguments, **hook, output_type="np")
        flags = [found for name in _FLAGS if (found := getattr(output, name, None)) is not None]
        return Drawn(output.images, [any(each[index] for each in flags) for index in range(len(output.images))])
    except Exception as error:
        if vae and vae.dtype != dtype:  # SDXL widens it for a while
            vae.to(dtype)
        failure = as_request_error(error)
        return RequestError(failure.code, failure.message, failure.details)
