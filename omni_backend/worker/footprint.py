"""Estimates from a stage's sizes how much of a GPU's memory it needs."""

from dataclasses import dataclass, field, replace
from typing import Any

from omni_backend.config.parallel import shard_range
from omni_backend.config.settings import WHOLE_CHECKPOINT, StageConfig
from omni_backend.kv.layout import ITEM_BYTES, Layout, sequence_pages
from omni_backend.kv.states import WORKING_STATES, most_states
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.quantization.fp8 import ROWS_AT_ONCE
from omni_backend.layers.sharding import shard_layout, state_pages
from omni_backend.runners.base import Runner
from omni_backend.sharing.origin import derive
from omni_backend.worker.quantized_sizes import QuantizedSizes
from omni_backend.worker.shared_sizes import Piece, SharedSizes, pieces_of

PROCESS_BYTES = 512 << 20  # outside torch's allocator: CUDA's context, and the libraries' code
NCCL_BYTES = 1 << 30
ENCODER_LAYER_BYTES = 2 << 30  # the most of an offloaded encoder that is on the device at once: its embeddings
OFFLOAD_BUFFERS = 2  # on the GPU: for the block that runs, and for the one that is being copied
DECODER_SHARE = 1 << 16  # a VAE gets spare memory as a pool with tokens of this size would, as in a model of 4B
MIN_TOKENS = 2048  # in each sequence of one request, for a stage that may shorten max_model_len to fit
WANTED_TOKENS = 32_768  # in a pool, below which it would serve few requests
WANTED_REQUESTS = WANTED_TOKENS // MIN_TOKENS  # whose recurrent states a pool should hold beside those tokens
LOGITS_COPIES = 3  # the logits themselves, and two copies in the sampler
FLOAT32_BYTES = 4
# A fused layer pads each part's adapter with zeros to all of its outputs, which roughly doubles the adapter there.
ADAPTER_PADDING = 2


@dataclass(frozen=True, kw_only=True)
class Demand:
    """Holds what one rank needs, in bytes."""

    weights: int
    peak: int  # of a step and of the work beside it, with the process itself
    token_bytes: int  # of one token in the pool
    least_pool: int = 0  # holds one request
    wanted_pool: int = 0  # the plan raises its default utilization to reach this
    largest_pool: int | None = None  # if a larger one would be of no use
    fixed_pool: bool  # it takes no share of the memory that is left over
    offloaded: int = 0  # the weights that it keeps in host memory
    shared: SharedSizes = field(default_factory=dict)  # the part of `weights` that other ranks on its GPU can share

    @property
    def least(self) -> int:
        return self.weights + self.peak + self.least_pool


