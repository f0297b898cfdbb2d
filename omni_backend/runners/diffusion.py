"""What the denoising stages of all image families share."""

import copy
import logging
import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import structs
from torch import Tensor

from omni_backend.config.params import MAX_SIDE, ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid
from omni_backend.executor.result import Result
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.media.images import as_bytes, encode_image
from omni_backend.media.video import encode_video
from omni_backend.messages import Add, ImageOutput, Progress, Report
from omni_backend.ops.device import MemoryMeter, Placement, upload
from omni_backend.runners.base import Runner, RunnerSpec
from omni_backend.runners.step_cache import StepCache
from omni_backend.runners.tiles import decode_in_tiles
from omni_backend.scheduler.request import RequestSpec

log = logging.getLogger(__name__)

DENOISING_BATCHED_TOKENS = 16_384  # the default of max_num_batched_tokens
VAE_WORKSPACE_BYTES = 3 << 30  # about what a VAE takes to encode or decode 1024x1024
SMALLEST_TILE = 32  # latents along its side
# What not every family has, and why it is refused.
OPTIONAL = {
    "image": "takes no input images",
    "mask": "draws no part of an image anew",
    "strength": "does not start from an input image",
    "true_cfg_scale": "has only guidance_scale",
    "guidance_scale_2": "has only guidance_scale",
    "lora_scale": "applies an adapter only as it was saved",
    "img_guidance_scale": "has no guidance by input images",
    "max_input_image_size": "chooses the size of its input images, if it takes any",
    "negative_prompt": "takes none",
    "system_prompt": "takes none",
    "think": "does not think before it draws",
    "recaption": "does not rewrite its prompt",
    "modalities": "only draws",
    "flow_shift": "has a fixed noise schedule",
    "step_cache_threshold": "reuses no steps",
}


class TokenCounts(NamedTuple):
    """Counts the tokens of one output. Guidance and further steps read the same tokens again, and do not add to it."""

    input_text: int
    input_images: int
    output: int

    def report(self) -> Report:
        return Report(facts={"tokens": self._asdict()})


@dataclass(frozen=True)
class LatentSpec:
    """A request's image parameters, with its family's defaults filled in."""

    latent_shape: tuple[int, ...]
    tokens: int  # in each row, at each step
    steps: int
    weights: tuple[float, ...]  # of each row's prediction in the guided one
    family: Any = None
    fps: float | None = None  # of a video, whose latents are [channels, frames, height, width]


@dataclass
class DenoiseState:
    params: ImageParams
    spec: LatentSpec
    seqs: tuple[SequenceSpec, ...]
    stream: bool
    latents: Tensor
    schedule: Any  # a diffusers scheduler of its own, because they keep state
    step_cache: StepCache
    step: int = 0
    constants: Any = None  # whatever the family computes once for all steps

    @property
    def sigma(self) -> float:
        return float(self.schedule.sigmas[self.step])


@dataclass(frozen=True)
class Prediction:
    seqs: Tensor  # [rows, *latent_shape]
    step_cache: StepCache


def honour_only(query: Query, *honoured: str, model: str = "this model") -> ImageParams:
    """Refuses whatever else of the OPTIONAL the request has."""
    params = query.params
    assert isinstance(params, ImageParams)
    files = {"image": bool(query.images), "mask": query.mask is not None}
    defaults = type(params)()
    for name in OPTIONAL:
        given = files[name] if name in files else getattr(params, name, None) != getattr(defaults, name, None)
        if given and name not in honoured and (name != "modalities" or params.answers):
            raise invalid(name, f"{model} {OPTIONAL[name]}")
    return params


