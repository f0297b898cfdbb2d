"""Advances several pipeline calls by one denoising step, and joins their denoiser calls where it can."""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from omni_backend.models.diffusers_backend.batching import BatchLayout, FlatCall
from omni_backend.models.diffusers_backend.call import Call

log = logging.getLogger(__name__)

# A step ends when the pipeline has stepped its scheduler, or else after this many denoiser calls. So a pipeline that
# does not step its scheduler can still be overtaken and cancelled.
MAX_DENOISER_CALLS = 8

Layouts = Mapping[Hashable, BatchLayout]  # by `FlatCall.signature`
OnOutput = Callable[[Call, FlatCall, Any], None]


def step(calls: Sequence[Call], layouts: Layouts, on_output: OnOutput | None = None) -> None:
    """Runs each call up to the first denoiser call of its next step, or to its end. An error ends only its own call."""
    steps_before = {call: call.pipeline.scheduler.steps_taken for call in calls}
    for _ in range(MAX_DENOISER_CALLS):
        pending = {}
        for call in calls:
            if call.pending and call.pipeline.scheduler.steps_taken == steps_before[call]:
                pending[call] = FlatCall(call.pending)
        for group in _joinable_groups(pending, layouts):
            _run_group(group, layouts, on_output)


def _joinable_groups(pending: Mapping[Call, FlatCall], layouts: Layouts) -> list[dict[Call, FlatCall]]:
    groups: list[dict[Call, FlatCall]] = []
    for call, flat in pending.items():
        layout = layouts.get(flat.signature)
        for group in groups:
            first = next(iter(group.values()))
            if layout and first.fixed_shapes == flat.fixed_shapes and layout.can_join(first, flat):
                group[call] = flat
                break
        else:
            groups.append({call: flat})
    return groups


def _run_group(group: Mapping[Call, FlatCall], layouts: Layouts, on_output: OnOutput | None) -> None:
    joined_outputs = _run_joined(list(group.values()), layouts) if len(group) > 1 else None
    for index, (call, flat) in enumerate(group.items()):
        try:
            output = joined_outputs[index] if joined_outputs else flat.call.run()
        except Exception as error:
            call.fail(error)
            continue
        if on_output:
            on_output(call, flat, output)
        call.resume(output)


def _run_joined(calls: Sequence[FlatCall], layouts: Layouts) -> list[Any] | None:
    """Returns None after an error. Each call then runs alone, so that only the one at fault fails."""
    try:
        return layouts[calls[0].signature].run(calls)
    except Exception as error:
        log.warning(
            "a denoiser call of %d requests failed with %s, so each runs alone", len(calls), type(error).__name__
        )
        return None
