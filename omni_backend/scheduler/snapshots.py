"""Chooses after which tokens a recurrent state goes into the prefix cache, and gives its pages their keys.

A prefix hit needs the state at the hit's last token. A state is as large as the keys and values of a thousand tokens
or more, so it is kept only where a later request is likely to go on.
"""

from collections.abc import Iterator

from omni_backend.kv.layout import pages_for
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.request import RequestSpec

MIN_GAIN_PAGES = 4  # a snapshot costs a prompt one more step, so it must save a later request at least this many pages
KV_PER_SNAPSHOT = 2  # the keys and values between two regular snapshots take at least this many times a state's memory


def snapshot_positions(limits: Limits, job: RequestSpec, hit: int, cached: int, usable: int) -> list[int]:
    """Returns the token counts at which a sequence takes a snapshot. The last arguments count full pages.

    The sequence starts after `hit` pages. Snapshots are taken:
    - after `cached` pages, up to which the cache has its keys and values. Another request had the same prefix, such as
      a system prompt, so a third is likely to.
    - after `usable` pages, which is the end of its prompt, for the same prompt again and for a chat's next turn.
    - at the end of its last image or video, for another question about it.
    - at regular intervals, for long documents and long answers.
    """
    step_pages = pages_for(limits.max_num_batched_tokens, limits.block_size)
    interval = step_pages * pages_for(KV_PER_SNAPSHOT * limits.state_pages, step_pages)
    seq = job.rows[0]
    final = (len(seq.tokens) + job.max_new_tokens - 1) // limits.block_size
    wanted = {cached, usable, *range(interval, final + 1, interval)}
    if job.encoder_inputs:
        wanted.add(job.encoder_inputs[-1].end // limits.block_size)
    positions = sorted(pages * limits.block_size for pages in wanted if pages >= hit + MIN_GAIN_PAGES)
    return [position for position in positions if not seq.span_around(position)]


def snapshot_keys(page_key: bytes, state_pages: int) -> Iterator[bytes]:
    """Yields the prefix cache's keys for the pages of the state that follows the page with this key."""
    return (page_key + b"state %d" % index for index in range(state_pages))
