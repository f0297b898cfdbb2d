"""Defines the base class that connects a request's latents to a diffusion transformer's blocks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch import Tensor, nn

from omni_backend.layers.loader import META
from omni_backend.layers.model import Model
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.diffusion_adapters import adaptable_parts, diffusion_adapters
from omni_backend.loading.weights import DIFFUSERS, Weights, open_weights
from omni_backend.ops.device import Placement
from omni_backend.runners.dit.packing import DitSequence, PackedSequences
from omni_backend.runners.dit.state import DitState
from omni_backend.runners.model_cards import model_card
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.vae import Vae
from omni_backend.sharing.store import place

# A 1024x1024 image with guidance has 9,216 tokens in a step, including text. An edit of that size has about as many.
DEFAULT_REQUEST_TOKENS = 16_384

M = TypeVar("M", bound=Model, covariant=True)


class Denoiser(ABC, Generic[M]):
    """Embeds a request's inputs, and turns the blocks' output into a prediction.

    The blocks are the family's `Model`. The outer layers, before and after the blocks, are diffusers' own modules.
    """

    diffusers_class: Any
    block_lists: tuple[str, ...]  # the attributes of `diffusers_class` that the `Model` replaces
    in_float32: tuple[str, ...] = ()  # the prefixes of the outer weights that stay in float32
    patch = 2  # the patch size: the latents along one side of a token

    def __init__(self, checkpoint: Checkpoint, placement: Placement, encoders: Mapping[str, nn.Module]) -> None:
        """`encoders` are the stage's other models, which the same adapters may change."""
        self.index = checkpoint.read_json("model_index.json")  # describes the diffusers pipeline
        self.card = model_card(checkpoint)
        self.device = placement.device
        self.dtype = placement.dtype
        parts = adaptable_parts(self.index)
        names = [part for part in parts if part.startswith("transformer")]
        weights = [open_weights(checkpoint, placement, name, DIFFUSERS) for name in names]
        self.transformers = {each.part: self._load_outer_layers(checkpoint, each, placement) for each in weights}
        self.outer = self.transformers["transformer"]
        self.config = self.outer.config
        self.model = self.build_model(weights, placement)
        adapter_files = diffusion_adapters(checkpoint, parts, {**encoders, **self.transformers}, self.block_lists)
        self.model_runner = ModelRunner(self.model, adapter_files)

    @abstractmethod
    def build_model(self, weights: Sequence[Weights], placement: Placement) -> M:
        """Builds the blocks, from the weights of each of the pipeline's transformers."""

    @abstractmethod
    def begin(self, task: DitState) -> Any:
        """Computes what all of a request's steps need. It is kept as the request's `constants`."""

    @abstractmethod
    def sequences(self, task: DitState) -> list[DitSequence]:
        """Returns the input of the blocks for the request's current step, with a sequence for each guidance prompt."""

    @abstractmethod
    def predict(self, task: DitState, hidden: Sequence[Tensor]) -> Tensor:
        """Returns [sequences, *latent_shape], from each sequence's tokens after the last block."""

    @property
    def weight_bytes(self) -> int:
        total = self.model.weight_bytes
        for transformer in self.transformers.values():
            outer_weights = [x for name, x in transformer.state_dict().items() if not self._is_in_block(name)]
            total += sum(x.nbytes for x in outer_weights)
        return total

    def layers(self, task: DitState) -> range:
        """Returns the blocks that the request's current step runs."""
        return range(self.model.model_config.num_layers)

    def run_blocks(self, seqs: Sequence[DitSequence], layers: range) -> list[Tensor]:
        """Returns each sequence's tokens after these blocks."""
        packed = PackedSequences(seqs)
        return packed.unpack(self.model_runner.run(packed.model_input(layers)))

    def default_request_tokens(self, vae: Vae) -> int:
        """Returns an upper bound on the tokens in a step of a request that sets no parameter."""
        return DEFAULT_REQUEST_TOKENS

    def set_steps(self, task: DitState) -> None:
        """Sets the timesteps of the request's own copy of the noise scheduler."""
        steps = task.diffusion_params.steps
        image_tokens = math.prod(task.spec.latent_shape[1:]) // self.patch**2
        if steps == 1:  # stretching one sigma to `shift_terminal` would divide by zero
            task.schedule.register_to_config(shift_terminal=None)
        task.schedule.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=self.shift(task, image_tokens))

    def shift(self, task: DitState, image_tokens: int) -> float:
        """Returns the noise scheduler's `mu`."""
        config = task.schedule.config
        return calculate_shift(
            image_tokens,
            base_seq_len=config.base_image_seq_len,
            max_seq_len=config.max_image_seq_len,
            base_shift=config.base_shift,
            max_shift=config.max_shift,
        )

    def guide(self, task: DitState, predictions: Tensor) -> Tensor:
        """Combines the prompt's prediction with the negative prompt's, if the request has one."""
        if len(predictions) == 1:
            return predictions[0]
        return torch.lerp(predictions[1], predictions[0], self.guidance_scale(task))

    def guidance_scale(self, task: DitState) -> float:
        return task.spec.weights[0]

    def _load_outer_layers(self, checkpoint: Checkpoint, weights: Weights, placement: Placement) -> Any:
        """Loads diffusers' transformer with weights only in its outer layers.

        Its blocks stay on the device `meta`. They are kept so that the layer names in an adapter can be resolved.
        """
        config = checkpoint.read_json(f"{weights.part}/config.json")
        transformer = weights.module(partial(self.diffusers_class.from_config, config))
        is_first_rank = placement.rank is None or placement.rank.number == 0
        placed = {}
        for name, x in transformer.state_dict().items():
            device = self.device if is_first_rank and not self._is_in_block(name) else META
            dtype = torch.float32 if name.startswith(self.in_float32) else self.dtype
            placed[name] = place(x, device, dtype)
        transformer.load_state_dict(placed, assign=True)
        return transformer

    def _is_in_block(self, name: str) -> bool:
        return name.partition(".")[0] in self.block_lists
