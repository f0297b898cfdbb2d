"""The one stage of a diffusers pipeline that has no family. A batch is one call, and a step is one of its steps."""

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
from omni_backend.models.diffusers_backend.options import USUAL_SIDE, Options, Work
from omni_backend.ops.device import Placement
from omni_backend.runners.adapter_manager import AdapterManager
from omni_backend.runners.base import Batch, Runner, RunnerSpec
from omni_backend.runners.diffusion import TokenCounts
from omni_backend.runners.model_cards import model_card
from omni_backend.scheduler.request import RequestSpec

# Tested to give a prompt the same image beside any other. In another class, each request has a call of its own.
BATCHING = {"StableDiffusionPipeline", "StableDiffusionXLPipeline", "FluxPipeline", "QwenImagePipeline"}
TOKEN_PIXELS = 16 * 16  # for the budget of a step


MAX_NUM_BATCHED_TOKENS = 16_384
WORKSPACE_BYTES = 4 << 30  # about one image of the usual size


@dataclass
class PipelineCallState:
    add: Add
    params: ImageParams
    pipeline: Any
    work: Work
    call: Call | None = None
    place: int = 0  # in the call
    shares: bool = False  # the call was begun with others


class WholeRunner(Runner[PipelineCallState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement, config: StageConfig) -> None:
        pipelines = load_pipelines(checkpoint, placement, config.safety_checker)
        self._thread = CallThread(placement.adopt_thread)
        card = model_card(checkpoint)
        self._options = {kind: Options(each, card, edits=kind != TEXT) for kind, each in pipelines.items()}
        self._pipeline = next(iter(pipelines.values()))  # all have the same models
        self._adapters = AdapterManager(pipeline_adapters(checkpoint, self._pipeline), placement)
        self._hooks = ExitStack()
        self._applied: tuple[str, float | None] = ("", None)  # the adapter that the hooks apply, and its scale
        # Unless a limit is set, an image that is larger than the budget fills a call.
        self._most_tokens = sys.maxsize if config.max_num_batched_tokens else MAX_NUM_BATCHED_TOKENS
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
        work = options.of(query)
        batches = type(options.pipeline).__name__ in BATCHING
        adapter = self._adapters.of(query).name
        key = repr((work, work.negative_prompt is None, adapter, params.lora_scale)) if batches else add.id
        tokens = min(max(work.pixels // TOKEN_PIXELS, 1), self._most_tokens)
        job = RequestSpec((), step_tokens=tokens, steps=work.steps, batch_key=key)
        return job, PipelineCallState(add, params, options.pipeline, work)

    def forward(self, batch: Batch[PipelineCallState], cache: KVCache) -> Sequence[State]:
        """A fault is an output: the worker's halves cannot take a call apart, whose culprit may have left."""
        tasks = [task for _, task in batch]
        if new := [task for task in tasks if task.call is None]:
            self._begin(new)
        states = {}
        for call, task in {task.call: task for task in tasks if task.call}.items():
            self._apply_adapter(task)
            states[call] = call.step()
        return [states[task.call] for task in tasks if task.call]

    def _apply_adapter(self, task: PipelineCallState) -> None:
        """Hooks the request's adapter into the pipeline. The hooks stay until a request has another."""
        adapter = self._adapters.of(task.add.query)
        wanted = (adapter.name, task.params.lora_scale)
        if wanted != self._applied:
            self._hooks.close()
            self._hooks.enter_context(adapter.applied(task.params.lora_scale))
            self._applied = wanted

    def advance(self, task: PipelineCallState, output: State) -> Result:
        if isinstance(output, Progress):
            return Result(output=output if task.add.query.stream else None)
        task.call = None
        if isinstance(output, RequestError):
            if not task.shares:
                return Result(error=output)
            self._begin([task])  # again and alone, to see whose fault it was
            return Result()
        if output.withheld[task.place]:
            raise invalid("text_input", "the checkpoint's safety checker blanked the image")
        pixels = torch.from_numpy(output.images[task.place]).permute(2, 0, 1)
        for name, side in zip(("height", "width"), pixels.shape[1:], strict=True):
            if getattr(task.params, name) not in (None, side):
                raise invalid(name, f"this model makes {side} of {getattr(task.params, name)}")
        input_pixels = task.work.pixels if "image" in task.work.arguments else len(task.work.references) * USUAL_SIDE**2
        counts = TokenCounts(
            input_text=task.work.prompt_tokens,
            input_images=input_pixels // TOKEN_PIXELS,
            output=pixels[0].numel() // TOKEN_PIXELS,
        )
        return Result(
            done=True,
            output=lambda: ImageOutput(encode_image(pixels * 2 - 1, task.params.output_format)),
            report=counts.report(),
        )

    def _options_for(self, query: Query) -> Options:
        """Where it has no pipeline for an image or a mask, the one before refuses that."""
        if not query.images and getattr(query.params, "strength", None) and IMAGE in self._options:
            raise invalid("strength", "needs an image")
        for kind, given in ((MASK, query.mask is not None), (IMAGE, bool(query.images)), (TEXT, True)):
            if given and kind in self._options:
                return self._options[kind]
        raise invalid("mask", "is required with an image, since this checkpoint only inpaints")

    def _begin(self, tasks: list[PipelineCallState]) -> None:
        """Image i of a request has the generator of seed + i, so that no other image moves its noise."""
        own: dict[str, list[Any]] = {
            "prompt": [task.work.prompt for task in tasks],
            "generator": [torch.Generator().manual_seed((t.add.query.seed + t.add.index) % 2**64) for t in tasks],
        }
        if tasks[0].work.negative_prompt is not None:
            own["negative_prompt"] = [task.work.negative_prompt for task in tasks]
        arguments = own if len(tasks) > 1 else {name: value for name, (value,) in own.items()}
        if files := tasks[0].work.references:
            arguments["image"] = [decode_image("image", file) for file in files]
        call = Call(tasks[0].pipeline, tasks[0].work.arguments | arguments, self._thread)
        for place, task in enumerate(tasks):
            task.call = call
            task.place = place
            task.shares = len(tasks) > 1


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> WholeRunner:
    refused = {
        "quantization": config.quantization,
        "cpu_offload": config.cpu_offload,
        "kernels": config.kernels not in ("auto", "torch"),
    }
    for name, given in refused.items():
        if given:
            raise StartError(f"{name}: a pipeline that diffusers runs whole takes none")
    return WholeRunner(checkpoint, placement, config)
