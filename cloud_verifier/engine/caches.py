"""KV caches under one memory budget. Every cache can be rebuilt from its tokens, so any may be evicted."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cloud_verifier.backends import Backend
from sqs_core.model.prefix import shared_prefix

_ANSWER_OPENING = 4  # Tokens that a template may end a prompt with, and leave out when it shows that turn again.


class Scope(NamedTuple):
    """Timing would show one caller what another had asked, so nothing that is remembered crosses scopes."""

    key: int
    within_key: int = 0  # As the request names it. A socket's own scope is below 0.


@dataclass(eq=False)
class Lease:
    cache: Any
    scope: Scope
    repeatable: bool  # Whether every entry came from a repeatable request.
    room: int = 0  # Tokens,
    size: int = 0  # and the bytes reserved for them.
    tokens: Sequence[int] = ()  # What it holds, while it is parked,
    chat_length: int = 0  # and how many of those its chat's next turn is sure to start with.
    first_prompt: int = 0  # The same for that chat's first turn, which is left even if a template rewrites the others.


class _Displaced(NamedTuple):
    """A chat whose cache another chat took, for the sake of a shared start."""

    scope: Scope
    tokens: list[int]

    def returns_in(self, scope: Scope, tokens: Sequence[int]) -> bool:
        length = len(self.tokens)
        return scope == self.scope and len(tokens) > length + _ANSWER_OPENING and list(tokens[:length]) == self.tokens


class Caches:
    """The caches of one rank."""

    def __init__(self, backend: Backend, budget: int, max_parked: int, rank: int = 0) -> None:
        self.budget = budget
        self.used = 0
        self._backend = backend
        self._max_parked = max_parked
        self._released: list[Any] = []
        self._rank = rank
        self._parked: list[Lease] = []  # Of requests that have ended, oldest first.
        self._displaced = deque[_Displaced](maxlen=max_parked)

    @property
    def parked_bytes(self) -> int:
        return sum(lease.size for lease in self._parked)

    def match(self, scope: Scope, tokens: Sequence[int], repeatable: bool) -> tuple[Lease | None, int]:
        """The parked cache that holds the most of `tokens`, and how many of them it saves.

        A chat that comes back after losing its cache takes no other chat's. Otherwise agents that share a system prompt
        would take one cache from each other on every turn.
        """
        best = None
        saved = 0
        returning = any(chat.returns_in(scope, tokens) for chat in self._displaced)
        for lease in self._parked:
            if lease.scope == scope and lease.repeatable >= repeatable:
                shared = shared_prefix(lease.tokens, tokens)
                if returning and shared < lease.chat_length:
                    continue
                count = min(shared, len(tokens) - 1)  # The last token is run again, for its logits.
                # Taking a cache ends its use to the chat that it came from, so for another most of it must be of use.
                is_worth_it = shared >= lease.first_prompt > 0 or 2 * shared >= len(lease.tokens)
                if count > saved and is_worth_it and self._backend.can_rewind(lease.cache, count):
                    best = lease
                    saved = count
        return best, saved

    def take(self, scope: Scope, tokens: Sequence[int], repeatable: bool) -> tuple[Lease, int]:
        """Return a cache for `tokens`, and how many of them it already holds."""
        lease, saved = self.match(scope, tokens, repeatable)
        if lease is None:
            return Lease(self._backend.open(self._rank), scope, repeatable), 0
        self._parked.remove(lease)
        if saved < lease.chat_length:
            self._displaced.append(_Displaced(scope, list(lease.tokens[: lease.chat_length])))
        if saved < lease.first_prompt:
            lease.first_prompt = 0
        lease.repeatable = repeatable
        lease.tokens = ()
        return lease, saved

    def shortfall(self, lease: Lease, size: int) -> int:
        """The bytes that running requests must give up before `lease` can grow to `size`."""
        over = self.used + size - lease.size - self.budget
        return max(0, over - self.parked_bytes) if over > 0 else 0

    def grow(self, lease: Lease, room: int, size: int) -> None:
        self.used += size - lease.size
        lease.room = room
        lease.size = size
        while self.used > self.budget and self._parked:
            self.drop(self._parked.pop(0))

    def park(self, lease: Lease, tokens: Sequence[int], prompt_length: int) -> None:
        """Keep a cache until its memory is needed, in case a chat's next turn starts with `tokens`."""
        lease.tokens = tokens
        lease.chat_length = min(len(tokens), prompt_length - _ANSWER_OPENING)
        lease.first_prompt = lease.first_prompt or max(0, lease.chat_length)
        self._parked.append(lease)
        if len(self._parked) > self._max_parked:
            self.drop(self._parked.pop(0))

    def drop(self, lease: Lease) -> None:
        self.used -= lease.size
        self._released.append(lease.cache)

    def take_released(self) -> list[Any]:
        """The caches that have been dropped since the last call, for a worker thread to hand back to the backend."""
        released, self._released = self._released, []
        return released

    def forget(self, scope: Scope) -> None:
        for lease in [lease for lease in self._parked if lease.scope == scope]:
            self._parked.remove(lease)
            self.drop(lease)
        self._displaced = deque((chat for chat in self._displaced if chat.scope != scope), self._max_parked)

    def drop_parked(self) -> None:
        while self._parked:
            self.drop(self._parked.pop())
