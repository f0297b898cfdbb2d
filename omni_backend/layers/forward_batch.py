"""Defines the metadata of a step that a model's `forward` gets with its hidden states. The model runner makes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from omni_backend.attention.backend import AttentionBackend
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops.modulation import TokenRows


class Conditioning(NamedTuple):
    """Holds a diffusion transformer's timestep embeddings, one in each row of `values`.

    Each token is assigned to one row, from which its modulation (the scale, shift and gate of AdaLN) is computed.
    """

    values: Tensor  # [rows, width]
    rows: TokenMapping  # the branch and the adapter of each row
    of_tokens: TokenRows  # the row of each of this rank's tokens


class Context(NamedTuple):
    """Holds the encoder hidden states that cross-attention reads. Every sequence has the same number of tokens."""

    values: Tensor  # [sequences * tokens, width]
    tokens: TokenMapping


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """Describes a step whose tokens are packed, sequence after sequence.

    With sequence parallelism the hidden states hold only this rank's tokens, and attention sees all of them.
    """

    layers: range  # the indices of the blocks to run, among all of the model's blocks
    num_tokens: int  # in the whole step, on all ranks together
    cos_sin: Tensor  # RoPE's cosines and sines for all tokens, as [2, tokens, pairs] in float32
    tokens: TokenMapping  # the branch and the adapter of each of this rank's tokens
    all_tokens: TokenMapping  # the same for all of the step's tokens. It differs only with sequence parallelism.

    # For a model with a KV cache.
    attention: AttentionBackend | None = None
    last_cache_layer: int | None = None  # the pass ends once this layer has stored its keys and values

    # For a model without a KV cache.
    seq_lens: Sequence[int] = ()
    seq_runs: Sequence[tuple[slice, int]] = ()  # for each sequence on this rank: its slice of the tokens, and its index
    conditioning: Conditioning | None = None
    contexts: Sequence[Context] = ()
