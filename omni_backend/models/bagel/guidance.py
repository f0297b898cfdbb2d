"""BAGEL's noise schedule and guidance, with the settings that the reference's app.py has for drawing and editing."""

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
UNGUIDED = 0.4  # the noise level from which an image goes on without guidance; an edit never does


def sigmas(params: ImageParams) -> Tensor:
    shift = params.flow_shift or SHIFT
    if shift < MIN_SHIFT:
        raise invalid("flow_shift", f"must be at least {MIN_SHIFT}, not {shift}")
    even = torch.linspace(1, 0, (params.num_inference_steps or STEPS) + 1)[:-1]
    return shift * even / (1 + (shift - 1) * even)


@dataclass(frozen=True)
class Guidance:
    """The rows are: everything; what comes before the prompt; and everything but the images and the thought."""

    text: float
    image: float
    edits: bool
    seqs: int

    @classmethod
    def of(cls, params: ImageParams, edits: bool) -> "Guidance":
        text = TEXT_SCALE if params.guidance_scale is None else params.guidance_scale
        image = params.img_guidance_scale
        if image is None:
            image = EDIT_IMAGE_SCALE if edits else IMAGE_SCALE
        elif text <= 1 < image:
            warn("img_guidance_scale", "has no effect unless guidance_scale is above 1")
        third = image > 1 and (edits or params.think)  # or else it is not needed, or the same as the first
        return cls(text, max(image, 1), edits, 1 if text <= 1 else 2 + third)

    def applies(self, sigma: Tensor) -> bool:
        return bool((0 if self.edits else UNGUIDED) < sigma <= 1)

    def apply(self, seqs: Tensor) -> Tensor:
        full = seqs[0]
        if len(seqs) == 1:
            return full
        no_text = seqs[1]
        no_image = seqs[2] if len(seqs) == 3 else full
        by_text = no_text + self.text * (full - no_text)
        if self.edits:  # the reference's "text_channel"
            return no_image + self.image * (_no_longer(by_text, full, -1) - no_image)
        return _no_longer(no_image + self.image * (by_text - no_image), full, None)


def _no_longer(x: Tensor, than: Tensor, dim: int | None) -> Tensor:
    limit, length = (torch.linalg.vector_norm(each, dim=dim, keepdim=True) for each in (than, x))
    shortened: Tensor = x * (limit / (length + 1e-8)).clamp(max=1)
    return shortened
