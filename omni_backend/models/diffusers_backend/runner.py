"""Runs the only stage of the diffusers backend.

A batch of requests is one call of the diffusers pipeline. Each engine step advances that call by one denoising step.
"""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import RequestError, StartError, invalid
from omni_backend.executor.result import Result
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.images import decode_image, encode_image, with_hole_as_mask
from omni_backend.messages import Add, ImageOutput, Progress
from omni_backend.models.diffusers_backend.adapters import pipeline_adapters
from omni_backend.models.diffusers_backend.call import Call, CallThread, State
from omni_backend.models.diffusers_backend.loading import IMAGE, MASK, TEXT, load_pipelines
from omni_backend.models.diffusers_backend.options import USUAL_SIDE, CallInputs, Options
from omni_backend.ops.device import Placement
from omni_backend.runners.adapter_manager import AdapterManager
from omni_backend.runners.base import Batch, Runner, RunnerSpec
from omni_backend.runners.diffusion import TokenCounts
from omni_backend.runners.model_cards import model_card
from omni_backend.scheduler.request import RequestSpec

# For these pipeline classes, tests show that a prompt gets the same image in any batch.
# With any other class, each request gets a pipeline call of its own.
BATCHABLE_PIPELINES = {"StableDiffusionPipeline", "StableDiffusionXLPipeline", "FluxPipeline", "QwenImagePipeline"}
TOKEN_PIXELS = 16 * 16  # This many pixels count as one token against max_num_batched_tokens.
MAX_NUM_BATCHED_TOKENS = 16_384
WORKSPACE_BYTES = 4 << 30  # One image of USUAL_SIDE by USUAL_SIDE pixels needs about this much memory.


@dataclass
class PipelineCallState:
    """Holds one request, and the pipeline call that generates its image."""

    add: Add
    params: ImageParams
    pipeline: Any
    inputs: CallInputs
    call: Call | None = None
    index: int = 0  # This is the index of the request's image in the call's output.
    shares_call: bool = False  # This is true if the call started with other requests in its batch.


