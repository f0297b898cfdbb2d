"""Packs the sequences of a denoising step into one `ModelInput`, and takes the result apart again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.runners.model_input import ModelInput


class Segment(NamedTuple):
    """Adjacent tokens of a sequence that share one row of its conditioning."""

    num_tokens: int
    is_text: bool = False  # in a double-stream block, text takes the second branch


@dataclass(frozen=True, kw_only=True)
class DitSequence:
    """Holds the input of the blocks for one prompt of one request."""

    hidden: Tensor  # [tokens, width]
    cos_sin: Tensor  # [2, tokens, pairs]
    conditioning: Tensor  # a row for each segment
    segments: tuple[Segment, ...]
    contexts: tuple[Tensor, ...] = ()  # for cross attention. Each is [tokens, width], and as long in every sequence.
    adapter: str = ""
    adapter_scale: float = 1.0


class _Piece(NamedTuple):
    """Locates one segment."""

    seq: int
    segment: int
    start: int  # in its sequence
    num_tokens: int
    is_text: bool

    @property
    def tokens(self) -> slice:
        return slice(self.start, self.start + self.num_tokens)


class PackedSequences:
    """Every other sequence has its segments in reverse order, which attention without a mask does not notice.

    Text then lies next to text and image next to image, so that one matrix product serves both neighbours.
    """

    def __init__(self, seqs: Sequence[DitSequence]) -> None:
        self._seqs = seqs
        self._pieces: list[_Piece] = []
        for index, seq in enumerate(seqs):
            pieces = _pieces_of(index, seq)
            self._pieces += pieces if index % 2 else reversed(pieces)
        self._sizes = [piece.num_tokens for piece in self._pieces]

    def model_input(self, layers: range) -> ModelInput:
        seqs = self._seqs
        rows = sorted(self._pieces, key=lambda piece: piece.is_text)  # so that each branch has one run of rows
        row_of_piece = np.array([rows.index(piece) for piece in self._pieces])
        contexts = zip(*(seq.contexts for seq in seqs), strict=True)
        return ModelInput(
            hidden=torch.cat([seqs[piece.seq].hidden[piece.tokens] for piece in self._pieces]),
            cos_sin=torch.cat([seqs[piece.seq].cos_sin[:, piece.tokens] for piece in self._pieces], dim=1),
            metadata=AttentionMetadata.of(KVMode.UNCACHED, [self._metadata(index) for index in range(len(seqs))]),
            layers=layers,
            conditioning=torch.stack([seqs[piece.seq].conditioning[piece.segment] for piece in rows]),
            conditioning_rows=row_of_piece.repeat(self._sizes),
            contexts=tuple(torch.stack(context) for context in contexts),
            adapter_scales=np.array([seq.adapter_scale for seq in seqs], np.float32),
        )

    def unpack(self, hidden: Tensor) -> list[Tensor]:
        """Returns each sequence's tokens, in that sequence's own order."""
        tokens_of = dict(zip(self._pieces, hidden.split(self._sizes), strict=True))
        parts: list[list[Tensor]] = [[] for _ in self._seqs]
        for piece in sorted(self._pieces):
            parts[piece.seq].append(tokens_of[piece])
        return [torch.cat(seq_parts) for seq_parts in parts]

    def _metadata(self, index: int) -> SeqMetadata:
        seq = self._seqs[index]
        length = len(seq.hidden)
        pieces = [piece for piece in self._pieces if piece.seq == index]
        is_text = np.repeat([piece.is_text for piece in pieces], [piece.num_tokens for piece in pieces])
        return SeqMetadata(
            pages=(),
            context=0,
            kv_lens=np.full(length, length),
            seq=index,  # counted through the step, so that the CFG ranks also share requests without guidance
            adapter=seq.adapter,
            second_branch=is_text if is_text.any() else None,
        )


def _pieces_of(index: int, seq: DitSequence) -> list[_Piece]:
    """An empty segment is left out, since every row of the conditioning must have a token."""
    pieces = []
    start = 0
    for number, (num_tokens, is_text) in enumerate(seq.segments):
        if num_tokens:
            pieces.append(_Piece(seq=index, segment=number, start=start, num_tokens=num_tokens, is_text=is_text))
        start += num_tokens
    return pieces
