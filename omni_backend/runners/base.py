"""What a model family provides for one stage."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch import nn

from omni_backend.attention.cache import KVCache
from omni_backend.config.settings import BLOCK_SIZE, StageConfig
from omni_backend.executor.result import Result
from omni_backend.kv.groups import group_layers
from omni_backend.kv.layout import Layout
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.model import Model, weight_bytes
from omni_backend.messages import Add
from omni_backend.ops.device import MemoryMeter, Stream
from omni_backend.runners.adapter_manager import AdapterManager
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.sampling.sampler import Pending
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.scheduler.request import RequestSpec

Task = TypeVar("Task")  # the family's own record of one request
Batch = Sequence[tuple[ScheduledRequest, Task]]


class Intake(Protocol):
    """The task of a request that takes chunks from the stage before. Its methods are called between its steps.

    Where steps overlap, it also has `spare_input`, which tells whether it has the input for two steps.
    """

    @property
    def needs_input(self) -> bool:
        """Tells whether its next step needs another chunk. After the last chunk it is never true."""

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        """Takes a chunk, and returns the tokens by which its sequence grows."""


@dataclass(frozen=True, kw_only=True)
class RunnerSpec:
    """Tells the worker and the scheduler what a runner holds and needs."""

    model_runner: ModelRunner[Model] | None = None  # if it has a model that is built from `layers/`
    adapters: AdapterManager | None = None  # if it takes adapters
    weight_bytes: int = 0
    workspace_bytes: int = 0  # an estimate of what it needs beside its weights and its blocks' activations

    # Its KV cache.
    kv_layers: tuple[int, ...] = ()  # the model's layers whose keys and values it keeps
    kv_heads: int = 0
    head_dim: int = 0
    side_width: int = 0  # further values that it keeps for each token, in the last layers of the first rank's pool
    max_model_len: int = 0  # the model's limit

    # Its steps.
    vocab_size: int = 0  # if it samples tokens
    max_seqs: int = 1  # in one request
    max_num_batched_tokens: int = 2048  # the setting's default
    saturation: int | None = None  # the tokens in a step beyond which the time for each no longer falls
    whole_batches: bool = False  # no request can join a batch that has begun
    stream: Stream | None = None  # in place of the device's own

    # For a diffusion stage without a KV cache.
    encoder_bytes: int = 0  # the part of `weight_bytes` that `cpu_offload` keeps on the host beside the blocks
    chooses_tiles: bool = False  # `profile_media` fits its decoder into what the memory plan leaves it
    default_request_tokens: int = 0  # an upper bound on the tokens in a step of a request that sets no parameter

    @classmethod
    def paged(cls, model_runner: ModelRunner[Model], *modules: nn.Module, **fields: Any) -> "RunnerSpec":
        """Describes a stage that keeps a model's keys and values. `modules` are its weights beside the model's."""
        config = model_runner.config
        return cls(
            model_runner=model_runner,
            adapters=model_runner.adapters if model_runner.adapters.takes_adapters else None,
            weight_bytes=model_runner.model.weight_bytes + weight_bytes(*modules),
            kv_layers=tuple(range(config.num_layers)),
            kv_heads=config.kv_heads,
            head_dim=config.head_dim,
            **fields,
        )

    @property
    def kernels(self) -> Kernels | None:
        return self.model_runner.kernels if self.model_runner else None

    def layout(self, config: StageConfig, dtype: str) -> Layout:
        """Returns the layout of all its ranks' pages together."""
        block_size = config.block_size or BLOCK_SIZE
        groups = group_layers(self._kv_windows())
        return Layout(self.kv_layers, self.kv_heads, self.head_dim, block_size, dtype, groups=groups)

    def _kv_windows(self) -> dict[int, int | None]:
        """Returns, for each layer that it keeps, the window beyond which the layer's pages can be freed."""
        if self.model_runner is None or self.side_width:  # the further values are kept for every token
            return {}
        windows = self.model_runner.model.windows
        reached = {layer: window for layer, window in windows.items() if window < self.max_model_len}
        return {layer: reached.get(layer) for layer in self.kv_layers}


class Runner(ABC, Generic[Task]):
    """Turns one stage's requests into steps of its model, and the steps' outputs into results."""

    spec = RunnerSpec()
    max_model_len: int  # the stage's limit, which the worker sets before the first request

    @abstractmethod
    def prepare(self, add: Add) -> tuple[RequestSpec, Task]:
        """Checks and tokenizes a request. Several threads may be in here, also during a step."""

    @abstractmethod
    def forward(self, batch: Batch[Task], cache: KVCache) -> Iterable[Any]:
        """Runs one packed pass, and returns an output for each request.

        After a fault it is run again on parts of the batch, so it must not advance any request.
        """

    def advance(self, task: Task, output: Any) -> Result:
        """Takes in the output of a request whose tokens are all computed, once the device has done that step.

        By default the request is then done, as in a stage that only hands over its pages.
        """
        return Result(done=True)

    def advance_encoder(self, task: Task, position: int, blocks_done: int) -> None:
        """Works on the job's `encoder_inputs` that end after `position`, until so many of their blocks have run."""

    def process(self, chunk: Any) -> Any:
        """Turns a chunk into the next stage's input, unless the edge names a processor."""
        return chunk

    def warm_up(self) -> None:
        """Before a server's stage is ready, does the one-time work that would otherwise hold up others' steps."""

    def capture(self, requests: int) -> None:
        """Captures graphs of what it runs beside its model runner, for steps of up to so many requests."""

    def profile_request(self, add: Add, tokens: int) -> Add:
        """Turns a request of blank tokens into the one that takes the most memory in a step of `tokens`."""
        return add

    def profile_media(self, task: Task, tokens: int, meter: MemoryMeter, room: int) -> None:
        """Runs its encoders or its decoder on the largest input that a step of `tokens` allows, to measure their peak.

        Where it has a choice, as a VAE has with tiles, it keeps within `room` bytes.
        """


class OverlappingRunner(Runner[Task]):
    """A runner whose next step can be launched before `advance` has had the outputs of the step before."""

    @abstractmethod
    def launch(self, batch: Batch[Task], cache: KVCache, pending: Pending | None) -> Iterable[Any]:
        """Launches the pass without waiting for the device. Its outputs are read only once the device has run it."""

    def forward(self, batch: Batch[Task], cache: KVCache) -> Iterable[Any]:
        return self.launch(batch, cache, None)
