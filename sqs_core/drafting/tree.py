"""The committed text and the continuations drafted under it, all in one KV cache.

The cache holds the text (the trunk), and then tree nodes in the order that they were run. A mask shows each node only
its ancestors, so hopping to another branch costs nothing, and several leaves can share a step.
"""

import heapq
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count

import numpy as np

from sqs_core.drafting.model import DraftFeed, DraftModel, Scores
from sqs_core.grammar import Matcher, allowed_ids, apply_mask, only_token
from sqs_core.method.noise import text_hash
from sqs_core.method.sampling import Floats, Ids, penalise
from sqs_core.model.prefix import shared_prefix
from sqs_core.model.shortlist import Shortlist
from sqs_core.wire.messages import Open

_CHUNK = 32  # Rows of prefill in a step.
_FIRST_CHUNK = 8  # Small, so that a draft which is too slow to help shows it soon.


@dataclass(eq=False, slots=True)
class Node:
    token: int
    parent: "Node | None"
    length: int  # Of the text that ends with this token.
    prefix_hash: int  # Of that text.
    children: dict[int, "Node"] = field(default_factory=dict)
    logits: Floats | None = None  # For the next token, penalised, once this node has been expanded.
    ids: Ids | None = None  # The tokens that those are for, if not all.
    probability: float = 0.0  # That this token is the one to follow its parent.
    sent: int | None = None  # Its number among the hints sent.

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(token, self, self.length + 1, text_hash([token], self.prefix_hash))
        return self.children[token]

    def first_choice(self) -> "Node | None":
        return max(self.children.values(), key=lambda child: child.probability, default=None)

    def path(self) -> list["Node"]:
        """The nodes from just under the root down to this one."""
        nodes = []
        node = self
        while node.parent is not None:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


def _dismantle(node: Node) -> None:
    """Free the logits of a dead branch now. Parents and children refer to each other, so the collector would wait."""
    dead = [node]
    while dead:
        node = dead.pop()
        dead += node.children.values()
        node.children = {}
        node.logits = None


