"""Tracks which recurrent state each of a sequence's steps reads, and which it writes.

A step never writes the state that it reads. So the state after the computed tokens survives a step that fails or is
discarded. Two states take turns. A snapshot is a state in the prefix cache, which no step writes again.
"""

from array import array
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass, field


class RecurrentState:
    """Holds the pages of one state, for all recurrent layers."""

    def __init__(self, pages: list[int], is_snapshot: bool = False) -> None:
        self.pages = pages
        self.is_snapshot = is_snapshot
        self.table = array("i", pages).tobytes()


@dataclass(eq=False)
class SequenceStates:
    current: RecurrentState | None  # after the computed tokens, or None if there are none
    spares: list[RecurrentState]
    snapshots: list[int]  # the ascending token counts after which the state goes into the prefix cache
    targets: deque[RecurrentState] = field(default_factory=deque)  # what each step in flight writes

    @property
    def has_target(self) -> bool:
        """Tells whether the next step has a state to write.

        It may write the one that the step in flight reads. The worker launches it only once that step is sure to count.
        """
        if self.spares:
            return True
        return bool(self.targets) and self.current is not None and not self.current.is_snapshot

    def chunk_end(self, start: int, end: int) -> int:
        """Shortens a chunk to the next snapshot, since a step writes only the state after its last token."""
        return min([end, *self.snapshots[bisect_right(self.snapshots, start) :][:1]])

    def plan(self, end: int) -> bytes:
        """Notes a step that ends after `end` tokens. Returns the pages that it reads, and then those that it writes."""
        source = self.targets[-1] if self.targets else self.current
        target = self.spares.pop() if self.spares else self.current
        assert target is not None and target is not source and not target.is_snapshot
        target.is_snapshot = end in self.snapshots
        self.targets.append(target)
        return (source or target).table + target.table  # a sequence's first step reads nothing

    def complete(self, counts: bool) -> RecurrentState | None:
        """Ends the oldest step in flight, which `counts` unless it is discarded. Returns a state to release, if any."""
        unused: RecurrentState | None = self.targets.popleft()
        if counts:
            unused, self.current = self.current, unused
        if unused is None or unused is self.current or unused in self.targets:
            return None
        if unused.is_snapshot:
            return unused
        self.spares.append(unused)
        return None
