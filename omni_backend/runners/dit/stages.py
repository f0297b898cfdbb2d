"""Defines the runners of a diffusion transformer's stages.

`DitRunner` can encode, denoise and decode in one stage. A pipeline may move the encoding to an `EncodeRunner`, and the
VAE's decoding to a `RenderRunner`. Edges of the kind `tensors` then connect the stages. They carry serialized tensors
in pages, in the same way as a KV cache is transferred.
"""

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
from omni_backend.messages import Add
from omni_backend.ops.device import MemoryMeter, Placement, upload
from omni_backend.runners.adapter_manager import Adapter, AdapterManager
from omni_backend.runners.base import Batch, Runner, RunnerSpec
from omni_backend.runners.diffusion import (
    VAE_WORKSPACE_BYTES,
    DenoiseState,
    DiffusionRunner,
    LatentSpec,
    Prediction,
    TokenCounts,
)
from omni_backend.runners.dit.denoiser import Denoiser
from omni_backend.runners.dit.encoder import Encoder
from omni_backend.runners.dit.packing import DitSequence
from omni_backend.runners.dit.plan import Plan
from omni_backend.runners.dit.state import DiffusionParams, DitState
from omni_backend.runners.dit.tensor_pages import TensorPages, seq_for, serialize
from omni_backend.runners.step_cache import StepCache, run_or_reuse
from omni_backend.runners.vae import Vae
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.scheduler.request import RequestSpec

# The defaults of max_num_batched_tokens.
IMAGE_TOKENS = 49_152  # a guided step at 2304x2304
VIDEO_TOKENS = 163_840  # a guided step of 81 frames at 1280x720
# For each rank, the tokens in a step beyond which the time for each token no longer falls.
GPU_SATURATION = 4096
CPU_SATURATION = 2048
# The side in pixels of the largest square that is decoded without tiles. Up to this size, the VAE's tensors have fewer
# than 2**31 elements.
LARGEST_SIDE = 2560
PEAK_LATENT_FRAMES = 3  # a video VAE decodes one latent frame at a time, and its memory peaks by the third


@dataclass
class _EncodeState:
    plan: Plan
    adapter: Adapter
    validate_only: bool
    content: bytes = b""  # the encoded inputs, once the first step has run


class EncodeRunner(Runner[_EncodeState]):
    """Encodes a request's prompts and images for the denoising stage.

    A request takes two steps. The first encodes it, which tells how many pages the result needs. Once the scheduler has
    allocated those pages, the second step writes the result into them.
    """

    def __init__(self, encoder: Encoder, adapters: AdapterManager) -> None:
        self._encoder = encoder
        self._adapters = adapters
        self.spec = RunnerSpec(
            adapters=adapters,
            weight_bytes=encoder.weight_bytes + encoder.vae.weight_bytes,
            workspace_bytes=VAE_WORKSPACE_BYTES,
            encoder_bytes=encoder.weight_bytes,
            saturation=1,
        )

    def prepare(self, add: Add) -> tuple[RequestSpec, _EncodeState]:
        task = _EncodeState(
            plan=self._encoder.plan(add),
            adapter=self._adapters.of(add.query),
            validate_only=isinstance(add.query.admin, Validate),
        )
        return RequestSpec((), step_tokens=1, steps=1), task

    def forward(self, batch: Batch[_EncodeState], cache: KVCache) -> Sequence[bytes | TensorPages]:
        return [TensorPages(scheduled, cache) if task.content else self._encode(task) for scheduled, task in batch]

    def advance(self, task: _EncodeState, output: bytes | TensorPages) -> Result:
        if isinstance(output, TensorPages):
            output.write(task.content)
            return Result(done=True)
        task.content = output
        facts = msgspec.to_builtins(task.plan.diffusion_params)
        return Result(then=RequestSpec((seq_for(output),), facts=facts))

    def _encode(self, task: _EncodeState) -> bytes:
        if task.validate_only:
            return serialize({})  # the next stage only checks the plan
        return serialize(self._encoder.encode(task.plan, task.adapter))


