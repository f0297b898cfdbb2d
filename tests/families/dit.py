"""Small random checkpoints of the diffusion transformers, their cases, and what diffusers' pipelines make of those."""

import base64
import copy
import functools
import inspect
import io
import json
import sys
from dataclasses import dataclass, field
from unittest import mock

import av
import diffusers
import numpy as np
import peft
import torch
import transformers
from PIL import Image, ImageDraw

from omni_backend.models.qwen_image import encoder as qwen_encoder
from omni_backend.runners.model_cards import WAN_NEGATIVE_PROMPT
from tests.families.whole import _BYTES, _CLIP, _clip, _t5, _vae
from tests.support.pictures import file_of, noise_png

_HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
_MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_CHAT = "user {{ messages[0].content }} bot {% if not enable_thinking %}no thought{% endif %}"


def _euler(**settings):
    return diffusers.FlowMatchEulerDiscreteScheduler(**settings)


def _letters():
    pieces = {piece: i for i, piece in enumerate(["<|endoftext|>", *_BYTES])}
    tokenizer = transformers.Qwen2Tokenizer(pieces, [], chat_template=_CHAT)
    tokenizer.add_tokens(_MARKS, special_tokens=True)
    return tokenizer


def _qwen3(cls, layers):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(vocab_size=300, num_hidden_layers=layers, head_dim=8, **sizes)
    model = cls(config)
    model.get_input_embeddings().weight.data.normal_()
    return model, _letters()


def _statistics(channels):
    return {"latents_mean": torch.randn(channels).tolist(), "latents_std": (torch.rand(channels) + 0.5).tolist()}


def _flux(cls=diffusers.FluxPipeline, guidance_embeds=True):
    sizes = {"joint_attention_dim": 32, "axes_dims_rope": (4, 6, 6), "pooled_projection_dim": 32, **_HEADS}
    layers = {"num_layers": 2, "num_single_layers": 2}
    model = diffusers.FluxTransformer2DModel(1, 16, guidance_embeds=guidance_embeds, **layers, **sizes)
    return cls(_euler(use_dynamic_shifting=True), _vae(shift_factor=0.1, scaling_factor=0.8), *_clip(), *_t5(), model)


def _flux2_parts(guidance_embeds):
    sizes = {"joint_attention_dim": 48, "axes_dims_rope": (4, 4, 4, 4), "guidance_embeds": guidance_embeds, **_HEADS}
    model = diffusers.Flux2Transformer2DModel(in_channels=16, num_layers=2, num_single_layers=2, **sizes)
    vae = diffusers.AutoencoderKLFlux2(block_out_channels=(8,) * 4, norm_num_groups=2, latent_channels=4)
    vae.bn.running_mean.normal_()
    vae.bn.running_var.uniform_(0.5, 2)
    return {"scheduler": _euler(use_dynamic_shifting=True), "vae": vae, "transformer": model}


def _klein():
    parts = _flux2_parts(guidance_embeds=False)
    encoder, tokenizer = _qwen3(transformers.Qwen3ForCausalLM, 28)
    return diffusers.Flux2KleinPipeline(text_encoder=encoder, tokenizer=tokenizer, **parts)


def _flux2_dev():
    """Its tokenizer would add a first token that the template has already."""
    tokenizer = _letters()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
    tokenizer.add_bos_token = True
    template = "<s>{{ messages[0].content[0].text[:12] }} user {{ messages[1].content[0].text }}"
    processor = transformers.PixtralProcessor(transformers.PixtralImageProcessor(), tokenizer, chat_template=template)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 1, "head_dim": 8}
    text = sizes | {"vocab_size": 300, "num_hidden_layers": 33, "num_key_value_heads": 1, "initializer_range": 0.2}
    config = transformers.Mistral3Config(text_config=text, vision_config=sizes | {"num_hidden_layers": 1})
    encoder = transformers.Mistral3ForConditionalGeneration(config)
    return diffusers.Flux2Pipeline(text_encoder=encoder, tokenizer=processor, **_flux2_parts(guidance_embeds=True))


