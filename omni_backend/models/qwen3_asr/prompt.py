"""Builds the prompt for a window of audio. The model was trained on only this form, so no chat template is read."""

from typing import Any

import numpy as np
from transformers import Qwen3ASRFeatureExtractor
from transformers.models.qwen3_asr.processing_qwen3_asr import LANGUAGE_CODE_TO_NAME

from omni_backend.errors import StartError, invalid, shown, warn
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.media.audio import Samples
from omni_backend.media.voice_activity import RATE
from omni_backend.runners.media_prompt import Media, Prompt
from omni_backend.runners.qwen_audio import recording_media
from omni_backend.runners.transcription.languages import language_code
from omni_backend.text.control_tokens import ControlTokens

WINDOW_SAMPLES = 30 * RATE
_SYSTEM_TURN = "<|im_start|>system\n"
_BEFORE_AUDIO = "<|im_end|>\n<|im_start|>user\n<|audio_start|>"
_AFTER_AUDIO = "<|audio_end|><|im_end|>\n<|im_start|>assistant\n"
_TEXT_MARKER = "<asr_text>"
_CODE_OF_NAME = {name.lower(): code for code, name in LANGUAGE_CODE_TO_NAME.items()}
_OTHER_CODES = {"tl": "fil"}  # Whisper's code for Filipino


def language_name(language: str | None) -> str | None:
    """Returns the model's name for a request's language, or None if the language is to be detected."""
    if not language:
        return None
    code = _CODE_OF_NAME.get(language.lower()) or language_code(language)
    name = LANGUAGE_CODE_TO_NAME.get(_OTHER_CODES.get(code, code))
    if name is None:
        known = ", ".join(sorted(LANGUAGE_CODE_TO_NAME))
        raise invalid("language", f"this model does not know {shown(language)}; it knows {known}")
    return name


class PromptBuilder:
    def __init__(self, checkpoint: Checkpoint, audio_config: Any) -> None:
        self.tokenizer = load_tokenizer(checkpoint.folder)
        self._control_tokens = ControlTokens(self.tokenizer)
        self._features = Qwen3ASRFeatureExtractor.from_pretrained(checkpoint.folder)
        self._audio_config = audio_config
        self._audio_token = self._token("<|audio_pad|>")
        self.text_marker = self._token(_TEXT_MARKER)
        self.end_tokens = (self._token("<|im_end|>"), self._token("<|endoftext|>"))

    def before_audio(self, context: str, limit: int) -> list[int]:
        """Returns the tokens before the audio. They have the context, or its last `limit` tokens, as a system turn."""
        escaped = self._control_tokens.escape(context)
        context_tokens = self._encode(escaped)
        if len(context_tokens) <= limit:
            return self._encode(_SYSTEM_TURN + escaped + _BEFORE_AUDIO)
        warn("transcription_prompt", f"only its last {limit} tokens count")
        kept = context_tokens[len(context_tokens) - limit :]
        return [*self._encode(_SYSTEM_TURN), *kept, *self._encode(_BEFORE_AUDIO)]

    def after_audio(self, language: str | None) -> list[int]:
        """Returns the tokens after the audio. A language is forced by starting the answer with its header."""
        header = f"language {language}{_TEXT_MARKER}" if language else ""
        return self._encode(_AFTER_AUDIO + header)

    def build(self, before: list[int], samples: Samples, after: list[int]) -> Prompt:
        media = self._media(samples)
        media.start = len(before)
        placeholders = [self._audio_token] * media.num_tokens
        return Prompt(before + placeholders + after, [media])

    def longest_window(self) -> Media:
        return self._media(np.zeros(WINDOW_SAMPLES, np.float32))

    def _media(self, samples: Samples) -> Media:
        return recording_media(self._features, self._audio_config, samples)

    def _encode(self, text: str) -> list[int]:
        return self._control_tokens.encode(text, add_special_tokens=False)

    def _token(self, text: str) -> int:
        tokens = self._encode(text)
        if len(tokens) != 1:
            raise StartError(f"model: its tokenizer lacks the token {text}")
        return tokens[0]
