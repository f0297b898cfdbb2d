"""Holds a stage's limits, and refuses work that could never run within them."""

from dataclasses import dataclass

from omni_backend.errors import invalid, too_long
from omni_backend.kv.layout import sequence_pages, window_pages
from omni_backend.kv.states import most_states
from omni_backend.scheduler.request import RequestSpec


@dataclass(frozen=True)
class Limits:
    block_size: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    max_queue_size: int
    max_rows_per_request: int
    enable_prefix_caching: bool = True
    admission_wait: float = 0.0  # in seconds
    step_execution: bool = True
    active_stream_window: int = 0
    saturation: int | None = None  # the number of tokens in a step beyond which throughput no longer rises
    overlap: bool = False  # a step is planned while the one before it runs
    cfg_parallel_size: int = 1  # sequence i lies only on CFG rank i % size, so different CFG ranks share no pages
    windows: tuple[int | None, ...] = (None,)  # the sliding window of each group of layers
    state_pages: int = 0  # the pages of one sequence's state, in a model with recurrent layers
    hands_over: bool = False  # the stage is the producer of a KV handoff

    @property
    def max_running(self) -> int:
        """Returns how many requests the stage works on at once."""
        return min(self.max_num_seqs, self.active_stream_window or self.max_num_seqs)

    def final_pages(self, job: RequestSpec) -> int:
        """Returns the most pages that a request can hold at once."""
        growth = max(job.max_new_tokens - 1, 0)  # the last sampled token gets no keys and values
        return sum(self.sequence_pages(len(seq.tokens) + growth) for seq in job.rows)

    def sequence_pages(self, tokens: int) -> int:
        states = most_states(self.enable_prefix_caching) * self.state_pages
        return states + sequence_pages(tokens, self.windows, self.block_size, self.max_num_batched_tokens)

    def window_pages(self, window: int) -> int:
        return window_pages(window, self.block_size, self.max_num_batched_tokens)

    def check(self, job: RequestSpec, pool_size: int) -> None:
        """Raises a `RequestError` if the request could not run even alone."""
        if len(job.rows) > self.max_rows_per_request:
            cause = f"is {self.max_rows_per_request}, and this request needs {len(job.rows)} sequences"
            raise invalid("max_rows_per_request", cause)
        budget = f"max_num_batched_tokens is {self.max_num_batched_tokens}"
        for index, seq in enumerate(job.rows):
            self._check_length(job, index)
            longest_span = max((span.end - span.start for span in seq.spans), default=0)
            if job.imported is None and longest_span > self.max_num_batched_tokens:
                raise invalid("image", f"takes {longest_span} tokens in one step, and {budget}")
        if job.step_tokens > self.max_num_batched_tokens:
            raise invalid("height and width", f"a step at this size takes {job.step_tokens} tokens, and {budget}")
        pages = self.final_pages(job)
        if pages > pool_size:
            raise invalid("text_input", f"needs {pages} pages, and the whole pool has {pool_size}")

    def _check_length(self, job: RequestSpec, index: int) -> None:
        field = "negative_prompt" if index == 1 else "text_input"
        length = len(job.rows[index].tokens)
        limit = self.max_model_len
        if length == 0 and index == 0 and not job.grows:  # the unconditional sequence of CFG may be empty
            raise invalid(field, "is empty")
        if length > limit:
            raise too_long(field, f"has {length} tokens, and max_model_len is {limit}", limit)
        if length + job.max_new_tokens > limit:
            cause = f"{job.max_new_tokens} and the prompt's {length} exceed the max_model_len of {limit}"
            raise too_long("max_tokens", cause, limit)
