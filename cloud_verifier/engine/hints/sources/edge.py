"""The hints that an edge has sent for one request."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cloud_verifier.engine.hints.memory import ScopeMemory
from cloud_verifier.engine.hints.source import Forecast, HintSource, Prefix
from cloud_verifier.engine.hints.trust import Ending, Trust, borrowed_trust, endings
from sqs_core.wire.messages import CONFIDENCES, HINT_MEMORY, Hints, Open, Prediction, Source


@dataclass(slots=True)
class _Hinted:
    prefix_hash: int  # Of the tokens since the request opened, so hints find their place however late they come.
    length: int
    token: int
    reach: float = 1.0  # The stated probability of the way here from the text as the edge knew it.


class EdgeHints(HintSource):
    """A state is a `prefix_hash`. Hints are lent to other texts only where the verifier may add hints of its own."""

    credit = Source.DRAFT
    start = 0

    def __init__(self, opening: Open, text: Sequence[int], memory: ScopeMemory) -> None:
        super().__init__(opening, text, memory)
        self._committed = deque([_Hinted(self.start, len(text), text[-1])], maxlen=256)  # The text's latest prefixes.
        self._held: deque[tuple[_Hinted, _Hinted] | None] = deque()  # Parent and hint, oldest first. None is an orphan.
        self._received = 0
        self._next: dict[int, dict[int, float]] = {}  # Each hint's probability, by its parent's hash and its token.
        self._arrivals: dict[int, int] = {}  # By a hint's hash, how many came before its latest copy.
        self._alike: dict[Ending, _Hinted] = {}  # By each of its `endings`, the likeliest parent.
        self._trust = Trust(1.0)
        self._borrowed_trust = borrowed_trust()

    def follow(self, state: int, prefix: Prefix) -> int:
        return hash((state, prefix.tail[0]))

    def forecast(self, state: int, prefix: Prefix) -> Forecast | None:
        if probabilities := self._next.get(state):
            return probabilities, self._trust.value
        if self._alike and (found := self._borrow(prefix.length, prefix.tail[0])):
            borrowed, trust = found
            return borrowed, trust.value
        return None

    def coverage(self, guesses: Sequence[int]) -> float:
        """The probability that the edge has hinted the token that follows the text and these guesses."""
        if not self._next:
            return 0.0
        last = self._committed[-1]
        prefix_hash = last.prefix_hash
        for token in (*self.text[last.length :], *guesses):
            prefix_hash = hash((prefix_hash, token))
        return min(1.0, sum(self._next.get(prefix_hash, {}).values()) * self._trust.value)

    def take(self, message: Hints | Prediction) -> None:
        if not isinstance(message, Hints):
            return
        self.learn(0)
        held = self._held
        behind = (self._committed[-1].length - message.anchor) % 256
        anchor = self._committed[-1 - behind] if behind < len(self._committed) else None
        for hint in message.hints:
            parent = anchor
            if hint.parent:
                earlier = held[-hint.parent] if hint.parent <= len(held) else None
                parent = earlier[1] if earlier else None
            if len(held) == HINT_MEMORY:
                self._forget_oldest()
            if parent is None:
                held.append(None)
            else:
                held.append((parent, self._store(parent, hint.token, (hint.confidence + 0.5) / CONFIDENCES)))
            self._received += 1

    def learn(self, max_tokens: int) -> None:
        """Every hint at a committed position is scored, whether or not a pass ran it."""
        last = self._committed[-1]
        for token in self.text[last.length :]:
            if probabilities := self._next.get(last.prefix_hash):
                self._trust.score(probabilities, token)
            elif self._alike and (found := self._borrow(last.length, last.token)):
                borrowed, trust = found
                trust.score(borrowed, token)
            last = _Hinted(hash((last.prefix_hash, token)), last.length + 1, token)
            self._committed.append(last)

    def _borrow(self, length: int, last: int) -> tuple[Mapping[int, float], Trust] | None:
        for closeness, ending in enumerate(endings(length, last)):
            if (other := self._alike.get(ending)) and (probabilities := self._next.get(other.prefix_hash)):
                return probabilities, self._borrowed_trust[closeness]
        return None

    def _store(self, parent: _Hinted, token: int, probability: float) -> _Hinted:
        hint = _Hinted(hash((parent.prefix_hash, token)), parent.length + 1, token, parent.reach * probability)
        self._next.setdefault(parent.prefix_hash, {})[token] = probability
        self._arrivals[hint.prefix_hash] = self._received
        if self.opening.cloud_hints:
            for ending in endings(parent.length, parent.token):
                other = self._alike.get(ending)
                if other is None or (other.length, other.reach) <= (parent.length, parent.reach):
                    self._alike[ending] = parent
        return hint

    def _forget_oldest(self) -> None:
        if not (oldest := self._held.popleft()):
            return
        parent, hint = oldest
        if self._arrivals[hint.prefix_hash] != self._received - HINT_MEMORY:  # It has been sent again since.
            return
        del self._arrivals[hint.prefix_hash]
        siblings = self._next[parent.prefix_hash]
        del siblings[hint.token]
        if not siblings:
            del self._next[parent.prefix_hash]
            for ending in endings(parent.length, parent.token):
                if (other := self._alike.get(ending)) and other.prefix_hash == parent.prefix_hash:
                    del self._alike[ending]
