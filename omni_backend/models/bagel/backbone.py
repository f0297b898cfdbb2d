"""BAGEL's Qwen2, whose blocks have a second set of weights for the VAE's tokens.

As in the reference, config.json is not read: the sizes that llm_config.json lacks are those of the weights.
"""

from dataclasses import replace
from math import isqrt

import torch
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from omni_backend.errors import StartError, shown
from omni_backend.layers.block import Layer, Shape
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.make_stack import make_stack

MODEL, GENERATION = "language_model.model", "_moe_gen"
ADAPTABLE = rf"language_model\.model\.layers\.\d+\.(self_attn\.[qkvo]_proj({GENERATION})?|mlp({GENERATION})?\.\w+_proj)"
MARKS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")
PATCH_VALUES, TIME_CHANNELS = 64, 256
_ONLY = {"hidden_act": "silu", "rope_scaling": None, "rope_parameters": None, "use_sliding_window": False}


def _tower(weights: Weights, shape: Shape, name: str, tower: str) -> Layer:
    q, k, v, out = weights.attention(f"{name}.self_attn.{{}}_proj{tower}", shape, bias=True)
    before, after = (
        weights.tensor(f"{name}.{x}_layernorm{tower}.weight", shape.hidden_size) for x in ("input", "post_attention")
    )
    q_norm, k_norm = (weights.tensor(f"{name}.self_attn.{x}_norm{tower}.weight", shape.head_dim) for x in "qk")
    mlp = weights.mlp(f"{name}.mlp{tower}", shape.hidden_size, shape.intermediate_size)
    return Layer(before, q, k, v, out, after, mlp, q_norm, k_norm)


class Backbone:
    """Both stages need both towers: an input image has tokens of the VAE, and the marks around an image are text."""

    def __init__(self, checkpoint: Checkpoint, weights: Weights, placement: Placement) -> None:
        config = checkpoint.read_json("llm_config.json")
        for name, only in _ONLY.items():
            if config.get(name, only) != only:
                raise StartError(f"model: BAGEL cannot run with the {name} {shown(config[name])}")
        if not (file := checkpoint.folder / "tokenizer.json").is_file():
            raise StartError(f"model: {checkpoint.folder} has no tokenizer.json")
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file))
        marks = [self.tokenizer.backend_tokenizer.token_to_id(mark) for mark in MARKS]
        if None in marks:
            raise StartError(f"model: BAGEL's tokenizer needs the token {MARKS[marks.index(None)]}")
        self.text_marks, self.image_marks = marks[:2], marks[2:]
        self.longest: int = config["max_position_embeddings"]

        def layer(index: int) -> Layer:
            name = f"{MODEL}.layers.{index}"
            return replace(_tower(weights, shape, name, ""), generation=_tower(weights, shape, name, GENERATION))

        adapted = weights.adapt(checkpoint, ADAPTABLE)
        depth, width, heads = config["num_hidden_layers"], config["hidden_size"], config["num_attention_heads"]
        sizes = depth, width, config["intermediate_size"], heads, config["num_key_value_heads"], width // heads
        shape = Shape(*sizes, config["rms_norm_eps"], branched=True, adapted=adapted)
        self.stack, self.device = make_stack(shape, layer, placement), placement.device
        self.vocab_size = len(weights.tensor(f"{MODEL}.embed_tokens.weight", config["vocab_size"], width))
        self._frequencies = 1 / config["rope_theta"] ** (torch.arange(0, shape.head_dim, 2) / shape.head_dim)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """The cosines and sines, as [2, tokens, pairs]."""
        angles = positions[:, None] * self._frequencies
        return upload(torch.stack([angles.cos(), angles.sin()]), self.device)


def grid(weights: Weights, name: str, published_side: int, width: int) -> nn.ParameterDict:
    """An embedding for each place in a square."""
    sizes = weights.tensor(f"{name}.pos_embed", published_side**2, width).shape
    return nn.ParameterDict({"pos_embed": nn.Parameter(torch.empty(sizes))})


def corner(table: Tensor, patches: Tensor) -> Tensor:
    """An image takes the upper left of the square."""
    return table.view(isqrt(len(table)), -1, table.shape[1])[: len(patches), : patches.shape[1]].flatten(0, 1)


class LatentEmbedding(nn.Module):
    def __init__(self, weights: Weights, width: int) -> None:
        super().__init__()
        self.latent_pos_embed = grid(weights, "latent_pos_embed", 64, width)
        places = len(self.latent_pos_embed["pos_embed"])
        self.side, self.vae2llm = isqrt(places), nn.Linear(PATCH_VALUES, width)
        mlp = nn.Sequential(nn.Linear(TIME_CHANNELS, width), nn.SiLU(), nn.Linear(width, width))
        self.time_embedder = nn.ModuleDict({"mlp": mlp})

    def times(self, sigmas: Tensor) -> Tensor:
        waves = get_timestep_embedding(sigmas, TIME_CHANNELS, flip_sin_to_cos=True, downscale_freq_shift=0)
        weight = self.vae2llm.weight
        times: Tensor = self.time_embedder["mlp"](upload(waves, weight.device).to(weight.dtype))
        return times

    def forward(self, patches: Tensor, time: Tensor) -> Tensor:
        """From [rows, columns, values] to [tokens, width]."""
        hidden: Tensor = self.vae2llm(patches.flatten(0, 1).to(time.dtype))
        return hidden + time + corner(self.latent_pos_embed["pos_embed"], patches)
