"""Encodes an image with transformers' processor and vision tower, whatever their arguments are.

The processor turns a prompt of one image into the model's inputs. The whole model then runs on those, and is stopped
where it calls its decoder. The embeddings that the decoder would get are the image's.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from omni_backend.attention.metadata import Ints
from omni_backend.errors import invalid
from omni_backend.loading.checkpoint import first_line
from omni_backend.loading.weights import Weights
from omni_backend.models.transformers_backend.layers import ATTENTION_IMPLEMENTATION
from omni_backend.models.transformers_backend.library import (
    Unsupported,
    empty_module,
    is_within,
    text_config,
    use_attention,
)
from omni_backend.models.transformers_backend.model import MROPE_AXES, TransformersModel
from omni_backend.models.transformers_backend.weights import LibraryWeights, float32_pattern, load_own_tensors
from omni_backend.ops.device import upload
from omni_backend.runners.media_prompt import Media
from omni_backend.runners.vision_runner import ImageEncoder

LARGEST_SIDE = 4096  # of the image with which a stage measures its memory


@dataclass(frozen=True)
class ImageHandling:
    """Says how a model treats its images. The start-up check finds that out."""

    bidirectional: bool = False  # an image's tokens attend to each other both ways
    embeds_marks: bool = False  # the special tokens around an image get their embeddings from the vision tower too
    takes_several: bool = True  # if False, the processor treats an image differently when the prompt has others


@dataclass
class ProcessedImage(Media):
    """Covers an image's tokens from the first to the last, with any marks between its rows or tiles."""

    inputs: dict[str, Any] = field(default_factory=dict)  # of the model, for a prompt of only this image
    first: int = 0  # the index of its first token in that prompt


class _ReachedDecoder(Exception):
    """Ends the model's pass. Its argument is the decoder's `inputs_embeds`."""


def _stop_at_decoder(*args: Any, **kwargs: Any) -> NoReturn:
    raise _ReachedDecoder(kwargs["inputs_embeds"])


class LibraryEncoder(ImageEncoder):
    def __init__(
        self,
        config: Any,
        processor: Any,
        model: TransformersModel,
        handling: ImageHandling,
        model_token: Callable[[int], int] = int,
    ) -> None:
        """`model_token` turns the tokenizer's ids into the model's. They differ only in the start-up check."""
        if getattr(config, "image_token_id", None) is None:
            raise Unsupported("its config has no image_token_id")
        self.token = config.image_token_id
        self.placeholder = str(getattr(processor, "image_placeholder_token", None) or processor.image_token)
        self.handling = handling
        self.bidirectional = handling.bidirectional
        self._placement = model.placement
        self._processor = processor
        self._model = model
        self._model_token = model_token
        self._module = empty_module(config, model.placement.dtype)

    def load(self, weights: Weights, converts: bool = True) -> None:
        self.modules: list[nn.Module] = []
        if not self._model.ranks.is_first:
            return
        module = self._module
        parts = self._model.parts
        loader = self._model.loader(LibraryWeights(weights, module, converts))
        float32_names = float32_pattern(module, self._placement.dtype)
        for name, layer in module.named_modules():
            if is_within(name, parts.decoder) or name == parts.lm_head or "audio" in name:
                continue
            load_own_tensors(layer, loader.at(name), float32_names)
            if not is_within(parts.decoder, name):
                self.modules.append(layer)
        use_attention(module, text_config(module.config), ATTENTION_IMPLEMENTATION)  # so that no mask is built
        module.set_submodule(parts.embedding, self._model.ends["embedding"])
        module.get_submodule(parts.decoder).forward = _stop_at_decoder

    def model_inputs(self, text: str, images: list[Image.Image]) -> tuple[list[int], dict[str, Any]]:
        """Returns the processor's tokens for a prompt, and the model's inputs."""
        inputs = dict(self._processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))
        tokens = inputs["input_ids"][0].tolist()
        inputs["input_ids"] = torch.tensor([[self._model_token(token) for token in tokens]])
        return tokens, inputs

    def preprocess(self, image: Image.Image) -> tuple[str, list[Media]]:
        try:
            tokens, inputs = self.model_inputs(self.placeholder, [image])
        except ValueError as error:
            raise invalid("image", f"this model's processor does not take it: {first_line(error)}") from error
        places = np.flatnonzero(inputs["input_ids"][0].numpy() == self.token)
        if not len(places):
            raise invalid("image", "this model's processor gives it no tokens")
        first = int(places[0])
        end = int(places[-1]) + 1
        if self.bidirectional and len(places) < end - first:
            raise invalid("image", "this model's processor cuts it into tiles, and the backend takes only one")
        image_token = tokens[first]
        if self.handling.embeds_marks:
            first = 0
            end = len(tokens)
        offsets = self._positions(inputs)[:, first:end]
        media = ProcessedImage(torch.empty(0), None, offsets - offsets.min(), key=0, inputs=inputs, first=first)
        tokens[first:end] = [image_token] * (end - first)
        return self._processor.tokenizer.decode(tokens, clean_up_tokenization_spaces=False), [media]

    def encode(self, media: Media) -> list[Tensor]:
        assert isinstance(media, ProcessedImage)
        inputs = {name: self._on_device(value) for name, value in media.inputs.items()}
        try:
            self._module(**inputs, use_cache=False)
        except _ReachedDecoder as reached:
            return [reached.args[0][0, media.first : media.first + media.num_tokens].to(self._placement.dtype)]
        raise AssertionError("the model did not call its decoder")

    def largest(self, limit: int) -> Media:
        side = LARGEST_SIDE
        while True:
            _, (media,) = self.preprocess(Image.new("RGB", (side, side)))
            side = side * 7 // 8
            if media.num_tokens <= limit or side < LARGEST_SIDE // 16:
                return media

    def _positions(self, inputs: dict[str, Any]) -> Ints:
        """Returns the positions of a prompt's tokens, as [3, tokens]."""
        length = inputs["input_ids"].shape[1]
        get_rope_index = getattr(self._module.base_model, "get_rope_index", None)
        if get_rope_index is None:
            return np.tile(np.arange(length), (MROPE_AXES, 1))
        parameters = inspect.signature(get_rope_index).parameters
        positions, *_ = get_rope_index(**{name: value for name, value in inputs.items() if name in parameters})
        if positions.shape != (MROPE_AXES, 1, length):
            raise Unsupported("its images' positions have other axes than time, row and column")
        return positions[:, 0].numpy()

    def _on_device(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = upload(value, self._placement.device)
        return value.to(self._placement.dtype) if value.is_floating_point() else value
