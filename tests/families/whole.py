"""Small random checkpoints of diffusers pipelines that have no family, and their stock pipelines."""

import copy
import functools
import string

import diffusers
import torch
import transformers
from diffusers.pipelines.ltx2 import LTX2Vocoder
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from tokenizers.pre_tokenizers import ByteLevel

from omni_backend.runners.model_cards import WAN_NEGATIVE_PROMPT

_CLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_BYTES = sorted(ByteLevel.alphabet())


def _clip(cls=transformers.CLIPTextModel):
    """Here and below, each letter is a token."""
    pieces = ["<|startoftext|>", *_BYTES, *(f"{each}</w>" for each in _BYTES), "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer({piece: i for i, piece in enumerate(pieces)}, [], model_max_length=77)
    ends = {"bos_token_id": 0, "eos_token_id": len(pieces) - 1}
    return cls(transformers.CLIPTextConfig(vocab_size=len(pieces), projection_dim=32, **ends, **_CLIP)), tokenizer


def _t5(width=32):
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase)]
    config = transformers.T5Config(vocab_size=len(pieces), d_model=width, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config), transformers.T5Tokenizer(pieces, extra_ids=0, model_max_length=512)


def _vae(**more):
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return diffusers.AutoencoderKL(block_out_channels=(8,) * 4, norm_num_groups=2, **blocks, **more)


def _unet(**more):
    return diffusers.UNet2DConditionModel(
        sample_size=4,
        block_out_channels=(16, 16),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        **more,
    )


def _stable_diffusion(cls=diffusers.StableDiffusionPipeline, channels=4):
    """Its scheduler takes a step more than it is asked for, and its safety checker passes everything."""
    vision = _CLIP | {"image_size": 32, "patch_size": 16}
    checker = StableDiffusionSafetyChecker(transformers.CLIPConfig(vision_config=vision, projection_dim=8))
    processor = transformers.CLIPImageProcessor(size=32, crop_size=32)
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, steps_offset=1)
    unet = _unet(cross_attention_dim=32, in_channels=channels)
    return cls(_vae(), *_clip(), unet, scheduler, checker, processor)


def _sdxl():
    """Its scheduler draws noise at every step."""
    (first, tokenizer), (second, _) = _clip(), _clip(transformers.CLIPTextModelWithProjection)
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8}
    unet = _unet(cross_attention_dim=64, projection_class_embeddings_input_dim=80, **added)
    scheduler = diffusers.EulerAncestralDiscreteScheduler()
    return diffusers.StableDiffusionXLPipeline(_vae(), first, second, tokenizer, tokenizer, unet, scheduler)


def _sd3():
    (first, tokenizer), (second, _) = (_clip(transformers.CLIPTextModelWithProjection) for _ in range(2))
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 64, "caption_projection_dim": 16}
    transformer = diffusers.SD3Transformer2DModel(4, 2, 16, 2, pooled_projection_dim=64, **sizes)
    models = transformer, diffusers.FlowMatchEulerDiscreteScheduler(), _vae(shift_factor=0.1, latent_channels=16)
    return diffusers.StableDiffusion3Pipeline(*models, first, tokenizer, second, tokenizer, *_t5(64))


def _stochastic_sd3():
    """Its scheduler draws noise at every step, from torch's global generator."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    return diffusers.StableDiffusion3Pipeline(**_sd3().components | {"scheduler": scheduler})


def _lcm():
    unet, scheduler = _unet(cross_attention_dim=32, time_cond_proj_dim=8), diffusers.LCMScheduler()
    return diffusers.LatentConsistencyModelPipeline(_vae(), *_clip(), unet, scheduler, None, None, None, False)


def _flow_scheduler():
    """With Euler's, FLUX and Qwen-Image would go to their families."""
    return diffusers.UniPCMultistepScheduler(
        use_flow_sigmas=True, prediction_type="flow_prediction", use_dynamic_shifting=True
    )


