"""Defines `Runner`, the interface that a model family implements for each of its stages.

The worker calls `prepare` once for each request. In each step it calls `forward` for the batch, and then `advance` for
each request. A task is the runner's own state for one request.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from torch import nn

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import KVMode
from omni_backend.config.settings import BLOCK_SIZE, StageConfig
from omni_backend.executor.result import Result
from omni_backend.kv.groups import LayerGroup, group_layers
from omni_backend.kv.layout import Layout
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.model import Model, weight_bytes
from omni_backend.messages import Add
from omni_backend.ops.device import MemoryMeter, Stream
from omni_backend.runners.adapter_manager import AdapterManager
from omni_backend.runners.model_runner import ModelRunner
from omni_backend.sampling.sampler import Pending
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.output import ScheduledRequest
from omni_backend.scheduler.request import RequestSpec

Task = TypeVar("Task")  # the runner's own state for one request
Batch = Sequence[tuple[ScheduledRequest, Task]]


class Intake(Protocol):
    """The interface of a task whose input is streamed in chunks, from the previous stage or from the client.

    With `Add.text_follows`, the chunks are the client's text in UTF-8. Each has whole characters, and may end inside a
    word. Only the last may be empty. A new attempt gets the whole text again, perhaps cut at other places.

    Its methods are called between the request's steps. The task of an `OverlappingRunner` also has the property
    `spare_input`, which tells whether it has enough input for the next two steps.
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
    layer_kernels: Kernels | None = None  # if it has no model runner, and puts our layers into a library's model
    adapters: AdapterManager | None = None  # if it takes adapters
    weight_bytes: int = 0
    # An estimate of the memory that it needs in addition to weights and the blocks' activations.
    workspace_bytes: int = 0

    # Its KV cache.
    kv_layers: tuple[int, ...] = ()  # the model's layers whose keys and values it keeps
    kv_heads: int = 0
    head_dim: int = 0
    # The number of extra values that it caches for each token, such as a hidden state for the next stage.
    # They are stored in additional layers at the end of the first rank's KV cache.
    side_width: int = 0
    max_model_len: int = 0  # the model's limit
    fixed_length: bool = False  # each sequence takes `max_model_len` tokens, and none stays in the prefix cache

    # Its steps.
    vocab_size: int = 0  # if it samples tokens
    max_seqs: int = 1  # the most sequences that one request has, such as 2 with classifier-free guidance
    max_num_batched_tokens: int = 2048  # the default for the setting of this name
    # The tokens in a step that saturate the device. A larger step is no faster per token.
    saturation: int | None = None
    stream: Stream | None = None  # replaces the default `Stream`, through which the worker waits for the device

    # For a diffusion stage without a KV cache.
    encoder_bytes: int = 0  # the encoders' part of `weight_bytes`. `cpu_offload` keeps it on the host, like the blocks.
    chooses_tiles: bool = False  # `profile_media` chooses a VAE tile size that fits in the stage's memory budget
    default_request_tokens: int = 0  # an upper bound on the tokens in a step of a request that sets no parameter

    @classmethod
    def paged(cls, model_runner: ModelRunner[Model], *modules: nn.Module, **fields: Any) -> "RunnerSpec":
        """Makes the spec of a stage with a paged KV cache. `modules` hold any weights that are not in the model."""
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
        return self.model_runner.kernels if self.model_runner else self.layer_kernels

    def layout(self, config: StageConfig, dtype: str) -> Layout:
        """Returns the layout of the whole KV cache, before it is sharded over the ranks."""
        block_size = config.block_size or BLOCK_SIZE
        state = self.model_runner.model.state_layout if self.model_runner else None
        windows = self._kv_windows()
        if state:
            windows = {layer: window for layer, window in windows.items() if layer not in state.layers}
        groups = group_layers(windows)
        if state and not groups:  # a page must leave out the recurrent layers
            groups = (LayerGroup(tuple(windows), window=None),)
        return Layout(self.kv_layers, self.kv_heads, self.head_dim, block_size, dtype, groups=groups, state=state)

    def _kv_windows(self) -> dict[int, int | None]:
        """Returns each cached layer's sliding window, before which its pages can be freed. None keeps all pages."""
        if self.model_runner is None or self.side_width:  # the extra values are needed for every token
            return {}
        windows = self.model_runner.model.windows
        effective = {layer: window for layer, window in windows.items() if window < self.max_model_len}
        return {layer: effective.get(layer) for layer in self.kv_layers}


class Runner(ABC, Generic[Task]):
    """Turns one stage's requests into steps of its model, and the steps' outputs into results."""

    spec = RunnerSpec()
    max_model_len: int  # the stage's limit, which the worker sets before the first request

    @abstractmethod
    def prepare(self, add: Add) -> tuple[RequestSpec, Task]:
        """Validates and tokenizes a request. Several threads may call it at once, also while a step runs."""

    @abstractmethod
    def forward(self, batch: Batch[Task], cache: KVCache) -> Iterable[Any]:
        """Runs one forward pass over the batch, and returns an output for each request.

        If it raises, the worker calls it again on parts of the batch, to find the request at fault. So it must not
        advance any request's state. `advance` does that.
        """

    def advance(self, task: Task, output: Any) -> Result:
        """Updates a request's state with its output from `forward`, and returns the request's result for the step.

        It is called once the device has finished the step. It is not called for a chunk of a prefill other than the
        last. By default the request is done, as in a stage that only hands its KV cache to the next stage.
        """
        return Result(done=True)

    def advance_encoder(self, task: Task, position: int, blocks_done: int) -> None:
        """Continues to encode the request's media, its `RequestSpec.encoder_inputs`. This work is spread over steps.

        It stops once `blocks_done` encoder blocks have run, counted over all of the inputs. An input that ends at or
        before the token `position` is already in the KV cache, and is skipped.
        """

    def process(self, chunk: Any) -> Any:
        """Turns a streamed chunk into the next stage's input, unless the pipeline's edge names its own processor."""
        return chunk

    def warm_up(self) -> None:
        """Does one-time work before the stage is ready, so that the first request does not delay others with it."""

    def capture(self, cache: KVCache, limits: Limits) -> None:
        """Captures the graphs of a stage that samples, and drops any earlier ones. By default they have the blocks."""
        assert self.spec.model_runner is not None
        self.spec.model_runner.capture(cache, KVMode.STORED, most_requests(limits))

    def profile_request(self, add: Add, tokens: int) -> Add:
        """Turns a request of dummy tokens into the one that takes the most memory in a step of `tokens` tokens."""
        return add

    def profile_media(self, task: Task, tokens: int, meter: MemoryMeter, room: int) -> None:
        """Runs the media encoders or the VAE decoder on their largest input, so that their peak memory is measured.

        `tokens` is the most tokens in a step. If the runner can trade speed for memory, as with a VAE's tiles, it stays
        within `room` bytes.
        """


class OverlappingRunner(Runner[Task]):
    """A runner that supports asynchronous scheduling: a step can be launched while the previous one still runs."""

    @abstractmethod
    def launch(self, batch: Batch[Task], cache: KVCache, pending: Pending | None) -> Iterable[Any]:
        """Launches the forward pass without waiting for the device. The outputs are read once the device has finished.

        `pending` lists the requests whose input token the previous step is still sampling.
        """

    def forward(self, batch: Batch[Task], cache: KVCache) -> Iterable[Any]:
        return self.launch(batch, cache, None)


def most_requests(limits: Limits) -> int:
    """Returns the most requests that one step can have."""
    return min(limits.max_running, limits.max_num_batched_tokens)
