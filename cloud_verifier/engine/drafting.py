"""Decides between passes whether the verifier's draft takes another step, and which leaves of whose trees it scores.

A step is worth the tokens that it is expected to add to the next pass. It costs the tokens that all requests together
would have been given in its time. So a busy verifier steps less, and a leaf that another source has already covered,
such as an edge that is ahead, is worth nothing.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from cloud_verifier.backends import Backend
from cloud_verifier.drafts import DraftRows, DraftScores, Guesses, OnDevice, ServerDraft
from cloud_verifier.engine.costs import DraftCosts
from cloud_verifier.engine.hints.ranking import RankedHint, likeliest
from cloud_verifier.engine.hints.sources.edge import EdgeHints
from cloud_verifier.engine.hints.sources.server_draft import ServerDraftHints
from cloud_verifier.engine.request import Request
from cloud_verifier.engine.selection import HintSelector, Prices, weights_of
from cloud_verifier.engine.stream import Stream
from sqs_core.drafting.guess import guess
from sqs_core.method.noise import position_key
from sqs_core.method.sampling import Sampling
from sqs_core.model.shortlist import Shortlist

_log = logging.getLogger(__name__)

_MAX_STEPS = 12  # Between two passes.
# A leaf's present children count for only this share against its worth. Scoring it also shows which of them is right,
# and so where the next step should go. On recorded answers that gives 1% to 6% more speed than counting them whole.
_COVERED_SHARE = 0.6
_CHOOSING_S = 70e-6  # About the engine's own time to weigh a step, for each request.
_RETRY_PASSES = 9  # Until a step that served none of several requests is weighed again.
_EXPECTED_TOKENS = 200  # Of an answer that has room for more, when weighing whether to read its text.
_READING_PASSES = 2  # Reading texts may hold up the next pass for about this many passes' time.


@dataclass(eq=False)
class _Drafted:
    """A request that the draft serves."""

    stream: Stream
    hints: ServerDraftHints
    edge: EdgeHints
    cache: Any
    read: int | None = None  # Tokens of the text that the draft has read. It says so at its first step.

    def unread(self, request: Request) -> int:
        """Until its first step, the draft is taken to have kept as much of the text as the target did."""
        return len(request.tokens) - (request.reused if self.read is None else self.read)


class _Leaf(NamedTuple):
    worth: float  # In tokens.
    guesses: Guesses
    unscored: frozenset[Guesses]  # The rows that scoring it takes: itself, and any above it that have had none.


@dataclass
class DraftStep:
    """Running it touches only the draft, so it needs no lock."""

    draft: ServerDraft
    planned_at: float
    batch: dict[Request, DraftRows]  # It may be empty.
    released: Sequence[tuple[Any, bool]] = ()  # Caches to hand back first, and whether to park each.
    forgotten: Sequence[Hashable] = ()  # Scopes.
    scores: Sequence[DraftScores] = ()  # `run` sets this and the next, for each of the batch.
    forecasts: list[list[dict[int, float]]] = field(default_factory=list)

    def run(self, on_device: OnDevice) -> None:
        """No fault of a draft can change a text, so none may end a request."""
        try:
            for cache, park in self.released:
                self.draft.release(cache, park)
            for scope in self.forgotten:
                self.draft.forget(scope)
            self.scores = self.draft.step([*self.batch.values()], on_device) if self.batch else ()
            self.forecasts = _forecasts(self.batch, self.scores)
        except Exception as error:
            _log.warning("the draft failed, so its step's requests go on without it", exc_info=error)
            self.scores = [DraftScores(0, failure=type(error).__name__)] * len(self.batch)
            self.forecasts = [[]] * len(self.batch)


def _forecasts(requests: Iterable[Request], all_scores: Sequence[DraftScores]) -> list[list[dict[int, float]]]:
    """Requests that sample alike share one call, which costs far more than its rows do."""
    groups = defaultdict[tuple[Sampling, int], list[tuple[int, Shortlist, list[int]]]](list)
    for index, (request, scores) in enumerate(zip(requests, all_scores, strict=True)):
        if scores.scored and (rows := scores.shortlist):
            opening = request.opening
            keys = [position_key(opening.seed, len(request.tokens) + len(guesses)) for guesses in scores.scored]
            groups[opening.sampling, rows.ids.shape[1]].append((index, rows, keys))
    forecasts: list[list[dict[int, float]]] = [[] for _ in all_scores]
    for (sampling, _), members in groups.items():
        joined = Shortlist(*map(np.concatenate, zip(*[rows for _, rows, _ in members], strict=True)))
        guessed = iter(guess(joined, sampling, [key for _, _, keys in members for key in keys]))
        for index, _, keys in members:
            forecasts[index] = [*islice(guessed, len(keys))]
    return forecasts


@dataclass
class DraftTotals:
    rows: int = 0
    failures: int = 0  # Requests that had to go on without it.


class StepPlanner:
    def __init__(self, draft: ServerDraft, costs: DraftCosts, backend: Backend, selector: HintSelector) -> None:
        self.totals = DraftTotals()
        self._seconds = 0.0  # Of the steps since the last pass,
        self._steps = 0  # and their number.
        self._draft = draft
        self._costs = costs
        self._backend = backend
        self._selector = selector
        self._drafted: dict[Request, _Drafted] = {}
        self._settled = set[Request]()  # Those that need no more steps before the next pass.
        self._passes = 0
        self._next_tries = [0] * _MAX_STEPS  # The next pass that may have a first step, a second, and so on.
        self._released: list[tuple[Any, bool]] = []
        self._forgotten: list[Hashable] = []

    def add(self, request: Request, stream: Stream) -> None:
        match stream.mixture.sources:
            case [EdgeHints() as edge, *_, ServerDraftHints() as own]:
                self._drafted[request] = _Drafted(stream, own, edge, self._draft.open(request.opening, request.scope))

    def remove(self, request: Request, park: bool) -> None:
        if drafted := self._drafted.pop(request, None):
            self._released.append((drafted.cache, park))

    def forget(self, scope: Hashable) -> None:
        self._forgotten.append(scope)

    def pass_planned(self) -> float:
        """Return the seconds of the steps that it had."""
        if not self._steps:
            self._costs.relax()
        self._passes += 1
        self._steps = 0
        self._settled.clear()
        seconds, self._seconds = self._seconds, 0.0
        return seconds

    def plan(self, ready: Sequence[Request], now: float) -> DraftStep | None:
        """`ready` are the requests that the next pass would take."""
        batch = self.choose(ready) if self._steps < _MAX_STEPS else {}
        if not (batch or self._released or self._forgotten):
            return None
        step = DraftStep(self._draft, now, batch, self._released, self._forgotten)
        self._released = []
        self._forgotten = []
        return step

    def commit(self, step: DraftStep, now: float) -> None:
        if not step.batch:
            return
        seconds = now - step.planned_at  # The engine's own time for a step counts too.
        for (request, rows), scores, forecasts in zip(step.batch.items(), step.scores, step.forecasts, strict=True):
            if scores.failure:
                self.totals.failures += 1
                self.remove(request, park=False)
            elif drafted := self._drafted.get(request):
                drafted.stream.draft_seconds += seconds
                drafted.read = len(rows.text) - scores.unread
                for guesses, probabilities in zip(reversed(scores.scored), reversed(forecasts), strict=True):
                    drafted.hints.add(guesses, probabilities)  # The likeliest is last, and so is the one lent.
                drafted.stream.mixture.refresh(scores.scored if self._draft.depth == 1 else None)
        self._seconds += seconds
        self._steps += 1
        if fed := sum([scores.rows for scores in step.scores]):
            self.totals.rows += fed
            scored = sum([len(scores.scored) for scores in step.scores])
            lengths = [len(rows.text) for rows in step.batch.values()]
            if self._draft.depth > 1 and fed <= 2 * (scored + len(lengths)):  # It read at most a block of each text.
                self._costs.observe(len(lengths), lengths, seconds)  # A block counts as one row.
            elif self._draft.depth == 1 and scored and (fed == scored or len(lengths) > 1):
                self._costs.observe(scored, lengths, seconds)  # Among many, one always has text to read. It counts too.

    def choose(self, ready: Sequence[Request]) -> dict[Request, DraftRows]:
        if self._passes < self._next_tries[self._steps]:
            return {}
        requests = [each for each in ready if each in self._drafted and each not in self._settled and each.may_step]
        if not requests:
            return {}
        prices = self._selector.prices(len(ready), sum([request.cached for request in ready]))
        batch, net = self._best_step(requests, ready, prices)
        if net < prices.second * _CHOOSING_S * (len(requests) - 1):  # The next step would not repay its weighing.
            self._settled.update(requests)
            if not batch:
                self._next_tries[self._steps] = self._passes + _RETRY_PASSES
        return batch

    def _best_step(
        self, requests: Sequence[Request], ready: Sequence[Request], prices: Prices
    ) -> tuple[dict[Request, DraftRows], float]:
        """With the tokens that it gains, net of its time."""
        selector = self._selector
        rate, floor, _ = prices
        branching = [self._backend.takes_trees(len(ready), repeatable) for repeatable in (False, True)]
        trees = [
            self._drafted[request].stream.hints(
                request.max_hints, branching[request.opening.repeatable], selector.weighs_weak_evidence(request)
            )
            for request in requests
        ]
        weight_of = dict(zip(ready, weights_of(ready), strict=True))
        ranked: list[list[RankedHint]] = [[] for _ in requests]
        for hint in likeliest(trees, floor, [weight_of[request] for request in requests]):
            _, index, _, _, _ = hint
            ranked[index].append(hint)

        row_price = rate * self._costs.row_seconds()
        shared_price = rate * self._costs.seconds(0, ()) / len(requests)
        bids = []
        for request, tree, hints in zip(requests, trees, ranked, strict=True):
            drafted = self._drafted[request]
            leaves = self._leaves(request, hints, tree.branching, floor, weight_of[request])
            chosen, worth, rows = _worth_their_rows(leaves, row_price, self._draft.max_leaves)
            net = worth - rows * row_price - rate * self._costs.request_seconds(len(request.tokens))
            unread = drafted.unread(request)
            if not chosen or net <= 0 or not self._repays_reading(request, unread, net - shared_price, rate):
                self._settled.add(request)
            elif unread <= self._draft.chunk:
                bids.append((net, worth, rows, request, chosen))
            elif self._has_time_to_read(ready, prices):
                return {request: self._rows(request, ())}, math.inf
        batch = {}
        total_worth = 0.0
        total_rows = 0
        for _, worth, rows, request, chosen in sorted(bids, key=lambda bid: -bid[0]):
            if total_rows + rows <= self._draft.max_rows:
                batch[request] = self._rows(request, chosen)
                total_worth += worth
                total_rows += rows
        seconds = self._costs.seconds(total_rows, [len(request.tokens) for request in batch])
        return (batch, total_worth - rate * seconds) if total_worth > rate * seconds else ({}, 0.0)

    def _rows(self, request: Request, leaves: Sequence[Guesses]) -> DraftRows:
        assert request.lease is not None
        return DraftRows(self._drafted[request].cache, request.lease.cache, request.tokens, leaves)

    def _repays_reading(self, request: Request, unread: int, gain: float, rate: float) -> bool:
        """Whether the rest of an answer would, at `gain` tokens a pass. The last token is a row, and has its price."""
        gain = max(0.0, gain)
        passes = min(request.opening.max_length - len(request.tokens), _EXPECTED_TOKENS) / (2 + gain)
        return gain * passes >= rate * self._costs.reading_seconds(unread - 1)

    def _has_time_to_read(self, ready: Sequence[Request], prices: Prices) -> bool:
        first_token_waits = any(len(other.tokens) == other.opening.prompt_length for other in ready)
        return not first_token_waits and self._seconds < _READING_PASSES * prices.pass_seconds

    def _leaves(
        self, request: Request, hints: Sequence[RankedHint], branching: bool, floor: float, weight: float
    ) -> list[_Leaf]:
        """The unscored nodes of the tree that the next pass would run as things stand."""
        drafted = self._drafted[request]
        source = drafted.hints
        max_hints = request.max_hints
        if hints and len(hints) == max_hints:  # A new hint would have to displace the last.
            floor = max(floor, -hints[-1][0])
        nodes = [source.root]
        paths: list[Guesses] = [()]
        reaches = [weight]
        covered = [0.0]  # What each node's children are already expected to earn, net of their rows.
        unscored = [frozenset[Guesses]() if source.root.probabilities else frozenset([()])]
        for negated, _, token, parent, _ in hints:
            nodes.append(node := nodes[parent].child(token))
            paths.append(path := (*paths[parent], token))
            reaches.append(-negated)
            covered.append(0.0)
            covered[parent] += -negated - floor
            unscored.append(unscored[parent] if node.probabilities else unscored[parent] | {path})
        first, every = source.record.hit_rates
        others = every - first if branching else 0.0

        def earnings(reach: float) -> float:
            return max(0.0, first * reach - floor) + max(0.0, others * reach - floor)

        if (depth := self._draft.depth) > 1:
            worth = sum([earnings(weight * first**ahead) for ahead in range(min(depth, max_hints))]) - sum(covered)
            return [] if source.root.probabilities else [_Leaf(worth, (), unscored[0])]
        return [
            _Leaf(worth * (1 - drafted.edge.coverage(path)), path, rows)
            for node, path, reach, earned, rows in zip(nodes, paths, reaches, covered, unscored, strict=True)
            if not node.probabilities
            and len(path) < max_hints
            and (worth := earnings(reach) - _COVERED_SHARE * earned) > 0
            if not (path and path[-1] in request.end_tokens) and (self._draft.scores_paths or len(rows) == 1)
        ]


def _worth_their_rows(leaves: Sequence[_Leaf], row_price: float, max_leaves: int) -> tuple[list[Guesses], float, int]:
    """The best leaves, their worth, and the rows that they take together."""
    chosen: list[Guesses] = []
    worth = 0.0
    rows = set[Guesses]()
    for leaf in sorted(leaves, key=attrgetter("worth"), reverse=True):
        if leaf.worth > row_price * len(leaf.unscored - rows):
            chosen.append(leaf.guesses)
            worth += leaf.worth
            rows |= leaf.unscored
            if len(chosen) == max_leaves:
                break
    return chosen, worth, len(rows)