def _flux(cls=diffusers.FluxPipeline):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "axes_dims_rope": (4, 6, 6)}
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, pooled_projection_dim=32, guidance_embeds=True, **sizes
    )
    return cls(_flow_scheduler(), _vae(shift_factor=0.1), *_clip(), *_t5(), transformer)


def _qwen_image():
    """It does not pad its prompts."""
    tokenizer = transformers.Qwen2Tokenizer({piece: i for i, piece in enumerate(["<|endoftext|>", *_BYTES])}, [])
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e6}
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.Qwen2_5_VLConfig(
        text_config=_CLIP | ends | {"vocab_size": len(tokenizer), "num_key_value_heads": 2, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
    )
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "axes_dims_rope": (4, 6, 6)}
    return diffusers.QwenImagePipeline(
        _flow_scheduler(),
        diffusers.AutoencoderKLQwenImage(4, 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4),
        transformers.Qwen2_5_VLForConditionalGeneration(config),
        tokenizer,
        diffusers.QwenImageTransformer2DModel(in_channels=16, out_channels=4, num_layers=2, **sizes),
    )


def _flux2():
    """It takes several reference images."""
    tokenizer = transformers.Qwen2Tokenizer({piece: i for i, piece in enumerate(["<|endoftext|>", *_BYTES])}, [])
    tokenizer.chat_template = "{{ messages[0].content }}"
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 8,
    }
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(vocab_size=257, num_hidden_layers=27, **sizes))
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=(8,) * 4, norm_num_groups=2, latent_channels=4, **blocks)
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 24, "axes_dims_rope": (4,) * 4}
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16, num_layers=1, num_single_layers=1, guidance_embeds=False, **sizes
    )
    return diffusers.Flux2KleinPipeline(_flow_scheduler(), vae, encoder, tokenizer, transformer, is_distilled=True)


def _pixart():
    """It masks the padding of its prompts, and scales any size to one that it was trained on."""
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "cross_attention_dim": 16, "caption_channels": 32}
    transformer = diffusers.PixArtTransformer2DModel(num_layers=1, sample_size=32, **sizes)
    encoder, tokenizer = _t5()
    return diffusers.PixArtSigmaPipeline(tokenizer, encoder, _vae(), transformer, diffusers.DDIMScheduler())


def _bria():
    """It compares its scheduler's class with Euler's, which a subclass would not equal."""
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 32, "axes_dims_rope": (4, 6, 6)}
    transformer = diffusers.BriaTransformer2DModel(in_channels=16, num_layers=1, num_single_layers=1, **sizes)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.BriaPipeline(transformer, scheduler, _vae(shift_factor=0.1), *_t5())


def _sana_sprint():
    """Its defaults are only for two steps."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "cross_attention_dim": 8, "caption_channels": 32}
    sizes |= {"num_cross_attention_heads": 2, "cross_attention_head_dim": 4, "guidance_embeds": True}
    transformer = diffusers.SanaTransformer2DModel(4, 4, num_layers=1, sample_size=32, **sizes)
    blocks = {"block_types": "ResBlock", "block_out_channels": (4,) * 6, "layers_per_block": (1,) * 6}
    blocks |= {"qkv_multiscales": ((),) * 6}
    vae = diffusers.AutoencoderDC(
        latent_channels=4,
        downsample_block_type="conv",
        upsample_block_type="interpolate",
        **{f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in blocks.items()},
    )
    encoder, tokenizer = _t5()
    return diffusers.SanaSprintPipeline(tokenizer, encoder, vae, transformer, diffusers.SCMScheduler())


def _pag():
    """It gives its UNet other attention processors for the time of a call, and so keeps a request's state there."""
    parts = _stable_diffusion().components | {"safety_checker": None}
    return diffusers.StableDiffusionPAGPipeline(**parts, requires_safety_checker=False)


