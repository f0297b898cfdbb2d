"""Gives requests their pages, finds and fills the prefix cache, and frees the pages that a window has left behind.

In a model with recurrent layers a request has one sequence, which also gets pages for its states.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from omni_backend.kv.groups import NO_PAGE, first_page_read, interleave
from omni_backend.kv.layout import pages_for
from omni_backend.kv.pool import PagePool
from omni_backend.kv.sequences import extend_hashes
from omni_backend.kv.states import WORKING_STATES
from omni_backend.scheduler.limits import Limits
from omni_backend.scheduler.output import PAGE_NUMBER_BYTES, block_table
from omni_backend.scheduler.request import Request, State
from omni_backend.scheduler.snapshots import snapshot_keys, snapshot_positions
from omni_backend.scheduler.states import RecurrentState, SequenceStates


class _Hit(NamedTuple):
    """Describes the prefix of one sequence that need not be computed or imported."""

    length: int  # in pages
    pages: list[list[int]]  # a list for each group, with NO_PAGE before its window


class _StateHit(NamedTuple):
    """Describes where a sequence with recurrent layers starts."""

    hit: _Hit
    snapshot: list[int]  # the pages of the cached state at the hit's end, if there is one
    positions: list[int]  # the token counts at which the sequence takes snapshots of its own


class KVCacheManager:
    """Manages the requests' reservations. Each has a list of pages for every sequence and group of layers."""

    def __init__(self, pool: PagePool, limits: Limits) -> None:
        self._pool = pool
        self._limits = limits
        self._block_size = limits.block_size
        self._windows = limits.windows
        self._has_windows = limits.windows != (None,)
        self.filling: dict[str, list[bytes]] = {}  # for each prompt in flight, the keys of the pages being computed

    def reserve(self, request: Request, spare: Callable[[int], int]) -> bool:
        """Gives a request its cached prefix and new pages, or nothing.

        `spare` gets the number of pages that the request needs, and returns how many must stay available for others.
        """
        # A stage that computes a sequence needs at least its last token's output.
        usable = request.job.imported or [max(len(seq.tokens) - 1, 0) for seq in request.seqs]
        hits = [self._find_hit(request, index, tokens) for index, tokens in enumerate(usable)]
        if self.filling and self._is_being_filled(request, hits, usable):
            return False
        start = None
        if self._limits.state_pages:
            start = self._find_state(request, hits[0], usable[0])
            if self.filling and self._awaits_snapshot(request, start.positions):
                return False
            hits = [start.hit]
        common = []
        if not self._has_windows:  # with a window, the first sequence may free a page before another has read it
            common = [self._common_prefix(request, index, tokens) for index, tokens in enumerate(usable)]
        shared = [pages for hit in hits for pages in hit.pages]
        sizes = self._sizes(request, request.job.imported or [hit.length * self._block_size for hit in hits])
        needed = sum(sizes) - sum(pages.count(NO_PAGE) for pages in shared)
        snapshot = start.snapshot if start else []
        for_states = WORKING_STATES * self._limits.state_pages
        kept_free = for_states + spare(needed + len(snapshot) + for_states)
        request.reservation = self._pool.reserve(shared, sizes, kept_free, common, snapshot)
        if request.reservation is None:
            return False
        if start:
            request.seqs[0].states = self._first_states(request, start)
        for index, seq in enumerate(request.seqs):
            borrowed = common[index] if common else 0
            seq.computed = max(hits[index].length, borrowed) * self._block_size
            seq.planned = seq.computed
            seq.block_table = b""
        self._extend_block_tables(request)
        if request.state is State.WAITING:
            request.cached_tokens = sum(hit.length for hit in hits) * self._block_size
        return True

    def grow(self, request: Request) -> bool:
        """Adds the pages that the request's next step needs. Returns False if there are too few."""
        assert request.reservation is not None
        if self._limits.state_pages and not self.find_target(request):
            return False
        if request.decoding:
            sizes = [request.seqs[0].planned // self._block_size + 1] * len(self._windows)
        else:
            sizes = self._sizes(request, [seq.computed for seq in request.seqs])
        before = request.reservation.size
        if not self._pool.grow(request.reservation, sizes):
            return False
        if request.reservation.size > before:
            self._extend_block_tables(request)
        return True

    def find_target(self, request: Request) -> bool:
        """Makes sure that the next step has a recurrent state to write. Returns False if there are too few pages."""
        states = request.seqs[0].states
        assert states is not None
        if not states.has_target and self._pool.available >= self._limits.state_pages:
            states.spares.append(self._new_state(request))
        return states.has_target

    def complete_state(self, request: Request, counts: bool) -> None:
        """Takes in the state that a step has written. If the step `counts`, it must have been passed to `advance`."""
        seq = request.seqs[0]
        assert seq.states is not None and request.reservation is not None
        unused = seq.states.complete(counts)
        if unused:
            self._pool.release_state(request.reservation, unused.pages)
        state = seq.states.current
        if counts and state and state.is_snapshot:
            for page, key in zip(state.pages, self._snapshot_keys(request, seq.computed), strict=True):
                self._pool.publish(page, key)

    def advance(self, request: Request, index: int, computed: int) -> None:
        """Notes that a sequence's pages hold `computed` tokens."""
        seq = request.seqs[index]
        size = self._block_size
        if seq.computed // size < computed // size:
            self._pages_filled(request, index, slice(seq.computed // size, computed // size))
        seq.computed = computed

    def release(self, request: Request) -> None:
        if request.reservation is not None:
            self._pool.release(request.reservation)
            request.reservation = None
            request.decoding = False
            request.encoder_blocks_done = 0

    def note_filling(self, request: Request) -> None:
        """Remembers which pages the request's steps in flight fill, so that no other request computes them too."""
        keys = []
        for index, seq in enumerate(request.seqs):
            keys += self._keys(request, index, slice(seq.computed // self._block_size, seq.planned // self._block_size))
            if seq.states:
                keys += self._first_snapshot_keys(request, seq.states.snapshots)
        if keys:
            self.filling[request.id] = keys

    def _sizes(self, request: Request, computed: Sequence[int]) -> list[int]:
        """Returns how long each list of pages must be, once each sequence has `computed` tokens.

        A group without a window gets pages for the whole prompt at once. A group with one gets a limited number, and
        takes further pages as it frees old ones.
        """
        lengths = [pages_for(len(seq.tokens), self._block_size) for seq in request.seqs]
        if not self._has_windows:
            return lengths
        sizes = []
        for length, tokens in zip(lengths, computed, strict=True):
            for window in self._windows:
                if window is None:
                    sizes.append(length)
                else:
                    first = self._first_page_kept(tokens // self._block_size, window)
                    sizes.append(min(length, first + self._limits.window_pages(window)))
        return sizes

    def _first_page_kept(self, full_pages: int, window: int) -> int:
        """Returns the index of the first page that a window group keeps.

        It keeps at least one token more than the next token reads, since a decode stage computes the last token again.
        """
        return max(full_pages - pages_for(window, self._block_size), 0)

    def _extend_block_tables(self, request: Request) -> None:
        """Appends the new pages. Freed pages stay in the table, and the worker cuts them off."""
        for index, seq in enumerate(request.seqs):
            length = len(seq.block_table) // (PAGE_NUMBER_BYTES * len(self._windows))
            seq.block_table += block_table(interleave(request.pages_of(index), length))

    def _pages_filled(self, request: Request, index: int, filled: slice) -> None:
        """Offers newly full pages to the prefix cache, and frees those that no window reaches any more.

        A step in flight starts after the computed tokens, so it reads none of the freed pages.
        """
        assert request.reservation is not None
        pages_by_group = request.pages_of(index)
        if self._limits.enable_prefix_caching:
            keys = self._keys(request, index, filled)
            for group, pages in enumerate(pages_by_group):
                for page, key in zip(pages[filled], _in_group(keys, group), strict=True):
                    if page != NO_PAGE:  # an import skips the pages before the window
                        self._pool.publish(page, key)
        for pages, window in zip(pages_by_group, self._windows, strict=True):
            if window is not None:
                self._pool.release_front(request.reservation, pages, self._first_page_kept(filled.stop, window))

    def _find_hit(self, request: Request, index: int, usable: int) -> _Hit:
        """Finds the longest prefix, of up to `usable` tokens, of which every group has the pages that it will read.

        A hit may end inside a span, since each page's hash covers the whole span's content.
        """
        keys = []
        if self._limits.enable_prefix_caching:
            keys = self._keys(request, index, slice(usable // self._block_size))
        hit = self._hit_of_length(request, index, keys, len(keys))
        while isinstance(hit, int):
            hit = self._hit_of_length(request, index, keys, hit)
        return hit

    def _hit_of_length(self, request: Request, index: int, keys: list[bytes], length: int) -> _Hit | int:
        """Returns the hit of `length` pages, or else the next shorter length that may be one."""
        imported = request.job.imported
        next_position = imported[index] if imported else length * self._block_size
        pages_by_group = []
        has_cached_page = False
        for group, window in enumerate(self._windows):
            first = first_page_read(next_position, window, self._block_size)
            found = self._pool.lookup(_in_group(keys[first:length], group))
            if first + len(found) < length:
                return first + len(found)
            has_cached_page = has_cached_page or bool(found)
            pages_by_group.append([NO_PAGE] * first + found)
        if length and not has_cached_page:  # every window starts beyond this length
            return 0
        return _Hit(length, pages_by_group)

    def _find_state(self, request: Request, cached: _Hit, usable: int) -> _StateHit:
        """Shortens a hit of keys and values to the longest one at whose end the prefix cache has a state."""
        if request.job.imported or not self._limits.enable_prefix_caching:  # an import brings its own state
            return _StateHit(cached, snapshot=[], positions=[])
        keys = self._keys(request, 0, slice(cached.length))
        hit = _Hit(0, [[] for _ in self._windows])
        snapshot: list[int] = []
        for length in range(cached.length, 0, -1):
            pages = self._pool.lookup(snapshot_keys(keys[length - 1], self._limits.state_pages))
            found = len(pages) == self._limits.state_pages and self._hit_of_length(request, 0, keys, length)
            if isinstance(found, _Hit):
                hit = found
                snapshot = pages
                break
        positions = snapshot_positions(self._limits, request.job, hit.length, cached.length, usable // self._block_size)
        return _StateHit(hit, snapshot, positions)

    def _first_states(self, request: Request, start: _StateHit) -> SequenceStates:
        spares = [self._new_state(request) for _ in range(WORKING_STATES)]
        current = None
        if start.snapshot:
            current = RecurrentState(start.snapshot, is_snapshot=True)
        elif request.job.imported and request.job.imported[0]:
            current = spares.pop()  # the handoff fills it
        return SequenceStates(current, spares, start.positions)

    def _new_state(self, request: Request) -> RecurrentState:
        assert request.reservation is not None
        return RecurrentState(self._pool.add_state(request.reservation, self._limits.state_pages))

    def _snapshot_keys(self, request: Request, position: int) -> Iterator[bytes]:
        pages = position // self._block_size
        (last_key,) = self._keys(request, 0, slice(pages - 1, pages))
        return snapshot_keys(last_key, self._limits.state_pages)

    def _first_snapshot_keys(self, request: Request, positions: Sequence[int]) -> list[bytes]:
        """Returns a key for each of these snapshots that the request has the tokens for, and has not taken yet."""
        seq = request.seqs[0]
        computed = seq.computed if request.reservation else 0
        ahead = [position for position in positions if computed < position <= len(seq.tokens)]
        return [next(self._snapshot_keys(request, position)) for position in ahead]

    def _awaits_snapshot(self, request: Request, positions: Sequence[int]) -> bool:
        """Tells whether a prompt in flight will take one of these snapshots. The request then waits for that."""
        wanted = set(self._first_snapshot_keys(request, positions))
        return any(not wanted.isdisjoint(keys) for keys in self.filling.values())

    def _is_being_filled(self, request: Request, hits: Sequence[_Hit], usable: Sequence[int]) -> bool:
        """Tells whether a step in flight computes the first page that a sequence lacks.

        The request then waits, and finds that page in the cache.
        """
        filling = {key for keys in self.filling.values() for key in keys}
        for index, (hit, tokens) in enumerate(zip(hits, usable, strict=True)):
            end = min(hit.length + 1, tokens // self._block_size)
            if filling.intersection(self._keys(request, index, slice(hit.length, end))):
                return True
        return False

    def _common_prefix(self, request: Request, index: int, tokens: int) -> int:
        """Counts the first sequence's pages that a later one can use. They are filled before it needs them."""
        if index == 0:
            return 0
        pages = slice(tokens // self._block_size)
        pairs = zip(self._keys(request, 0, pages), self._keys(request, index, pages), strict=False)
        return sum(first == own for first, own in pairs)  # a hash covers all the pages before it

    def _keys(self, request: Request, index: int, pages: slice) -> list[bytes]:
        """Returns the prefix cache's keys for some full pages of a sequence, in the first group."""
        seq = request.seqs[index]
        hashes = extend_hashes(seq.hashes, seq.spec, seq.tokens, self._block_size)[pages]
        cfg_rank = index % self._limits.cfg_parallel_size
        if cfg_rank:
            return [page_hash + bytes([cfg_rank]) for page_hash in hashes]
        return hashes


def _in_group(keys: list[bytes], group: int) -> Iterable[bytes]:
    """Returns the keys of the same tokens' pages in another group."""
    if group == 0:
        return keys
    suffix = b"group %d" % group
    return (key + suffix for key in keys)
