"""Imports a stage's function. Only a process that exists for that function does this."""

import re
import sys
import traceback
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from omni_backend.config.settings import StageConfig
from omni_backend.functions.annotations import Declaration, declaration_of

function_being_imported: str | None = None  # While it is set, no private server may start in this process.


def import_function(config: StageConfig) -> tuple[Any, Declaration]:
    """Returns a stage's function or class, and its declaration. Raises ValueError if it cannot be a stage."""
    assert config.function
    module = re.split("[.:]", config.function)[0]
    if module == "__main__":
        raise ValueError("a worker process cannot import __main__; name the function's file, as in my_stages.upscale")
    if config.function_folder:
        _search_first(Path(config.function_folder), module)
    try:
        target = _resolve(config.function)
    except (Exception, SystemExit) as error:  # importing runs the module
        raise ValueError(f"cannot import {config.function}: {described(error, config)}") from None
    try:
        declaration = declaration_of(target)
    except ValueError as error:
        raise ValueError(f"{config.function} cannot be a stage: {error}") from None
    if declaration.settings.get("model") and config.model is None:
        raise ValueError(f"the constructor of {config.function} requires model, and the stage does not set it")
    return target, declaration


def described(error: BaseException, config: StageConfig) -> str:
    """Describes an error at start in one line, with the last place in the user's folder that led to it."""
    text = f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        is_users = config.function_folder and path.is_relative_to(config.function_folder)
        if is_users and not {"site-packages", "omni_backend"} & set(path.parts):
            return f"{text} ({path.name}, line {frame.lineno})"
    return text


def _resolve(function: str) -> Any:
    global function_being_imported
    function_being_imported = function
    try:
        return resolve_name(function)
    finally:
        function_being_imported = None


def _search_first(folder: Path, module: str) -> None:
    own_files = [folder / f"{module}.py", folder / module / "__init__.py"]
    if module in sys.modules and any(file.exists() for file in own_files):
        imported = getattr(sys.modules[module], "__file__", None)
        if imported is None or Path(imported) not in own_files:
            raise ValueError(f"the module {module} has the name of one that the server uses; rename it")
    sys.path.insert(0, str(folder))
    # Python takes a cached module as current if its source has the same size and was changed in the same second.
    sys.dont_write_bytecode = True
