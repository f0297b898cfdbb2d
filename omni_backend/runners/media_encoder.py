"""Runs an image or audio encoder a few blocks at a time, so that one image does not hold up a stage's other requests.

The encoders are transformers' own modules. A pass through one is a greenlet, which a hook suspends after each block.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from omni_backend.layers.config import ModelConfig
from omni_backend.runners.media_prompt import Media
from omni_backend.scheduler.request import EncoderInput

WEIGHTS_PER_SQUARED_WIDTH = 12  # in a transformer's block: 4 for attention, and 8 for the MLP


class _EncoderPass(greenlet):
    """Marks the greenlets that the hook may suspend."""


def make_resumable(blocks: Iterable[nn.Module]) -> None:
    for block in blocks:
        block.register_forward_hook(_suspend)


def _suspend(*hook_arguments: object) -> None:
    # No variable may hold the greenlet here. Its own frame would keep it alive after its request has been aborted.
    if isinstance(getcurrent(), _EncoderPass):
        getcurrent().parent.switch()


def encoder_inputs(media: Sequence[Media], language_model: ModelConfig) -> tuple[EncoderInput, ...]:
    """Describes each input to the scheduler. A block's cost is its multiplications, in the language model's tokens."""
    per_token = language_model.num_layers * WEIGHTS_PER_SQUARED_WIDTH * language_model.hidden_size**2
    inputs = []
    for each in media:
        size = each.encoder_size
        linear = size.tokens * WEIGHTS_PER_SQUARED_WIDTH * size.width**2
        attention = 2 * size.tokens**2 * size.width
        block_cost = math.ceil((linear + attention) / per_token)
        inputs.append(EncoderInput(start=each.start, end=each.end, blocks=size.blocks, block_cost=block_cost))
    return tuple(inputs)


def advance_encoder(
    media: Sequence[Media], position: int, blocks_done: int, encode: Callable[[Media], list[Tensor]]
) -> None:
    """Encodes the media that end after `position`, until `blocks_done` blocks have run, counted through all media."""
    for each in media:
        blocks = min(blocks_done, each.encoder_size.blocks)
        blocks_done -= blocks
        if blocks and each.end > position and not each.encoded:
            _advance(each, blocks, encode)


def _advance(media: Media, blocks: int, encode: Callable[[Media], list[Tensor]]) -> None:
    if media.encoder_pass is None:
        # It gets a copy, since a reference back to `media` would be a cycle that Python cannot collect.
        media.encoder_pass = _EncoderPass(partial(encode, replace(media)))
        media.blocks_done = 0
    while media.blocks_done < blocks:
        media.encoder_pass.switch()
        media.blocks_done += 1
    if blocks == media.encoder_size.blocks:
        media.encoded = media.encoder_pass.switch()
        media.encoder_pass = None
