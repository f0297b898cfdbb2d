"""A diffusion transformer of diffusers', whose blocks run in our stack and whose other layers run as they are."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from torch import Tensor, nn

from omni_backend.layers.block import Shape
from omni_backend.layers.dit.batch import DitRow
from omni_backend.layers.dit.block import DitLayer
from omni_backend.layers.linear import Lora
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import DIFFUSERS, open_weights
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.dit.state import DitState
from omni_backend.runners.model_cards import model_card
from omni_backend.runners.rank_dit import make_dit_stack
from omni_backend.runners.vae import Vae

_SHIFTS = {"base_image_seq_len": 256, "max_image_seq_len": 4096, "base_shift": 0.5, "max_shift": 1.15}


class Transformer(ABC):
    model_class: Any
    block_lists: tuple[str, ...]  # in the order of the stack's layers
    in_float32: tuple[str, ...] = ()  # what the names of such weights start with
    patch = 2

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self.index = checkpoint.read_json("model_index.json")
        self.card = model_card(checkpoint)
        self.device = placement.device
        self.dtype = placement.dtype
        names = ["transformer"]
        if any(self.index.get("transformer_2") or ()):
            names.append("transformer_2")
        self.models: dict[str, Any] = {
            name: open_weights(checkpoint, placement, name, DIFFUSERS).module(
                partial(self.model_class.from_config, checkpoint.read_json(f"{name}/config.json"))
            )
            for name in names
        }
        self.model = self.models["transformer"]
        self.config = self.model.config
        self._blocks = [x for model in self.models.values() for own in self.block_lists for x in getattr(model, own)]
        self.stack = make_dit_stack(self.shape(len(self._blocks)), lambda n: self.layer(self._blocks[n]), placement)
        self.weight_bytes = sum(self.stack.block_sizes) + sum(map(self._place, self.models.values()))

    @abstractmethod
    def shape(self, layers: int) -> Shape: ...

    @abstractmethod
    def layer(self, block: Any) -> DitLayer:
        """Its linear layers are taken with `Linear.of`, so that they have their adapters."""

    @abstractmethod
    def begin(self, task: DitState) -> Any:
        """What all its steps need, which is then kept as its `constants`."""

    @abstractmethod
    def seqs(self, task: DitState) -> list[DitRow]:
        """At this step."""

    @abstractmethod
    def predict(self, task: DitState, hidden: Sequence[Tensor]) -> Tensor:
        """From each row's tokens after the last block, to [rows, *latent_shape]."""

    def layers(self, task: DitState) -> range:
        return range(len(self._blocks))

    def default_request_tokens(self, vae: Vae) -> int:
        """Returns an upper bound on the tokens in a step of a request that sets no parameter."""
        return 16_384  # a guided 1024x1024 with its text has 9,216, and an edit of that size about as many

    def set_steps(self, task: DitState) -> None:
        """On the request's own copy of the noise scheduler."""
        steps = task.drawing.steps
        tokens = int(np.prod(task.spec.latent_shape[1:])) // self.patch**2
        if steps == 1:  # stretching it to a last sigma would divide by zero
            task.schedule.register_to_config(shift_terminal=None)
        task.schedule.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=self.shift(task, tokens))

    def shift(self, task: DitState, tokens: int) -> float:
        return calculate_shift(tokens, *(task.schedule.config.get(*each) for each in _SHIFTS.items()))

    def guide(self, task: DitState, seqs: Tensor) -> Tensor:
        return seqs[0] if len(seqs) == 1 else torch.lerp(seqs[1], seqs[0], task.spec.weights[0])

    def rope(self, positions: Tensor, sizes: Sequence[int], theta: float) -> Tensor:
        """From [tokens, axes] to [2, tokens, pairs]. Each axis turns so many of a head's channels."""
        positions = upload(positions, self.device).double()
        rates = [theta ** (-torch.arange(0, size, 2, device=self.device).double() / size) for size in sizes]
        angles = torch.cat([torch.outer(*each) for each in zip(positions.T, rates, strict=True)], dim=1)
        return torch.stack([angles.cos(), angles.sin()]).float()

    def take_adapter(self, name: str, loras: dict[nn.Linear, Lora], keep: bool) -> object:
        own = [layer for block in self._blocks for layer in block.modules() if layer in loras]
        try:
            for layer in own:
                vars(layer)["adapters"] = {name: loras.pop(layer)}
            return self.stack.add_adapter(name, map(self.layer, self._blocks), keep)
        finally:
            for layer in own:
                vars(layer).pop("adapters", None)

    def _place(self, model: Any) -> int:
        """The blocks stay, without their weights, to tell where an adapter's layers go. Gives the others' bytes."""
        placed = {}
        for name, x in model.state_dict().items():
            device = "meta" if name.partition(".")[0] in self.block_lists else self.device
            dtype = torch.float32 if name.startswith(self.in_float32) else self.dtype
            placed[name] = x.to(device, dtype, copy=True, memory_format=torch.contiguous_format)
        model.load_state_dict(placed, assign=True)
        return sum(x.nbytes for name, x in placed.items() if name.partition(".")[0] not in self.block_lists)


def grid(*axes: range) -> Tensor:
    """Every place, as [tokens, axes], with the last axis turning fastest."""
    return torch.cartesian_prod(*(torch.arange(axis.start, axis.stop) for axis in axes))


def at(place: int) -> range:
    return range(place, place + 1)
