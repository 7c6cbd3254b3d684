"""What a source of hints is. `sources/` has one in each file, and `Mixture` merges whichever it is given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cloud_verifier.engine.hints.memory import ScopeMemory
from sqs_core.method.sampling import Floats, Ids
from sqs_core.wire.messages import Hints, Open, Prediction, Source

TAIL = 16
Tail = tuple[int, ...]  # A text's last `TAIL` tokens, the latest first. Before the text's start they are -1.


def tail_of(text: Sequence[int], end: int) -> Tail:
    tail = tuple(text[max(0, end - TAIL) : end])[::-1]
    return tail + (-1,) * (TAIL - len(tail))


@dataclass(eq=False, slots=True)
class Prefix:
    """A text to guess the next token of: the committed one, or that and some hints."""

    tail: Tail
    length: int


@dataclass(frozen=True, eq=False, slots=True)
class EvidenceKind:
    """A class of evidence, such as a match of three tokens. Each scope learns what it is worth, from `odds` on."""

    source: Source
    odds: float  # That it names the next token, against a token that no evidence names.


Evidence = tuple[EvidenceKind, Mapping[int, float], float]  # With a weight for each token it names, and their sum.
Forecast = tuple[Mapping[int, float], float]  # A probability for each token, and a factor of trust in them.


class RowTop(NamedTuple):
    """The target's likeliest next tokens in a scored row, whose text ends in `before` and `last`."""

    before: int
    last: int
    ids: Ids
    log_probabilities: Floats


class HintSource:
    """One request's guesses from one source. It overrides `evidence` or `forecast`, and else only what it needs.

    A `state` is whatever the source wants to know of a prefix. `follow` makes it, and the others are given it back.
    """

    credit = Source.OTHER  # What the stats call the tokens that its forecasts earn.
    top = 0  # How many of each scored row's likeliest tokens it learns from.
    start: Any = None  # The state of the text that the request opened with.

    def __init__(self, opening: Open, text: Sequence[int], memory: ScopeMemory) -> None:
        """`text` is the request's own list, which grows before each `commit`."""
        self.opening = opening
        self.text = text
        self.memory = memory

    def follow(self, state: Any, prefix: Prefix) -> Any:
        """The state of `prefix`, from the `state` that it had a token ago."""

    def evidence(self, state: Any, prefix: Prefix, min_probability: float, weak: bool) -> Iterable[Evidence]:
        """Tokens that may follow. None below `min_probability` will be run, and `weak` evidence is not always asked."""
        return ()

    def forecast(self, state: Any, prefix: Prefix) -> Forecast | None:
        """A model's probabilities for the next token, which already allow for the shared noise."""
        return None

    def take(self, message: Hints | Prediction) -> None:
        """Hear a message from the edge."""

    def commit(self, tokens: Sequence[int], tops: Sequence[RowTop]) -> None:
        """The text has grown. `tops` ends with the row that drew its last token. The next pass waits for this."""

    def learn(self, max_tokens: int) -> None:
        """Do the work that can wait until a pass is running, on at most so many tokens of a long text."""

    def end(self) -> None:
        """Leave in `memory` what the scope's later requests can use."""


def count_class(count: float) -> int:
    """Four classes of evidence, by how many occurrences it sums."""
    return (count > 1.5) + (count > 3.5) + (count > 8)
