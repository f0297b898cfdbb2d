"""What a request draws, in the form that all its stages know."""

from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import Struct
from torch import Tensor

from omni_backend.layers.dit.batch import DitRow
from omni_backend.runners.diffusion import DenoiseState, TokenCounts

# What the encoder gives. Each row has text.ROW, and may have pooled.ROW. All else is in the VAE's latents: noise, and
# for an edit source, mask and reference.NUMBER. A family may add more.
Inputs = dict[str, Tensor]


class DiffusionParams(Struct, frozen=True):
    """A request's parameters, with its family's defaults filled in. It is known before any step."""

    latent_shape: tuple[int, ...]
    tokens: int  # in each row at each step, with the text and the references
    steps: int  # of the whole schedule
    skipped: int  # so many of the first, where it starts from an image
    weights: tuple[float, ...]  # of each row's prediction in the guided one
    token_counts: TokenCounts
    guidance: float | None = None  # for a model that embeds it
    second_scale: float | None = None  # of guidance, for a model that has a second transformer
    fps: float | None = None  # of a video


@dataclass
class DitState(DenoiseState):
    """Until its first step it has neither inputs nor latents."""

    inputs: Inputs = field(default_factory=dict)
    adapter: Any = None
    plan: Any = None  # if this stage encodes it
    pages: Any = None  # in which its inputs came

    def adapted(self, seq: DitRow) -> DitRow:
        scale = self.params.lora_scale
        return replace(seq, adapter=self.adapter.name, adapter_scale=1.0 if scale is None else scale)

    @property
    def drawing(self) -> DiffusionParams:
        return self.spec.family

    @property
    def references(self) -> list[Tensor]:
        return [x for name, x in sorted(self.inputs.items()) if name.startswith("reference.")]

    @property
    def texts(self) -> list[Tensor]:
        return [self.inputs[f"text.{seq}"] for seq in range(len(self.spec.weights))]
