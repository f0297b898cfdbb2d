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
MAX_STEPS = 1000


@dataclass(frozen=True)
class Work:
    """Holds what a request needs of a call. Requests whose works have the same `repr` can share one."""

    arguments: dict[str, Any]
    steps: int
    pixels: int
    references: tuple[bytes, ...]  # files, since decoded they may be far larger
    prompt: str = field(repr=False)
    negative_prompt: str | None = field(repr=False)
    prompt_tokens: int = field(repr=False)


class Options:
    def __init__(self, pipeline: Any, card: ModelCard, edits: bool = False) -> None:
        self.pipeline = pipeline
        self._defaults = {name: each.default for name, each in inspect.signature(pipeline.__call__).parameters.items()}
        self._honoured = ["negative_prompt", "lora_scale"]
        self._honoured += self._defaults.keys() & {"true_cfg_scale", "strength"}
        if edits:
            self._honoured.append("image")
        card_values = asdict(card)
        if "mask_image" in self._defaults:
            self._honoured.append("mask")
            del card_values["strength"]
        for name, value in card_values.items():
            if value is not None and name in self._defaults:
                self._defaults[name] = value
        self._card = card
        config = getattr(getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None), "config", {})
        self._embeds_guidance = bool(config.get("guidance_embeds") or config.get("time_cond_proj_dim"))
        # In Qwen-Image, what others call guidance_scale has this name.
        self._true_cfg = self._defaults.get("true_cfg_scale", 1) > 1 and not self._embeds_guidance

        scale = getattr(pipeline, "vae_scale_factor", 1)
        patch = config.get("patch_size")
        packed = getattr(getattr(pipeline, "image_processor", None), "config", {}).get("vae_scale_factor", 1)
        self._multiple = math.lcm(8, packed, scale * (patch if isinstance(patch, int) else 1))
        latent = getattr(pipeline, "default_sample_size", None) or config.get("sample_size")
        self._side = latent * scale if isinstance(latent, int) else None

        tokenizers = [part for part in pipeline.components.values() if isinstance(part, PreTrainedTokenizerBase)]
        self._control_tokens = None
        has_template = hasattr(pipeline, "prompt_template_encode") or any(each.chat_template for each in tokenizers)
        if has_template and len(tokenizers) == 1:  # a second tokenizer would read the escapes as text
            self._control_tokens = ControlTokens(tokenizers[0])
        # Copies, because the pipeline changes its tokenizers' padding and truncation while we count.
        self._tokenizers = [copy.deepcopy(tokenizer) for tokenizer in tokenizers]
        self._check_length("text_input", "")  # which settles theirs

    def of(self, query: Query) -> Work:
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
            usual_pixels = (self._side or USUAL_SIDE) ** 2
            arguments |= starting_images(self.pipeline, query, size, self._multiple, usual_pixels)
            size = {"height": arguments["image"].height, "width": arguments["image"].width}
        elif references := query.images:
            check_references(self.pipeline, references)
        area = size.get("height", USUAL_SIDE) * size.get("width", USUAL_SIDE)
        if "max_area" in self._defaults:  # to which Kontext scales any size
            arguments["max_area"] = area if params.height or params.width else self._defaults["max_area"]
        arguments |= size if "height" in self._defaults else {}
        return Work(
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
        if "negative_prompt" not in self._defaults or not self._contrasts(math.inf):
            warn("negative_prompt", "has no effect on this model")
            return None
        negative_prompt = self._escape(params.negative_prompt)
        self._check_length("negative_prompt", negative_prompt)
        return negative_prompt

    def _size(self, params: ImageParams, edits: bool) -> dict[str, int]:
        """Both sides or none: given one, Stable Diffusion takes its default for both. An edit may take its image's."""
        follows = edits and ("height" not in self._defaults or not self._defaults.keys() & {"strength", "max_area"})
        size = {}
        for name in ("height", "width"):
            if (given := getattr(params, name)) and given % self._multiple:
                raise invalid(name, f"must be a multiple of {self._multiple}, not {given}")
            if side := given or self._defaults.get(name) or (None if follows else self._side):
                size[name] = side
        if len(size) == 1 and not edits:
            raise invalid("width" if "height" in size else "height", "this model takes height and width only together")
        return size

    def _guidance(self, params: ImageParams, negative_prompt: str | None) -> dict[str, float]:
        """Returns the scales that the class takes, and warns of what has no effect."""
        contrast_scale = "true_cfg_scale" if "true_cfg_scale" in self._defaults else "guidance_scale"
        field = contrast_scale  # the request's name for it
        given = {"guidance_scale": params.guidance_scale, "true_cfg_scale": params.true_cfg_scale}
        if params.guidance_scale is not None and self._true_cfg:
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
        elif params.negative_prompt is not None and not self._contrasts(scales.get(contrast_scale, math.inf)):
            warn("negative_prompt", f"has no effect with a {field} of {scales[contrast_scale]:g}")
        return scales

    def _uses_guidance_scale(self) -> bool:
        if "guidance_scale" not in self._defaults:
            return False
        return self._embeds_guidance or ("true_cfg_scale" not in self._defaults and self._contrasts(math.inf))

    def _contrasts(self, scale: float) -> bool:
        """Whether it then guides away from a negative prompt."""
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
            own = None if isinstance(tokenizer, CLIPTokenizer) else self._defaults.get("max_sequence_length")
            tokens = len(tokenizer(template.format(text), verbose=False).input_ids) - dropped
            counts.append((own or tokenizer.model_max_length, tokens))
        if counts and all(tokens > limit for limit, tokens in counts):
            limit, tokens = max(counts)
            warn(field, f"has {tokens} tokens, and this model reads only {limit}")
        return max((min(limit, tokens) for limit, tokens in counts), default=0)
