"""Runs an architecture that has no model of ours from transformers' own module, such as ModernBERT or Gemma 3."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from omni_backend.attention.metadata import Ints
from omni_backend.errors import StartError, shown
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.pretrained import load_pretrained
from omni_backend.models.embedding.modules import Modules
from omni_backend.models.embedding.pooling import check_one_label, pool
from omni_backend.models.embedding.transformer import Sequences, Transformer
from omni_backend.ops.device import Placement, upload

log = logging.getLogger(__name__)

# The sequences in one call have at least this share of the longest one's tokens.
MIN_FILL = 0.75
DEFAULT_MODEL_LEN = 8192  # for a config that gives no length, such as T5's
_ENCODERS_OF_T5 = {"t5": "T5EncoderModel", "mt5": "MT5EncoderModel", "umt5": "UMT5EncoderModel"}

# The check of padding. A token's hidden state may change by this share of its norm, through rounding.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_CHECKED_TOKENS = 12
_CHECKED_PADDING = 5

# For the estimate of a step's memory.
_ACTIVATIONS_PER_TOKEN = 32  # in units of hidden_size
_SCORE_BYTES = 12  # for each attention score: the product, its bias, and the softmax in float32


class LibraryTransformer(Transformer):
    """Calls the module once for each group of sequences of similar lengths, with padding and an attention mask."""

    def __init__(
        self, checkpoint: Checkpoint, config: Any, modules: Modules, placement: Placement, has_types: bool
    ) -> None:
        if placement.quantization or placement.offloads:
            setting = "quantization" if placement.quantization else "cpu_offload"
            raise StartError(f"{setting}: this model runs from transformers' own module, which does not support it")
        if modules.is_cross_encoder:
            check_one_label(config)
        module_class = _module_class(config, modules.is_cross_encoder)
        self._module = load_pretrained(module_class, checkpoint, "", placement.device, placement.dtype)
        self._module.config.use_cache = False
        self._config = config
        self._modules = modules
        self._placement = placement
        self._has_types = has_types
        # A decoder's classifier finds the last token by this id. Without one, it takes only one sequence in a call.
        self._pad_id = getattr(config, "pad_token_id", None)
        self._takes_batches = self._pad_id is not None or not modules.is_cross_encoder
        self._min_fill = MIN_FILL
        self.weight_bytes = weight_bytes(self._module)
        self.max_model_len = _max_model_len(self._module)
        if placement.device.type != "meta" and not self._ignores_padding():
            log.info("padding changes this model's output, so only texts of equal length will share a call")
            self._min_fill = 1.0

    def workspace_bytes(self, max_tokens: int, max_length: int) -> int:
        activation_bytes = _ACTIVATIONS_PER_TOKEN * self._config.hidden_size * self._placement.dtype.itemsize
        # torch's fused attention keeps only the mask, and not each head's scores.
        is_fused = self._module.config._attn_implementation == "sdpa"
        heads = 1 if is_fused else getattr(self._config, "num_attention_heads", 1)
        return int(max_tokens / MIN_FILL * (activation_bytes + heads * max_length * _SCORE_BYTES))

    def __call__(self, sequences: Sequences) -> Tensor:
        groups = list(self._groups(sequences.lengths))
        rows = torch.cat([self._run(sequences, group) for group in groups])
        return rows[upload(np.concatenate(groups).argsort(), rows.device)]

    def _groups(self, lengths: Ints) -> Iterator[Ints]:
        """Yields the indices of each call's sequences, with the longest first."""
        remaining = np.argsort(-lengths)
        while len(remaining):
            fits = lengths[remaining] >= self._min_fill * lengths[remaining[0]]
            count = fits.sum() if self._takes_batches else 1
            yield remaining[:count]
            remaining = remaining[count:]

    def _run(self, sequences: Sequences, group: Ints) -> Tensor:
        lengths = sequences.lengths[group]
        starts = (sequences.lengths.cumsum() - sequences.lengths)[group]
        positions = np.arange(lengths.max())
        mask = positions < lengths[:, None]
        tokens = np.where(mask, starts[:, None] + positions, 0)  # their indices among the packed tokens
        output = self._module(**self._inputs(sequences.ids[tokens], sequences.types[tokens], mask))
        if self._modules.is_cross_encoder:
            return output.logits.float()
        packed = output.last_hidden_state.flatten(0, 1)[upload(np.flatnonzero(mask), self._placement.device)]
        return pool(packed, lengths, sequences.skipped[group], self._modules.pooling)

    def _inputs(self, ids: Ints, types: Ints, mask: Any) -> dict[str, Tensor]:
        """Returns the module's arguments. The arrays are [sequences, positions], and `mask` is false for padding."""
        inputs = {"input_ids": np.where(mask, ids, self._pad_id or 0), "attention_mask": mask.astype(np.int64)}
        if self._has_types:
            inputs["token_type_ids"] = np.where(mask, types, 0)
        return {name: upload(values, self._placement.device) for name, values in inputs.items()}

    @torch.inference_mode()
    def _ignores_padding(self) -> bool:
        """Tells whether the mask hides the padding. It does not from a convolution over the tokens, for example."""
        ids = np.random.default_rng(0).integers(self._config.vocab_size, size=(1, _CHECKED_TOKENS + _CHECKED_PADDING))

        def hidden_states(length: int) -> Tensor:
            mask = np.arange(length)[None] < _CHECKED_TOKENS
            inputs = self._inputs(ids[:, :length], np.zeros_like(mask, np.int64), mask)
            return self._module.base_model(**inputs).last_hidden_state[0, :_CHECKED_TOKENS].float()

        alone = hidden_states(_CHECKED_TOKENS)
        padded = hidden_states(_CHECKED_TOKENS + _CHECKED_PADDING)
        allowed = _TOLERANCES[self._placement.dtype] * alone.norm(dim=1)
        return bool(((padded - alone).norm(dim=1) <= allowed).all())


def _module_class(config: Any, is_cross_encoder: bool) -> Any:
    """Returns the class that sentence-transformers would load."""
    if not is_cross_encoder and config.model_type in _ENCODERS_OF_T5:
        return getattr(transformers, _ENCODERS_OF_T5[config.model_type])
    classes: Any = transformers.MODEL_MAPPING
    if is_cross_encoder:
        classes = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    architecture = f"model: its architecture is {shown(config.model_type)}"
    if config.is_encoder_decoder or config.get_text_config() is not config:
        raise StartError(f"{architecture}, which has several parts, and an embedding model must be one text model")
    if type(config) not in classes:
        raise StartError(f"{architecture}, and transformers has no class of it for this task")
    return classes[type(config)]


def _max_model_len(module: Any) -> int:
    longest = getattr(module.config, "max_position_embeddings", -1)
    if longest <= 0:
        return DEFAULT_MODEL_LEN
    for name, layer in module.named_modules():
        if name.endswith("position_embeddings") and isinstance(layer, nn.Embedding) and layer.padding_idx is not None:
            return longest - layer.padding_idx - 1  # As in RoBERTa, the positions start after the padding token's id.
    return longest