def _kandinsky():
    """It combines two pipelines, each with a scheduler and a denoiser of its own."""
    encoder, tokenizer = _clip(transformers.CLIPTextModelWithProjection)
    vision = transformers.CLIPVisionConfig(image_size=32, patch_size=16, projection_dim=32, **_CLIP)
    prior = diffusers.PriorTransformer(num_attention_heads=2, attention_head_dim=8, num_layers=1, embedding_dim=32)
    prior.clip_std.data.fill_(1)
    by_image = {"addition_embed_type": "image", "encoder_hid_dim": 32, "encoder_hid_dim_type": "image_proj"}
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return diffusers.KandinskyV22CombinedPipeline(
        unet=_unet(cross_attention_dim=32, out_channels=8, **by_image),
        scheduler=diffusers.DDIMScheduler(),
        movq=diffusers.VQModel(block_out_channels=(8,) * 4, norm_num_groups=2, latent_channels=4, **blocks),
        prior_prior=prior,
        prior_image_encoder=transformers.CLIPVisionModelWithProjection(vision),
        prior_text_encoder=encoder,
        prior_tokenizer=tokenizer,
        prior_scheduler=diffusers.UnCLIPScheduler(prediction_type="sample"),
        prior_image_processor=transformers.CLIPImageProcessor(size=32, crop_size=32),
    )


def _letters():
    tokenizer = transformers.Qwen2Tokenizer({piece: i for i, piece in enumerate(["<|endoftext|>", *_BYTES])}, [])
    tokenizer.chat_template = "{{ messages[0].content }}"
    return tokenizer


def _modular_z_image():
    """Its denoiser takes and returns lists of tensors."""
    sizes = {"dim": 32, "n_heads": 2, "n_kv_heads": 2, "cap_feat_dim": 32, "axes_dims": [4, 6, 6]}
    transformer = diffusers.ZImageTransformer2DModel(in_channels=4, n_layers=1, n_refiner_layers=1, **sizes)
    encoder = transformers.Qwen3Model(transformers.Qwen3Config(vocab_size=257, num_key_value_heads=2, **_CLIP))
    transformer.x_pad_token.data.normal_()
    transformer.cap_pad_token.data.normal_()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=6.0)
    parts = diffusers.ZImagePipeline(scheduler, _vae(shift_factor=0.1), encoder, _letters(), transformer).components
    return _modular(diffusers.ZImageModularPipeline, parts)


def _cogvideox(cls=diffusers.CogVideoXPipeline, channels=4):
    """Its RoPE is a pair of tensors without a batch axis, and its scheduler's `step` has arguments of its own."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "time_embed_dim": 8, "text_embed_dim": 32}
    sizes |= {"sample_width": 6, "sample_height": 4, "sample_frames": 9, "use_rotary_positional_embeddings": True}
    transformer = diffusers.CogVideoXTransformer3DModel(in_channels=channels, out_channels=4, num_layers=1, **sizes)
    vae = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    encoder, tokenizer = _t5()
    return cls(tokenizer, encoder, vae, transformer, diffusers.CogVideoXDPMScheduler(prediction_type="v_prediction"))


def _hunyuan_video():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "rope_axes_dim": (4, 6, 6)}
    sizes |= {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    transformer = diffusers.HunyuanVideoTransformer3DModel(4, 4, text_embed_dim=32, pooled_projection_dim=32, **sizes)
    vae = diffusers.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2
    )
    encoder = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=257, **_CLIP | {"num_hidden_layers": 3}))
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", "▁a", *"cdgot")]
    tokenizer = transformers.T5Tokenizer(pieces, extra_ids=0)  # with more pieces, its template would fill the prompt
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0)
    return diffusers.HunyuanVideoPipeline(encoder, tokenizer, transformer, vae, scheduler, *_clip())


def _animatediff():
    """Its UNet passes some linear layers their input by name."""
    motion = {"motion_layers_per_block": 1, "motion_norm_num_groups": 4, "motion_num_attention_heads": 2}
    adapter = diffusers.MotionAdapter(block_out_channels=(16, 16), **motion)
    unet = _unet(cross_attention_dim=32)
    return diffusers.AnimateDiffPipeline(_vae(), *_clip(), unet, adapter, diffusers.DDIMScheduler())


def _ltx():
    """From an image, it draws the noise for its VAE on the VAE's device."""
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "cross_attention_dim": 32, "caption_channels": 32}
    transformer = diffusers.LTXVideoTransformer3DModel(4, 4, num_layers=1, **sizes)
    blocks = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
    decoder = {f"decoder_{name}": value for name, value in blocks.items()}
    vae = diffusers.AutoencoderKLLTXVideo(latent_channels=4, timestep_conditioning=True, **blocks, **decoder)
    return diffusers.LTXImageToVideoPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, *_t5(), transformer)


