"""HunyuanImage-3's transformer, a mixture of experts with a shared expert.

The prompt stage and the denoising stage run the same blocks.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from omni_backend.errors import StartError
from omni_backend.layers.attention import Attention
from omni_backend.layers.causal_lm import Embedding, LMHead
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GatedMLP, SavedMLP
from omni_backend.layers.model import Model
from omni_backend.layers.moe import FusedMoE
from omni_backend.layers.norm import QKNorm, RMSNorm
from omni_backend.layers.saved import SavedLinear
from omni_backend.layers.token_mapping import TokenMapping
from omni_backend.loading.modules import load_module
from omni_backend.loading.weights import Weights
from omni_backend.models.hunyuan_image3.patches import Patches
from omni_backend.models.hunyuan_image3.rope import rope_angles
from omni_backend.models.hunyuan_image3.settings import Settings
from omni_backend.models.hunyuan_image3.vae import Decoder
from omni_backend.models.hunyuan_image3.vision import Vision
from omni_backend.ops.device import Placement, upload

# This pattern matches the layers that a LoRA adapter may change.
ADAPTABLE = r"model\.layers\.\d+\.(self_attn\.(qkv|o)_proj|mlp\.shared_mlp\.\w+_proj)"


class HunyuanAttention(nn.Module):
    def __init__(self, loader: LayerLoader, sizes: ModelConfig, eps: float) -> None:
        super().__init__()
        q, k, v = _read_qkv(loader, sizes)
        self.qkv_proj = QKVParallelLinear(loader, q, k, v, sizes.head_dim)
        q_norm = loader.vector("query_layernorm", sizes.head_dim)
        k_norm = loader.vector("key_layernorm", sizes.head_dim)
        qk_norm = QKNorm(loader, (q_norm, k_norm), eps=eps, after_rope=True)
        self.attn = Attention(
            loader, heads=sizes.heads, kv_heads=sizes.kv_heads, head_dim=sizes.head_dim, qk_norm=qk_norm
        )
        self.o_proj = RowParallelLinear(loader, loader.linear("o_proj", sizes.hidden_size, q.outputs))

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden, batch.tokens)
        attended = self.attn(qkv, batch.cos_sin, batch)
        return self.o_proj(attended, batch.tokens)


class HunyuanMoE(nn.Module):
    """A mixture of experts with a shared expert, which runs for every token."""

    def __init__(self, loader: LayerLoader, sizes: ModelConfig, *, num_experts: int, top_k: int, size: int) -> None:
        """`size` is the intermediate size of each expert."""
        super().__init__()
        self.shared_mlp = GatedMLP(loader, _read_mlp(loader.at("shared_mlp"), sizes.hidden_size, size))
        self.experts = FusedMoE(
            loader,
            router=loader.linear("gate.wg", num_experts, sizes.hidden_size),
            experts=[_read_mlp(loader.at(f"experts.{index}"), sizes.hidden_size, size) for index in range(num_experts)],
            top_k=top_k,
            renormalize=True,
        )
        self._kernels = loader.kernels

    def forward(self, hidden: Tensor, tokens: TokenMapping) -> Tensor:
        # `compute` returns this rank's partial sum. The two are added first, so one all-reduce serves both.
        shared = self.shared_mlp.compute(hidden, tokens)
        routed = self.experts.compute(hidden, tokens)
        return self.experts.reduce(self._kernels.ops.add(shared, routed))


class HunyuanDecoderLayer(nn.Module):
    def __init__(self, loader: LayerLoader, config: Mapping[str, Any], sizes: ModelConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = _rms_norm(loader, "input_layernorm", config)
        self.self_attn = HunyuanAttention(loader.at("self_attn"), sizes, config["rms_norm_eps"])
        self.post_attention_layernorm = _rms_norm(loader, "post_attention_layernorm", config)
        self.mlp = HunyuanMoE(
            loader.at("mlp"),
            sizes,
            num_experts=_by_layer(config, "num_experts")[index],
            top_k=_by_layer(config, "moe_topk")[index],
            size=_expert_sizes(config)[index],
        )

    def forward(self, hidden: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual, batch.tokens)
        hidden = self.self_attn(hidden, batch)
        hidden, residual = self.post_attention_layernorm(hidden, residual, batch.tokens)
        hidden = self.mlp(hidden, batch.tokens)
        return hidden, residual


class HunyuanModel(Model):
    """Holds the blocks. Each stage has a subclass, which adds the input and output layers that the stage needs."""

    def __init__(self, settings: Settings, weights: Weights, placement: Placement) -> None:
        config = settings.model
        sizes = _sizes(config)
        super().__init__(sizes, placement)
        self._rope_theta = config["rope_theta"]

        def make_layer(loader: LayerLoader, index: int) -> nn.Module:
            return HunyuanDecoderLayer(loader, config, sizes, index)

        self.layers = self.make_blocks(self.loader(weights, "model.layers"), sizes.num_layers, make_layer)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = None
        for layer in self.layers.selected(batch):
            hidden, residual = layer(hidden, residual, batch)
        return self.kernels.ops.add(hidden, residual)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """Turns each token's row and column into RoPE's cosines and sines, as [2, tokens, pairs]."""
        angles = rope_angles(positions, self.model_config.head_dim, self._rope_theta)
        return upload(torch.stack([angles.cos(), angles.sin()]), self.placement.device)


class HunyuanTextModel(HunyuanModel):
    """Prefills the prompt and its reference images, and generates text."""

    def __init__(self, settings: Settings, weights: Weights, placement: Placement) -> None:
        super().__init__(settings, weights, placement)
        loader = self.loader(weights).for_first_rank()
        vocab_size = settings.model["vocab_size"]
        self.wte = Embedding(loader, loader.tensor("model.wte.weight", vocab_size, settings.hidden_size))
        self.patches = load_module(weights, loader.placement, lambda: Patches(settings, denoises=False))
        self.vision = load_module(weights, loader.placement, lambda: Vision(settings))
        self.ln_f = _rms_norm(loader, "model.ln_f", settings.model)
        self.lm_head = LMHead.load(loader, "lm_head", vocab_size, settings.hidden_size)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        normed, _ = self.ln_f(hidden)
        return self.lm_head(normed)


class HunyuanImageModel(HunyuanModel):
    """Denoises latents, and decodes them."""

    def __init__(self, settings: Settings, weights: Weights, placement: Placement) -> None:
        super().__init__(settings, weights, placement)
        first_rank = self.loader(weights).for_first_rank().placement
        self.patches = load_module(weights, first_rank, lambda: Patches(settings, denoises=True))
        self.vae_decoder = load_module(weights, first_rank, lambda: Decoder(settings.vae), "vae.decoder.")


def _sizes(config: Mapping[str, Any]) -> ModelConfig:
    if min(_by_layer(config, "moe_topk")) < 2:
        raise StartError("model: HunyuanImage-3 is not served with a moe_topk below 2")
    heads = config["num_attention_heads"]
    return ModelConfig(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("attention_head_dim") or config["hidden_size"] // heads,
        # The layer with the fewest experts limits the size of expert parallelism.
        experts=min(_by_layer(config, "num_experts")),
        top_k=max(_by_layer(config, "moe_topk")),
        expert_size=max(_expert_sizes(config)),
    )


def _by_layer(config: Mapping[str, Any], name: str) -> list[int]:
    """Returns a setting's value for each layer. The config has either such a list, or one number for all layers."""
    value = config[name]
    return value if isinstance(value, list) else [value] * config["num_hidden_layers"]


