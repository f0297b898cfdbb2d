"""Llama. The other models in this folder subclass it, and override the few layers in which they differ."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from omni_backend.attention.metadata import Ints
from omni_backend.layers.attention import Attention
from omni_backend.layers.causal_lm import CausalLM, Embedding, LMHead, load_embedding_and_head
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear, TokenwiseLayer
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.layers.mlp import GatedMLP, read_mlp
from omni_backend.layers.norm import QKNorm, RMSNorm
from omni_backend.layers.rotary import RotaryEmbedding
from omni_backend.layers.saved import SavedLinear
from omni_backend.loading.text_config import activation_named, max_model_len, rotary_embedding
from omni_backend.ops.device import Placement

MakeNorm = Callable[[LayerLoader, str], RMSNorm]  # builds the norm with this name


def read_qkv(loader: LayerLoader, sizes: ModelConfig, bias: bool) -> list[SavedLinear]:
    """Reads the query, key and value projections from the checkpoint, in that order."""
    heads = {"q_proj": sizes.heads, "k_proj": sizes.kv_heads, "v_proj": sizes.kv_heads}
    return [loader.linear(name, count * sizes.head_dim, sizes.hidden_size, bias) for name, count in heads.items()]


class LlamaAttention(nn.Module):
    def __init__(
        self,
        loader: LayerLoader,
        sizes: ModelConfig,
        qkv: list[SavedLinear],
        *,
        o_bias: bool = False,
        qk_norm: QKNorm | None = None,
        window: int | None = None,
        rotary_dim: int | None = None,
    ) -> None:
        super().__init__()
        q, k, v = qkv
        self.qkv_proj = QKVParallelLinear(loader, q, k, v, sizes.head_dim)
        self.attn = Attention(
            loader,
            heads=sizes.heads,
            kv_heads=sizes.kv_heads,
            head_dim=sizes.head_dim,
            rotary_dim=rotary_dim,
            qk_norm=qk_norm,
            window=window,
        )
        self.o_proj = RowParallelLinear(loader, loader.linear("o_proj", sizes.hidden_size, q.outputs, o_bias))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden, batch.tokens)
        attended = self.attn(qkv, batch.cos_sin, batch)
        return self.o_proj(attended, batch.tokens)


class LlamaDecoderLayer(nn.Module):
    def __init__(self, loader: LayerLoader, make_norm: MakeNorm, self_attn: nn.Module, mlp: TokenwiseLayer) -> None:
        super().__init__()
        self.input_layernorm = make_norm(loader, "input_layernorm")
        self.self_attn = self_attn
        self.post_attention_layernorm = make_norm(loader, "post_attention_layernorm")
        self.mlp = mlp

    def forward(self, hidden: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual, batch.tokens)
        hidden = self.self_attn(hidden, batch)
        hidden, residual = self.post_attention_layernorm(hidden, residual, batch.tokens)
        hidden = self.mlp(hidden, batch.tokens)
        return hidden, residual


class LlamaForCausalLM(CausalLM):
    # This pattern matches the layers that a LoRA adapter may change.
    adaptable = r"layers\.\d+\.((self_attn|mlp)\.\w+_proj|\w+_layernorm|self_attn\.[qk]_norm)"

    def __init__(self, config: Any, weights: SavedTensors, placement: Placement, prefix: str, has_head: bool) -> None:
        super().__init__(self.sizes(config), placement)
        self.config = config
        self.max_model_len = max_model_len(config)
        self.rotary_emb = self.make_rotary()
        self.cos_sin_pairs = self.rotary_emb.rotary_dim // 2
        root = self.loader(weights)
        loader = root.at(prefix)
        self.embed_tokens, self.lm_head = self.make_embedding_and_head(root, prefix, has_head)
        self.layers = self.make_blocks(loader.at("layers"), config.num_hidden_layers, self.make_layer)
        self.norm = self.make_norm(loader.for_first_rank(), "norm") if has_head else None

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(tokens)

    def cos_sin(self, positions: Ints) -> Tensor:
        return self.rotary_emb(positions)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = None
        for layer in self.layers.selected(batch):
            hidden, residual = layer(hidden, residual, batch)
        return self.kernels.ops.add(hidden, residual)

    def final_norm(self, hidden: Tensor) -> Tensor:
        assert self.norm is not None
        normed, _ = self.norm(hidden)
        return normed

    def compute_logits(self, hidden: Tensor) -> Tensor:
        assert self.lm_head is not None
        return self.lm_head(self.final_norm(hidden))

    # A subclass overrides the methods below where its architecture differs from Llama's.

    @classmethod
    def sizes(cls, config: Any) -> ModelConfig:
        """Extracts from transformers' config the sizes that memory planning and sharding need."""
        return ModelConfig(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        )

    def make_embedding_and_head(
        self, root: LayerLoader, prefix: str, has_head: bool
    ) -> tuple[Embedding, LMHead | None]:
        return load_embedding_and_head(root, prefix, self.config, has_head)

    def make_rotary(self) -> RotaryEmbedding:
        return rotary_embedding(self.config, self.model_config.head_dim, self.placement.device)

    def make_norm(self, loader: LayerLoader, name: str) -> RMSNorm:
        return rms_norm(loader, name, self.config)

    def make_layer(self, loader: LayerLoader, index: int) -> nn.Module:
        self_attn = self.make_attention(loader.at("self_attn"), index)
        return LlamaDecoderLayer(loader, self.make_norm, self_attn, self.make_mlp(loader, index))

    def make_attention(self, loader: LayerLoader, index: int) -> nn.Module:
        bias = self.config.attention_bias
        return LlamaAttention(loader, self.model_config, read_qkv(loader, self.model_config, bias), o_bias=bias)

    def make_mlp(self, layer: LayerLoader, index: int) -> TokenwiseLayer:
        """Builds the MLP. `layer` is the decoder layer's loader, since the MLP's name differs between architectures."""
        return gated_mlp(layer.at("mlp"), self.config, bias=self.config.mlp_bias)


def rms_norm(loader: LayerLoader, name: str, config: Any) -> RMSNorm:
    return RMSNorm(loader, loader.vector(name, config.hidden_size), eps=config.rms_norm_eps)


def gated_mlp(loader: LayerLoader, config: Any, bias: bool = False) -> GatedMLP:
    saved = read_mlp(loader, config.hidden_size, config.intermediate_size, bias=bias)
    return GatedMLP(loader, saved, activation_named(config.hidden_act))
