"""Turns a request into the arguments of a pipeline's call, and says what that would ignore, round or cut off."""

import copy
import inspect
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from transformers import CLIPTokenizer, PreTrainedTokenizerBase

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.models.diffusers_backend.edits import check_references, starting_images, steps_left
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.model_cards import ModelCard, given_or
from omni_backend.text.control_tokens import ControlTokens

USUAL_SIDE = 1024
LEAST_SIDE_MULTIPLE = 8
MAX_STEPS = 1000


@dataclass(frozen=True)
class CallInputs:
    """Holds what a request needs of a call. Requests whose inputs have the same `repr` can share one."""

    arguments: dict[str, Any]
    steps: int
    pixels: int
    references: tuple[bytes, ...]  # files, since decoded they may be far larger
    prompt: str = field(repr=False)
    negative_prompt: str | None = field(repr=False)
    prompt_tokens: int = field(repr=False)


class Options:
    """Knows one pipeline's arguments and defaults, which it finds out from the pipeline's class and configs."""

    def __init__(self, pipeline: Any, card: ModelCard, edits: bool = False) -> None:
        self.pipeline = pipeline
        self._card = card
        self._defaults = _call_defaults(pipeline, card)
        self._honoured = ["negative_prompt", "lora_scale"]
        self._honoured += self._defaults.keys() & {"true_cfg_scale", "strength"}
        if edits:
            self._honoured.append("image")
        if "mask_image" in self._defaults:
            self._honoured.append("mask")

        denoiser = getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None)
        config = getattr(denoiser, "config", {})
        self._embeds_guidance = bool(config.get("guidance_embeds") or config.get("time_cond_proj_dim"))
        # In Qwen-Image, what others call guidance_scale has the name true_cfg_scale.
        self._guidance_is_true_cfg = self._defaults.get("true_cfg_scale", 1) > 1 and not self._embeds_guidance
        self._side_multiple = _side_multiple(pipeline, config)
        self._default_side = _default_side(pipeline, config)

        tokenizers = [part for part in pipeline.components.values() if isinstance(part, PreTrainedTokenizerBase)]
        self._control_tokens = None
        has_template = hasattr(pipeline, "prompt_template_encode") or any(each.chat_template for each in tokenizers)
        if has_template and len(tokenizers) == 1:  # a second tokenizer would read the escapes as text
            self._control_tokens = ControlTokens(tokenizers[0])
        # These are copies, because the pipeline changes its tokenizers' padding and truncation while we count.
        self._tokenizers = [copy.deepcopy(tokenizer) for tokenizer in tokenizers]
        self._check_length("text_input", "")  # the first call changes the copies too, so it comes before any thread's

    def of(self, query: Query) -> CallInputs:
        params = honour_only(query, *self._honoured)
        for name in ("preview_every", "num_previews"):
            if getattr(params, name):
                raise invalid(name, "this model gives no previews")
        prompt = self._escape(query.prompt)
        prompt_tokens = self._check_length("text_input", prompt)
        negative_prompt = self._negative_prompt(params)
        size = self._size(params, bool(query.images))
        steps = self._steps(params)
        arguments: dict[str, Any] = self._guidance(params, negative_prompt) | {"num_inference_steps": steps}
        if self._card.max_sequence_length and "max_sequence_length" in self._defaults:
            arguments["max_sequence_length"] = self._card.max_sequence_length
        references: tuple[bytes, ...] = ()
        if "strength" in self._defaults:
            arguments["strength"] = params.strength or self._defaults["strength"]
            steps = steps_left(self.pipeline, steps, arguments["strength"])
            usual_pixels = (self._default_side or USUAL_SIDE) ** 2
            arguments |= starting_images(self.pipeline, query, size, self._side_multiple, usual_pixels)
            size = {"height": arguments["image"].height, "width": arguments["image"].width}
        elif query.images:
            references = query.images
            check_references(self.pipeline, references)
        area = size.get("height", USUAL_SIDE) * size.get("width", USUAL_SIDE)
        if "max_area" in self._defaults:  # to which Kontext scales any size
            arguments["max_area"] = area if params.height or params.width else self._defaults["max_area"]
        if "height" in self._defaults:
            arguments |= size
        return CallInputs(
            arguments=arguments,
            steps=steps,
            pixels=area + len(references) * USUAL_SIDE**2,
            references=references,
            prompt=prompt,
            negative_prompt=negative_prompt,
            prompt_tokens=prompt_tokens,
        )

    def _escape(self, text: str) -> str:
        return self._control_tokens.escape(text) if self._control_tokens else text

    def _negative_prompt(self, params: ImageParams) -> str | None:
        if params.negative_prompt is None:
            return self._card.negative_prompt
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
            if given and given % self._side_multiple:
                raise invalid(name, f"must be a multiple of {self._side_multiple}, not {given}")
            side = given or self._defaults.get(name)
            if not side and not follows_image:
                side = self._default_side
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
        steps: int = self._defaults["num_inference_steps"]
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


def _call_defaults(pipeline: Any, card: ModelCard) -> dict[str, Any]:
    """Returns each argument of the pipeline's call with its default: the model card's, or else the class's."""
    defaults = {name: each.default for name, each in inspect.signature(pipeline.__call__).parameters.items()}
    card_values = asdict(card)
    if "mask_image" in defaults:  # a card's strength is for image to image
        del card_values["strength"]
    for name, value in card_values.items():
        if value is not None and name in defaults:
            defaults[name] = value
    return defaults


def _side_multiple(pipeline: Any, denoiser_config: Any) -> int:
    """Returns the number of pixels that a side must be a multiple of, so that the pipeline does not round it."""
    patch_pixels = getattr(pipeline, "vae_scale_factor", 1)
    if isinstance(denoiser_config.get("patch_size"), int):
        patch_pixels *= denoiser_config["patch_size"]
    processor = getattr(pipeline, "image_processor", None)
    processor_multiple = getattr(processor, "config", {}).get("vae_scale_factor", 1)
    return math.lcm(LEAST_SIDE_MULTIPLE, processor_multiple, patch_pixels)


def _default_side(pipeline: Any, denoiser_config: Any) -> int | None:
    latent_side = getattr(pipeline, "default_sample_size", None) or denoiser_config.get("sample_size")
    if not isinstance(latent_side, int):
        return None
    return latent_side * getattr(pipeline, "vae_scale_factor", 1)
