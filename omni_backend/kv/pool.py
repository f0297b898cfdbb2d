"""Holds the page pool and its prefix cache. A page leaves the pool only as part of a reservation."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from itertools import count, takewhile

from omni_backend.kv.groups import NO_PAGE


class Use(Enum):
    """Says what a reservation's pages are for.

    The metrics count a shared page once, under the first of its uses in this list.
    """

    IN_USE = "in_use"
    HELD = "held"  # for a consumer to read
    QUARANTINED = "quarantined"  # an abandoned read may still write here


@dataclass(eq=False)
class Reservation:
    """Holds all the pages of one request."""

    generation: int  # unique, so that a late release cannot free a later reservation's pages
    seqs: list[list[int]]  # a list of pages for each sequence and group of layers
    use: Use = Use.IN_USE
    gaps: int = 0  # the number of NO_PAGE entries in `seqs`
    states: list[list[int]] = field(default_factory=list)  # the pages of each recurrent state

    @property
    def size(self) -> int:
        return sum(map(len, self.seqs)) + sum(map(len, self.states)) - self.gaps

    @property
    def pages(self) -> list[int]:
        return [page for pages in self.seqs + self.states for page in pages if page != NO_PAGE]


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))  # a stack, so that recently used pages are used again first
        self._cached: OrderedDict[int, None] = OrderedDict()  # the unreferenced pages, in the order of eviction
        self._references = [0] * size
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._live: dict[int, Reservation] = {}  # by generation
        self._generations = count()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the pages of the given hashes, up to the first that the prefix cache lacks."""
        return [self._page_of[known] for known in takewhile(self._page_of.__contains__, hashes)]

    def reserve(
        self,
        shared: Sequence[list[int]],
        sizes: Sequence[int],
        spare: int = 0,
        common: Sequence[int] = (),
        snapshot: Sequence[int] = (),
    ) -> Reservation | None:
        """Reserves lists of pages of the given sizes. It returns None unless `spare` pages would remain available.

        List `i` has three parts:
        1. `shared[i]`, its hits in the prefix cache.
        2. The first list's pages up to index `common[i]`, for a prefix that both sequences have.
        3. New pages, up to the length `sizes[i]`.

        `snapshot` has the pages of a recurrent state in the prefix cache, which becomes the reservation's first state.
        """
        gaps = sum(pages.count(NO_PAGE) for pages in shared)
        hits = [page for pages in (*shared, snapshot) for page in pages if page != NO_PAGE]
        unreferenced_hits = {page for page in hits if page in self._cached}
        given = [len(pages) for pages in shared]
        if common:
            given = list(map(max, given, common))
        if sum(sizes) - sum(given) + len(unreferenced_hits) + spare > self.available:
            return None
        for page in unreferenced_hits:
            del self._cached[page]
        for page in hits:
            self._references[page] += 1
        seqs: list[list[int]] = []
        for pages, num_given, size in zip(shared, given, sizes, strict=True):
            borrowed = seqs[0][len(pages) : num_given] if seqs else []
            for page in borrowed:
                self._references[page] += 1
            seqs.append(pages + borrowed + self._take(size - num_given))
        reservation = Reservation(next(self._generations), seqs, gaps=gaps, states=[list(snapshot)] if snapshot else [])
        self._live[reservation.generation] = reservation
        return reservation

    def grow(self, reservation: Reservation, sizes: Sequence[int]) -> bool:
        """Extends all of a reservation's lists to the given sizes, or none of them."""
        if sum(sizes) - sum(map(len, reservation.seqs)) > self.available:
            return False
        for pages, size in zip(reservation.seqs, sizes, strict=True):
            pages += self._take(size - len(pages))
        return True

    def add_state(self, reservation: Reservation, size: int) -> list[int]:
        """Adds a recurrent state of `size` new pages to a reservation. So many must be available."""
        reservation.states.append(self._take(size))
        return reservation.states[-1]

    def release_state(self, reservation: Reservation, pages: list[int]) -> None:
        reservation.states.remove(pages)
        self._give_back(pages)

    def publish(self, page: int, page_hash: bytes) -> None:
        """Puts a full page, which nobody will write again, into the prefix cache."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash

    def release(self, reservation: Reservation) -> None:
        if self._live.pop(reservation.generation, None) is None:
            return  # it was released before, and its pages may belong to another request by now
        self._give_back(reversed(reservation.pages))  # a prefix is then evicted after its tail

    def release_front(self, reservation: Reservation, pages: list[int], end: int) -> None:
        """Releases the pages before index `end` in one of a reservation's lists, and replaces them with NO_PAGE."""
        start = end
        while start > 0 and pages[start - 1] != NO_PAGE:
            start -= 1
        self._give_back(pages[start:end])
        pages[start:end] = [NO_PAGE] * (end - start)
        reservation.gaps += end - start

    def counts(self) -> dict[str, int]:
        """Returns the number of pages in each state. The numbers add up to the pool's size."""
        counts = {"free": len(self._free), "cached": len(self._cached)}
        seen = {NO_PAGE}
        for use in Use:
            before = len(seen)
            for reservation in self._live.values():
                if reservation.use is use:
                    seen.update(*reservation.seqs, *reservation.states)
            counts[use.value] = len(seen) - before
        return counts

    def _give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._hash_of:
                self._cached[page] = None
            else:
                self._free.append(page)

    def _take(self, amount: int) -> list[int]:
        """Takes free pages, and evicts cached ones if there are too few."""
        pages = []
        for _ in range(amount):
            if self._free:
                page = self._free.pop()
            else:
                page, _ = self._cached.popitem(last=False)
                del self._page_of[self._hash_of.pop(page)]
            self._references[page] = 1
            pages.append(page)
        return sorted(pages)  # a handoff moves adjacent pages as one range
