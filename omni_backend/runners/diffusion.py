"""The base class of every denoising stage. It applies guidance, steps the noise scheduler, and decodes the result."""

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
SMALLEST_TILE = 32  # in latents along a tile's side
# The inputs that only some model families support. Each has the error text with which the others refuse it.
OPTIONAL_INPUTS = {
    "image": "takes no input images",
    "mask": "does no inpainting",
    "strength": "does not start from an input image",
    "true_cfg_scale": "has only guidance_scale",
    "guidance_scale_2": "has only guidance_scale",
    "lora_scale": "applies an adapter only as it was saved",
    "img_guidance_scale": "has no guidance by input images",
    "max_input_image_size": "chooses the size of its input images, if it takes any",
    "negative_prompt": "takes none",
    "system_prompt": "takes none",
    "think": "does not think before it generates",
    "recaption": "does not rewrite its prompt",
    "modalities": "generates no text",
    "flow_shift": "has a fixed noise schedule",
    "step_cache_threshold": "reuses no steps",
}


class TokenCounts(NamedTuple):
    """Holds the token usage of one output. Each token counts once, whatever the guidance and the number of steps."""

    input_text: int
    input_images: int
    output: int

    def report(self) -> Report:
        return Report(facts={"tokens": self._asdict()})


@dataclass(frozen=True)
class LatentSpec:
    """Holds a request's image parameters, with its family's defaults filled in."""

    latent_shape: tuple[int, ...]
    tokens: int  # in each sequence, at each step
    steps: int
    weights: tuple[float, ...]  # the guided prediction is the sum of the sequences' predictions with these weights
    family: Any = None  # the model family's own parameters
    fps: float | None = None  # of a video, whose latents are [channels, frames, height, width]


@dataclass
class DenoiseState:
    """Holds one request from one denoising step to the next."""

    params: ImageParams
    spec: LatentSpec
    seqs: tuple[SequenceSpec, ...]
    stream: bool
    latents: Tensor
    schedule: Any  # its own copy of diffusers' noise scheduler, which keeps state
    step_cache: StepCache
    step: int = 0
    constants: Any = None  # whatever the family computes once for all steps

    @property
    def sigma(self) -> float:
        return float(self.schedule.sigmas[self.step])


@dataclass(frozen=True)
class Prediction:
    """Holds one request's output of a step: the model's prediction for each sequence, and the updated step cache."""

    seqs: Tensor  # [sequences, *latent_shape]
    step_cache: StepCache


def honour_only(query: Query, *honoured: str, model: str = "this model") -> ImageParams:
    """Returns a request's parameters. Raises if the request sets any of the `OPTIONAL_INPUTS` other than `honoured`."""
    params = query.params
    assert isinstance(params, ImageParams)
    defaults = type(params)()
    # An input counts as given if it differs from its default, except for these.
    special_cases = {"image": bool(query.images), "mask": query.mask is not None, "modalities": params.answers}
    for name, reason in OPTIONAL_INPUTS.items():
        is_changed = getattr(params, name, None) != getattr(defaults, name, None)
        is_given = special_cases.get(name, is_changed)
        if is_given and name not in honoured:
            raise invalid(name, f"{model} {reason}")
    return params


