"""Chooses among a stage's replicas, by their load and by the prompts that each one has probably cached."""

from collections import OrderedDict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from omni_backend.config.query import Query
from omni_backend.config.roles import Role
from omni_backend.transfer.fingerprint import checkpoint_in

# A public model has no tokenizer, so it compares prompts as text, in blocks of about a page.
BLOCK_CHARACTERS = 64
BLOCK_TOKENS = 16
MAX_BLOCKS = 256
MIN_PROMPT_BLOCKS = 8  # A hit on a shorter prompt saves little, even if it covers the whole prompt.

# A cache hit on a whole prompt outweighs this many more requests in a replica's load, plus a share of the lowest load.
HIT_WEIGHT = 3
HIT_WEIGHT_PER_REQUEST = 0.25
CONSUMER_HIT_WEIGHT = 0.9  # A hit saves a consumer only a read, so there it only breaks a tie.


class ReplicaId(NamedTuple):
    stage: int
    replica: int = 0


@dataclass(eq=False)
class Replica:
    """Holds what one router knows of a replica."""

    room: int  # the most requests that the replica takes
    up: bool = False
    retiring: bool = False  # whether the replica is finishing its requests to make room for a new model instance
    fingerprint: str = ""
    gone: str | None = None  # why the replica is not expected to come back
    draining: bool = False
    own: int = 0  # its requests from this router
    others: int = 0  # its requests from other routers
    cache_tokens: int = 0  # the capacity of its prefix cache
    seen: OrderedDict[int, None] = field(default_factory=OrderedDict)  # the hashes of blocks, in order of eviction
    last_chosen: int = -1  # the sequence number of the latest request that was routed to this replica

    @property
    def load(self) -> int:
        return self.own + self.others

    @property
    def checkpoint(self) -> str:
        return checkpoint_in(self.fingerprint)

    @property
    def has_room(self) -> bool:
        """Tells whether this router may send the replica a request now."""
        return self.up and not self.draining and not self.retiring and self.own < self.room

    def cached_blocks(self, blocks: Sequence[int]) -> int:
        """Counts the blocks at the start of a prompt that the replica has probably cached."""
        for index, block in enumerate(blocks):
            if block not in self.seen:
                return index
        return len(blocks)

    def remember(self, blocks: Sequence[int]) -> None:
        """Notes a prompt's blocks as the prefix cache would, which evicts the end of a prompt first."""
        for block in reversed(blocks):
            self.seen[block] = None
            self.seen.move_to_end(block)
        while len(self.seen) > self.cache_tokens // BLOCK_TOKENS:
            self.seen.popitem(last=False)


def block_hashes(query: Query) -> list[int]:
    """Returns a hash for each full block of a prompt. Each hash also covers the blocks before it."""
    chat = (f"{message.role}{hash(message.files)}{message.content}" for message in query.messages)
    text = query.prompt or "".join(chat)
    text = text[: MAX_BLOCKS * BLOCK_CHARACTERS]
    prefix_hash = hash((query.params.cache_salt, query.params.lora, query.images))
    hashes = []
    for end in range(BLOCK_CHARACTERS, len(text) + 1, BLOCK_CHARACTERS):
        prefix_hash = hash((prefix_hash, text[end - BLOCK_CHARACTERS : end]))
        hashes.append(prefix_hash)
    return hashes


class Replicas:
    """Holds the replicas of one stage, and chooses one for each request."""

    def __init__(self, name: str, role: Role, room: int, by_cache: bool = True) -> None:
        """`room` is assumed for a replica until it reports its own. Without `by_cache`, the choice is round robin."""
        self.name = name
        self.role = role
        self._room = room
        self.members: dict[int, Replica] = {}
        self._by_cache = by_cache
        self._choices = count()

    def add(self, number: int) -> Replica:
        self.members[number] = Replica(self._room)
        return self.members[number]

    @property
    def capacity(self) -> int:
        return sum(replica.room for replica in self.serving)

    @property
    def fingerprints(self) -> set[str]:
        """Returns the fingerprints of the replicas that take new requests now."""
        return {replica.fingerprint for replica in self.serving if replica.up and not replica.retiring}

    @property
    def serving(self) -> list[Replica]:
        """Returns the replicas that take new requests, or will once they are up."""
        return [replica for replica in self.members.values() if not replica.draining]

    @property
    def gone(self) -> str | None:
        """Returns the cause if none of the stage's replicas is expected to come back."""
        causes = [replica.gone for replica in self.serving]
        if not causes:
            return "has no replica"
        return causes[0] if all(causes) else None

    def has_dropped(self, checkpoint: str, fingerprints: Collection[str]) -> bool:
        """Tells whether it is useless to wait for a replica with this checkpoint and one of the `fingerprints`.

        A replica that is down counts with the checkpoint that it last had, since a restart does not change that.
        """
        expected = [replica for replica in self.serving if not replica.gone]
        matching = [replica for replica in expected if replica.fingerprint in fingerprints]
        candidates = matching or expected
        return bool(candidates) and all(replica.checkpoint != checkpoint for replica in candidates)

    def choose(self, query: Query, fingerprints: Collection[str] = (), checkpoint: str | None = None) -> int | None:
        """Picks a replica that is up, has room, and has the `checkpoint` and one of the `fingerprints`, if given."""
        members = self.members
        candidates = []
        for number, replica in members.items():
            has_fingerprint = not fingerprints or replica.fingerprint in fingerprints
            has_checkpoint = checkpoint is None or replica.checkpoint == checkpoint
            if replica.has_room and has_fingerprint and has_checkpoint:
                candidates.append(number)
        if not candidates:
            return None
        if len(members) == 1:
            return candidates[0]

        # The count of other routers' requests may be stale, so a replica that seems full remains a last resort.
        not_full = [number for number in candidates if members[number].load < members[number].room]
        candidates = not_full or candidates
        if self._by_cache:
            best = self._choose_by_cache(candidates, block_hashes(query))
        else:
            best = min(candidates, key=lambda number: members[number].last_chosen)
        members[best].last_chosen = next(self._choices)
        return best

    def _choose_by_cache(self, candidates: list[int], blocks: list[int]) -> int:
        """Picks the replica with the lowest load, less a credit for the share of the prompt that it has cached."""
        if self.role.consumes:
            hit_weight = CONSUMER_HIT_WEIGHT
        else:
            lowest_load = min(self.members[number].load for number in candidates)
            hit_weight = HIT_WEIGHT + HIT_WEIGHT_PER_REQUEST * lowest_load
        prompt_blocks = max(len(blocks), MIN_PROMPT_BLOCKS)

        def cost(number: int) -> tuple[float, int]:
            replica = self.members[number]
            credit = hit_weight * replica.cached_blocks(blocks) / prompt_blocks
            return replica.load - credit, replica.last_chosen

        best = min(candidates, key=cost)
        self.members[best].remember(blocks)
        return best
