"""Turns a request into the arguments of a pipeline's call, and says what that would ignore, round or cut off."""

import copy
import inspect
import math
from typing import Any

from transformers import CLIPTokenizer, PreTrainedTokenizerBase

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.runners.diffusion import honour_only


class Options:
    def __init__(self, pipeline: Any) -> None:
        self._pipeline = pipeline
        self._defaults = {name: each.default for name, each in inspect.signature(pipeline.__call__).parameters.items()}
        config = getattr(getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None), "config", {})
        self._embeds_guidance = bool(config.get("guidance_embeds") or config.get("time_cond_proj_dim"))
        # In Qwen-Image, what others call guidance_scale has this name.
        self._true_cfg = self._defaults.get("true_cfg_scale", 1) > 1 and not self._embeds_guidance

        scale, patch = getattr(pipeline, "vae_scale_factor", 1), config.get("patch_size")
        packed = getattr(getattr(pipeline, "image_processor", None), "config", {}).get("vae_scale_factor", 1)
        self._multiple = math.lcm(8, packed, scale * (patch if isinstance(patch, int) else 1))
        latent = getattr(pipeline, "default_sample_size", None) or config.get("sample_size")
        self._side = latent * scale if isinstance(latent, int) else None

        # Copies, because the pipeline changes its tokenizers' padding and truncation while we count.
        parts = pipeline.components.values()
        self._tokenizers = [copy.deepcopy(part) for part in parts if isinstance(part, PreTrainedTokenizerBase)]
        self._check_length("text_input", "")  # which settles theirs

    def of(self, query: Query) -> dict[str, Any]:
        """Without the prompts and the generator. Requests that share a call must have the same."""
        params = honour_only(query, *["negative_prompt"] * ("negative_prompt" in self._defaults))
        for name in ("preview_every", "num_previews"):
            if getattr(params, name):
                raise invalid(name, "this model gives no previews")
        self._check_length("text_input", query.prompt)
        if params.negative_prompt:
            self._check_length("negative_prompt", params.negative_prompt)
        return self._size(params) | self._guidance(params) | {"num_inference_steps": self._steps(params)}

    def _size(self, params: ImageParams) -> dict[str, Any]:
        """Both sides or none: given one, Stable Diffusion takes its default for both."""
        size = {name: getattr(params, name) or self._defaults[name] or self._side for name in ("height", "width")}
        if not any(size.values()):
            return {}
        for name, side in size.items():
            if side is None:
                raise invalid(name, "this model takes height and width only together")
            if getattr(params, name) and side % self._multiple:
                raise invalid(name, f"must be a multiple of {self._multiple}, not {side}")
        return size

    def _guidance(self, params: ImageParams) -> dict[str, Any]:
        name = "true_cfg_scale" if self._true_cfg else "guidance_scale"
        given, negative = params.guidance_scale, params.negative_prompt is not None
        scale = self._defaults.get(name) if given is None else given
        if given is not None and not (name in self._defaults and (self._embeds_guidance or self._contrasts(math.inf))):
            raise invalid("guidance_scale", "this model has no guidance")
        if given is not None and self._true_cfg and not negative:
            raise invalid("guidance_scale", "this model is guided only with a negative_prompt, which may be a space")
        if negative and not self._contrasts(math.inf):
            raise invalid("negative_prompt", "this model takes none")
        if negative and scale is not None and not self._contrasts(scale):
            warn("negative_prompt", f"has no effect with a guidance_scale of {scale:g}")
        return {} if scale is None else {name: float(scale)}

    def _contrasts(self, scale: float) -> bool:
        """Whether it then guides away from a negative prompt."""
        if "true_cfg_scale" in self._defaults:
            return self._defaults["true_cfg_scale"] > 1 and (scale > 1 or not self._true_cfg)
        probe = copy.copy(self._pipeline)
        vars(probe)["_guidance_scale"] = scale
        return bool(getattr(probe, "do_classifier_free_guidance", scale > 1))

    def _steps(self, params: ImageParams) -> int:
        steps: int = params.num_inference_steps or self._defaults["num_inference_steps"]
        schedule = copy.deepcopy(self._pipeline.scheduler)
        if hasattr(schedule, "alphas_cumprod") and not schedule.config.get("use_dynamic_shifting"):
            try:
                schedule.set_timesteps(steps)
                fits = schedule.timesteps.max() < len(schedule.alphas_cumprod)
            except ValueError:
                fits = False
            if not fits:
                raise invalid("num_inference_steps", f"this model's {type(schedule).__name__} cannot take {steps}")
        return steps

    def _check_length(self, field: str, text: str) -> None:
        """One encoder should read it all. FLUX's CLIP reads only the start, and is meant to."""
        template = getattr(self._pipeline, "prompt_template_encode", "{}")
        dropped = getattr(self._pipeline, "prompt_template_encode_start_idx", 0)
        counts = []
        for tokenizer in self._tokenizers:
            own = None if isinstance(tokenizer, CLIPTokenizer) else self._defaults.get("max_sequence_length")
            tokens = len(tokenizer(template.format(text), verbose=False).input_ids) - dropped
            counts.append((own or tokenizer.model_max_length, tokens))
        if counts and all(tokens > limit for limit, tokens in counts):
            limit, tokens = max(counts)
            warn(field, f"has {tokens} tokens, and this model reads only {limit}")
