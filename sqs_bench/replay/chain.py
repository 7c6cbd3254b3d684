"""The usual method of speculation in a server, as a baseline: the draft's greedy chain, of one fixed length."""

from collections.abc import Sequence
from typing import Any

from cloud_verifier.backends import Backend
from cloud_verifier.drafts import DraftRows, Guesses
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.drafting import DraftStep, StepPlanner
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.plan import Batch
from cloud_verifier.engine.request import Request
from cloud_verifier.engine.selection import HintSelector


class _ChainPlanner(StepPlanner):
    def __init__(self, length: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.chains: dict[Request, Guesses] = {}
        self._length = length

    def choose(self, ready: Sequence[Request]) -> dict[Request, DraftRows]:
        batch = {}
        for request in ready:
            if (drafted := self._drafted.get(request)) and request.may_step:
                chain = self.chains.get(request, ())
                if len(chain) < min(self._length, request.max_hints):
                    is_behind = drafted.unread(request) > self._draft.chunk
                    batch[request] = self._rows(request, () if is_behind else [chain])
        return batch

    def commit(self, step: DraftStep, now: float) -> None:
        super().commit(step, now)
        for (request, rows), scores in zip(step.batch.items(), step.scores, strict=True):
            for leaf in rows.leaves:
                if leaf in scores.scored and scores.shortlist:
                    self.chains[request] = (*leaf, int(scores.shortlist.ids[scores.scored.index(leaf), 0]))


class _ChainSelector(HintSelector):
    planner: _ChainPlanner

    def add_hints(self, batch: Batch) -> None:
        room = self._backend.max_rows - sum(len(rows.tokens) for rows in batch.values())
        for request, rows in batch.items():
            chain = self.planner.chains.pop(request, ())[:room]
            if chain and request.stream and rows.parents and not request.opening.grammar:
                request.stream.add_hints(rows, [(0, 0, token, row, row + 1) for row, token in enumerate(chain)])
                room -= len(chain)


class ChainEngine(Engine):
    """It has no other source of hints, and never asks what a step or a row costs."""

    def __init__(self, length: int, backend: Backend, costs: PassCosts, **parts: Any) -> None:
        super().__init__(backend, costs, **parts, sources=())
        self.selector = selector = _ChainSelector(backend, costs)
        self.steps = selector.planner = _ChainPlanner(length, *parts["draft"], backend, selector)
