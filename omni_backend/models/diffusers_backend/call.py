"""Runs one call of a diffusers pipeline as a greenlet, which is suspended whenever it calls a denoiser.

All calls of a stage run on one lasting thread. torch keeps cuDNN's plans for each thread, so with a thread for each
call they would be built again for every request, and never freed.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import nn

from omni_backend.errors import RequestError, as_request_error
from omni_backend.models.diffusers_backend.global_generators import GlobalGenerators
from omni_backend.models.diffusers_backend.outputs import Generated, generate
from omni_backend.ops.device import Placement

T = TypeVar("T")
_AUTOCAST_DEVICES = ("cpu", "cuda")


class TorchModes(NamedTuple):
    """Holds grad mode and autocast. torch keeps them for each thread, so the greenlets of a thread would share them."""

    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]  # for each of _AUTOCAST_DEVICES

    @classmethod
    def current(cls) -> "TorchModes":
        autocast = [(torch.is_autocast_enabled(each), torch.get_autocast_dtype(each)) for each in _AUTOCAST_DEVICES]
        return cls(torch.is_grad_enabled(), tuple(autocast))

    @contextmanager
    def applied(self) -> Iterator[None]:
        previous = TorchModes.current()
        self._apply()
        try:
            yield
        finally:
            previous._apply()

    def _apply(self) -> None:
        torch.set_grad_enabled(self.grad)
        for device, (enabled, dtype) in zip(_AUTOCAST_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


@dataclass(frozen=True)
class DenoiserCall:
    """Holds a call of a denoiser that a pipeline has made, and that has not run yet."""

    denoiser: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: TorchModes

    def run(self) -> Any:
        with self.modes.applied():
            return nn.Module.__call__(self.denoiser, *self.args, **self.kwargs)


def suspend_at_calls(denoiser: nn.Module) -> None:
    """Makes each call of the denoiser suspend the greenlet that makes it. Its hooks run only when the denoiser does."""
    cls = type(denoiser)
    denoiser.__class__ = type(cls.__name__, (cls,), {"__call__": _suspend, "__module__": cls.__module__})


def _suspend(denoiser: nn.Module, *args: Any, **kwargs: Any) -> Any:
    parent = getcurrent().parent
    assert parent is not None, "only a `Call` may call the denoiser"
    return parent.switch(DenoiserCall(denoiser, args, kwargs, TorchModes.current()))


class CallThread:
    """Owns the thread on which a stage's calls take turns. The thread ends when this object is freed."""

    def __init__(self, placement: Placement) -> None:
        self.device = placement.device
        self._work: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        weakref.finalize(self, self._work.put, None).atexit = False
        arguments = (self._work, placement.adopt_thread)
        threading.Thread(target=_serve, args=arguments, name="omni-draw", daemon=True).start()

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
        self._work.put(partial(_unwind, call))


def _serve(work: SimpleQueue[Callable[[], object] | None], adopt_thread: Callable[[], None]) -> None:
    adopt_thread()
    with torch.inference_mode():  # once for all calls, since the greenlets of a thread share this mode
        while function := work.get():
            function()
            del function  # or it would keep its result alive until the next step


def _unwind(call: greenlet) -> None:
    with TorchModes.current().applied():
        call.throw()


class Call:
    """Runs one call of a pipeline from one denoiser call to the next. Use it only on the `CallThread`.

    Only its request may keep a reference to it, so that it is freed with the request. That ends its greenlet.
    """

    def __init__(self, pipeline: Any, arguments: Callable[[], dict[str, Any]], seed: int, thread: CallThread) -> None:
        """Runs the pipeline up to its first denoiser call. `pipeline` must be a copy that no other call has."""
        self.pipeline = pipeline
        self._generators = GlobalGenerators(seed, thread.device)
        self._greenlet = greenlet(partial(_run, pipeline, arguments))
        weakref.finalize(self, thread.abandon, self._greenlet).atexit = False
        with TorchModes.current().applied(), self._generators.applied():
            self.state: DenoiserCall | Generated | RequestError = self._greenlet.switch()

    @property
    def pending(self) -> DenoiserCall | None:
        """Returns the denoiser call that the pipeline waits for, or None if the pipeline has ended."""
        return self.state if isinstance(self.state, DenoiserCall) else None

    def resume(self, output: Any) -> None:
        """Gives the pipeline the denoiser's output, and runs it up to its next denoiser call or to its end."""
        assert self.pending is not None
        with self.pending.modes.applied(), self._generators.applied():
            self.state = self._greenlet.switch(output)

    def fail(self, error: Exception) -> None:
        """Raises the denoiser's error in the pipeline."""
        assert self.pending is not None
        with self.pending.modes.applied(), self._generators.applied():
            self.state = self._greenlet.throw(error)

    def close(self) -> None:
        _unwind(self._greenlet)


def _run(pipeline: Any, arguments: Callable[[], dict[str, Any]]) -> Generated | RequestError:
    try:
        return generate(pipeline, arguments())
    except Exception as error:
        return _without_traceback(as_request_error(error))


def _without_traceback(error: RequestError) -> RequestError:
    """Copies an error. A traceback's frames hold the call's tensors, so nothing may keep the original."""
    return RequestError(error.code, error.message, error.details)
