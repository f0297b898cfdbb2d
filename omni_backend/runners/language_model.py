"""What a stage that answers a chat or goes on from a prompt has beyond writing: templates, grammars and tools."""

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


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """As in vLLM, they apply whatever `do_sample` says."""
    if not (checkpoint.folder / "generation_config.json").exists():
        return {}
    found = checkpoint.read_json("generation_config.json")
    try:
        return parse_fields(checks_of(TextParams), {name: found.get(name) for name in CHECKPOINT_DEFAULTS})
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
        vocabulary: int,
        eos: Collection[int | None],
        takes_parts: bool = False,
    ) -> None:
        super().__init__(tokenizer, vocabulary, eos)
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
        text = self.template.render(messages, params, mark_media)
        return self.encode(text, add_special_tokens=bool(params.add_special_tokens))

    def fitting(self, query: Query, length: Callable[[Sequence[Message]], int]) -> Sequence[Message]:
        """The messages, without as many of the oldest turns as `truncation` needs gone to leave room for an answer."""
        messages = query.messages
        params = query.params
        assert isinstance(params, TextParams)
        if params.truncation != "auto":
            return messages
        room = self.max_model_len - min(
            params.max_tokens, self.max_model_len // 4 if params.fit_max_tokens else 1 << 30
        )

        def from_(start: int) -> list[Message]:
            return [message for at, message in enumerate(messages) if at >= start or message.role == "system"]

        if length(messages) <= room or not (starts := [at for at, each in enumerate(messages) if each.role == "user"]):
            return messages
        kept = from_(starts[bisect_left(starts, True, hi=len(starts) - 1, key=lambda at: length(from_(at)) <= room)])
        if len(kept) < len(messages):
            warn("messages", f"the oldest {len(messages) - len(kept)} were left out, to fit in max_model_len")
        return kept

    def finish_prompt(self, tokens: Sequence[int], params: TextParams) -> Sequence[int]:
        """Applies `truncate_prompt_tokens`."""
        if (most := params.truncate_prompt_tokens) is not None:
            most = (
                max(self.max_model_len - (1 if params.fit_max_tokens else params.max_tokens), 1) if most < 0 else most
            )
            if len(tokens) > most:
                warn("truncate_prompt_tokens", f"the prompt's first {len(tokens) - most} tokens were left out")
            tokens = tokens[-most:]
        return tokens

    def start(self, add: Add, params: TextParams, prompt: Sequence[int], writes: bool = True) -> GenerationState:
        """As `begin`, with all that a request may ask of a language model."""
        query = add.query
        params = replace(params, **{name: value for name, value in self._defaults.items() if name not in query.given})
        for field, tokens in (("logit_bias", dict(params.logit_bias)), ("stop_token_ids", params.stop_token_ids)):
            self.check_tokens(field, tokens)
        if not writes:
            return self.begin(add, params, prompt, self.max_model_len)
        thought = self._thought(query, prompt)
        calls = self.template.call_format(params)
        return self._answers.begin(add, params, prompt, self.max_model_len, thought=thought, calls=calls)

    def check_tokens(self, field: str, tokens: Collection[int]) -> None:
        if (highest := max(tokens, default=0)) >= self.size:
            raise invalid(field, f"has the token {highest}, and this model's vocabulary has {self.size}")

    def _thought(self, query: Query, prompt: Sequence[int]) -> tuple[str, str] | None:
        """The marks of a thought that the answer may start with. The first is empty if the prompt ends in it."""
        if not (query.chat and (marks := self.template.thought_marks)):
            return None
        end = self.vocabulary.whole_text(prompt[-2 * CONTEXT :]).rstrip()
        opening, closing = marks
        if end.endswith(closing):
            return None
        if end.endswith(opening):
            return "", closing
        return marks
