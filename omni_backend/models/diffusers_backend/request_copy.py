"""Copies a pipeline for one request. A call keeps its state in the pipeline, the noise scheduler and the guider."""

import copy
from functools import cache, wraps
from typing import Any

from diffusers import DiffusionPipeline, SchedulerMixin
from diffusers.guiders import BaseGuidance

from omni_backend.errors import invalid
from omni_backend.loading.checkpoint import first_line


def copy_for_request(shared: Any, guider_scale: float | None = None) -> Any:
    """Copies a pipeline without its models. The copy's scheduler counts its steps."""
    pipeline = _copy_state(shared, {})
    scheduler = pipeline.scheduler
    scheduler.__class__ = _recording(scheduler.__class__)
    if guider_scale is not None:
        pipeline.guider.guidance_scale = guider_scale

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


@cache
def _recording(cls: Any) -> type:
    """Returns a subclass of a scheduler class, which counts its steps and remembers the last one's arguments.

    Every pipeline steps its scheduler, but not every one has a callback for the end of a step.
    """

    @wraps(cls.step)  # pipelines read the signature, to see whether it takes a generator
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = cls.step(self, *args, **kwargs)
        self.steps_taken += 1
        self.last_step = (args, kwargs, output)
        return self.replace_output(output) if self.replace_output else output

    attributes = {"step": step, "steps_taken": 0, "last_step": None, "replace_output": None}
    return type(cls.__name__, (cls,), attributes | {"__module__": cls.__module__})
