"""Text generation, as one stage or as prefill and decode."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from jinja2 import TemplateError
from torch import Tensor

from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.config.settings import Role
from omni_backend.errors import Code, RequestError, invalid, shown
from omni_backend.kv.rows import RowSpec
from omni_backend.messages import Add, Logprob, Token
from omni_backend.models.causal_lm.decoder import Decoder
from omni_backend.models.causal_lm.detokenizer import Detokenizer
from omni_backend.models.checkpoint import Checkpoint
from omni_backend.scheduler.request import Job
from omni_backend.worker.cache import KVCache
from omni_backend.worker.device import Placement
from omni_backend.worker.result import Result
from omni_backend.worker.runner import Batch, Runner
from omni_backend.worker.sampling import Draw, sample


@dataclass(frozen=True)
class Writing(Draw):
    detokenizer: Detokenizer
    logprobs: int | None  # how many to give beside the chosen token's


Choice = tuple[int | None, Tensor]  # a token, and the logits that it was drawn from


class TextRunner(Runner[Writing]):
    def __init__(self, decoder: Decoder, role: Role) -> None:
        self._decoder = decoder
        self._role = role
        self.layers, self.heads, self.head_dim = decoder.layers, decoder.heads, decoder.head_dim
        self.max_model_len = decoder.max_len
        self.weight_bytes = decoder.weight_bytes
        self._vocabulary: int = decoder.config.vocab_size
        named = decoder.generation_config.eos_token_id
        named = [*(named if isinstance(named, list) else [named]), decoder.tokenizer.eos_token_id]
        self._eos = frozenset(token for token in named if token is not None and token < self._vocabulary)

    def prepare(self, add: Add) -> tuple[Job, Writing]:
        params = add.query.params
        assert isinstance(params, TextParams)
        tokens = add.rows[0].tokens if add.rows else (*self._tokenize(add.query), *add.delivered)
        prompt = tokens[: len(tokens) - len(add.delivered)]
        logprobs = 0 if params.logprobs is None and "cumulative_logprob" in add.query.returns else params.logprobs
        task = Writing(
            params, (add.query.seed, add.index), prompt, [], Detokenizer(self._text, prompt, params.stop), logprobs
        )
        for token in add.delivered:
            self._write(task, token)
        job = Job(
            (RowSpec(tokens, salt=params.cache_salt),),
            # The last token is computed again, for its logits.
            imported=(len(tokens) - 1,) if self._role.consumes else None,
            max_new_tokens=0 if self._role.produces else params.max_tokens - len(add.delivered),
        )
        return job, task

    def forward(self, batch: Batch[Writing], cache: KVCache) -> Sequence[Choice | None]:
        wanted = [index for index, (work, _) in enumerate(batch) if work.catches_up and not self._role.produces]
        logits = self._decoder.run([work.pieces[0] for work, _ in batch], cache, wanted)
        choices: list[Choice | None] = [None] * len(batch)
        if logits is not None:
            tokens = sample(logits, [batch[index][1] for index in wanted], self._eos)
            for index, token, row in zip(wanted, tokens, logits, strict=True):
                choices[index] = token, row
        return choices

    def advance(self, task: Writing, output: Choice | None) -> Result:
        if output is None:
            return Result(done=True)
        token, logits = output
        if token is None:
            raise RequestError(Code.INTERNAL, "the model's output is not finite; try dtype float32")
        text, reason = self._write(task, token)
        logprobs = None if task.logprobs is None else self._logprobs(logits, token, task.logprobs)
        return Result(token, reason is not None, Token(token, text, len(task.prompt), reason, logprobs))

    def _write(self, task: Writing, token: int) -> tuple[str, str | None]:
        """The new text, and the reason to finish if there is one."""
        task.written.append(token)
        ended = token in self._eos and not task.params.ignore_eos
        full = len(task.written) >= task.params.max_tokens
        text = task.detokenizer.push(
            None if ended else token, ended or full, len(task.written) > task.params.min_tokens
        )
        return text, "stop" if ended or task.detokenizer.stopped else "length" if full else None

    def _text(self, tokens: list[int]) -> str:
        return str(self._decoder.tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=True))

    def _tokenize(self, query: Query) -> list[int]:
        tokenizer, prompt = self._decoder.tokenizer, query.prompt
        if query.images:
            raise invalid("image", "this model reads only text")
        if query.messages:
            if not tokenizer.chat_template:
                raise invalid("messages", "this model has no chat template; use text_input")
            try:
                chat = msgspec.to_builtins(list(query.messages))
                prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
            except TemplateError as error:
                raise invalid("messages", f"the model's chat template refuses them: {shown(str(error))}") from None
        tokens: list[int] = tokenizer.encode(prompt, add_special_tokens=not query.messages, verbose=False)
        if max(tokens, default=0) >= self._vocabulary:
            raise invalid("text_input", "has a token that the tokenizer knows and the model does not")
        return tokens

    def _logprobs(self, logits: Tensor, token: int, top: int) -> dict[int, Logprob]:
        scores = logits.log_softmax(0)
        decode = self._decoder.tokenizer.decode
        return {
            each: Logprob(float(scores[each]), int((scores > scores[each]).sum()) + 1, decode([each]))
            for each in (token, *scores.topk(min(top, len(scores))).indices.tolist())
        }


def load(checkpoint: Checkpoint, role: Role, placement: Placement) -> TextRunner:
    return TextRunner(Decoder(checkpoint, placement, writes=not role.produces), role)
