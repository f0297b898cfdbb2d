"""A stage's limits, and the refusal of work that could never run within them."""

from dataclasses import dataclass

from omni_backend.errors import invalid, too_long
from omni_backend.kv.layout import sequence_pages, window_pages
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
    admission_wait: float = 0.0  # seconds
    step_execution: bool = True
    active_stream_window: int = 0
    saturation: int | None = None  # tokens beyond which a denoising step gets no faster for each
    overlap: bool = False  # a step is planned while the one before runs
    lanes: int = 1  # row r lies only in the ranks of lane r % lanes, so the lanes share no pages
    windows: tuple[int | None, ...] = (None,)  # of each group of layers

    @property
    def places(self) -> int:
        """How many requests the stage works on at once."""
        return min(self.max_num_seqs, self.active_stream_window or self.max_num_seqs)

    def final_pages(self, job: RequestSpec) -> int:
        growth = max(job.max_new_tokens - 1, 0)  # the last token is never computed
        return sum(self.sequence_pages(len(seq.tokens) + growth) for seq in job.rows)

    def sequence_pages(self, tokens: int) -> int:
        return sequence_pages(tokens, self.windows, self.block_size, self.max_num_batched_tokens)

    def window_pages(self, window: int) -> int:
        return window_pages(window, self.block_size, self.max_num_batched_tokens)

    def check(self, job: RequestSpec, pool_size: int) -> None:
        if len(job.rows) > self.max_rows_per_request:
            raise invalid(
                "max_rows_per_request", f"is {self.max_rows_per_request}, and this request needs {len(job.rows)} rows"
            )
        budget = f"max_num_batched_tokens is {self.max_num_batched_tokens}"
        for index, seq in enumerate(job.rows):
            field, length = "negative_prompt" if index == 1 else "text_input", len(seq.tokens)
            if not (length or index or job.grows):  # an unguided row may be empty
                raise invalid(field, "is empty")
            if length > self.max_model_len:
                raise too_long(
                    field, f"has {length} tokens, and max_model_len is {self.max_model_len}", self.max_model_len
                )
            if length + job.max_new_tokens > self.max_model_len:
                raise too_long(
                    "max_tokens",
                    f"{job.max_new_tokens} and the prompt's {length} exceed the max_model_len of {self.max_model_len}",
                    self.max_model_len,
                )
            longest = max((span.end - span.start for span in seq.spans), default=0)
            if job.imported is None and longest > self.max_num_batched_tokens:
                raise invalid("image", f"takes {longest} tokens in one step, and {budget}")
        if job.step_tokens > self.max_num_batched_tokens:
            raise invalid("height and width", f"a step at this size takes {job.step_tokens} tokens, and {budget}")
        if self.final_pages(job) > pool_size:
            raise invalid("text_input", f"needs {self.final_pages(job)} pages, and the whole pool has {pool_size}")
