"""A small random BAGEL. bagel/README.md says how its reference was run."""

import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.families import Case, recorded
from tests.support.pictures import noise_png

SMALL = {"height": 32, "width": 48, "num_inference_steps": 5}
EDIT = {"max_input_image_size": 48, "num_inference_steps": 3}
WIDE = noise_png(90, 60, 1)
TALL = noise_png(20, 23, 2)
ANSWER = {"modalities": ["text"], "max_input_image_size": 48, "max_tokens": 8, "seed": 0}
CASES = {
    "draw": Case("a red fox <|vision_end|> in the snow", SMALL | {"seed": 1, "flow_shift": 2}),  # ends unguided
    "unguided": Case("a blue boat", SMALL | {"seed": 2, "guidance_scale": 1, "system_prompt": "Paint in oil."}),
    "think": Case("the tallest tree", SMALL | {"seed": 3, "think": True, "max_tokens": 12}),
    "edit": Case("make it night", EDIT | {"seed": 4}, (WIDE,)),
    "think_and_edit": Case(
        "join the two",
        EDIT | {"seed": 5, "think": True, "max_tokens": 6, "guidance_scale": 3, "img_guidance_scale": 1.4},
        (WIDE, TALL),
    ),
    "answer": Case("what is in the picture?", ANSWER, (TALL,)),
    "think_and_answer": Case("why is the sky blue?", ANSWER | {"think": True}, (WIDE,)),
}
CASE_WITH_CONTROL_TOKENS = "draw"
VIT_POSITIONS = "vit_model.vision_model.embeddings.position_embedding.weight"
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>"]
MERGES = [("t", "h"), ("th", "e"), ("Ġ", "the"), ("i", "n"), ("Ġ", "in"), ("e", "r"), ("Ġ", "a"), ("r", "e")]


