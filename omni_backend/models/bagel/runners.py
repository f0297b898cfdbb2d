"""BAGEL's two stages. The first reads, thinks and answers; the second draws."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor, nn

from omni_backend.config.params import ImageParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import M, Weights, open_weights, placed
from omni_backend.messages import Add
from omni_backend.models.bagel.backbone import GENERATION, MODEL, PATCH_VALUES, Backbone, LatentEmbedding
from omni_backend.models.bagel.guidance import STEPS, Guidance, sigmas
from omni_backend.models.bagel.prompt import InputImage, Templates
from omni_backend.models.bagel.vision import CELL, Vae, Vit
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.autoregressive import TextGenerator
from omni_backend.runners.base import Runner
from omni_backend.runners.diffusion import DenoiseState, LatentSpec
from omni_backend.runners.paged_diffusion import PagedDiffusionRunner, StepConstants
from omni_backend.runners.prefill import PrefillRunner, Prompt, Tokens, positions_by_span, spans_in, written_positions
from omni_backend.scheduler.output import ScheduledSequence


def _read(weights: Weights, placement: Placement, build: Callable[[], M], prefix: str = "") -> M:
    return placed(weights.module(build, prefix), placement.device, placement.dtype)


class BagelPrompt(PrefillRunner):
    max_seqs = 3
    max_num_batched_tokens = 8192  # the largest input image has 4902 tokens in one span

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        weights = open_weights(checkpoint, placement, stem="ema")
        self._backbone = backbone = Backbone(checkpoint, weights, placement)
        self.stack, self.max_model_len = backbone.stack, backbone.longest
        vocabulary, width = backbone.vocab_size, self.stack.shape.hidden_size
        self.words = _read(weights, placement, lambda: nn.Embedding(vocabulary, width), f"{MODEL}.embed_tokens.")
        norm, head = (
            weights.tensor(f"{MODEL}.norm.weight", width),
            weights.linear("language_model.lm_head", vocabulary, width),
        )
        self._head = self.stack.projection(norm, head)
        self._latents = _read(weights, placement, lambda: LatentEmbedding(weights, width))
        self._vit = _read(weights, placement, lambda: Vit(checkpoint, weights, width))
        self._vae = Vae(checkpoint, "encoder", placement)
        self.text_generator, self.vocab_size = TextGenerator(backbone.tokenizer, vocabulary), vocabulary
        self._templates = Templates(backbone, self.text_generator, self._latents.side, self._vit.side, self._vit.patch)
        self.describe(self.stack, self.words, self._latents, self._vit, self._vae)

    def first(self, add: Add) -> Prompt:
        return self._templates.first(add.query)

    def then(self, add: Add, prompt: Prompt, written: Sequence[int]) -> Prompt:
        assert isinstance(add.query.params, ImageParams)
        return self._templates.then(add.query.params, prompt, written)

    def embed(self, prompt: Prompt, scheduled: ScheduledSequence) -> Tokens:
        seq, generation = prompt.seqs[scheduled.index], np.zeros(len(scheduled.tokens), bool)
        hidden = self.words(upload(scheduled.tokens, self._backbone.device))
        for span, place, skipped in spans_in(scheduled, seq):
            if prompt.family.image(span).noise is not None:  # the VAE's tokens, between the marks
                generation[place.start + (not skipped) : place.stop - 1] = True
        cos_sin = self._backbone.cos_sin(positions_by_span(seq, torch.arange(len(scheduled.tokens)) + scheduled.start))
        return Tokens(hidden, cos_sin, generation if generation.any() else None)

    def encode(self, prompt: Prompt, span: Span) -> Tensor:
        start, end = self.words(upload(self._backbone.image_marks, self._backbone.device))
        return torch.cat([start[None], self._encode(prompt.family.image(span)), end[None]])

    def written_cos_sin(self, seqs: Sequence[SequenceSpec], places: Sequence[int]) -> Tensor:
        return self._backbone.cos_sin(written_positions(seqs, places))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def encode_largest(self, tokens: int) -> None:
        side, vit_side = self._latents.side * CELL, self._vit.side * self._vit.patch
        self._encode(InputImage(torch.zeros(3, side, side), CELL, noise=torch.zeros(1)))
        self._encode(InputImage(torch.zeros(3, vit_side, vit_side), self._vit.patch))

    def _encode(self, image: InputImage) -> Any:
        device = self._backbone.device
        pixels = (upload(image.pixels, device) / 255 - 0.5) / 0.5
        if image.noise is None:
            return self._vit(pixels)
        return self._latents(self._vae.encode(pixels, upload(image.noise, device)), self._latents.times(torch.zeros(1)))


class BagelDenoiser(PagedDiffusionRunner):
    """Its latents are patches, as [rows, columns, values]."""

    max_seqs, cell, latent_axes = 3, CELL, (0, 1)

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(FlowMatchEulerDiscreteScheduler(), placement)
        weights = open_weights(checkpoint, placement, stem="ema")
        self._backbone = backbone = Backbone(checkpoint, weights, placement)
        self.stack, self.max_model_len, self.saturation = backbone.stack, backbone.longest, backbone.stack.saturation
        width, epsilon = self.stack.shape.hidden_size, self.stack.shape.rms_norm_eps
        words = weights.tensor(f"{MODEL}.embed_tokens.weight", backbone.vocab_size, width)
        self._marks = words[backbone.image_marks].to(self.device, self.dtype)
        self._latents = _read(weights, placement, lambda: LatentEmbedding(weights, width))
        self.max_side = self._latents.side * CELL
        self._head = nn.Sequential(
            _read(weights, placement, lambda: nn.RMSNorm(width, epsilon), f"{MODEL}.norm{GENERATION}."),
            _read(weights, placement, lambda: nn.Linear(width, PATCH_VALUES), "llm2vae."),
        )
        self._vae = Vae(checkpoint, "decoder", placement)
        self.describe(self.stack, self._latents, self._head, self._vae)

    def latent_spec(self, add: Add) -> LatentSpec:
        params = add.query.params
        assert isinstance(params, ImageParams)
        rows, columns = (add.facts[name] // CELL for name in ("height", "width"))
        return LatentSpec(
            (rows, columns, PATCH_VALUES),
            tokens=rows * columns + 2,  # with a mark at each end
            steps=params.num_inference_steps or STEPS,
            weights=(1.0,) * len(add.seqs),  # only counted, since the guidance is not linear
            family=Guidance.of(params, edits=bool(add.seqs[0].spans)),
        )

    def noise(self, add: Add, spec: LatentSpec) -> Tensor:
        """The reference draws it from the generator that has sampled the input images' latents."""
        generator = torch.Generator().manual_seed(add.query.seed)
        torch.randn(add.facts.get("drawn", 0), generator=generator)
        return torch.randn((add.index + 1, *spec.latent_shape), generator=generator)[-1].clone()

    def set_steps(self, schedule: Any, params: ImageParams, spec: LatentSpec) -> None:
        schedule.set_timesteps(sigmas=sigmas(params).tolist())

    def step_constants(self, task: DenoiseState) -> StepConstants:
        after = torch.cat([positions_by_span(seq, torch.tensor([len(seq.tokens)])) for seq in task.seqs])
        cos_sin = self._backbone.cos_sin(after).repeat_interleave(task.spec.tokens, dim=1)
        generation = np.pad(np.ones(task.spec.tokens - 2, bool), 1)
        return StepConstants(cos_sin, self._latents.times(task.schedule.sigmas[:-1]), generation=generation)

    def embed(self, task: DenoiseState) -> Tensor:
        patches = self._latents(task.latents, task.constants.family[task.step])
        return torch.cat([self._marks[:1], patches, self._marks[1:]])

    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        patches: Tensor = self._head(hidden[:, 1:-1])
        return patches.reshape(-1, *task.spec.latent_shape)

    def active_seqs(self, task: DenoiseState) -> int:
        guidance: Guidance = task.spec.family
        return len(task.seqs) if guidance.applies(task.schedule.sigmas[task.step]) else 1

    def guide(self, task: DenoiseState, seqs: Tensor) -> Tensor:
        guidance: Guidance = task.spec.family
        return guidance.apply(seqs)

    def decode(self, latents: Tensor) -> Tensor:
        return self._vae.decode(latents)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    return BagelPrompt(checkpoint, placement) if role.produces else BagelDenoiser(checkpoint, placement)
