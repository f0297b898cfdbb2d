"""Describes what one kind of request costs in each stage. These structs are also the format of `--save-times`."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from omni_backend.config.fields import FieldError, parse_json
from omni_backend.config.roles import Role
from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.errors import StartError, shown
from omni_backend.scheduler.output import ScheduledRequest

# The settings that the simulation applies. Any other may change a time or a pool, so it must be as it was measured.
SIMULATED = {
    "num_replicas",
    "max_num_seqs",
    "max_queue_size",
    "admission_wait_ms",
    "step_execution",
    "enable_prefix_caching",
}

Count = Annotated[int, Meta(ge=1, le=1 << 24)]
Tokens = Annotated[int, Meta(ge=0, le=1 << 20)]
Seconds = Annotated[float, Meta(ge=1e-6, le=3600)]
Curve = tuple[tuple[Count, Seconds], ...]  # a step's time by its size, with the sizes rising


class _Record(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class SequenceTokens(_Record, frozen=True):
    shared: Tokens  # the prefix that is the same in every request
    own: Tokens


class StageTimes(_Record, frozen=True):
    name: str
    model: str
    pages: Count
    page_bytes: Annotated[int, Meta(ge=1, le=1 << 40)]  # over all ranks
    max_num_batched_tokens: Count
    settings: dict[str, Any] = {}
    prefill: Curve = ()  # a prefill step's time, by its number of tokens
    step: Curve = ()  # a decoding or denoising step's time, by its number of requests
    render_seconds: Annotated[float, Meta(ge=0, le=3600)] = 0.0
    saturation: Count | None = None
    windows: Annotated[tuple[Count | None, ...], Meta(max_length=256)] = ()  # of each group of layers, if any has one
    state_pages: Annotated[int, Meta(ge=0, le=1 << 16)] = 0  # the pages of one recurrent state


class Times(_Record, frozen=True):
    version: Literal[1]
    source: str
    request: str
    block_size: Count
    rows: Annotated[tuple[SequenceTokens, ...], Meta(min_length=1, max_length=8)]
    steps: Count  # the denoising steps, or the generated tokens
    stages: tuple[StageTimes, ...]
    step_tokens: Tokens = 0  # one request's tokens in a denoising step


def seconds_at(curve: Curve, size: float) -> float:
    """Interpolates a step's time. It is constant below the first point, and proportional to size beyond the last."""
    index = bisect_left(curve, (size, 0))
    if index == 0:
        return curve[0][1]
    if index == len(curve):
        last_size, last_seconds = curve[-1]
        return last_seconds * size / last_size
    left_size, left_seconds = curve[index - 1]
    right_size, right_seconds = curve[index]
    return left_seconds + (right_seconds - left_seconds) * (size - left_size) / (right_size - left_size)


def size_of(step: Sequence[ScheduledRequest], role: Role) -> tuple[int, int]:
    """Returns the number of prompt tokens in a step, and the number of requests that it decodes or denoises."""
    prefills = [scheduled.cost for scheduled in step if _is_prefill(scheduled, role)]
    return sum(prefills), len(step) - len(prefills)


def _is_prefill(scheduled: ScheduledRequest, role: Role) -> bool:
    if role.produces:
        return True
    if role is Role.DENOISE:
        return False
    decodes = scheduled.cost == 1 and scheduled.seqs[0].start > 0
    return not decodes


def fixed_settings(config: StageConfig) -> dict[str, Any]:
    """Returns the settings that the times depend on. The model's name has its revision, and is compared apart."""
    free = {*SIMULATED, "model", "revision", "generation_config", "default_sampling_params", "chat_template"}
    return {key: value for key, value in msgspec.to_builtins(config).items() if key not in free}


def write_times(times: Times, path: Path) -> None:
    try:
        path.write_bytes(msgspec.json.format(msgspec.json.encode(times), indent=1) + b"\n")
    except OSError as error:
        raise StartError(f"--save-times: {error}") from None


def read_times(path: Path, pipeline: PipelineConfig) -> Times:
    try:
        times = msgspec.convert(parse_json("the file", path.read_text("utf-8-sig")), Times)
        _check(times, pipeline)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartError(f"--times: {path}: {error}") from None
    return times


def _check(times: Times, pipeline: PipelineConfig) -> None:
    names = [stage.name for stage in times.stages]
    if names != list(pipeline.stages):
        raise FieldError("stages", f"are {shown(names)}, and the pipeline's are {list(pipeline.stages)}")
    is_image = pipeline.kind == "image"
    has_empty_seq = any(seq.shared + seq.own == 0 for seq in times.rows)
    if has_empty_seq or (len(times.rows) > 1 and not is_image):
        raise FieldError("rows", "each needs a token, and text has only one")
    if bool(times.step_tokens) != is_image:
        raise FieldError("step_tokens", "is required for images, and only for them")
    for index, stage in enumerate(times.stages):
        field = f"stages[{index}]"
        _check_curves(stage, pipeline.role(stage.name), field)
        _check_settings(stage, pipeline, field)


def _check_curves(stage: StageTimes, role: Role, field: str) -> None:
    for name, needed in (("prefill", not role.consumes), ("step", not role.produces)):
        curve = getattr(stage, name)
        if needed and not curve:
            raise FieldError(f"{field}.{name}", f"is required for a {role.value} stage")
        if curve and not needed:
            raise FieldError(f"{field}.{name}", f"is not for a {role.value} stage")
        if any(left[0] >= right[0] for left, right in pairwise(curve)):
            raise FieldError(f"{field}.{name}", "its sizes must rise")
    if stage.saturation and role is not Role.DENOISE:
        raise FieldError(f"{field}.saturation", "is only for a denoise stage")


def _check_settings(stage: StageTimes, pipeline: PipelineConfig, field: str) -> None:
    current = fixed_settings(pipeline.stages[stage.name]) | {"model": pipeline.model_of(stage.name)}
    measured = stage.settings | {"model": stage.model}
    for key in sorted(current.keys() | measured.keys()):
        if current.get(key) != measured.get(key):
            had = shown(measured[key]) if key in measured else "the default"
            has = shown(current[key]) if key in current else "the default"
            raise FieldError(field, f"its {key} is {had}, and the pipeline's is {has}; give the same --model and --set")
