"""A pipeline's call, in a thread that waits after each denoising step until the engine asks for the next."""

import copy
import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

import torch

from omni_backend.errors import RequestError, as_request_error, invalid
from omni_backend.loading.checkpoint import first_line
from omni_backend.messages import Progress

THREAD = "omni-draw"
_FLAGS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


@dataclass(frozen=True)
class Drawn:
    images: Any  # [requests, height, width, 3], from 0 to 1
    withheld: list[bool]  # by the checkpoint's safety checker


State = Progress | Drawn | RequestError


class _Abandoned(BaseException):
    """Not an Exception, which a pipeline might catch."""


class Call:
    """Only its requests may refer to it: when the last of them has gone, so has this, and that stops the thread."""

    def __init__(self, pipeline: Any, arguments: dict[str, Any], adopt_thread: Callable[[], None]) -> None:
        self._go: SimpleQueue[bool] = SimpleQueue()
        self._states: SimpleQueue[State] = SimpleQueue()
        weakref.finalize(self, self._go.put, False).atexit = False
        work = (_own(pipeline), arguments, adopt_thread, self._go, self._states)
        threading.Thread(target=_run, args=work, name=THREAD, daemon=True).start()

    def step(self) -> State:
        """It can be asked again only after a Progress."""
        self._go.put(True)
        return self._states.get()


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


def _run(
    pipeline: Any,
    arguments: dict[str, Any],
    adopt_thread: Callable[[], None],
    go: SimpleQueue[bool],
    states: SimpleQueue[State],
) -> None:
    done = 0

    def wait() -> None:
        if not go.get():
            raise _Abandoned

    def stepped(*given: Any) -> Any:
        nonlocal done
        # Some schedulers take more than were asked for, and an edit skips the first.
        done, steps = done + 1, pipeline.num_timesteps if "strength" in arguments else len(pipeline.scheduler.timesteps)
        if done < steps:
            states.put(Progress(done, steps))
            wait()
        return given[-1]

    state: State
    vae = getattr(pipeline, "vae", None)
    dtype = vae and vae.dtype
    try:
        wait()
        adopt_thread()
        modern = "callback_on_step_end" in inspect.signature(pipeline.__call__).parameters
        hook = {"callback_on_step_end": stepped} if modern else {"callback": stepped, "callback_steps": 1}
        with torch.inference_mode():
            output = pipeline(**arguments, **hook, output_type="np")
        flags = [found for name in _FLAGS if (found := getattr(output, name, None)) is not None]
        state = Drawn(output.images, [any(each[index] for each in flags) for index in range(len(output.images))])
    except _Abandoned:
        return
    except Exception as error:
        if vae and vae.dtype != dtype:  # SDXL widens it for a while
            vae.to(dtype)
        failure = as_request_error(error)
        state = RequestError(failure.code, failure.message)  # without the traceback, which holds the call's tensors
    states.put(state)