def _qwen(cls=diffusers.QwenImagePipeline, **more):
    tokenizer = _letters()
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e6}
    text = _CLIP | {"bos_token_id": 0, "eos_token_id": 0, "num_key_value_heads": 2, "rope_parameters": rope}
    names = "image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id"
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"vocab_size": len(tokenizer)},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
        **dict(zip(names, tokenizer.convert_tokens_to_ids(_MARKS), strict=True)),
    )
    sizes = {"joint_attention_dim": 32, "axes_dims_rope": (4, 6, 6), **_HEADS, **more}
    parts = {
        "scheduler": _euler(use_dynamic_shifting=True, shift_terminal=0.02, max_image_seq_len=8192, max_shift=0.9),
        "vae": diffusers.AutoencoderKLQwenImage(4, 4, num_res_blocks=1, **_statistics(4)),
        "text_encoder": transformers.Qwen2_5_VLForConditionalGeneration(config),
        "transformer": diffusers.QwenImageTransformer2DModel(in_channels=16, out_channels=4, num_layers=2, **sizes),
    }
    if cls is not diffusers.QwenImagePipeline:
        images = transformers.Qwen2VLImageProcessorPil(size={"shortest_edge": 56**2, "longest_edge": 224**2})
        parts["processor"] = transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor())
    return cls(tokenizer=tokenizer, **parts)


def _z_image():
    heads = _HEADS["num_attention_heads"]
    sizes = {"dim": 16 * heads, "n_heads": heads, "n_kv_heads": heads, "cap_feat_dim": 16, "axes_dims": [4, 6, 6]}
    # With the two refiners first, two pipeline ranks need this many main blocks for each to get one.
    model = diffusers.ZImageTransformer2DModel(in_channels=4, n_layers=4, n_refiner_layers=1, **sizes)
    vae = _vae(shift_factor=0.1, scaling_factor=0.8)
    return diffusers.ZImagePipeline(_euler(shift=6.0), vae, *_qwen3(transformers.Qwen3Model, 2), model)


def _wan(cls=diffusers.WanPipeline, experts=1, vae=None, settings=None, **more):
    def model():
        sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "ffn_dim": 48, "num_layers": 2, **_HEADS}
        return diffusers.WanTransformer3DModel(**sizes | more)

    encoder, tokenizer = _t5()
    config = transformers.UMT5Config(vocab_size=encoder.config.vocab_size, d_model=32, d_kv=8, d_ff=32, num_layers=1)
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    parts = {name: model() for name in ("transformer", "transformer_2")[:experts]} | (settings or {})
    if "image_dim" in more:
        vision = transformers.CLIPVisionConfig(image_size=32, patch_size=16, **_CLIP)
        parts["image_encoder"] = transformers.CLIPVisionModel(vision)
        parts["image_processor"] = transformers.CLIPImageProcessorPil(size=32, crop_size=32)
    vae = diffusers.AutoencoderKLWan(4, z_dim=4, num_res_blocks=1, **_statistics(4), **vae or {})
    return cls(
        tokenizer, transformers.UMT5EncoderModel(config), vae, diffusers.UniPCMultistepScheduler(**flow), **parts
    )


_FROM_IMAGE = diffusers.WanImageToVideoPipeline
_PATCHED = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
BUILDERS = {
    "flux": _flux,
    "kontext": lambda: _flux(diffusers.FluxKontextPipeline),
    "klein": _klein,
    "flux2-dev": _flux2_dev,
    "qwen": _qwen,
    "qwen-edit": lambda: _qwen(diffusers.QwenImageEditPipeline),
    "qwen-edit-plus": lambda: _qwen(diffusers.QwenImageEditPlusPipeline, zero_cond_t=True),
    "z-image": _z_image,
    "wan": _wan,
    "wan-image": lambda: _wan(_FROM_IMAGE, in_channels=12, image_dim=32, added_kv_proj_dim=32),
    "wan22-image": lambda: _wan(_FROM_IMAGE, 2, settings={"boundary_ratio": 0.8}, in_channels=12),
    "wan22-5b": lambda: _wan(vae=_PATCHED, settings={"expand_timesteps": True}),
}
# How each is split over two ranks.
SPLITS = {
    "flux": "sequence",
    "kontext": "tensor",
    "klein": "tensor",
    "flux2-dev": "sequence",
    "qwen": "tensor",
    "qwen-edit": "sequence",
    "qwen-edit-plus": "cfg",
    "z-image": "tensor",
    "wan": "cfg",
    "wan-image": "sequence",
    "wan22-image": "tensor",
    "wan22-5b": "tensor",
}


