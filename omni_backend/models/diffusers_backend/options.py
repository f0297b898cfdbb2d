"""Turns a request into the arguments of a pipeline's call, and says what that would ignore, round or cut off."""

import copy
import inspect
import math
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

from diffusers import ModularPipeline, WanModularPipeline
from transformers import CLIPTokenizer, PreTrainedTokenizerBase

from omni_backend.config.params import ImageParams, VideoParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.models.diffusers_backend.edits import check_references, starting_images, steps_left
from omni_backend.models.diffusers_backend.inputs import CallInputs
from omni_backend.models.diffusers_backend.video_options import VideoOptions
from omni_backend.runners.diffusion import TokenCounts, honour_only
from omni_backend.runners.model_cards import ModelCard, given_or
from omni_backend.text.control_tokens import ControlTokens

TOKEN_PIXELS = 16 * 16  # This many pixels of an image or of a latent frame count as one token.
USUAL_SIDE = 1024
USUAL_STEPS = 50
LEAST_SIDE_MULTIPLE = 8
MAX_STEPS = 1000
# These take the place of `guider`: in Wan 2.2 for the second transformer, and in HunyuanImage if a prompt quotes text.
_ALTERNATIVE_GUIDERS = ("guider_2", "ocr_guider")
_BARELY_GUIDED = 1 + 1e-6  # Wan's modular text encoder fails without guidance. This scale gives the same frames.
# Each pipeline has one of these attributes, for the pixels along the side of one latent.
_VAE_SCALE_ATTRIBUTES = (
    "vae_scale_factor_spatial",
    "vae_spatial_compression_ratio",
    "vae_spatial_scale_factor",
    "vae_scale_factor",
)


