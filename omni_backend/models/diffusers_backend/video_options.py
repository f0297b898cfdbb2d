"""Works out a video request's frames and frame rate, under the names that its pipeline has for them."""

from collections.abc import Collection, Mapping
from typing import Any

from omni_backend.config.params import VideoParams
from omni_backend.errors import StartError, warn
from omni_backend.media.video import frame_count
from omni_backend.runners.model_cards import ModelCard

USUAL_FPS = 24.0
# The frame rates of the classes whose call and model card give none, by the start of the class's name.
_OTHER_FPS = {"AnimateDiff": 8, "AnyFlow": 16, "EasyAnimate": 8, "Mochi": 30, "Sana": 16, "Wan": 16}
FRAMES_ARGUMENTS = ("num_frames", "frames", "video_length")
_FPS_ARGUMENTS = ("frame_rate", "fps")
# Each pipeline has one of these attributes, if its VAE compresses time.
_STRIDE_ATTRIBUTES = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")


class VideoOptions:
    def __init__(self, pipeline: Any, defaults: Mapping[str, Any], denoiser_config: Any, card: ModelCard) -> None:
        """`defaults` has each argument of the pipeline's call."""
        self._frames_argument = _first_among(FRAMES_ARGUMENTS, defaults)
        self._fps_argument = _first_among(_FPS_ARGUMENTS, defaults)
        name = type(pipeline).__name__
        class_fps = next((fps for prefix, fps in _OTHER_FPS.items() if name.startswith(prefix)), USUAL_FPS)
        self._default_fps = float(defaults.get(self._fps_argument) or card.fps or class_fps)
        self._default_frames: int = (
            defaults[self._frames_argument]
            or getattr(pipeline, "default_num_frames", None)
            or card.num_frames
            or denoiser_config.get("sample_frames", 0)
        )
        if not self._default_frames:
            raise StartError(f"model: {name} has no default number of frames")
        # The frames for each latent frame after the first.
        self.stride: int = getattr(pipeline, _first_among(_STRIDE_ATTRIBUTES, dir(pipeline)), 1)
        self._has_sound = getattr(pipeline, "audio_vae", None) is not None

    def frames_and_fps(self, params: VideoParams, pixels: int) -> tuple[int, float]:
        if self._has_sound and params.output_format == "apng":
            warn("output_format", "apng has no sound, so this model's sound is left out")
        fps = params.fps or self._default_fps
        return frame_count(params, self._default_frames, fps, self.stride, pixels), fps

    def arguments(self, frames: int, fps: float) -> dict[str, Any]:
        arguments: dict[str, Any] = {self._frames_argument: frames}
        if self._fps_argument:
            arguments[self._fps_argument] = fps
        return arguments

    def latent_frames(self, frames: int) -> int:
        return (frames - 1) // self.stride + 1


def _first_among(names: tuple[str, ...], present: Collection[str]) -> str:
    return next((name for name in names if name in present), "")
