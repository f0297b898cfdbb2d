"""Turns a BAGEL request into sequences: a system prompt, the input images, the prompt, and the thought."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import StartError, invalid, warn
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.images import read_image
from omni_backend.models.bagel.guidance import Guidance, sigmas
from omni_backend.models.bagel.vision import CELL, CHANNELS, VAE_SCALE
from omni_backend.runners.autoregressive import TextGenerator
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.prefill import Prompt, image_digest, image_pixels, text_params

# The model was trained with these two. They are from inferencer.py in ByteDance-Seed/Bagel (Apache 2.0).
THINK_TO_ANSWER = (
    "You should first think about the reasoning process in the mind and then provide the user with the answer. \n"
    "The reasoning process is enclosed within <think> </think> tags, i.e. <think> reasoning process here </think> "
    "answer here"
)
THINK_TO_DRAW = (
    "You should first think about the planning process in the mind and then generate the image. \n"
    "The planning process is enclosed within <think> </think> tags, i.e. <think> planning process here </think> "
    "image here"
)
HONOURED = (
    "image",
    "img_guidance_scale",
    "max_input_image_size",
    "system_prompt",
    "think",
    "modalities",
    "flow_shift",
    "step_cache_threshold",
)
TEXT_MARKS = ("<|im_start|>", "<|im_end|>")
IMAGE_MARKS = ("<|vision_start|>", "<|vision_end|>")
# Each is one less than the reference's limit, which counts the mark before the text.
THOUGHT_TOKENS = 1023
ANSWER_TOKENS = 511
MIN_VISION_SIDE = 224
MAX_PIXELS = 1344**2


class Marks(NamedTuple):
    """Holds the tokens that stand before and after each part of a prompt."""

    text: tuple[int, int]
    image: tuple[int, int]


def load_tokenizer_and_marks(checkpoint: Checkpoint) -> tuple[PreTrainedTokenizerFast, Marks]:
    file = checkpoint.folder / "tokenizer.json"
    if not file.is_file():
        raise StartError(f"model: {checkpoint.folder} has no tokenizer.json")
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file))
    tokens = []
    for mark in (*TEXT_MARKS, *IMAGE_MARKS):
        token = tokenizer.backend_tokenizer.token_to_id(mark)
        if token is None:
            raise StartError(f"model: BAGEL's tokenizer needs the token {mark}")
        tokens.append(token)
    text_start, text_end, image_start, image_end = tokens
    return tokenizer, Marks(text=(text_start, text_end), image=(image_start, image_end))


@dataclass
class InputImage:
    """Holds an input image at the size at which the VAE or the vision encoder gets it."""

    pixels: Tensor  # [3, height, width], in bytes
    cell: int  # pixels along one token's side
    noise: Tensor | None = None  # samples the VAE's latents
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        self.digest = image_digest(self.pixels, self.noise)

    @property
    def is_for_vae(self) -> bool:
        return self.noise is not None

    @property
    def num_patches(self) -> int:
        _, height, width = self.pixels.shape
        return height * width // self.cell**2


@dataclass(frozen=True)
class PromptParts:
    """Holds what a request's sequences are put together from."""

    system: list[int]
    images: list[InputImage]
    text: list[int]
    num_seqs: int  # how many sequences its guidance needs

    def image(self, span: Span) -> InputImage:
        return next(image for image in self.images if image.digest == span.digest)


def fitted(size: tuple[int, int], least: int, most: int, cell: int) -> tuple[int, int]:
    """Scales a size to whole cells.

    The shorter side becomes at least `least`, unless the longer one would then be more than `most`.
    """
    shrinking = min(most / max(size), 1)
    size = _scaled(size, max(shrinking, least / min(size)), cell)
    pixels = size[0] * size[1]
    if pixels > MAX_PIXELS:
        size = _scaled(size, MAX_PIXELS / pixels, cell)
    if max(size) > most:
        size = _scaled(size, most / max(size), cell)
    return size


def _scaled(size: tuple[int, int], scale: float, cell: int) -> tuple[int, int]:
    width, height = (max(round(round(side * scale) / cell), 1) * cell for side in size)
    return width, height


