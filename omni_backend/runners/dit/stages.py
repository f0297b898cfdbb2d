"""The runners of a diffusion transformer's stages: one that does all, or two or three that tensors edges join."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import torch
from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import ImageParams
from omni_backend.config.query import Validate
from omni_backend.executor.result import Result
from omni_backend.layers.dit.batch import DitRow
from omni_backend.messages import Add
from omni_backend.ops.device import MemoryMeter, Placement, upload
from omni_backend.runners.base import Batch, Runner
from omni_backend.runners.diffusion import DenoiseState, DiffusionRunner, LatentSpec, Prediction, TokenCounts
from omni_backend.runners.dit.adapters import Adapter, Adapters
from omni_backend.runners.dit.encoder import Encoder, Plan
from omni_backend.runners.dit.state import DiffusionParams, DitState
from omni_backend.runners.dit.tensor_pages import TensorPages, packed, seq_for
from omni_backend.runners.dit.transformer import Transformer
from omni_backend.runners.step_cache import StepCache, run_or_reuse
from omni_backend.runners.vae import Vae
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.scheduler.request import RequestSpec

IMAGE_TOKENS = 49_152  # a guided step at 2304x2304
VIDEO_TOKENS = 163_840  # and of 81 frames at 1280x720
LARGEST_SIDE = 2560  # of a square that a GPU decodes without tiles: its tensors then have under 2**31 values


@dataclass
class _Encoding:
    plan: Plan
    adapter: Adapter
    validate_only: bool
    content: bytes = b""


class EncodeRunner(Runner[_Encoding]):
    """A request's first step encodes it. Then its size is known, so it waits for pages, and a second fills them."""

    workspace_bytes = 3 << 30
    saturation = 1
    reads_adapters = True

    def __init__(self, encoder: Encoder, adapters: Adapters) -> None:
        self._encoder = encoder
        self._adapters = adapters
        self.encoder_bytes = encoder.weight_bytes
        self.weight_bytes = encoder.weight_bytes + encoder.vae.weight_bytes

    def prepare(self, add: Add) -> tuple[RequestSpec, _Encoding]:
        validate_only = isinstance(add.query.admin, Validate)
        task = _Encoding(self._encoder.plan(add), self._adapters.of(add.query), validate_only)
        return RequestSpec((), step_tokens=1, steps=1), task

    def forward(self, batch: Batch[_Encoding], cache: KVCache) -> Sequence[bytes | TensorPages]:
        return [TensorPages(scheduled, cache) if task.content else self._encode(task) for scheduled, task in batch]

    def _encode(self, task: _Encoding) -> bytes:
        if task.validate_only:
            return packed({})  # the next stage only checks the plan
        return packed(self._encoder.encode(task.plan, task.adapter))

    def advance(self, task: _Encoding, output: bytes | TensorPages) -> Result:
        if isinstance(output, TensorPages):
            output.write(task.content)
            return Result(done=True)
        task.content = output
        return Result(then=RequestSpec((seq_for(output),), facts=msgspec.to_builtins(task.plan.drawing)))


class _Decoding(DiffusionRunner):
    reads_adapters = True

    def __init__(self, schedule: Any, placement: Placement, vae: Vae, video: bool) -> None:
        super().__init__(schedule, placement)
        self._vae = vae
        self._video = video
        self.weight_bytes = vae.weight_bytes
        self.latent_axes = (2, 3) if video else (1, 2)
        self.chooses_tiles = True
        self.max_num_batched_tokens = VIDEO_TOKENS if video else IMAGE_TOKENS
        self.workspace_bytes *= 1 + video

    def latent_spec(self, add: Add) -> LatentSpec:
        return _spec(msgspec.convert(add.facts, DiffusionParams))

    def token_counts(self, task: Any) -> TokenCounts:
        return task.drawing.token_counts

    def decode(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents)

    def profile_media(self, task: object, tokens: int, meter: MemoryMeter, room: int) -> None:
        """A video's VAE goes from latent to latent, four frames at a time, and has reached its peak at the third."""
        side = LARGEST_SIDE // (2 if self._video else 1) // self._vae.scale
        shape = (3, side, side) if self._video else (side, side)
        latents = torch.zeros(self._vae.channels, *shape, device=self.device)
        self.choose_tiles(latents, meter, room)
        self.tile_side = self.tile_side or side
        meter.reset()

    def _state(self, add: Add, spec: LatentSpec) -> DitState:
        assert isinstance(add.query.params, ImageParams)
        return DitState(add.query.params, spec, add.seqs, add.query.stream, torch.empty(0), None, StepCache(0))


class RenderRunner(_Decoding):
    def prepare(self, add: Add) -> tuple[RequestSpec, DitState]:
        job = RequestSpec(add.seqs, imported=_lengths(add), step_tokens=1, steps=1)
        return job, self._state(add, self.latent_spec(add))

    def forward(self, batch: Batch[DenoiseState], cache: KVCache) -> Sequence[Prediction]:
        return [Prediction(TensorPages(each, cache).read()["latents"], task.step_cache) for each, task in batch]

    def advance(self, task: DenoiseState, output: Prediction) -> Result:
        return self.finished(task, output.seqs)