class Random(dict):
    """Holds random tensors by name, with scales that keep each layer's output near 1."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def add(self, name, *shape, scale=1.0, mean=0.0):
        self[name] = mean + scale * torch.randn(shape, generator=self.generator)

    def linear(self, name, *shape, bias=True, gain=1.0):
        self.add(f"{name}.weight", *shape, scale=gain * torch.Size(shape[1:]).numel() ** -0.5)
        if bias:
            self.add(f"{name}.bias", shape[0], scale=0.1)

    def norm(self, name, width, bias=False):
        self.add(f"{name}.weight", width, scale=0.2, mean=1.0)
        if bias:
            self.add(f"{name}.bias", width, scale=0.1)


def _tokenizer():
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def _language_model(made, width, layers, vocabulary):
    made.add("language_model.model.embed_tokens.weight", vocabulary, width)
    made.linear("language_model.lm_head", vocabulary, width, bias=False, gain=4)
    made["language_model.lm_head.weight"][vocabulary - 3] *= 2  # <|im_end|>, so that some generations end
    for tower in ("", "_moe_gen"):
        made.norm(f"language_model.model.norm{tower}", width)
        for name in (f"language_model.model.layers.{index}" for index in range(layers)):
            for part, outputs in zip("qkvo", (width, width // 2, width // 2, width), strict=True):
                made.linear(f"{name}.self_attn.{part}_proj{tower}", outputs, width, bias=part != "o")
            for part in "qk":  # sharp, so that a position matters
                made.add(f"{name}.self_attn.{part}_norm{tower}.weight", width // 4, scale=0.2, mean=1.8)
            for part, shape in (("gate", (2 * width, width)), ("up", (2 * width, width)), ("down", (width, 2 * width))):
                made.linear(f"{name}.mlp{tower}.{part}_proj", *shape, bias=False, gain=1.3)
            for part in ("input", "post_attention"):
                made.norm(f"{name}.{part}_layernorm{tower}", width)
    made.linear("time_embedder.mlp.0", width, 256, gain=2)
    made.linear("time_embedder.mlp.2", width, width)
    made.linear("vae2llm", width, 64)
    made.linear("llm2vae", 64, width)
    made.add("latent_pos_embed.pos_embed", 64**2, width, scale=0.5)


def _vision_tower(made, width, inner):
    name = "vit_model.vision_model"
    made.linear(f"{name}.embeddings.patch_embedding", inner, 3 * 14**2, gain=2)
    made.add(VIT_POSITIONS, 70**2, inner, scale=0.5)
    for part in ("q", "k", "v", "out"):
        made.linear(f"{name}.encoder.layers.0.self_attn.{part}_proj", inner, inner)
    for number in (1, 2):
        made.norm(f"{name}.encoder.layers.0.layer_norm{number}", inner, bias=True)
        made.linear(f"{name}.encoder.layers.0.mlp.fc{number}", inner, inner)
    made.norm(f"{name}.post_layernorm", inner, bias=True)
    made.linear("connector.fc1", width, inner)
    made.linear("connector.fc2", width, width)
    made.add("vit_pos_embed.pos_embed", 70**2, width)


def _vae(widths=(32, 32, 32, 64)):
    made = Random(1)

    def block(name, before, after):
        for number, inputs in ((1, before), (2, after)):
            made.norm(f"{name}.norm{number}", inputs, bias=True)
            made.linear(f"{name}.conv{number}", after, inputs, 3, 3)
        if before != after:
            made.linear(f"{name}.nin_shortcut", after, before, 1, 1)

    for half, way, levels, blocks, inputs, outputs in (
        ("encoder", "down", (0, 1, 2, 3), 2, 3, 32),
        ("decoder", "up", (3, 2, 1, 0), 3, 16, 3),
    ):
        width = widths[levels[0]]
        made.linear(f"{half}.conv_in", width, inputs, 3, 3)
        for level in levels:
            for index in range(blocks):
                block(f"{half}.{way}.{level}.block.{index}", width, widths[level])
                width = widths[level]
            if level != levels[-1]:
                made.linear(f"{half}.{way}.{level}.{way}sample.conv", width, width, 3, 3)
        for number in (1, 2):
            block(f"{half}.mid.block_{number}", widths[-1], widths[-1])
        made.norm(f"{half}.mid.attn_1.norm", widths[-1], bias=True)
        for part in ("q", "k", "v", "proj_out"):
            made.linear(f"{half}.mid.attn_1.{part}", widths[-1], widths[-1], 1, 1)
        made.norm(f"{half}.norm_out", width, bias=True)
        made.linear(f"{half}.conv_out", outputs, width, 3, 3, gain=0.6 if way == "up" else 2)
    return made


def save(folder, width=64, layers=2, side=None):
    """Saves a checkpoint. With `side`, its images have at most so many tokens along each side."""
    tokenizer = _tokenizer()
    made = Random(0)
    _language_model(made, width, layers, tokenizer.get_vocab_size())
    _vision_tower(made, width, 16)
    if side:
        for name in ("latent_pos_embed.pos_embed", "vit_pos_embed.pos_embed", VIT_POSITIONS):
            made[name] = made[name][: side**2].clone()
    save_file(dict(made), folder / "ema.safetensors")
    save_file(dict(_vae()), folder / "ae.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    llm = {"model_type": "qwen2", "vocab_size": tokenizer.get_vocab_size(), "num_hidden_layers": layers}
    llm |= {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": 4, "num_key_value_heads": 2}
    llm |= {"hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1e6, "max_position_embeddings": 32768}
    vit = {"model_type": "siglip_vision_model", "image_size": 980, "patch_size": 14, "num_hidden_layers": 2}
    vit |= {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    for name, config in (("config", {"model_type": "bagel"}), ("llm_config", llm), ("vit_config", vit)):
        (folder / f"{name}.json").write_text(json.dumps(config))


def expected(folder, name):
    return recorded("bagel", name)
