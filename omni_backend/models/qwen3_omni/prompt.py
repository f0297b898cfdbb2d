"""A chat with images and recordings, as the thinker's tokens and positions."""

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


class Senses:
    """transformers' processor for this model needs torchvision, for video. Its other parts are used here."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any, config: Any) -> None:
        self._images = Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
        self._audio = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._config = config
        self._image_mark = tokenizer.vision_bos_token + tokenizer.image_token + tokenizer.vision_eos_token
        self._audio_mark = tokenizer.audio_bos_token + tokenizer.audio_token + tokenizer.audio_eos_token

    def marked(self, message: Message) -> Message:
        marks = self._image_mark * len(message.images)
        if message.audio:
            marks += self._audio_mark
        return replace(message, content=marks + message.content, images=(), audio=())

    def expand(self, tokens: Sequence[int], messages: Sequence[Message], limit: float) -> Prompt:
        """Puts as many tokens as each image or recording takes in the place of its mark."""
        config = self._config
        marks = (config.image_token_id, config.audio_token_id, config.video_token_id)
        if sum(token in marks for token in tokens) != sum(len(m.images) + bool(m.audio) for m in messages):
            raise invalid("text_input", "has one of the model's own marks for an image, recording or video")
        prompt = Prompt([], [])
        found = self._media(messages)
        for token in tokens:
            count = 1
            if token in marks:
                prompt.media.append(media := next(found))
                media.start = len(prompt.tokens)
                count = media.offsets.shape[1]
                if media.end > limit:
                    field = "audio" if media.grid is None else "image"
                    cause = f"takes the prompt to {media.end} tokens, and max_model_len is {limit}"
                    raise too_long(field, cause, int(limit))
            prompt.tokens += [token] * count
        return prompt

    def largest(self, limit: int) -> list[Media]:
        """Blank, for a profile run: the largest image of at most `limit` tokens, and the longest recording."""
        frames = torch.zeros(
            self._audio.feature_size, MAX_SECONDS * self._audio.sampling_rate // self._audio.hop_length
        )
        return [largest_qwen_image(self._images, limit), Media(frames, None, np.zeros((3, 0), np.int64), 0)]

    def _media(self, messages: Sequence[Message]) -> Iterator[Media]:
        number = 0
        for message in messages:
            for file in message.images:
                cut = partial(qwen_image, self._images, vision_config=self._config.vision_config, key=key_of(file))
                yield read_image(number, file, cut)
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
                audio = self._config.audio_config
                size = EncoderSize(blocks=audio.encoder_layers, width=audio.d_model, tokens=count)
                yield Media(features, None, np.tile(np.arange(count), (3, 1)), key_of(samples.tobytes()), size)
