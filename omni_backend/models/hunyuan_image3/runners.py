"""The two stages. The first may write twice before it hands over: its thought, and then the image's ratio."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from msgspec import structs
from PIL import Image
from torch import Tensor, nn
from transformers import PreTrainedTokenizerFast

from omni_backend.config.params import ImageParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid, too_long
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights, placed
from omni_backend.media.images import read_image
from omni_backend.messages import Add
from omni_backend.models.hunyuan_image3.backbone import cos_sin, grid_positions, load_stack, text_positions
from omni_backend.models.hunyuan_image3.patches import Patches
from omni_backend.models.hunyuan_image3.prompt import TIME, Rows, Template
from omni_backend.models.hunyuan_image3.settings import SQUARE, Settings
from omni_backend.models.hunyuan_image3.vae import Decoder
from omni_backend.models.hunyuan_image3.vision import Reference, Vision
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.autoregressive import TextGenerator
from omni_backend.runners.base import Runner
from omni_backend.runners.diffusion import DenoiseState, LatentSpec, honour_only
from omni_backend.runners.paged_diffusion import PagedDiffusionRunner, StepConstants
from omni_backend.runners.prefill import PrefillRunner, Prompt, Tokens, spans_in, text_params
from omni_backend.scheduler.output import ScheduledSequence

HONOURED = ("image", "system_prompt", "think", "recaption", "flow_shift", "step_cache_threshold")
MAX_THOUGHT = 8192
VAE_BYTES = 10 << 30  # it takes an image as a video of four frames


@dataclass(frozen=True)
class Draft:
    params: ImageParams
    seqs: Rows  # before the answer
    images: dict[bytes, Reference]


class HunyuanPrompt(PrefillRunner):
    max_num_batched_tokens = 6144  # a reference image takes up to 5121
    workspace_bytes = VAE_BYTES

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._settings = settings = Settings(checkpoint)
        weights, where = open_weights(checkpoint, placement), (placement.device, placement.dtype)
        self.vocab_size = vocabulary = settings.model["vocab_size"]
        self.text_generator = TextGenerator(PreTrainedTokenizerFast.from_pretrained(checkpoint.folder), vocabulary)
        self._template = Template(checkpoint.folder, settings, self.text_generator)
        self.words = placed(weights.module(lambda: nn.Embedding(vocabulary, settings.width), "model.wte."), *where)
        self._patches = placed(weights.module(lambda: Patches(settings, draws=False)), *where)
        self._vision = placed(weights.module(lambda: Vision(settings)), *where)
        self.stack = load_stack(checkpoint, weights, settings.model, placement)
        norm = weights.tensor("model.ln_f.weight", settings.width)
        self._head = self.stack.projection(norm, weights.linear("lm_head", vocabulary, settings.width))
        self.describe(self.stack, self.words, self._patches, self._vision)
        self.max_model_len, self.max_seqs = settings.model["max_position_embeddings"], 2

    def first(self, add: Add) -> Prompt:
        query, params, template = add.query, honour_only(add.query, *HONOURED), self._template
        ratio, _ = self._settings.asked_ratio(params), self._settings.guidance(params)
        generator = torch.Generator().manual_seed(query.seed)
        images = [
            self._vision.read(read_image(i, file, self._vision.scale), generator) for i, file in enumerate(query.images)
        ]
        seqs = template.question(query.prompt, params, images)
        digests = [span.digest for span in seqs.spans if span.digest != TIME]
        draft = Draft(params, seqs, dict(zip(digests, images, strict=True)))
        length = len(template.answer(seqs, SQUARE).guided) + params.writes
        if (room := self.max_model_len - length) < params.writes:
            cause = f"has {length} tokens, and max_model_len is {self.max_model_len}"
            raise too_long("text_input", cause, self.max_model_len)
        if not params.writes:
            return self._answer(draft, ratio)
        if (params.max_tokens or 0) > room:
            raise invalid("max_tokens", f"can be at most {room} with this prompt and max_model_len")
        writes = text_params(params, max_tokens=min(MAX_THOUGHT, room), **self._settings.sampling)
        seq = seqs.plus([template.ids["think" if params.think else "recaption"]]).specs(params.cache_salt)[:1]
        return Prompt(seq, draft, writes=writes, ends=template.ends)

    def then(self, add: Add, prompt: Prompt, written: Sequence[int]) -> Prompt:
        draft: Draft = prompt.family
        if prompt.silent:
            return self._answer(draft, self._template.ratio_of(written[-1]))
        seqs = self._template.thought(draft.seqs, [prompt.seqs[0].tokens[-1], *written])
        return self._answer(replace(draft, seqs=seqs), self._settings.asked_ratio(draft.params))

    def embed(self, prompt: Prompt, scheduled: ScheduledSequence) -> Tokens:
        hidden = self.words(upload(scheduled.tokens, self.stack.placement.device))
        positions, seq = (
            text_positions(scheduled.start, len(scheduled.tokens)),
            prompt.seqs[scheduled.index],
        )
        for span, place, skipped in spans_in(scheduled, seq):
            if span.digest != TIME:
                positions[place] = prompt.family.images[span.digest].positions(span.start)[skipped:]
        return Tokens(hidden, cos_sin(positions, self._settings.model["rope_theta"], self.stack))

    def encode(self, prompt: Prompt, span: Span) -> Tensor:
        if span.digest == TIME:
            placement = self.stack.placement
            return self._patches.timestep_emb(torch.zeros(1, device=placement.device), placement.dtype)
        return self._image_tokens(prompt.family.images[span.digest])

    def written_cos_sin(self, seqs: Sequence[SequenceSpec], places: Sequence[int]) -> Tensor:
        return cos_sin(torch.tensor(places)[:, None].repeat(1, 2), self._settings.model["rope_theta"], self.stack)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)

    def encode_largest(self, tokens: int) -> None:
        self._image_tokens(self._vision.read(self._vision.scale(Image.new("RGB", (64, 64))), torch.Generator()))

    def _image_tokens(self, image: Reference) -> Tensor:
        separator = self.words.weight[self._template.ids["joint_img_sep"], None]
        return self._vision.tokens(image, self._patches, separator, self.stack.placement)

    def _answer(self, draft: Draft, ratio: int | None) -> Prompt:
        params = draft.params
        seqs = self._template.answer(draft.seqs, ratio).specs(params.cache_salt)
        if ratio is None:
            writes = structs.replace(text_params(params, **self._settings.sampling), max_tokens=1, logprobs=None)
            return Prompt(seqs[:1], draft, writes=writes, silent=True)
        return Prompt(seqs if self._settings.guidance(params) > 1 else seqs[:1], draft, {"ratio": ratio})


class HunyuanDenoiser(PagedDiffusionRunner):
    workspace_bytes = VAE_BYTES

    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(FlowMatchEulerDiscreteScheduler(), placement)
        self._settings = settings = Settings(checkpoint)
        weights, where = open_weights(checkpoint, placement), (placement.device, placement.dtype)
        self._steps, self._shift = settings.generation["diff_infer_steps"], settings.generation["flow_shift"]
        self._patches = placed(weights.module(lambda: Patches(settings, draws=True)), *where)
        self._decoder = placed(weights.module(lambda: Decoder(settings.vae), "vae.decoder."), *where)
        self.stack = load_stack(checkpoint, weights, settings.model, placement)
        self.saturation, self.cell, self.max_side = self.stack.saturation, settings.cell, settings.side
        self.describe(self.stack, self._patches, self._decoder)
        self.max_model_len, self.max_seqs = settings.model["max_position_embeddings"], 2

    def latent_spec(self, add: Add) -> LatentSpec:
        params, settings = honour_only(add.query, *HONOURED), self._settings
        (height, width), guidance = settings.grid(add.facts.get("ratio", SQUARE)), settings.guidance(params)
        return LatentSpec(
            (settings.vae["latent_channels"], height, width),
            tokens=1 + height * width,  # the first is the time
            steps=params.num_inference_steps or self._steps,
            weights=(guidance, 1 - guidance) if len(add.seqs) > 1 else (1.0,),
        )

    def noise(self, add: Add, spec: LatentSpec) -> Tensor:
        """The reference draws it in bfloat16."""
        shape, generator = (add.query.params.n, *spec.latent_shape), torch.Generator().manual_seed(add.query.seed)
        return torch.randn(shape, generator=generator, dtype=torch.bfloat16)[add.index].float()

    def set_steps(self, schedule: Any, params: ImageParams, spec: LatentSpec) -> None:
        schedule.set_shift(params.flow_shift or self._shift)
        super().set_steps(schedule, params, spec)

    def step_constants(self, task: DenoiseState) -> StepConstants:
        positions = []
        for start in (len(seq.tokens) for seq in task.seqs):
            positions += [text_positions(start, 1), grid_positions(start + 1, *task.spec.latent_shape[1:])]
        turns = cos_sin(torch.cat(positions), self._settings.model["rope_theta"], self.stack)
        return StepConstants(turns, upload(task.schedule.timesteps[:, None], self.device), causal=1)

    def embed(self, task: DenoiseState) -> Tensor:
        time = task.constants.family[task.step]
        return torch.cat(
            [self._patches.timestep_emb(time, self.dtype), self._patches.tokens(task.latents.to(self.dtype), time)]
        )

    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        return self._patches.latents(hidden[:, 1:], task.constants.family[task.step], task.spec.latent_shape[1:])

    def decode(self, latents: Tensor) -> Tensor:
        return self._decoder(latents.to(self.dtype))


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    return HunyuanPrompt(checkpoint, placement) if role.produces else HunyuanDenoiser(checkpoint, placement)
