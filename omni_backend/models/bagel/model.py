"""BAGEL's transformer: a Qwen2 whose blocks have two sets of weights, called branches.

The tokens of VAE latents take the second branch, and all other tokens take the first. Both stages need both branches.
The prompt stage needs the second for the latents of input images. The denoising stage needs the first for the image
marks, which are the text tokens at the start and the end of an image.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen2Config

from omni_backend.errors import StartError, shown
from omni_backend.layers.attention import Attention
from omni_backend.layers.branches import Branches
from omni_backend.layers.causal_lm import Embedding, LMHead
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.model import Model
from omni_backend.layers.norm import QKNorm, RMSNorm
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.modules import load_module
from omni_backend.loading.text_config import rotary_embedding
from omni_backend.loading.weights import Weights
from omni_backend.models.bagel.vision import PATCH_VALUES, LatentEmbedding, VisionEncoder
from omni_backend.models.causal_lm.llama import LlamaForCausalLM, gated_mlp, rms_norm
from omni_backend.ops.device import Placement
from omni_backend.sharing.origin import select

PREFIX = "language_model.model"
# These are the suffixes of each branch's layer names: first for text, then for VAE latents.
BRANCHES = ("", "_moe_gen")
# This pattern matches the layers that a LoRA adapter may change.
ADAPTABLE = r"language_model\.model\.layers\.\d+\.(self_attn\.[qkvo]_proj(_moe_gen)?|mlp(_moe_gen)?\.\w+_proj)"
REQUIRED_SETTINGS = {"hidden_act": "silu", "rope_scaling": None, "rope_parameters": None, "use_sliding_window": False}


class BagelAttention(nn.Module):
    """Projects each token with its branch's weights, and then runs one attention over the tokens of both branches."""

    def __init__(self, loader: LayerLoader, sizes: ModelConfig, eps: float) -> None:
        super().__init__()
        head_dim = sizes.head_dim
        q_size = sizes.heads * head_dim
        kv_size = sizes.kv_heads * head_dim
        qkv_projs = []
        norm_weights = []
        o_projs = []
        for branch in BRANCHES:
            q = loader.linear(f"q_proj{branch}", q_size, sizes.hidden_size, bias=True)
            k = loader.linear(f"k_proj{branch}", kv_size, sizes.hidden_size, bias=True)
            v = loader.linear(f"v_proj{branch}", kv_size, sizes.hidden_size, bias=True)
            qkv_projs.append(QKVParallelLinear(loader, q, k, v, head_dim))
            q_norm = loader.vector(f"q_norm{branch}", head_dim)
            k_norm = loader.vector(f"k_norm{branch}", head_dim)
            norm_weights.append((q_norm, k_norm))
            o_projs.append(RowParallelLinear(loader, loader.linear(f"o_proj{branch}", sizes.hidden_size, q_size)))
        self.qkv_proj = Branches(*qkv_projs)
        qk_norm = QKNorm(loader, *norm_weights, eps=eps)
        self.attn = Attention(loader, heads=sizes.heads, kv_heads=sizes.kv_heads, head_dim=head_dim, qk_norm=qk_norm)
        self.o_proj = Branches(*o_projs)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        qkv = self.qkv_proj(hidden, batch.tokens)
        attended = self.attn(qkv, batch.cos_sin, batch)
        return self.o_proj(attended, batch.tokens)


