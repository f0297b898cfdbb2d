"""OmniGen's two stages. Its prompt never attends to the noisy picture, so the prompt's KV is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor
from torch.nn import functional as F
from transformers import AutoTokenizer

from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError
from omni_backend.kv.rows import RowSpec
from omni_backend.messages import Add
from omni_backend.models.checkpoint import Checkpoint
from omni_backend.models.denoiser import Canvas, Denoiser, Drawing, Prediction
from omni_backend.models.omnigen.backbone import Backbone
from omni_backend.models.omnigen.prompt import MAX_INPUT_SIDE, PATCH, InputImage, Prompter, canvas_of
from omni_backend.models.step_cache import run_or_reuse
from omni_backend.scheduler.request import Job
from omni_backend.worker.attention import Keys, Segment, prompt_segment
from omni_backend.worker.cache import KVCache
from omni_backend.worker.device import Placement, upload
from omni_backend.worker.runner import Batch, Runner, weight_bytes
from omni_backend.worker.stack import Pass


@dataclass(frozen=True)
class Prompt:
    rows: tuple[RowSpec, ...]
    images: dict[bytes, InputImage]


@dataclass(frozen=True)
class Constants:
    """What a drawing's steps need and its latents do not change."""

    rotation: Tensor  # [2, tokens of all rows, pairs]
    time_tokens: Tensor  # [steps, 1, width]
    modulations: Tensor  # [steps, 2, width]: the shift and scale of the model's `norm_out`


def _describe(runner: Runner[Any], backbone: Backbone) -> None:
    config = backbone.config
    runner.layers = tuple(range(config.num_layers))
    runner.heads, runner.head_dim = config.num_key_value_heads, config.hidden_size // config.num_attention_heads
    runner.max_model_len, runner.max_rows = config.max_position_embeddings, 3
    runner.weight_bytes = weight_bytes(backbone.model, backbone.vae) + backbone.stack.weight_bytes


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
        tokens = upload([token for piece, _, _ in pieces for token in piece.tokens], backbone.device)
        hidden = backbone.model.embed_tokens(tokens)
        posteriors: dict[int, Any] = {}  # an image stands in two rows
        rotations, first = [], 0
        for piece, row, task in pieces:
            end = piece.start + len(piece.tokens)
            for span in row.spans:
                if piece.start <= span.start < end:
                    at = first + span.start - piece.start
                    hidden[at : at + span.end - span.start] = self._embed(task.images[span.digest], posteriors)
            positions = (torch.arange(piece.start, end) + row.first_position).clamp(min=0)
            rotations.append(backbone.rotation(positions, row.variant))
            first += len(piece.tokens)
        segments = [prompt_segment(piece, row.spans) for piece, row, _ in pieces]
        cos, sin = torch.cat(rotations, dim=1)
        backbone.stack.run(hidden, Pass(cache, segments, Keys.STORED, cos, sin, keys_only=True))
        return [None] * len(batch)

    def rehearse_output(self, task: Prompt) -> None:
        self._posterior(torch.zeros(3, MAX_INPUT_SIDE, MAX_INPUT_SIDE))

    def _posterior(self, pixels: Tensor) -> Any:
        backbone = self._backbone
        return backbone.vae.encode(
            upload((pixels[None] / 255 - 0.5) / 0.5, backbone.device).to(backbone.vae_dtype)
        ).latent_dist

    def _embed(self, image: InputImage, posteriors: dict[int, Any]) -> Any:
        backbone = self._backbone
        if id(image.pixels) not in posteriors:
            posteriors[id(image.pixels)] = self._posterior(image.pixels)
        posterior = posteriors[id(image.pixels)]
        latents = (
            posterior.mean + posterior.std * upload(image.noise, backbone.device)
        ) * backbone.vae.config.scaling_factor
        return backbone.model.patch_embedding(latents.to(backbone.dtype), is_input_image=True)[0]


class OmniGenDenoiser(Denoiser):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        settings = checkpoint.read_json("scheduler/scheduler_config.json")
        if settings.get("_class_name") != "FlowMatchEulerDiscreteScheduler" or settings.get("stochastic_sampling"):
            raise StartError("model: OmniGen needs a FlowMatchEulerDiscreteScheduler without stochastic_sampling")
        super().__init__(FlowMatchEulerDiscreteScheduler.from_config(settings), placement)
        self._backbone = Backbone(checkpoint, placement, draws=True)
        self.saturation = self._backbone.stack.saturation
        _describe(self, self._backbone)

    def canvas(self, add: Add) -> Canvas:
        return canvas_of(add.query, self._backbone.config, with_images=any(row.spans for row in add.rows))

    def forward(self, batch: Batch[Drawing], cache: KVCache) -> Sequence[Prediction]:
        model, tasks = self._backbone.model, [task for _, task in batch]
        inputs = []
        for task in tasks:
            task.constants = task.constants or self._constants(task)
            patches = model.patch_embedding(task.latents[None].to(self.dtype), is_input_image=False)[0]
            inputs += [task.constants.time_tokens[task.step], patches] * len(task.rows)

        def run(hidden: Tensor, chosen: Sequence[int], layers: range) -> Tensor:
            return self._backbone.stack.run(hidden, self._pass([batch[index] for index in chosen], cache), layers)

        sizes = [work.cost for work, _ in batch]
        caches = [task.step_cache for task in tasks]
        hidden, caches = run_or_reuse(torch.cat(inputs), sizes, caches, len(self.layers), run)

        normed = model.norm_out.norm(F.rms_norm(hidden, hidden.shape[1:], model.norm.weight, model.norm.eps))
        modulations = (task.constants.modulations[task.step] for task in tasks)
        modulated = [
            shift.addcmul(rows, 1 + scale)
            for rows, (shift, scale) in zip(normed.split(sizes), modulations, strict=True)
        ]
        predictions = zip(model.proj_out(torch.cat(modulated)).split(sizes), tasks, caches, strict=True)
        return [Prediction(_unpatch(rows, task.canvas), kept) for rows, task, kept in predictions]

    def _constants(self, task: Drawing) -> Constants:
        model, places = self._backbone.model, torch.arange(task.canvas.tokens)
        rotations = [self._backbone.rotation(places + len(r.tokens) + r.first_position, r.variant) for r in task.rows]
        time = model.time_proj(upload(task.schedule.timesteps, self.device)).to(self.dtype)
        modulations = model.norm_out.linear(model.norm_out.silu(model.t_embedder(time))).unflatten(1, (2, -1))
        return Constants(torch.cat(rotations, dim=1), model.time_token(time)[:, None], modulations)

    def _pass(self, batch: Batch[Drawing], cache: KVCache) -> Pass:
        segments = []
        for work, task in batch:
            count = task.canvas.tokens
            for piece in work.pieces:
                reach = np.full(count, piece.start + count)
                reach[0] = piece.start + 1  # the time token does not see the picture
                segments.append(Segment(piece.pages, piece.start, reach, piece.row))
        cos, sin = torch.cat([task.constants.rotation for _, task in batch], dim=1)
        return Pass(cache, segments, Keys.PASSING, cos, sin)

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


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    return OmniGenPrompt(checkpoint, placement) if role.produces else OmniGenDenoiser(checkpoint, placement)
