"""One request between the edge's session and the verifier's engine, on a virtual link and a virtual clock."""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import count

from tokenizers import Tokenizer, models

from cloud_verifier.backends import Backend
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.masks import Masker
from cloud_verifier.engine.plan import Plan
from cloud_verifier.engine.request import Request, read_open
from edge_runtime.drafting import Event
from edge_runtime.drafting.speculator import Speculator
from edge_runtime.drafting.timing import DRAFT_ROW, FRAME_OVERHEAD, Timing
from edge_runtime.options import Options
from edge_runtime.results import Piece, Stats
from edge_runtime.session import Session
from edge_runtime.text.answer import AnswerParser
from edge_runtime.text.output import Detokenizer
from sqs_bench.simulation.draft import SimulatedDraft
from sqs_core.drafting.foreign import ForeignText
from sqs_core.drafting.pool import TreePool
from sqs_core.grammar import Grammars
from sqs_core.wire import messages as m


@dataclass
class Outcome:
    stats: Stats
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)


class Simulation:
    """It stands in for the sockets and the threads alone. The clock starts as the verifier admits the request."""

    def __init__(
        self,
        opening: m.Open,
        options: Options,
        draft: SimulatedDraft | None,
        backend: Backend,
        timing: Timing,
        foreign: Callable[[], ForeignText] | None = None,
    ) -> None:
        info = backend.info
        self._draft = draft
        self._backend = backend
        self._timing = timing
        self._now = self._uplink_free = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._edge_busy = self._cloud_busy = False
        detokenizer = Detokenizer(_numbers(info.vocabulary.size), info.vocabulary, (), ())
        self._session = Session(info, opening, options, AnswerParser(detokenizer), self._show, self._now)
        self._outcome = Outcome(self._session.stats)
        self._speculator: Speculator | None = None
        if draft and options.scheme.uses_draft:
            trees = TreePool(draft.new_model, draft.context)
            grammars = partial(Grammars, backend.tokenizer_json, info.vocabulary)
            ends = self._session.end_tokens
            heard = deque[Event]()
            self._speculator = Speculator(trees, opening, ends, replace(timing), options, heard, grammars, foreign)
            self._session.notify = heard.append
        costs = PassCosts({1: timing.target_pass, 2: timing.target_pass + timing.row})
        self._engine = Engine(backend, costs)
        self._request: Request
        self._masker = Masker(backend.tokenizer_json, info.vocabulary) if opening.grammar else None

    def run(self) -> Outcome:
        self._session.connect(self._uplink)
        while not self._session.finish:
            self._run_cloud()
            self._run_edge()
            self._now, _, event = heapq.heappop(self._events)
            event()
        if self._speculator:
            self._session.record(self._speculator.finish())
        return self._outcome

    def _after(self, seconds: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now + seconds, next(self._order), event))

    def _show(self, piece: Piece) -> None:
        assert piece.token_id is not None
        self._outcome.tokens.append(piece.token_id)
        self._outcome.times.append(self._now)

    def _run_edge(self) -> None:
        speculator = self._speculator
        if speculator is None or self._draft is None or self._edge_busy:
            return
        while (message := speculator.poll(self._now)) is not None:
            assert not isinstance(message, int)
            self._session.send(speculator.connection, message)
        before = self._draft.rows
        if speculator.step(self._now):
            rows = self._draft.rows - before
            self._edge_busy = True
            self._after(rows and self._timing.step * (1 + DRAFT_ROW * (rows - 1)), self._step_ends)
        elif (wake_at := speculator.wake_at) and all(event[0] > wake_at + 1e-8 for event in self._events):
            self._after(wake_at - self._now + 1e-9, lambda: None)

    def _step_ends(self) -> None:
        self._edge_busy = False

    def _uplink(self, frame: bytes) -> None:
        if not hasattr(self, "_request"):
            self._admit(frame)
            return
        self._uplink_free = max(self._uplink_free, self._now) + (len(frame) + FRAME_OVERHEAD) * self._timing.byte
        self._after(self._uplink_free - self._now + self._timing.round_trip / 2, partial(self._arrives, frame))

    def _admit(self, frame: bytes) -> None:
        self._request = self._engine.admit(read_open(frame, self._backend.info))
        self._request.unsent.clear()
        costs = round(1e6 * self._timing.target_pass), round(1e6 * self._timing.row)
        self._downlink(m.Ready(self._request.strategy.mode, *costs))

    def _arrives(self, frame: bytes) -> None:
        if self._request.active:
            self._request.take(self._request.codec.decode(frame), self._now)

    def _run_cloud(self) -> None:
        if self._masker:
            for request, job in self._engine.mask_jobs():
                request.take_masks(self._masker.run(job))
        if not self._cloud_busy and (plan := self._engine.plan(self._now)) and plan.batch:
            self._cloud_busy = True
            rows = self._backend.padded(len(plan.batch[self._request].tokens))
            seconds = self._timing.target_pass + (rows - 1) * self._timing.row
            self._after(seconds, partial(self._pass_ends, plan, seconds))

    def _pass_ends(self, plan: Plan, seconds: float) -> None:
        plan.run()
        self._engine.commit(plan, seconds, self._now)
        self._cloud_busy = False
        while self._request.unsent:
            self._downlink(self._request.unsent.popleft())

    def _downlink(self, message: m.Downlink) -> None:
        frame = self._request.codec.encode(message)
        self._after(self._timing.round_trip / 2, lambda: self._session.receive(frame, self._now))


@cache
def _numbers(size: int) -> Tokenizer:
    """A tokenizer that spells each id as its number."""
    return Tokenizer(models.WordLevel({str(token): token for token in range(size)}, "0"))
