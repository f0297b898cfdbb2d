"""What a stage needs of a GPU's memory, estimated from its sizes."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from omni_backend.config.settings import WHOLE_CHECKPOINT, StageConfig
from omni_backend.kv.layout import ITEM_BYTES, Layout, pages_for
from omni_backend.layers.block import Shape
from omni_backend.layers.sharding import shard_layout, shard_range
from omni_backend.runners.base import Runner

PROCESS_BYTES = 512 << 20  # outside torch's allocator: CUDA's context, and the libraries' code
NCCL_BYTES = 1 << 30
ENCODER_LAYER_BYTES = 2 << 30  # the most of an offloaded encoder that is on the device at once: its embeddings
DECODER_SHARE = 1 << 16  # counts as the bytes of a token, which are about those of a model of 4B
MIN_TOKENS = 2048  # in each row of one request, for a stage that may shorten max_model_len to fit
WANTED_TOKENS = 32_768  # in a pool, below which it would serve few requests


@dataclass(frozen=True)
class Demand:
    """One rank's, in bytes."""

    weights: int
    peak: int  # of a step and of the work beside it, with the process itself
    token_bytes: int  # in the pool
    least_pool: int
    wanted_pool: int
    fixed_pool: bool  # by the settings
    offloaded: int = 0  # the weights that it keeps in host memory

    @property
    def least(self) -> int:
        return self.weights + self.peak + self.least_pool


@dataclass(frozen=True)
class Footprint:
    """A whole stage's, however it is then split."""

    other_bytes: int  # of the weights that only the first rank has
    block_bytes: int = 0
    shape: Shape | None = None
    layout: Layout | None = None
    side_width: int = 0
    max_model_len: int = 0
    max_seqs: int = 1
    max_num_batched_tokens: int = 0
    vocab_size: int = 0
    workspace_bytes: int = 0
    _: KW_ONLY
    adapter_bytes: int = 0  # in each rank
    # For a stage that draws without pages.
    default_request_tokens: int = 0
    largest_block: int = 0
    encoder_bytes: int = 0
    item_bytes: int = 2
    chooses_tiles: bool = False

    @property
    def can_offload(self) -> bool:
        return bool(self.largest_block or self.encoder_bytes)

    @classmethod
    def of(cls, runner: Runner[Any], config: StageConfig, dtype: str, saved_adapter_elements: int) -> "Footprint":
        """`saved_adapter_elements` is the number of elements in the files of the stage's `lora_modules`."""
        sizes = runner.dit.block_sizes if runner.dit else [0]
        blocks = runner.stack or runner.dit
        block_bytes = runner.stack.block_bytes if runner.stack else sum(sizes)
        item_bytes = ITEM_BYTES[dtype]
        return cls(
            runner.weight_bytes - block_bytes,
            block_bytes,
            blocks.shape if blocks else None,
            runner.layout(config, dtype) if runner.layers else None,
            *(runner.side_width, runner.max_model_len, runner.max_seqs, runner.max_num_batched_tokens),
            *(runner.vocab_size, runner.workspace_bytes),
            adapter_bytes=_device_adapter_elements(runner, config, saved_adapter_elements, item_bytes) * item_bytes,
            default_request_tokens=runner.default_request_tokens,
            largest_block=max(sizes),
            encoder_bytes=runner.encoder_bytes,
            item_bytes=item_bytes,
            chooses_tiles=runner.chooses_tiles,
        )

    def demand(self, config: StageConfig, rank: int) -> Demand:
        parallel = config.parallel
        place = config.parallel.place(rank)
        weights, peak = (0, 0) if rank else (self.other_bytes, self.workspace_bytes)
        weights += self.adapter_bytes
        peak += process_bytes(config)
        if self.layout is None:
            return self._without_pages(config, rank, weights, peak)
        if self.shape:
            layers = len(shard_range(self.shape.num_layers, place.pipeline, parallel.pipeline))
            weights += self.block_bytes * layers // (self.shape.num_layers * parallel.tensor * parallel.expert)
            tokens = config.max_num_batched_tokens or self.max_num_batched_tokens
            peak += tokens * _step_values(self.shape, config) * self.layout.item_bytes
        if not rank:  # the logits, and two copies of them in the sampler
            peak += 3 * config.max_num_seqs * self.vocab_size * 4
        layout = shard_layout(self.layout, parallel, place).widened(0 if rank else self.side_width)
        token_bytes = layout.page_bytes // layout.block_size
        if config.kv_cache_memory_bytes:
            return Demand(weights, peak, token_bytes, config.kv_cache_memory_bytes, 0, fixed_pool=True)
        length = self.max_model_len if config.max_model_len == WHOLE_CHECKPOINT else config.max_model_len
        seqs = min(config.max_rows_per_request or self.max_seqs, self.max_seqs)
        least = seqs * pages_for(length or min(self.max_model_len, MIN_TOKENS), layout.block_size) * layout.page_bytes
        return Demand(weights, peak, token_bytes, least, max(WANTED_TOKENS * token_bytes, least), fixed_pool=False)

    def _without_pages(self, config: StageConfig, rank: int, weights: int, peak: int) -> Demand:
        """A decoder gets a share of what is spare as a pool would, so that it needs tiles only for larger images."""
        parallel = config.parallel
        offloads = config.cpu_offload
        offloaded = self.block_bytes // parallel.tensor if offloads else 0
        if offloads and self.encoder_bytes and not rank:
            offloaded += self.encoder_bytes
            weights += min(self.encoder_bytes, ENCODER_LAYER_BYTES) - self.encoder_bytes
        if shape := self.shape:
            weights += (2 * self.largest_block if offloads else self.block_bytes) // parallel.tensor
            own = max(8 * shape.hidden_size, 2 * shape.intermediate_size) // parallel.tensor
            values = 3 * shape.hidden_size + (3 * shape.hidden_size + own) // parallel.sequence
            peak += (config.max_num_batched_tokens or self.max_num_batched_tokens) * values * self.item_bytes
        grows = self.chooses_tiles and not rank
        return Demand(weights, peak, DECODER_SHARE * grows, 0, 0, fixed_pool=not grows, offloaded=offloaded)


