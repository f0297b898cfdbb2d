"""Runs the most that a stage's limits allow, to measure what it needs beside its pool."""

from typing import Any

import torch
from msgspec.structs import replace

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import ImageParams, TextParams
from omni_backend.config.query import Query
from omni_backend.kv.layout import pages_for
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.messages import Add
from omni_backend.ops.device import MemoryMeter
from omni_backend.runners.base import Runner
from omni_backend.sampling.sampler import HEAVIEST_FIELDS
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.output import ScheduledRequest, ScheduledSequence, block_table

FRAGMENTATION = 1.1  # steps of other sizes cut the allocator's blocks in other ways


def with_fragmentation(resident: int, peak: int) -> int:
    return resident + int((peak - resident) * FRAGMENTATION)


@torch.inference_mode()
def profile_run(
    runner: Runner[Any],
    params: TextParams | ImageParams,
    cache: KVCache,
    limits: Limits,
    meter: MemoryMeter,
    budget: int,
) -> int:
    """The bytes that it needs. `cache` has one page, which stands for all. Graphs have been captured.

    Images are decoded beside the steps, so the two peaks add up. That work may take half of what `budget` has left.
    """
    length, tokens = limits.max_model_len, limits.max_num_batched_tokens
    params = replace(params, **HEAVIEST_FIELDS) if isinstance(params, TextParams) else params
    add = Add("profile", Query(params, seed=0), 0.0, seqs=(SequenceSpec((0,) * length),))
    job, task = runner.prepare(runner.profile_request(add, tokens))
    pages = block_table([0] * (pages_for(length, limits.block_size) * len(limits.windows)))
    # The tokens that a row computes, and the requests in the step: a full step of prompts, and one of decodes.
    chunk = min(length, tokens)
    steps = [(0, -(-tokens // job.step_tokens))] if job.step_tokens else [(chunk, -(-tokens // chunk)), (1, tokens)]
    cache.memory.zero_()
    resident = meter.reset()
    for count, requests in steps:
        seqs = tuple(ScheduledSequence(index, pages, length - count, (0,) * count) for index in range(len(job.rows)))
        scheduled = ScheduledRequest(add.id, seqs, job.step_tokens or count, catches_up=True)
        runner.forward([(scheduled, task)] * min(requests, limits.max_running), cache)
    needed = with_fragmentation(resident, meter.peak())
    resident = meter.reset()
    runner.profile_media(task, tokens, meter, max((budget - needed) // 2, runner.spec.workspace_bytes))
    needed += with_fragmentation(resident, meter.peak()) - resident
    meter.reset()
    return needed
