"""Loads the scheduler class that a pipeline file names."""

from omni_backend.config.settings import StageConfig
from omni_backend.config.user_code import import_named
from omni_backend.engine.core import Entry
from omni_backend.errors import StartError
from omni_backend.scheduler.scheduler import Scheduler


def scheduler_class_of(config: StageConfig) -> type[Scheduler[Entry]]:
    if config.scheduler_cls is None:
        return Scheduler
    found = import_named("scheduler_cls", config.scheduler_cls)
    if not (isinstance(found, type) and issubclass(found, Scheduler)):
        raise StartError(f"scheduler_cls: {config.scheduler_cls} is not a subclass of omni_backend.scheduler.Scheduler")
    return found
