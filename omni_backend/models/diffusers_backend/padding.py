"""Pads prompts of different lengths, so that their requests can share a denoiser call.

That is right only for a denoiser that masks the padding, and in which the image's positions do not depend on the
prompt's length. Of those whose pipelines do not pad, Qwen-Image's is known to be one.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from diffusers import QwenImageTransformer2DModel
from torch import Tensor
from torch.nn import functional as F

from omni_backend.models.diffusers_backend.call import DenoiserCall

_PROMPT = "encoder_hidden_states"  # [batch, tokens, width]
_MASK = "encoder_hidden_states_mask"


def paddable_prompt(call: DenoiserCall) -> Tensor | None:
    """Returns the call's encoded prompt, if it may be padded."""
    if isinstance(call.denoiser, QwenImageTransformer2DModel) and call.kwargs.get(_MASK) is None:
        return call.kwargs.get(_PROMPT)
    return None


def padded(prompts: Sequence[Tensor]) -> list[Tensor]:
    longest = max(prompt.shape[1] for prompt in prompts)
    return [F.pad(prompt, (0, 0, 0, longest - prompt.shape[1])) for prompt in prompts]


def with_padding_masked(joined: DenoiserCall, prompts: Sequence[Tensor]) -> DenoiserCall:
    """Adds the mask to a call that has these prompts, padded. Without padding it adds none, since a mask is slower."""
    if len({prompt.shape[1] for prompt in prompts}) == 1:
        return joined
    is_token = padded([torch.ones_like(prompt[..., :1], dtype=torch.bool) for prompt in prompts])
    return replace(joined, kwargs=joined.kwargs | {_MASK: torch.cat(is_token).squeeze(-1)})
