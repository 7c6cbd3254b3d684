"""A draft that runs inside the verifier: a small model, or a head that reads the target's hidden states."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqs_core.model.shortlist import Shortlist
from sqs_core.wire.messages import Open

Guesses = tuple[int, ...]  # Tokens after the committed text. () is that text itself.
ANY_TOKEN = -1  # In `Guesses`, from a draft whose scores for a position do not depend on the tokens before it.
FULL_STEP = 1024  # Rows, text included. A step that has this many leaves its other requests for the next.

OnDevice = Callable[[], AbstractContextManager[object]]  # Wraps the time in which the host only waits for a model.


@dataclass(eq=False, slots=True)
class DraftRows:
    """One request's share of a step."""

    cache: Any  # From `ServerDraft.open`.
    target_cache: Any  # The backend's, which holds all of `text` but its last token.
    text: Sequence[int]  # All that is committed. It is one growing list for a request's whole life.
    leaves: Sequence[Guesses]  # Those to score, the most wanted first. With none, read a chunk of the text instead.


class DraftScores(NamedTuple):
    """What a step made of one request's share."""

    unread: int  # Tokens of the text that the draft has yet to read.
    rows: int = 0  # That it ran.
    scored: Sequence[Guesses] = ()  # The leaves that it could score, and any texts on the way down to them.
    shortlist: Shortlist | None = None  # The likeliest of the target's tokens after each of those.
    failure: str = ""  # Why it can do no more for this request, if so.


class ServerDraft(ABC):
    """`open` is called under the engine's lock, and the rest on worker threads, as for a `Backend`."""

    name: str
    weight_bytes: int
    chunk: int  # Tokens of a text that one step can read.
    max_leaves = 8  # For one request in a step.
    max_rows = 256  # In a step, besides the text that it reads.
    depth = 1  # Positions after a leaf that one step scores.
    scores_paths = True  # Whether a step can score a node together with its parent.
    warm_up = 1  # Steps of a new size that run slower than the later ones.
    optional = False  # Nobody named it, so the verifier starts without it if it cannot start with it.

    @abstractmethod
    def cache_bytes(self, length: int) -> int:
        """What a cache takes once it has held `length` tokens."""

    @abstractmethod
    def reserve(self, cap: int = 0) -> int:
        """Set aside memory for its caches before the first step, and return the bytes. 0 takes a default."""

    @abstractmethod
    def open(self, opening: Open, scope: Hashable) -> Any:
        """Return a cache, at once. It may share only with caches of the same `scope`."""

    @abstractmethod
    def release(self, cache: Any, park: bool) -> None:
        """With `park`, it may be kept for a later request of its scope."""

    def forget(self, scope: Hashable) -> None:  # noqa: B027
        """Drop what is parked of a scope."""

    def close(self) -> None:  # noqa: B027
        """Give back its memory, and leave the target as it would be with no draft."""

    @abstractmethod
    def step(self, batch: Sequence[DraftRows], on_device: OnDevice) -> Sequence[DraftScores]:
        """Run all of `batch` together. It first reads what is new in each text, and scores no leaf past a `chunk`."""
