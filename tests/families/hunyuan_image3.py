"""A small random HunyuanImage-3. The reference's outputs for it are in the folder of this name."""

import json
import string
import zlib

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.hunyuan_image3.patches import Patches
from omni_backend.models.hunyuan_image3.settings import Settings
from omni_backend.models.hunyuan_image3.vae import Decoder
from omni_backend.models.hunyuan_image3.vision import Vision
from tests.support.families import Case, recorded
from tests.support.pictures import noise_png

SQUARE = {"height": 32, "width": 32}
WIDE = noise_png(45, 35, 1)
TALL = noise_png(30, 50, 2)
CASES = {
    "plain": Case("the red fox", {"seed": 1, **SQUARE}),
    "tuned": Case(
        "a <img><timestep> in the snow",
        {"seed": 2, "height": 24, "width": 40, "num_inference_steps": 2, "guidance_scale": 2.5}
        | {"flow_shift": 1.5, "system_prompt": "Draw well."},
    ),
    "own_ratio": Case("a tall tower", {"seed": 3}),
    "think": Case("the small tree", {"seed": 4, "think": True, "max_tokens": 40}),
    "recaption": Case("an old boat", {"seed": 5, "recaption": True, "max_tokens": 6, **SQUARE}),
    "images": Case("join them", {"seed": 6, **SQUARE}, (WIDE, TALL)),
    "think_image": Case("make it night", {"seed": 7, "think": True, "max_tokens": 8}, (WIDE,)),
}
CASE_WITH_CONTROL_TOKENS = "tuned"
# For the published checkpoint's template, and for system prompts from the checkpoint.
VARIANTS = {
    "pretrain": {"sequence_template": "pretrain"},
    "dynamic": {"use_system_prompt": "dynamic"},
}
SYSTEM_PROMPTS = {"en_vanilla": "\nDraw.\n", "en_recaption": "\nReword.\n", "en_think_recaption": "\nPonder.\n"}

MERGES = [("t", "h"), ("th", "e"), ("\n", "\n"), (" ", "<")]
PLAIN = [*string.ascii_letters, *" \n.,:<>", *map("".join, MERGES)]
RATIOS = [f"<img_ratio_{ratio}>" for ratio in range(33)]
SPECIAL = ["<|startoftext|>", "<|endoftext|>", "<pad>", "<boi>", "<eoi>", "<img>", "<cfg>", "<timestep>"]
SPECIAL += [f"<{end}{tag}>" for tag in ("think", "recaption", "answer") for end in ("", "/")]
SPECIAL += ["<joint_img_sep>", "<img_size_32>", *RATIOS]
IDS = {token: index for index, token in enumerate(PLAIN + SPECIAL)}
# Some tokens, and those that are likely after them. So the generated text has the tags of real reasoning.
FOLLOWERS = [(["<img_size_32>"], RATIOS), (["</think>"], ["<recaption>"])]
FOLLOWERS += [("ABCDEFGHIJ", ["</think>"]), ("abcdefg", ["</recaption>"])]


def _config(width, layers):
    return {
        "model_type": "hunyuan_image_3_moe",
        "vocab_size": len(IDS),
        "max_position_embeddings": 4096,
        "hidden_size": width,
        "intermediate_size": width // 2,
        "num_hidden_layers": layers,
        "rms_norm_eps": 1e-5,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "attention_head_dim": width // 4,
        "use_qk_norm": True,
        "num_experts": 4,
        "moe_topk": [2] * layers,
        "use_mixed_mlp_moe": True,
        "rope_theta": 10000.0,
        "rope_scaling": {"type": "custom"},
        "image_base_size": 32,
        "vae_downsample_factor": [4, 4],
        "patch_embed_hidden_dim": 32,
        "vae": {
            "block_out_channels": [32, 32, 64],
            "in_channels": 3,
            "out_channels": 3,
            "latent_channels": 8,
            "layers_per_block": 1,
            "ffactor_spatial": 4,
            "ffactor_temporal": 2,
            "scaling_factor": 0.56,
            "sample_size": 384,
            "sample_tsize": 96,
        },
        "vit": {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_attention_heads": 2,
            "num_hidden_layers": 1,
            "num_channels": 3,
            "num_patches": 16,
            "patch_size": 4,
            "hidden_act": "gelu_pytorch_tanh",
            "layer_norm_eps": 1e-6,
            "attention_dropout": 0.0,
            "_attn_implementation": "sdpa",
            "output_attentions": False,
            "output_hidden_states": False,
            "use_return_dict": True,
        },
        "vit_processor": {"max_num_patches": 22, "patch_size": 4, "resample": 2},
        "vit_aligner": {"projector_type": "mlp_gelu", "input_dim": 32, "n_embed": width, "depth": 2},
    }


