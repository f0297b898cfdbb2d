"""Spreads the encoding of a prompt's media inputs over steps, with a few of the encoder's blocks in each."""

from typing import NamedTuple

from omni_backend.scheduler.request import Request


class EncoderWork(NamedTuple):
    blocks_done: int  # after this work, counted through all of the request's encoder inputs
    cost: int  # in tokens


def encoder_work(request: Request, horizon: int, budget: int) -> EncoderWork | None:
    """Returns the next work on the inputs that the request's next `horizon` tokens need, or None if they are encoded.

    The work has at least one block, even if that exceeds the budget.
    An input that the prefix cache covers is skipped.
    """
    position = request.seqs[0].planned
    done = request.encoder_blocks_done
    cost = 0
    last_block = 0
    for item in request.job.encoder_inputs:
        last_block += item.blocks
        if item.start >= position + horizon:
            break
        if item.end <= position:
            done = max(done, last_block)
        while done < last_block:
            if cost and cost + item.block_cost > budget:
                return EncoderWork(done, cost)
            done += 1
            cost += item.block_cost
    return EncoderWork(done, cost) if cost else None
