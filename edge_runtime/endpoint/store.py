"""Finished responses that a later request may refer to. They are kept only in memory, within a fixed size."""

import threading
from collections import Counter, OrderedDict, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

MAX_STORED_BYTES = 2**27
_ENTRY_BYTES = 1024  # What an entry costs beside its text.


class StoredResponse(NamedTuple):
    """Each part is JSON, whose size is known. As objects, the same values can take thirty times as much."""

    labels: str
    response: bytes
    input: bytes  # A list of items, with every reference resolved.
    output: tuple[bytes, ...]

    @property
    def size(self) -> int:
        return _ENTRY_BYTES + sum(map(len, (self.labels, self.response, self.input, *self.output)))


class ResponseStore:
    """When it is full, the key that holds the most loses what it used longest ago. Any thread may call it."""

    def __init__(self) -> None:
        self._entries = defaultdict[int, OrderedDict[str, StoredResponse]](OrderedDict)
        self._sizes = Counter[int]()
        self._lock = threading.RLock()

    def put(self, key: int, name: str, entry: StoredResponse) -> None:
        with self._lock:
            self._entries[key][name] = entry
            self._sizes[key] += entry.size
            while self._sizes.total() > MAX_STORED_BYTES:
                ((largest, _),) = self._sizes.most_common(1)
                self.delete(largest, next(iter(self._entries[largest])))

    def get(self, key: int, name: str) -> StoredResponse | None:
        with self._lock:
            if entry := self._entries[key].get(name):
                self._entries[key].move_to_end(name)
            return entry

    def delete(self, key: int, name: str) -> None:
        with self._lock:
            if entry := self._entries[key].pop(name, None):
                self._sizes[key] -= entry.size


@dataclass(frozen=True)
class Caller:
    """A scope: a key, and the labels that a request gives itself. It finds only what the same scope stored."""

    key: int
    labels: str
    store: ResponseStore

    def recall(self, name: str) -> StoredResponse | None:
        entry = self.store.get(self.key, name)
        return entry if entry and entry.labels == self.labels else None
