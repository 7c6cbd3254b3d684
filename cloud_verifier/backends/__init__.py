"""What runs the target. A backend knows nothing of schemes or of the wire."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sqs_core.method.lattice import Proposal
from sqs_core.method.sampling import Sampling
from sqs_core.method.verify import Draws
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_ROUND, Open


@dataclass(frozen=True)
class BackendOptions:
    """The model to serve, and the flags of sqs-cloud that say how."""

    model: str
    backend: str = "auto"
    precision: str | None = None
    device: str | None = None
    threads: int | None = None
    context: int | None = None
    max_batch: int | None = None
    trust_remote_code: bool = False
    no_cuda_graphs: bool = False
    engine_options: tuple[str, ...] = ()
    engine_timeout: float = 60
    gpu_layers: int | None = None
    n_cpu_moe: int | None = None
    cache_type: str | None = None


@dataclass(eq=False, slots=True)
class Rows:
    """One request's share of a pass: a chain of prefill, and then a tree of scored rows. Either may be empty.

    The prefill and the tree's root, which is scored row 0, continue `text` from `start`. The rows under the root are
    guesses. Scored row i lies in the cache at `root + i` until `Backend.keep` is called.
    """

    cache: Any
    text: Sequence[int]  # All that is committed. It is one growing list for a request's whole life, and never a copy.
    start: int  # The rows follow this many cached tokens. Whatever the cache holds beyond is dropped.
    tokens: Sequence[int]  # One for each row.
    parents: Sequence[int] = ()  # For each scored row, the earlier scored row that it follows. The root has -1.
    keys: Sequence[int] = ()  # For each scored row, the noise key of its draw.
    sampling: Sampling = Sampling()  # noqa: RUF009  It is frozen.
    prompt_length: int = 0
    repeatable: bool = False
    proposals: Sequence[Proposal] = ()  # For the first scored rows of a round, the drafted token that each judges.
    mask: NDArray[np.int32] | None = None  # [scored, vocabulary / 32]. Token t may be drawn if bit t % 32 is set.
    top: int = 0  # How many of each scored row's likeliest tokens to report. A backend may report fewer, or none.
    normalised: bool = True  # If not, a row's top may have any constant added to its log-probabilities.

    @property
    def scored(self) -> int:
        return len(self.parents)

    @property
    def end(self) -> int:
        """The length of the cache after the pass."""
        return self.start + len(self.tokens)

    @property
    def root(self) -> int:
        """The position of scored row 0."""
        return self.end - len(self.parents)

    @property
    def guesses(self) -> Sequence[int]:
        """The tokens of scored rows 1 and up."""
        return self.tokens[len(self.tokens) - len(self.parents) + 1 :]

    @property
    def is_chain(self) -> bool:
        return all(parent == row - 1 for row, parent in enumerate(self.parents))

    def guesses_to(self, row: int) -> list[int]:
        """The guessed tokens on the way from the root down to scored row `row`."""
        first = len(self.tokens) - len(self.parents)
        path = []
        while row > 0:
            path.append(self.tokens[first + row])
            row = self.parents[row]
        return path[::-1]


def chain(scored: int) -> range:
    """The `parents` of rows that each follow the one before."""
    return range(-1, scored - 1)


class Backend(ABC):
    """`reserve`, `run`, `keep`, `release` and every read of a `Draws` happen on worker threads.

    There are `ranks` × `stages` of those, so by default only one. A cache is in at most one pass at a time.
    """

    info: Info
    tokenizer_json: str
    max_requests: int  # In one pass.
    max_rows: int  # In one pass, prefill included. It exceeds `chunk` by more than a round.
    chunk: int  # Rows of prefill in one pass.
    ranks = 1  # Copies of the model, each with its own caches and its own passes.
    stages = 1  # Passes that one rank can have in flight.
    decode_graphs = False  # Whether a pass of one row for each request has a quicker graph than any other.
    warm_up = 0  # Passes of a new size that run slower than the later ones.

    @property
    def available(self) -> bool:
        """False while an engine restarts. New requests are then sent elsewhere."""
        return True

    @abstractmethod
    def reserve(self, cap: int = 0) -> int:
        """Set aside memory for one rank's caches before the first pass, and return the bytes. 0 takes a default."""

    @abstractmethod
    def cache_bytes(self, length: int) -> int:
        """What a cache takes once it has held `length` tokens."""

    @abstractmethod
    def open(self, rank: int = 0) -> Any:
        """Return an empty cache, at once. It takes memory only when a pass fills it."""

    @abstractmethod
    def release(self, cache: Any) -> None: ...

    def check(self, opening: Open) -> None:  # noqa: B027
        """Raise a ProtocolError to refuse a request that `info` cannot rule out. It is called on the event loop."""

    def can_rewind(self, cache: Any, length: int) -> bool:
        """Whether a pass could start at `length` in the cache of a request that has ended."""
        return True

    def takes_trees(self, requests: int, repeatable: bool) -> bool:
        """Whether a request may branch, in a pass of so many. If not, it is given chains."""
        return False

    def max_hints(self, requests: int, repeatable: bool) -> int:
        """For each request in a pass of so many. It must still run a longer round, however slowly."""
        return MAX_ROUND

    def padded(self, rows: int) -> int:
        """How many rows a pass of `rows` really runs."""
        return rows

    @abstractmethod
    def run(self, batch: Sequence[Rows]) -> Sequence[Draws]:
        """Run one pass on one rank. Raises MemoryError when out of memory, and can then be given the same rows."""

    def start(self, batch: Sequence[Rows]) -> Callable[[], Sequence[Draws]]:
        """`run` in two halves. The first, done here, is brief: the last pass's replies wait for it."""
        return partial(self.run, batch)

    def keep(self, rows: Rows, path: Sequence[int]) -> None:  # noqa: B027  The next `start` alone rolls a chain back.
        """Keep the scored rows on `path`, which leads down from the root, and drop the others."""


def identity(*parts: object) -> str:
    """Name a target by all that decides its distribution."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
