"""The producer's side of a handoff: pages are held until their read is acknowledged, or their lease runs out."""

from collections import Counter
from dataclasses import dataclass

from omni_backend.kv.pool import PagePool, Reservation
from omni_backend.transfer.control import Ack, AckReply

MAX_HELD_SHARE = 0.75  # of the pool; the rest stays for the prefix cache and for prompts under way


@dataclass
class _Hold:
    reservation: Reservation
    expires: float


class Holds:
    def __init__(self, pool: PagePool, lease: float) -> None:
        self._pool = pool
        self._lease = lease
        self._holds: dict[str, _Hold] = {}
        self._pages: Counter[int] = Counter()  # several holds may share one
        # Reads that counted, oldest first, with when to forget them: a lost answer is asked for again.
        self._counted: dict[tuple[str, str], float] = {}

    def __len__(self) -> int:
        return len(self._holds)

    def __contains__(self, transfer_id: str) -> bool:
        return transfer_id in self._holds

    @property
    def full(self) -> bool:
        return len(self._pages) > MAX_HELD_SHARE * self._pool.size

    def hold(self, transfer_id: str, reservation: Reservation, now: float) -> None:
        self.release(transfer_id)
        self._holds[transfer_id] = _Hold(reservation, now + self._lease)
        self._pages.update(reservation.pages)

    def renew(self, transfer_id: str, now: float) -> None:
        if hold := self._holds.get(transfer_id):
            hold.expires = now + self._lease

    def release(self, transfer_id: str) -> None:
        if hold := self._holds.pop(transfer_id, None):
            for page in hold.reservation.pages:
                self._pages[page] -= 1
                if not self._pages[page]:
                    del self._pages[page]
            self._pool.release(hold.reservation)

    def acknowledge(self, ack: Ack, now: float) -> AckReply:
        read = (ack.transfer_id, ack.read_id)
        if ack.transfer_id in self._holds:
            self._counted[read] = now + self._lease
            self.release(ack.transfer_id)
        return AckReply(ack.transfer_id, ack.read_id, held=read in self._counted)

    def expire(self, now: float) -> None:
        for transfer_id in [key for key, hold in self._holds.items() if hold.expires <= now]:
            self.release(transfer_id)
        while self._counted and self._counted[oldest := next(iter(self._counted))] <= now:
            del self._counted[oldest]