class DiffusionRunner(Runner[DenoiseState]):
    """`forward` gives each request a Prediction."""

    spec = RunnerSpec(max_num_batched_tokens=DENOISING_BATCHED_TOKENS, workspace_bytes=VAE_WORKSPACE_BYTES)
    cell: int  # pixels along one token's side
    max_side = MAX_SIDE
    min_seqs = 1  # with a guidance_scale of 1
    latent_axes = (1, 2)  # of the height and the width
    tile_side: int | None = None  # in latents. An image of more than such a square's is decoded in tiles.

    def __init__(self, schedule: Any, placement: Placement) -> None:
        self._schedule = schedule
        self.device = placement.device
        self.dtype = placement.dtype

    @abstractmethod
    def latent_spec(self, add: Add) -> LatentSpec: ...

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """The pixels, as [3, height, width] from -1 to 1. A video's are [3, frames, height, width]."""

    def noise(self, add: Add, spec: LatentSpec) -> Tensor:
        """All `n` are drawn together, as diffusers draws them."""
        generator = torch.Generator().manual_seed(add.query.seed)
        return torch.randn((add.query.params.n, *spec.latent_shape), generator=generator)[add.index].clone()

    def set_steps(self, schedule: Any, params: ImageParams, spec: LatentSpec) -> None:
        """On the request's own copy of the noise scheduler."""
        schedule.set_timesteps(sigmas=np.linspace(1, 0, spec.steps + 1)[:-1])

    def guide(self, task: DenoiseState, seqs: Tensor) -> Tensor:
        return torch.tensordot(upload(task.spec.weights, self.device), seqs, 1)

    def velocity(self, task: DenoiseState, guided: Tensor) -> Tensor:
        """What the noise scheduler takes, from what the model predicts."""
        return guided

    def constrain(self, task: DenoiseState) -> None:
        """After each step: puts back those of its latents that an input image decides."""

    def token_counts(self, task: DenoiseState) -> TokenCounts:
        prompt = task.seqs[0]
        in_images = sum(span.end - span.start for span in prompt.spans)
        return TokenCounts(input_text=len(prompt.tokens) - in_images, input_images=in_images, output=task.spec.tokens)

    def prepare(self, add: Add) -> tuple[RequestSpec, DenoiseState]:
        params = add.query.params
        spec = self.latent_spec(add)
        assert isinstance(params, ImageParams)
        if len(spec.weights) != len(add.seqs):
            raise ValueError(f"guidance needs {len(spec.weights)} rows, and {len(add.seqs)} came")
        schedule = copy.deepcopy(self._schedule)
        self.set_steps(schedule, params, spec)
        schedule.set_begin_index(0)
        latents = self.noise(add, spec)  # on the host while the request waits, since nothing bounds them otherwise
        task = DenoiseState(
            params, spec, add.seqs, add.query.stream, latents, schedule, StepCache(params.step_cache_threshold)
        )
        lengths = tuple(len(seq.tokens) for seq in add.seqs)
        return RequestSpec(add.seqs, imported=lengths, step_tokens=spec.tokens * len(add.seqs), steps=spec.steps), task

    def move_to_device(self, task: DenoiseState) -> None:
        """`forward` begins with this."""
        if task.latents.device != self.device:
            task.latents = upload(task.latents, self.device)

    def advance(self, task: DenoiseState, output: Prediction) -> Result:
        task.step_cache = output.step_cache
        velocity = self.velocity(task, self.guide(task, output.seqs.float()))
        schedule = task.schedule
        task.latents = schedule.step(velocity, schedule.timesteps[task.step], task.latents, return_dict=False)[0]
        task.step += 1
        self.constrain(task)
        step = task.step
        steps = task.spec.steps
        every = task.params.preview_every
        latents = task.latents
        if step == steps:
            task.latents = final = latents.cpu()  # it may have to wait for the decoder
            task.constants = None
            task.step_cache = StepCache(0)
            task.schedule = None
            return self.finished(task, final)
        if not task.stream:
            return Result()
        parts = task.params.num_previews + 1  # into which the previews cut the way
        if step % every == 0 if every else step * parts // steps > (step - 1) * parts // steps:
            # Where the present course would end, which shows more than the noise does.
            clean = (latents + (schedule.sigmas[-1] - schedule.sigmas[step]) * velocity).cpu()
            return Result(output=lambda: Progress(step, steps, self._preview(task, clean)))
        # Progress takes the renderer's way too, so that it cannot overtake a preview.
        return Result(output=(lambda: Progress(step, steps)) if every or parts > 1 else Progress(step, steps))

    def finished(self, task: DenoiseState, latents: Tensor) -> Result:
        """Returns a request's last result, whose file is decoded beside the steps."""
        return Result(
            done=True,
            output=lambda: ImageOutput(self.file(task.params, task.spec, latents)),
            report=self.token_counts(task).report(),
        )

    def profile_request(self, add: Add, tokens: int) -> Add:
        side = min(math.ceil((tokens / self.min_seqs) ** 0.5) * self.cell, self.max_side, MAX_SIDE)
        query = structs.replace(add.query, params=ImageParams(height=side, width=side, guidance_scale=1.0))
        return structs.replace(add, query=query, seqs=add.seqs * self.min_seqs, facts={"height": side, "width": side})

    def profile_media(self, task: DenoiseState, tokens: int, meter: MemoryMeter, room: int) -> None:
        self.choose_tiles(task.latents, meter, room)

    def choose_tiles(self, latents: Tensor, meter: MemoryMeter, room: int) -> None:
        """Decodes twice the area each time, until it is all of these square latents or the next would not fit."""
        (first, second) = self.latent_axes
        resident = meter.reset()
        largest = latents.shape[first]
        side = 0
        area = SMALLEST_TILE**2
        while side < largest:
            larger = min(math.ceil(area**0.5), largest)
            if side and (meter.peak() - resident) * (larger / side) ** 2 > room:
                self.tile_side = side
                log.info("images of more than %d by %d latents are decoded in tiles, to fit in memory", side, side)
                return
            side = larger
            area = 2 * area
            meter.reset()
            pixels = self.decode(latents.narrow(first, 0, side).narrow(second, 0, side))
            as_bytes(pixels if pixels.ndim == 3 else pixels[:, 0])

    def file(self, params: ImageParams, spec: LatentSpec, latents: Tensor) -> bytes:
        if spec.fps:
            return encode_video(self._pixels(latents), params.output_format, spec.fps)
        return encode_image(self._pixels(latents), params.output_format)

    def _preview(self, task: DenoiseState, latents: Tensor) -> bytes:
        """A video's is its first frame."""
        if task.spec.fps:
            return encode_image(self._pixels(latents[:, :1])[:, 0], "jpeg")
        return self.file(task.params, task.spec, latents)

    def _pixels(self, latents: Tensor) -> Tensor:
        latents = upload(latents, self.device)
        side = self.tile_side
        if side and math.prod(latents.shape[axis] for axis in self.latent_axes) > side**2:
            return decode_in_tiles(self.decode, latents, self.latent_axes, side)
        return self.decode(latents)
