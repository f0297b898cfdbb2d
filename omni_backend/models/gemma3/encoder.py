"""Gemma 3's image encoder: SigLIP and a projector, in transformers' own modules."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModel, Gemma3ImageProcessorPil, Gemma3Processor
from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights
from omni_backend.ops.device import Placement
from omni_backend.runners.media_encoder import make_resumable
from omni_backend.runners.media_prompt import Media, square_tile
from omni_backend.runners.vision_runner import ImageEncoder

# The published checkpoints have the first of each list of names. Versions of transformers save the others.
TOWER_NAMES = ("vision_tower.vision_model", "vision_tower", "model.vision_tower.vision_model", "model.vision_tower")
PROJECTOR_NAMES = ("multi_modal_projector", "model.multi_modal_projector")


class Gemma3Encoder(ImageEncoder):
    """Scales an image to a square. With pan and scan, crops of a long image follow it, each encoded by itself."""

    bidirectional = True

    def __init__(self, checkpoint: Checkpoint, config: Any, tokenizer: Any, placement: Placement) -> None:
        super().__init__(checkpoint, config, tokenizer, placement)
        self.placeholder = tokenizer.convert_ids_to_tokens(config.boi_token_id)
        self._vision = config.vision_config
        self._tile_tokens = config.mm_tokens_per_image
        self._image_processor = Gemma3ImageProcessorPil.from_pretrained(checkpoint.folder)
        self._processor = Gemma3Processor(self._image_processor, tokenizer, image_seq_length=self._tile_tokens)
        # The published configs have null for the options of pan and scan, and leave their defaults to the processor.
        self._defaults = {
            name: default
            for name, default in Gemma3Processor.images_kwargs.items()
            if getattr(self._image_processor, name) is None
        }

    def load(self, weights: Weights) -> None:
        tower_name = weights.prefix_of("post_layernorm.weight", TOWER_NAMES)
        projector_name = weights.prefix_of("mm_input_projection_weight", PROJECTOR_NAMES)
        tower = self._load_module(weights, lambda: AutoModel.from_config(self._vision), f"{tower_name}.")
        projector = self._load_module(weights, lambda: Gemma3MultiModalProjector(self._config), f"{projector_name}.")
        make_resumable(tower.get_submodule("encoder.layers").children())
        self.modules = [tower, projector]

    def preprocess(self, image: Image.Image) -> tuple[str, list[Media]]:
        inputs = self._image_processor([image], return_tensors="pt", **self._defaults)
        tiles = [square_tile(pixels, self._vision, self._tile_tokens) for pixels in inputs.pixel_values]
        return self._processor.replace_image_token(inputs, 0), tiles

    def encode(self, media: Media) -> list[Tensor]:
        tower, projector = self.modules
        patches = tower(self._pixels(media)).last_hidden_state
        return [projector(patches)[0]]

    def largest(self, limit: int) -> Media:
        side = self._vision.image_size
        return square_tile(torch.zeros(3, side, side), self._vision, self._tile_tokens)
