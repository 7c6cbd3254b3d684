"""What the edge proposes. It has no thread and no clock: its caller passes the time."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from sqs_core.wire import messages as m


class Connected(NamedTuple):
    """A new connection has begun, and the cloud has forgotten all but the committed text."""

    number: int


class Received(NamedTuple):
    message: m.Ready | m.Verdict | m.Tokens
    tokens: Sequence[int]  # That it commits.
    at: float


class Report(NamedTuple):
    note: str  # Anything that the user should know of how drafting went.
    paper_bits: float = 0.0


Event = Connected | Received
Output = m.Uplink | int  # A message for the cloud, or a token that the draft wrote alone.


class Drafter(Protocol):
    wake_at: float | None  # When `poll` may next have something, if no event comes first.

    def report(self) -> Report: ...

    def handle(self, event: Event) -> None: ...

    def poll(self, now: float) -> Output | None:
        """The next thing to send. It runs no model."""

    def step(self, now: float) -> bool:
        """Run one step of the draft, if any is worth running. If it did, `poll` must come next."""
