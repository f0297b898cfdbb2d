"""Holds a producer's finished pages until their read is acknowledged, or their lease runs out."""

from collections import Counter
from dataclasses import dataclass

from omni_backend.kv.pool import PagePool, Reservation
from omni_backend.transfer.control import Ack, AckReply

# The fraction of the pool that may be held. The rest is for the prefix cache and for the prompts being computed.
MAX_HELD_SHARE = 0.75


@dataclass
class _Hold:
    reservation: Reservation
    expires: float


class Holds:
    def __init__(self, pool: PagePool, lease: float) -> None:
        self._pool = pool
        self._lease = lease
        self._holds: dict[str, _Hold] = {}  # by transfer id
        self._pages: Counter[int] = Counter()  # counts the holds of each page
        # A consumer whose reply was lost asks again. So the reads that were acknowledged in time are remembered, oldest
        # first, each with the time at which to forget it.
        self._confirmed_reads: dict[tuple[str, str], float] = {}

    def __len__(self) -> int:
        return len(self._holds)

    def __contains__(self, transfer_id: str) -> bool:
        return transfer_id in self._holds

    @property
    def full(self) -> bool:
        """Tells whether so many pages are held that the producer must admit no further request."""
        return len(self._pages) > MAX_HELD_SHARE * self._pool.size

    def hold(self, transfer_id: str, reservation: Reservation, now: float) -> None:
        self.release(transfer_id)
        self._holds[transfer_id] = _Hold(reservation, now + self._lease)
        self._pages.update(reservation.pages)

    def renew(self, transfer_id: str, now: float) -> None:
        hold = self._holds.get(transfer_id)
        if hold:
            hold.expires = now + self._lease

    def release(self, transfer_id: str) -> None:
        hold = self._holds.pop(transfer_id, None)
        if hold is None:
            return
        for page in hold.reservation.pages:
            self._pages[page] -= 1
            if not self._pages[page]:
                del self._pages[page]
        self._pool.release(hold.reservation)

    def acknowledge(self, ack: Ack, now: float) -> AckReply:
        read = (ack.transfer_id, ack.read_id)
        if ack.transfer_id in self._holds:
            self._confirmed_reads[read] = now + self._lease
            self.release(ack.transfer_id)
        return AckReply(ack.transfer_id, ack.read_id, held=read in self._confirmed_reads)

    def expire(self, now: float) -> None:
        expired = [transfer_id for transfer_id, hold in self._holds.items() if hold.expires <= now]
        for transfer_id in expired:
            self.release(transfer_id)
        while self._confirmed_reads:
            oldest = next(iter(self._confirmed_reads))
            if self._confirmed_reads[oldest] > now:
                break
            del self._confirmed_reads[oldest]
