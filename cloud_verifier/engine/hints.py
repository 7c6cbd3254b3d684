"""The hints that one request holds. They only choose which rows to run, so nothing in them needs to be true."""

from collections import deque
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from sqs_core.wire.messages import CONFIDENCES, HINT_MEMORY, Hints

# Minus the chance that the text passes through it, the index of its offer, token, parent's row, depth, node.
# The text's last token is row 0, and an offer's hints are rows 1 and up in the order that they are taken.
Hint = tuple[float, int, int, int, int, int]

_Child = tuple[float, int, int, int]  # Claimed chance, token, node, and how many hints came before it.
_Tree = dict[int, dict[int, _Child]]  # By parent and token.

_PRIOR_HITS = 3.0  # Credited to an edge before it has any.
_DECAY = 0.98  # How much of an edge's record survives each scored token.
_MAX_CHANCE = 0.98
_MIN_CHANCE = 0.02  # However cheap rows seem, a hint below this is not run.


class Offer(NamedTuple):
    """The hints that one request could run in the next pass."""

    tree: _Tree
    root: int
    trust: float
    limit: int
    branching: bool


class HintTree:
    """A node is a hash of the tokens since the request opened, so hints find their place however late they come."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._committed = deque([0], maxlen=256)  # The nodes of the text's latest prefixes.
        self._held: deque[tuple[int, int, int] | None] = deque()  # (parent, token, node), oldest first. None: orphan.
        self._children: _Tree = {}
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
                self._children.setdefault(parent, {})[hint.token] = claim, hint.token, node, self._received
            self._received += 1

    def commit(self, tokens: Sequence[int]) -> None:
        """Every hint at a committed position is scored, whether or not a pass ran it."""
        tree = self._children
        node = self._committed[-1]
        hits = self._hits
        claims = self._claims
        for token in tokens:
            if children := tree.get(node):
                hits = hits * _DECAY + (token in children)
                claims *= _DECAY
                for child in children.values():
                    claims += child[0]
            self._committed.append(node := hash((node, token)))
        self._hits = hits
        self._claims = claims
        self._length += len(tokens)

    def offer(self, limit: int, branching: bool) -> Offer:
        return Offer(self._children, self._committed[-1], self.trust, limit, branching)

    def _forget_oldest(self) -> None:
        if oldest := self._held.popleft():
            parent, token, _ = oldest
            children = self._children[parent]
            if children[token][3] == self._received - HINT_MEMORY:  # It has not been sent again since.
                del children[token]
                if not children:
                    del self._children[parent]


def likeliest(offers: Sequence[Offer]) -> Iterator[Hint]:
    """The hints of all offers, likeliest first, and so each after its parent. It works only as far as it is read."""
    frontier = [(-1.0, index, 0, -1, 0, offer.root) for index, offer in enumerate(offers)]  # Chances are negated.
    rows = [0] * len(offers)
    while frontier:
        hint = heappop(frontier)
        chance, index, _, _, depth, node = hint
        tree, _, trust, limit, branching = offers[index]
        if (row := rows[index]) > limit:
            continue
        rows[index] = row + 1
        if row:
            yield hint
        if children := tree.get(node):
            for claim, token, child, _ in children.values() if branching else (_best_child(tree, children),):
                claim *= trust
                if (reach := chance * (claim if claim < _MAX_CHANCE else _MAX_CHANCE)) < -_MIN_CHANCE:
                    heappush(frontier, (reach, index, token, row, depth + 1, child))


def _best_child(tree: _Tree, children: dict[int, _Child]) -> _Child:
    """A chain must choose, so it looks one hint further."""
    most = 0.0
    for child in children.values():
        hits = child[0]
        if below := tree.get(child[2]):
            hits += hits * max(below.values())[0]
        if hits > most:
            most, best = hits, child
    return best
