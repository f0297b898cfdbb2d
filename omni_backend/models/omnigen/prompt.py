"""Turns an OmniGen request into sequences, exactly as diffusers' pipeline does."""

import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from diffusers.pipelines.omnigen.processor_omnigen import OmniGenMultiModalProcessor, crop_image
from PIL import Image
from torch import Tensor

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.media.images import read_image
from omni_backend.messages import Add
from omni_backend.runners.diffusion import LatentSpec, honour_only
from omni_backend.runners.prefill import image_digest, image_pixels
from omni_backend.text.control_tokens import ControlTokens

VAE_SCALE = 8
PATCH = 2
CELL = VAE_SCALE * PATCH  # pixels along one token's side
SIDE = 1024
STEPS = 50
GUIDANCE = 2.5
IMAGE_GUIDANCE = 1.6
MAX_INPUT_SIDE = 1024
PLACEHOLDER = r"<img><\|image_\d+\|></img>"
MAX_PLACEHOLDERS = 16
NEGATIVE_PROMPT: str = inspect.signature(OmniGenMultiModalProcessor.__call__).parameters["negative_prompt"].default
LONG_ROPE = 1  # the `variant` of a sequence that takes RoPE's long frequencies


@dataclass(frozen=True)
class InputImage:
    pixels: Tensor  # [3, height, width], in bytes
    noise: Tensor  # samples its latents


def latent_spec_of(query: Query, config: Any, with_images: bool) -> LatentSpec:
    params = honour_only(
        query, "image", "img_guidance_scale", "max_input_image_size", "negative_prompt", "step_cache_threshold"
    )
    height = params.height or SIDE
    width = params.width or SIDE
    largest = config.pos_embed_max_size * CELL
    for field, side in (("height", height), ("width", width)):
        if side % CELL or side > largest:
            raise invalid(field, f"must be a multiple of {CELL} and at most {largest}, not {side}")
    for field, value in (
        ("img_guidance_scale", params.img_guidance_scale),
        ("max_input_image_size", params.max_input_image_size),
    ):
        if value is not None and not with_images:
            warn(field, "has no effect without an input image")
    text_scale = GUIDANCE if params.guidance_scale is None else params.guidance_scale
    image_scale = IMAGE_GUIDANCE if params.img_guidance_scale is None else params.img_guidance_scale
    weights: tuple[float, ...] = (text_scale, 1 - text_scale)  # of the prompt and the negative prompt
    if with_images:  # a third sequence has the images without the prompt
        weights = (text_scale, 1 - image_scale, image_scale - text_scale)
    return LatentSpec(
        latent_shape=(config.in_channels, height // VAE_SCALE, width // VAE_SCALE),
        tokens=1 + height * width // CELL**2,  # the time token comes first
        steps=params.num_inference_steps or STEPS,
        weights=weights,
    )


class Templates(OmniGenMultiModalProcessor):
    def __init__(self, tokenizer: Any, config: Any) -> None:
        # The base class's constructor is not called, since it needs torchvision.
        self.text_tokenizer = partial(tokenizer, verbose=False)
        self._control_tokens = ControlTokens(tokenizer)
        self._config = config

    def seqs(self, add: Add) -> tuple[tuple[SequenceSpec, ...], dict[bytes, InputImage]]:
        """Returns the request's sequences, and the image behind each span's digest."""
        query = add.query
        params = query.params
        assert isinstance(params, ImageParams)
        spec = latent_spec_of(query, self._config, with_images=bool(query.images))
        prompts = self._tokenized_prompts(query, params)
        lengths = [len(prompt["input_ids"]) for prompt in prompts]
        # diffusers chooses the RoPE of all sequences by the longest.
        is_long = max(lengths) + spec.tokens > self._config.original_max_position_embeddings
        generator = torch.Generator().manual_seed(query.seed)
        seqs = []
        images_by_digest = {}
        for prompt in prompts:
            tokens = tuple(prompt["input_ids"])
            if max(tokens) >= self._config.vocab_size:
                raise invalid("text_input", "has a token that the tokenizer knows and the model does not")
            # diffusers samples the input images' latents sequence by sequence, and within that for each of `n`.
            samples = [self._with_noise(prompt["pixel_values"] or (), generator) for _ in range(params.n)]
            spans = []
            for image, (start, end) in zip(samples[add.index], prompt["image_sizes"] or (), strict=True):
                digest = image_digest(image.pixels, image.noise)
                spans.append(Span(start, end, digest))
                images_by_digest[digest] = image
            # diffusers gives every sequence the first one's left-padded positions, so a longer one starts with
            # several tokens at position 0. A shorter one is only shifted, which makes no difference to RoPE.
            # Here it starts at 0, so that its pages are the same whatever the prompt.
            seq = SequenceSpec(
                tokens,
                spans=tuple(spans),
                salt=params.cache_salt,
                first_position=min(lengths[0] - len(tokens), 0),
                variant=LONG_ROPE if is_long else 0,
            )
            seqs.append(seq)
        return tuple(seqs), images_by_digest

    def _tokenized_prompts(self, query: Query, params: ImageParams) -> list[dict[str, Any]]:
        """Returns diffusers' inputs for the prompt, the negative prompt, and the input images alone, if any."""
        text = self._control_tokens.escape_except(query.prompt, PLACEHOLDER)
        only_images = " ".join(_placeholder(number) for number in range(1, len(query.images) + 1))
        if params.place_images and only_images and "<|image_" not in text:
            text = f"{only_images} {text}"
        _check_placeholders(text, len(query.images))
        images = [
            read_image(index, file, partial(self._pixels, f"image[{index}]", params))
            for index, file in enumerate(query.images)
        ]
        negative = NEGATIVE_PROMPT if params.negative_prompt is None else params.negative_prompt
        prompts = [
            self.process_multi_modal_prompt(text, images),
            self.process_multi_modal_prompt(self._control_tokens.escape(negative), None),
        ]
        if images:
            prompts.append(self.process_multi_modal_prompt(only_images, images))
        return prompts

    def _with_noise(self, images: Sequence[Tensor], generator: torch.Generator) -> list[InputImage]:
        with_noise = []
        for pixels in images:
            _, height, width = pixels.shape
            noise = torch.randn(self._config.in_channels, height // VAE_SCALE, width // VAE_SCALE, generator=generator)
            with_noise.append(InputImage(pixels, noise))
        return with_noise

    def _pixels(self, field: str, params: ImageParams, image: Image.Image) -> Tensor:
        side = params.max_input_image_size or MAX_INPUT_SIDE
        if min(image.size) * side < max(image.size):
            raise invalid(field, f"is too narrow to be scaled to a max_input_image_size of {side}")
        image = crop_image(image, side)
        if max(image.size) > self._config.pos_embed_max_size * CELL:
            raise invalid(field, "is larger than this model's position embedding; lower max_input_image_size")
        return image_pixels(image)


def _placeholder(number: int) -> str:
    return f"<img><|image_{number}|></img>"


def _check_placeholders(prompt: str, num_images: int) -> None:
    named = re.findall(r"<\|image_(\d+)\|>", prompt)
    if len(named) > MAX_PLACEHOLDERS:
        raise invalid("text_input", f"has {len(named)} image placeholders, and the limit is {MAX_PLACEHOLDERS}")
    numbers = range(1, num_images + 1)
    for number in numbers:
        if _placeholder(number) not in prompt:
            raise invalid("text_input", f"must place image {number} with {_placeholder(number)}")
    if set(named) - set(map(str, numbers)):
        raise invalid("text_input", f"has a placeholder for an image that is not among the {num_images} given")