class _DecodingRunner(DiffusionRunner):
    """The base class of the stages that have the VAE's decoder."""

    def __init__(self, schedule: Any, placement: Placement, vae: Vae, video: bool) -> None:
        super().__init__(schedule, placement)
        self._vae = vae
        self._video = video
        self.latent_axes = (2, 3) if video else (1, 2)
        self.spec = RunnerSpec(
            weight_bytes=vae.weight_bytes,
            workspace_bytes=2 * VAE_WORKSPACE_BYTES if video else VAE_WORKSPACE_BYTES,
            max_num_batched_tokens=VIDEO_TOKENS if video else IMAGE_TOKENS,
            chooses_tiles=True,
        )

    def latent_spec(self, add: Add) -> LatentSpec:
        return msgspec.convert(add.facts, DiffusionParams).latent_spec()

    def token_counts(self, task: Any) -> TokenCounts:
        return task.diffusion_params.token_counts

    def decode(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents)

    def profile_media(self, task: object, tokens: int, meter: MemoryMeter, room: int) -> None:
        pixels = LARGEST_SIDE // 2 if self._video else LARGEST_SIDE
        side = pixels // self._vae.scale
        shape = (PEAK_LATENT_FRAMES, side, side) if self._video else (side, side)
        latents = torch.zeros(self._vae.channels, *shape, device=self.device)
        self.choose_tiles(latents, meter, room)
        self.tile_side = self.tile_side or side
        meter.reset()

    def _new_state(self, add: Add, spec: LatentSpec) -> DitState:
        assert isinstance(add.query.params, ImageParams)
        return DitState(
            params=add.query.params,
            spec=spec,
            seqs=add.seqs,
            stream=add.query.stream,
            latents=torch.empty(0),
            schedule=None,
            step_cache=StepCache(0),
        )


class RenderRunner(_DecodingRunner):
    """Decodes the latents from the denoising stage into an image or a video."""

    def prepare(self, add: Add) -> tuple[RequestSpec, DitState]:
        request = RequestSpec(add.seqs, imported=_imported_tokens(add), step_tokens=1, steps=1)
        return request, self._new_state(add, self.latent_spec(add))

    def forward(self, batch: Batch[DenoiseState], cache: KVCache) -> Sequence[Prediction]:
        predictions = []
        for scheduled, task in batch:
            latents = TensorPages(scheduled, cache).read()["latents"]
            predictions.append(Prediction(latents, task.step_cache))
        return predictions

    def advance(self, task: DenoiseState, output: Prediction) -> Result:
        return self.finished(task, output.seqs)


