"""Declares every metric of the Triton models, and the interface through which they are reported."""

from dataclasses import dataclass
from typing import Literal, Protocol

SECONDS_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True, eq=False)
class Metric:
    name: str
    kind: Literal["COUNTER", "GAUGE", "HISTOGRAM"]
    description: str
    buckets: tuple[float, ...] = SECONDS_BUCKETS


PAGES = Metric("omni_kv_pages", "GAUGE", "KV pages, by state")
STAGE_UP = Metric("omni_stage_up", "GAUGE", "1 while a replica's worker is serving, otherwise 0")
STAGE_INFO = Metric(
    "omni_stage_info", "GAUGE", "A stage's device, dtype and kernels as labels; 1 while it has a worker"
)
KERNEL_FALLBACKS = Metric("omni_kernel_fallbacks", "GAUGE", "1 for a GPU kernel that failed its check, otherwise 0")
TRANSFER_BYTES = Metric("omni_kv_transfer_bytes_total", "COUNTER", "KV bytes read from the previous stage")
TRANSFER_SECONDS = Metric(
    "omni_kv_transfer_seconds", "HISTOGRAM", "Time from the start of a KV read to its confirmation"
)
HIT_TOKENS = Metric("omni_prefix_cache_hit_tokens_total", "COUNTER", "Tokens found in the prefix cache")
PREEMPTIONS = Metric("omni_preemptions_total", "COUNTER", "Requests that were preempted")
RESTARTS = Metric("omni_stage_restarts_total", "COUNTER", "Restarts of a stage whose process died")
REQUESTS = Metric("omni_requests", "GAUGE", "Requests in a stage, by state")
OUTCOMES = Metric("omni_requests_total", "COUNTER", "Requests that have ended, by outcome")
QUEUE_SECONDS = Metric("omni_queue_seconds", "HISTOGRAM", "Time from a request's arrival at a stage to its first step")
STEP_SECONDS = Metric("omni_step_seconds", "HISTOGRAM", "Duration of one step")
BATCH_SIZE = Metric("omni_batch_size", "HISTOGRAM", "Requests in one step", BATCH_SIZE_BUCKETS)
FIRST_OUTPUT_SECONDS = Metric("omni_first_output_seconds", "HISTOGRAM", "Time from a request to its first response")
REQUEST_SECONDS = Metric("omni_request_seconds", "HISTOGRAM", "Time from a request to its last response")
PROMPT_TOKENS = Metric("omni_prompt_tokens_total", "COUNTER", "Prompt tokens of the requests that generated text")
GENERATION_TOKENS = Metric("omni_generation_tokens_total", "COUNTER", "Text tokens that were generated")
INTER_TOKEN_SECONDS = Metric("omni_inter_token_seconds", "HISTOGRAM", "Time between two tokens of one output")


class Recorder(Protocol):
    def __call__(self, metric: Metric, value: float, **labels: str) -> None:
        """Adds to a counter, sets a gauge or observes a histogram. It never blocks."""
