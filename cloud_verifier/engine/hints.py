"""The hints that one request holds. They only choose which rows to run, so nothing in them needs to be true."""

from collections import deque
from collections.abc import Sequence

from sqs_core.noise import text_hash
from sqs_core.wire.messages import CONFIDENCES, HINT_MEMORY, MAX_ROUND, Hints

_Place = tuple[int, int]  # A text's length, and a hash of its tokens since the request opened.

_BENEFIT_OF_DOUBT = 3.0  # Hits credited to an edge before it has any.
_MEMORY = 0.98  # How much of the record survives each scored token.


def _after(place: _Place, token: int) -> _Place:
    return place[0] + 1, text_hash([token], place[1])


class HintTree:
    def __init__(self, length: int) -> None:
        self._committed: deque[_Place] = deque([(length, 0)], maxlen=256)
        self._held: deque[tuple[_Place, int] | None] = deque()  # (parent, token), oldest first; None for an orphan.
        self._children: dict[_Place, dict[int, float]] = {}  # The claimed chance of each token.
        self._hits = self._claims = 0.0

    @property
    def trust(self) -> float:
        """Hits seen over hits claimed."""
        return (self._hits + _BENEFIT_OF_DOUBT) / (self._claims + _BENEFIT_OF_DOUBT)

    def add(self, frame: Hints) -> None:
        behind = (self._committed[-1][0] - frame.anchor) % 256
        anchor = self._committed[-1 - behind] if behind < len(self._committed) else None
        for hint in frame.hints:
            parent = anchor
            if hint.parent:
                earlier = self._held[-hint.parent] if hint.parent <= len(self._held) else None
                parent = _after(*earlier) if earlier else None
            if len(self._held) == HINT_MEMORY and (oldest := self._held.popleft()):
                self._forget(*oldest)
            self._held.append((parent, hint.token) if parent else None)
            if parent:
                self._children.setdefault(parent, {})[hint.token] = (hint.confidence + 0.5) / CONFIDENCES

    def commit(self, tokens: Sequence[int]) -> None:
        """Every hint at a committed position is scored, whether or not a pass ran it."""
        for token in tokens:
            if children := self._children.get(self._committed[-1]):
                self._hits = self._hits * _MEMORY + (token in children)
                self._claims = self._claims * _MEMORY + sum(children.values())
            self._committed.append(_after(self._committed[-1], token))

    def offer(self, limit: int) -> tuple[list[int], list[float]]:
        """The chain under the last token with the most expected hits, and the chance that each of its hints stands."""
        best: tuple[list[int], list[float]] = [], []
        level, trust = {self._committed[-1]: best}, self.trust
        for _ in range(min(limit, MAX_ROUND)):
            level = {
                _after(place, token): ([*chain, token], [*chances, min(claim * trust, 0.98) * (chances or [1])[-1]])
                for place, (chain, chances) in level.items()
                for token, claim in self._children.get(place, {}).items()
            }
            if not level:
                break
            best = max(best, *level.values(), key=lambda option: sum(option[1]))
        return best

    def _forget(self, parent: _Place, token: int) -> None:
        children = self._children.get(parent, {})
        children.pop(token, None)
        if not children:
            self._children.pop(parent, None)
