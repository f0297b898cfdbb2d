"""Text generation, as one stage or as prefill and decode."""

import secrets
from collections.abc import Sequence

from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import last_of
from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.messages import Add
from omni_backend.models.causal_lm.decoder import Decoder
from omni_backend.ops.device import Placement
from omni_backend.runners.autoregressive import GenerationState
from omni_backend.runners.base import Batch, OverlappingRunner
from omni_backend.runners.language_model import LanguageModel
from omni_backend.sampling.logprobs import PromptScores
from omni_backend.sampling.sampler import Latest, Pending, SamplerOutput, latest_of, sample
from omni_backend.scheduler.output import ScheduledSequence
from omni_backend.scheduler.request import RequestSpec
from omni_backend.text.clauses import Clauses
from omni_backend.text.spoken_text import speakable

MAX_PROMPT_LOGPROBS = 1 << 18  # in one answer


class TextRunner(LanguageModel, OverlappingRunner[GenerationState]):
    def __init__(
        self, checkpoint: Checkpoint, decoder: Decoder, role: Role, config: StageConfig, takes_parts: bool = False
    ) -> None:
        super().__init__(checkpoint, config, decoder.tokenizer, decoder.config.vocab_size, decoder.eos, takes_parts)
        self._decoder = decoder
        self._role = role
        self._config = config
        self.layers = decoder.layers
        self.heads = decoder.heads
        self.head_dim = decoder.head_dim
        self.stack = decoder.stack
        self.max_model_len = decoder.max_len
        self.vocab_size = 0 if role.produces else decoder.config.vocab_size
        self.weight_bytes = decoder.weight_bytes

    def prepare(self, add: Add) -> tuple[RequestSpec, GenerationState]:
        seq = add.seqs[0].tokens if add.seqs else (*self.prompt_tokens(add.query), *add.delivered)
        return self._job(add, seq, seq[: len(seq) - len(add.delivered)])

    def launch(self, batch: Batch[GenerationState], cache: KVCache, pending: Pending | None) -> SamplerOutput:
        seqs = [scheduled.seqs[0] for scheduled, _ in batch]
        tasks = [task for _, task in batch]
        wanted = [index for index, (each, _) in enumerate(batch) if each.catches_up] if self.vocab_size else []
        scored = [index for index, task in enumerate(tasks) if task.prompt_scores]
        latest = latest_of(pending)
        hidden = self._hidden(seqs, tasks, cache, latest, keys_only=not (wanted or scored))
        for index in scored:
            first = sum(len(seq.tokens) for seq in seqs[:index])
            scores = tasks[index].prompt_scores
            assert scores is not None
            scores.add(seqs[index].start, hidden[first : first + len(seqs[index].tokens)], self._decoder.logits)
        logits = self._decoder.logits(last_of(seqs, wanted, hidden)) if wanted else None
        return sample(self._decoder.stack.kernels.ops.sample, logits, tasks, wanted, latest)

    def chunks(self, task: GenerationState, fresh: list[tuple[int, str]]) -> Sequence[str]:
        assert task.clauses is not None
        return task.clauses.push("".join(text for _, text in fresh), task.finish_reason is not None)

    def process(self, chunk: str) -> str:
        return speakable(chunk)

    def _hidden(
        self,
        seqs: Sequence[ScheduledSequence],
        tasks: Sequence[GenerationState],
        cache: KVCache,
        latest: Latest | None,
        keys_only: bool,
    ) -> Tensor:
        return self._decoder.hidden(seqs, cache, latest, keys_only)

    def _job(self, add: Add, seq: tuple[int, ...], prompt: Sequence[int]) -> tuple[RequestSpec, GenerationState]:
        params = add.query.params
        role = self._role
        assert isinstance(params, TextParams)
        task = self.start(add, params, prompt, writes=not role.produces)
        task.clauses = Clauses(self._config) if add.streams else None
        salt = add.seqs[0].salt if add.seqs else params.cache_salt
        reused = len(seq) - 1  # the last token gives the logits
        if params.prompt_logprobs is not None and not (add.delivered or add.index):
            if (count := len(prompt) * (params.prompt_logprobs + 1)) > MAX_PROMPT_LOGPROBS:
                raise invalid("prompt_logprobs", f"would be {count}, and the limit is {MAX_PROMPT_LOGPROBS}")
            # Pages hold no logits, so this request shares none.
            salt = salt if add.seqs else secrets.token_hex(16)
            reused = 0
            task.prompt_scores = None if role.produces else PromptScores(prompt, params.prompt_logprobs)
        job = RequestSpec(
            (SequenceSpec(seq, salt=salt),),
            imported=(reused,) if role.consumes else None,
            max_new_tokens=0 if role.produces else task.tokens_left,
        )
        return job, task

    def prompt_tokens(self, query: Query) -> Sequence[int]:
        params = query.params
        assert isinstance(params, TextParams)
        if query.images or any(message.images for message in query.messages):
            raise invalid("image", "this model reads only text")
        if any(message.audio for message in query.messages):
            raise invalid("audio", "this pipeline has no stage that transcribes")
        if tokens := list(params.prompt_token_ids):
            self.check_tokens("prompt_token_ids", tokens)
        elif query.messages:
            tokens = self.chat_tokens(self.fitting(query, lambda some: len(self.chat_tokens(some, params))), params)
        else:
            tokens = self.encode(query.prompt, add_special_tokens=params.add_special_tokens is not False)
        return self.finish_prompt(tokens, params)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> TextRunner:
    return TextRunner(checkpoint, Decoder(checkpoint, placement, writes=not role.produces), role, config)
