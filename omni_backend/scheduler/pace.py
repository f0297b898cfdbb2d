"""Finds how many tokens a step may have, so that a long prefill does not raise the inter-token latency."""

from collections.abc import Sequence
from operator import attrgetter

from omni_backend.scheduler.output import ScheduledRequest

STEP_SECONDS = 0.15  # the target time for a step with both prompts and decodes
DECODE_STEPS = 4  # the target is the time of this many decode-only steps, if that is longer
MIN_PROMPT_TOKENS = 16  # a step always has room for this many prompt tokens, so that a prompt always advances
SMOOTHING = 1 / 8

_cost = attrgetter("cost")


class Pace:
    """Estimates a step's token budget from past step times, since devices differ in speed a thousandfold."""

    def __init__(self) -> None:
        self._step_tokens: int | None = None  # None until a step has been timed
        self._decode_seconds = 0.0

    def prompt_budget(self, budget: int, decodes: int) -> int:
        """Returns how much of the remaining `budget` prompts may have, given the number of decodes in the step."""
        if self._step_tokens is None:
            return budget
        return min(budget, max(self._step_tokens - decodes, MIN_PROMPT_TOKENS))

    def observe(self, step: Sequence[ScheduledRequest], seconds: float) -> None:
        """Learns from the time that a step took."""
        tokens = sum(map(_cost, step))
        only_decodes = tokens == len(step)
        if only_decodes:
            self._decode_seconds += SMOOTHING * (seconds - self._decode_seconds)
            # The first estimate may come from decodes, or a request whose prompt was one token would leave none.
            if self._step_tokens is not None:
                return
        if seconds <= 0:
            return
        target = max(STEP_SECONDS, DECODE_STEPS * self._decode_seconds)
        fitting = int(tokens * target / seconds)
        # A small step's time is mostly fixed cost. So one that met the target never lowers the estimate.
        if self._step_tokens is None or seconds > target or fitting > self._step_tokens:
            self._step_tokens = fitting
