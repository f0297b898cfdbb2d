"""The start-up check of an image-text model: compares a prompt of two images with transformers' plain pass."""

from typing import Any

import numpy as np
import torch
from PIL import Image

from omni_backend.models.transformers_backend.check import SmallCopy, Tokens, is_close, require_equal
from omni_backend.models.transformers_backend.images import BidirectionalEncoder, LibraryEncoder
from omni_backend.models.transformers_backend.library import Unsupported, failing_as
from omni_backend.runners.media_prompt import Prompt

IMAGE_SIZES = ((112, 84), (56, 112))
TEXTS = ("Look at", "and then at", "and say what differs.")  # before, between and after the images


@torch.inference_mode()
def check_images(copy: SmallCopy, processor: Any) -> type[LibraryEncoder]:
    """Returns the kind of encoder with which the model equals transformers."""
    generator = np.random.default_rng(0)
    images = [Image.fromarray(generator.integers(256, size=(*size, 3), dtype=np.uint8)) for size in IMAGE_SIZES]
    encoder = LibraryEncoder(copy.shrunk.config, processor, copy.model, model_token=copy.shrunk.token)
    with failing_as("its processor does not take a prompt of two images"):
        _, inputs = encoder.model_inputs(encoder.placeholder.join(TEXTS), images)
    wanted = copy.plain_logits(**inputs)
    with failing_as("its images cannot be encoded one by one"):
        encoder.load(copy.weights, converts=False)
        prompt = _prompt(encoder, images, copy, processor.tokenizer)
        tokens = _tokens(encoder, prompt, copy)
    is_text = torch.tensor(prompt.seq) >= 0
    if len(tokens.ids) != len(wanted) or not torch.equal(tokens.ids[is_text], inputs["input_ids"][0, is_text]):
        raise Unsupported("its processor gives an image other tokens in a prompt than alone")

    one_step = [[len(wanted)]]
    (causal,) = copy.paged_logits([tokens], one_step)
    if is_close(causal, wanted):
        return LibraryEncoder
    for media in prompt.media:
        tokens.kv_lens[media.start : media.end] = media.end
    (bidirectional,) = copy.paged_logits([tokens], one_step)
    cause = "with images, so those reach its decoder by more than their embeddings and positions"
    require_equal(bidirectional, wanted, cause)
    return BidirectionalEncoder


def _prompt(encoder: LibraryEncoder, images: list[Image.Image], copy: SmallCopy, tokenizer: Any) -> Prompt:
    text = TEXTS[0]
    all_media = []
    for image, text_after in zip(images, TEXTS[1:], strict=True):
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
    for media in prompt.media:
        (embeddings[media.start : media.end],) = encoder.encode(media)
    indices = np.arange(len(ids))
    return Tokens(ids, prompt.positions(indices), kv_lens=indices + 1, embeddings=embeddings)