class Options:
    """Knows one pipeline's arguments and defaults, which it finds out from the pipeline's class and configs."""

    def __init__(self, pipeline: Any, card: ModelCard, takes_images: bool = False, video: bool = False) -> None:
        self.pipeline = pipeline
        self.takes_images = takes_images
        self._card = card
        self._defaults = call_defaults(pipeline)
        # Such a pipeline takes no guidance_scale. Each request's copy of the guider gets it instead.
        self._guider = None if self.takes("guidance_scale") else getattr(pipeline, "guider", None)
        if self._guider is not None:
            self._defaults["guidance_scale"] = self._guider.guidance_scale
        self._defaults |= _card_defaults(card, self._defaults)
        self._honoured = ["negative_prompt", "lora_scale"]
        self._honoured += self._defaults.keys() & {"true_cfg_scale", "strength"}
        if takes_images:
            self._honoured.append("image")
        if self.takes("mask_image"):
            self._honoured.append("mask")

        denoiser = getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None)
        config = getattr(denoiser, "config", {})
        self._embeds_guidance = bool(config.get("guidance_embeds") or config.get("time_cond_proj_dim"))
        # In Qwen-Image, what others call guidance_scale has the name true_cfg_scale.
        self._guidance_is_true_cfg = self._defaults.get("true_cfg_scale", 1) > 1 and not self._embeds_guidance
        self.side_multiple = _side_multiple(pipeline, config)
        self._default_sides = {name: _default_side(pipeline, config, name) for name in ("height", "width")}
        self.video = VideoOptions(pipeline, self._defaults, config, card) if video else None

        tokenizers = [part for part in pipeline.components.values() if isinstance(part, PreTrainedTokenizerBase)]
        self._control_tokens = None
        has_template = hasattr(pipeline, "prompt_template_encode") or any(each.chat_template for each in tokenizers)
        if has_template and len(tokenizers) == 1:  # a second tokenizer would read the escapes as text
            self._control_tokens = ControlTokens(tokenizers[0])
        # These are copies, because the pipeline changes its tokenizers' padding and truncation while we count.
        self._tokenizers = [copy.deepcopy(tokenizer) for tokenizer in tokenizers]
        self._check_length("text_input", "")  # the first call changes the copies too, so it comes before any thread's

    def takes(self, argument: str) -> bool:
        return argument in self._defaults

    def of(self, query: Query, index: int = 0) -> CallInputs:
        """Returns the inputs for one of a request's `n` outputs. Each has the seed after the one before it."""
        params = honour_only(query, *self._honoured)
        prompt = self._escape(query.prompt)
        prompt_tokens = self._check_length("text_input", prompt)
        negative_prompt = self._negative_prompt(params)
        size = self._size(params, edits=bool(query.images) and not self.video)
        steps = self._steps(params)
        arguments: dict[str, Any] = {"prompt": prompt, "num_inference_steps": steps}
        arguments |= self._guidance(params, negative_prompt)
        if negative_prompt is not None:
            arguments["negative_prompt"] = negative_prompt
        if self.takes("intermediate_timesteps") and steps != 2:  # Sana-Sprint's default is only for two steps
            arguments["intermediate_timesteps"] = None
        if self._card.max_sequence_length and self.takes("max_sequence_length"):
            arguments["max_sequence_length"] = self._card.max_sequence_length

        references: tuple[bytes, ...] = ()
        if self.takes("strength") and query.images:
            arguments["strength"] = params.strength or self._defaults["strength"]
            steps = steps_left(self.pipeline, steps, arguments["strength"])
            usual_pixels = math.prod(side or USUAL_SIDE for side in self._default_sides.values())
            arguments |= starting_images(self.pipeline, query, size, self.side_multiple, usual_pixels)
            size = {"height": arguments["image"].height, "width": arguments["image"].width}
        elif query.images:
            references = query.images
            check_references(self.pipeline, references)
        area = size.get("height", USUAL_SIDE) * size.get("width", USUAL_SIDE)
        if self.takes("max_area"):  # to which Kontext scales any size
            arguments["max_area"] = area if params.height or params.width else self._defaults["max_area"]
        if self.takes("height"):
            arguments |= size

        frames = None
        fps = None
        output_tokens = area // TOKEN_PIXELS
        reference_tokens = len(references) * USUAL_SIDE**2 // TOKEN_PIXELS
        if self.video:
            assert isinstance(params, VideoParams)
            frames, fps = self.video.frames_and_fps(params, area)
            arguments |= self.video.arguments(frames, fps)
            reference_tokens = len(references) * output_tokens  # the image is scaled to a frame's size
            output_tokens *= self.video.latent_frames(frames)
        image_tokens = output_tokens if "image" in arguments else reference_tokens
        guider_scales = {} if self._guider is None else self._guider_scales(params, arguments.pop("guidance_scale"))
        return CallInputs(
            pipeline=self.pipeline,
            arguments=arguments,
            references=references,
            seed=(query.seed + index) % 2**64,
            guider_scales=guider_scales,
            steps=steps,
            token_counts=TokenCounts(input_text=prompt_tokens, input_images=image_tokens, output=output_tokens),
            step_tokens=max(output_tokens + reference_tokens, 1),
            frames=frames,
            fps=fps,
        )

    def _guider_scales(self, params: ImageParams, scale: float) -> dict[str, float]:
        """Returns the scale for each guider that it applies to, by the guider's name."""
        names = ["guider"]
        if params.guidance_scale is not None:  # otherwise, these keep their own defaults
            names += [name for name in _ALTERNATIVE_GUIDERS if getattr(self.pipeline, name, None) is not None]
        lowest = _BARELY_GUIDED if isinstance(self.pipeline, WanModularPipeline) else 1.0
        scales = {}
        for name in names:
            # A scale below 1 turns guidance off, as it does in other pipelines. A guider would weaken the prompt.
            is_off_at_zero = getattr(getattr(self.pipeline, name), "use_original_formulation", False)
            scales[name] = scale if is_off_at_zero else max(scale, lowest)
        return scales

    def _escape(self, text: str) -> str:
        return self._control_tokens.escape(text) if self._control_tokens else text

    def _negative_prompt(self, params: ImageParams) -> str | None:
        if params.negative_prompt is None:
            return self._card.negative_prompt if self.takes("negative_prompt") else None
        if "negative_prompt" not in self._defaults or not self._uses_cfg(math.inf):
            warn("negative_prompt", "has no effect on this model")
            return None
        negative_prompt = self._escape(params.negative_prompt)
        self._check_length("negative_prompt", negative_prompt)
        return negative_prompt

    def _size(self, params: ImageParams, edits: bool) -> dict[str, int]:
        """Returns the height and the width. In an edit, a side that is left out follows from the image."""
        takes_size = "height" in self._defaults
        has_own_default = takes_size and bool(self._defaults.keys() & {"strength", "max_area"})
        follows_image = edits and not has_own_default
        size = {}
        for name in ("height", "width"):
            given = getattr(params, name)
            if given and given % self.side_multiple:
                raise invalid(name, f"must be a multiple of {self.side_multiple}, not {given}")
            side = given or self._defaults.get(name)
            if not side and not follows_image:
                side = self._default_sides[name]
            if side:
                size[name] = side
        # Given only one side, Stable Diffusion would take its default for both.
        if len(size) == 1 and not edits:
            raise invalid("width" if "height" in size else "height", "this model takes height and width only together")
        return size

    def _guidance(self, params: ImageParams, negative_prompt: str | None) -> dict[str, float]:
        """Returns the scales that the class takes, and warns of what has no effect."""
        cfg_argument = "true_cfg_scale" if "true_cfg_scale" in self._defaults else "guidance_scale"
        field = cfg_argument  # the request's name for it
        given = {"guidance_scale": params.guidance_scale, "true_cfg_scale": params.true_cfg_scale}
        if params.guidance_scale is not None and self._guidance_is_true_cfg:
            if params.true_cfg_scale not in (None, params.guidance_scale):
                raise invalid("guidance_scale", "in this model it is another name for true_cfg_scale; give one")
            given = {"guidance_scale": None, "true_cfg_scale": params.guidance_scale}
            field = "guidance_scale"
        elif params.guidance_scale and params.guidance_scale > 1 and not self._uses_guidance_scale():
            warn("guidance_scale", "has no effect on this model")

        scales = {}
        for name, value in given.items():
            scale = given_or(value, self._defaults.get(name))
            if scale is not None and name in self._defaults:
                scales[name] = float(scale)

        if negative_prompt is None:
            if (given["true_cfg_scale"] or 0) > 1:
                warn(field, "has no effect without a negative_prompt, which may be a space")
        elif params.negative_prompt is not None and not self._uses_cfg(scales.get(cfg_argument, math.inf)):
            warn("negative_prompt", f"has no effect with a {field} of {scales[cfg_argument]:g}")
        return scales

    def _uses_guidance_scale(self) -> bool:
        if "guidance_scale" not in self._defaults:
            return False
        return self._embeds_guidance or ("true_cfg_scale" not in self._defaults and self._uses_cfg(math.inf))

    def _uses_cfg(self, scale: float) -> bool:
        """Tells whether the pipeline guides away from a negative prompt at this scale."""
        if "true_cfg_scale" in self._defaults:
            return scale > 1
        if self._guider is not None:
            return scale > 1 and self._guider.config.get("enabled", True)
        probe = copy.copy(self.pipeline)
        vars(probe)["_guidance_scale"] = scale
        return bool(getattr(probe, "do_classifier_free_guidance", scale > 1))

    def _steps(self, params: ImageParams) -> int:
        steps = params.num_inference_steps or self._default_steps(params)
        schedule = copy.deepcopy(self.pipeline.scheduler)
        if hasattr(schedule, "alphas_cumprod") and not schedule.config.get("use_dynamic_shifting"):
            try:
                schedule.set_timesteps(steps)
                fits = schedule.timesteps.max() < len(schedule.alphas_cumprod)
            except ValueError:
                fits = False
            if not fits:
                raise invalid("num_inference_steps", f"this model's {type(schedule).__name__} cannot take {steps}")
        return steps

    def _default_steps(self, params: ImageParams) -> int:
        """Returns the model's usual steps, or so many that an edit's strength leaves one of them."""
        steps: int = self._defaults["num_inference_steps"] or USUAL_STEPS
        strength = params.strength or self._defaults.get("strength")
        if strength and steps * strength < 1:
            return math.ceil(min(1 / strength, MAX_STEPS))
        return steps

    def _check_length(self, field: str, text: str) -> int:
        """Returns the number of tokens that are read, and warns if no encoder reads them all.

        FLUX's CLIP reads only the start, and is meant to.
        """
        template = getattr(self.pipeline, "prompt_template_encode", "{}")
        dropped = getattr(self.pipeline, "prompt_template_encode_start_idx", 0)
        counts = []
        for tokenizer in self._tokenizers:
            limit = tokenizer.model_max_length
            if not isinstance(tokenizer, CLIPTokenizer):
                limit = self._defaults.get("max_sequence_length") or limit
            tokens = len(tokenizer(template.format(text), verbose=False).input_ids) - dropped
            counts.append((limit, tokens))
        if counts and all(tokens > limit for limit, tokens in counts):
            limit, tokens = max(counts)
            warn(field, f"has {tokens} tokens, and this model reads only {limit}")
        return max((min(limit, tokens) for limit, tokens in counts), default=0)


