"""The denoiser of a model whose sequences hold the text, the image and any reference images, in that order."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.layers.model import Model
from omni_backend.runners.dit.denoiser import Denoiser
from omni_backend.runners.dit.packing import DitSequence, Segment
from omni_backend.runners.dit.state import DitState

Grid = tuple[int, int]  # an image's rows and columns of tokens


class _SeqConstants(NamedTuple):
    text: Tensor
    references: Tensor | None  # the tokens of all reference images
    cos_sin: Tensor
    time_embeddings: Tensor  # a row for each step


class JointDenoiser(Denoiser[Model]):
    @abstractmethod
    def embed_text(self, text: Tensor) -> Tensor: ...

    @abstractmethod
    def embed_patches(self, patches: Tensor) -> Tensor: ...

    @abstractmethod
    def embed_times(self, task: DitState, seq: int, times: Tensor) -> Tensor:
        """Embeds the times of all steps, which fall from 1 to 0."""

    @abstractmethod
    def cos_sin(self, text_tokens: int, grids: Sequence[Grid]) -> Tensor:
        """Returns RoPE's cosines and sines. The first grid is the image's, and the others are its references'."""

    def conditioning(self, time_embedding: Tensor, has_references: bool) -> Tensor:
        """Turns [1, width] into a row for the text, one for the image, and one for the references if there are any."""
        return F.silu(time_embedding).expand(3 if has_references else 2, -1)

    def begin(self, task: DitState) -> list[_SeqConstants]:
        grids = [self._grid(latents) for latents in (task.latents, *task.references)]
        references = None
        if task.references:
            references = torch.cat([self._embed_latents(latents) for latents in task.references])
        times = task.schedule.timesteps.to(self.device, self.dtype) / 1000  # rounded to the dtype, as in training
        return [
            _SeqConstants(
                text=self.embed_text(text.to(self.dtype)),
                references=references,
                cos_sin=self.cos_sin(len(text), grids),
                time_embeddings=self.embed_times(task, seq, times),
            )
            for seq, text in enumerate(task.texts)
        ]

    def sequences(self, task: DitState) -> list[DitSequence]:
        image = self._embed_latents(task.latents)
        seqs = []
        for text, references, cos_sin, time_embeddings in task.constants:
            images = [image] if references is None else [image, references]
            seq = DitSequence(
                hidden=torch.cat([text, *images]),
                cos_sin=cos_sin,
                conditioning=self.conditioning(time_embeddings[task.step, None], references is not None),
                segments=(Segment(len(text), is_text=True), *(Segment(len(tokens)) for tokens in images)),
            )
            seqs.append(seq)
        return seqs

    def predict(self, task: DitState, hidden: Sequence[Tensor]) -> Tensor:
        rows, columns = self._grid(task.latents)
        images = []
        time_embeddings = []
        for tokens, constants in zip(hidden, task.constants, strict=True):
            images.append(tokens.narrow(0, len(constants.text), rows * columns))
            time_embeddings.append(constants.time_embeddings[task.step])
        normed = self.outer.norm_out(torch.stack(images), torch.stack(time_embeddings))
        patches = self.outer.proj_out(normed)
        return F.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (rows, columns)), self.patch)

    def _grid(self, latents: Tensor) -> Grid:
        _, height, width = latents.shape
        return height // self.patch, width // self.patch

    def _embed_latents(self, latents: Tensor) -> Tensor:
        patches = F.pixel_unshuffle(latents.to(self.dtype), self.patch)
        return self.embed_patches(patches.flatten(1).T)
