"""A chat with images and recordings, as the thinker's tokens and positions."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Qwen2VLImageProcessorPil, WhisperFeatureExtractor

from omni_backend.attention.batch import Ints
from omni_backend.config.query import Message
from omni_backend.errors import invalid
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.audio import MAX_SECONDS, read_recording
from omni_backend.media.images import read_image


def key_of(*facts: object) -> int:
    """Stands in a row for a token whose embedding is not in a table. Below zero, where no real token is."""
    digest = hashlib.sha256(b"".join(fact if isinstance(fact, bytes) else repr(fact).encode() for fact in facts))
    return -1 - (int.from_bytes(digest.digest()[:8], "little") >> 1)


@dataclass
class Media:
    features: Tensor
    grid: Tensor | None  # an image's
    offsets: Ints  # [3, tokens]: its positions, from its first
    key: int
    start: int = 0
    encoded: Sequence[Tensor] = ()  # its embeddings, and what is added after each of the first blocks

    @property
    def end(self) -> int:
        return self.start + self.offsets.shape[1]


@dataclass
class Prompt:
    tokens: list[int]
    media: list[Media]

    @property
    def row(self) -> list[int]:
        row = list(self.tokens)
        for media in self.media:
            row[media.start : media.end] = [media.key] * (media.end - media.start)
        return row

    def positions(self, kept: Ints) -> Ints:
        """Of the tokens at `kept`, as if there were no others."""
        steps, offsets = np.ones(len(self.tokens), np.int64), np.zeros((3, len(self.tokens)), np.int64)
        for media in self.media:
            offsets[:, media.start : media.end] = media.offsets
            steps[media.start : media.end] = 0
            steps[media.end - 1] = media.offsets.max() + 1
        return np.cumsum(steps[kept]) - steps[kept] + offsets[:, kept]


class Senses:
    """transformers' processor for this model needs torchvision, for video. Its other parts are used here."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any, config: Any) -> None:
        self._images = Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
        self._audio = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._config = config
        self._image_mark = tokenizer.vision_bos_token + tokenizer.image_token + tokenizer.vision_eos_token
        self._audio_mark = tokenizer.audio_bos_token + tokenizer.audio_token + tokenizer.audio_eos_token

    def marked(self, message: Message) -> dict[str, str]:
        marks = self._image_mark * len(message.images) + self._audio_mark * bool(message.audio)
        return {"role": message.role, "content": marks + message.content}

    def expand(self, tokens: Sequence[int], messages: Sequence[Message], limit: int) -> Prompt:
        """Puts as many tokens as each image or recording takes in the place of its mark."""
        config = self._config
        marks = (config.image_token_id, config.audio_token_id, config.video_token_id)
        if sum(token in marks for token in tokens) != sum(len(m.images) + bool(m.audio) for m in messages):
            raise invalid("text_input", "has one of the model's own marks for an image, recording or video")
        prompt, found = Prompt([], []), self._media(messages)
        for token in tokens:
            count = 1
            if token in marks:
                prompt.media.append(media := next(found))
                media.start, count = len(prompt.tokens), media.offsets.shape[1]
                if media.end > limit:
                    field = "audio" if media.grid is None else "image"
                    raise invalid(field, f"takes the prompt to {media.end} tokens, and max_model_len is {limit}")
            prompt.tokens += [token] * count
        return prompt

    def largest(self, limit: int) -> list[Media]:
        """Blank, for a profile run: the largest image of at most `limit` tokens, and the longest recording."""
        images, none = self._images, np.zeros((3, 0), np.int64)
        tokens = min(images.size["longest_edge"] // (images.patch_size * images.merge_size) ** 2, limit)
        side = math.ceil(tokens**0.5) * images.merge_size
        pixels = torch.zeros(side**2, 3 * images.temporal_patch_size * images.patch_size**2)
        frames = torch.zeros(
            self._audio.feature_size, MAX_SECONDS * self._audio.sampling_rate // self._audio.hop_length
        )
        return [Media(pixels, torch.tensor([[1, side, side]]), none, 0), Media(frames, None, none, 0)]

    def _media(self, messages: Sequence[Message]) -> Iterator[Media]:
        number = 0
        for message in messages:
            for file in message.images:
                inputs = read_image(number, file, lambda image: self._images(image, return_tensors="pt"))
                shape = inputs.image_grid_thw[0].numpy() // (1, self._images.merge_size, self._images.merge_size)
                yield Media(inputs.pixel_values, inputs.image_grid_thw, np.indices(shape).reshape(3, -1), key_of(file))
                number += 1
            if message.audio:
                rate = self._audio.sampling_rate
                samples = read_recording(message.audio, rate)
                inputs = self._audio(
                    samples, sampling_rate=rate, padding=True, truncation=False, return_attention_mask=True
                )
                frames = int(inputs.attention_mask.sum())
                windows, rest = divmod(frames, 2 * self._config.audio_config.n_window)
                count = 13 * windows + -(-rest // 8)  # three convolutions halve each window
                features = torch.as_tensor(inputs.input_features[0][:, :frames])
                yield Media(features, None, np.tile(np.arange(count), (3, 1)), key_of(samples.tobytes()))