def call_defaults(pipeline: Any) -> dict[str, Any]:
    """Returns each argument of a pipeline's call with its default, which is None for one that has none."""
    if isinstance(pipeline, ModularPipeline):
        return pipeline.default_call_parameters
    parameters = inspect.signature(pipeline.__call__).parameters
    return {name: None if each.default is each.empty else each.default for name, each in parameters.items()}


def _card_defaults(card: ModelCard, arguments: Collection[str]) -> dict[str, Any]:
    """Returns the model card's values for these arguments of a call."""
    values = asdict(card)
    if "mask_image" in arguments:  # a card's strength is for image to image
        del values["strength"]
    return {name: value for name, value in values.items() if value is not None and name in arguments}


def _vae_scale(pipeline: Any) -> int:
    return next((getattr(pipeline, name) for name in _VAE_SCALE_ATTRIBUTES if hasattr(pipeline, name)), 1)


def _side_multiple(pipeline: Any, denoiser_config: Any) -> int:
    """Returns the number of pixels that a side must be a multiple of, so that the pipeline does not round it."""
    patch = denoiser_config.get("patch_size") or 1
    if not isinstance(patch, int):  # frames, height and width
        patch = patch[-1]
    processor = getattr(pipeline, "image_processor", None) or getattr(pipeline, "video_processor", None)
    processor_multiple = getattr(processor, "config", {}).get("vae_scale_factor", 1)
    return math.lcm(LEAST_SIDE_MULTIPLE, processor_multiple, _vae_scale(pipeline) * patch)


def _default_side(pipeline: Any, denoiser_config: Any, name: str) -> int | None:
    """Returns the default `height` or `width` of a pipeline whose call has none."""
    if side := getattr(pipeline, f"default_{name}", None):
        return int(side)
    latent_side = (
        getattr(pipeline, "default_sample_size", None)
        or denoiser_config.get("sample_size")
        or denoiser_config.get(f"sample_{name}")
    )
    return latent_side * _vae_scale(pipeline) if isinstance(latent_side, int) else None
