"""The codec's stage. It decodes chunks of codes to the same samples that one pass over all of them gives.

Between a request's chunks it keeps the keys and values in its attention's window, and the inputs that each convolution
reaches back to. So nothing is computed twice.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import (
    Qwen3OmniMoeCausalConvNet,
    Qwen3OmniMoeCausalTransConvNet,
    Qwen3OmniMoeCode2Wav,
)

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import Ints
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.executor.result import Result
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.modules import load_module
from omni_backend.loading.weights import open_weights
from omni_backend.media.audio import to_pcm
from omni_backend.messages import Add, AudioOutput
from omni_backend.models.qwen3_omni.config import read_config
from omni_backend.ops.device import Placement, download, upload
from omni_backend.runners.base import Batch, Runner, RunnerSpec
from omni_backend.runners.chunks import unpack_arrays
from omni_backend.scheduler.request import RequestSpec

SAMPLE_RATE = 24_000
# The most chunks in one step, which also bounds its memory.
CPU_SATURATION = 4
GPU_SATURATION = 16
# At the published size, a chunk of 25 frames takes 46 MiB in a step, and a request's context 2.5 MiB.
WORKSPACE_BYTES = 1 << 30


class DecodedChunk(NamedTuple):
    samples: Tensor  # on the host
    context: Tensor  # for the next chunk


@dataclass
class CodecState:
    played_chunks: int  # which an earlier attempt has sent to the client, and this one has yet to pass
    codes: Ints | None = None  # [frames, groups], until they are decoded
    decoded_frames: int = 0
    context: Tensor | None = None
    ended: bool = False

    @property
    def needs_input(self) -> bool:
        return self.codes is None and not self.ended

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        self.codes = unpack_arrays(data).get("codes")
        self.ended = last
        return ()


class _LeftContext:
    """Gives each layer the end of its input in the previous chunk.

    A request's context is one row, which has the layers' parts in the order in which they run.
    """

    def __init__(self) -> None:
        self.begin(None)

    def begin(self, previous: Tensor | None) -> None:
        """Starts a pass. First chunks have no `previous` context."""
        self._previous = previous
        self._offset = 0
        self._next: list[Tensor] = []

    def prepend_to(self, x: Tensor, size: int, pads_first_chunk: bool = True) -> Tensor:
        """Puts the last `size` positions of the previous chunk before `x`, along its third axis."""
        shape = (*x.shape[:2], size, *x.shape[3:])
        if self._previous is not None:
            count = math.prod(shape[1:])
            context = self._previous.narrow(1, self._offset, count).view(shape)
            self._offset += count
            x = torch.cat([context, x], dim=2)
        elif pads_first_chunk:
            x = torch.cat([x.new_zeros(shape), x], dim=2)
        self._next.append(x.narrow(2, x.shape[2] - size, size).flatten(1).clone())
        return x

    def end(self) -> Tensor:
        """Ends a pass, and returns the contexts for the next chunks."""
        contexts = torch.cat(self._next, dim=1)
        self.begin(None)
        return contexts


class _WindowCache:
    """Takes the place of transformers' KV cache."""

    def __init__(self, context: _LeftContext, size: int) -> None:
        self._context = context
        self._size = size

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._context.prepend_to(keys, self._size), self._context.prepend_to(values, self._size)


class _StreamingConv(nn.Module):
    """Replaces a causal convolution, whose padding becomes the end of the previous chunk."""

    def __init__(self, original: Any, context: _LeftContext) -> None:
        super().__init__()
        self.conv = original.conv
        self._context = context
        self._reach = original.padding

    def forward(self, x: Tensor) -> Tensor:
        if self._reach:
            x = self._context.prepend_to(x, self._reach)
        return self.conv(x)


class _StreamingTransposedConv(nn.Module):
    """Wraps a causal transposed convolution, which cuts off the outputs that lack one of their two inputs."""

    def __init__(self, original: Any, context: _LeftContext) -> None:
        super().__init__()
        self.original = original
        self._context = context
        self._reach = original.left_pad // original.conv.stride[0]

    def forward(self, x: Tensor) -> Tensor:
        if self._reach:
            x = self._context.prepend_to(x, self._reach, pads_first_chunk=False)
        return self.original(x)


