"""The convolutional half of a codec, which turns each frame's vector into its samples."""

from math import ceil

from torch import Tensor, nn

from omni_backend.layers.layer_norm import LayerNorm
from omni_backend.layers.linear import ReplicatedLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.mlp import GeluMLP
from omni_backend.runners.codec.config import CodecConfig
from omni_backend.runners.codec.convolutions import (
    CausalConv,
    DepthwiseConv,
    load_snake,
    read_conv,
    read_transposed_conv,
)
from omni_backend.runners.codec.state import StateLayout

TAPS = 7
TRANSPOSED_TAPS = 2
DILATIONS = (1, 3, 9)
MLP_RATIO = 4
LAYER_NORM_EPS = 1e-6


class ConvNeXtStage(nn.Module):
    """Makes `ratio` rows of each row, and passes them through a ConvNeXt block."""

    gamma: Tensor

    def __init__(self, loader: LayerLoader, layout: StateLayout, width: int, ratio: int) -> None:
        super().__init__()
        block = loader.at(1)
        self.upsample = ReplicatedLinear(loader, read_transposed_conv(loader.at("0.conv"), width, width, ratio, taps=1))
        self.dwconv = DepthwiseConv(block.at("dwconv.conv"), layout, width, TAPS)
        self.norm = LayerNorm(block.at("norm"), width, LAYER_NORM_EPS)
        up = block.linear("pwconv1", MLP_RATIO * width, width, bias=True)
        down = block.linear("pwconv2", width, MLP_RATIO * width, bias=True)
        self.mlp = GeluMLP(block, up, down, exact=True)
        self.register_buffer("gamma", block.place(block.tensor("gamma", width)))

    def forward(self, x: Tensor, states: Tensor) -> Tensor:
        sequences, _, width = x.shape
        x = self.upsample(x).reshape(sequences, -1, width)
        hidden, _ = self.norm(self.dwconv(x, states).flatten(0, 1))
        return x.addcmul(self.mlp(hidden).unflatten(0, (sequences, -1)), self.gamma)


class ResidualUnit(nn.Module):
    def __init__(self, loader: LayerLoader, layout: StateLayout, width: int, dilation: int) -> None:
        super().__init__()
        first = read_conv(loader.at("conv1.conv"), width, width, TAPS)
        second = read_conv(loader.at("conv2.conv"), width, width, taps=1)
        self.conv1 = CausalConv(loader, layout, first, TAPS, dilation, load_snake(loader.at("act1"), width))
        self.conv2 = CausalConv(loader, layout, second, taps=1, snake=load_snake(loader.at("act2"), width))

    def forward(self, x: Tensor, states: Tensor) -> Tensor:
        return self.conv2(self.conv1(x, states), states, residual=x)


class DecoderBlock(nn.Module):
    """Makes `rate` rows of half as many channels of each row, and passes them through residual units."""

    def __init__(self, loader: LayerLoader, layout: StateLayout, inputs: int, rate: int, trimmed_rows: int) -> None:
        """The first `trimmed_rows` rows of a stream's output do not count, and are zeros to the next layer."""
        super().__init__()
        self._width = inputs // 2
        self._trimmed_rows = trimmed_rows
        saved = read_transposed_conv(loader.at("1.conv"), inputs, self._width, rate, TRANSPOSED_TAPS)
        self.upsample = CausalConv(loader, layout, saved, TRANSPOSED_TAPS, snake=load_snake(loader.at(0), inputs))
        units = enumerate(DILATIONS, start=2)
        self.units = nn.ModuleList(ResidualUnit(loader.at(at), layout, self._width, dilation) for at, dilation in units)

    def forward(self, x: Tensor, states: Tensor, is_first: Tensor) -> Tensor:
        x = self.upsample(x, states).reshape(len(x), -1, self._width)
        self._trim(x, is_first)
        for unit in self.units:
            x = unit(x, states)
            self._trim(x, is_first)
        return x

    def _trim(self, x: Tensor, is_first: Tensor) -> None:
        if self._trimmed_rows:
            x[:, : self._trimmed_rows].masked_fill_(is_first, 0)


class Upsampler(nn.Module):
    def __init__(self, loader: LayerLoader, layout: StateLayout, config: CodecConfig, trims_start: bool) -> None:
        """With `trims_start`, each transposed convolution cuts off the rows that lack one of their two inputs."""
        super().__init__()
        # The counts below are in rows of the latest layer's output, until they are in samples at the end.
        reach = 0
        trimmed = 0
        rows_per_frame = 1
        self.stages = nn.ModuleList()
        for index, ratio in enumerate(config.upsampling_ratios):
            self.stages.append(ConvNeXtStage(loader.at(f"upsample.{index}"), layout, config.latent_dim, ratio))
            reach = reach * ratio + TAPS - 1
            rows_per_frame *= ratio
        # The most values that a frame has in the output of any layer.
        self.widest_frame = rows_per_frame * max(MLP_RATIO * config.latent_dim, config.decoder_dim)

        decoder = loader.at("decoder")
        width = config.decoder_dim
        self.conv_in = CausalConv(loader, layout, read_conv(decoder.at("0.conv"), config.latent_dim, width, TAPS), TAPS)
        reach += self.conv_in.reach
        self.blocks = nn.ModuleList()
        for index, rate in enumerate(config.upsample_rates, start=1):
            if trims_start:
                trimmed = (trimmed + 1) * rate
            self.blocks.append(DecoderBlock(decoder.at(f"{index}.block"), layout, width, rate, trimmed))
            reach = (reach + TRANSPOSED_TAPS - 1) * rate + (TAPS - 1) * sum(DILATIONS)
            rows_per_frame *= rate
            width //= 2
            self.widest_frame = max(self.widest_frame, rows_per_frame * width)

        snake = load_snake(decoder.at(len(self.blocks) + 1), width)
        saved = read_conv(decoder.at(f"{len(self.blocks) + 2}.conv"), width, 1, TAPS)
        self.conv_out = CausalConv(loader, layout, saved, TAPS, snake=snake)
        self.reach_frames = ceil((reach + self.conv_out.reach) / rows_per_frame)  # no earlier frame affects a sample
        self.trimmed_samples = trimmed  # at the start of a stream

    def forward(self, x: Tensor, states: Tensor, starts: Tensor) -> Tensor:
        """Turns [sequences, frames, channels] into [sequences, samples] in float32."""
        is_first = (starts == 0)[:, None, None]
        for stage in self.stages:
            x = stage(x, states)
        x = self.conv_in(x, states)
        for block in self.blocks:
            x = block(x, states, is_first)
        return self.conv_out(x, states)[..., 0].float().clamp(-1, 1)
