"""Text generation, as one stage or as prefill and decode."""

from collections.abc import Sequence

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid
from omni_backend.kv.rows import RowSpec
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.messages import Add
from omni_backend.models.causal_lm.decoder import Decoder
from omni_backend.ops.device import Placement
from omni_backend.runners.autoregressive import GenerationState, TextGenerator
from omni_backend.runners.clauses import Clauses, speakable
from omni_backend.scheduler.request import Job
from omni_backend.worker.runner import Batch, OverlappingRunner, Pending
from omni_backend.worker.sampler import Draws, latest_of, sample


class TextRunner(TextGenerator, OverlappingRunner[GenerationState]):
    def __init__(self, decoder: Decoder, role: Role, config: StageConfig) -> None:
        eos = decoder.generation_config.eos_token_id
        eos = [*(eos if isinstance(eos, list) else [eos]), decoder.tokenizer.eos_token_id]
        super().__init__(decoder.tokenizer, decoder.config.vocab_size, eos)
        self._decoder = decoder
        self._role = role
        self._config = config
        self.layers, self.heads, self.head_dim = decoder.layers, decoder.heads, decoder.head_dim
        self.stack, self.max_model_len = decoder.stack, decoder.max_len
        self.vocab_size = 0 if role.produces else decoder.config.vocab_size
        self.weight_bytes = decoder.weight_bytes

    def prepare(self, add: Add) -> tuple[Job, GenerationState]:
        params = add.query.params
        assert isinstance(params, TextParams)
        tokens = add.rows[0].tokens if add.rows else (*self._tokenize(add.query), *add.delivered)
        task = self.begin(add, params, tokens[: len(tokens) - len(add.delivered)], self.max_model_len)
        task.family = Clauses(self._config) if add.streams else None
        job = Job(
            (RowSpec(tokens, salt=params.cache_salt),),
            # The last token is computed again, for its logits.
            imported=(len(tokens) - 1,) if self._role.consumes else None,
            max_new_tokens=0 if self._role.produces else task.tokens_left,
        )
        return job, task

    def launch(self, batch: Batch[GenerationState], cache: KVCache, pending: Pending | None) -> Draws:
        wanted = [index for index, (each, _) in enumerate(batch) if each.catches_up] if self.vocab_size else []
        latest = latest_of(pending)
        logits = self._decoder.run([scheduled.rows[0] for scheduled, _ in batch], cache, wanted, latest)
        return sample(self._decoder.stack.kernels.ops.sample, logits, [task for _, task in batch], wanted, latest)

    def chunks(self, task: GenerationState, fresh: list[tuple[int, str]]) -> Sequence[str]:
        clauses: Clauses = task.family
        return clauses.push("".join(text for _, text in fresh), task.finish_reason is not None)

    def process(self, chunk: str) -> str:
        return speakable(chunk)

    def _tokenize(self, query: Query) -> list[int]:
        if query.images or any(message.images for message in query.messages):
            raise invalid("image", "this model reads only text")
        if any(message.audio for message in query.messages):
            raise invalid("audio", "this pipeline has no stage that transcribes")
        if not query.messages:
            return self.encode(query.prompt, add_special_tokens=True)
        chat = [{"role": message.role, "content": message.content} for message in query.messages]
        return self.encode(self.chat(chat), add_special_tokens=False)


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> TextRunner:
    return TextRunner(Decoder(checkpoint, placement, writes=not role.produces), role, config)
