"""The page pool and its prefix cache. Pages leave the pool only inside a reservation."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import count, takewhile

from omni_backend.kv.groups import NO_PAGE


class Use(Enum):
    """A page that several reservations share counts under the first of their uses."""

    IN_USE = "in_use"
    HELD = "held"  # for a consumer to read
    QUARANTINED = "quarantined"  # a read that nobody wants may still write here


@dataclass(eq=False)
class Reservation:
    generation: int
    seqs: list[list[int]]
    use: Use = Use.IN_USE
    gaps: int = 0  # how often NO_PAGE stands in the lists

    @property
    def size(self) -> int:
        return sum(map(len, self.seqs)) - self.gaps

    @property
    def pages(self) -> list[int]:
        return [page for pages in self.seqs for page in pages if page != NO_PAGE]


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))  # a stack, so that warm pages are used again first
        self._cached: OrderedDict[int, None] = OrderedDict()  # unreferenced, in the order of eviction
        self._references = [0] * size
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._live: dict[int, Reservation] = {}
        self._generations = count()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def lookup(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix."""
        return [self._page_of[known] for known in takewhile(self._page_of.__contains__, hashes)]

    def reserve(
        self, shared: Sequence[list[int]], sizes: Sequence[int], spare: int = 0, common: Sequence[int] = ()
    ) -> Reservation | None:
        """Every row at its size, starting with its shared pages; or None, unless `spare` pages would remain.

        Up to its number in `common`, a row goes on with the first row's pages.
        """
        revived = {page for seq in shared for page in seq if page in self._cached}
        given = list(map(max, map(len, shared), common or [0] * len(shared)))
        if sum(sizes) - sum(given) + len(revived) + spare > self.available:
            return None
        for page in revived:
            del self._cached[page]
        gaps = 0
        for seq in shared:
            for page in seq:
                if page == NO_PAGE:
                    gaps += 1
                else:
                    self._references[page] += 1
        seqs: list[list[int]] = []
        for seq, pages, size in zip(shared, given, sizes, strict=True):
            borrowed = seqs[0][len(seq) : pages] if seqs else []
            for page in borrowed:
                self._references[page] += 1
            seqs.append(seq + borrowed + self._take(size - pages))
        reservation = Reservation(next(self._generations), seqs, gaps=gaps)
        self._live[reservation.generation] = reservation
        return reservation

    def grow(self, reservation: Reservation, sizes: Sequence[int]) -> bool:
        if sum(sizes) - sum(map(len, reservation.seqs)) > self.available:
            return False
        for seq, size in zip(reservation.seqs, sizes, strict=True):
            seq += self._take(size - len(seq))
        return True

    def publish(self, page: int, content: bytes) -> None:
        """Offers a full page, which nobody will write again, to later requests."""
        if content not in self._page_of:
            self._page_of[content] = page
            self._hash_of[page] = content

    def release(self, reservation: Reservation) -> None:
        if self._live.pop(reservation.generation, None) is None:
            return  # a late second clean-up: these pages may be somebody else's by now
        self._give_back(reversed(reservation.pages))  # a prefix is then evicted after its tail

    def release_front(self, reservation: Reservation, pages: list[int], end: int) -> None:
        """Releases the pages before index `end` in one of a reservation's lists, and puts NO_PAGE in their place."""
        start = end
        while start > 0 and pages[start - 1] != NO_PAGE:
            start -= 1
        self._give_back(pages[start:end])
        pages[start:end] = [NO_PAGE] * (end - start)
        reservation.gaps += end - start

    def counts(self) -> dict[str, int]:
        counts = {"free": len(self._free), "cached": len(self._cached)}
        seen: set[int] = set()
        for use in Use:
            before = len(seen)
            seen.update(*(seq for owner in self._live.values() if owner.use is use for seq in owner.seqs))
            seen.discard(NO_PAGE)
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
        pages = []
        for _ in range(amount):
            if self._free:
                page = self._free.pop()
            else:
                page, _ = self._cached.popitem(last=False)
                del self._page_of[self._hash_of.pop(page)]
            self._references[page] = 1
            pages.append(page)
        return sorted(pages)  # adjacent pages move as one
