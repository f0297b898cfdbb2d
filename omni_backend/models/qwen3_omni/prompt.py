"""Turns a chat with images, videos and recordings into the thinker's tokens and media."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from transformers import Qwen2VLImageProcessorPil, WhisperFeatureExtractor

from omni_backend.config.chat import Message
from omni_backend.errors import invalid, too_long, warn
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.media.audio import MAX_SECONDS, read_recording
from omni_backend.media.images import read_image
from omni_backend.runners.media_prompt import Media, Prompt, key_of, largest_qwen_image, qwen_image
from omni_backend.runners.qwen_audio import recording_media
from omni_backend.runners.qwen_video import Qwen3OmniVideoProcessor


class MediaProcessor:
    """Does what transformers' processor does. That one needs torchvision."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Any, config: Any) -> None:
        self._image_processor = Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
        self._feature_extractor = WhisperFeatureExtractor.from_pretrained(checkpoint.folder)
        self._config = config
        self.videos = Qwen3OmniVideoProcessor(checkpoint, config.vision_config)
        self._visual_placeholders = {
            kind: tokenizer.vision_bos_token + token + tokenizer.vision_eos_token
            for kind, token in (("image", tokenizer.image_token), ("video", tokenizer.video_token))
        }
        self._audio_placeholder = tokenizer.audio_bos_token + tokenizer.audio_token + tokenizer.audio_eos_token
        self._placeholder_tokens = (config.image_token_id, config.audio_token_id, config.video_token_id)

    def with_placeholders(self, message: Message) -> Message:
        """Returns the message as text alone, which starts with a placeholder for each of its media."""
        placeholders = "".join(self._visual_placeholders[visual.kind] for visual in message.visuals())
        if message.audio:
            placeholders += self._audio_placeholder
        return replace(
            message, content=placeholders + message.content, images=(), videos=(), audio=(), places=(), placed_kinds=()
        )

    def expand_placeholders(self, tokens: Sequence[int], messages: Sequence[Message], limit: float) -> Prompt:
        """Repeats each placeholder once for each token of its image, video or recording."""
        inputs: list[tuple[str, Sequence[bytes]]] = []  # each one's kind and files
        for message in messages:
            inputs += [(visual.kind, [visual.file]) for visual in message.visuals()]
            if message.audio:
                inputs.append(("audio", message.audio))
        if sum(token in self._placeholder_tokens for token in tokens) != len(inputs):
            raise invalid("text_input", "has one of the model's own marks for an image, recording or video")
        prompt = Prompt([], [])
        seen: Counter[str] = Counter()  # by kind
        for token in tokens:
            if token not in self._placeholder_tokens:
                prompt.tokens.append(token)
                continue
            kind, files = inputs[seen.total()]
            if kind == "video":
                own_media = self._read_video(seen[kind], files[0], len(prompt.tokens), limit)
            else:
                own_media = [self._read_image(seen[kind], files[0]) if kind == "image" else self._read_recording(files)]
            seen[kind] += 1
            for media in own_media:
                media.start = len(prompt.tokens)
                if media.end > limit:
                    cause = f"takes the prompt to {media.end} tokens, and max_model_len is {limit}"
                    raise too_long(kind, cause, int(limit))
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

    def _read_image(self, number: int, file: bytes) -> Media:
        vision_config = self._config.vision_config
        preprocess = partial(qwen_image, self._image_processor, vision_config=vision_config, key=key_of(file))
        return read_image(number, file, preprocess)

    def _read_video(self, number: int, file: bytes, tokens_before: int, limit: float) -> list[Media]:
        """Returns a video's groups of frames. They share their rows and columns, and their times follow the clock."""
        video = self.videos.read(number, file, tokens_before, limit)
        if video.has_sound:
            warn(f"video[{number}]", "its sound is not read; to have it heard, send the file as audio too")
        positions_per_group = self._config.position_id_per_seconds * self.videos.group_frames / self.videos.FPS
        for index, group in enumerate(video.groups):
            group.offsets[0] = round(index * positions_per_group)
            group.continues = group is not video.groups[-1]
        return video.groups

    def _read_recording(self, files: Sequence[bytes]) -> Media:
        samples = read_recording(files, self._feature_extractor.sampling_rate)
        return recording_media(self._feature_extractor, self._config.audio_config, samples)
