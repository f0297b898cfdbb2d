"""SenseNova's two stages. Each has one tower, and the second denoises the pixels themselves."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.models.embeddings import get_timestep_embedding
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import Qwen2Tokenizer

from omni_backend.config.params import ImageParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.layers.linear import Linear
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights, placed
from omni_backend.messages import Add
from omni_backend.models.sensenova.pixels import ConvolutionHead, Patches, TokenHead, cell_of
from omni_backend.models.sensenova.prompt import SHIFT, SIDE, STEPS, Templates, guidance
from omni_backend.models.sensenova.tower import MODEL, Tower, grid, read_config
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.autoregressive import TextGenerator
from omni_backend.runners.base import Runner
from omni_backend.runners.diffusion import DenoiseState, LatentSpec
from omni_backend.runners.paged_diffusion import PagedDiffusionRunner, StepConstants
from omni_backend.runners.prefill import PrefillRunner, Prompt, Tokens, positions_by_span, spans_in, written_positions
from omni_backend.scheduler.output import ScheduledSequence

MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's, for input images
WAVES = 256  # in the embedding of a number
LEAST_SIGMA = 0.02  # by which a velocity is divided


class SenseNovaPrompt(PrefillRunner):
    max_num_batched_tokens = 8192  # twice the largest input image
    workspace_bytes = 1 << 30  # it has no VAE
    max_seqs = 3

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        config, weights = read_config(checkpoint), open_weights(checkpoint, placement)
        llm, self._cell, self._placement = config["llm_config"], cell_of(config), placement
        self._tower = Tower(checkpoint, weights, llm, placement, draws=False)
        self.stack, self.max_model_len = self._tower.stack, llm["max_position_embeddings"]
        self.words = weights.module(
            lambda: nn.Embedding(llm["vocab_size"], llm["hidden_size"]), f"{MODEL}.embed_tokens."
        )
        self._patches = weights.module(lambda: Patches(config), "vision_model.embeddings.")
        head = f"{MODEL}.embed_tokens" if llm.get("tie_word_embeddings") else "language_model.lm_head"
        norm = weights.tensor(f"{MODEL}.norm.weight", llm["hidden_size"]).clone()
        linear = Linear(weights.tensor(f"{head}.weight", llm["vocab_size"], llm["hidden_size"]).clone())
        self._logits = self.stack.projection(norm, linear)
        self.text_generator = TextGenerator(Qwen2Tokenizer.from_pretrained(checkpoint.folder), llm["vocab_size"])
        self.vocab_size = llm["vocab_size"]
        self._templates = Templates(self.text_generator, self._cell)
        modules = nn.ModuleList([self.words, self._patches])
        self.describe(self.stack, placed(modules, placement.device, placement.dtype))

    def first(self, add: Add) -> Prompt:
        return self._templates.first(add.query, self.max_model_len)

    def then(self, add: Add, prompt: Prompt, written: Sequence[int]) -> Prompt:
        return self._templates.after_thought(prompt, written)

    def embed(self, prompt: Prompt, scheduled: ScheduledSequence) -> Tokens:
        seq, hidden = (
            prompt.seqs[scheduled.index],
            self.words(upload(scheduled.tokens, self._placement.device)),
        )
        positions = F.pad(
            positions_by_span(seq, torch.arange(len(scheduled.tokens)) + scheduled.start)[:, None], (0, 2)
        )
        for span, place, skipped in spans_in(scheduled, seq):
            pixels = prompt.family.pixels[span.digest]
            positions[place, 1:] = grid(*(side // self._cell for side in pixels.shape[1:]))[skipped:]
        return Tokens(hidden, self._tower.cos_sin(positions))

    def encode(self, prompt: Prompt, span: Span) -> Any:
        return self._see(prompt.family.pixels[span.digest])

    def written_cos_sin(self, seqs: Sequence[SequenceSpec], places: Sequence[int]) -> Tensor:
        return self._tower.cos_sin(F.pad(written_positions(seqs, places)[:, None], (0, 2)))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._logits(hidden)

    def encode_largest(self, tokens: int) -> None:
        side = min(math.ceil(tokens**0.5) * self._cell, SIDE)
        self._see(torch.zeros(3, side, side))

    def _see(self, pixels: Tensor) -> Any:
        device = self._placement.device
        mean, deviation = upload([MEAN, DEVIATION], device)[..., None, None]
        return self._patches(((upload(pixels, device) / 255 - mean) / deviation).to(self._placement.dtype))


class SenseNovaDenoiser(PagedDiffusionRunner):
    max_seqs = 3
    workspace_bytes = 1 << 30

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(FlowMatchEulerDiscreteScheduler(), placement)
        config, weights = read_config(checkpoint), open_weights(checkpoint, placement)
        self._config, self.cell, llm = config, cell_of(config), config["llm_config"]
        self._tower = Tower(checkpoint, weights, llm, placement, draws=True)
        self.stack, self.max_model_len = self._tower.stack, llm["max_position_embeddings"]
        self.saturation, width = self.stack.saturation, llm["hidden_size"]

        def embedder(name: str) -> nn.Module:
            return weights.module(
                lambda: nn.Sequential(nn.Linear(WAVES, width), nn.SiLU(), nn.Linear(width, width)),
                f"fm_modules.{name}_embedder.mlp.",
            )

        head = ConvolutionHead if config["use_pixel_head"] else TokenHead
        self._parts = nn.ModuleDict(
            {
                "patches": weights.module(lambda: Patches(config), "fm_modules.vision_model_mot_gen.embeddings."),
                "time": embedder("timestep"),
                "norm": weights.module(lambda: nn.RMSNorm(width, llm["rms_norm_eps"]), f"{MODEL}.norm_mot_gen."),
                "head": weights.module(lambda: head(width, self.cell), "fm_modules.fm_head."),
            }
        )
        if config["add_noise_scale_embedding"]:
            self._parts["noise"] = embedder("noise_scale")
        self.describe(self.stack, placed(self._parts, self.device, self.dtype))

    def latent_spec(self, add: Add) -> LatentSpec:
        params = add.query.params
        assert isinstance(params, ImageParams)
        height, width = (getattr(params, side) or add.facts.get(side, SIDE) for side in ("height", "width"))
        own, *others = guidance(params, with_images=bool(add.seqs[0].spans))
        tokens, steps = height * width // self.cell**2, params.num_inference_steps or STEPS
        return LatentSpec((3, height, width), tokens, steps, (own, *filter(None, others)))

    def noise(self, add: Add, spec: LatentSpec) -> Tensor:
        return super().noise(add, spec) * self._noise_scale(spec)

    def set_steps(self, schedule: Any, params: ImageParams, spec: LatentSpec) -> None:
        schedule.set_shift(params.flow_shift or SHIFT)
        super().set_steps(schedule, params, spec)

    def step_constants(self, task: DenoiseState) -> StepConstants:
        times = self._embed_numbers("time", 1 - task.schedule.sigmas[:-1])
        if "noise" in self._parts:
            scale = self._noise_scale(task.spec) / self._config["noise_scale_max_value"]
            times = times + self._embed_numbers("noise", torch.tensor([scale]))
        places = grid(*(side // self.cell for side in task.spec.latent_shape[1:]))
        positions = [
            F.pad(places, (1, 0), value=int(positions_by_span(seq, torch.tensor(len(seq.tokens))))) for seq in task.seqs
        ]
        return StepConstants(self._tower.cos_sin(torch.cat(positions)), times)

    def embed(self, task: DenoiseState) -> Tensor:
        tokens: Tensor = self._parts["patches"](task.latents.to(self.dtype)) + task.constants.family[task.step]
        return tokens

    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        """The clean image."""
        normed = self._parts["norm"](hidden).unflatten(1, (task.spec.latent_shape[1] // self.cell, -1))
        pixels: Tensor = self._parts["head"](normed)
        return pixels

    def velocity(self, task: DenoiseState, guided: Tensor) -> Tensor:
        return (task.latents - guided) / max(task.sigma, LEAST_SIGMA)

    def decode(self, latents: Tensor) -> Tensor:
        return latents

    def _noise_scale(self, spec: LatentSpec) -> float:
        config = self._config
        scale, mode = config["noise_scale"], config["noise_scale_mode"]
        if mode in ("resolution", "dynamic", "dynamic_sqrt"):
            scale *= math.sqrt(spec.tokens / config["noise_scale_base_image_seq_len"])
        return float(min(math.sqrt(scale) if mode == "dynamic_sqrt" else scale, config["noise_scale_max_value"]))

    def _embed_numbers(self, part: str, numbers: Tensor) -> Any:
        waves = get_timestep_embedding(numbers, WAVES, flip_sin_to_cos=True, downscale_freq_shift=0)
        return self._parts[part](upload(waves, self.device).to(self.dtype))


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    return SenseNovaPrompt(checkpoint, placement) if role.produces else SenseNovaDenoiser(checkpoint, placement)
