"""Z-Image's transformer. The text and the image each go through a few blocks alone, and then through the rest."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import diffusers
import torch
from torch import Tensor

from omni_backend.layers.block import Shape
from omni_backend.layers.dit.batch import DitRow, Segment
from omni_backend.layers.dit.block import Branch, DitLayer
from omni_backend.layers.linear import Linear
from omni_backend.models.z_image.encoder import ZImageEncoder
from omni_backend.runners.dit.load import load_stage
from omni_backend.runners.dit.state import DitState
from omni_backend.runners.dit.transformer import Transformer, at, grid

MULTIPLE = 32  # to which the text and the image are each padded, with tokens that are attended to
PATCH = "2-1"


class _Row(NamedTuple):
    text: Tensor  # refined
    cos_sin: Tensor  # of the image, and then of the text
    times: Tensor  # the embedding of each step's


class ZImageTransformer(Transformer):
    model_class = diffusers.ZImageTransformer2DModel
    block_lists = "context_refiner", "noise_refiner", "layers"

    def shape(self, layers: int) -> Shape:
        config = self.config
        heads = self.config.n_heads
        return Shape(
            layers, config.dim, config.dim * 8 // 3, heads, heads, config.dim // heads, config.norm_eps, qk_norm=True
        )

    def layer(self, block: Any) -> DitLayer:
        attention = block.attention
        mlp = block.feed_forward
        q, k, v, out = map(Linear.of, (attention.to_q, attention.to_k, attention.to_v, attention.to_out[0]))
        up, down, gate = map(Linear.of, (mlp.w3, mlp.w2, mlp.w1))
        modulation = Linear.of(block.adaLN_modulation[0]) if block.modulation else None
        branch = Branch(q, k, v, out, attention.norm_q.weight, attention.norm_k.weight, up, down, gate, modulation)
        norms = block.attention_norm1, block.attention_norm2, block.ffn_norm1, block.ffn_norm2
        return DitLayer(branch, sandwich=torch.stack([norm.weight for norm in norms]).unflatten(0, (2, 2)))

    def layers(self, task: DitState) -> range:
        return super().layers(task)[2 * self.config.n_refiner_layers :]

    def begin(self, task: DitState) -> list[_Row]:
        model = self.model
        config = self.config
        (_, height, width) = task.spec.latent_shape
        times = model.t_embedder((1000 - task.schedule.timesteps.to(self.device)) / 1000 * config.t_scale)
        seqs = []
        cos_sins = []
        for text in task.texts:
            text = _padded(model.cap_embedder(text.to(self.dtype)), model.cap_pad_token)
            image = _padded(grid(at(len(text) + 1), range(height // 2), range(width // 2)), torch.zeros(1, 3).long())
            places = torch.cat([image, grid(range(1, len(text) + 1), at(0), at(0))])
            cos_sins.append(self.rope(places, config.axes_dims, config.rope_theta))
            seqs.append(DitRow(text, cos_sins[-1][:, len(image) :], times[:1], (Segment(len(text)),)))
        texts = self._refined(task, seqs, 0)
        return [_Row(text, cos_sin, times) for text, cos_sin in zip(texts, cos_sins, strict=True)]

    def seqs(self, task: DitState) -> list[DitRow]:
        constants: list[_Row] = task.constants
        patches = task.latents.to(self.dtype).unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).permute(1, 3, 2, 4, 0)
        image = _padded(self.model.all_x_embedder[PATCH](patches.flatten(2).flatten(0, 1)), self.model.x_pad_token)
        time = constants[0].times[task.step, None]
        segment = Segment(len(image))
        alone = [DitRow(image, seq.cos_sin[:, : len(image)], time, (segment,)) for seq in constants]
        return [
            DitRow(torch.cat([own, text]), cos_sin, time.expand(2, -1), (segment, Segment(len(text), text=True)))
            for own, (text, cos_sin, _) in zip(self._refined(task, alone, 1), constants, strict=True)
        ]

    def predict(self, task: DitState, hidden: Sequence[Tensor]) -> Tensor:
        """It predicts the way from noise to the image, and the scheduler takes the other."""
        (channels, height, width) = task.spec.latent_shape
        time = task.constants[0].times[task.step, None]
        image = torch.stack([x[: height * width // 4] for x in hidden])
        patches = self.model.all_final_layer[PATCH](image, time).view(-1, height // 2, width // 2, 2, 2, channels)
        return -patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, height, width)

    def _refined(self, task: DitState, seqs: list[DitRow], refiner: int) -> list[Tensor]:
        if not (depth := self.config.n_refiner_layers):
            return [seq.hidden for seq in seqs]
        return self.stack.run(list(map(task.adapted, seqs)), range(refiner * depth, (refiner + 1) * depth))


def _padded(tokens: Tensor, padding: Tensor) -> Tensor:
    return torch.cat([tokens, padding.expand(-len(tokens) % MULTIPLE, -1)])


load = partial(load_stage, ZImageEncoder, ZImageTransformer)
