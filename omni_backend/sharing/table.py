"""Decides which shared weights the holder keeps. It has no threads and no sockets."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from omni_backend.sharing.protocol import Entry, Hello


@dataclass(eq=False)
class User:
    """Stands for one worker process, or for one that has ended and will be started again."""

    hello: Hello
    keys: set[str] = field(default_factory=set)
    is_connected: bool = True
    has_loaded: bool = False

    def has_place_of(self, other: "User") -> bool:
        return (self.hello.model, self.hello.rank) == (other.hello.model, other.hello.rank)

    def outdates(self, other: "User") -> bool:
        """Tells whether the other is any rank of the same model, with other weights."""
        return self.hello.model == other.hello.model and self.hello.version != other.hello.version


class WeightTable:
    """Keeps an entry while it has a user, and a segment's descriptor while the segment has an entry."""

    def __init__(self) -> None:
        self.users: list[User] = []
        self.entries: dict[str, Entry] = {}
        self.descriptors: dict[str, int] = {}  # by segment
        self.claims: dict[str, User] = {}  # who is making each entry that is not there yet

    def connect(self, hello: Hello) -> User:
        """Adds a worker. It takes over its predecessor's entries, unless the weights have changed.

        Changed weights are freed now, because a GPU may have no room for both the old and the new.
        """
        user = User(hello)
        for ended in [each for each in self.users if not each.is_connected]:
            if user.outdates(ended):
                self.users.remove(ended)
            elif ended.has_place_of(user):
                user.keys |= ended.keys
                self.users.remove(ended)
        self.users.append(user)
        self._free_unused()
        return user

    def claim(self, user: User, key: str) -> Entry | None:
        """Returns an entry, or lets this user make it. No other user may have a claim on the key."""
        if key not in self.entries:
            self.claims[key] = user
            return None
        user.keys.add(key)
        return self.entries[key]

    def put(self, user: User, key: str, entry: Entry, descriptor: int | None) -> None:
        """Adds an entry, and takes over the descriptor. After a holder's death, several users bring the same entry."""
        is_new = key not in self.entries
        self.entries.setdefault(key, entry)
        user.keys.add(key)
        self.release(user, key)
        if entry.segment is None or descriptor is None:
            return
        if is_new and entry.segment not in self.descriptors:
            self.descriptors[entry.segment] = descriptor
        else:
            os.close(descriptor)

    def release(self, user: User, key: str) -> None:
        if self.claims.get(key) is user:
            del self.claims[key]

    def finish_loading(self, user: User, keys: frozenset[str]) -> None:
        user.keys = set(keys)
        user.has_loaded = True
        self._forget(self._is_replaced)

    def disconnect(self, user: User) -> None:
        """Keeps a worker's entries for the one that will take its place."""
        user.is_connected = False
        self.claims = {key: maker for key, maker in self.claims.items() if maker is not user}
        self._forget(self._is_replaced)

    def forget_unloaded(self, is_loaded: Callable[[str], bool]) -> None:
        """Frees what was kept for the models that Triton has unloaded."""
        self._forget(lambda ended: not is_loaded(ended.hello.model))

    def _is_replaced(self, ended: User) -> bool:
        serving = [user for user in self.users if user.is_connected and user.has_loaded]
        return any(user.has_place_of(ended) or user.outdates(ended) for user in serving)

    def _forget(self, is_obsolete: Callable[[User], bool]) -> None:
        self.users = [user for user in self.users if user.is_connected or not is_obsolete(user)]
        self._free_unused()

    def _free_unused(self) -> None:
        used = {key for user in self.users for key in user.keys}
        self.entries = {key: entry for key, entry in self.entries.items() if key in used}
        segments = {entry.segment for entry in self.entries.values()}
        for segment in self.descriptors.keys() - segments:
            os.close(self.descriptors.pop(segment))
