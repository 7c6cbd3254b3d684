"""What the edge proposes. Nothing here has a socket, a thread or a clock: the caller passes the time."""

from typing import Protocol

from sqs_core.wire import messages as m


class Drafter(Protocol):
    wake_at: float | None  # When `poll` may next have something, if no message comes first.

    @property
    def note(self) -> str:
        """Anything that the user should know of how drafting went."""

    def reopen(self) -> None:
        """A new connection has begun: the cloud has forgotten all but the committed text."""

    def receive(self, message: m.Ready | m.Verdict | m.Tokens, tokens: list[int], now: float) -> None: ...

    def poll(self, now: float) -> m.Uplink | None:
        """The next message to send. It runs no model."""

    def think(self, now: float) -> bool:
        """Run one step of the draft, if any is worth running. If it did, `poll` must come next."""