def kind_of(name):
    return "video" if name.startswith("wan") else "image"


def save(folder, name, heads=2):
    """Norms and paddings start as ones and zeros, which would hide a mix-up, and the prompt would count for little."""
    torch.manual_seed(0)
    with mock.patch.dict(_HEADS, num_attention_heads=heads):
        pipeline = BUILDERS[name]()
    for model in filter(None, (pipeline.transformer, getattr(pipeline, "transformer_2", None))):
        for key, weight in model.named_parameters():
            if ("norm" in key and weight.ndim == 1) or key.endswith("pad_token"):
                weight.data += 0.3 * torch.randn(weight.shape)
            elif any(each in key for each in ("add_v_proj", "attn2.to_v", "to_v.", "to_out", "proj_out.weight")):
                weight.data *= 2
    if "z_dim" in pipeline.vae.config:  # whose pictures would follow more from its biases than from the latents
        for key, weight in pipeline.vae.named_parameters():
            weight.data *= 0.1 if key.endswith("bias") else 1
        pipeline.vae.decoder.conv_out.weight.data *= 2
    pipeline.save_pretrained(folder)
    return folder


def save_adapter(file, folder, seed=0):
    """On every linear layer of the transformer, as diffusers' training scripts save it, with an alpha of its own."""
    torch.manual_seed(seed)
    pipeline = load(folder)
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False)
    config.target_modules = [
        name for name, each in pipeline.transformer.named_modules() if type(each) is torch.nn.Linear
    ]
    pipeline.transformer.add_adapter(config)
    layers = {key: 0.4 * x for key, x in peft.get_peft_model_state_dict(pipeline.transformer).items()}
    options = {"weight_name": file.name, "transformer_lora_adapter_metadata": config.to_dict()}
    pipeline.save_lora_weights(file.parent, transformer_lora_layers=layers, **options)
    return file


@dataclass(frozen=True)
class Case:
    prompt: str
    params: dict
    images: tuple = ()
    mask: bytes | None = None
    pipeline: str | None = None  # diffusers' class for it, if that is not the checkpoint's
    theirs: dict = field(default_factory=dict)  # what that takes otherwise than we do

    def submit(self, local, **more):
        mask = {"mask": [base64.b64encode(self.mask)]} if self.mask else {}
        return local.submit(self.prompt, list(map(base64.b64encode, self.images)), tensors=mask, **self.params | more)

    def ask(self, client, kind, **more):
        """Of a server."""
        options = {"images": self.images, **({"mask": self.mask} if self.mask else {}), **self.params | more}
        answer = getattr(client, kind)(self.prompt, **options)
        return frames_of(*answer.image_files, *answer.video_files)

    def but(self, **params):
        return Case(self.prompt, self.params | params, self.images, self.mask, self.pipeline, self.theirs)


def _case(prompt, seed, width=None, height=None, steps=3, images=(), mask=None, pipeline=None, theirs=None, **more):
    size = {"width": width, "height": height} if width else {}
    params = {"seed": seed, "num_inference_steps": steps, **size, **more}
    return Case(prompt, params, tuple(images), mask, pipeline, theirs or {})


def _video(*arguments, frames=5, **more):
    return _case(*arguments, num_frames=frames, output_format="apng", **more)


