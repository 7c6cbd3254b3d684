"""The hints that one request holds. They only choose which rows to run, so nothing in them needs to be true."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence

from sqs_core.wire.messages import CONFIDENCES, HINT_MEMORY, Hints

Offer = tuple[float, int, int]  # The chance that the text passes through a hint, its token, and its parent's row.

_PRIOR_HITS = 3.0  # Credited to an edge before it has any.
_DECAY = 0.98  # How much of an edge's record survives each scored token.
_MAX_CHANCE = 0.98


class HintTree:
    """A node is a hash of the tokens since the request opened, so hints find their place however late they come."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._committed = deque([0], maxlen=256)  # The nodes of the text's latest prefixes.
        self._held: deque[tuple[int, int, int] | None] = deque()  # (parent, token, node), oldest first. None: orphan.
        self._children: dict[int, dict[int, tuple[float, int, int]]] = {}  # By token: claimed chance, node, serial.
        self._received = 0
        self._hits = 0.0
        self._claims = 0.0

    @property
    def trust(self) -> float:
        """Hits seen over hits claimed."""
        return (self._hits + _PRIOR_HITS) / (self._claims + _PRIOR_HITS)

    def add(self, frame: Hints) -> None:
        behind = (self._length - frame.anchor) % 256
        anchor = self._committed[-1 - behind] if behind < len(self._committed) else None
        for hint in frame.hints:
            parent = anchor
            if hint.parent:
                earlier = self._held[-hint.parent] if hint.parent <= len(self._held) else None
                parent = earlier[2] if earlier else None
            if len(self._held) == HINT_MEMORY:
                self._forget_oldest()
            if parent is None:
                self._held.append(None)
            else:
                node = hash((parent, hint.token))
                self._held.append((parent, hint.token, node))
                claim = (hint.confidence + 0.5) / CONFIDENCES
                self._children.setdefault(parent, {})[hint.token] = claim, node, self._received
            self._received += 1

    def commit(self, tokens: Sequence[int]) -> None:
        """Every hint at a committed position is scored, whether or not a pass ran it."""
        for token in tokens:
            if children := self._children.get(self._committed[-1]):
                self._hits = self._hits * _DECAY + (token in children)
                self._claims = self._claims * _DECAY + sum([child[0] for child in children.values()])
            self._committed.append(hash((self._committed[-1], token)))
        self._length += len(tokens)

    def best_tree(self, limit: int) -> Iterator[Offer]:
        """Up to `limit` hints under the last token, likeliest first. That token is row 0, and they follow it."""
        trust = self.trust
        frontier: list[tuple[float, int, int, int]] = []  # Minus the chance, token, parent's row, node.
        chance, node = 1.0, self._committed[-1]
        for row in range(limit):
            if children := self._children.get(node):
                for token, (claim, child, _) in children.items():
                    heapq.heappush(frontier, (-chance * min(claim * trust, _MAX_CHANCE), token, row, child))
            if not frontier:
                return
            chance, token, parent, node = heapq.heappop(frontier)
            chance = -chance
            yield chance, token, parent

    def best_chain(self, limit: int) -> Iterator[Offer]:
        """As `best_tree`, but only the one path with the most expected hits."""
        trust = self.trust
        best: tuple[float, float, tuple[Offer, ...]] = 0.0, 1.0, ()  # Expected hits, the last hint's chance, the hints.
        level = {self._committed[-1]: best}
        for row in range(limit):
            above, level = level, {}
            for node, (hits, reach, hints) in above.items():
                for token, (claim, child, _) in self._children.get(node, {}).items():
                    chance = reach * min(claim * trust, _MAX_CHANCE)
                    level[child] = hits + chance, chance, (*hints, (chance, token, row))
            if not level:
                break
            best = max(best, *level.values())
        return iter(best[2])

    def _forget_oldest(self) -> None:
        if oldest := self._held.popleft():
            parent, token, _ = oldest
            children = self._children[parent]
            if children[token][2] == self._received - HINT_MEMORY:  # It has not been sent again since.
                del children[token]
                if not children:
                    del self._children[parent]