def _make_streaming(model: nn.Module, context: _LeftContext) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, Qwen3OmniMoeCausalConvNet):
                setattr(parent, name, _StreamingConv(child, context))
            elif isinstance(child, Qwen3OmniMoeCausalTransConvNet):
                setattr(parent, name, _StreamingTransposedConv(child, context))


class Codec(Runner[CodecState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        config = read_config(checkpoint).code2wav_config
        weights = open_weights(checkpoint, placement)
        self._model = load_module(weights, placement, lambda: Qwen3OmniMoeCode2Wav._from_config(config), "code2wav.")
        self._device = placement.device
        self._past_keys = config.sliding_window - 1
        self._context = _LeftContext()
        _make_streaming(self._model, self._context)
        self.spec = RunnerSpec(
            weight_bytes=weight_bytes(self._model),
            workspace_bytes=WORKSPACE_BYTES,
            saturation=CPU_SATURATION if placement.device.type == "cpu" else GPU_SATURATION,
        )

    def prepare(self, add: Add) -> tuple[RequestSpec, CodecState]:
        return RequestSpec((), step_tokens=1), CodecState(played_chunks=len(add.spoken))

    def forward(self, batch: Batch[CodecState], cache: KVCache) -> Sequence[DecodedChunk | None]:
        """Decodes chunks of one length together. Most have the same."""
        tasks = [task for _, task in batch]
        groups = defaultdict(list)
        for index, task in enumerate(tasks):
            if task.codes is not None:
                groups[len(task.codes), task.context is None].append(index)
        outputs: list[DecodedChunk | None] = [None] * len(tasks)
        for indices in groups.values():
            samples, contexts = self._decode([tasks[index] for index in indices])
            for index, own_samples, context in zip(indices, download(samples), contexts, strict=True):
                outputs[index] = DecodedChunk(own_samples, context.clone())
        return outputs

    def advance(self, task: CodecState, output: DecodedChunk | None) -> Result:
        audio = None
        if output and task.codes is not None:
            if task.played_chunks:
                task.played_chunks -= 1
            else:
                audio = AudioOutput(to_pcm(output.samples.numpy()), SAMPLE_RATE, task.codes.tobytes())
            task.decoded_frames += len(task.codes)
            task.context = output.context
        task.codes = None
        return Result(done=task.ended, output=audio)

    def _decode(self, tasks: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Returns the samples and the next context of each of these equally long chunks."""
        model = self._model
        are_first = tasks[0].context is None
        self._context.begin(None if are_first else torch.stack([task.context for task in tasks]))
        codes = upload(np.stack([task.codes for task in tasks]), self._device)
        hidden = model.code_embedding(codes.transpose(1, 2) + model.code_offset).mean(1)
        hidden = self._transform(hidden, first_positions=np.array([task.decoded_frames for task in tasks]))
        wave = hidden.transpose(1, 2)
        for block in chain(*model.upsample, model.decoder):
            wave = block(wave)
        return wave[:, 0].float().clamp(-1, 1), self._context.end()

    def _transform(self, hidden: Tensor, first_positions: Ints) -> Tensor:
        """Runs the codec's transformer, whose attention has a sliding window."""
        past = self._past_keys
        key_positions = upload(first_positions[:, None] + np.arange(-past, hidden.shape[1]), self._device)
        query_positions = key_positions[:, past:]
        distances = query_positions[:, None, :, None] - key_positions[:, None, None, :]
        is_visible = (distances >= 0) & (distances <= past) & (key_positions >= 0)[:, None, None, :]
        mask = hidden.new_zeros(is_visible.shape).masked_fill(~is_visible, -torch.inf)
        output = self._model.pre_transformer(
            inputs_embeds=hidden,
            attention_mask={"sliding_attention": mask},
            position_ids=query_positions,
            cache=_WindowCache(self._context, past),
        )
        return output.last_hidden_state


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Codec:
    return Codec(checkpoint, placement)
