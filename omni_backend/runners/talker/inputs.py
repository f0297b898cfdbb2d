"""Gathers all that a talker's step reads into a few arrays, on the host."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from omni_backend.attention.metadata import Ints
from omni_backend.runners.talker.model import TalkerModel
from omni_backend.runners.talker.sampling import TalkerSampling
from omni_backend.runners.talker.state import TalkerState
from omni_backend.runners.talker.text import TalkerInput
from omni_backend.sampling.sampler import params_and_positions, random_keys

NO_CODE = -1
NO_ROW = 0  # The tables that the `_rows` arrays index start with a row that changes nothing.

Array = Any  # a numpy array on the host, and a tensor once it is uploaded. A graph pads its first axis with zeros.


class TokenInputs(NamedTuple):
    """Describes a step's tokens."""

    codes: Array  # [tokens, groups]
    pending_rows: Array  # [tokens]: the row of the token's frame in the previous step's output, if it is only there
    added_rows: Array  # [tokens]: the token's row in `added`
    added: Array  # [rows, hidden_size]
    cos_sin: Array  # [tokens, 2, pairs]


class FrameInputs(NamedTuple):
    """Describes the frames that a step samples, one for each request whose last token it computes."""

    last_tokens: Array  # [frames]: that token's index in the step
    pending_rows: Array  # [frames]: as in `TokenInputs`
    seen_codes: Array  # [frames, vocab_size], without a pending frame's code
    forbidden_codes: Array  # [frames, vocab_size]
    first_settings: Array  # [frames, 3], as in `Rules`
    first_keys: Array  # [frames, 2], for the random numbers
    other_settings: Array  # [frames, 3]
    other_keys: Array  # [frames, groups - 1, 2]
    played: Array  # [frames, groups]: in the first step after a restart, `last_played`, or else NO_CODE


class StepInputs(NamedTuple):
    tokens: TokenInputs
    text: Sequence[Array]  # from the model's `text_arrays`
    frames: FrameInputs


def token_inputs(
    model: TalkerModel, groups: int, inputs: Sequence[TalkerInput], positions: Ints, pending_rows: Ints
) -> TokenInputs:
    codes = np.full((len(inputs), groups), NO_CODE, np.int64)
    added_rows = np.full(len(inputs), NO_ROW, np.int64)
    added = [np.zeros(model.model_config.hidden_size, np.float32)]
    for index, each in enumerate(inputs):
        codes[index, : len(each.codes)] = each.codes
        if each.added is not None:
            added_rows[index] = len(added)
            added.append(each.added)
    cos_sin = np.ascontiguousarray(model.rotary_emb.on_host(positions).swapaxes(0, 1))
    return TokenInputs(codes, pending_rows, added_rows, np.array(added, np.float32), cos_sin)


def frame_inputs(
    sampling: TalkerSampling,
    groups: int,
    vocab_size: int,
    tasks: Sequence[TalkerState],
    last_tokens: Ints,
    pending_rows: Ints,
) -> FrameInputs:
    frame_indices = np.array([len(task.frames) for task in tasks], np.int64) + (pending_rows != NO_ROW)
    first_params, _ = params_and_positions([task.first_code for task in tasks])
    other_params, _ = params_and_positions([task.other_codes for task in tasks])
    code_indices = frame_indices * (groups - 1) + np.arange(groups - 1)[:, None]
    played = np.full((len(tasks), groups), NO_CODE, np.int64)
    for row, task in enumerate(tasks):
        if task.last_played and pending_rows[row] == NO_ROW:
            played[row] = task.last_played
    return FrameInputs(
        last_tokens=last_tokens,
        pending_rows=pending_rows,
        seen_codes=np.array([task.seen_codes for task in tasks], bool).reshape(-1, vocab_size),
        forbidden_codes=sampling.forbidden_codes(frame_indices, vocab_size),
        first_settings=first_params["settings"].copy(),
        first_keys=random_keys(first_params, frame_indices),
        other_settings=other_params["settings"].copy(),
        other_keys=random_keys(other_params, code_indices).swapaxes(0, 1).copy(),
        played=played,
    )
