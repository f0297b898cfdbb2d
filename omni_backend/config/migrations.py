"""Opens what earlier releases stored. No other module knows of an older format.

| Stored | Versions | What the older ones need |
|---|---|---|
| Pipeline files | 1, 2 | Version 1 did not take its sampling defaults from the checkpoint. |
| Exports | 1, 2, as their pipeline file | The text models of version 1 lack three output tensors. |
| The step times of `omni plan` | 1 | Nothing |
| Stored voices | 1 | Nothing |
"""

from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, shown

FORMAT_VERSION = 2  # the current format of pipeline files and exports
_STAGE_DEFAULTS: dict[int, dict[str, Any]] = {1: {"generation_config": False}, FORMAT_VERSION: {}}


def known_version(value: object) -> int:
    """Checks a pipeline file's `version`."""
    names = [str(version) for version in _STAGE_DEFAULTS]
    if str(value) not in names:
        raise ValueError(f"{shown(value)} is refused: this release reads format versions {' and '.join(names)}")
    return int(str(value))


def stage_defaults(version: int) -> dict[str, Any]:
    """Returns the stage settings whose default in a file of this version differs from today's."""
    return dict(_STAGE_DEFAULTS[version])


def fit_to_export(query: Query, outputs: Collection[str]) -> Query:
    """Adapts a request to the output tensors that its exported model declares, or refuses it if it needs others."""
    params = query.params
    if "tool_calls" in outputs or not isinstance(params, TextParams):
        return query
    if params.tools or params.prompt_logprobs is not None:
        field = "tools" if params.tools else "prompt_logprobs"
        raise invalid(field, "this model repository has no output for them; write it again with omni export")
    return replace(query, params=replace(params, separate_reasoning=False))
