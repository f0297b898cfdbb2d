"""The sampling values that the authors of published diffusion checkpoints give in their model cards.

diffusers has one set of defaults for a pipeline class, and those are wrong for a distilled checkpoint of that class.
A checkpoint is recognized by its config where that tells, and otherwise by its name.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from omni_backend.loading.checkpoint import Checkpoint

T = TypeVar("T")

Z_IMAGE_TURBO_SHIFT = 3.0  # the base model has 6
QWEN_NEGATIVE_PROMPT = " "  # diffusers guides Qwen-Image only if there is a negative prompt
WAN_NEGATIVE_PROMPT = (
    "色调艳丽,过曝,静态,细节模糊不清,字幕,风格,作品,画作,画面,静止,整体发灰,最差质量,低质量,JPEG压缩残留,"
    "丑陋的,残缺的,多余的手指,画得不好的手部,画得不好的脸部,畸形的,毁容的,形态畸形的肢体,手指融合,"
    "静止不动的画面,杂乱的背景,三条腿,背景人很多,倒着走"
)


@dataclass(frozen=True)
class ModelCard:
    """Holds a checkpoint's defaults, by diffusers' names for them. None leaves the default of its pipeline class."""

    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    negative_prompt: str | None = None
    max_sequence_length: int | None = None
    strength: float | None = None  # for image to image, without a mask
    width: int | None = None
    height: int | None = None
    num_frames: int | None = None
    fps: float | None = None  # for a pipeline class that does not take the frame rate


def model_card(checkpoint: Checkpoint) -> ModelCard:
    """Returns the values for a diffusers checkpoint, which are all None for one that is not known."""
    for class_prefix, find_card in _FINDERS.items():
        if checkpoint.architecture.startswith(class_prefix):
            return find_card(checkpoint)
    return ModelCard()


def given_or(given: T | None, default: T) -> T:
    """Returns the default only for None, since 0 and an empty prompt are values too."""
    return default if given is None else given


def _is_named(checkpoint: Checkpoint, pattern: str) -> bool:
    """Searches the checkpoint's names for a regular expression. Only their letters and digits count, in lower case."""
    folder = checkpoint.folder
    if folder.parent.name == "snapshots":  # the hub's cache has models--ORG--NAME/snapshots/COMMIT
        folder = folder.parent.parent
    saved_from = str(checkpoint.pipeline_index().get("_name_or_path", ""))
    names = [re.sub("[^a-z0-9]", "", name.lower()) for name in (folder.name, saved_from)]
    return any(re.search(pattern, name) for name in names)


def _flux(checkpoint: Checkpoint) -> ModelCard:
    if not checkpoint.read_json("transformer/config.json").get("guidance_embeds"):  # FLUX.1-schnell
        return ModelCard(num_inference_steps=4, guidance_scale=0.0, max_sequence_length=256)
    if checkpoint.architecture == "FluxKontextPipeline":
        return ModelCard(guidance_scale=2.5)
    if _is_named(checkpoint, "flux1krea"):
        return ModelCard(guidance_scale=4.5)
    if _is_named(checkpoint, "flux1dev"):
        return ModelCard(num_inference_steps=50, guidance_scale=3.5)
    return ModelCard()


def _klein(checkpoint: Checkpoint) -> ModelCard:
    if checkpoint.pipeline_index().get("is_distilled"):
        return ModelCard(num_inference_steps=4, guidance_scale=1.0)
    return ModelCard()


def _qwen_image(checkpoint: Checkpoint) -> ModelCard:
    if checkpoint.architecture == "QwenImageEditPlusPipeline":
        return ModelCard(num_inference_steps=40, negative_prompt=QWEN_NEGATIVE_PROMPT)
    return ModelCard(negative_prompt=QWEN_NEGATIVE_PROMPT)


