"""Describes how one replica of a stage is split over ranks."""

from dataclasses import astuple, dataclass, fields
from math import prod


@dataclass(frozen=True)
class ParallelConfig:
    """Holds the size of each kind of parallelism, or else one rank's index in each.

    The kinds are ordered by how much their ranks communicate. Ranks that communicate more get closer rank numbers.
    """

    cfg: int = 1
    pipeline: int = 1
    sequence: int = 1
    expert: int = 1
    tensor: int = 1

    @property
    def ranks(self) -> int:
        return prod(astuple(self))

    def place(self, rank: int) -> "ParallelConfig":
        """Returns a rank's index in each kind of parallelism."""
        indices = {}
        for kind in reversed(PARALLEL_KINDS):
            rank, indices[kind] = divmod(rank, getattr(self, kind))
        return ParallelConfig(**indices)


PARALLEL_KINDS = tuple(field.name for field in fields(ParallelConfig))


def shard_range(count: int, index: int, parts: int) -> range:
    """Returns one of `parts` even shares of `count` things. With more parts than things, neighbours share one."""
    first = index * count // parts
    end = (index + 1) * count // parts
    return range(first, max(end, first + 1))
