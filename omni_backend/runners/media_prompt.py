"""A prompt with media between its tokens. Each token has a position in time, row and column (M-RoPE)."""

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
    """Hashes what decides an embedding into an id, which stands in a sequence where no token of the vocabulary does.

    The id is negative, so it equals no real token. The prefix cache then tells different images apart by it.
    """
    digest = hashlib.sha256()
    for fact in facts:
        digest.update(fact if isinstance(fact, bytes) else repr(fact).encode())
    return -1 - (int.from_bytes(digest.digest()[:8], "little") >> 1)


class EncoderSize(NamedTuple):
    """Describes one input's pass through its encoder, so that the scheduler can estimate its cost."""

    blocks: int = 0
    width: int = 0
    tokens: int = 0


@dataclass
class Media:
    """Holds one input of an encoder: an image, a tile of an image, a few frames of a video, or a recording."""

    features: Tensor
    grid: Tensor | None  # the patches in time, height and width, for an encoder that takes any resolution
    offsets: Ints  # [3, tokens]: its tokens' positions, counted from the first
    key: int  # from `key_of`
    encoder_size: EncoderSize = field(default_factory=EncoderSize)
    is_video: bool = False  # its features are the frames' bytes, which are normalized only as they are encoded
    continues: bool = False  # the next input's offsets count from the same position as this one's
    start: int = 0  # the index of its first token in the prompt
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
        """Returns the tokens, with each input's key in place of its placeholder tokens."""
        seq = list(self.tokens)
        for media in self.media:
            seq[media.start : media.end] = [media.key] * media.num_tokens
        return seq

    def positions(self, kept: Ints) -> Ints:
        """Returns the positions of the tokens at the indices `kept` as [3, tokens], as if there were no others."""
        steps = np.ones(len(self.tokens), np.int64)  # how far each token moves the positions after it
        offsets = np.zeros((3, len(self.tokens)), np.int64)
        for media in self.media:
            offsets[:, media.start : media.end] = media.offsets
            steps[media.start : media.end] = 0
            if not media.continues:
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
    """Returns the largest blank image of about `limit` tokens at most. `images` is Qwen's image processor."""
    pixels_per_token = (images.patch_size * images.merge_size) ** 2
    tokens = min(images.size["longest_edge"] // pixels_per_token, limit)  # "longest_edge" is an area in its config
    side = math.ceil(tokens**0.5) * images.merge_size
    pixels = torch.zeros(side**2, 3 * images.temporal_patch_size * images.patch_size**2)
    return Media(pixels, grid=torch.tensor([[1, side, side]]), offsets=np.zeros((3, 0), np.int64), key=0)


class Piece(NamedTuple):
    """Holds the part of a `Media` whose tokens lie in one step."""

    seq: ScheduledSequence
    indices: Ints  # of its tokens in the sequence
    where: slice  # its tokens among the step's
    encoded: list[Tensor]


def pieces_in(
    seqs: Sequence[ScheduledSequence], media: Sequence[Sequence[Media]], encode: Callable[[Media], list[Tensor]]
) -> Iterator[Piece]:
    """Yields the step's pieces. `media` has a list for each sequence.

    Earlier steps have encoded them, unless this step is being run again after a fault.
    """
    first_token = 0
    for seq, seq_media in zip(seqs, media, strict=True):
        for each in seq_media:
            first = max(each.start, seq.start)
            end = min(each.end, seq.start + len(seq.tokens))
            if first >= end:
                continue
            encoded = each.encoded or encode(each)
            each.encoded = encoded if end < each.end else ()  # its memory is freed with its last piece
            parts = [part[first - each.start : end - each.start] for part in encoded]
            in_step = slice(first_token + first - seq.start, first_token + end - seq.start)
            yield Piece(seq, np.arange(first, end), in_step, parts)
        first_token += len(seq.tokens)


def step_positions(
    seqs: Sequence[ScheduledSequence], metadata: AttentionMetadata, prompt_positions: Sequence[Ints]
) -> Ints:
    """Returns the positions of a causal step's tokens, as [3, tokens].

    `prompt_positions` has those of each sequence's prompt. After it, all three count up from its last token's highest.
    """
    shifts = [_shift_after(prompt) for prompt in prompt_positions]
    positions = np.tile(metadata.kv_lens - 1 + np.repeat(shifts, metadata.counts), (3, 1))
    for seq, prompt, first in zip(seqs, prompt_positions, metadata.first_tokens.tolist(), strict=True):
        if seq.start < prompt.shape[1]:
            in_step = prompt[:, seq.start : seq.start + len(seq.tokens)]
            positions[:, first : first + in_step.shape[1]] = in_step
    return positions


def _shift_after(prompt_positions: Ints) -> int:
    """Returns the difference between a generated token's position and its index in the sequence."""
    if not prompt_positions.size:
        return 0
    return max(prompt_positions[:, -1].tolist()) + 1 - prompt_positions.shape[1]
