"""KV caches under one memory budget. Every cache can be rebuilt from its tokens, so any may be evicted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cloud_verifier.backends import Backend
from sqs_core.prefix import shared_prefix


@dataclass(eq=False)
class Lease:
    cache: Any
    owner: int  # The API key. Timing would show one key what another had asked, so caches never cross keys.
    repeatable: bool  # Whether every entry came from a padded pass.
    size: int = 0  # Bytes.
    tokens: Sequence[int] = ()  # What it holds, while it is parked.


class Caches:
    def __init__(self, backend: Backend, budget: int, max_parked: int, release: Callable[[Any], object]) -> None:
        self.budget, self.used = budget, 0
        self._backend, self._max_parked, self._release = backend, max_parked, release
        self._parked: list[Lease] = []  # Of requests that have ended, oldest first.

    @property
    def parked_bytes(self) -> int:
        return sum(lease.size for lease in self._parked)

    def take(self, owner: int, tokens: Sequence[int], repeatable: bool) -> tuple[Lease, int]:
        """Return a cache for `tokens`, and how many of them it already holds."""
        best, shared = None, 0
        for lease in self._parked:
            if lease.owner == owner and lease.repeatable >= repeatable:
                count = shared_prefix(lease.tokens, tokens)
                # Taking a cache ends its use to the chat that it came from, so most of it must be of use here.
                if count > shared and 2 * count >= len(lease.tokens):
                    best, shared = lease, count
        if best is None:
            return Lease(self._backend.open(), owner, repeatable), 0
        self._parked.remove(best)
        best.repeatable, best.tokens = repeatable, ()
        return best, min(shared, len(tokens) - 1)

    def shortfall(self, lease: Lease, length: int) -> int:
        """The bytes that running requests must give up before `lease` can hold `length` tokens."""
        growth = max(0, self._backend.cache_bytes(length) - lease.size)
        over = self.used + growth - self.budget
        return max(0, over - self.parked_bytes) if over > 0 else 0

    def grow(self, lease: Lease, length: int) -> None:
        size = max(lease.size, self._backend.cache_bytes(length))
        self.used, lease.size = self.used + size - lease.size, size
        while self.used > self.budget and self._parked:
            self.drop(self._parked.pop(0))

    def park(self, lease: Lease, tokens: Sequence[int]) -> None:
        """Keep a cache until its memory is needed, in case a chat's next turn starts with `tokens`."""
        lease.tokens = tokens
        self._parked.append(lease)
        if len(self._parked) > self._max_parked:
            self.drop(self._parked.pop(0))

    def drop(self, lease: Lease) -> None:
        self.used -= lease.size
        self._release(lease.cache)

    def drop_parked(self) -> None:
        while self._parked:
            self.drop(self._parked.pop())
