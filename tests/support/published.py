"""The sizes of the published models that no benchmark has, from copies of their configs. There are no weights."""

from omni_backend.bench.published import QWEN_TOKENS, write_configs, write_tokenizer
from omni_backend.bench.published_dit import t5, tokenizer, write_pipeline
from tests.support.qwen import MARKS


def qwen3_omni(folder):
    """Qwen/Qwen3-Omni-30B-A3B-Instruct"""
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}
    tower = {"head_dim": 128, "num_experts": 128, "max_position_embeddings": 65536, "rope_parameters": rope}

    def sizes(layers, width, inner, heads, kv_heads, vocabulary):
        names = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
        return dict(zip(names.split(), (layers, width, inner, heads, kv_heads, vocabulary), strict=True))

    thinker = {
        "text_config": tower
        | sizes(48, 2048, 768, 32, 4, 152064)
        | {"moe_intermediate_size": 768, "num_experts_per_tok": 8},
        "audio_config": {"output_dim": 2048, "n_window": 50, "n_window_infer": 800},
        "vision_config": {"out_hidden_size": 2048},
    }
    talker = {
        "text_config": tower
        | sizes(20, 1024, 2048, 16, 2, 3072)
        | {"moe_intermediate_size": 384, "num_experts_per_tok": 6}
        | {"shared_expert_intermediate_size": 768},
        "code_predictor_config": sizes(5, 1024, 3072, 16, 8, 2048) | {"head_dim": 128, "num_code_groups": 16},
        "num_code_groups": 16,
        "thinker_hidden_size": 2048,
        "accept_hidden_layer": 24,
        "spatial_merge_size": 2,
        "codec_eos_token_id": 2150,
        "speaker_id": {"ethan": 2302},
    }
    senses = {"feature_size": 128, "patch_size": 16, "merge_size": 2, "min_pixels": 3136, "max_pixels": 12845056}
    write_tokenizer(folder, [*QWEN_TOKENS, *MARKS.values()], extra_special_tokens=MARKS)
    config = {"model_type": "qwen3_omni_moe", "thinker_config": thinker, "talker_config": talker}
    return write_configs(folder, {"config.json": config, "preprocessor_config.json": senses})


def hunyuan_image3(folder):
    """tencent/HunyuanImage-3.0"""
    vit = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16, "num_hidden_layers": 27}
    vae = {"block_out_channels": [128, 256, 512, 1024, 1024], "latent_channels": 32, "layers_per_block": 2}
    config = {
        "model_type": "hunyuan_image_3_moe",
        "vocab_size": 133120,
        "max_position_embeddings": 22800,
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 3072,
        "rms_norm_eps": 1e-5,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rope_theta": 1e4,
        "rope_scaling": {},
        "num_experts": 64,
        "moe_topk": [8] * 32,
        "moe_intermediate_size": [3072] * 32,
        "vae": vae | {"ffactor_spatial": 16, "ffactor_temporal": 4},
        "vit": vit | {"num_patches": 256, "patch_size": 16},
        "vit_processor": {"max_num_patches": 1024, "patch_size": 16},
        "vit_aligner": {"depth": 2},
    }
    names = ["bos", "eos", "cfg", "boi", "eoi", "img", "timestep", "joint_img_sep", "think", "recaption", "/recaption"]
    names += ["/answer", "img_size_1024", *(f"img_ratio_{ratio}" for ratio in range(33))]
    write_tokenizer(folder, [f"<{name}>" for name in names])
    generation = {"diff_infer_steps": 50, "diff_guidance_scale": 5.0, "flow_shift": 3.0}
    return write_configs(folder, {"config.json": config, "generation_config.json": generation})


def wan_a14b(folder):
    """Wan-AI/Wan2.2-T2V-A14B-Diffusers. The transformer's and the VAE's sizes are diffusers' defaults."""
    transformer = ("diffusers", "WanTransformer3DModel", {"in_channels": 16})
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    parts = {
        "scheduler": ("diffusers", "UniPCMultistepScheduler", flow),
        "tokenizer": tokenizer(512),
        "text_encoder": ("transformers", "UMT5EncoderModel", t5(small=False) | {"vocab_size": 256_384}),
        "transformer": transformer,
        "transformer_2": transformer,
        "vae": ("diffusers", "AutoencoderKLWan", {}),
    }
    return write_pipeline(folder, "WanPipeline", parts, boundary_ratio=0.875)
