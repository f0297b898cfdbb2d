"""Runs an image-text model, and renders its chats as transformers' processor does."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from omni_backend.config.chat import Message
from omni_backend.config.params import TextParams
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid
from omni_backend.layers.causal_lm import CausalLM
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.models.transformers_backend.images import LibraryEncoder
from omni_backend.runners.media_prompt import Prompt
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.vision_runner import VisionRunner


class ImageTextRunner(VisionRunner):
    def __init__(
        self,
        checkpoint: Checkpoint,
        model_runner: ModelRunner[CausalLM],
        role: Role,
        config: StageConfig,
        *,
        encoder: LibraryEncoder,
        processor: Any,
    ) -> None:
        super().__init__(checkpoint, model_runner, role, config, encoder_class=lambda *_: encoder, whole_config=None)
        # The tokenizer may have a template of its own, which is for text alone.
        if isinstance(processor.chat_template, str) and not config.chat_template:
            self.tokenizer.chat_template = processor.chat_template
        self._takes_several = encoder.handling.takes_several
        self._adds_special_tokens = getattr(processor, "text_kwargs", {}).get("add_special_tokens", True)

    def chat_tokens(
        self, messages: Sequence[Message], params: TextParams, mark_media: Callable[[Message], Message] | None = None
    ) -> list[int]:
        return super().chat_tokens(messages, self._with_special_tokens(messages, params), mark_media)

    def _prompt(self, messages: Sequence[Message], params: TextParams, limit: float) -> Prompt:
        if not self._takes_several and sum(len(message.images) for message in messages) > 1:
            raise invalid("image", "the transformers backend takes only one in a chat with this model")
        return super()._prompt(messages, self._with_special_tokens(messages, params), limit)

    def _with_special_tokens(self, messages: Sequence[Message], params: TextParams) -> TextParams:
        """A processor adds the tokenizer's special tokens to a chat, unless its template has written the first one."""
        if params.add_special_tokens is not None or not self._adds_special_tokens:
            return params
        bos = self.tokenizer.bos_token
        has_bos = bos is not None and self.template.render(messages, params).startswith(bos)
        return structs.replace(params, add_special_tokens=not has_bos)
