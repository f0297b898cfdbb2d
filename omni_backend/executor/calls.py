"""Defines what passes between an engine and a worker that calls a function or a Triton model.

Both sides send tuples of a method's name and its arguments:

- To the worker: `run(call_id, adds)` and `cancel(call_id)`.
- From the worker: `loaded(CallWorkerInfo or StartError)`, `piece(call_id, index, Values or Report)`,
  `finished(call_id, outcomes)` and `heartbeat()`.

Every call gets one `finished`, also after a cancel, with an outcome for each of its requests.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from omni_backend.errors import RequestError
from omni_backend.messages import Values


@dataclass(frozen=True)
class BatchFailed:
    """Says that a call with several requests has failed as a whole, so that each must be tried alone."""


Outcome = Values | RequestError | BatchFailed | None  # None ends a request that was cancelled.


@dataclass(frozen=True)
class CallWorkerInfo:
    """Holds what such a worker reports once it is ready."""

    labels: Mapping[str, str]  # the device, dtype and kernels, for the metrics
    max_batch: int = 1  # the most requests in one call
    max_calls: int = 1  # the most calls at once
    sends_heartbeats: bool = False  # It does so from its event loop, which one call can block for all.
    runs_user_code: bool = True  # If not, a slow call is not the worker's fault, and another worker would not help.
    fingerprint: str = "calls"  # No pages or tokens depend on which worker made a call.
    fallbacks: Mapping[str, bool] = field(default_factory=dict)
