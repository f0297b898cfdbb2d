"""Turns a SenseNova request into sequences, with the defaults of its authors' scripts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from PIL import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from omni_backend.config.params import ImageParams
from omni_backend.config.query import Query
from omni_backend.errors import StartError, invalid, warn
from omni_backend.kv.sequences import SequenceSpec, Span
from omni_backend.media.images import read_image
from omni_backend.runners.autoregressive import TextGenerator
from omni_backend.runners.diffusion import honour_only
from omni_backend.runners.prefill import Prompt, image_digest, image_pixels, text_params

SUPPORTED_PARAMS = (
    "image",
    "img_guidance_scale",
    "max_input_image_size",
    "system_prompt",
    "think",
    "modalities",
    "flow_shift",
    "step_cache_threshold",
)
SIDE = 2048
GUIDANCE = 4.0
IMAGE_GUIDANCE = 1.0
MAX_TOKENS = 1024
# An input image is enlarged to the area of a square with this side.
MIN_SIDE_TO_EDIT = 512
MIN_SIDE_TO_ANSWER = 256

PLACEHOLDER = "<image>"
IMAGE_START = "<img>"
IMAGE_TOKEN = "<IMG_CONTEXT>"
IMAGE_END = "</img>"
TURN_END = "<|im_end|>"
REASONING_END = "</think>"
# What the model was trained with: SYSTEM_MESSAGE_FOR_GEN of OpenSenseNova/SenseNova-U1, under the Apache License 2.0.
SYSTEM_PROMPT = """\
You are an image generation and editing assistant that accurately understands and executes user intent.

You support two modes:

1. Think Mode:
If the task requires reasoning, you MUST start with a <think></think> block. Put all reasoning inside the block using \
plain text. DO NOT include any image tags. Keep it reasonable and directly useful for producing the final image.

2. Non-Think Mode:
If no reasoning is needed, directly produce the final image.

Task Types:

A. Text-to-Image Generation:
- Generate a high-quality image based on the user's description.
- Ensure visual clarity, semantic consistency, and completeness.
- DO NOT introduce elements that contradict or override the user's intent.

B. Image Editing:
- Use the provided image(s) as input or reference for modification or transformation.
- The result can be an edited image or a new image based on the reference(s).
- Preserve all unspecified attributes unless explicitly changed.

General Rules:
- For any visible text in the image, follow the language specified for the rendered text in the user's description, \
not the language of the prompt. If no language is specified, use the user's input language."""


class InputImage(NamedTuple):
    digest: bytes
    pixels: Tensor  # [3, height, width], in bytes
    size: tuple[int, int]  # its width and height before the last resize, which give an edit its shape


@dataclass(frozen=True)
class PromptInputs:
    pixels: Mapping[bytes, Tensor]  # by each span's digest
    guiding_seqs: tuple[SequenceSpec, ...] = ()  # they wait until the reasoning has been generated


class GuidanceWeights(NamedTuple):
    """Holds the weight of each sequence's prediction. A guiding sequence whose weight is zero is left out."""

    prompt: float
    images_alone: float
    empty_prompt: float


def guidance_weights(params: ImageParams, with_images: bool) -> GuidanceWeights:
    text = GUIDANCE if params.guidance_scale is None else params.guidance_scale
    image = IMAGE_GUIDANCE if params.img_guidance_scale is None else params.img_guidance_scale
    if not with_images:
        text = max(text, 1.0)
        image = text
    return GuidanceWeights(prompt=text, images_alone=image - text, empty_prompt=1 - image)


