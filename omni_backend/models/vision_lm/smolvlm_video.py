"""Samples, scales and describes a video's frames as transformers does for SmolVLM2. Its classes need torchvision."""

from datetime import timedelta
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from transformers.image_utils import IMAGENET_STANDARD_MEAN, IMAGENET_STANDARD_STD
from transformers.models.smolvlm.video_processing_smolvlm import (
    DEFAULT_MEDIA_OUTTRO,
    DEFAULT_VIDEO_INTRO,
    FRAME_TIMESTAMP_MESSAGE,
)

from omni_backend.errors import StartError
from omni_backend.media.video_input import VideoInfo, read_info
from omni_backend.runners.video_prompt import Sampling, sampled_frames

SKIPPED_SECONDS = 1  # at each end of a long video
_DEFAULTS = {"image_mean": IMAGENET_STANDARD_MEAN, "image_std": IMAGENET_STANDARD_STD}
_BELOW_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
MAX_FRAMES = 999  # `in_words` goes no further


def in_words(number: int) -> str:
    """Spells a number in English. The model was trained with the number of frames written so."""
    if number < 20:
        return _BELOW_TWENTY[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return f"{_TENS[tens - 2]}-{in_words(rest)}" if rest else _TENS[tens - 2]
    hundreds, rest = divmod(number, 100)
    return f"{in_words(hundreds)} hundred and {in_words(rest)}" if rest else f"{in_words(hundreds)} hundred"


class SmolVLMVideoProcessor:
    """Makes each sampled frame one tile."""

    def __init__(self, settings: dict[str, Any], tile_side: int, tile_tokens: int) -> None:
        self.settings = _DEFAULTS | settings
        sampling = settings["video_sampling"]
        self._fps = sampling["fps"]
        self._max_frames = sampling["max_frames"]
        self._longest_edge = settings.get("size", sampling["video_size"])["longest_edge"]
        self._tile_side = tile_side
        self._tile_tokens = tile_tokens
        if self._max_frames > MAX_FRAMES:
            raise StartError(
                f"model: its video_sampling has {self._max_frames} max_frames, and the limit is {MAX_FRAMES}"
            )

    def read(self, number: int, file: bytes, tile_text: str, tokens_before: int, limit: float) -> tuple[str, Tensor]:
        """Returns the video's text in the prompt, which has `tile_text` for each frame, and the frames."""
        field = f"video[{number}]"
        info = read_info(field, file)
        indices = self._sample(info)
        tokens = tokens_before + len(indices) * self._tile_tokens
        sampling = Sampling(info.in_file(indices), width=self._tile_side, height=self._tile_side, tokens=tokens)
        frames = sampled_frames(field, file, sampling, self._scale, limit)

        duration = timedelta(seconds=int(info.frames / info.fps))
        text = DEFAULT_VIDEO_INTRO.format(frame_count=in_words(len(indices)), video_duration=duration)
        for index in indices:
            minutes, seconds = divmod(int(index / info.fps), 60)
            text += FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minutes:02d}:{seconds:02d}") + tile_text
        return text + DEFAULT_MEDIA_OUTTRO, frames

    def _sample(self, info: VideoInfo) -> list[int]:
        seconds = info.frames / info.fps
        count = max(min(round(self._fps * seconds), self._max_frames), 1)
        first = 0
        last = info.frames - 1
        if seconds - 2 * SKIPPED_SECONDS > self._max_frames * self._fps:
            first = int(SKIPPED_SECONDS * info.fps)
            last = min(int(info.frames - SKIPPED_SECONDS * info.fps), last)
        return np.unique(np.linspace(first, last, count, dtype=int)).tolist()

    def _scale(self, frame: Image.Image) -> Image.Image:
        """Scales a frame twice: to its longest edge, with an even other edge, and then to a square."""
        aspect_ratio = frame.width / frame.height
        longest = self._longest_edge
        other = int(longest / aspect_ratio if aspect_ratio >= 1 else longest * aspect_ratio)
        other = max(other + other % 2, 1)
        frame = frame.resize((longest, other) if aspect_ratio >= 1 else (other, longest), Image.Resampling.LANCZOS)
        return frame.resize((self._tile_side, self._tile_side), Image.Resampling.LANCZOS)
