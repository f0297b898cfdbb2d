"""Samples, scales and cuts a video as transformers' video processors do for Qwen's models. Those need torchvision.

A few consecutive frames, usually two, form a group. The vision encoder reads each group by itself, like an image.
"""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers.image_utils import IMAGENET_STANDARD_MEAN, IMAGENET_STANDARD_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize as fit_image
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as fit_video

from omni_backend.attention.metadata import Ints
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.video_input import VideoInfo, read_info
from omni_backend.ops.device import Placement
from omni_backend.runners.media_prompt import EncoderSize, Media, key_of
from omni_backend.runners.video_prompt import Sampling, normalized, sampled_frames, saved_video_settings

CHANNELS = 3
_SHARED_DEFAULTS: dict[str, Any] = {"fps": 2, "min_frames": 4, "max_frames": 768}


class Video(NamedTuple):
    groups: list[Media]
    seconds: list[float]  # for each group, the time halfway between its first frame and its last
    has_sound: bool


class VideoProcessor(ABC):
    defaults: dict[str, Any]  # of the settings, as in transformers' class

    def __init__(self, checkpoint: Checkpoint, vision_config: Any) -> None:
        self.settings = _SHARED_DEFAULTS | self.defaults | saved_video_settings(checkpoint)
        self._vision = vision_config
        self.group_frames: int = vision_config.temporal_patch_size
        self._token_side: int = vision_config.patch_size * vision_config.spatial_merge_size  # in pixels

    @abstractmethod
    def sample(self, info: VideoInfo) -> Ints:
        """Returns the indices of the frames that the model gets."""

    @abstractmethod
    def fit(self, frames: int, height: int, width: int) -> tuple[int, int]:
        """Returns the height and the width to which so many sampled frames of this size are scaled."""

    def read(self, number: int, file: bytes, tokens_before: int, max_model_len: float) -> Video:
        """Reads a request's video. It is refused before any frame is decoded if it would not fit in the prompt."""
        field = f"video[{number}]"
        info = read_info(field, file)
        indices = self.sample(info)
        count = len(indices)

        def scale(frame: Image.Image) -> Image.Image:
            height, width = self.fit(count, frame.height, frame.width)
            return frame.resize((width, height), Image.Resampling.BICUBIC)

        indices = np.pad(indices, (0, -count % self.group_frames), "edge")
        height, width = self.fit(count, info.height, info.width)
        tokens = tokens_before + len(indices) // self.group_frames * height * width // self._token_side**2
        sampling = Sampling(info.in_file(indices.tolist()), width=width, height=height, tokens=tokens)
        frames = sampled_frames(field, file, sampling, scale, max_model_len)
        key = key_of("video", file)
        groups = [self._media(group, key) for group in frames.split(self.group_frames)]
        times = indices.reshape(-1, self.group_frames) / info.fps
        return Video(groups, seconds=((times[:, 0] + times[:, -1]) / 2).tolist(), has_sound=info.has_sound)

    def patches(self, media: Media, placement: Placement) -> Tensor:
        """Returns a group's input to the encoder."""
        pixels = normalized(media.features, self.settings, placement.device)
        frames, height, width, _ = pixels.shape
        merge = self._vision.spatial_merge_size
        side = self._vision.patch_size
        rows = height // self._token_side
        columns = width // self._token_side
        pixels = pixels.view(frames, rows, merge, side, columns, merge, side, CHANNELS)
        # The patches of one token follow one another, and each has the axes [channel, frame, y, x].
        patches = pixels.permute(1, 4, 2, 5, 7, 0, 3, 6).flatten(4).flatten(0, 3)
        return patches.to(placement.dtype)

    def _media(self, frames: Tensor, key: int) -> Media:
        _, height, width, _ = frames.shape
        grid = torch.tensor([[1, height // self._vision.patch_size, width // self._vision.patch_size]])
        offsets = np.indices((1, height // self._token_side, width // self._token_side)).reshape(3, -1)
        size = EncoderSize(blocks=self._vision.depth, width=self._vision.hidden_size, tokens=int(grid.prod()))
        return Media(frames, grid, offsets, key, size, is_video=True)


class Qwen3VLVideoProcessor(VideoProcessor):
    """Shares one budget of pixels among all sampled frames."""

    defaults = {
        "size": {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32},  # areas, in spite of their names
        "image_mean": IMAGENET_STANDARD_MEAN,
        "image_std": IMAGENET_STANDARD_STD,
        "cap_pixels_per_frame": False,
        "max_video_tokens": 768,
    }

    def sample(self, info: VideoInfo) -> Ints:
        settings = self.settings
        wanted = max(int(info.frames / info.fps * settings["fps"]), settings["min_frames"])
        count = min(wanted, settings["max_frames"], info.frames)
        return np.linspace(0, info.frames - 1, count).round().astype(np.int64)

    def fit(self, frames: int, height: int, width: int) -> tuple[int, int]:
        settings = self.settings
        min_pixels = settings["size"]["shortest_edge"]
        max_pixels = settings["size"]["longest_edge"]
        if settings["cap_pixels_per_frame"]:
            of_a_frame = min(settings["max_video_tokens"] * self._token_side**2, max_pixels // frames)
            max_pixels = frames * max(of_a_frame, int(1.05 * min_pixels))
        return fit_video(frames, height, width, self.group_frames, self._token_side, min_pixels, max_pixels)


class Qwen3OmniVideoProcessor(VideoProcessor):
    """Scales each frame to the same range of areas, however many there are."""

    defaults = {"image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
    # These replace the checkpoint's settings. The areas are those of transformers' processor for the whole model.
    FPS = 2
    MIN_PIXELS = 128 * 32 * 32
    MAX_PIXELS = 768 * 32 * 32

    def sample(self, info: VideoInfo) -> Ints:
        settings = self.settings
        wanted = max(info.frames / info.fps * self.FPS, settings["min_frames"])
        groups = math.floor(min(wanted, settings["max_frames"], info.frames) / self.group_frames)
        count = groups * self.group_frames
        return torch.arange(0, info.frames, info.frames / count).long().numpy()[:count]

    def fit(self, frames: int, height: int, width: int) -> tuple[int, int]:
        return fit_image(height, width, self._token_side, self.MIN_PIXELS, self.MAX_PIXELS)
