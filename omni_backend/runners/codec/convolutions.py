"""A codec's causal convolutions. They take and return [sequences, rows, channels], and advance `states` in place."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from omni_backend.layers.final_weight import final_weight
from omni_backend.layers.kernel_uses import StreamingConvUse
from omni_backend.layers.linear import ReplicatedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.saved import SavedLinear, SavedWeight
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.native.arguments import FOURIER_TAPS
from omni_backend.ops.native.fourier import transform_taps
from omni_backend.ops.streaming_conv import ConvWeights, windows
from omni_backend.runners.codec.state import StateLayout
from omni_backend.sharing.origin import derive, origin_of, with_origin

SNAKE_EPS = 1e-9


def load_snake(loader: LayerLoader, channels: int) -> Tensor:
    """Reads the parameters of a SnakeBeta activation, which are saved as logarithms."""
    alpha = loader.tensor("alpha", channels)
    beta = loader.tensor("beta", channels)
    parameters = torch.stack([alpha.float().exp(), 1 / (beta.float().exp() + SNAKE_EPS)])
    origin = derive("snake", origin_of(alpha), origin_of(beta))
    return loader.place(with_origin(parameters, origin), torch.float32)


def read_conv(loader: LayerLoader, inputs: int, outputs: int, taps: int, bias: bool = True) -> SavedLinear:
    """Reads a `Conv1d` as a linear layer whose inputs are `taps` rows, side by side."""
    weight = loader.tensor("weight", outputs, inputs, taps)
    saved_bias = loader.tensor("bias", outputs) if bias else None
    return _as_linear(loader, weight, (outputs, taps * inputs), lambda: weight.transpose(1, 2), saved_bias)


def read_transposed_conv(loader: LayerLoader, inputs: int, outputs: int, stride: int, taps: int) -> SavedLinear:
    """Reads a `ConvTranspose1d` with a kernel of `taps * stride` likewise. Its outputs are `stride` rows."""
    weight = loader.tensor("weight", inputs, outputs, taps * stride)
    bias = loader.tensor("bias", outputs)
    repeated_bias = with_origin(bias.repeat(stride), derive(origin_of(bias), "repeated", stride))

    def rearrange() -> Tensor:
        # The start of the kernel applies to the newest row.
        return weight.unflatten(2, (taps, stride)).flip(2).permute(3, 1, 2, 0)

    return _as_linear(loader, weight, (stride * outputs, taps * inputs), rearrange, repeated_bias)


def _as_linear(
    loader: LayerLoader, weight: Tensor, shape: tuple[int, int], rearrange: Callable[[], Tensor], bias: Tensor | None
) -> SavedLinear:
    origin = derive(origin_of(weight), "as a linear layer", shape)
    return SavedLinear.unread(loader.prefix, shape, origin, lambda: SavedWeight(rearrange().reshape(shape)), bias)


def _load_fourier_matrix(loader: LayerLoader, saved: SavedLinear, taps: int) -> Matrix | None:
    """Returns the matrix for the CPU's faster kernel. It is three times as large, so only residual units get one."""
    if not (loader.placement.uses_native and taps == FOURIER_TAPS and saved.inputs == taps * saved.outputs):
        return None
    origin = derive(saved.origin, "Fourier transform")
    return final_weight(loader, origin, lambda: Matrix(transform_taps(saved.weight))).matrix


class CausalConv(nn.Module):
    """A convolution, with the activation before it and the residual sum after it, as one op."""

    snake: Tensor | None

    def __init__(
        self,
        loader: LayerLoader,
        layout: StateLayout,
        saved: SavedLinear,
        taps: int,
        dilation: int = 1,
        snake: Tensor | None = None,
    ) -> None:
        super().__init__()
        channels = saved.inputs // taps
        self.linear = ReplicatedLinear(loader, saved)
        self.fourier = _load_fourier_matrix(loader, saved, taps)
        self.register_buffer("snake", snake)
        self.reach = (taps - 1) * dilation  # in rows
        self._past = layout.reserve(self.reach, channels) if self.reach else None
        self._dilation = dilation
        self._kernels = loader.kernels
        use = StreamingConvUse(channels, saved.outputs, taps, dilation, has_snake=snake is not None)
        loader.kernels.uses.streaming_convs.add(use)

    def forward(self, x: Tensor, states: Tensor, residual: Tensor | None = None) -> Tensor:
        assert self.linear.bias is not None
        weights = ConvWeights(self.linear.matrix, self.linear.bias, self._dilation, self.snake, self.fourier)
        past = self._past.of(states) if self._past else None
        out = self._kernels.ops.streaming_conv(x, past, weights, residual)
        if self._past:
            self._past.advance(states, x)
        return out


class DepthwiseConv(nn.Module):
    """Convolves each channel with taps of its own."""

    weight: Tensor
    bias: Tensor

    def __init__(self, loader: LayerLoader, layout: StateLayout, channels: int, taps: int) -> None:
        super().__init__()
        weight = loader.tensor("weight", channels, 1, taps)
        self.register_buffer("weight", loader.place(weight[:, 0].T, torch.float32))
        self.register_buffer("bias", loader.place(loader.tensor("bias", channels), torch.float32))
        self.reach = taps - 1
        self._past = layout.reserve(self.reach, channels)

    def forward(self, x: Tensor, states: Tensor) -> Tensor:
        taps = windows(self._past.prepend_to(states, x).float(), x.shape[1])
        return ((taps * self.weight).sum(2) + self.bias).to(x.dtype)
