"""Embeds texts, or scores them for a query. A step packs the texts of several requests."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.attention.cache import KVCache
from omni_backend.config.params import EmbeddingParams
from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.config.settings import WHOLE_CHECKPOINT, StageConfig
from omni_backend.errors import StartError, invalid
from omni_backend.executor.result import Result
from omni_backend.layers.model import weight_bytes
from omni_backend.loading.checkpoint import Checkpoint
from omni_backend.loading.weights import open_weights
from omni_backend.messages import Add, EmbeddingOutput, Report
from omni_backend.models.embedding.inputs import Input, InputBuilder
from omni_backend.models.embedding.loading import load_transformer, read_config
from omni_backend.models.embedding.modules import Modules, NormalizeConfig, read_modules
from omni_backend.models.embedding.pair_template import PairTemplate
from omni_backend.models.embedding.pooling import Dense, Normalize, activation_of
from omni_backend.models.embedding.tokenizer import TextTokenizer
from omni_backend.models.embedding.transformer import Sequences
from omni_backend.ops.device import Placement, download
from omni_backend.runners.base import Batch, Runner, RunnerSpec
from omni_backend.scheduler.request import RequestSpec

# The tokens that a step is filled to. A larger step is no faster for each token, and makes a short request wait longer.
CPU_STEP_TOKENS = 512  # for each thread
GPU_STEP_TOKENS = 16_384


@dataclass
class Task:
    query: Query
    params: EmbeddingParams
    steps: list[list[Input]]  # the sequences that each of the request's steps computes
    outputs: list[Tensor] = field(default_factory=list)  # of each step so far, with a row for each sequence

    @property
    def next_step(self) -> list[Input]:
        return self.steps[len(self.outputs)]


class EmbeddingRunner(Runner[Task]):
    def __init__(self, checkpoint: Checkpoint, modules: Modules, placement: Placement, stage: StageConfig) -> None:
        config = read_config(checkpoint, stage.model_impl)
        tokenizer = TextTokenizer(checkpoint.folder, modules.lower_case)
        uses_template = tokenizer.has_chat_template if modules.uses_template is None else modules.uses_template
        template = PairTemplate(checkpoint.folder) if uses_template else None
        self._modules = modules
        self._transformer = load_transformer(
            checkpoint, config, modules, placement, stage.model_impl, tokenizer.has_types
        )

        # The head is what follows the pooling. A last Normalize is left to `_embeddings`, since a request may skip it.
        self._normalizes = modules.after_pooling[-1:] == (NormalizeConfig(),)
        self._width = config.hidden_size * len(modules.pooling)
        self._head = nn.Sequential()
        head_modules = modules.after_pooling[:-1] if self._normalizes else modules.after_pooling
        for module in head_modules:
            if isinstance(module, NormalizeConfig):
                self._head.append(Normalize())
                continue
            if module.inputs != self._width:
                raise StartError(f"model: {module.folder} takes {module.inputs} values, and gets {self._width}")
            self._head.append(Dense(open_weights(checkpoint, placement, module.folder), placement, module))
            self._width = module.outputs
        self._score_activation = activation_of(modules.score_activation or "torch.nn.Identity")

        max_length = _max_length(
            stage, modules.max_seq_length or tokenizer.model_max_length, self._transformer.max_model_len
        )
        self._sequences = InputBuilder(tokenizer, template, modules, max_length, config.vocab_size)
        saturation = GPU_STEP_TOKENS if placement.device.type != "cpu" else CPU_STEP_TOKENS * placement.threads
        budget = stage.max_num_batched_tokens or max(2 * saturation, max_length)
        if budget < max_length:
            cause = f"a text is never split over steps, so raise it to {max_length}, or lower max_model_len"
            raise StartError(f"max_num_batched_tokens: {cause}")
        self._transformer.reserve(budget)
        self._step_tokens = min(saturation, budget)
        self.spec = RunnerSpec(
            model_runner=self._transformer.model_runner,
            weight_bytes=self._transformer.weight_bytes + weight_bytes(self._head),
            workspace_bytes=self._transformer.workspace_bytes(budget, max_length),
            max_model_len=max_length,
            max_num_batched_tokens=budget,
            saturation=self._step_tokens,
        )

    def prepare(self, add: Add) -> tuple[RequestSpec, Task]:
        query = add.query
        params = query.params
        assert isinstance(params, EmbeddingParams)
        if self._modules.is_cross_encoder and query.rerank_query is None:
            raise invalid("model", "is a cross-encoder, which scores texts for a query and gives no embeddings")
        width = min(self._modules.truncate_dim or self._width, self._width)
        if params.dimensions and params.dimensions > width:
            raise invalid("dimensions", f"is {params.dimensions}, and this model's embeddings have {width}")
        steps = _split(self._sequences.build(query, params), self._step_tokens)
        job = RequestSpec((), step_tokens=max(map(_count_tokens, steps)), steps=len(steps))
        return job, Task(query, params, steps)

    def forward(self, batch: Batch[Task], cache: KVCache) -> list[Tensor]:
        steps = [task.next_step for _, task in batch]
        sequences = [sequence for step in steps for sequence in step]
        ids = np.concatenate([sequence.tokens.ids for sequence in sequences])
        types = np.concatenate([sequence.tokens.types for sequence in sequences])
        lengths = np.array([len(sequence.tokens.ids) for sequence in sequences])
        skipped = np.array([sequence.skipped for sequence in sequences])
        rows = self._head(self._transformer(Sequences(ids, types, lengths, skipped)))
        return list(download(rows).split([len(step) for step in steps]))

    def advance(self, task: Task, output: Tensor) -> Result:
        task.outputs.append(output)
        if len(task.outputs) < len(task.steps):
            return Result()
        rows = torch.cat(task.outputs)
        if not rows.isfinite().all():
            raise ArithmeticError("the model's output is not finite; a wider dtype may help")
        report = None
        if task.query.rerank_query is None:
            rows = self._embeddings(rows, task.params)
            report = Report(facts={"dimensions": rows.shape[1]})
        else:
            rows = self._scores(rows, task.params)
        prompt_tokens = sum(map(_count_tokens, task.steps))
        return Result(
            done=True, output=EmbeddingOutput(rows.numpy().tobytes(), rows.shape[1], prompt_tokens), report=report
        )

    def _embeddings(self, rows: Tensor, params: EmbeddingParams) -> Tensor:
        if self._normalizes and params.normalize is not False:
            rows = F.normalize(rows, dim=1)
        rows = rows[:, : params.dimensions or self._modules.truncate_dim]
        # As in OpenAI's API, an embedding of length 1 still has that length when `dimensions` has shortened it.
        is_shortened = self._normalizes and params.dimensions is not None
        normalizes_again = is_shortened if params.normalize is None else params.normalize
        return F.normalize(rows, dim=1) if normalizes_again else rows

    def _scores(self, rows: Tensor, params: EmbeddingParams) -> Tensor:
        """Returns a column of scores. An embedding model's first row is the query's, and its scores are cosines."""
        if self._modules.is_cross_encoder:
            return self._score_activation(rows) if params.use_activation else rows
        unit_rows = F.normalize(rows[:, : self._modules.truncate_dim], dim=1)
        return (unit_rows[1:] @ unit_rows[:1].T).clamp(-1, 1)  # Rounding may take a cosine past 1.


def _max_length(stage: StageConfig, usual: int, longest: int) -> int:
    """Returns the length at which texts are truncated. `usual` is the checkpoint's, and `longest` is the model's."""
    if stage.max_model_len is None:
        return min(usual, longest)
    if stage.max_model_len == WHOLE_CHECKPOINT:
        return longest
    if stage.max_model_len > longest:
        raise StartError(f"max_model_len: {stage.max_model_len} is more than the {longest} that this model can take")
    return stage.max_model_len


def _count_tokens(sequences: list[Input]) -> int:
    return sum(len(sequence.tokens.ids) for sequence in sequences)


def _split(sequences: list[Input], step_tokens: int) -> list[list[Input]]:
    """Groups consecutive sequences into steps of at most `step_tokens`. A longer sequence gets a step of its own."""
    steps: list[list[Input]] = []
    room = 0
    for sequence in sequences:
        length = len(sequence.tokens.ids)
        if length > room:
            steps.append([])
            room = step_tokens
        steps[-1].append(sequence)
        room -= length
    return steps


def load(checkpoint: Checkpoint, role: Role, placement: Placement, config: StageConfig) -> EmbeddingRunner:
    return EmbeddingRunner(checkpoint, read_modules(checkpoint), placement, config)
