"""Decodes chunks of codes to the very samples that one pass over all of them gives.

Between a caller's chunks it keeps the keys and values in its attention's window, and what each convolution reaches
back to. So nothing is computed twice.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as stock

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import Ints
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.executor.result import Result
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.audio import to_pcm
from omni_backend.messages import Add, AudioOutput
from omni_backend.models.qwen3_omni.parts import load_part
from omni_backend.ops.device import Placement, download, upload
from omni_backend.runners.base import Batch, Runner
from omni_backend.runners.chunks import unpack_arrays
from omni_backend.scheduler.request import RequestSpec

RATE = 24_000

Decoded = tuple[Tensor, Tensor]  # the samples, on the host, and the tails for the next chunk


@dataclass
class CodecState:
    skip: int  # chunks that an earlier attempt has had played
    codes: Ints | None = None  # [frames, groups], until they are decoded
    frames: int = 0  # that have been
    tails: Tensor | None = None
    ended: bool = False

    @property
    def needs_input(self) -> bool:
        return self.codes is None and not self.ended

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        self.codes, self.ended = unpack_arrays(data).get("codes"), last
        return ()


class _Tails:
    """The end of each layer's input in the chunk before. A caller's all lie in one row, in the order of their use."""

    def __init__(self) -> None:
        self.begin(None)

    def begin(self, before: Tensor | None) -> None:
        """None for first chunks."""
        self._before, self._read, self._after = before, 0, list[Tensor]()

    def extend(self, x: Tensor, size: int, padded: bool = True) -> Tensor:
        """`x` after the last `size` of what came before it, along its third axis. At the start, zeros if `padded`."""
        shape = (*x.shape[:2], size, *x.shape[3:])
        if self._before is not None:
            count = int(np.prod(shape[1:]))
            x, self._read = torch.cat([self._before.narrow(1, self._read, count).view(shape), x], 2), self._read + count
        elif padded:
            x = torch.cat([x.new_zeros(shape), x], 2)
        self._after.append(x.narrow(2, x.shape[2] - size, size).flatten(1).clone())
        return x

    def end(self) -> Tensor:
        after = torch.cat(self._after, 1)
        self.begin(None)
        return after


class _Window:
    """Stands for transformers' cache."""

    def __init__(self, tails: _Tails, size: int) -> None:
        self._tails, self._size = tails, size

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._tails.extend(keys, self._size), self._tails.extend(values, self._size)


class _Continued(nn.Module):
    """In place of one of the model's causal convolutions."""

    def __init__(self, original: Any, tails: _Tails) -> None:
        super().__init__()
        self._transposed = isinstance(original, stock.Qwen3OmniMoeCausalTransConvNet)
        # A transposed one makes its samples from two neighbours, and its module cuts off those that have only one.
        self._inner, self._tails = original if self._transposed else original.conv, tails
        self._reach = original.left_pad // original.conv.stride[0] if self._transposed else original.padding

    def forward(self, x: Tensor) -> Any:
        return self._inner(self._tails.extend(x, self._reach, padded=not self._transposed) if self._reach else x)


class Codec(Runner[CodecState]):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._model, _ = load_part(checkpoint, "code2wav", placement)
        self._config, self._device, self._tails = self._model.config, placement.device, _Tails()
        for parent in list(self._model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, stock.Qwen3OmniMoeCausalConvNet | stock.Qwen3OmniMoeCausalTransConvNet):
                    setattr(parent, name, _Continued(child, self._tails))
        self.saturation = 4 if placement.device.type == "cpu" else 16  # which also bounds a step's memory
        # At the published size, a chunk of 25 frames takes 46 MiB in a step, and a caller's tails 2.5 MiB.
        self.weight_bytes, self.workspace_bytes = weight_bytes(self._model), 1 << 30

    def prepare(self, add: Add) -> tuple[RequestSpec, CodecState]:
        return RequestSpec((), step_tokens=1), CodecState(len(add.spoken))

    def forward(self, batch: Batch[CodecState], cache: KVCache) -> Sequence[Decoded | None]:
        """Chunks of one length go together. Most have the same."""
        alike, outputs = defaultdict(list), dict[int, Decoded]()
        for place, (_, task) in enumerate(batch):
            if task.codes is not None:
                alike[len(task.codes), task.tails is None].append(place)
        for places in alike.values():
            samples, tails = self._decode([batch[place][1] for place in places])
            outputs |= zip(places, zip(download(samples), map(torch.clone, tails), strict=True), strict=True)
        return [outputs.get(place) for place in range(len(batch))]

    def advance(self, task: CodecState, output: Decoded | None) -> Result:
        audio = None
        if output and task.codes is not None:
            audio = None if task.skip else AudioOutput(to_pcm(output[0].numpy()), RATE, task.codes.tobytes())
            task.frames, task.tails, task.skip = task.frames + len(task.codes), output[1], max(task.skip - 1, 0)
        task.codes = None
        return Result(done=task.ended, output=audio)

    def _decode(self, tasks: Sequence[Any]) -> tuple[Tensor, Tensor]:
        model, past, count = self._model, self._config.sliding_window - 1, len(tasks[0].codes)
        self._tails.begin(torch.stack([task.tails for task in tasks]) if tasks[0].frames else None)
        codes = upload(np.stack([task.codes for task in tasks]), self._device)
        hidden = model.code_embedding(codes.transpose(1, 2) + model.code_offset).mean(1)
        keys = upload(np.array([task.frames for task in tasks])[:, None] + np.arange(-past, count), self._device)
        behind = keys[:, None, past:, None] - keys[:, None, None, :]
        seen = (behind >= 0) & (behind <= past) & (keys >= 0)[:, None, None, :]
        hidden = model.pre_transformer(
            inputs_embeds=hidden,
            attention_mask={"sliding_attention": hidden.new_zeros(seen.shape).masked_fill(~seen, -torch.inf)},
            position_ids=keys[:, past:],
            cache=_Window(self._tails, past),
        ).last_hidden_state
        wave = hidden.transpose(1, 2)
        for block in (*(block for blocks in model.upsample for block in blocks), *model.decoder):
            wave = block(wave)
        return wave[:, 0].float().clamp(-1, 1), self._tails.end()


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Codec:
    return Codec(checkpoint, placement)