class Templates:
    def __init__(self, text_generator: TextGenerator, cell: int) -> None:
        self._text_generator = text_generator
        self._cell = cell
        added_tokens = text_generator.tokenizer.get_added_vocab()
        for token in (IMAGE_START, IMAGE_TOKEN, IMAGE_END, TURN_END, REASONING_END):
            if token not in added_tokens:
                raise StartError(f"model: SenseNova's tokenizer lacks {token}")
        self._image_token = added_tokens[IMAGE_TOKEN]
        self._turn_end = added_tokens[TURN_END]
        self._reasoning_end = added_tokens[REASONING_END]
        self._after_reasoning = tuple(text_generator.encode(f"\n\n{IMAGE_START}", add_special_tokens=False))

    def first_prompt(self, query: Query, max_model_len: int) -> Prompt:
        params = self._checked_params(query)
        preprocess = partial(self._preprocess, params=params, num_images=len(query.images))
        images = [read_image(index, file, preprocess) for index, file in enumerate(query.images)]
        text = _with_placeholders(self._escaped(query), len(images))
        if params.answers:
            return self._text_prompt(text, images, params)
        prompt = self._image_prompt(text, images, params)
        if params.think:
            return self._reasoning_prompt(prompt, params, max_model_len)
        return prompt

    def after_reasoning(self, prompt: Prompt, generated: Sequence[int]) -> Prompt:
        (seq,) = prompt.seqs
        inputs: PromptInputs = prompt.family
        reasoning = generated[:-1] if generated[-1] == self._turn_end else generated
        seq = SequenceSpec((*seq.tokens, *reasoning, *self._after_reasoning), seq.spans, seq.salt)
        return Prompt((seq, *inputs.guiding_seqs), inputs, prompt.facts)

    def _text_prompt(self, text: str, images: Sequence[InputImage], params: ImageParams) -> Prompt:
        seq = self._seq(_chat(params.system_prompt or "", text), images, params.cache_salt)
        sampling = text_params(params, max_tokens=MAX_TOKENS, temperature=0.0)
        return Prompt((seq,), PromptInputs(_by_digest(images)), sampling=sampling, stop_tokens={self._turn_end})

    def _image_prompt(self, text: str, images: Sequence[InputImage], params: ImageParams) -> Prompt:
        salt = params.cache_salt
        system = SYSTEM_PROMPT if params.system_prompt is None else params.system_prompt
        answer_start = "<think>\n" if params.think else f"<think>\n\n{REASONING_END}\n\n{IMAGE_START}"
        seq = self._seq(_chat(system, text) + answer_start, images, salt)
        weights = guidance_weights(params, with_images=bool(images))
        guiding_seqs = []
        if weights.images_alone:
            guiding_seqs.append(self._seq(_chat("", PLACEHOLDER * len(images)) + IMAGE_START, images, salt))
        if weights.empty_prompt:
            guiding_seqs.append(self._seq(_chat("", "") + IMAGE_START, [], salt))
        width, height = self._fit(images[0].size, SIDE**2, SIDE**2) if images else (SIDE, SIDE)
        inputs = PromptInputs(_by_digest(images), tuple(guiding_seqs))
        return Prompt((seq, *guiding_seqs), inputs, facts={"height": height, "width": width})

    def _reasoning_prompt(self, prompt: Prompt, params: ImageParams, max_model_len: int) -> Prompt:
        seq = prompt.seqs[0]
        room = max_model_len - len(seq.tokens) - len(self._after_reasoning)
        if room < (params.max_tokens or 1):
            field = "max_tokens" if room > 0 else "text_input"
            raise invalid(field, f"max_model_len is {max_model_len}, which leaves {max(room, 0)} tokens for reasoning")
        sampling = text_params(params, max_tokens=min(MAX_TOKENS, room), temperature=0.0)
        return replace(prompt, seqs=(seq,), sampling=sampling, stop_tokens={self._turn_end, self._reasoning_end})

    def _checked_params(self, query: Query) -> ImageParams:
        params = honour_only(query, *SUPPORTED_PARAMS)
        for field in ("height", "width"):
            side = getattr(params, field)
            if side and side % self._cell:
                raise invalid(field, f"must be a multiple of {self._cell}, not {side}")
        for field in ("img_guidance_scale", "max_input_image_size"):
            if getattr(params, field) is not None and not query.images:
                warn(field, "has no effect without an input image")
        for field in ("think", "max_input_image_size"):
            if getattr(params, field) and params.answers:
                warn(field, "has no effect on this model with text alone as the modalities")
        if (params.max_input_image_size or SIDE) < MIN_SIDE_TO_EDIT:
            raise invalid("max_input_image_size", f"must be at least {MIN_SIDE_TO_EDIT} for this model")
        for token in (IMAGE_START, IMAGE_TOKEN, PLACEHOLDER):
            if token in (params.system_prompt or ""):
                raise invalid("system_prompt", f"must not have {token}, which this model keeps for images")
        return params

    def _escaped(self, query: Query) -> str:
        control_tokens = self._text_generator.control_tokens
        if query.images:
            return control_tokens.escape_except(query.prompt, PLACEHOLDER)
        return control_tokens.escape(query.prompt)

    def _preprocess(self, image: Image.Image, params: ImageParams, num_images: int) -> InputImage:
        """Resizes an image as its authors do. For an edit their script resizes it, and then their model does."""
        if params.answers:
            min_area = MIN_SIDE_TO_ANSWER**2
            max_area = SIDE**2
        else:
            area = _area_to_edit(params, num_images)
            image = image.resize(self._fit(image.size, area, area), Image.Resampling.LANCZOS)
            min_area = MIN_SIDE_TO_EDIT**2
            max_area = 4 * SIDE**2 // max(num_images, 4)
        pixels = image_pixels(image.resize(self._fit(image.size, min_area, max_area), Image.Resampling.BICUBIC))
        return InputImage(image_digest(pixels), pixels, image.size)

    def _fit(self, size: tuple[int, int], min_area: int, max_area: int) -> tuple[int, int]:
        """Returns the nearest width and height of whole tokens that have an area within these limits."""
        width, height = size
        height, width = smart_resize(height, width, self._cell, min_area, max_area)
        return width, height

    def _seq(self, text: str, images: Sequence[InputImage], salt: str) -> SequenceSpec:
        """Tokenizes a chat, and gives each image as many tokens as it has cells."""
        text = text.replace(PLACEHOLDER, IMAGE_START + IMAGE_TOKEN + IMAGE_END, len(images))
        tokens: list[int] = []
        spans: list[Span] = []
        for token in self._text_generator.encode(text):
            if token != self._image_token:
                tokens.append(token)
                continue
            image = images[len(spans)]
            cells = image.pixels[0].numel() // self._cell**2
            spans.append(Span(len(tokens), len(tokens) + cells, image.digest))
            tokens += [token] * cells
        return SequenceSpec(tuple(tokens), tuple(spans), salt)


def _area_to_edit(params: ImageParams, num_images: int) -> int:
    """By default, all input images together have at most the area of two."""
    if params.max_input_image_size:
        return params.max_input_image_size**2
    return 2 * SIDE**2 // max(num_images, 2)


def _by_digest(images: Sequence[InputImage]) -> dict[bytes, Tensor]:
    return {image.digest: image.pixels for image in images}


def _chat(system: str, user: str) -> str:
    system_turn = f"<|im_start|>system\n{system}{TURN_END}\n" if system else ""
    return f"{system_turn}<|im_start|>user\n{user}{TURN_END}\n<|im_start|>assistant\n"


def _with_placeholders(prompt: str, num_images: int) -> str:
    """Puts before the prompt a placeholder for each image that has none in it."""
    placeholders = prompt.count(PLACEHOLDER)
    if 0 < num_images < placeholders:
        raise invalid("text_input", f"has {PLACEHOLDER} {placeholders} times, for {num_images} image(s)")
    if num_images > 1 and not placeholders:
        return "".join(f"Image-{index + 1}:{PLACEHOLDER}\n" for index in range(num_images)) + prompt
    return f"{PLACEHOLDER}\n" * (num_images - placeholders) + prompt
