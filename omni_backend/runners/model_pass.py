"""Runs one rank's shard of a model eagerly: turns a `ModelInput` into a `ForwardBatch`, and calls `forward`."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from omni_backend.attention.metadata import Ints
from omni_backend.layers.attention import KeysStored
from omni_backend.layers.forward_batch import Conditioning, Context, ForwardBatch
from omni_backend.layers.model import Model
from omni_backend.layers.token_mapping import HostTokens, equal_runs
from omni_backend.ops.device import upload
from omni_backend.ops.modulation import TokenRows
from omni_backend.runners.adapter_manager import AdapterManager
from omni_backend.runners.model_input import ModelInput


class ModelPass:
    """Splits a pass into `prepare`, which does the host's work, and `forward`, which a graph can capture."""

    def __init__(self, model: Model, adapters: AdapterManager) -> None:
        self.model = model
        self.adapters = adapters
        self._device = model.placement.device

    def layers_of(self, step: ModelInput) -> range:
        """Returns those of the step's blocks that this rank has."""
        own_layers = self.model.own_layers
        if step.layers is None:
            return own_layers
        return range(max(step.layers.start, own_layers.start), min(step.layers.stop, own_layers.stop))

    def host_tokens(self, step: ModelInput) -> HostTokens:
        metadata = step.metadata
        return HostTokens(metadata.second_branch, self.adapters.of_tokens(metadata, step.adapter_scales))

    def prepare(self, step: ModelInput) -> ForwardBatch:
        """Plans the step, and uploads what the layers need to know of it. `forward` then uploads nothing."""
        num_tokens = len(step.metadata.kv_lens)
        layers = self.layers_of(step)
        attention = self.model.kernels.attention(step.cache, step.metadata) if step.cache else None
        host = self.host_tokens(step)
        own_indices = self.model.ranks.own_token_indices(num_tokens)  # None without sequence parallelism
        all_tokens = host.upload(self._device, attention.slots if attention else None)
        last_cache_layer = layers[-1] - self.model.own_layers.start if step.keys_only else None
        batch = ForwardBatch(
            layers=layers,
            num_tokens=num_tokens,
            cos_sin=step.cos_sin,
            tokens=all_tokens if own_indices is None else host.select(own_indices).upload(self._device),
            all_tokens=all_tokens,
            attention=attention,
            last_cache_layer=last_cache_layer,
        )
        if attention:
            return batch
        return self._with_diffusion_inputs(batch, step, host, slice(None) if own_indices is None else own_indices)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        ranks = self.model.ranks
        try:
            output = self.model(ranks.own_tokens(hidden), batch)
        except KeysStored:
            return hidden
        return ranks.all_tokens(output, len(hidden))

    def _with_diffusion_inputs(
        self, batch: ForwardBatch, step: ModelInput, host: HostTokens, own_indices: slice | Ints
    ) -> ForwardBatch:
        """Adds what a model without a KV cache needs: sequence lengths, conditioning, and cross-attention contexts."""
        metadata = step.metadata
        seq_of_token = np.arange(len(metadata.counts)).repeat(metadata.counts)
        contexts = []
        for context in step.contexts:
            # A context's token has the adapter of its sequence's first token.
            first_token_of_seq = metadata.first_tokens.repeat(context.shape[1])
            tokens = HostTokens(None, host.select(first_token_of_seq).adapters).upload(self._device)
            contexts.append(Context(context.flatten(0, 1), tokens))
        return replace(
            batch,
            seq_lens=metadata.counts.tolist(),
            seq_runs=_numbered_runs(seq_of_token[own_indices]),
            conditioning=self._conditioning(step, host, own_indices),
            contexts=contexts,
        )

    def _conditioning(self, step: ModelInput, host: HostTokens, own_indices: slice | Ints) -> Conditioning | None:
        if step.conditioning is None:
            return None
        assert step.conditioning_rows is not None
        _, first_token_of_row = np.unique(step.conditioning_rows, return_index=True)
        rows = step.conditioning_rows[own_indices]
        return Conditioning(
            values=step.conditioning,
            rows=host.select(first_token_of_row).upload(self._device),
            of_tokens=TokenRows(_numbered_runs(rows), upload(rows, self._device)),
        )


def _numbered_runs(numbers: Ints) -> list[tuple[slice, int]]:
    """Returns each run of equal numbers as its slice and its number."""
    return [(run, int(numbers[run.start])) for run in equal_runs(numbers)]
