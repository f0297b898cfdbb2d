"""Describes a KV sequence by everything that its keys and values depend on, and hashes its pages."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

import msgspec
from msgspec import Struct

_encode = msgspec.msgpack.encode


class Span(Struct, frozen=True, array_like=True):
    """Marks the tokens that stand for an image. They attend to each other both ways."""

    start: int
    end: int
    digest: bytes  # a hash of whatever determines the tokens' embeddings


class SequenceSpec(Struct, frozen=True, omit_defaults=True):
    tokens: tuple[int, ...]
    spans: tuple[Span, ...] = ()
    salt: str = ""
    first_position: int = 0  # a position below 0 counts as 0
    variant: int = 0  # the family's number for anything else that changes the KV, such as a kind of RoPE
    adapter: str = ""  # set by the engine

    def span_around(self, boundary: int) -> Span | None:
        """Returns the span that a cut before token `boundary` would split."""
        return next((span for span in self.spans if span.start < boundary < span.end), None)


def extend_hashes(hashes: list[bytes], spec: SequenceSpec, tokens: Sequence[int], block_size: int) -> list[bytes]:
    """Appends the hashes of the full pages that `hashes` lacks. `tokens` may go on past the spec's tokens."""
    for start in range(len(hashes) * block_size, len(tokens) - block_size + 1, block_size):
        end = start + block_size
        parent = hashes[-1] if hashes else _root_hash(spec)
        spans = [span for span in spec.spans if span.start < end and span.end > start]
        hashes.append(sha256(parent + array("q", tokens[start:end]).tobytes() + _encode(spans)).digest())
    return hashes


def _root_hash(spec: SequenceSpec) -> bytes:
    return sha256(_encode((spec.salt, spec.adapter, spec.first_position, spec.variant))).digest()
