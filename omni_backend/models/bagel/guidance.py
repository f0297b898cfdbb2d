"""BAGEL's noise schedule and guidance, with the settings of the reference's app.py."""

from dataclasses import dataclass

import torch
from torch import Tensor

from omni_backend.config.params import ImageParams
from omni_backend.errors import invalid, warn

STEPS = 49  # the reference's num_timesteps, 50, counts the points that they lie between
SHIFT = 3.0
MIN_SHIFT = 0.01
TEXT_SCALE = 4.0
IMAGE_SCALE = 1.5
EDIT_IMAGE_SCALE = 2.0
UNGUIDED = 0.4  # guidance ends at this noise level, except in an edit


def sigmas(params: ImageParams) -> Tensor:
    """Returns the noise level at the start of each step."""
    shift = params.flow_shift or SHIFT
    if shift < MIN_SHIFT:
        raise invalid("flow_shift", f"must be at least {MIN_SHIFT}, not {shift}")
    even = torch.linspace(1, 0, (params.num_inference_steps or STEPS) + 1)[:-1]
    return shift * even / (1 + (shift - 1) * even)


@dataclass(frozen=True, kw_only=True)
class Guidance:
    """Combines the predictions of up to three sequences.

    The first has the whole prompt. The second has what comes before the request's text. The third has everything but
    the images and the thought.
    """

    text_scale: float
    image_scale: float
    edits: bool
    num_seqs: int

    @classmethod
    def of(cls, params: ImageParams, edits: bool) -> "Guidance":
        text_scale = TEXT_SCALE if params.guidance_scale is None else params.guidance_scale
        image_scale = params.img_guidance_scale
        if image_scale is None:
            image_scale = EDIT_IMAGE_SCALE if edits else IMAGE_SCALE
        elif text_scale <= 1 < image_scale:
            warn("img_guidance_scale", "has no effect unless guidance_scale is above 1")
        if text_scale <= 1:
            num_seqs = 1
        elif image_scale > 1 and (edits or params.think):
            num_seqs = 3
        else:  # the third sequence would have no weight, or would equal the first
            num_seqs = 2
        return cls(text_scale=text_scale, image_scale=max(image_scale, 1), edits=edits, num_seqs=num_seqs)

    def applies(self, sigma: Tensor) -> bool:
        unguided = 0 if self.edits else UNGUIDED
        return bool(unguided < sigma <= 1)

    def apply(self, predictions: Tensor) -> Tensor:
        full = predictions[0]
        if len(predictions) == 1:
            return full
        without_text = predictions[1]
        without_images = predictions[2] if len(predictions) == 3 else full
        by_text = without_text + self.text_scale * (full - without_text)
        if self.edits:  # the reference calls this renormalisation "text_channel"
            by_text = _limit_norm(by_text, full, dim=-1)
            return without_images + self.image_scale * (by_text - without_images)
        guided = without_images + self.image_scale * (by_text - without_images)
        return _limit_norm(guided, full, dim=None)


def _limit_norm(x: Tensor, limit: Tensor, dim: int | None) -> Tensor:
    """Scales `x` down where its norm along `dim` is larger than that of `limit`."""
    max_norm = torch.linalg.vector_norm(limit, dim=dim, keepdim=True)
    norm = torch.linalg.vector_norm(x, dim=dim, keepdim=True)
    return x * (max_norm / (norm + 1e-8)).clamp(max=1)