def _expert_sizes(config: Mapping[str, Any]) -> list[int]:
    return _by_layer(config, "moe_intermediate_size" if config.get("moe_intermediate_size") else "intermediate_size")


def _rms_norm(loader: LayerLoader, name: str, config: Mapping[str, Any]) -> RMSNorm:
    return RMSNorm(loader, loader.vector(name, config["hidden_size"]), eps=config["rms_norm_eps"])


def _read_qkv(loader: LayerLoader, sizes: ModelConfig) -> list[SavedLinear]:
    """Splits the checkpoint's fused QKV projection into the query, key and value projections.

    Its outputs are grouped by KV head. Each group holds its query heads, then one key head, then one value head.
    """
    saved = loader.linear("qkv_proj", (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim, sizes.hidden_size)
    outputs = torch.arange(saved.outputs).view(sizes.kv_heads, -1, sizes.head_dim)
    parts = outputs.split([sizes.heads // sizes.kv_heads, 1, 1], dim=1)
    return [saved.select_outputs(part.flatten()) for part in parts]


def _read_mlp(loader: LayerLoader, hidden_size: int, inner_size: int) -> SavedMLP:
    fused = loader.linear("gate_and_up_proj", 2 * inner_size, hidden_size)
    up, gate = fused.split_outputs(inner_size, inner_size)  # `up` comes first, despite the layer's name.
    return SavedMLP(gate, up, down=loader.linear("down_proj", hidden_size, inner_size))
