"""The forecasts of the verifier's own draft. `engine/drafting.py` decides where it steps, and brings them here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

from cloud_verifier.drafts import ANY_TOKEN, Guesses
from cloud_verifier.engine.hints.memory import ScopeMemory
from cloud_verifier.engine.hints.source import Forecast, HintSource, Prefix, RowTop
from cloud_verifier.engine.hints.trust import Ending, Trust, borrowed_trust, endings
from sqs_core.wire.messages import Open, Source

_PRIOR_FIRST = 0.75  # How often a draft is assumed to be right with its first choice,
_PRIOR_ANY = 0.92  # and with any of them,
_PRIOR_TOKENS = 4.0  # with the weight of this many tokens.
_DECAY = 0.98  # Of its record, for each token that it had scored,
_IDLE_DECAY = 0.999  # and for each that it had not. So a draft that has been given up is tried again in time.
_MAX_LENT = 4096  # Forecasts that a request keeps for borrowing.


@dataclass(eq=False, slots=True)
class DraftNode:
    probabilities: Mapping[int, float] | None = None  # Of the next token, the likeliest first, once it is scored.
    children: dict[int, "DraftNode"] = field(default_factory=dict)

    def child(self, token: int) -> "DraftNode":
        if (node := self.children.get(token)) is None:
            node = self.children[token] = DraftNode()
        return node


class DraftRecord:
    """How the draft has done in one scope. It is not shared, since it would tell one caller of another's text."""

    nbytes = 512

    def __init__(self, max_bytes: int) -> None:
        self.trust = Trust(1.0)
        self.borrowed_trust = borrowed_trust()
        self._first = self._any = self._scored = 0.0

    @property
    def hit_rates(self) -> tuple[float, float]:
        """Of its first choice, and of all its choices."""
        tokens = self._scored + _PRIOR_TOKENS
        return (self._first + _PRIOR_FIRST * _PRIOR_TOKENS) / tokens, (self._any + _PRIOR_ANY * _PRIOR_TOKENS) / tokens

    def score(self, probabilities: Mapping[int, float] | None, token: int) -> None:
        decay = _DECAY if probabilities else _IDLE_DECAY
        self._first *= decay
        self._any *= decay
        self._scored *= decay
        if probabilities:
            self.trust.score(probabilities, token)
            self._first += token == next(iter(probabilities))
            self._any += token in probabilities
            self._scored += 1


class ServerDraftHints(HintSource):
    credit = Source.SERVER_DRAFT

    def __init__(self, opening: Open, text: Sequence[int], memory: ScopeMemory) -> None:
        super().__init__(opening, text, memory)
        self.start = self.root = DraftNode()
        self.record = memory.table(DraftRecord)
        self._by_position: dict[int, Mapping[int, float]] = {}  # From a draft that scores several positions at once.
        self._lent: dict[Ending, Mapping[int, float]] = {}

    def add(self, guesses: Guesses, probabilities: Mapping[int, float]) -> None:
        length = len(self.text) + len(guesses)
        if ANY_TOKEN in guesses:
            self._by_position[length] = probabilities
            return
        reduce(DraftNode.child, guesses, self.root).probabilities = probabilities
        for ending in endings(length, guesses[-1] if guesses else self.text[-1]):
            self._lent[ending] = probabilities

    def follow(self, state: DraftNode, prefix: Prefix) -> DraftNode:
        return state.child(prefix.tail[0])

    def forecast(self, state: DraftNode, prefix: Prefix) -> Forecast | None:
        if probabilities := state.probabilities or self._by_position.get(prefix.length):
            return probabilities, self.record.trust.value
        if self._lent and (found := self._borrow(prefix.length, prefix.tail[0])):
            probabilities, trust = found
            return probabilities, trust.value
        return None

    def commit(self, tokens: Sequence[int], tops: Sequence[RowTop]) -> None:
        for length, token in enumerate(tokens, len(self.text) - len(tokens)):
            probabilities = self.root.probabilities or self._by_position.get(length)
            self.record.score(probabilities, token)
            if not probabilities and self._lent and (found := self._borrow(length, self.text[length - 1])):
                borrowed, trust = found
                trust.score(borrowed, token)
            self.root = self.root.child(token)
        self.start = self.root  # Or it would hold on to every node.
        self._by_position.clear()
        if len(self._lent) > _MAX_LENT:
            self._lent.clear()

    def _borrow(self, length: int, last: int) -> tuple[Mapping[int, float], Trust] | None:
        for closeness, ending in enumerate(endings(length, last)):
            if probabilities := self._lent.get(ending):
                return probabilities, self.record.borrowed_trust[closeness]
        return None