def process_bytes(config: StageConfig) -> int:
    return PROCESS_BYTES + (NCCL_BYTES if config.parallel.ranks > 1 else 0)


def _device_adapter_elements(runner: Runner[Any], config: StageConfig, saved_elements: int, item_bytes: int) -> int:
    """Estimates, from above, the elements that a stage's adapters take on its device.

    A fused layer pads each part's adapter with zeros to all of its outputs, which at most doubles an adapter.
    """
    values = 2 * saved_elements
    spare_rank = config.max_loras * config.max_lora_rank if config.lora_folder else 0  # of all slots together
    if runner.dit:
        # An adapter of rank r on every layer has at most about 2.5 * r * block_values / hidden_size elements.
        block_values = sum(runner.dit.block_sizes) // (1 if config.quantization else item_bytes)
        values += spare_rank * 3 * block_values // runner.dit.shape.hidden_size
    elif runner.stack:
        shape = runner.stack.shape
        width = shape.hidden_size
        inner = shape.intermediate_size
        qkv = 3 * (width + (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
        out = shape.heads * shape.head_dim + width
        mlp = 2 * (width + 2 * inner) + inner + width
        owners = 7 * 8 // item_bytes  # an int64 for each of the seven projections
        values += spare_rank * shape.num_layers * (2 if shape.branched else 1) * (qkv + out + mlp + owners)
    return values


def _step_values(shape: Shape, config: StageConfig) -> int:
    """For each token, those that a block holds at once."""
    parallel = config.parallel
    sharded = 2 * (shape.heads + 2 * shape.kv_heads) * shape.head_dim + 3 * shape.intermediate_size
    experts = shape.top_k * (3 * shape.hidden_size + 3 * shape.expert_size // parallel.tensor)
    return 6 * shape.hidden_size + sharded // (parallel.tensor * parallel.expert) + experts
