"""Runs the only stage of the diffusers backend.

Each request is one call of the diffusers pipeline. An engine step advances each of its calls by one denoising step.
"""

import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import RequestError, invalid
from omni_backend.executor.result import Result
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.images import encode_image, with_hole_as_mask
from omni_backend.media.video import encode_video
from omni_backend.messages import Add, ImageOutput, Progress, Report
from omni_backend.models.diffusers_backend import stepper
from omni_backend.models.diffusers_backend.adapters import pipeline_adapters
from omni_backend.models.diffusers_backend.batching import FlatCall
from omni_backend.models.diffusers_backend.call import Call, CallThread
from omni_backend.models.diffusers_backend.classes import IMAGE, MASK, TEXT
from omni_backend.models.diffusers_backend.denoiser_state import DenoiserState
from omni_backend.models.diffusers_backend.inputs import CallInputs
from omni_backend.models.diffusers_backend.loading import load_pipelines
from omni_backend.models.diffusers_backend.options import TOKEN_PIXELS, Options
from omni_backend.models.diffusers_backend.outputs import Generated
from omni_backend.models.diffusers_backend.parts import Parts
from omni_backend.models.diffusers_backend.previews import Previewer, predicted_latents
from omni_backend.models.diffusers_backend.start_check import Abilities, check_pipeline
from omni_backend.ops.device import Placement
from omni_backend.runners.adapter_manager import AdapterManager
from omni_backend.runners.base import Batch, Runner, RunnerSpec
from omni_backend.runners.diffusion import is_preview_due
from omni_backend.runners.dit.stages import CPU_SATURATION, GPU_SATURATION
from omni_backend.runners.model_cards import model_card
from omni_backend.scheduler.request import RequestSpec

MAX_NUM_BATCHED_TOKENS = 16_384
# About the memory that a request of the model's default size needs.
IMAGE_WORKSPACE_BYTES = 4 << 30
VIDEO_WORKSPACE_BYTES = 8 << 30

Adaptation = tuple[str, float | None]  # an adapter's name and its scale


@dataclass
class PipelineCallState:
    """Holds one request, and the pipeline call that generates its output."""

    add: Add
    params: ImageParams
    inputs: CallInputs
    previewer: Previewer | None  # if the request wants previews
    call: Call | None = None  # from its first step on
    steps_reported: int = 0


