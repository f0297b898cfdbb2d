"""Whisper's encoder, which turns a window of 30 s into the hidden states that the decoder attends to."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.attention.metadata import AttentionMetadata, KVMode, SeqMetadata
from omni_backend.errors import StartError, shown
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.kernel_uses import AttentionUse
from omni_backend.layers.layer_norm import LayerNorm
from omni_backend.layers.linear import ReplicatedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GeluMLP
from omni_backend.layers.model import Model
from omni_backend.layers.saved import SavedLinear, SavedWeight
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights
from omni_backend.media.audio import Samples
from omni_backend.models.whisper.features import LogMel
from omni_backend.ops.device import Placement
from omni_backend.ops.graph import GraphPool
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.sharing.origin import derive, origin_of

LAYER_NORM_EPS = 1e-5
TAPS = 3  # of both convolutions


class ConvGelu(nn.Module):
    """Computes a convolution over time as a matrix product, and then GELU. Its weights are never quantized."""

    def __init__(self, loader: LayerLoader, *, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        weight = loader.tensor("weight", outputs, inputs, TAPS)
        saved = SavedLinear.unread(
            layer=loader.prefix,
            shape=(outputs, TAPS * inputs),
            origin=derive(origin_of(weight), "by tap"),
            read=lambda: SavedWeight(weight.transpose(1, 2).flatten(1)),
            bias=loader.tensor("bias", outputs),
        )
        unquantized = replace(loader, placement=replace(loader.placement, quantization=None))
        self.linear = ReplicatedLinear(unquantized, saved)
        self._stride = stride
        self._kernels = loader.kernels

    def forward(self, x: Tensor) -> Tensor:
        """Takes and returns [windows, frames, channels]."""
        windows, _, channels = x.shape
        padded = F.pad(x, (0, 0, 1, 1)).flatten(1)
        taps = padded.unfold(1, TAPS * channels, self._stride * channels).flatten(0, 1)
        return self._kernels.ops.gelu_(self.linear(taps), exact=True).unflatten(0, (windows, -1))


class WhisperEncoderAttention(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig) -> None:
        super().__init__()
        width = sizes.hidden_size
        q = loader.linear("q_proj", width, width, bias=True)
        k = loader.linear("k_proj", width, width)
        v = loader.linear("v_proj", width, width, bias=True)
        self.qkv_proj = ReplicatedLinear(loader, q, k, v)
        self.out_proj = ReplicatedLinear(loader, loader.linear("out_proj", width, width, bias=True))
        self._heads = sizes.heads
        self._kernels = loader.kernels
        loader.kernels.uses.joint_attentions.add(AttentionUse(sizes.heads, sizes.heads, sizes.head_dim))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        q, k, v = self.qkv_proj(hidden).unflatten(1, (3, self._heads, -1)).unbind(1)
        attended = self._kernels.ops.joint_attention(q, k, v, batch.seq_lens)
        return self.out_proj(attended.flatten(1))


class WhisperEncoderLayer(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig) -> None:
        super().__init__()
        width = sizes.hidden_size
        self.self_attn_layer_norm = LayerNorm(loader.at("self_attn_layer_norm"), width, LAYER_NORM_EPS)
        self.self_attn = WhisperEncoderAttention(loader.at("self_attn"), sizes)
        self.final_layer_norm = LayerNorm(loader.at("final_layer_norm"), width, LAYER_NORM_EPS)
        up = loader.linear("fc1", sizes.intermediate_size, width, bias=True)
        down = loader.linear("fc2", width, sizes.intermediate_size, bias=True)
        self.mlp = GeluMLP(loader, up, down, exact=True)

    def forward(self, hidden: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        hidden, residual = self.self_attn_layer_norm(hidden, residual)
        hidden = self.self_attn(hidden, batch)
        hidden, residual = self.final_layer_norm(hidden, residual)
        return self.mlp(hidden), residual


class WhisperEncoder(Model):
    positions: Tensor

    def __init__(self, config: Any, weights: Weights, placement: Placement) -> None:
        if config.activation_function != "gelu":
            raise StartError(f"model: its activation_function is {shown(config.activation_function)}, and not gelu")
        width = config.d_model
        sizes = ModelConfig(
            num_layers=config.encoder_layers,
            hidden_size=width,
            intermediate_size=config.encoder_ffn_dim,
            heads=config.encoder_attention_heads,
            kv_heads=config.encoder_attention_heads,
            head_dim=width // config.encoder_attention_heads,
        )
        super().__init__(sizes, placement)
        loader = self.loader(weights, "model.encoder")
        self.conv1 = ConvGelu(loader.at("conv1"), inputs=config.num_mel_bins, outputs=width, stride=1)
        self.conv2 = ConvGelu(loader.at("conv2"), inputs=width, outputs=width, stride=2)
        positions = loader.tensor("embed_positions.weight", config.max_source_positions, width)
        self.register_buffer("positions", loader.place(positions))
        self.layers = self.make_blocks(loader.at("layers"), sizes.num_layers, self.make_layer)
        self.layer_norm = LayerNorm(loader.at("layer_norm"), width, LAYER_NORM_EPS)

    def make_layer(self, loader: LayerLoader, index: int) -> nn.Module:
        return WhisperEncoderLayer(loader, self.model_config)

    def embed(self, log_mel: Tensor) -> Tensor:
        """Takes [windows, frames, mel bins], and returns the windows' tokens one after another."""
        hidden = self.conv2(self.conv1(log_mel.to(self.placement.dtype)))
        return hidden.add_(self.positions).flatten(0, 1)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = None
        for layer in self.layers.selected(batch):
            hidden, residual = layer(hidden, residual, batch)
        normed, _ = self.layer_norm(hidden, residual)
        return normed