class BagelDecoderLayer(nn.Module):
    """A decoder layer with two branches. `batch.tokens` tells its sublayers which branch each token takes."""

    def __init__(self, loader: LayerLoader, config: Any, sizes: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = _norm_with_branches(loader, "input_layernorm", config)
        self.self_attn = BagelAttention(loader.at("self_attn"), sizes, config.rms_norm_eps)
        self.post_attention_layernorm = _norm_with_branches(loader, "post_attention_layernorm", config)
        self.mlp = Branches(*[gated_mlp(loader.at(f"mlp{branch}"), config) for branch in BRANCHES])

    def forward(self, hidden: Tensor, residual: Tensor | None, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        hidden, residual = self.input_layernorm(hidden, residual, batch.tokens)
        hidden = self.self_attn(hidden, batch)
        hidden, residual = self.post_attention_layernorm(hidden, residual, batch.tokens)
        hidden = self.mlp(hidden, batch.tokens)
        return hidden, residual


class BagelModel(Model):
    """Holds the blocks, and the embedding of latents, which both stages need."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights, placement: Placement) -> None:
        config = _read_config(checkpoint)
        super().__init__(LlamaForCausalLM.sizes(config), placement)
        self.config = config
        self.rotary_emb = rotary_embedding(config, self.model_config.head_dim, placement.device)
        root = self.loader(weights)
        self.layers = self.make_blocks(root.at(f"{PREFIX}.layers"), config.num_hidden_layers, self._make_layer)
        first_rank_loader = root.for_first_rank()
        self.embed_latents = load_module(
            weights, first_rank_loader.placement, lambda: LatentEmbedding(weights, config.hidden_size)
        )

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        residual = None
        for layer in self.layers.selected(batch):
            hidden, residual = layer(hidden, residual, batch)
        return self.kernels.ops.add(hidden, residual)

    def cos_sin(self, positions: Tensor) -> Tensor:
        return self.rotary_emb(positions.numpy())

    def _make_layer(self, loader: LayerLoader, index: int) -> nn.Module:
        return BagelDecoderLayer(loader, self.config, self.model_config)


class BagelForText(BagelModel):
    """The prompt stage's model. It adds the token embedding, the vision encoder and the LM head."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights, placement: Placement) -> None:
        super().__init__(checkpoint, weights, placement)
        hidden_size = self.config.hidden_size
        first_rank_loader = self.loader(weights).for_first_rank()
        self.embed_tokens = Embedding(first_rank_loader, _token_embeddings(weights, self.config))
        self.vocab_size = len(self.embed_tokens.weight)
        self.vision_encoder = load_module(
            weights, first_rank_loader.placement, lambda: VisionEncoder(checkpoint, weights, hidden_size)
        )
        self.norm = rms_norm(first_rank_loader.at(PREFIX), "norm", self.config)
        self.lm_head = LMHead.load(first_rank_loader, "language_model.lm_head", self.vocab_size, hidden_size)

    def compute_logits(self, hidden: Tensor) -> Tensor:
        hidden, _ = self.norm(hidden)
        return self.lm_head(hidden)


class BagelForDenoising(BagelModel):
    """The denoising stage's model. It adds the image marks' embeddings, and the layers that predict the velocity."""

    marks: Tensor  # the embeddings of the start-of-image and end-of-image tokens, as [2, hidden_size]

    def __init__(
        self, checkpoint: Checkpoint, weights: Weights, placement: Placement, image_marks: tuple[int, int]
    ) -> None:
        super().__init__(checkpoint, weights, placement)
        hidden_size = self.config.hidden_size
        eps = self.config.rms_norm_eps
        first_rank_loader = self.loader(weights).for_first_rank()
        embeddings = _token_embeddings(weights, self.config)
        self.register_buffer("marks", first_rank_loader.place(select(embeddings, torch.tensor(image_marks))))
        self.norm = load_module(
            weights, first_rank_loader.placement, lambda: nn.RMSNorm(hidden_size, eps), f"{PREFIX}.norm_moe_gen."
        )
        self.llm2vae = load_module(
            weights, first_rank_loader.placement, lambda: nn.Linear(hidden_size, PATCH_VALUES), "llm2vae."
        )

    def embed_image(self, patches: Tensor, time: Tensor) -> Tensor:
        """Embeds patches of shape [rows, columns, values] as [tokens, hidden_size], between the two image marks."""
        return torch.cat([self.marks[:1], self.embed_latents(patches, time), self.marks[1:]])

    def predict(self, hidden: Tensor) -> Tensor:
        """Predicts each patch's velocity from [sequences, tokens, hidden_size]. The two image marks are left out."""
        return self.llm2vae(self.norm(hidden[:, 1:-1]))


def _read_config(checkpoint: Checkpoint) -> Any:
    """Reads the language model's config from llm_config.json.

    Like BAGEL's reference implementation, this family ignores config.json. The other sizes follow from the weights.
    """
    settings = checkpoint.read_json("llm_config.json")
    for name, required in REQUIRED_SETTINGS.items():
        if settings.get(name, required) != required:
            raise StartError(f"model: BAGEL cannot run with the {name} {shown(settings[name])}")
    return Qwen2Config.from_dict(settings)


def _token_embeddings(weights: Weights, config: Any) -> Tensor:
    return weights.tensor(f"{PREFIX}.embed_tokens.weight", config.vocab_size, config.hidden_size)


def _norm_with_branches(loader: LayerLoader, name: str, config: Any) -> RMSNorm:
    vectors = [loader.vector(f"{name}{branch}", config.hidden_size) for branch in BRANCHES]
    return RMSNorm(loader, *vectors, eps=config.rms_norm_eps)