def _ltx2():
    """It also generates sound, with a copy of its scheduler, and calls its denoiser three times in a step."""
    text = _CLIP | {"vocab_size": 257, "num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 8}
    vision = _CLIP | {"image_size": 32, "patch_size": 16}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    heads = {"num_attention_heads": 2, "attention_head_dim": 16}
    connector = {f"connector_{name}": size for name, size in heads.items()}
    connector |= {"connector_num_layers": 1, "connector_num_learnable_registers": None}
    connectors = diffusers.LTX2TextConnectors(
        caption_channels=32,
        text_proj_in_factor=2,
        **{f"{kind}_{name}": size for kind in ("video", "audio") for name, size in connector.items()},
    )
    sizes = heads | {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32}
    transformer = diffusers.LTX2VideoTransformer3DModel(
        **sizes, **{f"audio_{name}": size for name, size in sizes.items()}, num_layers=1, caption_channels=32
    )
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8, 16, 32, 64),
        decoder_block_out_channels=(16, 32, 64),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
        decoder_spatial_padding_mode="zeros",  # reflection needs more than one latent along each side
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(4, num_res_blocks=1, latent_channels=2, mel_bins=8)
    vocoder = LTX2Vocoder(in_channels=16, hidden_channels=64, resnet_kernel_sizes=[3], resnet_dilations=[[1]])
    encoder = transformers.Gemma3ForConditionalGeneration(config)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    return diffusers.LTX2Pipeline(scheduler, vae, audio_vae, encoder, _letters(), connectors, transformer, vocoder)


def _wan_parts():
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "text_dim": 32, "ffn_dim": 48, "num_layers": 1}
    _, tokenizer = _t5()
    config = transformers.UMT5Config(vocab_size=len(tokenizer), d_model=32, d_kv=8, d_ff=32, num_layers=1)
    return {
        "transformer": diffusers.WanTransformer3DModel(in_channels=4, out_channels=4, **sizes),
        "vae": diffusers.AutoencoderKLWan(4, z_dim=4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4),
        "text_encoder": transformers.UMT5EncoderModel(config),
        "tokenizer": tokenizer,
        "scheduler": diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    }


def _modular(cls, parts):
    pipeline = cls()
    pipeline.update_components(**{name: part for name, part in parts.items() if part is not None})
    return pipeline


def _modular_wan_2_2():
    """It has a second transformer for the later steps, with a guider of its own."""
    parts = _wan_parts() | {"transformer_2": _wan_parts()["transformer"]}
    parts["transformer_2"].condition_embedder.text_embedder.linear_2.weight.data *= 20  # so that its guidance matters
    return _modular(diffusers.Wan22ModularPipeline, parts)


def _modular_flux():
    parts = _flux().components | {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)}
    return _modular(diffusers.FluxModularPipeline, parts)


BUILDERS = {
    "sd": _stable_diffusion,
    "sdxl": _sdxl,
    "sd3": _sd3,
    "stochastic-sd3": _stochastic_sd3,
    "lcm": _lcm,
    "bria": _bria,
    "sana-sprint": _sana_sprint,
    "flux": _flux,
    "kontext": lambda: _flux(diffusers.FluxKontextPipeline),
    "flux2": _flux2,
    "qwen": _qwen_image,
    "pixart": _pixart,
    "inpainting": lambda: _stable_diffusion(diffusers.StableDiffusionInpaintPipeline, 9),
    "pag": _pag,
    "kandinsky": _kandinsky,
    "modular-sdxl": lambda: _modular(diffusers.StableDiffusionXLModularPipeline, _sdxl().components),
    "modular-flux": _modular_flux,
    "modular-z-image": _modular_z_image,
}
VIDEO_BUILDERS = {
    "cogvideox": _cogvideox,
    "cogvideox-image": lambda: _cogvideox(diffusers.CogVideoXImageToVideoPipeline, 8),
    "hunyuan-video": _hunyuan_video,
    "animatediff": _animatediff,
    "ltx-image": _ltx,
    "ltx2": _ltx2,
    "modular-wan": lambda: _modular(diffusers.WanModularPipeline, _wan_parts()),
    "modular-wan-2.2": _modular_wan_2_2,
}


