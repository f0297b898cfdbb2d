"""What a family gives the model runner for one pass."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints
from omni_backend.ops.device import upload


@dataclass(frozen=True)
class ModelInput:
    """Holds a step's tokens, packed sequence after sequence.

    A model without a KV cache has metadata too, for the lengths, branches and adapters. Its sequences have no pages.
    """

    hidden: Tensor  # [tokens, hidden_size]
    cos_sin: Tensor  # RoPE's, as [2, tokens, pairs] in float32
    metadata: AttentionMetadata
    cache: KVCache | None = None
    layers: range | None = None  # the blocks to run, if not all
    keys_only: bool = False  # the hidden states are not wanted, so the last block may stop at its keys and values

    # For a diffusion transformer.
    conditioning: Tensor | None = None  # [rows, width]. The tokens of one row share a branch and a sequence.
    conditioning_rows: Ints | None = None  # for each token
    contexts: tuple[Tensor, ...] = ()  # for cross attention, each as [sequences, tokens, width]
    adapter_scales: NDArray[np.float32] | None = None  # for each sequence, if not all are 1

    @property
    def tensors(self) -> list[Tensor]:
        """Returns all that lies on the device, apart from the cache."""
        conditioning = [] if self.conditioning is None else [self.conditioning]
        return [self.hidden, self.cos_sin, *conditioning, *self.contexts]

    def with_tensors(self, tensors: list[Tensor]) -> "ModelInput":
        """Returns the same step with other `tensors`."""
        hidden, cos_sin, *contexts = tensors
        conditioning = None if self.conditioning_rows is None else contexts.pop(0)
        return replace(self, hidden=hidden, cos_sin=cos_sin, conditioning=conditioning, contexts=tuple(contexts))

    def select(self, seqs: Ints) -> tuple["ModelInput", Tensor]:
        """Returns the step of some sequences, given in order, and the indices of their tokens in this one."""
        device = self.hidden.device
        metadata, token_indices = self.metadata.select(seqs)
        tokens = upload(token_indices, device)
        selected = replace(self, hidden=self.hidden[tokens], cos_sin=self.cos_sin[:, tokens], metadata=metadata)
        if self.conditioning is not None:
            assert self.conditioning_rows is not None
            kept, rows = np.unique(self.conditioning_rows[token_indices], return_inverse=True)
            selected = replace(selected, conditioning=self.conditioning[upload(kept, device)], conditioning_rows=rows)
        if self.contexts:
            index = upload(seqs, device)
            selected = replace(selected, contexts=tuple(context[index] for context in self.contexts))
        if self.adapter_scales is not None:
            selected = replace(selected, adapter_scales=self.adapter_scales[seqs])
        return selected, tokens
