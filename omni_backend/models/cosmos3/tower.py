"""One of the two towers of diffusers' Cosmos3 transformer, whose blocks run in our stack."""

from typing import Any

import torch
from diffusers import Cosmos3OmniTransformer
from torch import Tensor
from torch.nn import functional as F

from omni_backend.errors import StartError
from omni_backend.layers.block import Layer, Mlp, Shape
from omni_backend.layers.linear import Linear
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import DIFFUSERS, open_weights, placed
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.make_stack import make_stack

MAX_TOKENS = 32_768  # unless the config has a limit
ADAPTABLE = r"layers\.\d+\.(self_attn\.(to_([qkv]|out|add_out)|add_[qkv]_proj)|mlp(_moe_gen)?\.\w+_proj)"
# For the tower that reads and the one that draws: its attention's modules, and those outside the blocks.
_ATTENTION = (
    ("to_q", "to_k", "to_v", "to_out", "norm_q", "norm_k"),
    ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "norm_added_q", "norm_added_k"),
)
_OUTSIDE = (("embed_tokens",), ("proj_in", "proj_out", "norm_moe_gen", "time_proj", "time_embedder"))


def _layer(layer: Any, draws: bool) -> Layer:
    *linears, q_norm, k_norm = (getattr(layer.self_attn, name) for name in _ATTENTION[draws])
    q, k, v, out = map(Linear.of, linears)
    first, second, mlp = (
        getattr(layer, name + "_moe_gen" * draws) for name in ("input_layernorm", "post_attention_layernorm", "mlp")
    )
    gate = getattr(mlp, "gate_proj", mlp.up_proj)  # a squared ReLU is its own gate
    gated = Mlp(*map(Linear.of, (gate, mlp.up_proj, mlp.down_proj)))
    norms = (getattr(norm, "weight", None) for norm in (q_norm, k_norm))
    return Layer(first.weight, q, k, v, out, second.weight, gated, *norms)


def _build(settings: dict[str, Any], draws: bool) -> Any:
    model = Cosmos3OmniTransformer.from_config(settings)
    if model.config.use_und_k_norm_for_gen and not model.config.qk_norm_for_text:
        raise StartError(
            "model: use_und_k_norm_for_gen is not supported, because it gives each tower its own text keys"
        )
    for name, _ in [*model.named_children(), *model.named_parameters(recurse=False)]:
        if name not in ("layers", "rotary_emb", *_OUTSIDE[draws]):
            delattr(model, name)
    return model


class Tower:
    def __init__(self, checkpoint: Checkpoint, placement: Placement, draws: bool) -> None:
        settings = checkpoint.read_json("transformer/config.json")
        if settings.get("quantization_config"):
            raise StartError("model: a quantized Cosmos3 is not supported; use the plain one, and set quantization")
        weights = open_weights(checkpoint, placement, "transformer", DIFFUSERS)
        adapted = weights.adapt(checkpoint, ADAPTABLE)
        self.model = model = weights.module(lambda: _build(settings, draws))
        self.config, self.device = model.config, placement.device
        self.max_tokens: int = settings.get("max_position_embeddings") or MAX_TOKENS
        config, layers, self._rope = model.config, list(model.layers), model.rotary_emb
        del model.layers, model.rotary_emb
        shape = Shape(
            len(layers),
            config.hidden_size,
            config.intermediate_size,
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            config.rms_norm_eps,
            F.relu if config.hidden_act == "relu2" else F.silu,
            adapted=adapted,
        )
        self.stack = make_stack(shape, lambda index: _layer(layers[index], draws), placement)
        for name, module in model.named_children():
            placed(module, placement.device, torch.float32 if name == "time_embedder" else placement.dtype)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """From the time, row and column of each token, as [3, tokens], to [2, tokens, pairs]."""
        both = torch.cat(self._rope(positions[:, None], positions.device, torch.float32))
        return upload(both[..., : self.config.head_dim // 2].contiguous(), self.device)
