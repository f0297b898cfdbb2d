"""Which sizes of parallelism a model allows, and which keys and values each rank keeps."""

from dataclasses import replace

from omni_backend.config.parallel import PARALLEL_KINDS, ParallelConfig, shard_range
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.layers.config import ModelConfig

LARGEST_SUGGESTED_SIZE = 64


def shard_layout(whole: Layout, parallel: ParallelConfig, place: ParallelConfig) -> Layout:
    """Returns the layers and the heads whose keys and values one rank keeps."""
    layers = shard_range(len(whole.layers), place.pipeline, parallel.pipeline)
    head_rank = (place.expert * parallel.tensor + place.tensor) * parallel.sequence + place.sequence
    head_ranks = parallel.expert * parallel.tensor * parallel.sequence
    heads = shard_range(whole.heads, head_rank, head_ranks)
    return replace(
        whole,
        layers=whole.layers[layers.start : layers.stop],
        heads=len(heads),
        first_head=heads.start,
        state=whole.state and replace(whole.state, shard=head_rank, shards=head_ranks),
    )


def state_pages(whole: Layout, parallel: ParallelConfig) -> int:
    """Returns the pages of one recurrent state. All ranks use the same page numbers, so the largest need counts."""
    return max(shard_layout(whole, parallel, parallel.place(rank)).state_pages for rank in range(parallel.ranks))


def check_parallel(config: ModelConfig, parallel: ParallelConfig, seqs: int) -> None:
    """Refuses sizes that the model cannot be split by, and says which would do. `seqs` is the most in one request."""
    accepted = ParallelConfig()
    for kind in reversed(PARALLEL_KINDS):
        size = getattr(parallel, kind)
        if not _fits(config, replace(accepted, **{kind: size}), seqs):
            raise _refusal(config, accepted, kind, size, seqs)
        accepted = replace(accepted, **{kind: size})


def _fits(config: ModelConfig, parallel: ParallelConfig, seqs: int) -> bool:
    projecting_ranks = parallel.tensor * parallel.expert
    for ranks in (projecting_ranks, projecting_ranks * parallel.sequence):
        if config.heads % ranks or config.state_heads % ranks:
            return False
        if config.kv_heads % ranks and ranks % config.kv_heads:
            return False
    if parallel.expert > max(config.experts, 1):
        return False
    return parallel.pipeline <= config.num_layers and parallel.cfg <= seqs


def _refusal(config: ModelConfig, accepted: ParallelConfig, kind: str, size: int, seqs: int) -> StartError:
    if kind == "cfg":
        reason = f"a request has at most {seqs} sequences"
    elif kind == "pipeline":
        reason = f"this model has {config.num_layers} layers"
    else:
        reason = f"this model has {config.heads} heads, {config.kv_heads} for keys, and {config.experts} experts"
        if config.state_heads:
            reason += f", and {config.state_heads} heads in its recurrent layers"
    candidates = range(1, LARGEST_SUGGESTED_SIZE + 1)
    sizes = [each for each in candidates if _fits(config, replace(accepted, **{kind: each}), seqs)]
    is_long_range = len(sizes) > 3 and sizes[-1] == len(sizes)
    allowed = f"1 to {len(sizes)}" if is_long_range else ", ".join(map(str, sizes))
    beside = "" if accepted == ParallelConfig() else " beside the other sizes"
    return StartError(f"{kind}_parallel_size: cannot be {size}; {reason}, so{beside} it can be {allowed}")