class DiffusionRunner(Runner[DenoiseState]):
    """A family's `forward` returns a `Prediction` for each request, and this class does the rest of the step."""

    spec = RunnerSpec(max_num_batched_tokens=DENOISING_BATCHED_TOKENS, workspace_bytes=VAE_WORKSPACE_BYTES)
    cell: int  # pixels along one token's side
    max_side = MAX_SIDE
    min_seqs = 1  # the number of sequences that a request has with a guidance_scale of 1
    latent_axes = (1, 2)  # the axes of the latents' height and width
    tile_side: int | None = None  # in latents. An image with a larger area than such a square is decoded in tiles.

    def __init__(self, schedule: Any, placement: Placement) -> None:
        self._schedule = schedule
        self.device = placement.device
        self.dtype = placement.dtype

    @abstractmethod
    def latent_spec(self, add: Add) -> LatentSpec:
        """Checks a request's parameters, and fills in the family's defaults."""

    @abstractmethod
    def decode(self, latents: Tensor) -> Tensor:
        """Returns pixels from -1 to 1, as [3, height, width], or as [3, frames, height, width] for a video."""

    def noise(self, add: Add, spec: LatentSpec) -> Tensor:
        """Returns the initial latents. As in diffusers, the noise for a request's `n` images is sampled at once."""
        generator = torch.Generator().manual_seed(add.query.seed)
        noises = torch.randn((add.query.params.n, *spec.latent_shape), generator=generator)
        return noises[add.index].clone()

    def set_steps(self, schedule: Any, params: ImageParams, spec: LatentSpec) -> None:
        """Sets the timesteps of the request's own copy of the noise scheduler."""
        schedule.set_timesteps(sigmas=np.linspace(1, 0, spec.steps + 1)[:-1])

    def guide(self, task: DenoiseState, seqs: Tensor) -> Tensor:
        """Combines the predictions of a request's sequences into one."""
        return torch.tensordot(upload(task.spec.weights, self.device), seqs, 1)

    def velocity(self, task: DenoiseState, guided: Tensor) -> Tensor:
        """Turns what the model predicts into what the noise scheduler takes."""
        return guided

    def constrain(self, task: DenoiseState) -> None:
        """Restores after each step the latents that an input image fixes, as outside an inpainting mask."""

    def token_counts(self, task: DenoiseState) -> TokenCounts:
        prompt = task.seqs[0]
        in_images = sum(span.end - span.start for span in prompt.spans)
        return TokenCounts(input_text=len(prompt.tokens) - in_images, input_images=in_images, output=task.spec.tokens)

    def prepare(self, add: Add) -> tuple[RequestSpec, DenoiseState]:
        params = add.query.params
        assert isinstance(params, ImageParams)
        spec = self.latent_spec(add)
        if len(spec.weights) != len(add.seqs):
            raise ValueError(f"guidance needs {len(spec.weights)} sequences, and the handoff has {len(add.seqs)}")
        schedule = copy.deepcopy(self._schedule)
        self.set_steps(schedule, params, spec)
        schedule.set_begin_index(0)
        task = DenoiseState(
            params=params,
            spec=spec,
            seqs=add.seqs,
            stream=add.query.stream,
            latents=self.noise(add, spec),  # on the host, since the memory plan does not count waiting requests
            schedule=schedule,
            step_cache=StepCache(params.step_cache_threshold),
        )
        request = RequestSpec(
            add.seqs,
            imported=tuple(len(seq.tokens) for seq in add.seqs),
            step_tokens=spec.tokens * len(add.seqs),
            steps=spec.steps,
        )
        return request, task

    def move_to_device(self, task: DenoiseState) -> None:
        """Uploads the latents of a request that has not run yet. `forward` calls it first."""
        if task.latents.device != self.device:
            task.latents = upload(task.latents, self.device)

    def advance(self, task: DenoiseState, output: Prediction) -> Result:
        task.step_cache = output.step_cache
        velocity = self.velocity(task, self.guide(task, output.seqs.float()))
        timestep = task.schedule.timesteps[task.step]
        task.latents = task.schedule.step(velocity, timestep, task.latents, return_dict=False)[0]
        task.step += 1
        self.constrain(task)
        if task.step < task.spec.steps:
            return self._progress(task, velocity) if task.stream else Result()
        # The request may have to wait for the decoder, and holds none of the device's memory meanwhile.
        task.latents = task.latents.cpu()
        task.constants = None
        task.step_cache = StepCache(0)
        task.schedule = None
        return self.finished(task, task.latents)

    def finished(self, task: DenoiseState, latents: Tensor) -> Result:
        """Returns a request's last result. Its output is a function, which decodes the file on the render thread."""
        return Result(
            done=True,
            output=lambda: ImageOutput(self.file(task.params, task.spec, latents)),
            report=self.token_counts(task).report(),
        )

    def profile_request(self, add: Add, tokens: int) -> Add:
        cells = math.ceil((tokens / self.min_seqs) ** 0.5)  # along each side
        side = min(cells * self.cell, self.max_side, MAX_SIDE)
        query = structs.replace(add.query, params=ImageParams(height=side, width=side, guidance_scale=1.0))
        return structs.replace(add, query=query, seqs=add.seqs * self.min_seqs, facts={"height": side, "width": side})

    def profile_media(self, task: DenoiseState, tokens: int, meter: MemoryMeter, room: int) -> None:
        self.choose_tiles(task.latents, meter, room)

    def choose_tiles(self, latents: Tensor, meter: MemoryMeter, room: int) -> None:
        """Finds the largest image that the VAE can decode within `room` bytes, and sets `tile_side` to its side.

        It decodes square crops of `latents`, and doubles their area each time. It stops when the last measured peak,
        scaled to the next area, exceeds `room`. If all of `latents` fits, `tile_side` stays as it is.
        """
        height_axis, width_axis = self.latent_axes
        resident = meter.reset()
        largest = latents.shape[height_axis]
        side = 0
        area = SMALLEST_TILE**2
        while side < largest:
            next_side = min(math.ceil(area**0.5), largest)
            if side:
                expected_bytes = (meter.peak() - resident) * (next_side / side) ** 2
                if expected_bytes > room:
                    self.tile_side = side
                    log.info("images of more than %d by %d latents are decoded in tiles, to fit in memory", side, side)
                    return
            side = next_side
            area *= 2
            meter.reset()
            pixels = self.decode(latents.narrow(height_axis, 0, side).narrow(width_axis, 0, side))
            as_bytes(pixels if pixels.ndim == 3 else pixels[:, 0])  # the conversion's memory counts too

    def file(self, params: ImageParams, spec: LatentSpec, latents: Tensor) -> bytes:
        """Decodes latents into an image file or a video file."""
        if spec.fps:
            return encode_video(self._pixels(latents), params.output_format, spec.fps)
        return encode_image(self._pixels(latents), params.output_format)

    def _progress(self, task: DenoiseState, velocity: Tensor) -> Result:
        """Reports a step of a request that streams, with a preview if one is due."""
        step = task.step
        steps = task.spec.steps
        if is_preview_due(task.params, step, steps):
            # The preview shows the predicted clean latents, by following the current velocity to the last sigma.
            sigmas = task.schedule.sigmas
            clean = (task.latents + (sigmas[-1] - sigmas[step]) * velocity).cpu()
            return Result(output=lambda: Progress(step, steps, self._preview(task, clean)))
        if task.params.preview_every or task.params.num_previews:
            # As a function, this output goes through the render queue, and so cannot overtake an earlier preview.
            return Result(output=lambda: Progress(step, steps))
        return Result(output=Progress(step, steps))

    def _preview(self, task: DenoiseState, latents: Tensor) -> bytes:
        """Returns an image file. A video's preview is its first frame."""
        if task.spec.fps:
            return encode_image(self._pixels(latents[:, :1])[:, 0], "jpeg")
        return self.file(task.params, task.spec, latents)

    def _pixels(self, latents: Tensor) -> Tensor:
        latents = upload(latents, self.device)
        side = self.tile_side
        if side and math.prod(latents.shape[axis] for axis in self.latent_axes) > side**2:
            return decode_in_tiles(self.decode, latents, self.latent_axes, side)
        return self.decode(latents)


def is_preview_due(params: ImageParams, step: int, steps: int) -> bool:
    """Tells whether a request wants a preview once it has made `step` of its `steps`."""
    if params.preview_every:
        return step % params.preview_every == 0
    parts = params.num_previews + 1  # the previews divide the steps into this many equal parts
    return step * parts // steps > (step - 1) * parts // steps
