"""The draft's KV caches: which one a request gets, and how much memory they may take together."""

from collections.abc import Callable, Hashable

from sqs_core.drafting.model import DraftModel
from sqs_core.drafting.tree import Tree
from sqs_core.wire.messages import Open

_MIN_COPIED = 8  # Tokens.


class TreePool:
    def __init__(
        self,
        new_model: Callable[[int, bool], DraftModel],
        context: int,
        budget: float = float("inf"),
        max_idle: int = 16,
        chunk: int | None = None,
    ) -> None:
        """`new_model` gives the draft with an empty cache, for a size of vocabulary and for hints or not."""
        self._new_model = new_model
        self._context = context
        self._budget = budget  # Bytes.
        self._max_idle = max_idle
        self._chunk = chunk
        self._idle: dict[Tree, None] = {}  # Oldest first.
        self._bytes: dict[Tree, int] = {}
        self._kinds: dict[Tree, tuple[int, bool, Hashable]] = {}  # What `new_model` takes, and the scope.

    def take(self, opening: Open, scope: Hashable, for_hints: bool, repeatable: bool) -> Tree:
        """A text that goes on from an idle tree's prompt takes that tree. Any other copies the most that it shares."""
        kind = opening.vocabulary, for_hints, scope
        shared = {tree: tree.shared(opening.tokens, repeatable) for tree in self._kinds if self._kinds[tree] == kind}
        best = max(shared, key=lambda tree: (shared[tree], tree in self._idle), default=None)
        if best in self._idle and shared[best] >= best.opening.prompt_length - 1:
            tree = best
            del self._idle[tree]
        else:
            tree = Tree(opening, self._context, self._chunk)
            self._kinds[tree] = kind
            if best and best.model and shared[best] >= _MIN_COPIED:
                if self._claim(tree, best.model.cache_bytes(shared[best]), spare=best):
                    tree.copy_prefix(best, shared[best])
                else:
                    del self._bytes[tree]
        tree.start(opening, repeatable)
        return tree

    def reserve(self, tree: Tree, required: bool) -> None:
        """Give a tree its model, and memory for its next step. Past the budget it loses both, unless `required`."""
        tree.model = tree.model or self._new_model(*self._kinds[tree][:2])
        size = tree.model.cache_bytes(len(tree.tokens) + tree.size)
        if size <= self._bytes.get(tree, 0):
            return
        if not self._claim(tree, size) and len(self._bytes) > 1 and not required:
            del self._bytes[tree]
            tree.retire("other requests hold the memory for the draft's caches (--draft-cache-mb)")

    def release(self, tree: Tree, park: bool = True) -> None:
        self._idle[tree] = None
        if tree not in self._bytes or tree.retired or not park:
            self._drop(tree)
        elif len(self._idle) > self._max_idle:
            self._drop(next(iter(self._idle)))

    def forget(self, scope: Hashable) -> None:
        for tree in [tree for tree in self._idle if scope == self._kinds[tree][-1]]:
            self._drop(tree)

    def _claim(self, tree: Tree, size: int, spare: Tree | None = None) -> bool:
        """Charge a tree `size` bytes, drop the idle ones that must go for that, and say whether the budget holds."""
        self._bytes[tree] = size
        idle = [each for each in self._idle if each is not spare]
        while idle and sum(self._bytes.values()) > self._budget:
            self._drop(idle.pop(0))
        return sum(self._bytes.values()) <= self._budget

    def _drop(self, tree: Tree) -> None:
        del self._idle[tree], self._kinds[tree]
        self._bytes.pop(tree, None)
        tree.model = None
