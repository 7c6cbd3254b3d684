"""Counts the open sockets, and decides whether another socket or request may come in."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from cloud_verifier.serving.conversation import Conversation
from cloud_verifier.serving.limits import Limits
from sqs_core.plumbing.web.access import RefusedError

# A first Open arrives a round trip after its handshake. Without this grace, new sockets would evict each other.
_FIRST_OPEN_GRACE_S = 2.0


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._conversations: set[Conversation] = set()
        self.empty = asyncio.Event()
        self.empty.set()

    @property
    def idle_sockets(self) -> int:
        return sum(conversation.idle for conversation in self._open)

    def check_key(self, owner: int) -> None:
        limit = self._limits.requests_per_key
        if sum(each.owner == owner and each.has_request for each in self._conversations) >= limit:
            raise RefusedError(429, f"this key is at its limit of {limit} requests at once")

    @contextmanager
    def hold_slot(self, conversation: Conversation, now: float) -> Iterator[None]:
        """Hold a slot for a new socket. If none is free, close the socket that has been idle longest."""
        full = len(self._open) >= self._limits.connections
        oldest = self._longest_idle(now) if full else None
        if full and not oldest:
            raise RefusedError(503, f"the verifier is at its limit of {self._limits.connections} connections")
        if oldest:
            oldest.close_when_idle()
        self._conversations.add(conversation)
        self.empty.clear()
        try:
            yield
        finally:
            self._conversations.remove(conversation)
            if not self._conversations:
                self.empty.set()

    def close_all_when_idle(self) -> None:
        for conversation in self._conversations:
            conversation.close_when_idle()

    @property
    def _open(self) -> list[Conversation]:
        """A conversation that is over does not count: it only waits for the edge to confirm the close."""
        return [conversation for conversation in self._conversations if not conversation.over]

    def _longest_idle(self, now: float) -> Conversation | None:
        sockets = Counter(conversation.owner for conversation in self._open)

        def in_grace(conversation: Conversation) -> bool:
            fresh = not conversation.used and now - conversation.active_at < _FIRST_OPEN_GRACE_S
            # A key past its limit gets no grace, or it could hold every slot.
            return fresh and sockets[conversation.owner] <= self._limits.requests_per_key

        idle = (conversation for conversation in self._open if conversation.idle and not in_grace(conversation))
        return min(idle, key=lambda conversation: conversation.active_at, default=None)
