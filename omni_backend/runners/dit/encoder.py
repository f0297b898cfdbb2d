"""Turns a request into the tensors that its denoiser takes. The text goes through diffusers' own `encode_prompt`."""

import copy
import hashlib
import inspect
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import accelerate
import numpy as np
import torch
from msgspec import structs
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.parts import load_part, load_pruned
from omni_backend.media.images import edit_size, read_image, read_mask, with_hole_as_mask
from omni_backend.messages import Add
from omni_backend.ops.device import Placement
from omni_backend.runners.adapter_manager import Adapter
from omni_backend.runners.diffusion import TokenCounts
from omni_backend.runners.dit.plan import (
    DEFAULT_SIZE,
    Guidance,
    InputImages,
    Plan,
    Size,
    check_image_count,
    output_size,
    resized,
)
from omni_backend.runners.dit.prompt_cache import PromptCache
from omni_backend.runners.dit.state import DiffusionParams, Inputs
from omni_backend.runners.model_cards import model_card
from omni_backend.runners.vae import Vae
from omni_backend.text.control_tokens import ControlTokens

# The optional parameters that most of these families take.
HONOURED = ("image", "mask", "strength", "negative_prompt", "step_cache_threshold", "lora_scale")
LONG_PROMPT_CHARACTERS = 16_384  # a prompt of this length usually has far more tokens than a text encoder reads


