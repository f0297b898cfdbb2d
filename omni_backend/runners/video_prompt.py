"""Does what all models need for a video in a prompt: finds their settings for it, and reads the frames that fit."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_backend.errors import invalid, too_long
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.inputs import read_once
from omni_backend.media.video_input import Scale, read_frames
from omni_backend.ops.device import upload

MAX_SAMPLED_PIXELS = 1 << 27  # of one video's frames as the model gets them. A request holds three bytes for each.


class Sampling(NamedTuple):
    """Says which frames of a video a model gets, and what they cost."""

    indices: list[int]  # in the file
    width: int  # after scaling
    height: int
    tokens: int  # of the prompt, with this video's


def saved_video_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the video processor's settings, from the first of the places in which transformers looks for them."""
    read = checkpoint.optional_json
    in_processor = read("processor_config.json").get("video_processor")
    settings = in_processor or read("video_preprocessor_config.json") or read("preprocessor_config.json")
    return {name: value for name, value in settings.items() if value is not None}


def sampled_frames(field: str, file: bytes, sampling: Sampling, scale: Scale, max_model_len: float) -> Tensor:
    """Returns the frames as bytes of the shape [frames, height, width, 3]. If they do not fit, it decodes none."""
    frames = f"{len(sampling.indices)} frames of {sampling.width}x{sampling.height}"
    if sampling.tokens > max_model_len:
        cause = f"its {frames} take the prompt to over {sampling.tokens} tokens, and max_model_len is {max_model_len}"
        raise too_long(field, cause, int(max_model_len))
    if len(sampling.indices) * sampling.width * sampling.height > MAX_SAMPLED_PIXELS:
        raise invalid(field, f"the model would get {frames}, and the limit is {MAX_SAMPLED_PIXELS} pixels in all")
    read = partial(read_frames, field, file, sampling.indices, scale)
    return torch.from_numpy(read_once(("video", file), read, pooled=False))


def normalized(frames: Tensor, settings: dict[str, Any], device: torch.device) -> Tensor:
    """Turns frames into an encoder's values. Until they are encoded they stay bytes, which take less memory."""
    mean, deviation = upload([settings["image_mean"], settings["image_std"]], device)
    return (upload(frames, device).float() * settings.get("rescale_factor", 1 / 255) - mean) / deviation
