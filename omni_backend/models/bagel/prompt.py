"""Turns a BAGEL request into rows: a system prompt, the input images, the prompt, and the thought."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, warn
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.media.images import read_image
from omni_backend.models.bagel.backbone import MARKS, Backbone
from omni_backend.models.bagel.guidance import Guidance, sigmas
from omni_backend.models.bagel.vision import CELL, CHANNELS, VAE_SCALE
from omni_backend.runners.autoregressive import TextGenerator
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.prefill import Prompt, text_params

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
    *("image", "img_guidance_scale", "max_input_image_size", "system_prompt", "think", "modalities"),
    *("flow_shift", "step_cache_threshold"),
)
# Each is one less than the reference's limit, which counts the mark before the text.
THOUGHT_TOKENS = 1023
ANSWER_TOKENS = 511
MIN_VIT_SIDE = 224
MAX_PIXELS = 1344**2


@dataclass
class InputImage:
    """As the VAE or the vision tower gets it."""

    pixels: Tensor  # [3, height, width], in bytes
    cell: int  # pixels along one token's side
    noise: Tensor | None = None  # samples the VAE's latents
    digest: bytes = field(init=False)

    def __post_init__(self) -> None:
        noise = b"" if self.noise is None else self.noise.numpy().tobytes()
        self.digest = hashlib.sha256(repr(self.pixels.shape).encode() + self.pixels.numpy().tobytes() + noise).digest()


@dataclass(frozen=True)
class Parts:
    system: list[int]
    images: list[InputImage]
    prompt: list[int]
    seqs: int  # that guidance needs

    def image(self, span: Span) -> InputImage:
        return next(image for image in self.images if image.digest == span.digest)


def fitted(size: tuple[int, int], least: int, most: int, cell: int) -> tuple[int, int]:
    """In whole cells. The shorter side is at least `least`, unless the longer one would then be more than `most`."""

    def scaled(scale: float) -> tuple[int, int]:
        width, height = (max(round(round(side * scale) / cell), 1) * cell for side in size)
        return width, height

    size = scaled(max(min(most / max(size), 1), least / min(size)))
    if size[0] * size[1] > MAX_PIXELS:
        size = scaled(MAX_PIXELS / (size[0] * size[1]))
    return scaled(most / max(size)) if max(size) > most else size


class Templates:
    def __init__(
        self, backbone: Backbone, text_generator: TextGenerator, cells: int, vit_cells: int, vit_cell: int
    ) -> None:
        self._text_marks = backbone.text_marks
        self._image_marks = backbone.image_marks
        self._text_generator = text_generator
        self._side = cells * CELL
        self._vit_sizes = (MIN_VIT_SIDE, vit_cells * vit_cell, vit_cell)

    def first(self, query: Query) -> Prompt:
        params = honour_only(query, *HONOURED)
        self._check(params, bool(query.images))
        seqs = Guidance.of(params, bool(query.images)).seqs
        system = params.system_prompt
        if system is None and params.think:
            system = THINK_TO_ANSWER if params.answers else THINK_TO_DRAW
        images, (width, height) = self._images(query, params)
        prompt = self._text_generator.control_tokens.escape(query.prompt)
        parts = Parts(self._text(system) if system else [], images, self._text(prompt), seqs)
        drawn = sum(image.noise.numel() for image in images if image.noise is not None)
        facts = {"height": params.height or height, "width": params.width or width, "drawn": drawn}
        if not params.writes:
            return Prompt(self._seqs(parts, [], params), parts, facts)
        seq = self._seq(parts.system, images, parts.prompt + self._text_marks[:1], params)
        writes = text_params(params, max_tokens=ANSWER_TOKENS if params.answers else THOUGHT_TOKENS, temperature=0.0)
        return Prompt((seq,), parts, facts, writes, ends=self._text_marks[1:])

    def then(self, params: ImageParams, prompt: Prompt, written: Sequence[int]) -> Prompt:
        """The thought is read as text, so its tokens may not be those that were written."""
        thought = self._text_generator.tokenizer.backend_tokenizer.decode(list(written), skip_special_tokens=False)
        for mark in MARKS[:2]:
            thought = thought.partition(mark)[0]
        return Prompt(self._seqs(prompt.family, self._text(thought), params), prompt.family, prompt.facts)

    def _check(self, params: ImageParams, with_images: bool) -> None:
        for name in ("height", "width", "max_input_image_size"):
            if (side := getattr(params, name)) and (side % CELL or side > self._side):
                raise invalid(name, f"must be a multiple of {CELL} and at most {self._side}, not {side}")
        if params.max_input_image_size and not with_images:
            warn("max_input_image_size", "has no effect without an input image")
        sigmas(params)

    def _images(self, query: Query, params: ImageParams) -> tuple[list[InputImage], tuple[int, int]]:
        """With the size of the image to draw, which is that of the last."""
        side = params.max_input_image_size or self._side
        images = []
        size = (self._side, self._side)
        sizes = (side // 2, side, CELL)
        generator = torch.Generator().manual_seed(query.seed)
        for index, file in enumerate(query.images):
            image = read_image(index, file, lambda image: _resized(image, *sizes))
            size = image.size
            if not params.answers:
                pixels = _pixels(_resized(image, *sizes))  # once more, which can change a narrow one
                noise = torch.randn(CHANNELS, *(each // VAE_SCALE for each in pixels.shape[1:]), generator=generator)
                images.append(InputImage(pixels, CELL, noise))
            images.append(InputImage(_pixels(_resized(image, *self._vit_sizes)), self._vit_sizes[2]))
        return images, size

    def _text(self, text: str) -> list[int]:
        start, end = self._text_marks
        return [start, *self._text_generator.encode(text, add_special_tokens=False), end]

    def _seqs(self, parts: Parts, thought: list[int], params: ImageParams) -> tuple[SequenceSpec, ...]:
        seqs = [(parts.images, parts.prompt + thought), (parts.images, []), ([], parts.prompt)]
        return tuple(self._seq(parts.system, images, text, params) for images, text in seqs[: parts.seqs])

    def _seq(self, system: list[int], images: list[InputImage], text: list[int], params: ImageParams) -> SequenceSpec:
        tokens = list(system)
        spans = []
        (start, end) = self._image_marks
        for image in images:  # its marks attend both ways too
            count = image.pixels[0].numel() // image.cell**2
            spans.append(Span(len(tokens), len(tokens) + count + 2, image.digest))
            tokens += [start] * (1 + count) + [end]
        return SequenceSpec(tuple(tokens + text), tuple(spans), params.cache_salt)


def _resized(image: Image.Image, least: int, most: int, cell: int) -> Image.Image:
    return image.resize(fitted(image.size, least, most, cell), Image.Resampling.BICUBIC)


def _pixels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()
