"""Holds Whisper's tokenizer and its special tokens, which come after all tokens of text."""

from collections.abc import Sequence
from typing import Any

from omni_backend.errors import invalid, shown, warn
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.runners.transcription.languages import language_code
from omni_backend.text.control_tokens import ControlTokens

ENGLISH = "en"


class WhisperVocabulary:
    def __init__(self, checkpoint: Checkpoint, config: Any) -> None:
        generation = checkpoint.read_json("generation_config.json")
        self.tokenizer = load_tokenizer(checkpoint.folder)
        self.size: int = config.vocab_size
        self.end_token: int = self.tokenizer.eos_token_id
        self.start_token: int = generation.get("decoder_start_token_id", config.decoder_start_token_id)
        no_timestamps_token: int = generation["no_timestamps_token_id"]
        self.no_speech_token = no_timestamps_token - 1
        self.first_timestamp_token = no_timestamps_token + 1
        self.suppressed_tokens: list[int] = [no_timestamps_token, *(generation.get("suppress_tokens") or ())]
        self.max_initial_timestamp: int | None = generation.get("max_initial_timestamp_index")
        self.language_tokens: dict[str, int] = {}  # by code; empty if the model knows only English
        if generation.get("is_multilingual", True):
            languages = generation.get("lang_to_id", {})
            self.language_tokens = {name.strip("<|>"): token for name, token in languages.items()}
        self._task_tokens: dict[str, int] = generation.get("task_to_id", {})
        self._own_language: str = (generation.get("language") or "").strip("<|>")  # a fine-tuned model may name one
        self._max_prompt_tokens = config.max_target_positions // 2 - 1
        self._control_tokens = ControlTokens(self.tokenizer)

    def text_of(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.backend_tokenizer.decode([token for token in tokens if token < self.end_token]))

    def language(self, requested: str | None) -> str | None:
        """Returns the code of the language to transcribe in, or None if it is to be detected."""
        code = language_code(requested or self._own_language)
        if code and code not in (self.language_tokens or {ENGLISH}):
            raise invalid("language", f"this model does not know {shown(requested)}; give a code such as en")
        if not self.language_tokens:
            return ENGLISH
        return code or None

    def prompt(self, text: str) -> tuple[int, ...]:
        """Returns the tokens that stand before the start token, for a text that the recording continues."""
        if not text.strip():
            return ()
        escaped = self._control_tokens.escape(" " + text.strip())
        tokens = self._control_tokens.encode(escaped, add_special_tokens=False)
        if len(tokens) > self._max_prompt_tokens:
            warn("transcription_prompt", f"only its last {self._max_prompt_tokens} tokens count")
        return self.tokenizer.convert_tokens_to_ids("<|startofprev|>"), *tokens[-self._max_prompt_tokens :]

    def task(self, language: str, translate: bool) -> tuple[int, ...]:
        """Returns the start token, and the tokens that name the language and the task."""
        if not self.language_tokens:
            return (self.start_token,)
        task_token = self._task_tokens["translate" if translate else "transcribe"]
        return self.start_token, self.language_tokens[language], task_token
