"""Users' own code that a pipeline file names."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from omni_backend.config.settings import StageConfig
from omni_backend.engine.core import Entry
from omni_backend.errors import StartError
from omni_backend.scheduler.scheduler import Scheduler


def _imported(setting: str, name: str) -> Any:
    try:
        return resolve_name(name)
    except Exception as error:  # importing runs the module
        raise StartError(f"{setting}: cannot import {name}: {error}") from None


def processor_named(name: str) -> Callable[[Any], Any]:
    if not callable(found := _imported("processor", name)):
        raise StartError(f"processor: {name} is not a function")
    return found


def scheduler_class_of(config: StageConfig) -> type[Scheduler[Entry]]:
    if config.scheduler_cls is None:
        return Scheduler
    found = _imported("scheduler_cls", config.scheduler_cls)
    if not (isinstance(found, type) and issubclass(found, Scheduler)):
        raise StartError(f"scheduler_cls: {config.scheduler_cls} is not a subclass of omni_backend.scheduler.Scheduler")
    return found
