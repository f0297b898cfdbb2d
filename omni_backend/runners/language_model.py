"""Adds chat templates, prompt truncation, structured output and tools to a runner that generates text."""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from typing import Any

from msgspec.structs import replace

from omni_backend.config.chat import Message
from omni_backend.config.fields import FieldError, checks_of, parse_fields
from omni_backend.config.params import TextParams
from omni_backend.config.query import CHECKPOINT_DEFAULTS, Query
from omni_backend.config.settings import StageConfig
from omni_backend.errors import StartError, invalid, warn
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.messages import Add
from omni_backend.runners.answers import Answers
from omni_backend.runners.autoregressive import GenerationState, TextGenerator
from omni_backend.text.chat_template import ChatTemplate, read_template
from omni_backend.text.detokenizer import CONTEXT
from omni_backend.text.reasoning import ReasoningFormat

FITTED_ANSWER_SHARE = 0.25  # With `fit_max_tokens`, truncation keeps at most this share of the context for the answer.


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """Reads the sampling defaults in generation_config.json. As in vLLM, they apply regardless of `do_sample`."""
    if not (checkpoint.folder / "generation_config.json").exists():
        return {}
    generation_config = checkpoint.read_json("generation_config.json")
    values = {name: generation_config.get(name) for name in CHECKPOINT_DEFAULTS}
    try:
        return parse_fields(checks_of(TextParams), values)
    except FieldError as error:
        raise StartError(
            f"model: in generation_config.json, {error}; mend it, or set generation_config=false"
        ) from None


class LanguageModel(TextGenerator):
    max_model_len: int

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: StageConfig,
        tokenizer: Any,
        vocab_size: int,
        eos: Collection[int | None],
        takes_parts: bool = False,
    ) -> None:
        super().__init__(tokenizer, vocab_size, eos)
        self.template = ChatTemplate(tokenizer, self.control_tokens, takes_parts)
        self._answers = Answers(self)
        if config.chat_template:
            tokenizer.chat_template = read_template(config.chat_template)
            self.template.check()
        elif not tokenizer.chat_template and (checkpoint.folder / "chat_template.json").exists():
            tokenizer.chat_template = checkpoint.read_json("chat_template.json")["chat_template"]
        self._defaults = sampling_defaults(checkpoint) if config.generation_config else {}

    def warm_up(self) -> None:
        self._answers.warm_up()

    @abstractmethod
    def prompt_tokens(self, query: Query) -> Sequence[int]:
        """Returns the tokens of the prompt that `prepare` would give the model."""

    def describe_prompt(self, query: Query) -> dict[str, Any]:
        """Answers the message `Tokenize`."""
        tokens = list(self.prompt_tokens(query))
        return {
            "tokens": tokens,
            "token_strs": self.tokenizer.convert_ids_to_tokens(tokens),
            "prompt": self.vocabulary.whole_text(tokens),
            "max_model_len": self.max_model_len,
        }

    def chat_tokens(
        self, messages: Sequence[Message], params: TextParams, mark_media: Callable[[Message], Message] | None = None
    ) -> list[int]:
        """Renders a chat with the model's template, and tokenizes it."""
        if not mark_media and any(message.videos for message in messages):
            raise invalid("video", "this model reads only text")
        text = self.template.render(messages, params, mark_media)
        return self.encode(text, add_special_tokens=bool(params.add_special_tokens))

    def fitting(self, query: Query, length: Callable[[Sequence[Message]], int]) -> Sequence[Message]:
        """Applies `truncation: auto`: drops the fewest of a chat's oldest turns that leave room for the answer.

        `length` counts the tokens of some messages. System messages and the last turn are always kept.
        """
        messages = query.messages
        params = query.params
        assert isinstance(params, TextParams)
        if params.truncation != "auto":
            return messages
        answer_tokens = params.max_tokens
        if params.fit_max_tokens:
            answer_tokens = min(answer_tokens, int(self.max_model_len * FITTED_ANSWER_SHARE))
        max_prompt_tokens = self.max_model_len - answer_tokens
        turn_starts = [index for index, message in enumerate(messages) if message.role == "user"]
        if length(messages) <= max_prompt_tokens or not turn_starts:
            return messages

        def kept_from(start: int) -> list[Message]:
            return [message for index, message in enumerate(messages) if index >= start or message.role == "system"]

        def fits_from(start: int) -> bool:
            return length(kept_from(start)) <= max_prompt_tokens

        first_turn = bisect_left(turn_starts, True, hi=len(turn_starts) - 1, key=fits_from)
        kept = kept_from(turn_starts[first_turn])
        if len(kept) < len(messages):
            warn("messages", f"the oldest {len(messages) - len(kept)} were left out, to fit in max_model_len")
        return kept

    def finish_prompt(self, tokens: Sequence[int], params: TextParams) -> Sequence[int]:
        """Applies `truncate_prompt_tokens`, which keeps the end of the prompt."""
        limit = params.truncate_prompt_tokens
        if limit is None:
            return tokens
        if limit < 0:  # The request asks for as many as fit.
            answer_tokens = 1 if params.fit_max_tokens else params.max_tokens
            limit = max(self.max_model_len - answer_tokens, 1)
        if len(tokens) > limit:
            warn("truncate_prompt_tokens", f"the prompt's first {len(tokens) - limit} tokens were left out")
        return tokens[-limit:]

    def start(self, add: Add, params: TextParams, prompt: Sequence[int], writes: bool = True) -> GenerationState:
        """Makes a request's generation state, with the checkpoint's sampling defaults, a grammar and parsers.

        A stage that only prefills passes `writes=False`, and gets no grammar or parser.
        """
        query = add.query
        defaults = {name: value for name, value in self._defaults.items() if name not in query.given}
        params = replace(params, **defaults)
        self.check_tokens("logit_bias", [token for token, _ in params.logit_bias])
        self.check_tokens("stop_token_ids", params.stop_token_ids)
        if not writes:
            return self.begin(add, params, prompt, self.max_model_len)
        reasoning = self._reasoning_format(query, prompt)
        calls = self.template.call_format(params)
        return self._answers.begin(add, params, prompt, self.max_model_len, thought=reasoning, calls=calls)

    def check_tokens(self, field: str, tokens: Collection[int]) -> None:
        """Refuses token ids that are outside the vocabulary."""
        highest = max(tokens, default=0)
        if highest >= self.size:
            raise invalid(field, f"has the token {highest}, and this model's vocabulary has {self.size}")

    def _reasoning_format(self, query: Query, prompt: Sequence[int]) -> ReasoningFormat | None:
        """Returns the format of the reasoning that the answer may start with, or None if it can have none."""
        reasoning = self.template.reasoning_format if query.chat else None
        if not reasoning:
            return None
        prompt_end = self.vocabulary.whole_text(prompt[-2 * CONTEXT :]).rstrip()
        if reasoning.answer_header:  # The model writes a header first, unless it continues a message.
            return reasoning if prompt_end.endswith((reasoning.gap, reasoning.closing)) else None
        if prompt_end.endswith(reasoning.closing):
            return None
        if prompt_end.endswith(reasoning.opening):
            return reasoning._replace(opening="")
        return reasoning
