"""The thread that runs the draft, and the KV caches that wait there between requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, TypeVar

from edge_runtime.drafting.model import OnnxDraft
from edge_runtime.drafting.tree import Tree
from sqs_core.model.bundle import Bundle
from sqs_core.model.providers import choose
from sqs_core.prefix import shared_prefix
from sqs_core.wire.messages import Open

if TYPE_CHECKING:
    from sqs_core.model.decoder import Decoder

T = TypeVar("T")

_MAX_IDLE_TREES = 4


class Worker:
    def __init__(self, bundle: Bundle, provider: str, threads: int | None, context: int | None) -> None:
        self.bundle = bundle
        choose(provider, bundle.manifest)  # A provider that cannot work is refused now, not in mid-answer.
        self._provider, self._threads, self._context = provider, threads, context
        self._thread = ThreadPoolExecutor(1, "draft")  # It ends when the last request lets go of this worker.
        self._decoder: Decoder | None = None
        self._idle: list[tuple[int, Tree]] = []  # With the size of vocabulary that each speaks.

    async def call(self, task: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, task)

    def decoder(self) -> "Decoder":
        """Imported and loaded on first use, on the worker thread, so that a request need not wait for either."""
        from sqs_core.model.decoder import Decoder

        if self._decoder is None:
            self._decoder = Decoder(
                self.bundle, provider=self._provider, threads=self._threads, context=self._context, masked=True
            )
            self._decoder.run(self._decoder.open(), [0], 1)  # A first run is slow, and must not be timed as a step.
        return self._decoder

    def take_tree(self, opening: Open, repeatable: bool) -> Tree:
        """Start the idle tree that already holds most of the text. Call it on the worker thread."""
        self._idle = [entry for entry in self._idle if entry[0] == opening.vocabulary]
        if self._idle:
            best = max(self._idle, key=lambda entry: shared_prefix(entry[1].tokens, opening.tokens))
            self._idle.remove(best)
            tree = best[1]
        else:
            tree = Tree(OnnxDraft(self.decoder(), opening.vocabulary))
        tree.start(opening.tokens, opening.sampling, opening.prompt_length, repeatable)
        return tree

    def forget(self) -> None:
        self._idle = []

    def return_tree(self, opening: Open, tree: Tree) -> None:
        self._idle = [*self._idle, (opening.vocabulary, tree)][-_MAX_IDLE_TREES:]