class Templates:
    def __init__(
        self, text_generator: TextGenerator, marks: Marks, *, max_side: int, max_vision_side: int, vision_cell: int
    ) -> None:
        """The sizes are in pixels. `max_side` is that of the VAE's images, and the others are the vision encoder's."""
        self._text_generator = text_generator
        self._marks = marks
        self._max_side = max_side
        self._max_vision_side = max_vision_side
        self._vision_cell = vision_cell

    def first_prompt(self, query: Query) -> Prompt:
        params = honour_only(query, *HONOURED)
        with_images = bool(query.images)
        self._check(params, with_images)
        num_seqs = Guidance.of(params, edits=with_images).num_seqs
        system_prompt = params.system_prompt
        if system_prompt is None and params.think:
            system_prompt = THINK_TO_ANSWER if params.answers else THINK_TO_DRAW
        images, (width, height) = self._read_images(query, params)
        parts = PromptParts(
            system=self._marked_text(system_prompt) if system_prompt else [],
            images=images,
            text=self._marked_text(self._text_generator.control_tokens.escape(query.prompt)),
            num_seqs=num_seqs,
        )
        facts = {
            "height": params.height or height,
            "width": params.width or width,
            "input_noise_values": sum(image.noise.numel() for image in images if image.noise is not None),
        }
        if not params.writes:
            return Prompt(self._guidance_seqs(parts, [], params), parts, facts)
        text_start, text_end = self._marks.text
        seq = self._seq(parts.system, images, [*parts.text, text_start], params)
        max_tokens = ANSWER_TOKENS if params.answers else THOUGHT_TOKENS
        sampling = text_params(params, max_tokens=max_tokens, temperature=0.0)
        return Prompt((seq,), parts, facts, sampling, stop_tokens=(text_end,))

    def prompt_with_thought(self, params: ImageParams, prompt: Prompt, generated: Sequence[int]) -> Prompt:
        """The reference decodes the thought and tokenizes it again, so its tokens may differ from `generated`."""
        tokenizer = self._text_generator.tokenizer.backend_tokenizer
        thought = tokenizer.decode(list(generated), skip_special_tokens=False)
        for mark in TEXT_MARKS:
            thought, _, _ = thought.partition(mark)
        seqs = self._guidance_seqs(prompt.family, self._marked_text(thought), params)
        return Prompt(seqs, prompt.family, prompt.facts)

    def _check(self, params: ImageParams, with_images: bool) -> None:
        for name in ("height", "width", "max_input_image_size"):
            side = getattr(params, name)
            if side and (side % CELL or side > self._max_side):
                raise invalid(name, f"must be a multiple of {CELL} and at most {self._max_side}, not {side}")
        if params.max_input_image_size and not with_images:
            warn("max_input_image_size", "has no effect without an input image")
        sigmas(params)  # refuses a bad flow_shift before any work is done

    def _read_images(self, query: Query, params: ImageParams) -> tuple[list[InputImage], tuple[int, int]]:
        """Returns the input images, and the output's default size, which is that of the last of them."""
        side = params.max_input_image_size or self._max_side
        resize_for_vae = partial(_resized, least=side // 2, most=side, cell=CELL)
        generator = torch.Generator().manual_seed(query.seed)
        images = []
        size = (self._max_side, self._max_side)
        for index, file in enumerate(query.images):
            image = read_image(index, file, resize_for_vae)
            size = image.size
            if not params.answers:
                pixels = image_pixels(resize_for_vae(image))  # as in the reference, which can change a narrow image
                _, height, width = pixels.shape
                noise = torch.randn(CHANNELS, height // VAE_SCALE, width // VAE_SCALE, generator=generator)
                images.append(InputImage(pixels, CELL, noise))
            for_vision = _resized(image, MIN_VISION_SIDE, self._max_vision_side, self._vision_cell)
            images.append(InputImage(image_pixels(for_vision), self._vision_cell))
        return images, size

    def _marked_text(self, text: str) -> list[int]:
        start, end = self._marks.text
        return [start, *self._text_generator.encode(text, add_special_tokens=False), end]

    def _guidance_seqs(self, parts: PromptParts, thought: list[int], params: ImageParams) -> tuple[SequenceSpec, ...]:
        everything = self._seq(parts.system, parts.images, parts.text + thought, params)
        without_text = self._seq(parts.system, parts.images, [], params)
        without_images = self._seq(parts.system, [], parts.text, params)
        return (everything, without_text, without_images)[: parts.num_seqs]

    def _seq(self, system: list[int], images: list[InputImage], text: list[int], params: ImageParams) -> SequenceSpec:
        start, end = self._marks.image
        tokens = list(system)
        spans = []
        for image in images:
            first = len(tokens)
            placeholders = [start] * image.num_patches
            tokens += [start, *placeholders, end]
            spans.append(Span(first, len(tokens), image.digest))  # the marks attend both ways too
        return SequenceSpec(tuple(tokens + text), tuple(spans), params.cache_salt)


def _resized(image: Image.Image, least: int, most: int, cell: int) -> Image.Image:
    return image.resize(fitted(image.size, least, most, cell), Image.Resampling.BICUBIC)
