"""Generates text with a language model, as one stage or as a prefill stage and a decode stage."""

import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import TextParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import StageConfig
from omni_backend.errors import invalid
from omni_backend.kv.sequences import SequenceSpec
from omni_backend.layers.causal_lm import CausalLM
from omni_backend.loading.adapters import peft_adapters
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.text_config import configured_eos, read_causal_config
from omni_backend.loading.tokenizer import load_tokenizer
from omni_backend.loading.weights import open_weights
from omni_backend.messages import Add
from omni_backend.ops.device import Placement
from omni_backend.runners.autoregressive import GenerationState
from omni_backend.runners.base import Batch, OverlappingRunner, RunnerSpec
from omni_backend.runners.language_model import LanguageModel
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.runners.sampling_step import SamplingStep
from omni_backend.sampling.logprobs import PromptScores
from omni_backend.sampling.sampler import Pending, SamplerOutput
from omni_backend.scheduler.request import RequestSpec
from omni_backend.text.clauses import Clauses
from omni_backend.text.spoken_text import speakable

MAX_PROMPT_LOGPROBS = 1 << 18  # in one answer


def load_causal_lm(
    model_class: Callable[..., CausalLM],
    checkpoint: Checkpoint,
    placement: Placement,
    config: Any,
    prefix: str | None = None,
    has_head: bool = True,
) -> ModelRunner[CausalLM]:
    """Builds a language model from transformers' `config`. `prefix` is its name in a checkpoint with other parts."""
    weights = open_weights(checkpoint, placement, accepts_quantized=True)
    if prefix is None:
        prefix = "" if weights.has("norm.weight") else "model"  # some are saved without their class's prefix
    model = model_class(config, weights, placement, prefix, has_head)
    adaptable = rf"{re.escape(prefix)}\.{model.adaptable}"
    return ModelRunner(model, peft_adapters(checkpoint, weights, adaptable))


class TextRunner(LanguageModel, OverlappingRunner[GenerationState]):
    def __init__(
        self,
        checkpoint: Checkpoint,
        model_runner: ModelRunner[CausalLM],
        role: Role,
        config: StageConfig,
        takes_parts: bool = False,
    ) -> None:
        model = model_runner.model
        tokenizer = load_tokenizer(checkpoint.folder)
        eos = [*configured_eos(checkpoint, model.config), tokenizer.eos_token_id]
        super().__init__(checkpoint, config, tokenizer, model.config.vocab_size, eos, takes_parts)
        self._model = model
        self._model_runner = model_runner
        self._role = role
        self._config = config
        vocab_size = 0 if role.produces else model.config.vocab_size  # a prefill stage samples nothing
        self.spec = RunnerSpec.paged(model_runner, max_model_len=model.max_model_len, vocab_size=vocab_size)

    def prepare(self, add: Add) -> tuple[RequestSpec, GenerationState]:
        seq = add.seqs[0].tokens if add.seqs else (*self.prompt_tokens(add.query), *add.delivered)
        prompt = seq[: len(seq) - len(add.delivered)]
        return self._job(add, seq, prompt)

    def launch(self, batch: Batch[GenerationState], cache: KVCache, pending: Pending | None) -> SamplerOutput:
        tasks = [task for _, task in batch]
        states = [None] * len(tasks) if self._role.produces else tasks
        step = SamplingStep(self._model, batch, states, pending)
        scored = [index for index, task in enumerate(tasks) if task.prompt_scores]
        hidden = self._hidden(step, tasks, cache, keys_only=not (step.sampling_requests or scored))
        for index in scored:
            scores = tasks[index].prompt_scores
            assert scores is not None
            seq = step.seqs[index]
            first = step.metadata.first_tokens[index]
            scores.add(seq.start, hidden[first : first + len(seq.tokens)], self._model.compute_logits)
        return step.sample(hidden, self._model.compute_logits)

    def chunks(self, task: GenerationState, fresh: list[tuple[int, str]]) -> Sequence[str]:
        assert task.clauses is not None
        return task.clauses.push("".join(text for _, text in fresh), task.finish_reason is not None)

    def process(self, chunk: str) -> str:
        return speakable(chunk)

    def _hidden(self, step: SamplingStep, tasks: Sequence[GenerationState], cache: KVCache, keys_only: bool) -> Tensor:
        """Embeds the step's tokens, and returns the last block's output."""
        hidden, cos_sin = self._model.step_inputs(step.input_tokens(), step.metadata.kv_lens - 1)
        return self._model_runner.run(ModelInput(hidden, cos_sin, step.metadata, cache, keys_only=keys_only))

    def _job(self, add: Add, seq: tuple[int, ...], prompt: Sequence[int]) -> tuple[RequestSpec, GenerationState]:
        """Describes a request to the scheduler. `seq` is its prompt, and what was delivered before a restart."""
        params = add.query.params
        assert isinstance(params, TextParams)
        role = self._role
        task = self.start(add, params, prompt, writes=not role.produces)
        task.clauses = Clauses(self._config) if add.streams else None
        salt = add.seqs[0].salt if add.seqs else params.cache_salt
        imported_tokens = len(seq) - 1  # the last token is computed again, for its logits
        if params.prompt_logprobs is not None and not add.delivered and add.index == 0:
            count = len(prompt) * (params.prompt_logprobs + 1)
            if count > MAX_PROMPT_LOGPROBS:
                raise invalid("prompt_logprobs", f"would be {count}, and the limit is {MAX_PROMPT_LOGPROBS}")
            # Pages hold no logits, so this request takes none from the prefix cache or from a handoff.
            imported_tokens = 0
            if not add.seqs:
                salt = secrets.token_hex(16)
            if not role.produces:
                task.prompt_scores = PromptScores(prompt, params.prompt_logprobs)
        request = RequestSpec(
            (SequenceSpec(seq, salt=salt),),
            imported=(imported_tokens,) if role.consumes else None,
            max_new_tokens=0 if role.produces else task.tokens_left,
        )
        return request, task

    def prompt_tokens(self, query: Query) -> Sequence[int]:
        params = query.params
        assert isinstance(params, TextParams)
        if query.images or any(message.images for message in query.messages):
            raise invalid("image", "this model reads only text")
        if any(message.audio for message in query.messages):
            raise invalid("audio", "this pipeline has no stage that transcribes")
        if params.prompt_token_ids:
            tokens = list(params.prompt_token_ids)
            self.check_tokens("prompt_token_ids", tokens)
        elif query.messages:
            messages = self.fitting(query, lambda kept: len(self.chat_tokens(kept, params)))
            tokens = self.chat_tokens(messages, params)
        else:
            tokens = self.encode(query.prompt, add_special_tokens=params.add_special_tokens is not False)
        return self.finish_prompt(tokens, params)


def load_text_runner(
    model_class: Callable[..., CausalLM], checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig
) -> TextRunner:
    """Loads a stage for a checkpoint that holds only a language model."""
    model_config = read_causal_config(checkpoint)
    model_runner = load_causal_lm(model_class, checkpoint, placement, model_config, has_head=not role.produces)
    return TextRunner(checkpoint, model_runner, role, config)
