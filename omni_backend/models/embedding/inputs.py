"""Turns a request's texts into the sequences that the transformer reads: with their prompts, and cut to length."""

from collections.abc import Iterable
from typing import NamedTuple

from omni_backend.config.params import EmbeddingParams
from omni_backend.config.query import Query
from omni_backend.errors import invalid, shown, too_long, warn
from omni_backend.models.embedding.modules import Modules
from omni_backend.models.embedding.pair_template import PairTemplate
from omni_backend.models.embedding.tokenizer import TextTokenizer, Tokens

DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # The first of these that a checkpoint has is for documents.


class Input(NamedTuple):
    """Holds one sequence for the transformer."""

    tokens: Tokens
    skipped: int = 0  # its first tokens, which are the prompt's, if the pooling leaves them out


class InputBuilder:
    def __init__(
        self,
        tokenizer: TextTokenizer,
        template: PairTemplate | None,
        modules: Modules,
        max_length: int,
        vocab_size: int,
    ) -> None:
        self._template = template
        self._tokenizer = tokenizer
        self._modules = modules
        self._max_length = max_length
        self._vocab_size = vocab_size

    def build(self, query: Query, params: EmbeddingParams) -> list[Input]:
        """Returns a sequence for each text. If an embedding model is to score them, the query's comes first."""
        length = self._length(params)
        if query.rerank_query is None:
            if params.prompt_token_ids:
                sequences = [Input(self._tokenizer.given(ids, length)) for ids in params.prompt_token_ids]
            else:
                sequences = self._with_prompt(query.texts, self._prompt(params.prompt_name), length)
            self._check("text_input", sequences, params)
            return sequences
        if self._modules.is_cross_encoder:
            prompt = self._prompt(params.prompt_name)
            if self._template:
                tokenized = self._template.pairs(prompt, query.rerank_query, query.texts, length)
            else:
                tokenized = self._tokenizer.pairs(prompt + query.rerank_query, query.texts, length)
            pairs = [Input(tokens) for tokens in tokenized]
            self._check("text_input", pairs, params)
            return pairs
        queries = self._with_prompt([query.rerank_query], self._prompt(params.prompt_name, ["query"]), length)
        documents = self._with_prompt(query.texts, self._prompt(None, DOCUMENT_PROMPTS), length)
        self._check("query", queries, params)
        self._check("text_input", documents, params)
        return queries + documents

    def _length(self, params: EmbeddingParams) -> int:
        """Returns the length to which the request's sequences are cut."""
        asked = params.truncate_prompt_tokens
        length = self._max_length if asked in (None, -1) else asked
        if length > self._max_length:
            raise invalid("truncate_prompt_tokens", f"is {length}, and max_model_len is {self._max_length}")
        special_tokens = self._tokenizer.num_special_tokens(2 if self._modules.is_cross_encoder else 1)
        if length <= special_tokens:
            raise invalid("truncate_prompt_tokens", f"must leave room beside the {special_tokens} special tokens")
        return length

    def _prompt(self, name: str | None, usual_names: Iterable[str] = ()) -> str:
        """Returns the prompt with this name, or else the first usual one that exists, or else the default one."""
        prompts = self._modules.prompts
        if name is None:
            name = next((usual for usual in usual_names if usual in prompts), self._modules.default_prompt_name)
            return prompts.get(name or "", "")
        if name in prompts:
            return prompts[name]
        if name in ("query", "document"):  # sentence-transformers takes these two names for any model
            warn("prompt_name", "has no effect, since this model has no such prompt")
            return ""
        raise invalid("prompt_name", f"this model has {', '.join(prompts) or 'no prompts'}, and not {shown(name)}")

    def _with_prompt(self, texts: Iterable[str], prompt: str, length: int) -> list[Input]:
        skipped = 0 if self._modules.pools_prompt else self._tokenizer.prompt_length(prompt, length)
        prompted = [prompt + text for text in texts]
        return [Input(tokens, skipped) for tokens in self._tokenizer.texts(prompted, length)]

    def _check(self, field: str, sequences: list[Input], params: EmbeddingParams) -> None:
        """Refuses a sequence that the model cannot read, and reports those that were cut without being asked to."""
        cut = []
        for index, (tokens, skipped) in enumerate(sequences):
            if len(tokens.ids) <= skipped:
                raise invalid(field, f"item {index} has no tokens")
            if tokens.ids.max() >= self._vocab_size:
                cause = f"the model's vocabulary has {self._vocab_size}"
                raise invalid(field, f"item {index} has the token id {tokens.ids.max()}, and {cause}")
            if tokens.full_length > len(tokens.ids):
                cut.append(index)
        if not cut or params.truncate_prompt_tokens is not None:
            return
        limit = self._max_length
        cause = f"item {cut[0]} has {sequences[cut[0]].tokens.full_length} tokens, and max_model_len is {limit}"
        if params.truncation == "disabled":
            raise too_long(field, cause, limit)
        warn(field, f"{len(cut)} of {len(sequences)} items were truncated; {cause}")
