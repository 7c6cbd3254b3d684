"""Ranks the hints of all the requests in a pass, and grows each one's tree only as far as it is read."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from typing import Any, NamedTuple

# Minus the probability that the text passes through it, the index of its tree, token, parent's row, depth.
# The text's last token is row 0, and a tree's hints are rows 1 and up in the order that they are taken.
# It is a plain tuple because a named one takes ten times as long to make, between two passes.
RankedHint = tuple[float, int, int, int, int]

Children = Iterable[tuple[float, int]]  # Each token that may come next, after its probability.

MIN_PROBABILITY = 0.012  # However cheap rows seem, a hint below this is not worth the engine's time.
_MAX_PROBABILITY = 0.98
# The children of a hint earn less than finding them costs if it is within this factor of the least that gets a row,
_LEAF_FACTOR = 1.8
_LEAF_PROBABILITY = 0.04  # or below this.


class HintTree(NamedTuple):
    """The hints that one request could run in the next pass. A node is whatever its maker keeps for a text."""

    root: Any
    child: Callable[[Any, int], Any]  # From a node and a token.
    children: Callable[[Any, float, bool], Children]  # From a node, the least probability of use, and `branching`.
    max_hints: int
    branching: bool


def likeliest(
    trees: Sequence[HintTree], min_probability: float = MIN_PROBABILITY, weights: Sequence[float] = ()
) -> Iterator[RankedHint]:
    """The hints of all trees down to `min_probability`, likeliest first, and so each after its parent.

    Each tree's probabilities are multiplied by its weight, if it has one.
    """
    weights = weights or [1.0] * len(trees)
    frontier = [(-weights[index], index, 0, -1, 0) for index, tree in enumerate(trees) if tree.max_hints]
    heapify(frontier)
    nodes = [[tree.root] for tree in trees]  # By row.
    leaf = max(_LEAF_FACTOR * min_probability, _LEAF_PROBABILITY)
    while frontier:
        hint = heappop(frontier)
        negated, index, token, parent, depth = hint
        node, child, children, max_hints, branching = trees[index]
        rows = nodes[index]
        if depth:
            if len(rows) > max_hints:
                continue
            yield hint
            if len(rows) == max_hints or -negated < leaf:
                rows.append(None)
                continue
            rows.append(node := child(rows[parent], token))
        row = len(rows) - 1
        needed = min_probability / -negated
        for probability, token in children(node, needed, branching):
            if probability >= needed:
                capped = probability if probability < _MAX_PROBABILITY else _MAX_PROBABILITY
                heappush(frontier, (negated * capped, index, token, row, depth + 1))
