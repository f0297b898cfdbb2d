"""Turns a chat with images and recordings into the thinker's tokens and media."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from transformers import Qwen2VLImageProcessorPil, WhisperFeatureExtractor

from omni_backend.config.chat import Message
from omni_backend.errors import invalid, too_long
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.audio import MAX_SECONDS, read_recording
from omni_backend.media.images import read_image
from omni_backend.runners.media_prompt import EncoderSize, Media, Prompt, key_of, largest_qwen_image, qwen_image

FRAMES_PER_AUDIO_TOKEN = 8  # three convolutions each halve the spectrogram
TOKENS_PER_AUDIO_WINDOW = 13


class MediaProcessor:
    """Does what transformers' processor does for images and audio. That one needs torchvision, for video."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any, config: Any) -> None:
        self._image_processor = Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
        self._feature_extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._config = config
        self._image_placeholder = tokenizer.vision_bos_token + tokenizer.image_token + tokenizer.vision_eos_token
        self._audio_placeholder = tokenizer.audio_bos_token + tokenizer.audio_token + tokenizer.audio_eos_token
        self._placeholder_tokens = (config.image_token_id, config.audio_token_id, config.video_token_id)

    def with_placeholders(self, message: Message) -> Message:
        """Returns the message as text alone, which starts with a placeholder for each of its media."""
        placeholders = self._image_placeholder * len(message.images)
        if message.audio:
            placeholders += self._audio_placeholder
        return replace(message, content=placeholders + message.content, images=(), audio=())

    def expand_placeholders(self, tokens: Sequence[int], messages: Sequence[Message], limit: float) -> Prompt:
        """Repeats each placeholder once for each token of its image or recording."""
        num_placeholders = sum(token in self._placeholder_tokens for token in tokens)
        num_media = sum(len(message.images) + bool(message.audio) for message in messages)
        if num_placeholders != num_media:
            raise invalid("text_input", "has one of the model's own marks for an image, recording or video")
        prompt = Prompt([], [])
        all_media = self._read_media(messages)
        for token in tokens:
            if token not in self._placeholder_tokens:
                prompt.tokens.append(token)
                continue
            media = next(all_media)
            media.start = len(prompt.tokens)
            if media.end > limit:
                field = "audio" if media.grid is None else "image"
                cause = f"takes the prompt to {media.end} tokens, and max_model_len is {limit}"
                raise too_long(field, cause, int(limit))
            prompt.media.append(media)
            prompt.tokens += [token] * media.num_tokens
        return prompt

    def largest(self, limit: int) -> list[Media]:
        """Returns the largest blank image of at most `limit` tokens, and the longest recording, for the profile run."""
        extractor = self._feature_extractor
        frames = MAX_SECONDS * extractor.sampling_rate // extractor.hop_length
        features = torch.zeros(extractor.feature_size, frames)
        recording = Media(features, grid=None, offsets=np.zeros((3, 0), np.int64), key=0)
        return [largest_qwen_image(self._image_processor, limit), recording]

    def _read_media(self, messages: Sequence[Message]) -> Iterator[Media]:
        vision_config = self._config.vision_config
        image_number = 0
        for message in messages:
            for file in message.images:
                preprocess = partial(qwen_image, self._image_processor, vision_config=vision_config, key=key_of(file))
                yield read_image(image_number, file, preprocess)
                image_number += 1
            if message.audio:
                yield self._read_recording(message)

    def _read_recording(self, message: Message) -> Media:
        config = self._config.audio_config
        rate = self._feature_extractor.sampling_rate
        samples = read_recording(message.audio, rate)
        inputs = self._feature_extractor(
            samples, sampling_rate=rate, padding=True, truncation=False, return_attention_mask=True
        )
        frames = int(inputs.attention_mask.sum())
        windows, other_frames = divmod(frames, 2 * config.n_window)
        num_tokens = TOKENS_PER_AUDIO_WINDOW * windows + math.ceil(other_frames / FRAMES_PER_AUDIO_TOKEN)
        return Media(
            features=torch.as_tensor(inputs.input_features[0][:, :frames]),
            grid=None,
            offsets=np.tile(np.arange(num_tokens), (3, 1)),
            key=key_of(samples.tobytes()),
            encoder_size=EncoderSize(blocks=config.encoder_layers, width=config.d_model, tokens=num_tokens),
        )