def _oval(width, height):
    mask = Image.new("L", (width, height))
    ImageDraw.Draw(mask).ellipse((width // 5, height // 6, width * 3 // 4, height * 2 // 3), 255)
    return file_of(mask)


def _filled(file, mask, colour):
    image = Image.open(io.BytesIO(file)).convert("RGBA" if len(colour) == 4 else "RGB")
    image.paste(colour, mask=Image.open(io.BytesIO(mask)))
    return file_of(image)


# The settings that give encoding, and then decoding too, a stage of its own.
TWO = "stages.encoder.role=encode", "stages.diffusion.role=denoise"
THREE = "stages.encoder.role=encode", "stages.diffusion.role=diffuse", "stages.vae.role=render"
LONG = "a red house by the old green tree in the rain"
PHOTO = noise_png(96, 64, 1)
SECOND = noise_png(70, 100, 2)
MASK = _oval(96, 64)
PHOTO_WITH_HOLE = _filled(PHOTO, MASK, (0, 0, 0, 0))
PHOTO_WITH_WHITE_HOLE = _filled(PHOTO, MASK, (255, 255, 255))
_GUIDED = {"negative_prompt": "dark and blurred", "true_cfg_scale": 3}


def _edits(prefix, size=(64, 48)):
    return {
        "from an image": _case("a dog", 4, *size, 5, [PHOTO], pipeline=f"{prefix}Img2ImgPipeline"),
        "masked": _case("a fox", 5, *size, 4, [PHOTO], MASK, f"{prefix}InpaintPipeline", strength=0.8),
    }


# Each model's first two are quick, and differ in all that a step can mix.
CASES = {
    "flux": {
        "plain": _case("a cat", 1, 48, 32),
        "guided": _case(LONG, 2, 32, 80, 4, guidance_scale=6, **_GUIDED),
        **_edits("Flux"),
    },
    "kontext": {
        "small": _case("a cat", 1, 64, 64, theirs={"max_area": 64 * 64}),
        "edit": _case("add a hat", 2, 64, 64, 2, [SECOND], theirs={"max_area": 64 * 64}),
        "masked": _case("a fox", 3, 96, 64, 3, [PHOTO], MASK, "FluxKontextInpaintPipeline", {"_auto_resize": False}),
    },
    "klein": {
        "plain": _case("a cat", 1, 48, 32, guidance_scale=1),
        "guided": _case(LONG, 2, 32, 80, 4),
        "references": _case("join them", 3, images=[SECOND, PHOTO]),
        "masked": _case("a fox", 4, steps=4, images=[PHOTO], mask=MASK, pipeline="Flux2KleinInpaintPipeline"),
    },
    "flux2-dev": {
        "plain": _case("a cat", 1, 48, 32),
        "guided": _case(LONG, 2, 32, 80, 4, guidance_scale=9),
        "references": _case("join them", 3, images=[SECOND, PHOTO]),
    },
    "qwen": {
        "plain": _case("a cat", 1, 48, 32, true_cfg_scale=1),
        "guided": _case(LONG, 2, 32, 80, 4, **_GUIDED),
        **_edits("QwenImage"),
    },
    "qwen-edit": {
        "edit": _case("add a hat", 1, 48, 32, 2, [PHOTO]),
        "masked": _case("a fox", 2, steps=2, images=[PHOTO], mask=MASK, pipeline="QwenImageEditInpaintPipeline"),
    },
    "qwen-edit-plus": {"edit": _case("join them", 1, 48, 32, 2, [PHOTO, SECOND], **_GUIDED)},
    "z-image": {
        "plain": _case("a cat", 1, 48, 32, guidance_scale=0),
        "guided": _case(LONG, 2, 64, 128, 4, guidance_scale=2, negative_prompt="dark"),
        **_edits("ZImage", (None, None)),
    },
    "wan": {
        "plain": _video("a cat", 1, 48, 32, guidance_scale=1),
        "guided": _video(f"{LONG} &amp;  so on", 2, 32, 64, 4, frames=9, negative_prompt="dark"),
        "shifted": _video("a bird", 4, 32, 32, flow_shift=8),
        "one frame": _video("a dog", 3, 32, 32, frames=1),
    },
    "wan-image": {"edit": _video("it moves", 1, 48, 32, images=[PHOTO])},
    "wan22-image": {
        "edit": _video("it moves", 1, 48, 32, 4, images=[PHOTO], guidance_scale_2=2),
        "to a last frame": _video("it turns", 2, 32, 32, 6, frames=9, images=[PHOTO, SECOND]),
    },
    "wan22-5b": {
        "plain": _video("a cat", 1, 64, 32),
        "edit": _video("it moves", 2, 64, 64, frames=9, images=[PHOTO], pipeline="WanImageToVideoPipeline"),
    },
}


QWEN_EDITS = (
    diffusers.QwenImageEditPipeline,
    diffusers.QwenImageEditPlusPipeline,
    diffusers.QwenImageEditInpaintPipeline,
)


def small_edits(monkeypatch):
    """Qwen's edits scale every image to a megapixel, which takes a minute here. The long tests leave that as it is."""
    for module in (qwen_encoder, *(sys.modules[cls.__module__] for cls in QWEN_EDITS)):
        stock = module.calculate_dimensions
        monkeypatch.setattr(module, "calculate_dimensions", lambda area, ratio, stock=stock: stock(area // 16, ratio))


def load(folder, cls=None):
    pipeline = (getattr(diffusers, cls) if cls else diffusers.DiffusionPipeline).from_pretrained(folder)
    if hasattr(pipeline, "processor"):
        pipeline.processor.image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder / "processor")
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


@functools.cache
def stock(folder, cls=None, adapter=None):
    pipeline = load(folder, cls)
    if adapter:
        pipeline.load_lora_weights(adapter.parent, weight_name=adapter.name, adapter_name="own")
    return pipeline


_known = {}


def expected(folder, case, adapter=None):
    """As [frames, height, width, 3]. `adapter` is the file of the one that the case names."""
    key = folder, adapter, case.prompt, json.dumps(case.params), case.images
    if key not in _known:
        _known[key] = draw(stock(folder, case.pipeline, adapter), case)
    return _known[key]


def card_values(pipeline):
    """Returns what the model cards pass to diffusers in place of its defaults, of the values that a case may lack."""
    name = type(pipeline).__name__
    if name.startswith("FluxKontext"):
        return {"guidance_scale": 2.5}
    if name.startswith("QwenImage"):
        return {"negative_prompt": " "}
    if name.startswith("ZImage"):
        return {"guidance_scale": 4.0}
    if name == "WanImageToVideoPipeline" and pipeline.transformer_2:
        return {"negative_prompt": WAN_NEGATIVE_PROMPT, "guidance_scale": 3.5}
    if name.startswith("Wan"):
        return {"negative_prompt": WAN_NEGATIVE_PROMPT}
    return {}


def draw(pipeline, case):
    options = card_values(pipeline) | case.params | case.theirs
    options["generator"] = torch.Generator().manual_seed(options.pop("seed"))
    if options.pop("lora", None):
        pipeline.set_adapters("own", options.pop("lora_scale", 1.0))
    options.pop("output_format", None)
    if shift := options.pop("flow_shift", None):
        pipeline = copy.copy(pipeline)
        vars(pipeline)["scheduler"] = diffusers.UniPCMultistepScheduler.from_config(
            pipeline.scheduler.config, flow_shift=shift
        )
    if images := [Image.open(io.BytesIO(file)) for file in case.images]:
        if "last_image" in inspect.signature(pipeline.__call__).parameters and images[1:]:
            options["last_image"] = images.pop()
        options["image"] = images if images[1:] else images[0]
    if case.mask:
        options["mask_image"] = Image.open(io.BytesIO(case.mask))
    drawn = pipeline(prompt=case.prompt, output_type="np", **options)[0]
    return (drawn.reshape(-1, *drawn.shape[-3:]) * 255).round().astype(int)


def check(found, case, folder, adapter=None):
    assert largest_error(found, expected(folder, case, adapter if "lora" in case.params else None)) <= 2


def mixed(name):
    """Of other sizes, guidance and adapters."""
    first, *others = CASES[name].values()
    return [first.but(lora="own"), *others[:1], first.but(lora="own", lora_scale=-0.5)]


def frames_of(file):
    with av.open(io.BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]).astype(int)


def drawn(responses):
    last = responses.last()
    return frames_of(base64.b64decode((last["image_output"] if "image_output" in last else last["video_output"])[0]))


def largest_error(ours, theirs):
    assert ours.shape == theirs.shape
    return int(np.abs(ours - theirs).max())
