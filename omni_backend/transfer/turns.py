"""Turns on a CPU, for two stages that would each use all of its cores: one that gives audio, and its producer.

Left to itself, the producer writes far ahead on half of the cores, while the first clauses wait for the other half.
"""

from omni_backend.transfer.control import Channel, Claim

URGENT_SECONDS = 4.0  # a listener with more audio in hand can wait for a stage that shares the cores
CLAIM_SECONDS = 1.0  # at most, since its end may be lost, or its stage may die


class Turns:
    def __init__(self, channel: Channel, cpu: str) -> None:
        """`cpu` names the host whose cores this stage uses all of, if there is one."""
        self._channel, self._cpu = channel, cpu
        self._claimed: set[bytes] = set()  # the producers that are waiting for this stage
        self.waits_until = 0.0  # for its consumer

    def claim(self, producers: set[bytes]) -> None:
        """For one step. Those of the last claim that are not among them may go on."""
        if self._cpu:
            for producer in sorted(self._claimed | producers):
                self._channel.send(producer, Claim(self._cpu, CLAIM_SECONDS * (producer in producers)))
            self._claimed = producers

    def claimed(self, claim: Claim, now: float) -> None:
        if claim.cpu == self._cpu:
            self.waits_until = now + claim.seconds