def _shapes(settings, width, layers):
    with torch.device("meta"):
        modules = [
            ("", Patches(settings, denoises=True)),
            ("", Vision(settings)),
            ("vae.decoder.", Decoder(settings.vae)),
        ]
    shapes = {prefix + name: x.shape for prefix, module in modules for name, x in module.state_dict().items()}
    block = {"self_attn.qkv_proj": (2 * width, width), "self_attn.o_proj": (width, width), "mlp.gate.wg": (4, width)}
    block |= {f"self_attn.{name}_layernorm": (width // 4,) for name in ("query", "key")}
    block |= {f"{name}_layernorm": (width,) for name in ("input", "post_attention")}
    for mlp in ("shared_mlp", *(f"experts.{index}" for index in range(4))):
        block |= {f"mlp.{mlp}.gate_and_up_proj": (width, width), f"mlp.{mlp}.down_proj": (width, width // 2)}
    rest = {"model.wte": (len(IDS), width), "lm_head": (len(IDS), width), "model.ln_f": (width,)}
    rest |= {f"model.layers.{layer}.{name}": shape for layer in range(layers) for name, shape in block.items()}
    return shapes | {f"{name}.weight": shape for name, shape in rest.items()}


def _random(name, shape):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    if len(shape) == 1:
        return 0.1 * x if name.endswith("bias") else (1.4 if "query" in name else 1) + 0.2 * x
    scales = {"wte": x[0].numel() ** 0.5, "decoder.conv_out": 0.7, "final_layer.model.1.2": 0.6, "o_proj": 1.5}
    x *= next((scale for part, scale in scales.items() if part in name), 1) / x[0].numel() ** 0.5
    if name.endswith(("o_proj.weight", "down_proj.weight")):
        x[: len(FOLLOWERS)] = 0
    return x


def save(folder, width=64, layers=2, **generation):
    def write(name, content):
        (folder / name).write_text(json.dumps(content))

    write("config.json", _config(width, layers))
    usual = {"sequence_template": "instruct", "use_system_prompt": "None", "bot_task": "image", "drop_think": False}
    usual |= {"diff_infer_steps": 3, "diff_guidance_scale": 5.0, "flow_shift": 3.0, "max_length": 1024}
    write("generation_config.json", usual | generation)
    lines = [f"t2i_system_prompt_{name} = {text!r}" for name, text in SYSTEM_PROMPTS.items()]
    (folder / "system_prompt.py").write_text("\n".join([*lines, "raise SystemExit('a checkpoint was run')"]))

    tokenizer = Tokenizer(models.BPE({token: IDS[token] for token in PLAIN}, MERGES))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    names = dict(zip(("bos_token", "eos_token", "pad_token"), SPECIAL, strict=False))
    write(
        "tokenizer_config.json",
        names | {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": True},
    )

    shapes = _shapes(Settings(Checkpoint(folder)), width, layers)
    weights = {name: _random(name, shape) for name, shape in shapes.items()}
    embeddings = weights["model.wte.weight"]
    head = weights["lm_head.weight"]
    embeddings[:, : len(FOLLOWERS)] = 0
    head[:, : len(FOLLOWERS)] = 0
    head[len(PLAIN) : -len(RATIOS)] = 0
    head[-len(RATIOS) :] /= 2
    for channel, (tokens, followers) in enumerate(FOLLOWERS):
        embeddings[[IDS[token] for token in tokens], channel] = 4
        head[[IDS[token] for token in followers], channel] = 4
    files = {name: f"model-000{1 + name.startswith('model.')}-of-0002.safetensors" for name in weights}
    for file in set(files.values()):
        save_file({name: x for name, x in weights.items() if files[name] == file}, folder / file)
    write("model.safetensors.index.json", {"metadata": {}, "weight_map": files})


def expected(folder, name):
    return recorded("hunyuan_image3", name)
