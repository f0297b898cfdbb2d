"""Runs the layers before and after Z-Image's blocks. A sequence holds the image's tokens and then the text's."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import diffusers
import torch
from torch import Tensor

from omni_backend.layers.model import Blocks
from omni_backend.loading.weights import Weights
from omni_backend.models.z_image.encoder import ZImageEncoder
from omni_backend.models.z_image.model import ZImageModel
from omni_backend.ops.device import Placement
from omni_backend.runners.dit.denoiser import Denoiser
from omni_backend.runners.dit.load import load_stage
from omni_backend.runners.dit.packing import DitSequence, Segment
from omni_backend.runners.dit.positions import position_grid, rope_cos_sin
from omni_backend.runners.dit.state import DitState

# The text and the image are each padded to a multiple of this many tokens. Attention does not mask the padding.
TOKEN_MULTIPLE = 32
PATCH_KEY = "2-1"  # diffusers keeps the layers for patches of 2x2 latents and one frame under this key.


class _Constants(NamedTuple):
    time_embeddings: Tensor  # a row for each step
    texts: list[Tensor]  # of each sequence, after the context refiner
    cos_sins: list[Tensor]  # of each sequence


class ZImageDenoiser(Denoiser[ZImageModel]):
    diffusers_class = diffusers.ZImageTransformer2DModel
    block_lists = ("context_refiner", "noise_refiner", "layers")

    def build_model(self, weights: Sequence[Weights], placement: Placement) -> ZImageModel:
        return ZImageModel(self.config, weights[0], placement)

    def layers(self, task: DitState) -> range:
        return self.model.layers.indices

    def begin(self, task: DitState) -> _Constants:
        times = (1000 - task.schedule.timesteps.to(self.device)) / 1000
        time_embeddings = self.outer.t_embedder(times * self.config.t_scale)
        text_seqs = []
        cos_sins = []
        for text in task.texts:
            tokens = _padded(self.outer.cap_embedder(text.to(self.dtype)), self.outer.cap_pad_token)
            cos_sin = self._cos_sin(task, len(tokens))
            cos_sins.append(cos_sin)
            # The context refiner ignores the timestep, so any step's embedding will do.
            text_seqs.append(_refiner_input(tokens, cos_sin[:, -len(tokens) :], time_embeddings[:1]))
        texts = self._refine(task, text_seqs, self.model.context_refiner)
        return _Constants(time_embeddings=time_embeddings, texts=texts, cos_sins=cos_sins)

    def sequences(self, task: DitState) -> list[DitSequence]:
        constants: _Constants = task.constants
        time_embedding = constants.time_embeddings[task.step, None]
        tokens = self._embed_latents(task.latents)
        image_seqs = [
            _refiner_input(tokens, cos_sin[:, : len(tokens)], time_embedding) for cos_sin in constants.cos_sins
        ]
        images = self._refine(task, image_seqs, self.model.noise_refiner)
        return [
            DitSequence(
                hidden=torch.cat([image, text]),
                cos_sin=cos_sin,
                conditioning=time_embedding.expand(2, -1),
                segments=(Segment(len(image)), Segment(len(text), is_text=True)),
            )
            for image, text, cos_sin in zip(images, constants.texts, constants.cos_sins, strict=True)
        ]

    def predict(self, task: DitState, hidden: Sequence[Tensor]) -> Tensor:
        channels, height, width = task.spec.latent_shape
        rows = height // 2
        columns = width // 2
        time_embedding = task.constants.time_embeddings[task.step, None]
        images = torch.stack([tokens[: rows * columns] for tokens in hidden])
        patches = self.outer.all_final_layer[PATCH_KEY](images, time_embedding).view(-1, rows, columns, 2, 2, channels)
        towards_image = patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, height, width)
        return -towards_image  # the noise scheduler takes the direction towards noise

    def _embed_latents(self, latents: Tensor) -> Tensor:
        channels, height, width = latents.shape
        split = latents.to(self.dtype).reshape(channels, height // 2, 2, width // 2, 2)
        patches = split.permute(1, 3, 2, 4, 0).reshape(-1, 4 * channels)
        return _padded(self.outer.all_x_embedder[PATCH_KEY](patches), self.outer.x_pad_token)

    def _cos_sin(self, task: DitState, text_tokens: int) -> Tensor:
        """Computes RoPE for a sequence.

        On the first axis, the text's positions count from 1, and the whole image has the position after them. The
        image's padding has the position (0, 0, 0).
        """
        _, height, width = task.spec.latent_shape
        image = position_grid(text_tokens + 1, range(height // 2), range(width // 2))
        text = position_grid(range(1, text_tokens + 1), 0, 0)
        positions = torch.cat([_padded(image, position_grid(0, 0, 0)), text])
        return rope_cos_sin(positions, self.config.axes_dims, self.config.rope_theta, self.device)

    def _refine(self, task: DitState, seqs: list[DitSequence], refiner: Blocks) -> list[Tensor]:
        return self.run_blocks([task.with_adapter(seq) for seq in seqs], refiner.indices)


def _refiner_input(tokens: Tensor, cos_sin: Tensor, time_embedding: Tensor) -> DitSequence:
    """Returns a refiner's input, which has only the text or only the image."""
    return DitSequence(hidden=tokens, cos_sin=cos_sin, conditioning=time_embedding, segments=(Segment(len(tokens)),))


def _padded(tokens: Tensor, padding: Tensor) -> Tensor:
    return torch.cat([tokens, padding.expand(-len(tokens) % TOKEN_MULTIPLE, -1)])


load = partial(load_stage, ZImageEncoder, ZImageDenoiser)