@dataclass(frozen=True, kw_only=True)
class Footprint:
    """Holds the sizes of a whole stage, before it is split over ranks. Most come from its `RunnerSpec`."""

    other_bytes: int  # of the weights that only the first rank has
    block_sizes: tuple[int, ...] = ()  # in bytes
    pieces: tuple[Piece, ...] = ()
    quantized: QuantizedSizes = field(default_factory=QuantizedSizes)
    adapter_bytes: int = 0  # in each rank
    encoder_bytes: int = 0
    workspace_bytes: int = 0
    item_bytes: int = 2  # of one activation
    model: ModelConfig | None = None
    layout: Layout | None = None
    side_width: int = 0
    max_model_len: int = 0
    fixed_length: bool = False
    max_seqs: int = 1
    max_num_batched_tokens: int = 0
    vocab_size: int = 0
    default_request_tokens: int = 0
    chooses_tiles: bool = False

    @property
    def block_bytes(self) -> int:
        return sum(self.block_sizes)

    @property
    def can_offload(self) -> bool:
        """Tells whether the plan may offload the stage unasked. Offloaded weights are too slow for decoding."""
        return self.layout is None and bool(self.block_sizes or self.encoder_bytes)

    @classmethod
    def of(cls, runner: Runner[Any], config: StageConfig, dtype: str, saved_adapter_elements: int) -> "Footprint":
        """Measures a runner. `saved_adapter_elements` counts the elements in the files of `lora_modules`.

        Of a runner that is one of several ranks, the result gives only the first rank's demand rightly.
        """
        spec = runner.spec
        model = spec.model_runner.model if spec.model_runner else None
        own_block_sizes = model.block_sizes if model else []
        shards = model.ranks.parallel.tensor * model.ranks.parallel.expert if model else 1
        adapter_bytes = ADAPTER_PADDING * saved_adapter_elements * ITEM_BYTES[dtype]
        if config.lora_folder and spec.adapters:
            adapter_bytes += spec.adapters.spare_bytes(config.max_loras, config.max_lora_rank)
        return cls(
            other_bytes=spec.weight_bytes - sum(own_block_sizes),
            block_sizes=tuple(size * shards for size in own_block_sizes),
            pieces=tuple(pieces_of(model)) if model else (),
            quantized=QuantizedSizes.of(model) if model else QuantizedSizes(),
            adapter_bytes=adapter_bytes,
            encoder_bytes=spec.encoder_bytes,
            workspace_bytes=spec.workspace_bytes,
            item_bytes=ITEM_BYTES[dtype],
            model=model.model_config if model else None,
            layout=spec.layout(config, dtype) if spec.kv_layers else None,
            side_width=spec.side_width,
            max_model_len=spec.max_model_len,
            fixed_length=spec.fixed_length,
            max_seqs=spec.max_seqs,
            max_num_batched_tokens=spec.max_num_batched_tokens,
            vocab_size=spec.vocab_size,
            default_request_tokens=spec.default_request_tokens,
            chooses_tiles=spec.chooses_tiles,
        )

    def demand(self, config: StageConfig, rank: int) -> Demand:
        weights, offloaded = self._weights(config, rank)
        peak = self._peak(config, rank)
        if self.layout is None:
            # A VAE gets a share of the spare memory as a pool would, so that it needs tiles only for larger images.
            grows = self.chooses_tiles and rank == 0
            token_bytes = DECODER_SHARE if grows else 0
            return Demand(
                weights=weights, peak=peak, token_bytes=token_bytes, fixed_pool=not grows, offloaded=offloaded
            )
        layout = shard_layout(self.layout, config.parallel, config.parallel.place(rank))
        if rank == 0:
            layout = layout.with_side_layers(self.side_width)
        token_bytes = len(layout.windows) * layout.page_bytes // layout.block_size  # of a token within all windows
        least_pool = config.kv_cache_memory_bytes or self._one_request_bytes(config, layout)
        state_bytes = state_pages(self.layout, config.parallel) * layout.page_bytes
        wanted_pool = WANTED_TOKENS * token_bytes + WANTED_REQUESTS * WORKING_STATES * state_bytes
        return Demand(
            weights=weights,
            peak=peak,
            token_bytes=token_bytes,
            least_pool=least_pool,
            wanted_pool=0 if config.kv_cache_memory_bytes else max(wanted_pool, least_pool),
            # The pool also absorbs the error of the estimated peak, so it gets as much again as a margin.
            largest_pool=config.max_num_seqs * least_pool + peak if self.fixed_length else None,
            fixed_pool=bool(config.kv_cache_memory_bytes),
            offloaded=offloaded,
        )

    def with_remainder(self, origin: str) -> "Footprint":
        """Adds a piece for the weights outside the model, such as encoders. Only stages with one `origin` share it."""
        listed = sum(piece.size for piece in self.pieces if piece.block is None)
        return replace(self, pieces=(*self.pieces, Piece(origin, self.other_bytes - listed)))

    def shared_sizes(self, config: StageConfig, rank: int, checkpoint: str) -> SharedSizes:
        """Returns the pieces of a rank's weights that go to shared memory. `checkpoint` identifies their files."""
        if not config.share_weights or config.cpu_offload:
            return {}
        parallel = config.parallel
        place = parallel.place(rank)
        shard = (parallel.tensor, place.tensor, parallel.expert, place.expert)
        prefix = derive(checkpoint, str(config.quantization), shard)
        own_layers = shard_range(self.model.num_layers if self.model else 0, place.pipeline, parallel.pipeline)
        sizes = {}
        for piece in self.pieces:
            if piece.block is None and rank == 0:
                sizes[f"{prefix} {piece.origin}"] = piece.size
            elif piece.block in own_layers:
                sizes[f"{prefix} {piece.origin}"] = piece.size // (parallel.tensor * parallel.expert)
        return sizes

    def _weights(self, config: StageConfig, rank: int) -> tuple[int, int]:
        """Returns the bytes of a rank's weights on its GPU, and those in host memory."""
        parallel = config.parallel
        on_gpu = self.adapter_bytes
        on_host = 0
        if rank == 0:
            on_gpu += self.other_bytes
        if rank == 0 and config.cpu_offload:
            on_host += self.encoder_bytes
            on_gpu += min(self.encoder_bytes, ENCODER_LAYER_BYTES) - self.encoder_bytes
        if self.model is None:
            return on_gpu, on_host
        shards = parallel.tensor * parallel.expert
        own_layers = shard_range(self.model.num_layers, parallel.place(rank).pipeline, parallel.pipeline)
        sizes = [size // shards for size in self.block_sizes[own_layers.start : own_layers.stop]]
        if config.cpu_offload:
            return on_gpu + OFFLOAD_BUFFERS * max(sizes), on_host + sum(sizes)
        return on_gpu + sum(sizes), on_host

    def _peak(self, config: StageConfig, rank: int) -> int:
        peak = process_bytes(config)
        if rank == 0:
            peak += self.workspace_bytes
            peak += LOGITS_COPIES * config.max_num_seqs * self.vocab_size * FLOAT32_BYTES
        if self.model:
            count_values = _paged_block_values if self.layout else _diffusion_block_values
            tokens = config.max_num_batched_tokens or self.max_num_batched_tokens
            peak += tokens * count_values(self.model, config) * self.item_bytes
            if config.quantization == "fp8":
                peak += _fp8_rounding_bytes(self.model, config, tokens)
        return peak

    def _one_request_bytes(self, config: StageConfig, layout: Layout) -> int:
        if config.max_model_len == WHOLE_CHECKPOINT:
            length = self.max_model_len
        else:
            length = config.max_model_len or min(self.max_model_len, MIN_TOKENS)
        seqs = min(config.max_rows_per_request or self.max_seqs, self.max_seqs)
        step_tokens = config.max_num_batched_tokens or self.max_num_batched_tokens
        assert self.layout is not None
        pages = sequence_pages(length, layout.windows, layout.block_size, step_tokens)
        pages += most_states(config.enable_prefix_caching) * state_pages(self.layout, config.parallel)
        return seqs * pages * layout.page_bytes


def process_bytes(config: StageConfig) -> int:
    return PROCESS_BYTES + (NCCL_BYTES if config.parallel.ranks > 1 else 0)


def _paged_block_values(model: ModelConfig, config: StageConfig) -> int:
    """Counts the activations that a decoder's block holds at once for each token."""
    parallel = config.parallel
    qkv = (model.heads + 2 * model.kv_heads) * model.head_dim
    sharded = 2 * qkv + 3 * model.intermediate_size
    experts = model.top_k * (3 * model.hidden_size + 3 * model.expert_size // parallel.tensor)
    return 6 * model.hidden_size + sharded // (parallel.tensor * parallel.expert) + experts


def _diffusion_block_values(model: ModelConfig, config: StageConfig) -> int:
    """Counts the activations that a diffusion transformer's block holds at once for each token."""
    parallel = config.parallel
    sharded = max(8 * model.hidden_size, 2 * model.intermediate_size) // parallel.tensor
    return 3 * model.hidden_size + (3 * model.hidden_size + sharded) // parallel.sequence


def _fp8_rounding_bytes(model: ModelConfig, config: StageConfig, tokens: int) -> int:
    """Counts the copies that fp8 makes of a linear layer's input: all its rows in fp8, and some in float32."""
    widest_input = model.hidden_size + model.intermediate_size  # FLUX's single blocks join attention and the MLP
    own_tokens = tokens // config.parallel.sequence
    column_bytes = own_tokens + min(own_tokens, ROWS_AT_ONCE) * FLOAT32_BYTES
    return column_bytes * widest_input // config.parallel.tensor
