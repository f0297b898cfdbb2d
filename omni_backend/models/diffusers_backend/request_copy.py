"""Copies a pipeline for one request. A call keeps its state in the pipeline, the noise scheduler and the guider."""

import copy
import inspect
import weakref
from collections.abc import Mapping
from types import MethodType
from typing import Any

from diffusers import DiffusionPipeline, SchedulerMixin
from diffusers.guiders import BaseGuidance

from omni_backend.errors import invalid
from omni_backend.loading.checkpoint import first_line


def copy_for_request(shared: Any, guider_scales: Mapping[str, float]) -> Any:
    """Copies a pipeline without its models. The copy's scheduler counts its steps."""
    pipeline = _copy_state(shared, {})
    record_steps(pipeline.scheduler)
    for name, scale in guider_scales.items():
        getattr(pipeline, name).guidance_scale = scale

    def check_inputs(*arguments: Any, **options: Any) -> Any:
        try:
            return shared.check_inputs(*arguments, **options)
        except ValueError as error:
            raise invalid("sampling_parameters", f"{type(shared).__name__} says: {first_line(error)}") from None

    vars(pipeline)["check_inputs"] = check_inputs
    return pipeline


def _copy_state(shared: Any, copies: dict[int, Any]) -> Any:
    """A combined pipeline, such as Kandinsky 2's, holds further pipelines that have the same schedulers."""
    pipeline = copy.copy(shared)
    for name, part in vars(shared).items():
        # The attributes are set through `vars`, since `setattr` would also change the config that the copies share.
        if isinstance(part, SchedulerMixin | BaseGuidance):
            vars(pipeline)[name] = copy.deepcopy(part, copies)
        elif isinstance(part, DiffusionPipeline):
            vars(pipeline)[name] = _copy_state(part, copies)
    return pipeline


def record_steps(scheduler: Any) -> None:
    """Makes a scheduler count its steps, and remember the last one's arguments and output.

    Every pipeline steps its scheduler, but not every one has a callback for the end of a step. The scheduler keeps its
    class, since Bria's pipeline compares that.
    """
    vars(scheduler).update(step=_RecordedStep(scheduler), steps_taken=0, last_step=None, replace_output=None)


class _RecordedStep:
    """Takes the place of a scheduler's method `step`."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = weakref.ref(scheduler)  # in a cycle, its tensors would wait for the garbage collector
        self._step = type(scheduler).step
        # Pipelines read the signature, to see whether the method takes a generator.
        self.__signature__ = inspect.signature(MethodType(self._step, scheduler))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scheduler: Any = self._scheduler()
        output = self._step(scheduler, *args, **kwargs)
        scheduler.steps_taken += 1
        scheduler.last_step = (args, kwargs, output)
        return scheduler.replace_output(output) if scheduler.replace_output else output

    def __deepcopy__(self, copies: dict[int, Any]) -> "_RecordedStep":
        """Makes a copy of the scheduler step itself. LTX-2 has one for its sound."""
        return _RecordedStep(copy.deepcopy(self._scheduler(), copies))
