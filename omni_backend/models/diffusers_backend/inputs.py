"""Holds what one request needs for its call of a pipeline."""

from dataclasses import dataclass
from typing import Any

import torch

from omni_backend.media.images import decode_image
from omni_backend.models.diffusers_backend.call import Call, CallThread
from omni_backend.models.diffusers_backend.request_copy import copy_for_request
from omni_backend.runners.diffusion import TokenCounts


@dataclass(frozen=True, kw_only=True)
class CallInputs:
    pipeline: Any  # the one that all requests share
    arguments: dict[str, Any]
    references: tuple[bytes, ...]  # image files, since decoded they may be far larger
    seed: int
    guider_scale: float | None  # for a pipeline that takes its guidance scale from a guider, and not as an argument
    steps: int
    token_counts: TokenCounts
    step_tokens: int
    frames: int | None  # of a video
    fps: float | None

    def call_arguments(self) -> dict[str, Any]:
        arguments = self.arguments | {"generator": torch.Generator().manual_seed(self.seed)}
        images = [decode_image("image", file) for file in self.references]
        if images:
            arguments["image"] = images if len(images) > 1 else images[0]
        return arguments

    def start(self, thread: CallThread) -> Call:
        return Call(copy_for_request(self.pipeline, self.guider_scale), self.call_arguments, thread)
