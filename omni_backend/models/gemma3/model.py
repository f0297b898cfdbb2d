"""Gemma 3's language model.

Each block has an RMS norm before and after its attention, and before and after its MLP. Most blocks use sliding window
attention. Those blocks and the ones with full attention have different RoPE frequencies.
"""

from typing import Any

import torch
from torch import Tensor, nn

from omni_backend.attention.metadata import Ints
from omni_backend.errors import StartError
from omni_backend.layers.attention import Attention
from omni_backend.layers.causal_lm import CausalLM, load_embedding_and_head
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.layers.mlp import GatedMLP, read_mlp
from omni_backend.layers.norm import RMSNorm, zero_centered_norm, zero_centered_qk_norm
from omni_backend.layers.rotary import RotaryEmbedding
from omni_backend.loading.text_config import activation_named, max_model_len, rotary_embedding
from omni_backend.ops.device import Placement

# A step's `cos_sin` holds one RoPE table for each layer type, concatenated along the last axis in this order.
LAYER_TYPES = ("full_attention", "sliding_attention")
PUBLISHED_HEAD = "language_model.lm_head"  # This is the LM head's name in a published checkpoint with an image encoder.


def rms_norm(loader: LayerLoader, name: str, config: Any) -> RMSNorm:
    return zero_centered_norm(loader, name, config.hidden_size, config.rms_norm_eps)


class Gemma3Attention(nn.Module):
    def __init__(self, loader: LayerLoader, config: Any, layer_type: str) -> None:
        super().__init__()
        head_dim = config.head_dim
        q_size = config.num_attention_heads * head_dim
        kv_size = config.num_key_value_heads * head_dim
        bias = config.attention_bias
        self.qkv_proj = QKVParallelLinear(
            loader,
            q=loader.linear("q_proj", q_size, config.hidden_size, bias),
            k=loader.linear("k_proj", kv_size, config.hidden_size, bias),
            v=loader.linear("v_proj", kv_size, config.hidden_size, bias),
            head_dim=head_dim,
        )
        # The config has Gemma 2's attn_logit_softcapping, but transformers does not apply it to Gemma 3.
        self.attn = Attention(
            loader,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            qk_norm=zero_centered_qk_norm(loader, head_dim, config.rms_norm_eps),
            window=config.sliding_window if layer_type == "sliding_attention" else None,
            scale=config.query_pre_attn_scalar**-0.5,
        )
        self.o_proj = RowParallelLinear(loader, loader.linear("o_proj", config.hidden_size, q_size, bias))
        pairs = head_dim // 2
        first_pair = LAYER_TYPES.index(layer_type) * pairs
        self._rope_slice = slice(first_pair, first_pair + pairs)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden, batch.tokens)
        attended = self.attn(qkv, batch.cos_sin[:, :, self._rope_slice], batch)
        return self.o_proj(attended, batch.tokens)


class Gemma3DecoderLayer(nn.Module):
    def __init__(self, loader: LayerLoader, config: Any, layer_type: str) -> None:
        super().__init__()
        self.input_layernorm = rms_norm(loader, "input_layernorm", config)
        self.self_attn = Gemma3Attention(loader.at("self_attn"), config, layer_type)
        self.post_attention_layernorm = rms_norm(loader, "post_attention_layernorm", config)
        self.pre_feedforward_layernorm = rms_norm(loader, "pre_feedforward_layernorm", config)
        saved_mlp = read_mlp(loader.at("mlp"), config.hidden_size, config.intermediate_size)
        self.mlp = GatedMLP(loader, saved_mlp, activation_named(config.hidden_activation))
        self.post_feedforward_layernorm = rms_norm(loader, "post_feedforward_layernorm", config)

    def forward(self, hidden: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual, batch.tokens)
        hidden = self.self_attn(hidden, batch)
        hidden, _ = self.post_attention_layernorm(hidden, tokens=batch.tokens)

        hidden, residual = self.pre_feedforward_layernorm(hidden, residual, batch.tokens)
        hidden = self.mlp(hidden, batch.tokens)
        hidden, _ = self.post_feedforward_layernorm(hidden, tokens=batch.tokens)
        return hidden, residual


class Gemma3ForCausalLM(CausalLM):
    # This pattern matches the layers that a LoRA adapter may change.
    adaptable = r"layers\.\d+\.((self_attn|mlp)\.\w+_proj|\w+_layernorm|self_attn\.[qk]_norm)"

    def __init__(self, config: Any, weights: SavedTensors, placement: Placement, prefix: str, has_head: bool) -> None:
        if placement.dtype is torch.float16:
            raise StartError("dtype: Gemma 3's activations overflow in float16; use bfloat16 or float32")
        sizes = ModelConfig(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
        )
        super().__init__(sizes, placement)
        self.config = config
        self.max_model_len = max_model_len(config, "full_attention")
        tables = [rotary_embedding(config, config.head_dim, placement.device, layer_type=each) for each in LAYER_TYPES]
        self.rotary_emb = RotaryEmbedding.side_by_side(tables)
        self.cos_sin_pairs = self.rotary_emb.rotary_dim // 2
        # transformers rounds this factor to the model's dtype.
        self._embedding_scale = torch.tensor(config.hidden_size**0.5).to(placement.dtype).item()

        def make_layer(layer: LayerLoader, index: int) -> nn.Module:
            return Gemma3DecoderLayer(layer, config, config.layer_types[index])

        root = self.loader(weights)
        loader = root.at(prefix)
        head_name = PUBLISHED_HEAD if root.has_linear(PUBLISHED_HEAD) else "lm_head"
        self.embed_tokens, self.lm_head = load_embedding_and_head(root, prefix, config, has_head, head_name)
        self.layers = self.make_blocks(loader.at("layers"), config.num_hidden_layers, make_layer)
        self.norm = rms_norm(loader.for_first_rank(), "norm", config) if has_head else None

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(tokens) * self._embedding_scale

    def cos_sin(self, positions: Ints) -> Tensor:
        return self.rotary_emb(positions)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = None
        for layer in self.layers.selected(batch):
            hidden, residual = layer(hidden, residual, batch)
        return self.kernels.ops.add(hidden, residual)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        assert self.norm is not None and self.lm_head is not None
        hidden, _ = self.norm(hidden)
        return self.lm_head(hidden, soft_cap=self.config.final_logit_softcapping)
