"""The start-up check of an image-text model: compares a prompt that has images with transformers' plain pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from omni_backend.models.transformers_backend.check import SmallCopy, Tokens, require_equal
from omni_backend.models.transformers_backend.images import ImageHandling, LibraryEncoder
from omni_backend.models.transformers_backend.library import Unsupported, failing_as
from omni_backend.runners.media_prompt import Prompt

IMAGE_SIZES = ((56, 112), (84, 84))  # with these aspect ratios, a processor cuts the fewest tiles
TEXTS = ("Look at", "and then at", "and say what differs.")  # before, between and after the images
HANDLINGS = (
    ImageHandling(),
    ImageHandling(bidirectional=True),
    ImageHandling(embeds_marks=True),
    ImageHandling(takes_several=False),
)


@torch.inference_mode()
def check_images(copy: SmallCopy, processor: Any) -> ImageHandling:
    """Returns the first handling with which the model equals transformers."""
    refusals = []
    wanted: dict[int, Tensor] = {}  # transformers' logits, by the number of images
    for handling in HANDLINGS:
        try:
            _compare(copy, processor, handling, wanted)
        except Unsupported as refusal:
            refusals.append(refusal)
        else:
            return handling
    raise refusals[0]


def _compare(copy: SmallCopy, processor: Any, handling: ImageHandling, wanted: dict[int, Tensor]) -> None:
    count = len(IMAGE_SIZES) if handling.takes_several else 1
    generator = np.random.default_rng(0)
    images = [Image.fromarray(generator.integers(256, size=(*size, 3), dtype=np.uint8)) for size in IMAGE_SIZES[:count]]
    texts = TEXTS[: count + 1]
    encoder = LibraryEncoder(copy.shrunk.config, processor, copy.model, handling, copy.shrunk.token)
    with failing_as("its processor does not take a prompt with images"):
        _, inputs = encoder.model_inputs(encoder.placeholder.join(texts), images)
    if count not in wanted:
        wanted[count] = copy.plain_logits(**inputs)
    with failing_as("its images cannot be encoded one by one"):
        encoder.load(copy.weights, converts=False)
        prompt = _prompt(encoder, texts, images, copy, processor.tokenizer)
        tokens = _tokens(encoder, prompt, copy)
    their_ids = inputs["input_ids"][0]
    is_text = torch.tensor(prompt.seq) >= 0
    if len(tokens.ids) != len(their_ids) or not torch.equal(tokens.ids[is_text], their_ids[is_text]):
        raise Unsupported("its processor gives an image other tokens in a prompt than alone")
    (found,) = copy.paged_logits([tokens], [[len(their_ids)]])
    require_equal(found, wanted[count], "with images, so its decoder gets more of them than embeddings and positions")


def _prompt(
    encoder: LibraryEncoder, texts: Sequence[str], images: list[Image.Image], copy: SmallCopy, tokenizer: Any
) -> Prompt:
    text = texts[0]
    all_media = []
    for image, text_after in zip(images, texts[1:], strict=True):
        image_text, image_media = encoder.preprocess(image)
        text += image_text + text_after
        all_media += image_media
    tokens = [copy.shrunk.token(token) for token in tokenizer.encode(text, add_special_tokens=False)]
    end = 0
    for media in all_media:
        media.key = -1
        media.start = tokens.index(encoder.token, end)
        end = media.end
    return Prompt(tokens, all_media)


def _tokens(encoder: LibraryEncoder, prompt: Prompt, copy: SmallCopy) -> Tokens:
    """Returns the prompt as `VisionRunner` gives it to the model."""
    ids = torch.tensor(prompt.seq).clamp(min=0)
    embeddings = copy.model.embed(ids)
    indices = np.arange(len(ids))
    kv_lens = indices + 1
    for media in prompt.media:
        embeddings[media.start : media.end] = encoder.encode(media)[0]
        if encoder.bidirectional:
            kv_lens[media.start : media.end] = media.end
    return Tokens(ids, prompt.positions(indices), kv_lens, embeddings)
