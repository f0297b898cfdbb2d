"""The base class of a codec's decoder."""

from dataclasses import replace

from torch import Tensor, nn

from omni_backend.distributed.collectives import Collectives
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.ops.device import Placement
from omni_backend.runners.codec.config import CodecConfig
from omni_backend.runners.codec.state import StateLayout
from omni_backend.runners.codec.upsampler import Upsampler


class CodecModel(nn.Module):
    """Decodes one equally long chunk of each of several streams. A family gives `latents`, and builds `upsampler`.

    Each method advances `states` in place. `starts` has the position of each chunk's first frame in its stream. A CUDA
    graph may replay them, so they must not read a tensor's values on the host.
    """

    upsampler: Upsampler

    def __init__(self, config: CodecConfig, placement: Placement, sample_rate: int) -> None:
        super().__init__()
        self.config = config
        self.placement = replace(placement, quantization=None)  # the convolutions' kernels take no quantized weights
        self.sample_rate = sample_rate
        self.kernels = Kernels(self.placement, config.head_size)
        self.layout = StateLayout()

    def loader(self, weights: SavedTensors, prefix: str) -> LayerLoader:
        return LayerLoader(weights, prefix, self.placement, self.kernels, Collectives(None))

    def latents(self, codes: Tensor, states: Tensor, starts: Tensor) -> Tensor:
        """Turns codes [sequences, frames, groups] into the upsampler's input."""
        raise NotImplementedError

    def forward(self, codes: Tensor, states: Tensor, starts: Tensor) -> Tensor:
        """Returns the samples."""
        return self.upsampler(self.latents(codes, states, starts), states, starts)
