"""What one kind of request costs in each stage, and the file that keeps it."""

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
Curve = tuple[tuple[Count, Annotated[float, Meta(ge=1e-6, le=3600)]], ...]  # a step's size, and its seconds


class _Record(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class SequenceTokens(_Record, frozen=True):
    shared: Tokens  # at its start, and the same in every request
    own: Tokens


class StageTimes(_Record, frozen=True):
    name: str
    model: str
    pages: Count
    page_bytes: Annotated[int, Meta(ge=1, le=1 << 40)]  # over all ranks
    max_num_batched_tokens: Count
    settings: dict[str, Any] = {}
    prefill: Curve = ()  # by tokens
    step: Curve = ()  # of decoding or denoising, by requests
    render_seconds: Annotated[float, Meta(ge=0, le=3600)] = 0.0
    saturation: Count | None = None


class Times(_Record, frozen=True):
    version: Literal[1]
    source: str
    request: str
    block_size: Count
    rows: Annotated[tuple[SequenceTokens, ...], Meta(min_length=1, max_length=8)]
    steps: Count  # of denoising, or the tokens written
    stages: tuple[StageTimes, ...]
    step_tokens: Tokens = 0  # of one request in a denoising step


def seconds_at(curve: Curve, size: float) -> float:
    """Straight between the points, level before the first, and in proportion after the last."""
    at = bisect_left(curve, (size, 0))
    if at in (0, len(curve)):
        return curve[-1][1] * size / curve[-1][0] if at else curve[0][1]
    (left, low), (right, high) = curve[at - 1 : at + 1]
    return low + (high - low) * (size - left) / (right - left)


def size_of(step: Sequence[ScheduledRequest], role: Role) -> tuple[int, int]:
    """The prompt tokens in a step, and the requests that it decodes or denoises."""
    prompts = [
        scheduled.cost
        for scheduled in step
        if role.produces or (role is not Role.DENOISE and not (scheduled.cost == 1 and scheduled.seqs[0].start))
    ]
    return sum(prompts), len(step) - len(prompts)


def fixed_settings(config: StageConfig) -> dict[str, Any]:
    """Those that the times depend on. The model's name, which is compared apart, has its revision."""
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
    if (names := [stage.name for stage in times.stages]) != list(pipeline.stages):
        raise FieldError("stages", f"are {shown(names)}, and the pipeline's are {list(pipeline.stages)}")
    if not all(seq.shared + seq.own for seq in times.rows) or (pipeline.kind != "image" and len(times.rows) > 1):
        raise FieldError("rows", "each needs a token, and text has only one")
    if bool(times.step_tokens) != (pipeline.kind == "image"):
        raise FieldError("step_tokens", "is required for images, and only for them")
    for index, stage in enumerate(times.stages):
        role = pipeline.role(stage.name)
        at = f"stages[{index}]"
        for name, needed in (("prefill", not role.consumes), ("step", not role.produces)):
            curve = getattr(stage, name)
            if bool(curve) != needed:
                raise FieldError(
                    f"{at}.{name}", f"{'is required for' if needed else 'is not for'} a {role.value} stage"
                )
            if any(left[0] >= right[0] for left, right in pairwise(curve)):
                raise FieldError(f"{at}.{name}", "its sizes must rise")
        if stage.saturation and role is not Role.DENOISE:
            raise FieldError(f"{at}.saturation", "is only for a denoise stage")
        ours = fixed_settings(pipeline.stages[stage.name]) | {"model": pipeline.model_of(stage.name)}
        theirs = stage.settings | {"model": stage.model}
        for key in sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key)):
            had, has = (shown(each[key]) if key in each else "the default" for each in (theirs, ours))
            raise FieldError(at, f"its {key} is {had}, and the pipeline's is {has}; give the same --model and --set")