class _Graph(NamedTuple):
    hidden: Tensor  # the static input
    replay: Callable[[], Tensor]


class WindowEncoder:
    """Runs the encoder on windows of samples. It is never split over ranks."""

    def __init__(self, checkpoint: Checkpoint, config: Any, weights: Weights, placement: Placement) -> None:
        self._placement = replace(placement, rank=None)
        self._log_mel = LogMel(checkpoint, placement.device)
        self._model = WhisperEncoder(config, weights, self._placement)
        self._eager = ModelRunner(self._model).eager  # The runner itself would capture graphs while the stage serves.
        self._graph: _Graph | None = None
        self.kernels = self._model.kernels
        self.window_samples = self._log_mel.window_samples
        self.weight_bytes = self._model.weight_bytes + self._model.positions.nbytes

    def workspace_bytes(self, windows: int) -> int:
        """Estimates the memory that `encode` needs for so many windows, with its result."""
        sizes = self._model.model_config
        channels = 2 * sizes.intermediate_size + 6 * sizes.hidden_size
        return windows * len(self._model.positions) * channels * self._placement.dtype.itemsize

    @torch.inference_mode()
    def capture(self) -> None:
        """Captures the blocks as a graph for one window, which has more tokens than the model runner's graphs take."""
        placement = self._placement
        native = self.kernels.ops.native
        if placement.eager or placement.offloads or not (native or placement.uses_graphs):
            return
        pool = native.graph_pool() if native else GraphPool(placement)
        step = self._step(torch.zeros_like(self._model.positions))
        replay = pool.capture(partial(self._eager.forward, step.hidden, self._eager.prepare(step)))
        self._graph = _Graph(step.hidden, replay) if replay else None

    @torch.inference_mode()
    def encode(self, windows: Sequence[Samples]) -> Tensor:
        """Returns the hidden states after the last norm, as [windows, tokens, width]."""
        if len(windows) > 1 and self._placement.device.type == "cpu":  # only one window's states fit in the caches
            return torch.cat([self.encode([window]) for window in windows])
        hidden = self._model.embed(self._log_mel(windows))
        # Several windows need no graph, since a GPU computes them for longer than their launches take.
        if self._graph and len(windows) == 1:
            self._graph.hidden.copy_(hidden)
            return self._graph.replay().clone()[None]
        return self._eager.forward(hidden, self._eager.prepare(self._step(hidden))).unflatten(0, (len(windows), -1))

    def _step(self, hidden: Tensor) -> ModelInput:
        tokens = len(self._model.positions)
        window = SeqMetadata(pages=(), context=0, kv_lens=np.full(tokens, tokens))
        metadata = AttentionMetadata.of(KVMode.UNCACHED, [window] * (len(hidden) // tokens))
        no_rope = hidden.new_empty((2, len(hidden), 0), dtype=torch.float32)
        return ModelInput(hidden, no_rope, metadata)
