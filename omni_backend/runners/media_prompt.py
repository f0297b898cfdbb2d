"""A prompt in which images or recordings stand between the tokens, each with positions in time, row and column."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from greenlet import greenlet
from PIL import Image
from torch import Tensor

from omni_backend.attention.metadata import AttentionMetadata, Ints
from omni_backend.scheduler.output import ScheduledSequence


def key_of(*facts: object) -> int:
    """Stands in a row for a token whose embedding is not in a table. Below zero, where no real token is."""
    digest = hashlib.sha256(b"".join(fact if isinstance(fact, bytes) else repr(fact).encode() for fact in facts))
    return -1 - (int.from_bytes(digest.digest()[:8], "little") >> 1)


class EncoderSize(NamedTuple):
    """The size of one medium's pass through its encoder."""

    blocks: int = 0
    width: int = 0
    tokens: int = 0


@dataclass
class Media:
    features: Tensor
    grid: Tensor | None  # an image's
    offsets: Ints  # [3, tokens]: its positions, from its first
    key: int
    encoder_size: EncoderSize = field(default_factory=EncoderSize)
    start: int = 0
    encoder_pass: greenlet | None = None  # while it is partly encoded
    blocks_done: int = 0  # of that pass
    encoded: Sequence[Tensor] = ()  # its embeddings, and what is added after each of the first blocks

    @property
    def num_tokens(self) -> int:
        return self.offsets.shape[1]

    @property
    def end(self) -> int:
        return self.start + self.num_tokens


@dataclass
class Prompt:
    tokens: list[int]
    media: list[Media]

    @property
    def seq(self) -> list[int]:
        seq = list(self.tokens)
        for media in self.media:
            seq[media.start : media.end] = [media.key] * (media.end - media.start)
        return seq

    def positions(self, kept: Ints) -> Ints:
        """Of the tokens at `kept`, as if there were no others."""
        steps = np.ones(len(self.tokens), np.int64)
        offsets = np.zeros((3, len(self.tokens)), np.int64)
        for media in self.media:
            offsets[:, media.start : media.end] = media.offsets
            steps[media.start : media.end] = 0
            steps[media.end - 1] = media.offsets.max() + 1
        return np.cumsum(steps[kept]) - steps[kept] + offsets[:, kept]


def square_tile(pixels: Tensor, vision_config: Any, num_tokens: int) -> Media:
    """Describes one input of an encoder with a fixed resolution. Its tokens have consecutive positions, as text has."""
    patches = (vision_config.image_size // vision_config.patch_size) ** 2
    size = EncoderSize(blocks=vision_config.num_hidden_layers, width=vision_config.hidden_size, tokens=patches)
    offsets = np.tile(np.arange(num_tokens), (3, 1))
    return Media(pixels[None], grid=None, offsets=offsets, key=0, encoder_size=size)


def qwen_image(images: Any, image: Image.Image, vision_config: Any, key: int) -> Media:
    """Cuts an image into patches. `images` is Qwen's image processor."""
    inputs = images(image, return_tensors="pt")
    merged_grid = inputs.image_grid_thw[0].numpy() // (1, images.merge_size, images.merge_size)
    offsets = np.indices(merged_grid).reshape(3, -1)
    size = EncoderSize(blocks=vision_config.depth, width=vision_config.hidden_size, tokens=len(inputs.pixel_values))
    return Media(inputs.pixel_values, inputs.image_grid_thw, offsets, key, size)


def largest_qwen_image(images: Any, limit: int) -> Media:
    """Blank, for a profile run. `images` is Qwen's image processor."""
    tokens = min(images.size["longest_edge"] // (images.patch_size * images.merge_size) ** 2, limit)
    side = math.ceil(tokens**0.5) * images.merge_size
    pixels = torch.zeros(side**2, 3 * images.temporal_patch_size * images.patch_size**2)
    return Media(pixels, torch.tensor([[1, side, side]]), np.zeros((3, 0), np.int64), 0)


class Piece(NamedTuple):
    """The part of a medium that lies in a step."""

    seq: ScheduledSequence
    places: Ints  # in the row
    where: slice  # in the step
    encoded: list[Tensor]


def pieces_in(
    seqs: Sequence[ScheduledSequence], media: Sequence[Sequence[Media]], encode: Callable[[Media], list[Tensor]]
) -> Iterator[Piece]:
    """`media` are each row's. Earlier steps have encoded them, unless this step is being run again after a fault."""
    offset = 0
    for seq, own in zip(seqs, media, strict=True):
        for each in own:
            first = max(each.start, seq.start)
            end = min(each.end, seq.start + len(seq.tokens))
            if first < end:
                encoded = each.encoded or encode(each)
                each.encoded = encoded if end < each.end else ()
                parts = [part[first - each.start : end - each.start] for part in encoded]
                yield Piece(
                    seq, np.arange(first, end), slice(offset + first - seq.start, offset + end - seq.start), parts
                )
        offset += len(seq.tokens)


def step_positions(seqs: Sequence[ScheduledSequence], plan: AttentionMetadata, known: Sequence[Ints]) -> Ints:
    """`known` has each prompt's, as [3, tokens]. Beyond those, all three count up from the last token's highest."""
    shifts = [max(each[:, -1].tolist()) + 1 - each.shape[1] if each.size else 0 for each in known]
    positions = np.tile(plan.kv_lens - 1 + np.repeat(shifts, plan.counts), (3, 1))
    for seq, each, first in zip(seqs, known, plan.first_tokens.tolist(), strict=True):
        if seq.start < each.shape[1]:
            own = each[:, seq.start : seq.start + len(seq.tokens)]
            positions[:, first : first + own.shape[1]] = own
    return positions
