"""What a model's `forward` knows of a step beside its hidden states. The model runner makes it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from omni_backend.attention.backend import AttentionBackend
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.ops.modulation import TokenRows


class Conditioning(NamedTuple):
    """A diffusion transformer's timestep embeddings. All the tokens that share one row are modulated alike."""

    values: Tensor  # [rows, width]
    rows: TokenMapping  # the branch and the adapter of each row
    of_tokens: TokenRows  # the row of each of this rank's tokens


class Context(NamedTuple):
    """The tokens that cross attention reads. Every sequence has equally many."""

    values: Tensor  # [sequences * tokens, width]
    tokens: TokenMapping


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """Describes a step whose tokens are packed, sequence after sequence.

    With sequence parallelism the hidden states hold only this rank's tokens, and attention sees all of them.
    """

    layers: range  # the blocks to run, counted through the whole model
    num_tokens: int  # of all ranks
    cos_sin: Tensor  # RoPE's, for all tokens, as [2, tokens, pairs] in float32
    tokens: TokenMapping  # of this rank's tokens
    all_tokens: TokenMapping

    # For a model with a KV cache.
    attention: AttentionBackend | None = None
    last_cache_layer: int | None = None  # the pass ends once this layer has stored its keys and values

    # For a model without one.
    seq_lens: Sequence[int] = ()
    seq_runs: Sequence[tuple[slice, int]] = ()  # runs of this rank's tokens, each with its sequence's index
    conditioning: Conditioning | None = None
    contexts: Sequence[Context] = ()
