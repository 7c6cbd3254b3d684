"""Fits a request's guesses to its grammar before a pass. The server runs this in other processes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import NamedTuple

import numpy as np

from cloud_verifier.engine.hints.ranking import Children, HintTree
from sqs_core.errors import InputError
from sqs_core.grammar import Grammars, Mask, Matcher, only_token
from sqs_core.vocabulary import Vocabulary


class MaskJob(NamedTuple):
    """It is complete by itself, so any process can do it."""

    request: int  # A number that no other request has.
    grammar: str
    answer: Sequence[int]  # All that is committed after the prompt.
    round: Sequence[int] = ()  # The proposed tokens. A stream has the next three instead.
    hints: Sequence[tuple[int, int, float]] = ()  # Parent, token and probability. The text is node 0.
    max_hints: int = 0  # That may come back.
    adds_forced: bool = False


class Branch(NamedTuple):
    probability: float  # Given its parent.
    node: int
    forced: bool = False


@dataclass(frozen=True)
class MaskedTree:
    """The guesses that the grammar allows. Node 0 is the committed text, and a round's nodes are a chain."""

    masks: Mask  # [nodes, vocabulary / 32]
    branches: list[dict[int, Branch]]  # For each node, by token.

    def hints(self, max_hints: int, branching: bool) -> HintTree:
        return HintTree(0, lambda node, token: self.branches[node][token].node, self._children, max_hints, branching)

    def masks_of(self, hints: Sequence[int], parents: Sequence[int]) -> Mask:
        """For the text's own row, and then for each hint under the row that is its parent."""
        nodes = [0]
        for token, parent in zip(hints, parents, strict=True):
            nodes.append(self.branches[nodes[parent]][token].node)
        return self.masks[nodes]

    def were_forced(self, path: Sequence[int]) -> list[bool]:
        forced = []
        node = 0
        for token in path:
            branch = self.branches[node][token]
            forced.append(branch.forced)
            node = branch.node
        return forced

    def _children(self, node: int, min_probability: float, branching: bool) -> Children:
        children = [(branch.probability, token) for token, branch in self.branches[node].items()]
        return children if branching or not children else [max(children)]


class Masker:
    """Keeps each request's place in its grammar from one job to the next."""

    def __init__(self, tokenizer_json: str, vocabulary: Vocabulary) -> None:
        self._grammars = Grammars(tokenizer_json, vocabulary)
        self._ends = vocabulary.end_tokens
        self._matchers: dict[int, Matcher] = {}

    def run(self, job: MaskJob) -> MaskedTree:
        """Raises InputError if the grammar is at fault."""
        if (matcher := self._matchers.get(job.request)) is None:
            matcher = self._matchers[job.request] = self._grammars.compile(job.grammar)
        matcher.commit(job.answer[len(matcher.tokens) :])
        return _chain(matcher, job.round) if job.round else self._tree(matcher, job)

    def forget(self, request: int) -> None:
        self._matchers.pop(request, None)

    def _tree(self, matcher: Matcher, job: MaskJob) -> MaskedTree:
        """The likeliest allowed hints. A forced token is certain, and keeps the hints that hung under it."""
        offered: dict[int, dict[int, Branch]] = {}
        probabilities = [1.0]
        for node, (parent, token, probability) in enumerate(job.hints, 1):
            offered.setdefault(parent, {})[token] = Branch(probability / probabilities[parent], node)
            probabilities.append(probability)
        masks = [matcher.mask()]
        branches: list[dict[int, Branch]] = [{}]
        frontier: list[
            tuple[float, tuple[int, ...], int, Branch]
        ] = []  # Minus the probability, path, parent, as offered.

        def expand(probability: float, path: tuple[int, ...], hint: int, mask: Mask | None) -> None:
            children = offered.get(hint, {})
            if job.adds_forced and mask is not None and (token := only_token(mask)) is not None:
                children = {token: Branch(1.0, children[token].node if token in children else -1, forced=True)}
            for token, branch in children.items():
                if token not in self._ends:  # No row is needed after one.
                    heappush(frontier, (-probability * branch.probability, (*path, token), len(masks) - 1, branch))

        expand(1.0, (), 0, masks[0])
        while frontier and len(masks) <= job.max_hints:
            negated, path, parent, branch = heappop(frontier)
            with suppress(InputError):  # A text that the answer may never reach must not fail the request.
                if (mask := matcher.mask(path)) is not None:
                    branches[parent][path[-1]] = branch._replace(node=len(masks))
                    branches.append({})
                    masks.append(mask)
                    expand(-negated, path, branch.node, mask)
        return MaskedTree(np.array(masks), branches)


def _chain(matcher: Matcher, tokens: Sequence[int]) -> MaskedTree:
    """It ends at the row that judges the first forbidden token, which that row is sure to reject."""
    masks = []
    for length in range(len(tokens) + 1):
        if (mask := matcher.mask(tokens[:length])) is None:
            break
        masks.append(mask)
    return MaskedTree(np.array(masks), [])