class Tree:
    """It outlives a request, so that the next one can keep the prefix that they share."""

    def __init__(self, opening: Open, context: int, chunk: int | None = None) -> None:
        """`chunk` is the most text that a step reads, in place of sizes that suit an edge."""
        self.opening = opening
        self.context = context
        self.model: DraftModel | None = None  # The pool gives it one before its first step.
        self.tokens: list[int] = []
        self.root = Node(0, None, 0, 0)
        self.retired = ""  # Why it runs no more steps, if so.
        self.error: Exception | None = None
        self.matcher: Matcher | None = None  # The request's place in its grammar.
        self._trunk = 0  # How many of the tokens are cached.
        self._slots: dict[Node, int] = {}  # The cached nodes, in order. There are none until the trunk is whole.
        self._repeatable = True
        self._chunk = chunk
        self._scoring: list[Node] = []  # Those whose logits the step under way will give.

    @property
    def size(self) -> int:
        return len(self._slots)

    @property
    def unread(self) -> int:
        """The committed tokens that are not in the cache."""
        return len(self.tokens) - self._trunk

    @property
    def backlog(self) -> int:
        """The committed tokens that the next step will run."""
        return min(self.unread, self._chunk or (_CHUNK if self._trunk else _FIRST_CHUNK))

    @property
    def prefilling(self) -> bool:
        """Whether the next step will only read the text, and give no logits."""
        return self.unread > self.backlog

    def shared(self, tokens: Sequence[int], repeatable: bool) -> int:
        """How many of a text's tokens its cache would save. The last is always run, for its logits."""
        if self.model is None or repeatable > self._repeatable:
            return 0
        return min(shared_prefix(self.tokens, tokens), self._trunk, len(tokens) - 1)

    def copy_prefix(self, other: "Tree", length: int) -> None:
        with self.guarded():
            self.model = other.model and other.model.fork(length)
        self.tokens = other.tokens[:length]
        self._trunk = length

    def start(self, opening: Open, repeatable: bool) -> None:
        tokens = opening.tokens
        self.matcher = None
        self._trunk = self.shared(tokens, repeatable)
        self._keep([], [])
        _dismantle(self.root)
        self.tokens = list(tokens)
        self.root = Node(tokens[-1], None, len(tokens), text_hash(tokens))
        self.opening = opening
        self._repeatable = repeatable

    def retire(self, reason: str) -> None:
        """Free the cache. Logits at hand stay in use: to drop a token that was drawn from them would bias the text."""
        self.retired = reason
        self.model = self.matcher = None
        self.context = 0

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            self.error = error
            self.retire(f"the draft failed ({str(error) or type(error).__name__})")

    def commit(self, tokens: Sequence[int]) -> None:
        """Move the root down, and drop all that the new tokens rule out."""
        joined = []
        for token in tokens:
            above = self.root
            self.root = above.child(token)
            del above.children[token]
            self.root.parent = None
            _dismantle(above)
            if self.root in self._slots:
                joined.append(self.root)
        self.tokens += tokens
        with self.guarded():
            if self.matcher:
                self.matcher.commit(tokens)
        below = {self.root: None}
        for node in self._slots:
            if node.parent in below:
                below[node] = None
        self._keep(joined, list(below)[1:])

    def fits(self, node: Node) -> bool:
        """Whether `node` has logits or can be given them, for which the context needs room for padding too."""
        return node.logits is not None or node.length < self.context

    def forced(self, path: Sequence[int]) -> int | None:
        """The token after the text and `path`, if the grammar allows only one."""
        with self.guarded():
            if self.matcher and (mask := self.matcher.mask(path)) is not None:
                return only_token(mask)
        return None

    def likeliest(self, floor: float) -> Iterator[tuple[Node, float]]:
        """Each node with the probability that the text passes through it, from the root down to `floor`."""
        order = count()
        queue = [(-1.0, next(order), self.root)]
        while queue:
            minus_reach, _, node = heapq.heappop(queue)
            yield node, -minus_reach
            for child in node.children.values():
                if (reach := -minus_reach * child.probability) >= floor:
                    heapq.heappush(queue, (-reach, next(order), child))

    def expand(self, leaves: Sequence[Node]) -> list[Node]:
        """Run one step, and return the nodes that it gave logits. A long backlog comes first, a chunk at a time."""
        with self.guarded():
            feed = self.feed(leaves)
            return self.absorb(feed.run() if feed else None)
        return []

    def feed(self, leaves: Sequence[Node]) -> DraftFeed | None:
        """The first half of `expand`, for a caller that runs several trees in one step. `absorb` must follow."""
        if (model := self.model) is None:
            return None
        pending = self.tokens[self._trunk : self._trunk + self.backlog]
        if self.prefilling:
            self._trunk += len(pending)
            return DraftFeed(model, pending, 0, self._repeatable, self._trunk, self._trunk)
        paths = [leaf.path() for leaf in leaves]
        rows = list(dict.fromkeys([node for path in paths for node in path if node not in self._slots]))
        branches = model.masks and not self._repeatable  # Masked rows are not bit-identical to plain ones.
        if not branches or len(self.tokens) + len(self._slots) + len(rows) > self.context:
            self._keep([], [node for node in paths[0] if node in self._slots])
            rows = [node for node in paths[0] if node not in self._slots]
        slots = self._slots
        self._trunk = trunk = len(self.tokens)
        for node in rows:
            slots[node] = trunk + len(slots)
        self._scoring = [self.root, *rows] if pending else rows
        fed = pending + [node.token for node in rows]
        seen = [[slots[above] for above in node.path()] for node in rows]
        return (
            DraftFeed(model, fed, len(self._scoring), self._repeatable, trunk, trunk + len(slots), seen)
            if fed
            else None
        )

    def absorb(self, scores: Scores | None) -> list[Node]:
        """Take in what the model made of `feed`, and return the nodes that had no logits before."""
        scoring, self._scoring = self._scoring, []
        if scores is None or not scoring:
            return []
        all_ids, all_logits = scores if isinstance(scores, Shortlist) else ([None] * len(scoring), scores)
        fresh = []
        for node, ids, logits in zip(scoring, all_ids, all_logits, strict=True):
            if node.logits is None:
                self._score(node, ids, logits)
                fresh.append(node)
        return fresh

    def _score(self, node: Node, ids: Ids | None, logits: Floats) -> None:
        node.ids = ids
        node.logits = self._masked(node, self._penalised(node, logits))

    def _penalised(self, node: Node, logits: Floats) -> Floats:
        sampling = self.opening.sampling
        if not (sampling.uses_history or sampling.logit_bias):
            return logits
        history = self.tokens + [above.token for above in node.path()]
        if node.ids is None:
            return penalise(logits, sampling, history, self.opening.prompt_length)
        whole = np.full(self.opening.vocabulary, -np.inf, np.float32)
        whole[node.ids] = logits
        return penalise(whole, sampling, history, self.opening.prompt_length)[node.ids]

    def _masked(self, node: Node, logits: Floats) -> Floats:
        """Where the draft has no logit for any token that the grammar allows, it takes those as equally likely."""
        if self.matcher is None or (mask := self.matcher.mask([above.token for above in node.path()])) is None:
            return logits
        if (masked := apply_mask(logits, mask, node.ids)).max() > -np.inf:
            return masked
        if node.ids is not None:
            allowed = allowed_ids(mask)[: len(logits)]
            node.ids = np.concatenate([allowed, node.ids[len(allowed) :]])
        return apply_mask(np.zeros_like(logits), mask, node.ids)

    def _keep(self, joined: Sequence[Node], nodes: Sequence[Node]) -> None:
        """Cut the cache down to the trunk, the nodes that have `joined` it, and `nodes`."""
        with self.guarded():
            if self.model:
                self.model.keep(self._trunk, [self._slots[node] for node in (*joined, *nodes)])
        self._trunk += len(joined)
        self._slots = {node: slot for slot, node in enumerate(nodes, self._trunk)}