def kind_of(name):
    return "video" if name in VIDEO_BUILDERS else "image"


def save(folder, name):
    torch.manual_seed(0)
    pipeline = (BUILDERS | VIDEO_BUILDERS)[name]()
    for key, weight in pipeline.transformer.named_parameters() if "transformer" in pipeline.components else ():
        if key.endswith("add_v_proj.weight"):  # so that the prompt matters more, and its padding would too
            weight.data *= 20
    if name in VIDEO_BUILDERS:  # whose frames would follow more from the biases than from the latents
        for key, weight in pipeline.vae.named_parameters():
            weight.data *= 0.1 if key.endswith("bias") else 1
    pipeline.save_pretrained(str(folder))
    return folder


@functools.cache
def _stock(folder, cls=diffusers.DiffusionPipeline):
    if (folder / "modular_model_index.json").exists():
        pipeline = diffusers.ModularPipeline.from_pretrained(str(folder))
        pipeline.load_components([name for name in pipeline.pretrained_component_names if (folder / name).is_dir()])
    else:
        pipeline = cls.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock_output(folder, prompt, seed, **options):
    """Returns what diffusers' pipeline returns for a request's parameters, by the names of its fields."""
    stock = _stock(folder)
    options = _card_values(stock) | options | {"prompt": prompt, "generator": torch.Generator().manual_seed(seed)}
    if isinstance(stock, diffusers.ModularPipeline):
        stock = copy.copy(stock)
        if hasattr(stock, "guider") and "guidance_scale" in options:
            scale = options.pop("guidance_scale")
            for name in {"guider", "guider_2"} & stock.components.keys():
                setattr(stock, name, getattr(stock, name).new(guidance_scale=scale))
        return stock(**options).values
    if isinstance(stock, diffusers.QwenImagePipeline) and "guidance_scale" in options:
        options["true_cfg_scale"] = options.pop("guidance_scale")
    if "image" in options and isinstance(stock, diffusers.LTX2Pipeline):
        stock = _stock(folder, diffusers.LTX2ImageToVideoPipeline)
    elif "image" in options and "num_frames" not in options:
        masked = "mask_image" in options
        stock = _stock(folder, diffusers.AutoPipelineForInpainting if masked else diffusers.AutoPipelineForImage2Image)
    return stock(**options)


def _card_values(stock):
    """Returns what the model cards pass to diffusers in place of its defaults."""
    values = {
        "QwenImagePipeline": {"negative_prompt": " "},
        "FluxKontextPipeline": {"guidance_scale": 2.5},
        "ZImageModularPipeline": {"guidance_scale": 4.0},
        "WanModularPipeline": {"negative_prompt": WAN_NEGATIVE_PROMPT},
        "Wan22ModularPipeline": {"negative_prompt": WAN_NEGATIVE_PROMPT},
    }
    return values.get(type(stock).__name__, {})


def expected(folder, prompt, seed, **options):
    return stock_output(folder, prompt, seed, **options)["images"][0]


def expected_frames(folder, prompt, seed, **options):
    """As [frames, height, width, 3], also for an image."""
    output = stock_output(folder, prompt, seed, output_type="np", **options)
    pixels = next(output[name] for name in ("images", "frames", "videos") if name in output)
    return (pixels.reshape(-1, *pixels.shape[-3:]) * 255).round().astype(int)
