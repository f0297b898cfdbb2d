"""SenseNova-U1, against the recorded outputs of its authors' code."""

import json
import math
import string

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.families import Case, recorded
from tests.support.pictures import noise_png

SMALL = {"height": 64, "width": 96, "num_inference_steps": 3}
SHORT = SMALL | {"system_prompt": "You draw."}
EDIT = SHORT | {"max_input_image_size": 512}
WIDE = noise_png(90, 60, 1)
TALL = noise_png(50, 80, 2)
CASES = {
    "plain": Case("a red fox in the snow", SMALL | {"seed": 1}),
    # Its last step is below the least sigma.
    "unguided": Case("a <image> of a boat", SHORT | {"seed": 2, "guidance_scale": 0.5, "flow_shift": 0.02}),
    "think": Case("a storm", SHORT | {"seed": 3, "think": True, "max_tokens": 24}),
    "think_ends_turn": Case("a garden", SHORT | {"seed": 4, "think": True, "max_tokens": 24}),
    "edit": Case("make it blue", EDIT | {"seed": 5, "think": True, "max_tokens": 4}, (WIDE,)),
    "two_images": Case("join them", EDIT | {"seed": 6, "guidance_scale": 3, "img_guidance_scale": 2}, (WIDE, TALL)),
    "answer": Case("what is in it?", {"seed": 7, "modalities": ["text"], "max_tokens": 8}, (TALL,)),
}
# For a checkpoint with the experts of A3B and the head of U1.5.
VARIANT = Case("a lighthouse", SHORT | {"seed": 8, "think": True, "max_tokens": 6})
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>", "<IMG_CONTEXT>", "<img>", "</img>"]


def expected(folder, name):
    return recorded("sensenova", name)


def save(folder, variant=False, width=64, layers=2):
    vocabulary = _save_tokenizer(folder)
    config = config_of(len(vocabulary), width, layers, variant)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in shapes_of(config).items():
        values = torch.randn(shape, generator=generator)
        if "norm" in name:
            values = (1.5 if "self_attn" in name else 1) + 0.3 * values
        elif "embed_tokens" not in name:
            values *= 0.1 if name.endswith("bias") else math.prod(shape[1:]) ** -0.5
        if name.startswith(("fm_modules.fm_head.2", "fm_modules.fm_head.conv2")):
            values *= 0.25  # or the pictures would be saturated
        tensors[name] = values.bfloat16()
    tensors["language_model.lm_head.weight"][[vocabulary["<|im_end|>"], vocabulary["</think>"]]] *= 2
    files = {name: f"model-0000{1 + index % 2}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: x for name, x in tensors.items() if files[name] == file}, folder / file, {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))


def config_of(vocabulary, width, layers, variant):
    llm = {
        "architectures": ["Qwen3MoeForCausalLM" if variant else "Qwen3ForCausalLM"],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": max(width // 4, 32),
        "rms_norm_eps": 1e-6,
        "rope_theta": 5000.0,
        "rope_theta_hw": 30.0,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": False,
    }
    if variant:
        llm |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
        llm |= {"gen_num_experts": 6, "gen_num_experts_per_tok": 3}
    vision = {"hidden_size": 32, "llm_hidden_size": width, "patch_size": 16, "rope_theta_vision": 100.0}
    return {
        "model_type": "neo_chat",
        "auto_map": {"AutoConfig": "configuration_neo_chat.NEOChatConfig"},
        "template": "neo1_0",
        "llm_config": llm,
        "vision_config": vision | {"downsample_ratio": 0.5},
        "downsample_ratio": 0.5,
        "fm_head_layers": 2,
        "use_pixel_head": variant,
        "concat_time_token_num": 0,
        "add_noise_scale_embedding": True,
        "noise_scale": 1.0,
        "noise_scale_mode": "resolution",
        "noise_scale_base_image_seq_len": 4,
        "noise_scale_max_value": 2.0,
        "time_schedule": "standard",
        "time_shift_type": "exponential",
        "base_shift": 0.5,
        "max_shift": 1.15,
        "base_image_seq_len": 64,
        "max_image_seq_len": 4096,
    }


def shapes_of(config):
    llm = config["llm_config"]
    inner = config["vision_config"]["hidden_size"]
    width = llm["hidden_size"]
    channels = llm["head_dim"]
    q = llm["num_attention_heads"] * channels
    kv = llm["num_key_value_heads"] * channels
    plain = {"embed_tokens": (llm["vocab_size"], width), "norm": (width,), "norm_mot_gen": (width,)}
    for layer in (f"layers.{index}" for index in range(llm["num_hidden_layers"])):
        for own, experts in (("", llm.get("num_experts")), ("_mot_gen", llm.get("gen_num_experts"))):
            attention = {"q_proj": (q, width), "k_proj": (kv, width), "v_proj": (kv, width), "o_proj": (width, q)}
            attention |= dict.fromkeys(("q_norm", "q_norm_hw", "k_norm", "k_norm_hw"), (channels // 2,))
            plain |= {f"{layer}.self_attn.{name}{own}": shape for name, shape in attention.items()}
            plain |= {f"{layer}.{name}_layernorm{own}": (width,) for name in ("input", "post_attention")}
            mlps = [f"{layer}.mlp{own}"]
            size = llm["moe_intermediate_size" if experts else "intermediate_size"]
            if experts:
                plain[f"{mlps[0]}.gate"] = (experts, width)
                mlps = [f"{mlps[0]}.experts.{number}" for number in range(experts)]
            for mlp in mlps:
                plain |= {f"{mlp}.{name}_proj": (size, width) for name in ("gate", "up")}
                plain[f"{mlp}.down_proj"] = (width, size)
    biased = {"fm_modules.fm_head.0": (4096, width), "fm_modules.fm_head.2": (3072, 4096)}
    if config["use_pixel_head"]:
        biased = {"fm_modules.fm_head.conv1": (1024, width // 4, 3, 3), "fm_modules.fm_head.conv2": (192, 256, 3, 3)}
    for name in ("vision_model.embeddings", "fm_modules.vision_model_mot_gen.embeddings"):
        biased |= {f"{name}.patch_embedding": (inner, 3, 16, 16), f"{name}.dense_embedding": (width, inner, 2, 2)}
    for name in ("fm_modules.timestep_embedder.mlp", "fm_modules.noise_scale_embedder.mlp"):
        biased |= {f"{name}.0": (width, 256), f"{name}.2": (width, width)}
    return (
        {f"language_model.model.{name}.weight": shape for name, shape in plain.items()}
        | {"language_model.lm_head.weight": plain["embed_tokens"]}
        | {f"{name}.weight": shape for name, shape in biased.items()}
        | {f"{name}.bias": shape[:1] for name, shape in biased.items()}
    )


def _save_tokenizer(folder):
    """Saves a Qwen2 tokenizer in which any two small letters merge, and so do two line breaks."""
    merges = [("Ċ", "Ċ"), *((a, b) for a in "Ġ" + string.ascii_lowercase for b in string.ascii_lowercase)]
    words = [*sorted(ByteLevel.alphabet()), *map("".join, merges)]
    vocabulary = {word: index for index, word in enumerate(words)}
    added = {word: len(words) + index for index, word in enumerate(SPECIAL)}
    decoder = {index: {"content": word, "special": "think" not in word} for word, index in added.items()}
    settings = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": decoder}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges), "utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return vocabulary | added
