"""A small model as the verifier's draft. It runs on the edge's own trees, so any tokenizer will do."""

import threading
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from tokenizers import Tokenizer

from cloud_verifier.backends import Backend
from cloud_verifier.drafts import FULL_STEP, DraftRows, DraftScores, OnDevice, ServerDraft
from sqs_core.drafting.foreign import ForeignText, ForeignTree
from sqs_core.drafting.model import Decoders, DraftFeed, DraftModel, Scores
from sqs_core.drafting.pool import TreePool
from sqs_core.drafting.translation import Translation, check_coverage
from sqs_core.drafting.tree import Node, Tree
from sqs_core.model.bundle import Bundle
from sqs_core.model.memory import free_memory
from sqs_core.model.shortlist import Shortlist
from sqs_core.vocabulary import Vocabulary, same_ids
from sqs_core.wire.messages import Open

DEFAULT_MEMORY_SHARE = 0.1  # Of what is free, for a draft's caches.
_MAX_PARKED = 64


@dataclass(eq=False)
class _DraftCache:
    opening: Open
    scope: Hashable
    tree: Tree | None = None  # In the target's tokens. It is taken at the first step.
    pooled: Tree | None = None  # The tree with the KV cache. It is `tree`, unless the tokenizers differ.


class ModelDraft(ServerDraft):
    """A subclass has the weights: it makes a `DraftModel` for each request, and runs several together."""

    def __init__(self, name: str, tokenizer: Tokenizer, vocabulary: Vocabulary, context: int, target: Backend) -> None:
        self.name = name
        self._context = context
        self._lock = threading.Lock()  # A target with several ranks or stages has several workers.
        self._translation = None
        theirs = target.info.vocabulary
        if vocabulary.fingerprint != theirs.fingerprint and not same_ids(tokenizer, theirs):
            their_tokenizer = Tokenizer.from_str(target.tokenizer_json)
            check_coverage(name, tokenizer, target.info.model, their_tokenizer)
            self._translation = Translation(tokenizer, vocabulary, their_tokenizer, theirs)

    @abstractmethod
    def new_model(self, vocabulary: int, for_hints: bool = True) -> DraftModel:
        """With an empty cache. It offers only tokens below `vocabulary`."""

    def run(self, feeds: Sequence[DraftFeed]) -> Sequence[Scores | str]:
        """For each feed, its scores, or why its request must go on without the draft."""
        return [feed.run() for feed in feeds]

    def reserve(self, cap: int = 0) -> int:
        size = cap or int(DEFAULT_MEMORY_SHARE * free_memory())
        self._trees = TreePool(self.new_model, self._context, size, _MAX_PARKED, self.chunk)
        return size

    def open(self, opening: Open, scope: Hashable) -> _DraftCache:
        return _DraftCache(opening, scope)

    def release(self, cache: _DraftCache, park: bool) -> None:
        with self._lock:
            if cache.pooled:
                self._trees.release(cache.pooled, park)
            cache.tree = cache.pooled = None

    def forget(self, scope: Hashable) -> None:
        with self._lock:
            self._trees.forget(scope)

    def step(self, batch: Sequence[DraftRows], on_device: OnDevice) -> list[DraftScores]:
        with self._lock:
            trees = [self._catch_up(rows) for rows in batch]
            feeds = {}
            fed = 0
            for rows, tree in zip(batch, trees, strict=True):
                leaves = [reduce(Node.child, guesses, tree.root) for guesses in rows.leaves]
                leaves = [leaf for leaf in leaves if tree.fits(leaf)]
                # Reading a long text is the engine's choice, which it makes by asking for no leaf.
                if (bool(leaves) != tree.prefilling or not rows.leaves) and (feed := tree.feed(leaves or [tree.root])):
                    feeds[tree] = feed
                    if (fed := fed + len(feed.tokens)) >= FULL_STEP:
                        break
            with on_device():
                scores = dict(zip(feeds, self.run([*feeds.values()]), strict=True)) if feeds else {}
            return [_report(tree, feeds.get(tree), scores.get(tree)) for tree in trees]

    def _catch_up(self, rows: DraftRows) -> Tree:
        cache: _DraftCache = rows.cache
        if cache.tree is None or cache.pooled is None:
            opening = replace(cache.opening, tokens=tuple(rows.text))
            foreign = self._translation and ForeignText.read(self._translation, opening, None, self._context)
            own = foreign.opening(opening) if foreign else opening
            cache.pooled = self._trees.take(own, cache.scope, for_hints=True, repeatable=False)
            cache.tree = ForeignTree(opening, cache.pooled, foreign) if foreign else cache.pooled
        tree = cache.tree
        if new := rows.text[len(tree.tokens) :]:
            tree.commit(new)
        if not tree.fits(tree.root):
            tree.retire("the text passed the draft's context")
        elif not (tree.prefilling and rows.leaves):
            self._trees.reserve(cache.pooled, required=False)
        if cache.pooled.retired and not tree.retired:
            tree.retire(cache.pooled.retired)
        return tree


def _report(tree: Tree, feed: DraftFeed | None, scores: Scores | str | None) -> DraftScores:
    if isinstance(scores, str):
        tree.retire(scores)
        return DraftScores(0, failure=scores)
    scored = tree.absorb(scores)
    if tree.error:
        raise tree.error
    paths = [tuple([above.token for above in node.path()]) for node in scored]
    rows = Shortlist(np.array([node.ids for node in scored]), np.array([node.logits for node in scored]))
    return DraftScores(tree.unread, len(feed.tokens) if feed else 0, paths, rows, tree.retired)


class BundleDraft(ModelDraft):
    """On the edge's own runtime, and so on the quick kernels for hints wherever they suit the model."""

    chunk = 128

    def __init__(self, bundle: Bundle, target: Backend, provider: str = "cpu", threads: int | None = None) -> None:
        manifest = bundle.manifest
        context = min(manifest.context, target.info.context_length)
        super().__init__(manifest.source, bundle.tokenizer(), manifest.vocabulary, context, target)
        self.weight_bytes = (bundle.folder / manifest.files["weights"].name).stat().st_size
        self._decoders = Decoders(bundle, provider, threads, context)
        model = self.new_model(manifest.vocabulary.size)  # It loads the weights, and raises what is wrong with them.
        self._cache_bytes = model.cache_bytes
        self.max_leaves = self.max_leaves if model.masks else 1

    def cache_bytes(self, length: int) -> int:
        return self._cache_bytes(length)

    def new_model(self, vocabulary: int, for_hints: bool = True) -> DraftModel:
        return self._decoders.new_model(vocabulary, for_hints)
