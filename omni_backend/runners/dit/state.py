"""Describes what a request generates, in the form that all its stages share."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import Struct
from torch import Tensor

from omni_backend.runners.adapter_manager import Adapter
from omni_backend.runners.diffusion import DenoiseState, LatentSpec, TokenCounts
from omni_backend.runners.dit.packing import DitSequence
from omni_backend.runners.dit.tensor_pages import TensorPages

# The encoder's output. Each sequence has "text.SEQ", and may have "pooled.SEQ". The rest are in the VAE's latent space:
# "noise", and for an edit "source", "mask" and "reference.NUMBER". A family may add more.
Inputs = dict[str, Tensor]


class DiffusionParams(Struct, frozen=True):
    """Holds a request's parameters, with its family's defaults filled in. They are known before any step."""

    latent_shape: tuple[int, ...]
    tokens: int  # in each sequence at each step, with the text and the references
    steps: int  # of the whole schedule
    skipped: int  # the first steps, which a request that starts from an image leaves out
    weights: tuple[float, ...]  # of each sequence's prediction in the guided one
    token_counts: TokenCounts
    guidance: float | None = None  # for a model that embeds it
    second_scale: float | None = None  # the guidance scale of a second transformer
    fps: float | None = None  # of a video

    def latent_spec(self) -> LatentSpec:
        return LatentSpec(
            latent_shape=self.latent_shape,
            tokens=self.tokens,
            steps=self.steps - self.skipped,
            weights=self.weights,
            family=self,
            fps=self.fps,
        )


@dataclass
class DitState(DenoiseState):
    """Holds a request's state in one stage. Until its first step it has neither inputs nor latents."""

    inputs: Inputs = field(default_factory=dict)
    adapter: Adapter = field(default_factory=Adapter)
    plan: Any = None  # the encoder's `Plan`, if this stage encodes the request
    pages: TensorPages | None = None  # those that its inputs came in, if another stage has encoded it

    @property
    def diffusion_params(self) -> DiffusionParams:
        return self.spec.family

    @property
    def references(self) -> list[Tensor]:
        return [latents for name, latents in sorted(self.inputs.items()) if name.startswith("reference.")]

    @property
    def texts(self) -> list[Tensor]:
        return [self.inputs[f"text.{seq}"] for seq in range(len(self.spec.weights))]

    def with_adapter(self, seq: DitSequence) -> DitSequence:
        """Gives a sequence this request's adapter, which then applies in the blocks."""
        scale = self.params.lora_scale
        return replace(seq, adapter=self.adapter.name, adapter_scale=1.0 if scale is None else scale)

    def adapter_applied(self) -> AbstractContextManager[None]:
        """Applies this request's adapter to the layers outside the blocks."""
        return self.adapter.applied(self.params.lora_scale)
