"""Counts the open sockets, and decides whether another may come in."""

import asyncio
import logging
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from cloud_verifier.serving.conversation import Conversation
from cloud_verifier.serving.limits import Limits
from sqs_core.plumbing.web.access import RefusedError

_log = logging.getLogger(__name__)

_OTHER_FILES = 256  # Weights, pipes, logs, and sockets that are closing or only ask for a route.
# A first Open arrives a round trip after its handshake. Without this grace, new sockets would evict each other.
_FIRST_OPEN_GRACE_S = 2.0


def allow_sockets(wanted: int) -> int:
    """Raise this process's limit on open files, which is often 1,024. Return how many sockets it then has room for."""
    if sys.platform == "win32":
        return wanted
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = wanted + _OTHER_FILES
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(ValueError, OSError):  # macOS has a ceiling below the hard limit that it states.
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed if hard == resource.RLIM_INFINITY else hard, hard))
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (allowed := min(wanted, max(files - _OTHER_FILES, files // 2))) < wanted:
        fields = {"connections": allowed, "open_files": files}
        _log.warning("connections cut to fit the limit on open files: raise `ulimit -n`", extra={"fields": fields})
    return allowed


class Admission:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._conversations: set[Conversation] = set()
        self.empty = asyncio.Event()
        self.empty.set()

    @property
    def idle_sockets(self) -> int:
        return sum(conversation.idle for conversation in self._open)

    @contextmanager
    def hold_slot(self, conversation: Conversation, now: float) -> Iterator[None]:
        """Hold a slot for a new socket. If none is free, close the socket that has been idle longest."""
        limit = self._limits.connections
        full = len(self._conversations) >= limit and len(self._open) >= limit
        oldest = self._longest_idle(now) if full else None
        if full and not oldest:
            raise RefusedError(503, f"the verifier is at its limit of {limit} connections")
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
