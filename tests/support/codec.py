"""Drives a codec's runner without a pipeline."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch.nn import functional as F

from omni_backend.config.params import SpeechParams
from omni_backend.config.query import Query
from omni_backend.config.settings import StageConfig
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.messages import Add
from omni_backend.models.qwen3_tts import codec
from omni_backend.ops.device import Stream
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.native.arguments import FOURIER_TAPS
from omni_backend.ops.native.fourier import transform_taps
from omni_backend.ops.streaming_conv import ConvWeights
from omni_backend.runners.chunks import pack
from tests.support.kernels import assert_near


def load_codec(folder, placement, family=codec, **settings):
    return family.load(Checkpoint(folder), None, placement, StageConfig(**settings))


def random_codes(frames, seed=0, groups=4, size=64):
    return np.random.default_rng(seed).integers(size, size=(frames, groups))


@dataclass
class Caller:
    codes: np.ndarray
    lengths: tuple  # of its chunks. The last length is repeated.
    context: np.ndarray | None = None
    ends_apart: bool = False  # the end of the stream comes without data
    spoken: tuple = ()
    params: dict = field(default_factory=dict)

    def chunks(self):
        lengths = self.lengths + self.lengths[-1:] * len(self.codes)
        chunks = [{"codes": part} for part in np.split(self.codes, np.cumsum(lengths)) if len(part)]
        if self.context is not None:
            chunks[0]["context"] = self.context
        return [pack(dict, chunk) for chunk in chunks] + [b""] * self.ends_apart


def run_steps(runner, placement, callers):
    """Returns each caller's outputs. Every step has a chunk of each caller that has not ended."""
    adds = [Add("id", Query(SpeechParams(**caller.params), seed=0), 0.0, spoken=caller.spoken) for caller in callers]
    streams = [(runner.prepare(add)[1], caller.chunks(), []) for add, caller in zip(adds, callers, strict=True)]
    while running := [(task, chunks, outputs) for task, chunks, outputs in streams if chunks]:
        for task, chunks, _ in running:
            assert task.needs_input
            task.feed(chunks.pop(0), last=not chunks)
        decoded = runner.forward([(None, task) for task, _, _ in running], None)
        Stream(placement).fence()()
        for (task, chunks, outputs), own in zip(running, decoded, strict=True):
            result = runner.advance(task, own)
            assert result.done == (not chunks)
            outputs += [result.output] if result.output else []
    return [outputs for _, _, outputs in streams]


def joined(outputs):
    return np.frombuffer(b"".join(output.samples for output in outputs), "<i2") / 32768


def assert_same_sound(outputs, expected, tolerance=1e-4):
    assert np.std(expected) > 0.02 and np.mean(np.abs(expected) == 1) < 0.1, "these samples would hide an error"
    np.testing.assert_allclose(joined(outputs), expected, atol=tolerance, rtol=0)


# Each is the channels, the outputs, the taps and the dilation.
CONV_SIZES = [
    (32, 32, 7, 1),
    (96, 96, 7, 9),
    (96, 1, 7, 1),
    (64, 160, 2, 1),
    (48, 48, 1, 1),
    (64, 24, 1, 1),
    (4, 4, 7, 3),
]


def assert_conv_equals_torchs(ops, device, dtype, sizes, sequences, rows, has_snake, weight_dtype=None):
    """Compares `ops.streaming_conv` with `F.conv1d`. The past is a view of a larger state, as in a model."""
    channels, outputs, taps, dilation = sizes
    reach = (taps - 1) * dilation
    generator = torch.Generator().manual_seed(rows)

    def random(*shape, scale=1):
        return (scale * torch.randn(shape, generator=generator)).to(weight_dtype or dtype).to(dtype)

    whole = random(sequences, reach + rows, channels, scale=3)
    weight = random(outputs, channels, taps, scale=(channels * taps) ** -0.5)
    bias = random(outputs)
    residual = random(sequences, rows, outputs)
    snake = random(2, channels, scale=2).float()
    activated = whole + snake[1] * (whole * snake[0]).sin() ** 2 if has_snake else whole.float()
    expected = F.conv1d(activated.mT, weight.float(), bias.float(), dilation=dilation).mT

    whole = whole.to(device)
    matrix = ops.pack(Matrix(weight.mT.flatten(1).contiguous().to(device)))
    weights = ConvWeights(matrix, bias.to(device), dilation, snake.to(device) if has_snake else None)
    if ops.native and taps == FOURIER_TAPS:  # it is used for long chunks without a residual
        weights = weights._replace(fourier=ops.pack(Matrix(transform_taps(weight.mT.flatten(1)).to(dtype))))
    past = whole[:, :reach] if reach else None
    assert_near(ops.streaming_conv(whole[:, reach:], past, weights), expected, dtype)
    assert_near(ops.streaming_conv(whole[:, reach:], past, weights, residual.to(device)), expected + residual, dtype)