class DiffusersRunner(Runner[PipelineCallState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement, config: StageConfig) -> None:
        pipelines = load_pipelines(checkpoint, placement, config.safety_checker)
        self._thread = CallThread(placement.adopt_thread)
        card = model_card(checkpoint)
        self._options = {kind: Options(each, card, edits=kind != TEXT) for kind, each in pipelines.items()}
        self._pipeline = next(iter(pipelines.values()))  # Any one will do, since the pipelines share their models.
        self._adapters = AdapterManager(pipeline_adapters(checkpoint, self._pipeline), placement)
        self._hooks = ExitStack()
        # This holds the name and the scale of the adapter that the hooks apply.
        self._hooked_adapter: tuple[str, float | None] = ("", None)
        # If max_num_batched_tokens is not set, a request's token count is capped at the default budget.
        # A larger image then runs alone, and is not refused.
        self._max_request_tokens = sys.maxsize if config.max_num_batched_tokens else MAX_NUM_BATCHED_TOKENS
        parts = self._pipeline.components.values()
        self.spec = RunnerSpec(
            adapters=self._adapters if self._adapters.takes_adapters else None,
            weight_bytes=weight_bytes(*(part for part in parts if isinstance(part, torch.nn.Module))),
            workspace_bytes=WORKSPACE_BYTES,
            max_num_batched_tokens=MAX_NUM_BATCHED_TOKENS,
            whole_batches=True,
        )

    def prepare(self, add: Add) -> tuple[RequestSpec, PipelineCallState]:
        query = with_hole_as_mask(add.query) if MASK in self._options else add.query
        params = query.params
        assert isinstance(params, ImageParams)
        options = self._options_for(query)
        inputs = options.of(query)
        # Requests with equal keys can share a call. The repr of `inputs` leaves out the prompts.
        key = add.id
        if type(options.pipeline).__name__ in BATCHABLE_PIPELINES:
            adapter = self._adapters.of(query).name
            key = repr((inputs, inputs.negative_prompt is None, adapter, params.lora_scale))
        tokens = min(max(inputs.pixels // TOKEN_PIXELS, 1), self._max_request_tokens)
        request_spec = RequestSpec((), step_tokens=tokens, steps=inputs.steps, batch_key=key)
        return request_spec, PipelineCallState(add, params, options.pipeline, inputs)

    def forward(self, batch: Batch[PipelineCallState], cache: KVCache) -> Sequence[State]:
        """Runs one denoising step of each call in the batch.

        A call's error is returned, and not raised. After an exception the worker would retry each half of the batch,
        and a call cannot be split.
        """
        tasks = [task for _, task in batch]
        new_tasks = [task for task in tasks if task.call is None]
        if new_tasks:
            self._begin(new_tasks)
        states: dict[Call | None, State] = {}
        for task in tasks:
            assert task.call is not None
            if task.call not in states:
                self._apply_adapter(task)
                states[task.call] = task.call.step()
        return [states[task.call] for task in tasks]

    def _apply_adapter(self, task: PipelineCallState) -> None:
        """Hooks the request's adapter into the pipeline. The hooks stay until the adapter or its scale changes."""
        adapter = self._adapters.of(task.add.query)
        wanted = (adapter.name, task.params.lora_scale)
        if wanted != self._hooked_adapter:
            self._hooks.close()
            self._hooks.enter_context(adapter.applied(task.params.lora_scale))
            self._hooked_adapter = wanted

    def advance(self, task: PipelineCallState, output: State) -> Result:
        if isinstance(output, Progress):
            return Result(output=output if task.add.query.stream else None)
        task.call = None
        if isinstance(output, RequestError):
            if not task.shares_call:
                return Result(error=output)
            self._begin([task])  # Each request of a failed call is retried alone, so only the one at fault fails.
            return Result()
        if output.blanked[task.index]:
            raise invalid("text_input", "the checkpoint's safety checker blanked the image")
        pixels = torch.from_numpy(output.images[task.index]).permute(2, 0, 1)
        for name, side in zip(("height", "width"), pixels.shape[1:], strict=True):
            if getattr(task.params, name) not in (None, side):
                raise invalid(name, f"this model makes {side} of {getattr(task.params, name)}")
        if "image" in task.inputs.arguments:
            input_pixels = task.inputs.pixels
        else:
            input_pixels = len(task.inputs.references) * USUAL_SIDE**2
        counts = TokenCounts(
            input_text=task.inputs.prompt_tokens,
            input_images=input_pixels // TOKEN_PIXELS,
            output=pixels[0].numel() // TOKEN_PIXELS,
        )
        return Result(
            done=True,
            output=lambda: ImageOutput(encode_image(pixels * 2 - 1, task.params.output_format)),
            report=counts.report(),
        )

    def _options_for(self, query: Query) -> Options:
        """Chooses between the inpainting, image-to-image and text-to-image pipelines.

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
        raise invalid("mask", "is required with an image, since this checkpoint only inpaints")

    def _begin(self, tasks: list[PipelineCallState]) -> None:
        """Starts one call for requests that have the same batch key."""
        first = tasks[0]
        by_request: dict[str, list[Any]] = {
            "prompt": [task.inputs.prompt for task in tasks],
            "generator": [_generator(task.add) for task in tasks],
        }
        if first.inputs.negative_prompt is not None:
            by_request["negative_prompt"] = [task.inputs.negative_prompt for task in tasks]
        arguments = dict(first.inputs.arguments)
        for name, values in by_request.items():
            arguments[name] = values if len(tasks) > 1 else values[0]  # Some pipeline classes do not accept lists.
        if first.inputs.references:
            arguments["image"] = [decode_image("image", file) for file in first.inputs.references]
        call = Call(first.pipeline, arguments, self._thread)
        for index, task in enumerate(tasks):
            task.call = call
            task.index = index
            task.shares_call = len(tasks) > 1


def _generator(add: Add) -> torch.Generator:
    """Returns a generator for image i of a request, seeded with seed + i. No other image then affects its noise."""
    return torch.Generator().manual_seed((add.query.seed + add.index) % 2**64)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> DiffusersRunner:
    unsupported = {
        "quantization": config.quantization,
        "cpu_offload": config.cpu_offload,
        "kernels": config.kernels not in ("auto", "torch"),
    }
    for name, given in unsupported.items():
        if given:
            raise StartError(f"{name}: the diffusers backend does not support it")
    return DiffusersRunner(checkpoint, placement, config)
