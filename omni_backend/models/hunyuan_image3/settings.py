"""Reads a checkpoint's two configs, and knows the sizes of image that it generates."""

from collections.abc import Mapping
from typing import Any

from omni_backend.config.params import ImageParams
from omni_backend.errors import StartError, invalid, shown
from omni_backend.loading.checkpoint import Checkpoint

# An image's shape is one of so many ratios, from the widest to the tallest.
NUM_RATIOS = 33
SQUARE_RATIO = 16

# The values of each setting that are implemented. The first is the default.
_MODEL_VALUES = {
    "cfg_distilled": (False,),
    "use_meanflow": (False,),
    "use_cla": (False,),
    "use_mla": (False,),
    "mlp_bias": (False,),
    "moe_drop_tokens": (False,),
    "group_limited_greedy": (False,),
    "moe_layer_num_skipped": (False,),
    "use_qk_norm": (True,),
    "use_rotary_pos_emb": (True,),
    "use_mixed_mlp_moe": (True,),
    "norm_topk_prob": (True,),
    "quantization_config": (None,),
    "hidden_act": ("silu",),
    "norm_type": ("rms", "hf_rms"),
    "img_proj_type": ("unet",),
    "patch_size": (1,),
    "rope_type": ("2d",),
    "cond_image_type": ("vae_vit",),
    "cond_token_attn_type": ("joint_full",),
}
_VAE_VALUES = {"downsample_match_channel": (True,), "upsample_match_channel": (True,), "shift_factor": (None, 0)}
_GENERATION_VALUES = {
    "sequence_template": ("pretrain", "instruct"),
    "use_system_prompt": ("None", "custom", "dynamic", "en_vanilla", "en_recaption", "en_think_recaption"),
    "bot_task": ("image",),
    "drop_think": (False,),
}
_TRANSFORMERS_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}


class Settings:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.model = _checked(checkpoint.read_json("config.json"), _MODEL_VALUES)
        self.generation = _checked(checkpoint.read_json("generation_config.json"), _GENERATION_VALUES)
        self.vae = _checked(self.model["vae"], _VAE_VALUES)
        _checked(self.model["rope_scaling"], {"type": ("custom",)})
        _checked(self.model["vit_aligner"], {"projector_type": ("mlp_gelu",)})
        self.hidden_size: int = self.model["hidden_size"]
        self.cell: int = self.vae["ffactor_spatial"]  # pixels along one token's side
        self.side: int = self.model.get("image_base_size", 1024)  # of a square image
        self._sizes = _image_sizes(self.side)

    def grid(self, ratio: int) -> tuple[int, int]:
        """Returns the height and the width in tokens."""
        height, width = self._sizes[ratio]
        return height // self.cell, width // self.cell

    def size(self, ratio: int) -> tuple[int, int]:
        """Returns the height and the width in pixels."""
        height, width = self.grid(ratio)
        return height * self.cell, width * self.cell

    def nearest_ratio(self, height: int, width: int) -> int:
        distances = [abs(own_height / own_width - height / width) for own_height, own_width in self._sizes]
        return distances.index(min(distances))

    def requested_ratio(self, params: ImageParams) -> int | None:
        """Returns None if the request leaves the ratio to the model."""
        if params.height is None and params.width is None:
            return None
        requested = (params.height or self.side, params.width or self.side)
        ratio = self.nearest_ratio(*requested)
        height, width = self.size(ratio)
        if (height, width) != requested:
            advice = f"the nearest in shape is {height} high and {width} wide"
            raise invalid("height and width", f"this model generates only {NUM_RATIOS} sizes; {advice}")
        return ratio

    def guidance_scale(self, params: ImageParams) -> float:
        if params.guidance_scale is None:
            return max(float(self.generation["diff_guidance_scale"]), 1.0)
        if params.guidance_scale < 1:
            raise invalid("guidance_scale", "must be at least 1, which turns guidance off")
        return params.guidance_scale

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        defaults = {name: self.generation.get(name, value) for name, value in _TRANSFORMERS_SAMPLING.items()}
        if not self.generation.get("do_sample"):
            defaults["temperature"] = 0.0
        return defaults


def _checked(config: dict[str, Any], implemented: Mapping[str, tuple[Any, ...]]) -> dict[str, Any]:
    """Fills in the defaults, and refuses a value that is not implemented."""
    for key, values in implemented.items():
        config.setdefault(key, values[0])
        if config[key] not in values:
            raise StartError(f"model: HunyuanImage-3 is not served with {shown(config[key])} as its {key}")
    return config


def _image_sizes(side: int) -> list[tuple[int, int]]:
    """Returns each ratio's height and width. From one to the next, the height grows as the width shrinks."""
    stride = side // 16
    heights = [max(side + (ratio - SQUARE_RATIO) * stride, side // 2) for ratio in range(NUM_RATIOS)]
    return list(zip(heights, reversed(heights), strict=True))