class DitRunner(_DecodingRunner):
    """Runs the denoising steps.

    Without an `encoder`, it reads each request's encoded inputs from the pages that the previous stage has sent. With
    `sends_latents`, it does not decode the final latents, but writes them into those same pages for the next stage.
    """

    def __init__(
        self,
        *,
        schedule: Any,
        placement: Placement,
        vae: Vae,
        video: bool,
        denoiser: Denoiser[Any],
        encoder: Encoder | None,
        sends_latents: bool,
    ) -> None:
        super().__init__(schedule, placement, vae, video)
        self._denoiser = denoiser
        self._encoder = encoder
        self._adapters = denoiser.model_runner.adapters
        self._sends_latents = sends_latents
        encoder_bytes = encoder.weight_bytes if encoder else 0
        rank_saturation = GPU_SATURATION if placement.device.type == "cuda" else CPU_SATURATION
        self.spec = replace(
            self.spec,
            model_runner=denoiser.model_runner,
            adapters=self._adapters,
            weight_bytes=vae.weight_bytes + denoiser.weight_bytes + encoder_bytes,
            encoder_bytes=encoder_bytes,
            max_seqs=2,
            saturation=rank_saturation * denoiser.model.ranks.parallel.ranks,
            default_request_tokens=denoiser.default_request_tokens(vae),
        )

    def prepare(self, add: Add) -> tuple[RequestSpec, DitState]:
        plan = self._encoder.plan(add) if self._encoder else None
        spec = plan.diffusion_params.latent_spec() if plan else self.latent_spec(add)
        task = self._new_state(add, spec)
        task.plan = plan
        task.adapter = self._adapters.of(add.query)
        self._set_schedule(task)
        request = RequestSpec(
            add.seqs,
            imported=_imported_tokens(add) or None,
            step_tokens=spec.tokens * len(spec.weights),
            steps=spec.steps,
            facts=add.facts,
        )
        return request, task

    def forward(self, batch: Batch[Any], cache: KVCache) -> Sequence[Prediction]:
        by_layers: dict[range, list[DitState]] = defaultdict(list)
        for scheduled, task in batch:
            if task.constants is None:
                self._begin(task, scheduled, cache)
            by_layers[self._denoiser.layers(task)].append(task)
        predictions = {}
        for layers, tasks in by_layers.items():
            for task, prediction in zip(tasks, self._predict(tasks, layers), strict=True):
                predictions[id(task)] = prediction
        return [predictions[id(task)] for _, task in batch]

    def guide(self, task: Any, seqs: Tensor) -> Tensor:
        return self._denoiser.guide(task, seqs)

    def constrain(self, task: Any) -> None:
        if "mask" in task.inputs:
            task.latents = torch.lerp(_noised_source(task), task.latents, task.inputs["mask"])
        if "first_frame" in task.inputs:
            task.latents = torch.cat([task.inputs["first_frame"], task.latents[:, 1:]], dim=1)

    def advance(self, task: Any, output: Prediction) -> Result:
        layers = self._denoiser.layers(task)
        result = super().advance(task, output)
        if not result.done:
            # The next step runs another transformer, so the step cache is stale.
            if self._denoiser.layers(task) != layers:
                task.step_cache = StepCache(task.step_cache.threshold)
            return result
        task.inputs = {}
        if self._sends_latents:  # the latents fit, since these pages held the initial noise, which has the same size
            task.pages.write(serialize({"latents": task.latents}))
            return Result(done=True)
        return result

    def _set_schedule(self, task: DitState) -> None:
        task.schedule = copy.deepcopy(self._schedule)
        self._denoiser.set_steps(task)
        schedule = task.schedule
        skipped = task.diffusion_params.skipped
        schedule.timesteps = schedule.timesteps[skipped:]
        schedule.sigmas = schedule.sigmas[skipped:]
        schedule.set_begin_index(0)

    def _begin(self, task: DitState, scheduled: ScheduledRequest, cache: KVCache) -> None:
        """Encodes a request's inputs or reads them from its pages, and sets its initial latents, in its first step."""
        if self._encoder:
            inputs = self._encoder.encode(task.plan, task.adapter)
        else:
            task.pages = TensorPages(scheduled, cache)
            inputs = task.pages.read()
        task.inputs = {name: upload(tensor, self.device) for name, tensor in inputs.items()}
        task.latents = _noised_source(task) if "source" in inputs else task.inputs["noise"]
        task.step_cache = StepCache(task.params.step_cache_threshold)
        self.constrain(task)
        with task.adapter_applied():
            task.constants = self._denoiser.begin(task)
        task.plan = None

    def _predict(self, tasks: Sequence[DitState], layers: range) -> list[Prediction]:
        """Runs one denoising step for requests that all use the blocks `layers`, with first-block caching."""
        seqs_by_task = []
        for task in tasks:
            with task.adapter_applied():
                seqs_by_task.append([task.with_adapter(seq) for seq in self._denoiser.sequences(task)])

        def run_blocks(hidden: Tensor, task_indices: Sequence[int], part: range) -> Tensor:
            seqs = [seq for index in task_indices for seq in seqs_by_task[index]]
            seqs = [replace(seq, hidden=tokens) for seq, tokens in zip(seqs, _split(hidden, seqs), strict=True)]
            return torch.cat(self._denoiser.run_blocks(seqs, layers[part.start : part.stop]))

        def deciding_tokens(index: int, hidden: Tensor) -> Tensor:
            """Selects the tokens that the step cache compares between steps."""
            return _without_text(hidden, seqs_by_task[index])

        sizes = [sum(len(seq.hidden) for seq in seqs) for seqs in seqs_by_task]
        hidden = torch.cat([seq.hidden for seqs in seqs_by_task for seq in seqs])
        caches = [task.step_cache for task in tasks]
        hidden, caches = run_or_reuse(hidden, sizes, caches, len(layers), run_blocks, deciding_tokens)
        predictions = []
        for task, seqs, tokens, step_cache in zip(tasks, seqs_by_task, hidden.split(sizes), caches, strict=True):
            with task.adapter_applied():
                predicted = self._denoiser.predict(task, _split(tokens, seqs))
            predictions.append(Prediction(predicted, step_cache))
        return predictions


def _split(hidden: Tensor, seqs: Sequence[DitSequence]) -> Sequence[Tensor]:
    return hidden.split([len(seq.hidden) for seq in seqs])


def _without_text(hidden: Tensor, seqs: Sequence[DitSequence]) -> Tensor:
    segments = [segment for seq in seqs for segment in seq.segments]
    parts = hidden.split([segment.num_tokens for segment in segments])
    return torch.cat([part for part, segment in zip(parts, segments, strict=True) if not segment.is_text])


def _imported_tokens(add: Add) -> tuple[int, ...]:
    return tuple(len(seq.tokens) for seq in add.seqs)


def _noised_source(task: DitState) -> Tensor:
    """Returns the source image's latents, with as much noise as the request's latents have at this step."""
    return torch.lerp(task.inputs["source"], task.inputs["noise"], task.sigma)
