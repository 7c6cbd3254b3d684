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
        events: deque[Event],
        grammars: Callable[[], Grammars],
        foreign: Callable[[], ForeignText | None] | None = None,
    ) -> None:
        """Any thread may append to `events`. `foreign` reads the text for a draft with another tokenizer."""
        self.connection = 0  # The one that `poll`'s messages are for.
        self._trees = trees
        self._opening = opening
        self._timing = timing
        self._events = events
        self._grammars = grammars
        self._scheme = scheme = options.scheme
        self._fixes_text = not scheme.uses_cloud or (scheme.needs_draft and options.must_repeat)
        repeatable = self._fixes_text if scheme.uses_cloud else opening.repeatable
        text = foreign() if foreign else None
        # The tree with the cache. It is `_tree`, unless the draft is foreign.
        own = text.opening(opening) if text else opening
        self._pooled = trees.take(own, opening.scope, not scheme.needs_draft, repeatable)
        self._tree = ForeignTree(opening, self._pooled, text) if text else self._pooled
        try:
            self._drafter = self._new_drafter(end_tokens, options)
        except Exception:  # The user's sparsifier may raise.
            trees.release(self._pooled)
            raise

    @property
    def wake_at(self) -> float | None:
        return self._drafter.wake_at

    def poll(self, now: float) -> Output | None:
        self._catch_up()
        if self._tree.error and self._scheme.needs_draft:
            raise self._tree.error
        with self._contained():
            return self._drafter.poll(now)
        return None

    def step(self, now: float) -> bool:
        """It follows a `poll` that gave nothing."""
        tree = self._tree
        pooled = self._pooled
        if tree.fits(tree.root) and not tree.retired:
            model = pooled.model
            with tree.guarded():
                self._trees.reserve(pooled, required=self._fixes_text)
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
        try:
            self._catch_up()
        finally:  # Even if the user's sparsifier or trace raises.
            self._trees.release(self._pooled)
        tree = self._tree
        report = self._drafter.report()
        if tree.retired or (self._scheme.uses_cloud and not tree.fits(tree.root)):
            cause = tree.retired or "the text passed the draft's context"
            return report._replace(note=f"{cause}, so the target carried on without the draft")
        return report

    def _compile_grammar(self) -> None:
        """A bad grammar can crash a process. So this waits for a token from the verifier, which tries it in a child."""
        tree = self._tree
        if self._opening.grammar and not (tree.matcher or tree.retired):
            with tree.guarded():
                tree.matcher = self._grammars().compile(self._opening.grammar)
                tree.matcher.commit(tree.tokens[self._opening.prompt_length :])

    def _contained(self) -> AbstractContextManager[None]:
        """No fault in the making of hints can change the text, so none may end it."""
        return nullcontext() if self._scheme.needs_draft else self._tree.guarded()

    def _catch_up(self) -> None:
        while self._events:
            match event := self._events.popleft():
                case Connected(number=number):
                    self.connection = number
                case Received(message=m.Ready() as ready):
                    self._timing.target_pass = max(ready.pass_us, 1) / 1e6
                    self._timing.row = ready.row_us / 1e6
                case Received():
                    self._compile_grammar()
            with self._contained():
                self._drafter.handle(event)

    def _new_drafter(self, end_tokens: tuple[int, ...], options: Options) -> Drafter:
        if self._scheme.drafter == "hints":
            return HintDrafter(self._tree, self._opening, end_tokens, self._timing)
        if self._scheme.drafter == "rounds":
            return RoundDrafter(self._tree, self._opening, end_tokens, self._timing, options)
        self._compile_grammar()
        return LocalDrafter(self._tree, self._opening)
