"""Turns a request into the arguments of a pipeline's call, and says what that would ignore, round or cut off."""

import copy
import inspect
import math
from dataclasses import dataclass
from typing import Any

from transformers import CLIPTokenizer, PreTrainedTokenizerBase

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.models.whole.edits import check_references, starting_images, steps_left
from omni_backend.runners.diffusion import honour_only

USUAL_SIDE = 1024


@dataclass(frozen=True)
class Work:
    """Without the prompts and the generator. Requests that share a call must have the same."""

    arguments: dict[str, Any]
    steps: int
    pixels: int
    references: tuple[bytes, ...] = ()  # files, since decoded they may be far larger


class Options:
    def __init__(self, pipeline: Any, edits: bool = False) -> None:
        self.pipeline = pipeline
        self._defaults = {name: each.default for name, each in inspect.signature(pipeline.__call__).parameters.items()}
        self._honoured = [*self._defaults.keys() & {"negative_prompt", "true_cfg_scale", "strength"}, "lora_scale"]
        self._honoured += ["image"] * edits + ["mask"] * ("mask_image" in self._defaults)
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

    def of(self, query: Query) -> Work:
        params = honour_only(query, *self._honoured)
        for name in ("preview_every", "num_previews"):
            if getattr(params, name):
                raise invalid(name, "this model gives no previews")
        self._check_length("text_input", query.prompt)
        if params.negative_prompt:
            self._check_length("negative_prompt", params.negative_prompt)
        size, steps = self._size(params, bool(query.images)), self._steps(params)
        arguments: dict[str, Any] = self._guidance(params) | {"num_inference_steps": steps}
        references: tuple[bytes, ...] = ()
        if "strength" in self._defaults:
            arguments["strength"] = params.strength or self._defaults["strength"]
            steps = steps_left(self.pipeline, steps, arguments["strength"])
            arguments |= starting_images(self.pipeline, query, size, self._multiple)
            size = {"height": arguments["image"].height, "width": arguments["image"].width}
        elif references := query.images:
            check_references(self.pipeline, references)
        area = size.get("height", USUAL_SIDE) * size.get("width", USUAL_SIDE)
        if "max_area" in self._defaults:  # to which Kontext scales any size
            arguments["max_area"] = area if params.height or params.width else self._defaults["max_area"]
        arguments |= size if "height" in self._defaults else {}
        return Work(arguments, steps, area + len(references) * USUAL_SIDE**2, references)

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

    def _guidance(self, params: ImageParams) -> dict[str, Any]:
        given = {"guidance_scale": params.guidance_scale, "true_cfg_scale": params.true_cfg_scale}
        name = field = "true_cfg_scale" if "true_cfg_scale" in self._defaults else "guidance_scale"
        if params.guidance_scale is not None:
            if self._true_cfg:
                if params.true_cfg_scale not in (None, params.guidance_scale):
                    raise invalid("guidance_scale", "in this model it is another name for true_cfg_scale; give one")
                given, field = {name: params.guidance_scale}, "guidance_scale"
            elif "guidance_scale" not in self._defaults or not (
                self._embeds_guidance or (name == "guidance_scale" and self._contrasts(math.inf))
            ):
                raise invalid("guidance_scale", "this model has no guidance")
        defaults = {each: self._defaults.get(each) for each in given}
        scales = {each: float(x) for each, x in [*defaults.items(), *given.items()] if x is not None}
        if params.negative_prompt is None:
            if name == "true_cfg_scale" and (given[name] or 0) > 1:
                warn(field, "has no effect without a negative_prompt, which may be a space")
        elif not self._contrasts(math.inf):
            raise invalid("negative_prompt", "this model takes none")
        elif name in scales and not self._contrasts(scales[name]):
            warn("negative_prompt", f"has no effect with a {field} of {scales[name]:g}")
        return scales

    def _contrasts(self, scale: float) -> bool:
        """Whether it then guides away from a negative prompt."""
        if "true_cfg_scale" in self._defaults:
            return scale > 1
        probe = copy.copy(self.pipeline)
        vars(probe)["_guidance_scale"] = scale
        return bool(getattr(probe, "do_classifier_free_guidance", scale > 1))

    def _steps(self, params: ImageParams) -> int:
        steps: int = params.num_inference_steps or self._defaults["num_inference_steps"]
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

    def _check_length(self, field: str, text: str) -> None:
        """One encoder should read it all. FLUX's CLIP reads only the start, and is meant to."""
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
