"""Runs the largest steps that a stage's limits allow, to measure the GPU memory that it needs beside its pool."""

from math import ceil
from typing import Any

import torch
from msgspec.structs import replace

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import Params, TextParams
from omni_backend.config.query import Query
from omni_backend.kv.layout import pages_for
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.messages import Add
from omni_backend.ops.device import MemoryMeter
from omni_backend.runners.base import Runner
from omni_backend.sampling.sampler import HEAVIEST_FIELDS
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.output import ScheduledRequest, ScheduledSequence, block_table
from omni_backend.scheduler.request import RequestSpec

FRAGMENTATION = 1.1  # a margin, since steps of other sizes split the allocator's blocks in other ways


def with_fragmentation(resident: int, peak: int) -> int:
    """Returns a measured peak, with a margin on the part that does not stay allocated between steps."""
    return resident + int((peak - resident) * FRAGMENTATION)


@torch.inference_mode()
def profile_run(
    runner: Runner[Any],
    params: Params,
    cache: KVCache,
    limits: Limits,
    meter: MemoryMeter,
    budget: int,
) -> int:
    """Returns the bytes that the stage needs, with its weights and its captured graphs.

    `cache` has only one page, which every block table repeats. Images are decoded beside the steps, so the two peaks
    add up. That work may take half of what the steps leave of `budget`.
    """
    if isinstance(params, TextParams):
        params = replace(params, **HEAVIEST_FIELDS)
    max_tokens = limits.max_num_batched_tokens
    blank = SequenceSpec((0,) * limits.max_model_len)
    add = Add("profile", Query(params, seed=0), 0.0, seqs=(blank,))
    job, task = runner.prepare(runner.profile_request(add, max_tokens))

    cache.memory.zero_()
    resident = meter.reset()
    for step in _largest_steps(add.id, job, limits):
        runner.forward([(scheduled, task) for scheduled in step], cache)
    for_steps = with_fragmentation(resident, meter.peak())

    resident = meter.reset()
    media_room = max((budget - for_steps) // 2, runner.spec.workspace_bytes)
    runner.profile_media(task, max_tokens, meter, media_room)
    for_media = with_fragmentation(resident, meter.peak()) - resident
    meter.reset()
    return for_steps + for_media


def _largest_steps(request_id: str, job: RequestSpec, limits: Limits) -> list[list[ScheduledRequest]]:
    """Returns a full denoising step, or else a full step of prompts and a full step of decodes."""
    length = limits.max_model_len
    pages = block_table([0] * (pages_for(length, limits.block_size) * len(limits.windows)))
    states = block_table([0] * (2 * limits.state_pages))

    def full_step(new_tokens: int, cost: int) -> list[ScheduledRequest]:
        """Fills a step with copies of a request that computes the last tokens of each of its sequences."""
        start = length - new_tokens
        tokens = (0,) * new_tokens
        seqs = tuple(ScheduledSequence(index, pages, start, tokens, states=states) for index in range(len(job.rows)))
        requests = min(ceil(limits.max_num_batched_tokens / cost), limits.max_running)
        return [ScheduledRequest(request_id, seqs, cost, catches_up=True)] * requests

    if job.step_tokens:
        return [full_step(new_tokens=0, cost=job.step_tokens)]
    chunk = min(length, limits.max_num_batched_tokens)
    return [full_step(new_tokens=chunk, cost=chunk), full_step(new_tokens=1, cost=1)]