class DiffusersRunner(Runner[PipelineCallState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement, config: StageConfig, video: bool) -> None:
        parts = Parts(checkpoint, placement)
        pipelines = load_pipelines(checkpoint, parts, video, config.safety_checker)
        card = model_card(checkpoint)
        self._options = {kind: Options(each, card, kind != TEXT, video) for kind, each in pipelines.items()}
        first_options = next(iter(self._options.values()))
        self._pipeline = first_options.pipeline  # Any one will do, since the pipelines share their models.
        self._adapters = AdapterManager(pipeline_adapters(checkpoint, self._pipeline), placement)
        self._hooks = ExitStack()
        self._hooked: Adaptation = ("", None)
        self._thread = CallThread(placement)

        self._denoiser_state = DenoiserState(parts.denoisers)
        self._last_call: weakref.ref[Call] | None = None
        self._abilities = Abilities()
        if placement.device.type != "meta":
            check = partial(check_pipeline, first_options, self._thread, self._denoiser_state)
            self._abilities = self._thread.run(check)

        # If max_num_batched_tokens is not set, a request's token count is capped at the default budget.
        # A larger output then runs alone, and is not refused.
        self._max_request_tokens = sys.maxsize if config.max_num_batched_tokens else MAX_NUM_BATCHED_TOKENS
        self.spec = RunnerSpec(
            layer_kernels=parts.kernels,
            adapters=self._adapters if self._adapters.takes_adapters else None,
            weight_bytes=parts.weight_bytes,
            encoder_bytes=parts.offloadable_bytes,
            workspace_bytes=VIDEO_WORKSPACE_BYTES if video else IMAGE_WORKSPACE_BYTES,
            max_num_batched_tokens=MAX_NUM_BATCHED_TOKENS,
            saturation=GPU_SATURATION if placement.device.type == "cuda" else CPU_SATURATION,
        )

    def prepare(self, add: Add) -> tuple[RequestSpec, PipelineCallState]:
        query = with_hole_as_mask(add.query) if MASK in self._options else add.query
        params = query.params
        assert isinstance(params, ImageParams)
        inputs = self._options_for(query).of(query, add.index)
        previewer = None
        if params.preview_every or params.num_previews:
            if not self._abilities.previews:
                raise invalid(
                    "preview_every" if params.preview_every else "num_previews", "this model gives no previews"
                )
            previewer = Previewer(inputs, self._thread)
        request_spec = RequestSpec(
            (),
            step_tokens=min(inputs.step_tokens, self._max_request_tokens),
            steps=inputs.steps,
            # Only requests with the same key are admitted together.
            batch_key="" if self._abilities.interleaves else add.id,
        )
        return request_spec, PipelineCallState(add, params, inputs, previewer)

    def forward(self, batch: Batch[PipelineCallState], cache: KVCache) -> Sequence[Tensor | None]:
        """Runs one denoising step of each request, and returns the pixels of the previews that are due.

        A call cannot be rewound, so unlike other runners this advances its requests. It does not raise for a request's
        fault, since the worker would then run the batch again. The fault becomes the state of that request's call.
        """
        tasks = [task for _, task in batch]
        by_adaptation: dict[Adaptation, list[PipelineCallState]] = defaultdict(list)
        for task in tasks:
            adapter = self._adapters.of(task.add.query)
            by_adaptation[adapter.name, task.params.lora_scale].append(task)
        previews = {}
        for adaptation, group in by_adaptation.items():
            self._hook(adaptation, group[0].add.query)
            for task, preview in zip(group, self._thread.run(partial(self._step, group)), strict=True):
                previews[id(task)] = preview
        return [previews[id(task)] for task in tasks]

    def advance(self, task: PipelineCallState, output: Tensor | None) -> Result:
        assert task.call is not None
        state = task.call.state
        if isinstance(state, RequestError):
            task.call = None
            return Result(error=state)
        if isinstance(state, Generated):
            task.call = None
            task.previewer = None
            return _finished(task, state)
        progress = _new_progress(task)
        if progress is None:
            return Result()
        task.steps_reported = progress.step
        if task.previewer is None:
            return Result(output=progress)
        # As a function, an output goes through the render queue, and so cannot overtake an earlier preview.
        return Result(output=partial(_with_preview, progress, output, task))

    def _step(self, tasks: Sequence[PipelineCallState]) -> list[Tensor | None]:
        """Runs on the `CallThread`. All of these requests have the adapter that is hooked."""
        previewers = {}
        for task in tasks:
            if task.call is None:
                task.call = self._start(task.inputs)
            previewers[task.call] = task.previewer

        def on_output(call: Call, flat: FlatCall, output: Any) -> None:
            if previewer := previewers[call]:
                previewer.note_output(flat, output)

        stepper.step(list(previewers), self._abilities.layouts, on_output)
        return [_preview(task) for task in tasks]

    def _start(self, inputs: CallInputs) -> Call:
        if self._abilities.interleaves:
            return inputs.start(self._thread)
        # The previous request may have been cancelled or have failed, and so left its state in the denoiser.
        if last_call := self._last_call and self._last_call():
            last_call.close()
        self._denoiser_state.restore()
        call = inputs.start(self._thread)
        self._last_call = weakref.ref(call)
        return call

    def _hook(self, adaptation: Adaptation, query: Query) -> None:
        """Hooks a request's adapter into the pipeline. The hooks stay until the adapter or its scale changes."""
        if adaptation != self._hooked:
            _, scale = adaptation
            self._hooks.close()
            self._hooks.enter_context(self._adapters.of(query).applied(scale))
            self._hooked = adaptation

    def _options_for(self, query: Query) -> Options:
        """Chooses among the pipelines that start from a mask, from an image and from text.

        If the checkpoint lacks the one that a request needs, the next one is chosen. Its `Options` then reject the mask
        or the image.
        """
        if not query.images and getattr(query.params, "strength", None) and IMAGE in self._options:
            raise invalid("strength", "needs an image")
        if query.mask is not None and MASK in self._options:
            return self._options[MASK]
        if query.images and IMAGE in self._options:
            return self._options[IMAGE]
        if TEXT in self._options:
            return self._options[TEXT]
        if IMAGE in self._options:
            raise invalid("image", "this model needs one")
        raise invalid("mask", "is required with an image, since this checkpoint only inpaints")


def _new_progress(task: PipelineCallState) -> Progress | None:
    """Returns the progress of a request that streams, if it has made a step since its last report."""
    assert task.call is not None
    if not task.add.query.stream or not task.call.pending:
        return None
    pipeline = task.call.pipeline
    step = pipeline.scheduler.steps_taken
    if step == task.steps_reported:
        return None
    # Some schedulers take more steps than were asked for, and an edit skips the first ones.
    if "strength" in task.inputs.arguments:
        steps = getattr(pipeline, "num_timesteps", task.inputs.steps)
    else:
        steps = len(pipeline.scheduler.timesteps)
    return Progress(step, steps) if step < steps else None


def _preview(task: PipelineCallState) -> Tensor | None:
    """Returns a preview's pixels if one is due. One that fails, or that the safety checker blanks, is left out."""
    assert task.call is not None
    progress = _new_progress(task)
    if not task.previewer or not progress or not is_preview_due(task.params, progress.step, progress.steps):
        return None
    latents = predicted_latents(task.call.pipeline.scheduler)
    is_video = task.inputs.frames is not None
    preview = None if latents is None else task.previewer.decode(latents, first_frame=is_video)
    if preview is None or preview.blanked:
        return None
    return preview.pixels[:, 0] if is_video else preview.pixels


def _with_preview(progress: Progress, pixels: Tensor | None, task: PipelineCallState) -> Progress:
    if pixels is None:
        return progress
    file_format = task.params.output_format if task.inputs.frames is None else "jpeg"
    return Progress(progress.step, progress.steps, encode_image(pixels, file_format))


def _finished(task: PipelineCallState, generated: Generated) -> Result:
    if generated.blanked:
        raise invalid("text_input", "the checkpoint's safety checker blanked the image")
    pixels = generated.pixels
    params = task.params
    for name, side in zip(("height", "width"), pixels.shape[-2:], strict=True):
        if getattr(params, name) not in (None, side):
            raise invalid(name, f"this model makes {side} of {getattr(params, name)}")
    fps = task.inputs.fps
    counts = task.inputs.token_counts
    if fps is None:
        counts = counts._replace(output=pixels[0].numel() // TOKEN_PIXELS)  # the pipeline may have chosen the size
        encode = partial(encode_image, pixels, params.output_format)
    else:
        encode = partial(encode_video, pixels, params.output_format, fps, generated.sound)
    warnings = []
    if fps is not None and pixels.shape[1] != task.inputs.frames:
        warnings.append(f"num_frames: this model makes {pixels.shape[1]} of {task.inputs.frames}")
    report = Report(tuple(warnings), counts.report().facts)
    return Result(done=True, output=lambda: ImageOutput(encode()), report=report)


def load(
    checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig, video: bool = False
) -> DiffusersRunner:
    return DiffusersRunner(checkpoint, placement, config, video)
