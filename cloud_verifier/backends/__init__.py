"""What runs the target. A backend knows nothing of schemes or of the wire."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sqs_core.sampling import Sampling
from sqs_core.verify import Rows
from sqs_core.wire.info import Info


@dataclass(frozen=True)
class Work:
    """One request's share of a pass: roll its cache back to `start`, run the rest of `tokens`, score the last few."""

    cache: Any
    tokens: Sequence[int]  # The whole text, through the last row.
    start: int
    scored: int  # 0 for a chunk of prefill.
    sampling: Sampling
    prompt_length: int
    repeatable: bool = False


class Backend(Protocol):
    """`run` and `release`, and every call on the rows returned, come from one worker thread."""

    info: Info
    tokenizer_json: str
    max_requests: int  # In one pass.
    chunk: int  # Rows of prefill in one pass.

    @property
    def available(self) -> bool:
        """False while an engine restarts. New requests are then sent elsewhere."""

    def cache_budget(self) -> int:
        """The bytes that all caches may take, unless the operator says otherwise."""

    def cache_bytes(self, length: int) -> int:
        """What a cache takes once it has held `length` tokens."""

    def open(self) -> Any:
        """Return an empty cache, at once. It takes memory only when a pass fills it."""

    def release(self, cache: Any) -> None: ...

    def run(self, batch: Sequence[Work]) -> list[Rows]:
        """Run one pass. Raises MemoryError when out of memory, and leaves each cache sound up to its `start`."""


def identity(*parts: object) -> str:
    """Name a target by all that decides its distribution."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
