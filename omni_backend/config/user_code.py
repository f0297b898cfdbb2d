"""Imports users' own code that a pipeline file names."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from omni_backend.errors import StartError


def import_named(setting: str, name: str) -> Any:
    try:
        return resolve_name(name)
    except Exception as error:  # importing runs the module
        raise StartError(f"{setting}: cannot import {name}: {error}") from None


def processor_named(name: str) -> Callable[[Any], Any]:
    found = import_named("processor", name)
    if not callable(found):
        raise StartError(f"processor: {name} is not a function")
    return found
