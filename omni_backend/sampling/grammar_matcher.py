"""Follows an answer through its grammar, and computes the mask of the tokens that may come next, beside the steps."""

import os
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from llguidance import LLMatcher

from omni_backend.sampling.grammar_source import refusal

SLOW_MASK_SECONDS = 0.005  # a grammar counts as slow if its masks take more CPU time than this
AVERAGED_MASKS = 4  # so that the one slow mask at a schema's first string does not make its grammar slow
QUICK_THREADS = 8
CORES_PER_SLOW_THREAD = 4

# Slow grammars take turns on a few threads, so they neither take the steps' cores nor delay the quick grammars.
_quick_work = ThreadPoolExecutor(QUICK_THREADS, "omni-mask")
slow_work = ThreadPoolExecutor(max(len(os.sched_getaffinity(0)) // CORES_PER_SLOW_THREAD, 1), "omni-slow-mask")


class GrammarMatcher:
    """Computes one sequence's token masks on other threads. Only one thread at a time may call it; no call blocks."""

    def __init__(self, matcher: LLMatcher, field: str, ends: Collection[int]) -> None:
        self._matcher = matcher
        self._field = field
        self._ends = ends
        self._tokens: list[int] = []  # the matcher's tokens, once the last mask is done
        self._mask: Future[bytes] | None = None
        self._mean_seconds = 0.0

    @property
    def slow(self) -> bool:
        return self._mean_seconds > SLOW_MASK_SECONDS

    def expect(self, written: Sequence[int], latest: int | None = None) -> Future[bytes]:
        """Returns the mask after these tokens. `latest` has been sampled, and is not among the `written` yet."""
        # Only the last token that the matcher has can be wrong: a step that was thrown away may have sampled it.
        kept = min(max(len(self._tokens) - 1, 0), len(written))
        fresh = list(written[kept:])
        if latest is not None:
            fresh.append(latest)
        if fresh and self._tokens[kept : kept + 1] == fresh[:1]:
            kept += 1
            del fresh[0]
        undone = self._tokens[kept:]
        if self._mask is None or fresh or undone:
            self._tokens[kept:] = fresh
            threads = slow_work if self.slow else _quick_work
            self._mask = threads.submit(self._compute, self._mask, undone, fresh)
        return self._mask

    def _compute(self, before: Future[bytes] | None, undone: list[int], fresh: list[int]) -> bytes:
        if before is not None:
            before.result()
        if undone:
            self._matcher.rollback(sum(token not in self._ends for token in undone))
        for token in fresh:  # one by one, since llguidance keeps the interpreter's lock meanwhile
            if token not in self._ends:
                self._matcher.consume_token(token)
        started = time.thread_time()
        mask = self._matcher.compute_bitmask()
        self._mean_seconds += (time.thread_time() - started - self._mean_seconds) / AVERAGED_MASKS
        if self._matcher.is_error():  # it has run into its limits, and would allow nothing but the end
            raise refusal(self._field, self._matcher.get_error())
        return mask
