"""gpt-oss, a mixture-of-experts language model.

Its experts have biases, its attention heads have learned sinks, and every other block uses sliding window attention.
"""

from typing import Any

from torch import Tensor, nn

from omni_backend.attention.metadata import Ints
from omni_backend.layers.attention import Attention
from omni_backend.layers.causal_lm import CausalLM, load_embedding_and_head
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.layers.moe import FusedMoE
from omni_backend.layers.norm import RMSNorm
from omni_backend.loading.text_config import max_model_len, rotary_embedding
from omni_backend.models.gpt_oss.experts import SavedExperts
from omni_backend.ops.device import Placement
from omni_backend.ops.plain import ClampedSwiGLU


def rms_norm(loader: LayerLoader, name: str, config: Any) -> RMSNorm:
    return RMSNorm(loader, loader.vector(name, config.hidden_size), eps=config.rms_norm_eps)


class GptOssAttention(nn.Module):
    def __init__(self, loader: LayerLoader, config: Any, layer_type: str) -> None:
        super().__init__()
        q_size = config.num_attention_heads * config.head_dim
        kv_size = config.num_key_value_heads * config.head_dim
        bias = config.attention_bias
        self.qkv_proj = QKVParallelLinear(
            loader,
            q=loader.linear("q_proj", q_size, config.hidden_size, bias),
            k=loader.linear("k_proj", kv_size, config.hidden_size, bias),
            v=loader.linear("v_proj", kv_size, config.hidden_size, bias),
            head_dim=config.head_dim,
        )
        self.attn = Attention(
            loader,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            window=config.sliding_window if layer_type == "sliding_attention" else None,
            sinks=loader.tensor("sinks", config.num_attention_heads),
        )
        self.o_proj = RowParallelLinear(loader, loader.linear("o_proj", config.hidden_size, q_size, bias))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden, batch.tokens)
        attended = self.attn(qkv, batch.cos_sin, batch)
        return self.o_proj(attended, batch.tokens)


class GptOssDecoderLayer(nn.Module):
    def __init__(self, loader: LayerLoader, config: Any, layer_type: str) -> None:
        super().__init__()
        self.input_layernorm = rms_norm(loader, "input_layernorm", config)
        self.self_attn = GptOssAttention(loader.at("self_attn"), config, layer_type)
        self.post_attention_layernorm = rms_norm(loader, "post_attention_layernorm", config)
        self.mlp = FusedMoE(
            loader,
            router=loader.linear("mlp.router", config.num_local_experts, config.hidden_size, bias=True),
            experts=SavedExperts(loader.at("mlp.experts"), config),
            top_k=config.num_experts_per_tok,
            renormalize=True,
            activation=ClampedSwiGLU(config.swiglu_alpha, config.swiglu_limit),
        )

    def forward(self, hidden: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual, batch.tokens)
        hidden = self.self_attn(hidden, batch)
        hidden, residual = self.post_attention_layernorm(hidden, residual, batch.tokens)
        hidden = self.mlp(hidden, batch.tokens)
        return hidden, residual


class GptOssForCausalLM(CausalLM):
    # This pattern matches the layers that a LoRA adapter may change.
    adaptable = r"layers\.\d+\.(self_attn\.\w+_proj|\w+_layernorm)"

    def __init__(self, config: Any, weights: SavedTensors, placement: Placement, prefix: str, has_head: bool) -> None:
        sizes = ModelConfig(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            intermediate_size=0,  # The model has no dense MLP.
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            experts=config.num_local_experts,
            top_k=config.num_experts_per_tok,
            expert_size=config.intermediate_size,
        )
        super().__init__(sizes, placement)
        self.config = config
        self.max_model_len = max_model_len(config)
        self.rotary_emb = rotary_embedding(config, config.head_dim, placement.device)

        def make_layer(layer: LayerLoader, index: int) -> nn.Module:
            return GptOssDecoderLayer(layer, config, config.layer_types[index])

        root = self.loader(weights)
        loader = root.at(prefix)
        self.embed_tokens, self.lm_head = load_embedding_and_head(root, prefix, config, has_head)
        self.layers = self.make_blocks(loader.at("layers"), config.num_hidden_layers, make_layer)
        self.norm = rms_norm(loader.for_first_rank(), "norm", config) if has_head else None

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embed_tokens(tokens)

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
        return self.lm_head(hidden)
