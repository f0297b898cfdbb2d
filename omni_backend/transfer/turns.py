"""Lets a real-time stage pause its producer, where both run on one host's CPU and each would use all of its cores.

Otherwise the producer runs far ahead on half of the cores, while its first chunks wait for the other half.
"""

from omni_backend.transfer.control import Channel, Claim

URGENT_SECONDS = 4.0  # a request is urgent once its client has less than this much audio left to play
CLAIM_SECONDS = 1.0  # a claim expires after this time, since its end may be lost, or its stage may die


class CpuTurns:
    """Sends this stage's claims, which pause its producers, and records the claims by which its consumer pauses it."""

    def __init__(self, channel: Channel, cpu: str) -> None:
        """`cpu` is the host's name if this stage uses all of its cores, and otherwise empty."""
        self._channel = channel
        self._cpu = cpu
        self._paused: set[bytes] = set()  # the producers that are waiting for this stage
        self.waits_until = 0.0  # this stage is paused for its consumer until then

    def claim(self, producers: set[bytes]) -> None:
        """Pauses these producers for one step, and lets any others that were paused go on."""
        if not self._cpu:
            return
        for producer in sorted(self._paused | producers):
            seconds = CLAIM_SECONDS if producer in producers else 0.0
            self._channel.send(producer, Claim(self._cpu, seconds))
        self._paused = producers

    def claimed(self, claim: Claim, now: float) -> None:
        if claim.cpu == self._cpu:
            self.waits_until = now + claim.seconds
