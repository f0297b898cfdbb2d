"""What a model family provides for one stage."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, Generic, Protocol, TypeVar

from torch import nn

from omni_backend.attention.cache import KVCache
from omni_backend.config.settings import BLOCK_SIZE, StageConfig
from omni_backend.executor.result import Result
from omni_backend.kv.layout import Layout
from omni_backend.layers.dit.stack import DitStack
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.stack import Stack
from omni_backend.messages import Add
from omni_backend.ops.device import MemoryMeter, Stream
from omni_backend.sampling.sampler import Pending
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.scheduler.request import RequestSpec

Task = TypeVar("Task")  # the family's own record of one request
Batch = Sequence[tuple[ScheduledRequest, Task]]


class Intake(Protocol):
    """The task of a request that takes chunks. Both run between its steps, under the stage's lock."""

    @property
    def needs_input(self) -> bool:
        """Whether its next step needs another chunk. Never after the last."""

    # Where steps overlap, it also has `spare_input`: whether the step after its next needs none either.

    def feed(self, data: bytes, last: bool) -> Sequence[int]:
        """Returns the tokens by which its row grows."""


class Runner(ABC, Generic[Task]):
    stack: Stack | None = None  # of its blocks, if it has those
    dit: DitStack | None = None  # in place of that, if its blocks keep no keys and values
    layers: tuple[int, ...] = ()  # whose keys and values this stage keeps
    heads = head_dim = 0
    side_width = 0  # further values that it keeps for each token, in the last layers of the first rank's pool
    max_model_len = 0  # the model's, and once the stage has started, the stage's
    weight_bytes = 0
    encoder_bytes = 0  # of those, what `cpu_offload` keeps on the host beside the blocks of a `dit`
    chooses_tiles = False  # it has no pool, and `profile_media` fits its decoder into what the plan leaves it
    vocab_size = 0  # if it samples tokens
    workspace_bytes = 0  # an estimate of what it needs beside its weights and its blocks' activations
    max_seqs = 1
    max_num_batched_tokens = 2048  # the default
    default_request_tokens = 0  # of a `dit`: an upper bound on the tokens in a default request's step
    stream: Stream | None = None  # in place of the device's own
    reads_adapters = False  # its `prepare` reads those that are loaded while it serves
    whole_batches = False  # no request can join a batch that has begun
    saturation: int | None = None  # tokens beyond which a step gets no faster for each

    @property
    def kernels(self) -> Kernels | None:
        blocks = self.stack or self.dit
        return blocks.kernels if blocks else None

    @abstractmethod
    def prepare(self, add: Add) -> tuple[RequestSpec, Task]:
        """Checks and tokenizes a request. Several threads may be in here, also during a step."""

    @abstractmethod
    def forward(self, batch: Batch[Task], cache: KVCache) -> Iterable[Any]:
        """One packed pass, with an output for each request. After a fault it is run again, so it advances nothing."""

    def advance(self, task: Task, output: Any) -> Result:
        """Takes in the output of a request whose tokens are all computed, once the device has done that step.

        A producer is then done.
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
        """Captures graphs of what it runs beside its stack, for steps of up to so many requests."""

    def profile_request(self, add: Add, tokens: int) -> Add:
        """From a request with one row of blank tokens, the one that takes the most memory in a step of `tokens`."""
        return add

    def profile_media(self, task: Task, tokens: int, meter: MemoryMeter, room: int) -> None:
        """Runs its encoders or its decoder on the largest that a step of `tokens` allows, so that the pool leaves room.

        Where it has a choice, as a VAE has with tiles, it keeps within `room` bytes.
        """

    def layout(self, config: StageConfig, dtype: str) -> Layout:
        """Of all its ranks' pages together."""
        return Layout(self.layers, self.heads, self.head_dim, config.block_size or BLOCK_SIZE, dtype)

    def describe(self, stack: Stack, *modules: nn.Module) -> None:
        """Takes the stack and its pages' shape, and counts its weights and those of the modules."""
        self.stack = stack
        shape = stack.shape
        self.layers = tuple(range(shape.num_layers))
        self.heads = shape.kv_heads
        self.head_dim = shape.head_dim
        self.weight_bytes = stack.weight_bytes + weight_bytes(*modules)


class OverlappingRunner(Runner[Task]):
    """If it samples, its next step is planned and launched before `advance` has had the outputs of the one before."""

    @abstractmethod
    def launch(self, batch: Batch[Task], cache: KVCache, pending: Pending | None) -> Iterable[Any]:
        """As `forward`. It does not wait for the device, and the outputs are not read before that is done."""

    def forward(self, batch: Batch[Task], cache: KVCache) -> Iterable[Any]:
        return self.launch(batch, cache, None)


def weight_bytes(*modules: nn.Module) -> int:
    return sum(weight.nbytes for weight in chain.from_iterable(module.parameters() for module in modules))
