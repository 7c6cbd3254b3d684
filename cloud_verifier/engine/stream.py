"""The default strategy: never wait. Draw each token with the shared noise, and run hints as extra rows."""

from collections.abc import Sequence
from contextlib import suppress

from cloud_verifier.backends import Rows
from cloud_verifier.engine.hints.memory import ScopeMemory
from cloud_verifier.engine.hints.mixture import Mixture
from cloud_verifier.engine.hints.ranking import HintTree, RankedHint
from cloud_verifier.engine.hints.source import HintSource, RowTop
from cloud_verifier.engine.hints.sources.edge import EdgeHints
from cloud_verifier.engine.strategy import Decision, Strategy, out_of_order
from sqs_core.errors import ModelError
from sqs_core.method.noise import PositionKeys
from sqs_core.method.verify import Draws, follow_hints
from sqs_core.wire import messages as m

_REJECTED_TOPS = 4  # The sources learn from this many of a pass's rejected rows too.
_OLDER_SOURCES = [source if source <= m.Source.GRAMMAR else m.Source.ROWS for source in m.Source]


class Stream(Strategy):
    mode = m.Mode.STREAM
    can_decide = True

    def __init__(
        self, opening: m.Open, text: Sequence[int], memory: ScopeMemory, sources: Sequence[type[HintSource]]
    ) -> None:
        """`sources` are the verifier's own, which join the edge's hints if the request allows it."""
        super().__init__(opening, text)
        kinds: list[type[HintSource]] = [EdgeHints, *sources] if opening.cloud_hints else [EdgeHints]
        self._keys = keys = PositionKeys(opening.seed)
        self.mixture = Mixture([kind(opening, text, memory) for kind in kinds], text, opening.sampling, keys, memory)
        self.top = max(kind.top for kind in kinds)  # How many of each row's likeliest tokens they learn from.
        self._frames = 0  # Of hints.
        self._heard_at = 0.0
        self.draft_seconds = 0.0  # That the verifier's draft has spent on it since its last pass.

    def take(self, message: m.Message, now: float) -> None:
        if not isinstance(message, m.Hints | m.Prediction):
            raise out_of_order(message)
        for source in self.mixture.sources:
            source.take(message)
        self.mixture.refresh()
        if isinstance(message, m.Hints):
            self._frames += 1
            self._heard_at = now

    def score(self, rows: Rows) -> None:
        rows.parents = (-1,)
        rows.keys = [self._keys[len(self.text)]]

    def hints(self, max_hints: int, branching: bool, use_weak_evidence: bool) -> HintTree:
        """Those that the next pass could run."""
        if self.masked:
            return self.masked.hints(max_hints, branching)
        return self.mixture.tree(max_hints, branching, use_weak_evidence)

    def add_hints(self, rows: Rows, hints: Sequence[RankedHint]) -> None:
        """Hang the likeliest hints of its tree under the root."""
        rows.tokens = tokens = [*rows.tokens]
        rows.parents = parents = [-1]
        rows.keys = keys = [*rows.keys]
        length = len(self.text)
        for _, _, token, parent, depth in hints:
            tokens.append(token)
            parents.append(parent)
            keys.append(self._keys[length + depth])
        if self.masked:
            rows.mask = self.masked.masks_of(rows.guesses, parents[1:])

    def decide(self, rows: Rows, draws: Draws) -> Decision:
        path, tokens = follow_hints(draws, rows.guesses, rows.parents)
        return Decision(path, tokens, self._read_tops(rows, draws, path) if self.top and rows.top else ())

    def commit(self, rows: Rows, decision: Decision, finish: m.Finish, now: float) -> m.Tokens:
        tokens = tuple(decision.tokens)
        sources = self.mixture.commit(tokens, decision.tops)
        if self.masked and self.opening.cloud_hints:
            forced = self.masked.were_forced(tokens[:-1])
            sources = tuple(m.Source.GRAMMAR if sure else other for sure, other in zip(forced, sources, strict=True))
        if sources and not self.opening.full_stats:
            sources = tuple(map(_OLDER_SOURCES.__getitem__, sources))
        held_ms = min(m.MAX_HELD_MS, int(1000 * (now - self._heard_at))) if self._frames else 0
        drafted = self.draft_seconds and self.opening.full_stats
        draft_us = min(m.MAX_DRAFT_US, round(1e6 * self.draft_seconds)) if drafted else 0
        self.draft_seconds = 0.0
        logprobs = tuple(decision.logprobs)
        return m.Tokens(tokens, len(rows.parents) - 1, self._frames % 256, held_ms, finish, sources, logprobs, draft_us)

    def _read_tops(self, rows: Rows, draws: Draws, path: Sequence[int]) -> list[RowTop]:
        """The likeliest tokens of the first few rejected rows, and then of the rows on `path`."""
        rejected = [row for row in range(1, min(rows.scored, len(path) + _REJECTED_TOPS)) if row not in path]
        fed = rows.tokens[rows.root - rows.start :]
        tops = []
        for row in (*rejected[:_REJECTED_TOPS], *path):
            with suppress(ModelError):  # A row that the text does not pass through must not fail the request.
                ids, log_probabilities = draws.top(row)
                if len(ids):
                    before = fed[rows.parents[row]] if row else rows.text[max(0, rows.root - 1)]
                    tops.append(RowTop(before, fed[row], ids[: self.top], log_probabilities[: self.top]))
        return tops