class DitRunner(_Decoding):
    """Without an encoder, its requests' inputs come in pages. It hands their latents on in those, if `hands_on`."""

    max_seqs = 2

    def __init__(
        self,
        schedule: Any,
        placement: Placement,
        vae: Vae,
        video: bool,
        transformer: Transformer,
        encoder: Encoder | None,
        adapters: Adapters,
        hands_on: bool,
    ) -> None:
        super().__init__(schedule, placement, vae, video)
        self._transformer = transformer
        self._encoder = encoder
        self._adapters = adapters
        self._hands_on = hands_on
        self.dit = transformer.stack
        self.saturation = transformer.stack.saturation
        self.default_request_tokens = transformer.default_request_tokens(vae)
        self.encoder_bytes = encoder.weight_bytes if encoder else 0
        self.weight_bytes += transformer.weight_bytes + self.encoder_bytes

    def prepare(self, add: Add) -> tuple[RequestSpec, DitState]:
        plan = self._encoder.plan(add) if self._encoder else None
        task = self._state(add, _spec(plan.drawing) if plan else self.latent_spec(add))
        task.plan = plan
        task.adapter = self._adapters.of(add.query)
        task.schedule = copy.deepcopy(self._schedule)
        self._transformer.set_steps(task)
        schedule = task.schedule
        skipped = task.drawing.skipped
        schedule.timesteps = schedule.timesteps[skipped:]
        schedule.sigmas = schedule.sigmas[skipped:]
        schedule.set_begin_index(0)
        cost = task.spec.tokens * len(task.spec.weights)
        return RequestSpec(
            add.seqs, _lengths(add) or None, step_tokens=cost, steps=task.spec.steps, facts=add.facts
        ), task

    def forward(self, batch: Batch[Any], cache: KVCache) -> Sequence[Prediction]:
        by_layers: dict[range, list[DitState]] = defaultdict(list)
        for scheduled, task in batch:
            if task.constants is None:
                self._begin(task, scheduled, cache)
            by_layers[self._transformer.layers(task)].append(task)
        found = {
            id(task): prediction
            for layers, tasks in by_layers.items()
            for task, prediction in zip(tasks, self._predict(tasks, layers), strict=True)
        }
        return [found[id(task)] for _, task in batch]

    def guide(self, task: Any, seqs: Tensor) -> Tensor:
        return self._transformer.guide(task, seqs)

    def constrain(self, task: Any) -> None:
        if (mask := task.inputs.get("mask")) is not None:
            task.latents = torch.lerp(_noised(task), task.latents, mask)
        if (first := task.inputs.get("first_frame")) is not None:
            task.latents = torch.cat([first, task.latents[:, 1:]], dim=1)

    def advance(self, task: Any, output: Prediction) -> Result:
        layers = self._transformer.layers(task)
        result = super().advance(task, output)
        if not result.done:
            if self._transformer.layers(task) != layers:
                task.step_cache = StepCache(task.step_cache.threshold)
            return result
        task.inputs = {}
        if self._hands_on:  # they are no larger than the noise that came in these pages
            task.pages.write(packed({"latents": task.latents}))
            return Result(done=True)
        return result

    def _begin(self, task: DitState, scheduled: ScheduledRequest, cache: KVCache) -> None:
        if self._encoder:
            inputs = self._encoder.encode(task.plan, task.adapter)
        else:
            task.pages = TensorPages(scheduled, cache)
            inputs = task.pages.read()
        task.inputs = {name: upload(x, self.device) for name, x in inputs.items()}
        task.latents = _noised(task) if "source" in inputs else task.inputs["noise"]
        task.step_cache = StepCache(task.params.step_cache_threshold)
        self.constrain(task)
        with task.adapter.applied(task.params.lora_scale):
            task.constants = self._transformer.begin(task)
        task.plan = None

    def _predict(self, tasks: Sequence[DitState], layers: range) -> list[Prediction]:
        transformer = self._transformer
        seqs = list[list[DitRow]]()
        for task in tasks:
            with task.adapter.applied(task.params.lora_scale):
                seqs.append([task.adapted(seq) for seq in transformer.seqs(task)])
        lengths = [[len(seq.hidden) for seq in own] for own in seqs]

        def run(hidden: Tensor, chosen: Sequence[int], part: range) -> Tensor:
            own = [seq for index in chosen for seq in seqs[index]]
            tokens = hidden.split([len(seq.hidden) for seq in own])
            own = [replace(seq, hidden=x) for seq, x in zip(own, tokens, strict=True)]
            return torch.cat(transformer.stack.run(own, layers[part.start : part.stop]))

        def image_tokens(index: int, tokens: Tensor) -> Tensor:
            segments = [segment for seq in seqs[index] for segment in seq.segments]
            parts = tokens.split([segment.tokens for segment in segments])
            return torch.cat([x for x, segment in zip(parts, segments, strict=True) if not segment.text])

        caches = [task.step_cache for task in tasks]
        sizes = list(map(sum, lengths))
        hidden = torch.cat([seq.hidden for own in seqs for seq in own])
        hidden, caches = run_or_reuse(hidden, sizes, caches, len(layers), run, image_tokens)
        found = []
        for task, own, own_lengths, kept in zip(tasks, hidden.split(sizes), lengths, caches, strict=True):
            with task.adapter.applied(task.params.lora_scale):
                found.append(Prediction(transformer.predict(task, own.split(own_lengths)), kept))
        return found


def _spec(drawing: DiffusionParams) -> LatentSpec:
    steps = drawing.steps - drawing.skipped
    return LatentSpec(drawing.latent_shape, drawing.tokens, steps, drawing.weights, drawing, drawing.fps)


def _lengths(add: Add) -> tuple[int, ...]:
    return tuple(len(seq.tokens) for seq in add.seqs)


def _noised(task: DitState) -> Tensor:
    """Its source, with as much noise as its latents have at this step."""
    return torch.lerp(task.inputs["source"], task.inputs["noise"], task.sigma)
