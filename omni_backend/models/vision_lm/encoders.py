"""The image encoders of Qwen3-VL and SmolVLM. They run in transformers' own modules."""

from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from PIL import Image
from torch import Tensor
from transformers import AutoModel, Idefics3ImageProcessorPil, Idefics3Processor, Qwen2VLImageProcessorPil
from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector

from omni_backend.config.chat import Message
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import Weights
from omni_backend.models.vision_lm.smolvlm_video import SmolVLMVideoProcessor
from omni_backend.ops.device import Placement, upload
from omni_backend.runners.media_encoder import make_resumable
from omni_backend.runners.media_prompt import Media, key_of, largest_qwen_image, qwen_image, square_tile
from omni_backend.runners.qwen_video import Qwen3VLVideoProcessor
from omni_backend.runners.video_prompt import normalized, saved_video_settings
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
    """Cuts an image into tiles, and encodes each tile by itself. SmolVLM2 also reads a video's frames as tiles."""

    def __init__(self, checkpoint: Checkpoint, config: Any, tokenizer: Any, placement: Placement) -> None:
        super().__init__(checkpoint, config, tokenizer, placement)
        self._vision = config.vision_config
        patches_per_side = self._vision.image_size // self._vision.patch_size
        self._tile_tokens = (patches_per_side // config.scale_factor) ** 2
        self._image_processor = Idefics3ImageProcessorPil.from_pretrained(checkpoint.folder)
        self._processor = Idefics3Processor(self._image_processor, tokenizer, image_seq_len=self._tile_tokens)
        video_settings = saved_video_settings(checkpoint)
        if "video_sampling" in video_settings:
            self._video_processor = SmolVLMVideoProcessor(video_settings, self._vision.image_size, self._tile_tokens)
            self.video_token = self.token
            # transformers' placeholder, <video>, is no control token, so a user's text could have it.
            self.video_placeholders = (self._processor.fake_image_token + self.placeholder,)

    def load(self, weights: Weights) -> None:
        tower = self._load_module(weights, lambda: AutoModel.from_config(self._vision), "model.vision_model.")
        connector = self._load_module(weights, lambda: Idefics3Connector(self._config), "model.connector.")
        make_resumable(tower.get_submodule("encoder.layers").children())
        self.modules = [tower, connector]

    def preprocess(self, image: Image.Image) -> tuple[str, list[Media]]:
        inputs = self._image_processor([[image]], return_tensors="pt", return_row_col_info=True)
        tiles = [square_tile(pixels, self._vision, self._tile_tokens) for pixels in inputs.pixel_values[0]]
        return self._processor.replace_image_token(inputs, 0), tiles

    def mark_videos(self, message: Message) -> Message:
        """Writes the videos into the text, since the checkpoints' chat template would leave them out."""
        if not message.videos:
            return message
        content = ""
        image_places = []
        copied = 0
        for kind, _, position in message.visuals():
            content += message.content[copied:position]
            copied = position
            if kind == "video":
                content += self.video_placeholders[0]
            else:
                image_places.append(len(content))
        content += message.content[copied:]
        kinds = ("image",) * len(image_places)
        return structs.replace(message, content=content, videos=(), places=tuple(image_places), placed_kinds=kinds)

    def preprocess_video(self, number: int, file: bytes, tokens_before: int, limit: float) -> tuple[str, list[Media]]:
        one_tile = self._processor.replace_image_token({"rows": [[0]], "cols": [[0]]}, 0)
        text, frames = self._video_processor.read(number, file, one_tile, tokens_before, limit)
        key = key_of("video", file)
        tiles = [square_tile(frame, self._vision, self._tile_tokens) for frame in frames]
        return text, [replace(tile, key=key, is_video=True) for tile in tiles]

    def encode(self, media: Media) -> list[Tensor]:
        tower, connector = self.modules
        if media.is_video:
            frame = normalized(media.features, self._video_processor.settings, self._placement.device)
            pixels = frame.permute(0, 3, 1, 2).to(self._placement.dtype)
        else:
            pixels = self._pixels(media)
        patches = tower(pixels).last_hidden_state
        return [connector(patches)[0]]

    def largest(self, limit: int) -> Media:
        side = self._vision.image_size
        return square_tile(torch.zeros(3, side, side), self._vision, self._tile_tokens)
