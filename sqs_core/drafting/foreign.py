"""A draft with another tokenizer. Drafters see a tree of the target's tokens, and the model runs a tree of its own.

A node's own text follows from its parent's and its token alone, so a seeded round gets the same logits however the
steps fall.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqs_core.drafting.model import DraftFeed, Scores
from sqs_core.drafting.translation import WINDOW, Translation
from sqs_core.drafting.tree import Node, Tree
from sqs_core.method.noise import text_hash
from sqs_core.method.sampling import Sampling
from sqs_core.model.shortlist import Shortlist, shortlist
from sqs_core.wire.messages import Open


@dataclass(frozen=True)
class ForeignText:
    """A request's text so far in the draft's own tokens. Any later token may split the `tail` anew."""

    translation: Translation
    settled: list[int]
    tail: list[int]

    @classmethod
    def read(cls, translation: Translation, opening: Open, prompt: Sequence[int] | None, context: int) -> "ForeignText":
        """`prompt` is the draft's own reading of the prompt. Without one, the target's tokens are translated."""
        starts = list(translation.vocabulary.start_tokens)
        text = list(prompt or ())
        tail = translation.unsettled(text)
        for token in opening.tokens[opening.prompt_length if prompt else 0 :]:
            if len(text) - tail > context:  # The draft will not run, so the rest does not matter.
                break
            longer = translation.extend(text[len(text) - tail :], token)
            text[len(text) - tail :] = longer
            tail = translation.unsettled(longer)
        if not prompt and text[: len(starts)] != starts:
            text = starts + text
        cut = max(1, len(text) - tail)  # A tree needs a root.
        return cls(translation, text[:cut] or [0], text[cut:])

    def opening(self, theirs: Open) -> Open:
        """For the draft's own tree, which knows nothing of penalties or grammars."""
        size = self.translation.vocabulary.size
        tokens = tuple(self.settled)
        return replace(theirs, vocabulary=size, tokens=tokens, prompt_length=len(tokens), sampling=Sampling())


class _Place(NamedTuple):
    """Where a node's text ends in the draft's own tree: `tail` leads from `settled` down to `leaf`."""

    settled: Node
    tail: Sequence[int]
    leaf: Node


class ForeignTree(Tree):
    """It has no model or cache. Those belong to `own`, whose root trails the text by the unsettled tokens."""

    def __init__(self, opening: Open, own: Tree, text: ForeignText) -> None:
        super().__init__(opening, own.context)
        self.tokens = list(opening.tokens)
        self.root = Node(self.tokens[-1], None, len(self.tokens), text_hash(self.tokens))
        self._own = own
        self._translation = text.translation
        self._places = {self.root: _Place(own.root, text.tail, _descend(own.root, text.tail))}
        self._share_failure()

    @property
    def size(self) -> int:
        return self._own.size

    @property
    def unread(self) -> int:
        return self._own.unread

    @property
    def backlog(self) -> int:
        return self._own.backlog

    @property
    def prefilling(self) -> bool:
        return self._own.prefilling

    def retire(self, reason: str) -> None:
        super().retire(reason)
        self._own.retire(reason)

    def commit(self, tokens: Sequence[int]) -> None:
        root = _descend(self.root, tokens)
        self._own.commit([node.token for node in self._place(root).settled.path()])
        super().commit(tokens)
        self._places = {node: place for node, place in self._places.items() if node.length >= root.length}
        self._share_failure()

    def fits(self, node: Node) -> bool:
        """It is asked of every leaf at every step, so far from the limit it translates nothing."""
        if node.logits is not None:
            return True
        room = self.context - WINDOW
        root = self._places[self.root]
        longest = root.settled.length + self._translation.bound(root.tail, [above.token for above in node.path()])
        return longest < room or self._place(node).settled.length < room

    def feed(self, leaves: Sequence[Node]) -> DraftFeed | None:
        if self.retired:
            return None
        lines = (reversed([self.root, *leaf.path()]) for leaf in leaves)
        self._scoring = list(dict.fromkeys(node for line in lines for node in line if node.logits is None))
        unscored = [leaf for node in self._scoring if (leaf := self._place(node).leaf).logits is None]
        return self._own.feed(unscored) if unscored else None

    def absorb(self, scores: Scores | None) -> list[Node]:
        self._own.absorb(scores)
        scoring, self._scoring = self._scoring, []
        fresh = [
            node for node in sorted(scoring, key=lambda node: node.length) if self._place(node).leaf.logits is not None
        ]
        for node in fresh:
            self._translate(node, self._place(node))
        self._share_failure()
        return fresh

    def _translate(self, node: Node, place: _Place) -> None:
        leaf = place.leaf
        assert leaf.logits is not None
        continuations = {}
        if place.tail and leaf.parent:
            continuations = self._translation.continuations(leaf.token, _likeliest(leaf.parent))
        if leaf.ids is None:
            self._score(node, None, self._translation.logits(leaf.logits, continuations))
        else:
            self._score(node, *self._translation.shortlist(_likeliest(leaf), continuations))

    def _place(self, node: Node) -> _Place:
        if node not in self._places:
            place = self._places[self.root]
            for each in node.path():
                place = self._places[each] = self._places.get(each) or self._extended(place, each.token)
        return self._places[node]

    def _extended(self, place: _Place, token: int) -> _Place:
        longer = self._translation.extend(place.tail, token)
        cut = len(longer) - self._translation.unsettled(longer)
        settled = _descend(place.settled, longer[:cut])
        return _Place(settled, longer[cut:], _descend(settled, longer[cut:]))

    def _share_failure(self) -> None:
        if self._own.retired and not self.retired:
            self.error = self._own.error
            self.retire(self._own.retired)


def _descend(node: Node, tokens: Sequence[int]) -> Node:
    for token in tokens:
        node = node.child(token)
    return node


def _likeliest(node: Node) -> Shortlist:
    """One row."""
    assert node.logits is not None
    if node.ids is not None:
        return Shortlist(node.ids, node.logits)
    ids, logits = shortlist(node.logits[None])
    return Shortlist(ids[0], logits[0])
