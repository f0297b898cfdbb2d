"""A transformer whose rows are the text, the image and any references, all attending to each other."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.layers.dit.batch import DitRow, Segment
from omni_backend.layers.dit.block import Branch
from omni_backend.layers.linear import Linear
from omni_backend.runners.dit.state import DitState
from omni_backend.runners.dit.transformer import Transformer

Grid = tuple[int, int]  # an image's rows and columns of tokens
_NAMES = (
    ("to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k"),
    ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "norm_added_q", "norm_added_k"),
)


class _Row(NamedTuple):
    text: Tensor
    references: list[Tensor]
    cos_sin: Tensor
    times: Tensor  # the embedding of each step's


def branch_of(attention: Any, text: bool, up: Linear, down: Linear, **more: Linear) -> Branch:
    """One side of diffusers' joint attention, with its MLP."""
    *linears, q_norm, k_norm = map(attention.get_submodule, _NAMES[text])
    q, k, v, out = map(Linear.of, linears)
    return Branch(q, k, v, out, q_norm.weight, k_norm.weight, up, down, **more)


class JointTransformer(Transformer):
    @abstractmethod
    def embed_text(self, text: Tensor) -> Tensor: ...

    @abstractmethod
    def embed_image(self, patches: Tensor) -> Tensor: ...

    @abstractmethod
    def embed_times(self, task: DitState, seq: int, times: Tensor) -> Tensor:
        """`times` are from 1 to 0."""

    @abstractmethod
    def cos_sin(self, text_tokens: int, grids: Sequence[Grid]) -> Tensor:
        """The first grid is the image's."""

    def conditioning(self, time: Tensor, has_references: bool) -> Tensor:
        """From [1, width], a line for the text, one for the image, and one for the references if it has any."""
        return F.silu(time).expand(2 + has_references, -1)

    def begin(self, task: DitState) -> list[_Row]:
        latents, patch = [task.latents, *task.references], self.patch
        grids = [(each.shape[1] // patch, each.shape[2] // patch) for each in latents]
        references = [torch.cat([self._tokens(each) for each in latents[1:]])] if latents[1:] else []
        times = task.schedule.timesteps.to(self.device, self.dtype) / 1000  # rounded, as in training
        return [
            _Row(
                self.embed_text(text.to(self.dtype)),
                references,
                self.cos_sin(len(text), grids),
                self.embed_times(task, seq, times),
            )
            for seq, text in enumerate(task.texts)
        ]

    def seqs(self, task: DitState) -> list[DitRow]:
        image, seqs = self._tokens(task.latents), []
        for text, references, cos_sin, times in task.constants:
            segments = Segment(len(text), text=True), *(Segment(len(each)) for each in (image, *references))
            conditioning = self.conditioning(times[task.step, None], bool(references))
            seqs.append(DitRow(torch.cat([text, image, *references]), cos_sin, conditioning, segments))
        return seqs

    def predict(self, task: DitState, hidden: Sequence[Tensor]) -> Tensor:
        grid = [side // self.patch for side in task.spec.latent_shape[1:]]
        seqs: list[_Row] = task.constants
        image = torch.stack([x[len(seq.text) :][: grid[0] * grid[1]] for x, seq in zip(hidden, seqs, strict=True)])
        patches = self.model.proj_out(self.model.norm_out(image, torch.stack([seq.times[task.step] for seq in seqs])))
        return F.pixel_shuffle(patches.transpose(1, 2).unflatten(2, grid), self.patch)

    def _tokens(self, latents: Tensor) -> Tensor:
        return self.embed_image(F.pixel_unshuffle(latents.to(self.dtype), self.patch).flatten(1).T)
