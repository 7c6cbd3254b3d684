"""One request's drafting: it picks the drafter, hands it the session's events, and contains the draft's failures."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from edge_runtime.drafting import Connected, Drafter, Event, Output, Received, Report
from edge_runtime.drafting.hints import HintDrafter
from edge_runtime.drafting.local import LocalDrafter
from edge_runtime.drafting.rounds import RoundDrafter
from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from sqs_core.drafting.foreign import ForeignText, ForeignTree
from sqs_core.drafting.pool import TreePool
from sqs_core.drafting.tree import Tree
from sqs_core.grammar import Grammars
from sqs_core.wire import messages as m


class Speculator:
    def __init__(
        self,
        trees: TreePool,
        opening: m.Open,
        end_tokens: tuple[int, ...],
        timing: Timing,
        options: Options,
        grammars: Callable[[], Grammars],
        foreign: Callable[[], ForeignText] | None = None,
    ) -> None:
        """`foreign` reads the text for a draft with another tokenizer."""
        self.events = deque[Event]()  # Any thread may append.
        self.connection = 0  # The one that `poll`'s messages are for.
        self._trees = trees
        self._opening = opening
        self._end_tokens = end_tokens
        self._timing = timing
        self._options = options
        self._grammars = grammars
        self._foreign = foreign
        self._tree: Tree | None = None
        self._pooled: Tree | None = None  # The tree with the cache. It is `_tree`, unless the draft is foreign.
        self._drafter: Drafter | None = None

    @property
    def wake_at(self) -> float | None:
        return self._drafter.wake_at if self._drafter else None

    def poll(self, now: float) -> Output | None:
        drafter, tree = self._catch_up()
        if tree.error and self._options.scheme.needs_draft:
            raise tree.error
        with self._contained():
            return drafter.poll(now)
        return None

    def step(self, now: float) -> bool:
        """It follows a `poll` that gave nothing."""
        assert self._drafter and self._tree and self._pooled
        tree = self._tree
        pooled = self._pooled
        if tree.fits(tree.root) and not tree.retired:
            model = pooled.model
            with tree.guarded():
                self._trees.reserve(pooled, required=self._text_depends_on_draft)
            if pooled.retired:
                tree.retire(pooled.retired)
            if pooled.model is not model or tree.retired:  # Loading takes long, and must not be timed as a step.
                return True
        if self._opening.grammar and not tree.matcher and not tree.prefilling:
            return False
        with self._contained():
            return self._drafter.step(now)
        return False

    def finish(self) -> Report:
        """Let the drafter hear the last verdict, and keep its cache for the next request."""
        drafter, tree = self._catch_up()
        self.release()
        report = drafter.report()
        if tree.retired or not (tree.fits(tree.root) or isinstance(drafter, LocalDrafter)):
            cause = tree.retired or "the text passed the draft's context"
            return report._replace(note=f"{cause}, so the target carried on without the draft")
        return report

    def release(self) -> None:
        if self._pooled:
            self._trees.release(self._pooled)
            self._tree = self._pooled = None

    @property
    def _text_depends_on_draft(self) -> bool:
        scheme = self._options.scheme
        return not scheme.uses_cloud or (scheme.needs_draft and self._options.must_repeat)

    def _compile_grammar(self) -> None:
        """A bad grammar can crash a process. So this waits for a token from the verifier, which tries it in a child."""
        if (tree := self._tree) and self._opening.grammar and not (tree.matcher or tree.retired):
            with tree.guarded():
                tree.matcher = self._grammars().compile(self._opening.grammar)
                tree.matcher.commit(tree.tokens[self._opening.prompt_length :])

    def _contained(self) -> AbstractContextManager[None]:
        """No fault in the making of hints can change the text, so none may end it."""
        return self._tree.guarded() if self._tree and isinstance(self._drafter, HintDrafter) else nullcontext()

    def _catch_up(self) -> tuple[Drafter, Tree]:
        drafter = self._drafter = self._drafter or self._new_drafter()
        while self.events:
            match event := self.events.popleft():
                case Connected(number=number):
                    self.connection = number
                case Received(message=m.Ready() as ready):
                    self._timing.target_pass = max(ready.pass_us, 1) / 1e6
                    self._timing.row = ready.row_us / 1e6
                case Received():
                    self._compile_grammar()
            with self._contained():
                drafter.handle(event)
        assert self._tree is not None
        return drafter, self._tree

    def _new_drafter(self) -> Drafter:
        options = self._options
        uses_cloud = options.scheme.uses_cloud
        for_hints = uses_cloud and self._opening.mode != m.Mode.ROUNDS
        repeatable = self._text_depends_on_draft if uses_cloud else self._opening.repeatable
        text = self._foreign() if self._foreign else None
        opening = text.opening(self._opening) if text else self._opening
        pooled = self._pooled = self._trees.take(opening, for_hints, repeatable)
        tree = self._tree = ForeignTree(self._opening, pooled, text) if text else pooled
        if not uses_cloud:
            self._compile_grammar()
            return LocalDrafter(tree, self._opening)
        if for_hints:
            return HintDrafter(tree, self._opening, self._end_tokens, self._timing)
        return RoundDrafter(tree, self._opening, self._end_tokens, self._timing, options)
