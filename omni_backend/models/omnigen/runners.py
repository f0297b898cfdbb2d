"""OmniGen's two stages. Its prompt never attends to the noisy picture, so the prompt's KV is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor
from transformers import AutoTokenizer

from omni_backend.config.settings import Role
from omni_backend.errors import StartError
from omni_backend.kv.rows import RowSpec
from omni_backend.messages import Add
from omni_backend.models.checkpoint import Checkpoint
from omni_backend.models.denoiser import Canvas, Denoiser, Drawing
from omni_backend.models.omnigen.backbone import Backbone
from omni_backend.models.omnigen.prompt import MAX_INPUT_SIDE, PATCH, InputImage, Prompter, canvas_of
from omni_backend.scheduler.request import Job
from omni_backend.worker.attention import Keys, PagedAttention, Segment, prompt_segment
from omni_backend.worker.cache import KVCache
from omni_backend.worker.device import Placement
from omni_backend.worker.runner import Batch, Runner, weight_bytes


@dataclass(frozen=True)
class Prompt:
    rows: tuple[RowSpec, ...]
    images: dict[bytes, InputImage]


def _describe(runner: Runner[Any], backbone: Backbone) -> None:
    config = backbone.config
    runner.layers = tuple(range(config.num_layers))
    runner.heads, runner.head_dim = config.num_key_value_heads, config.hidden_size // config.num_attention_heads
    runner.max_model_len, runner.max_rows = config.max_position_embeddings, 3
    runner.weight_bytes = weight_bytes(backbone.model, backbone.vae)


class OmniGenPrompt(Runner[Prompt]):
    max_num_batched_tokens = 4096  # the largest input image

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._backbone = Backbone(checkpoint, placement, draws=False)
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder / "tokenizer", trust_remote_code=False)
        self._prompter = Prompter(tokenizer, self._backbone.config)
        _describe(self, self._backbone)

    def prepare(self, add: Add) -> tuple[Job, Prompt]:
        rows, images = (add.rows, {}) if add.rows else self._prompter.rows(add)
        return Job(rows), Prompt(rows, images)

    def forward(self, batch: Batch[Prompt], cache: KVCache) -> Sequence[None]:
        backbone = self._backbone
        pieces = [(piece, task.rows[piece.row], task) for work, task in batch for piece in work.pieces]
        tokens = torch.tensor([token for piece, _, _ in pieces for token in piece.tokens], device=backbone.device)
        hidden = backbone.model.embed_tokens(tokens)
        posteriors: dict[int, Any] = {}  # an image stands in two rows
        positions, first = [], 0
        for piece, row, task in pieces:
            end = piece.start + len(piece.tokens)
            for span in row.spans:
                if piece.start <= span.start < end:
                    at = first + span.start - piece.start
                    hidden[at : at + span.end - span.start] = self._embed(task.images[span.digest], posteriors)
            positions.append((torch.arange(piece.start, end) + row.first_position).clamp(min=0))
            first += len(piece.tokens)
        attention = PagedAttention(cache, [prompt_segment(piece, row.spans) for piece, row, _ in pieces], Keys.STORED)
        backbone.run(hidden, positions, [row.variant for _, row, _ in pieces], attention)
        return [None] * len(batch)

    def rehearse_output(self, task: Prompt) -> None:
        self._posterior(torch.zeros(3, MAX_INPUT_SIDE, MAX_INPUT_SIDE))

    def _posterior(self, pixels: Tensor) -> Any:
        backbone = self._backbone
        return backbone.vae.encode(
            ((pixels[None] / 255 - 0.5) / 0.5).to(backbone.device, backbone.vae_dtype)
        ).latent_dist

    def _embed(self, image: InputImage, posteriors: dict[int, Any]) -> Any:
        backbone = self._backbone
        if id(image.pixels) not in posteriors:
            posteriors[id(image.pixels)] = self._posterior(image.pixels)
        posterior = posteriors[id(image.pixels)]
        latents = (
            posterior.mean + posterior.std * image.noise.to(backbone.device)
        ) * backbone.vae.config.scaling_factor
        return backbone.model.patch_embedding(latents.to(backbone.dtype), is_input_image=True)[0]


class OmniGenDenoiser(Denoiser):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        settings = checkpoint.read_json("scheduler/scheduler_config.json")
        if settings.get("_class_name") != "FlowMatchEulerDiscreteScheduler" or settings.get("stochastic_sampling"):
            raise StartError("model: OmniGen needs a FlowMatchEulerDiscreteScheduler without stochastic_sampling")
        super().__init__(FlowMatchEulerDiscreteScheduler.from_config(settings), placement)
        self._backbone = Backbone(checkpoint, placement, draws=True)
        _describe(self, self._backbone)

    def canvas(self, add: Add) -> Canvas:
        return canvas_of(add.query, self._backbone.config, with_images=any(row.spans for row in add.rows))

    def forward(self, batch: Batch[Drawing], cache: KVCache) -> Sequence[Tensor]:
        model = self._backbone.model
        time = model.time_proj(torch.tensor([task.timestep for _, task in batch], device=self.device)).to(self.dtype)
        inputs, segments, positions, variants = [], [], [], []
        for (work, task), time_token in zip(batch, model.time_token(time), strict=True):
            patches = model.patch_embedding(task.latents[None].to(self.dtype), is_input_image=False)[0]
            count = task.canvas.tokens
            for piece, row in zip(work.pieces, task.rows, strict=True):
                inputs += [time_token[None], patches]
                reach = np.full(count, piece.start + count)
                reach[0] = piece.start + 1  # the time token does not see the picture
                segments.append(Segment(piece.pages, piece.start, reach))
                positions.append(torch.arange(count) + piece.start + row.first_position)
                variants.append(row.variant)
        attention = PagedAttention(cache, segments, Keys.PASSING)
        hidden = model.norm(self._backbone.run(torch.cat(inputs), positions, variants, attention))

        # The model's `norm_out`, whose shift and scale differ from request to request.
        sizes = [work.cost for work, _ in batch]
        modulation = model.norm_out.linear(model.norm_out.silu(model.t_embedder(time)))
        shift, scale = modulation.repeat_interleave(torch.tensor(sizes, device=self.device), dim=0).chunk(2, dim=1)
        predictions = model.proj_out(model.norm_out.norm(hidden) * (1 + scale) + shift).split(sizes)
        return [_unpatch(rows, task.canvas) for rows, (_, task) in zip(predictions, batch, strict=True)]

    def decode(self, latents: Tensor) -> Tensor:
        vae = self._backbone.vae
        pixels: Tensor = vae.decode(latents[None].to(self._backbone.vae_dtype) / vae.config.scaling_factor).sample[0]
        return pixels


def _unpatch(rows: Tensor, canvas: Canvas) -> Tensor:
    channels, height, width = canvas.latent_shape
    patches = rows.unflatten(0, (-1, canvas.tokens))[:, 1:].reshape(
        -1, height // PATCH, width // PATCH, PATCH, PATCH, channels
    )
    return patches.permute(0, 5, 1, 3, 2, 4).reshape(-1, channels, height, width)


def load(checkpoint: Checkpoint, role: Role, placement: Placement) -> Runner[Any]:
    return OmniGenPrompt(checkpoint, placement) if role.produces else OmniGenDenoiser(checkpoint, placement)
