"""The image encoders of Qwen3-VL and SmolVLM. They run in transformers' own modules."""

from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModel, Idefics3ImageProcessorPil, Idefics3Processor, Qwen2VLImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.media_encoder import make_resumable
from omni_backend.runners.media_prompt import Media, largest_qwen_image, qwen_image, square_tile
from omni_backend.runners.qwen_video import Qwen3VLVideoProcessor
from omni_backend.runners.vision_runner import ImageEncoder


class Qwen3VLEncoder(ImageEncoder):
    """Encodes an image whole, at a resolution that follows its own, and a video two frames at a time."""

    def __init__(self, checkpoint: Checkpoint, config: Any, tokenizer: Any, placement: Placement) -> None:
        super().__init__(checkpoint, config, tokenizer, placement)
        self._image_processor = Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
        self._video_processor = Qwen3VLVideoProcessor(checkpoint, config.vision_config)
        self.video_token = config.video_token_id
        marks = [config.vision_start_token_id, config.video_token_id, config.vision_end_token_id]
        self._start_mark, self._video_mark, self._end_mark = tokenizer.convert_ids_to_tokens(marks)
        self.video_placeholders = (f"{self._start_mark}{self._video_mark}{self._end_mark}", self._video_mark)

    def load(self, weights: Weights) -> None:
        tower = self._load_module(weights, lambda: AutoModel.from_config(self._config.vision_config), "model.visual.")
        make_resumable(tower.get_submodule("blocks").children())
        self.modules = [tower]

    def preprocess(self, image: Image.Image) -> tuple[str, list[Media]]:
        media = qwen_image(self._image_processor, image, self._config.vision_config, key=0)
        return self.placeholder * media.num_tokens, [media]

    def preprocess_video(self, number: int, file: bytes, tokens_before: int, limit: float) -> tuple[str, list[Media]]:
        """Writes each group of frames as an image is written, after its time as text."""
        video = self._video_processor.read(number, file, tokens_before, limit)
        text = ""
        for group, seconds in zip(video.groups, video.seconds, strict=True):
            text += f"<{seconds:.1f} seconds>{self._start_mark}{self._video_mark * group.num_tokens}{self._end_mark}"
        return text, video.groups

    def encode(self, media: Media) -> list[Tensor]:
        (tower,) = self.modules
        patches = self._video_processor.patches(media, self._placement) if media.is_video else self._pixels(media)
        output = tower(patches, grid_thw=upload(media.grid, self._placement.device))
        return [output.pooler_output, *output.get("deepstack_features", ())]  # Qwen3.5's tower has none

    def largest(self, limit: int) -> Media:
        return largest_qwen_image(self._image_processor, limit)


class SmolVLMEncoder(ImageEncoder):
    """Cuts an image into tiles, and encodes each tile by itself."""

    def __init__(self, checkpoint: Checkpoint, config: Any, tokenizer: Any, placement: Placement) -> None:
        super().__init__(checkpoint, config, tokenizer, placement)
        self._vision = config.vision_config
        patches_per_side = self._vision.image_size // self._vision.patch_size
        self._tile_tokens = (patches_per_side // config.scale_factor) ** 2
        self._image_processor = Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder)
        self._processor = Idefics3Processor(self._image_processor, tokenizer, image_seq_len=self._tile_tokens)

    def load(self, weights: Weights) -> None:
        tower = self._load_module(weights, lambda: AutoModel.from_config(self._vision), "model.vision_model.")
        connector = self._load_module(weights, lambda: Idefics3Connector(self._config), "model.connector.")
        make_resumable(tower.get_submodule("encoder.layers").children())
        self.modules = [tower, connector]

    def preprocess(self, image: Image.Image) -> tuple[str, list[Media]]:
        inputs = self._image_processor([[image]], return_tensors="pt", return_row_col_info=True)
        tiles = [square_tile(pixels, self._vision, self._tile_tokens) for pixels in inputs.pixel_values[0]]
        return self._processor.replace_image_token(inputs, 0), tiles

    def encode(self, media: Media) -> list[Tensor]:
        tower, connector = self.modules
        patches = tower(self._pixels(media)).last_hidden_state
        return [connector(patches)[0]]

    def largest(self, limit: int) -> Media:
        side = self._vision.image_size
        return square_tile(torch.zeros(3, side, side), self._vision, self._tile_tokens)