class Encoder(ABC):
    """The base class of a family's text encoders and image preprocessing.

    A request is handled in two parts. `plan` validates it and works out its sizes, without running a model, and any
    thread may call it. `encode` runs the text encoders and the VAE's encoder, and only one thread at a time may call
    it.
    """

    processor_names: tuple[str, ...] = ("tokenizer",)  # the pipeline's parts that have no weights
    model_names: tuple[str, ...] = ("text_encoder",)
    main_tokenizer = "tokenizer"  # the tokenizer whose count decides where a prompt is truncated
    max_text = 512  # the most tokens of a prompt that the model reads, which is diffusers' max_sequence_length
    default_steps = 50
    patch = 2  # the patch size: the latents along one side of a token
    mask_interpolation = "nearest"
    takes_mask = True
    # If True, control tokens in the prompt are escaped, so that they cannot start a chat turn.
    has_chat_template = False

    def __init__(self, checkpoint: Checkpoint, placement: Placement, vae: Vae, caches: bool) -> None:
        self.index = checkpoint.read_json("model_index.json")
        self.vae = vae
        self.device = placement.device
        self.dtype = placement.dtype
        self.cell = vae.scale * self.patch  # pixels along a token's side
        self.card = model_card(checkpoint)
        self.max_text = self.card.max_sequence_length or self.max_text
        self.default_steps = self.card.num_inference_steps or self.default_steps
        self.processors: dict[str, Any] = {}
        self.configure(checkpoint)

        self.models = {name: self._load_model(checkpoint, name, placement) for name in self.model_names}
        self.weight_bytes = weight_bytes(*self.models.values())
        self._layers = {layer for model in self.models.values() for layer in model.modules()}
        for name in self.processor_names:
            self.processors[name] = load_part(checkpoint, name, placement)
        self.pipeline = self._make_pipeline()

        tokenizer = self.processors[self.main_tokenizer]
        self._control_tokens = ControlTokens(tokenizer) if self.has_chat_template else None
        # Counting tokens needs its own tokenizer, since the pipeline changes its tokenizer's settings in another
        # thread.
        self._tokenizer = copy.deepcopy(tokenizer)
        self.count_tokens("")  # a tokenizer's first call mutates it, so that call is made before threads share it
        self._cache = PromptCache() if caches else None

    # A family overrides the following.

    def configure(self, checkpoint: Checkpoint) -> None:  # noqa: B027
        """Adjusts the class's attributes to the checkpoint, before anything is loaded."""

    def prune(self, model: Any) -> None:
        """Removes unused weights. By default that is the LM head, since only hidden states are needed."""
        if hasattr(model, "lm_head"):
            model.lm_head = nn.Identity()

    @abstractmethod
    def pipeline_class(self) -> Any: ...

    @abstractmethod
    def plan_request(self, add: Add) -> Plan:
        """Checks the request, decodes its images, and returns the result of `make_plan`."""

    @abstractmethod
    def encode_prompt(self, prompt: str, images: Sequence[Image.Image]) -> Inputs:
        """Returns a prompt's embeddings under the key "text", and any other tensors for it, such as "pooled"."""

    def count_tokens(self, prompt: str) -> int:
        """Returns the token count of a prompt that is compared with `max_text`."""
        return self._count(prompt)

    def report_long_prompt(self, field: str, count: int) -> None:
        warn(field, f"has {count} tokens, and this model reads only {self.max_text}")

    def text_tokens(self, prompt_tokens: int, images: InputImages) -> int:
        """Returns the number of text tokens in a sequence. By default the prompt is padded."""
        return self.max_text

    def noise_dtype(self, plan: Plan) -> torch.dtype:
        """Returns the dtype in which diffusers samples the noise. The same seed gives other noise in another dtype."""
        return self.dtype

    # A family calls the following.

    def count_chat_tokens(self, prompt: str, thinking: bool) -> int:
        chat = [{"role": "user", "content": prompt}]
        text = self._tokenizer.apply_chat_template(
            chat, enable_thinking=thinking, add_generation_prompt=True, tokenize=False
        )
        return self._count(text)

    def image_to_image(self, query: Query, strength: float, keeps_size: bool = False) -> tuple[Size, InputImages]:
        """Returns the output size and the source image, for a model whose only use of an image is image-to-image.

        With `keeps_size`, the default output size follows from the source image.
        """
        params = query.params
        assert isinstance(params, ImageParams)
        check_image_count(query, least=0, most=1)
        if not query.images:
            return output_size(params, self.cell), InputImages()

        def as_source(image: Image.Image) -> Image.Image:
            default = edit_size(image, math.prod(DEFAULT_SIZE)) if keeps_size else DEFAULT_SIZE
            return resized(image, output_size(params, self.cell, default))

        source = read_image(0, query.images[0], as_source)
        return source.size, InputImages(source=source, strength=strength)

    def make_plan(
        self, add: Add, size: Size, guidance: Guidance, images: InputImages, frames: int = 0, fps: float | None = None
    ) -> Plan:
        """Builds a request's plan from what the family has chosen. Only a video has `frames` and `fps`."""
        query = add.query
        params = query.params
        assert isinstance(params, ImageParams)
        steps = params.num_inference_steps or self.default_steps
        skipped = _skipped_steps(query, images, steps)
        fields = ("text_input", "negative_prompt")
        prompts_with_counts = [
            self._read_prompt(field, prompt) for field, prompt in zip(fields, guidance.prompts, strict=False)
        ]
        prompts, prompt_tokens = zip(*prompts_with_counts, strict=True)

        width, height = size
        time_axis = ((frames - 1) // self.vae.frame_stride + 1,) if frames else ()
        image_tokens = width * height // self.cell**2
        output_tokens = image_tokens * math.prod(time_axis)
        reference_tokens = sum(image.width * image.height for image in images.references) // self.cell**2
        seq_tokens = output_tokens + reference_tokens + self.text_tokens(max(prompt_tokens), images)
        if images.source_is_reference:
            seq_tokens += output_tokens
        images_at_output_size = len(query.images) - len(images.references)
        token_counts = TokenCounts(
            input_text=prompt_tokens[0],
            input_images=reference_tokens + images_at_output_size * image_tokens,
            output=output_tokens,
        )
        diffusion_params = DiffusionParams(
            latent_shape=(self.vae.channels, *time_axis, height // self.vae.scale, width // self.vae.scale),
            tokens=seq_tokens,
            steps=steps,
            skipped=skipped,
            weights=guidance.weights,
            token_counts=token_counts,
            guidance=guidance.embedded,
            second_scale=guidance.second_scale,
            fps=fps,
        )
        return Plan(
            params=params,
            diffusion_params=diffusion_params,
            prompts=prompts,
            images=images,
            mask=None if query.mask is None else read_mask(query.mask, size),
            seed=(query.seed + add.index) % 2**64,  # each of a request's outputs has the next seed
        )

    # A runner calls the following.

    def plan(self, add: Add) -> Plan:
        """Validates a request, and works out what it will generate.

        If the model takes a mask, a transparent area in the first image serves as one.
        """
        if self.takes_mask:
            add = structs.replace(add, query=with_hole_as_mask(add.query))
        return self.plan_request(add)

    def encode(self, plan: Plan, adapter: Adapter) -> Inputs:
        inputs = {}
        for seq, prompt in enumerate(plan.prompts):
            for name, tensor in self._encode_prompt_cached(prompt, plan, adapter).items():
                inputs[f"{name}.{seq}"] = tensor

        # As in diffusers, one generator samples the source's latents and then the noise.
        generator = torch.Generator().manual_seed(plan.seed)
        images = plan.images
        references = [self.vae.encode(pixels_of(image)) for image in images.references]
        if images.source:
            inputs["source"] = self.vae.encode(pixels_of(images.source), generator if images.samples_source else None)
            if images.source_is_reference:
                references.insert(0, inputs["source"].clone())
        for number, latents in enumerate(references):
            inputs[f"reference.{number}"] = latents
        shape = plan.diffusion_params.latent_shape
        if plan.mask:
            is_white = torch.from_numpy(np.asarray(plan.mask) >= 128).float()
            inputs["mask"] = F.interpolate(is_white[None, None], shape[-2:], mode=self.mask_interpolation)[0]
        inputs["noise"] = torch.randn(shape, generator=generator, dtype=self.noise_dtype(plan)).float()
        return inputs

    def _load_model(self, checkpoint: Checkpoint, name: str, placement: Placement) -> Any:
        if not placement.offloads:
            return load_pruned(checkpoint, name, placement, self.prune)
        host = Placement(torch.device("cpu"), placement.dtype, placement.threads)
        return accelerate.cpu_offload(load_pruned(checkpoint, name, host, self.prune), placement.device)

    def _make_pipeline(self) -> Any:
        """Builds diffusers' pipeline with only the parts that encode a prompt."""
        pipeline_class = self.pipeline_class()
        logging.getLogger(pipeline_class.__module__).setLevel(logging.ERROR)  # it would log truncated prompt text
        parts = self.processors | self.models
        parameters = inspect.signature(pipeline_class).parameters.values()
        required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
        return pipeline_class(**{name: parts.get(name) for name in required})

    def _count(self, text: str) -> int:
        return len(self._tokenizer(text, verbose=False).input_ids)

    def _read_prompt(self, field: str, prompt: str) -> tuple[str, int]:
        """Returns the prompt as it goes to the tokenizer, and its number of tokens."""
        escaped = self._escape(prompt)
        count = self.count_tokens(escaped)
        if count > self.max_text:
            self.report_long_prompt(field, count)
        # `encode` tokenizes the prompt again, within a step. To keep that quick, a very long prompt is cut here, if
        # its start alone has far more tokens than the model reads.
        if len(prompt) > LONG_PROMPT_CHARACTERS:
            start = self._escape(prompt[:LONG_PROMPT_CHARACTERS])
            if self.count_tokens(start) > 2 * self.max_text:
                escaped = start
        return escaped, min(count, self.max_text)

    def _escape(self, prompt: str) -> str:
        return self._control_tokens.escape(prompt) if self._control_tokens else prompt

    def _encode_prompt_cached(self, prompt: str, plan: Plan, adapter: Adapter) -> Inputs:
        key = self._cache_key(prompt, plan, adapter)
        if self._cache and (cached := self._cache.get(key)):
            return cached
        with adapter.applied(plan.params.lora_scale):
            on_device = self.encode_prompt(prompt, plan.images.for_text_encoder)
        encoded = {name: tensor.to("cpu", copy=True) for name, tensor in on_device.items()}
        if self._cache:
            self._cache.add(key, encoded)
        return encoded

    def _cache_key(self, prompt: str, plan: Plan, adapter: Adapter) -> bytes:
        images = plan.images.for_text_encoder
        changes_encoder = not self._layers.isdisjoint(adapter.library_updates)
        adaptation = (adapter.name, plan.params.lora_scale) if changes_encoder else None
        facts = (prompt, plan.params.cache_salt, adaptation, [image.size for image in images])
        digest = hashlib.sha256(ascii(facts).encode())
        for image in images:
            digest.update(image.tobytes())
        return digest.digest()


def pixels_of(image: Image.Image) -> Tensor:
    """Returns [3, height, width], from -1 to 1."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 * 2 - 1


def _skipped_steps(query: Query, images: InputImages, steps: int) -> int:
    """Returns how many of the first denoising steps an image-to-image request skips, according to its strength."""
    assert isinstance(query.params, ImageParams)
    given = query.params.strength
    if given is not None and images.source is None:
        raise invalid("strength", "this model takes it only with a mask" if query.images else "needs an image")
    strength = given or images.strength
    skipped = int(steps - steps * strength)
    if skipped >= steps:
        raise invalid("strength", f"leaves none of the {steps} steps")
    return skipped