def _z_image(checkpoint: Checkpoint) -> ModelCard:
    base = ModelCard(guidance_scale=4.0)
    # Turbo's card asks for 9 steps, for 8 forward passes. It was written when diffusers' last step did nothing.
    turbo = ModelCard(num_inference_steps=8, guidance_scale=0.0)
    if _is_named(checkpoint, "zimage(base)?$|deturbo"):
        return base
    has_turbo_schedule = checkpoint.read_json("scheduler/scheduler_config.json").get("shift") == Z_IMAGE_TURBO_SHIFT
    return turbo if has_turbo_schedule or _is_named(checkpoint, "turbo") else base


def _wan(checkpoint: Checkpoint) -> ModelCard:
    index = checkpoint.pipeline_index()
    has_two_transformers = index.get("boundary_ratio") is not None
    if index.get("expand_timesteps"):  # Wan 2.2's 5B, which was trained at one resolution
        return ModelCard(negative_prompt=WAN_NEGATIVE_PROMPT, width=1280, height=704, num_frames=121)
    if has_two_transformers and checkpoint.architecture == "WanImageToVideoPipeline":
        return ModelCard(negative_prompt=WAN_NEGATIVE_PROMPT, num_inference_steps=40, guidance_scale=3.5)
    if has_two_transformers:
        return ModelCard(
            negative_prompt=WAN_NEGATIVE_PROMPT, num_inference_steps=40, guidance_scale=4.0, guidance_scale_2=3.0
        )
    if _is_named(checkpoint, "14b720p"):
        return ModelCard(negative_prompt=WAN_NEGATIVE_PROMPT, width=1280, height=720)
    return ModelCard(negative_prompt=WAN_NEGATIVE_PROMPT)


def _stable_diffusion_3(checkpoint: Checkpoint) -> ModelCard:
    if _is_named(checkpoint, "35largeturbo"):
        return ModelCard(num_inference_steps=4, guidance_scale=0.0)
    if _is_named(checkpoint, "35medium$"):
        return ModelCard(num_inference_steps=40, guidance_scale=4.5)
    if _is_named(checkpoint, "35large$"):
        return ModelCard(num_inference_steps=28, guidance_scale=3.5)
    return ModelCard()


def _stable_diffusion(checkpoint: Checkpoint) -> ModelCard:
    if checkpoint.pipeline_index().get("scheduler") == ["diffusers", "LCMScheduler"]:
        embeds_guidance = checkpoint.read_json("unet/config.json").get("time_cond_proj_dim")
        return ModelCard(num_inference_steps=4, guidance_scale=8.0 if embeds_guidance else 1.0)
    if _is_named(checkpoint, "sdturbo|sdxlturbo"):
        return ModelCard(num_inference_steps=1, guidance_scale=0.0, strength=0.5)
    return ModelCard()


def _krea_2(checkpoint: Checkpoint) -> ModelCard:
    if checkpoint.pipeline_index().get("is_distilled"):
        return ModelCard(num_inference_steps=8, guidance_scale=0.0)
    return ModelCard()


def _ernie_image(checkpoint: Checkpoint) -> ModelCard:
    if _is_named(checkpoint, "ernieimageturbo"):
        return ModelCard(num_inference_steps=8, guidance_scale=1.0)
    return ModelCard()


def _cogvideox(checkpoint: Checkpoint) -> ModelCard:
    is_1_5 = checkpoint.read_json("transformer/config.json").get("patch_size_t")
    return ModelCard(fps=16.0 if is_1_5 else 8.0)


# By the start of the pipeline's class name. The first match counts.
_FINDERS: dict[str, Callable[[Checkpoint], ModelCard]] = {
    "FluxPipeline": _flux,
    "FluxKontextPipeline": _flux,
    "Flux2Klein": _klein,
    "QwenImagePipeline": _qwen_image,
    "QwenImageEdit": _qwen_image,
    "ZImage": _z_image,
    "Wan": _wan,
    "StableDiffusion3": _stable_diffusion_3,
    "StableDiffusion": _stable_diffusion,
    "Krea2": _krea_2,
    "ErnieImage": _ernie_image,
    "CogVideoX": _cogvideox,
    "LTX2": lambda checkpoint: ModelCard(num_frames=121),
}
