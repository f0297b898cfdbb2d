"""HunyuanImage-3's prompt stage and denoising stage.

The prompt stage may generate twice: first its reasoning, and then one token that chooses the image's aspect ratio.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from msgspec import structs
from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid, too_long
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.loading.adapters import peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.media.images import read_image
from omni_backend.messages import Add
from omni_backend.models.hunyuan_image3.model import ADAPTABLE, HunyuanImageModel, HunyuanTextModel
from omni_backend.models.hunyuan_image3.prompt import TIME_DIGEST, SequencePair, Template
from omni_backend.models.hunyuan_image3.rope import grid_positions, text_positions
from omni_backend.models.hunyuan_image3.settings import SQUARE_RATIO, Settings
from omni_backend.models.hunyuan_image3.vision import ImageProcessor, ReferenceImage
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.autoregressive import TextGenerator
from omni_backend.runners.base import Runner, RunnerSpec
from omni_backend.runners.diffusion import DenoiseState, LatentSpec, honour_only
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.paged_diffusion import PagedDiffusionRunner, StepConstants, denoiser_spec
from omni_backend.runners.prefill import PrefillRunner, Prompt, TokenLayout, spans_in, text_params, token_indices
from omni_backend.scheduler.output import ScheduledSequence

SUPPORTED_PARAMS = ("image", "system_prompt", "think", "recaption", "flow_shift", "step_cache_threshold")
MAX_SEQS = 2  # A request has a conditional and an unconditional sequence.
MAX_REASONING_TOKENS = 8192
PREFILL_BATCHED_TOKENS = 6144  # A reference image has up to 5121 tokens.
WORKSPACE_BYTES = 10 << 30  # The VAE needs this much because it processes an image as a video of four frames.


@dataclass(frozen=True)
class PromptInputs:
    params: ImageParams
    seqs: SequencePair  # These hold everything before the tokens that open the generated image.
    images: dict[bytes, ReferenceImage]  # The key is the digest of the image's span.


class HunyuanPrompt(PrefillRunner):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        self._settings = Settings(checkpoint)
        vocab_size = self._settings.model["vocab_size"]
        self.text_generator = TextGenerator(PreTrainedTokenizerFast.from_pretrained(checkpoint.folder), vocab_size)
        self._template = Template(checkpoint.folder, self._settings, self.text_generator)
        self._image_processor = ImageProcessor(self._settings)
        weights = open_weights(checkpoint, placement)
        self._model = HunyuanTextModel(self._settings, weights, placement)
        self.spec = RunnerSpec.paged(
            ModelRunner(self._model, peft_adapters(checkpoint, weights, ADAPTABLE)),
            max_model_len=self._settings.model["max_position_embeddings"],
            vocab_size=vocab_size,
            max_seqs=MAX_SEQS,
            max_num_batched_tokens=PREFILL_BATCHED_TOKENS,
            workspace_bytes=WORKSPACE_BYTES,
        )

    def first_prompt(self, add: Add) -> Prompt:
        params = honour_only(add.query, *SUPPORTED_PARAMS)
        ratio = self._settings.requested_ratio(params)
        self._settings.guidance_scale(params)  # This rejects an invalid scale before any text is generated.
        images = self._read_images(add.query)
        seqs = self._template.question(add.query.prompt, params, images)
        digests = [span.digest for span in seqs.spans if span.digest != TIME_DIGEST]
        inputs = PromptInputs(params, seqs, dict(zip(digests, images, strict=True)))
        length = len(self._template.with_image_opening(seqs, SQUARE_RATIO).conditional)
        if params.writes:
            length += 1  # the tag that opens the reasoning
        room = self.max_model_len - length
        if room < (1 if params.writes else 0):
            cause = f"has {length} tokens, and max_model_len is {self.max_model_len}"
            raise too_long("text_input", cause, self.max_model_len)
        if params.writes:
            return self._reasoning_prompt(inputs, room)
        return self._image_prompt(inputs, ratio)

    def next_prompt(self, add: Add, prompt: Prompt, generated: Sequence[int]) -> Prompt:
        inputs: PromptInputs = prompt.family
        if prompt.silent:  # Only the prompt that asks for the aspect ratio hides its output from the client.
            return self._image_prompt(inputs, self._template.ratio_of(generated[-1]))
        opening_tag = prompt.seqs[0].tokens[-1]
        seqs = self._template.with_reasoning(inputs.seqs, [opening_tag, *generated])
        return self._image_prompt(replace(inputs, seqs=seqs), self._settings.requested_ratio(inputs.params))

    def embed(self, tokens: Tensor) -> Tensor:
        return self._model.wte(tokens)

    def token_layout(self, prompt: Prompt, scheduled: ScheduledSequence) -> TokenLayout:
        inputs: PromptInputs = prompt.family
        positions = text_positions(token_indices(scheduled))
        for part in spans_in(scheduled, prompt.seqs[scheduled.index]):
            if part.span.digest != TIME_DIGEST:
                image = inputs.images[part.span.digest]
                positions[part.tokens] = image.positions(part.span.start)[part.cached :]
        return TokenLayout(self._model.cos_sin(positions))

    def decode_cos_sin(self, seqs: Sequence[SequenceSpec], indices: Sequence[int]) -> Tensor:
        return self._model.cos_sin(text_positions(torch.tensor(indices)))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return self._model.compute_logits(hidden)

    def encode(self, prompt: Prompt, span: Span) -> Tensor:
        if span.digest == TIME_DIGEST:
            return self._model.patches.time_token(self._zero_timestep())
        inputs: PromptInputs = prompt.family
        return self._embed_image(inputs.images[span.digest])

    def encode_largest(self, tokens: int) -> None:
        resized = self._image_processor.resize(Image.new("RGB", (64, 64)))  # any square is scaled to the largest size
        self._embed_image(self._image_processor.with_noise(resized, torch.Generator()))

    def _read_images(self, query: Query) -> list[ReferenceImage]:
        generator = torch.Generator().manual_seed(query.seed)
        images = []
        for index, file in enumerate(query.images):
            resized = read_image(index, file, self._image_processor.resize)
            images.append(self._image_processor.with_noise(resized, generator))
        return images

    def _embed_image(self, image: ReferenceImage) -> Tensor:
        model = self._model
        latents = model.vision.encode_latents(image, model.placement)
        latent_tokens = model.patches.to_tokens(latents, self._zero_timestep())
        separator = model.wte.weight[self._template.token_ids["joint_img_sep"], None]
        patch_tokens = model.vision.encode_patches(image, model.placement)
        return torch.cat([latent_tokens, separator, patch_tokens])

    def _zero_timestep(self) -> Tensor:
        """Returns the timestep of a reference image, which has no noise."""
        return torch.zeros(1, device=self._model.placement.device)

    def _reasoning_prompt(self, inputs: PromptInputs, room: int) -> Prompt:
        params = inputs.params
        if (params.max_tokens or 0) > room:
            raise invalid("max_tokens", f"can be at most {room} with this prompt and max_model_len")
        sampling = text_params(params, max_tokens=min(MAX_REASONING_TOKENS, room), **self._settings.sampling_defaults)
        opening_tag = self._template.token_ids["think" if params.think else "recaption"]
        conditional, _ = inputs.seqs.extended([opening_tag]).specs(params.cache_salt)
        return Prompt((conditional,), inputs, sampling=sampling, stop_tokens=self._template.stop_tokens)

    def _image_prompt(self, inputs: PromptInputs, ratio: int | None) -> Prompt:
        """Returns the prompt whose KV pages go to the denoising stage.

        If `ratio` is None, it instead returns a prompt from which the model generates the aspect ratio's token.
        """
        params = inputs.params
        conditional, unconditional = self._template.with_image_opening(inputs.seqs, ratio).specs(params.cache_salt)
        if ratio is None:
            sampling = text_params(params, **self._settings.sampling_defaults)
            one_token = structs.replace(sampling, max_tokens=1, logprobs=None)
            return Prompt((conditional,), inputs, sampling=one_token, silent=True)
        is_guided = self._settings.guidance_scale(params) > 1
        seqs = (conditional, unconditional) if is_guided else (conditional,)
        return Prompt(seqs, inputs, facts={"ratio": ratio})


class HunyuanDenoiser(PagedDiffusionRunner):
    def __init__(self, checkpoint: Checkpoint, placement: Placement) -> None:
        super().__init__(FlowMatchEulerDiscreteScheduler(), placement)
        self._settings = Settings(checkpoint)
        self._default_steps = self._settings.generation["diff_infer_steps"]
        self._default_flow_shift = self._settings.generation["flow_shift"]
        weights = open_weights(checkpoint, placement)
        self._model = HunyuanImageModel(self._settings, weights, placement)
        self.cell = self._settings.cell
        self.max_side = self._settings.side
        self.spec = denoiser_spec(
            ModelRunner(self._model, peft_adapters(checkpoint, weights, ADAPTABLE)),
            max_model_len=self._settings.model["max_position_embeddings"],
            max_seqs=MAX_SEQS,
            workspace_bytes=WORKSPACE_BYTES,
        )

    def latent_spec(self, add: Add) -> LatentSpec:
        params = honour_only(add.query, *SUPPORTED_PARAMS)
        height, width = self._settings.grid(add.facts.get("ratio", SQUARE_RATIO))
        guidance = self._settings.guidance_scale(params)
        return LatentSpec(
            latent_shape=(self._settings.vae["latent_channels"], height, width),
            tokens=1 + height * width,  # the first is the time token
            steps=params.num_inference_steps or self._default_steps,
            weights=(guidance, 1 - guidance) if len(add.seqs) > 1 else (1.0,),
        )

    def noise(self, add: Add, spec: LatentSpec) -> Tensor:
        """Samples the noise in bfloat16, as the reference implementation does."""
        generator = torch.Generator().manual_seed(add.query.seed)
        all_images = torch.randn((add.query.params.n, *spec.latent_shape), generator=generator, dtype=torch.bfloat16)
        return all_images[add.index].float()

    def set_steps(self, schedule: Any, params: ImageParams, spec: LatentSpec) -> None:
        schedule.set_shift(params.flow_shift or self._default_flow_shift)
        super().set_steps(schedule, params, spec)

    def step_constants(self, task: DenoiseState) -> StepConstants:
        _, height, width = task.spec.latent_shape
        positions = []
        for seq in task.seqs:
            time_index = len(seq.tokens)
            positions.append(text_positions(torch.tensor([time_index])))
            positions.append(grid_positions(time_index + 1, height, width))
        times = upload(task.schedule.timesteps[:, None], self.device)
        # The time token comes first, and does not attend to the image.
        return StepConstants(self._model.cos_sin(torch.cat(positions)), times, causal=1)

    def embed(self, task: DenoiseState) -> Tensor:
        time = task.constants.family[task.step]
        patches = self._model.patches
        return torch.cat([patches.time_token(time), patches.to_tokens(task.latents.to(self.dtype), time)])

    def predict(self, task: DenoiseState, hidden: Tensor) -> Tensor:
        time = task.constants.family[task.step]
        return self._model.patches.to_latents(hidden[:, 1:], time, grid=task.spec.latent_shape[1:])

    def decode(self, latents: Tensor) -> Tensor:
        return self._model.vae_decoder(latents.to(self.dtype))


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> Runner[Any]:
    return HunyuanPrompt(checkpoint, placement) if role.produces else HunyuanDenoiser(checkpoint, placement)
