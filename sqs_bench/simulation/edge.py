"""The real session and drafter on a virtual clock, behind a virtual link."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from tokenizers import Tokenizer, models

from cloud_verifier.engine.request import Request
from edge_runtime.drafting import Event
from edge_runtime.drafting.speculator import Speculator
from edge_runtime.drafting.timing import DRAFT_ROW, FRAME_OVERHEAD, Timing
from edge_runtime.options import Options
from edge_runtime.results import Piece, Stats
from edge_runtime.session import Session
from edge_runtime.text.answer import AnswerParser
from edge_runtime.text.output import Detokenizer
from sqs_bench.simulation.clock import Clock
from sqs_bench.simulation.draft import SimulatedDraft
from sqs_bench.simulation.verifier import SimulatedVerifier
from sqs_core.drafting.foreign import ForeignText
from sqs_core.drafting.pool import TreePool
from sqs_core.wire import messages as m


@dataclass
class Outcome:
    stats: Stats
    started: float
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)


@dataclass(eq=False)
class _Asked:
    session: Session
    outcome: Outcome
    done: Callable[[Outcome], object]
    speculator: Speculator | None = None
    request: Request | None = None  # The verifier's, once the Open has reached it.


class SimulatedEdge:
    """It stands in for a client's socket and threads alone, and makes one request at a time."""

    def __init__(
        self,
        clock: Clock,
        verifier: SimulatedVerifier,
        draft: SimulatedDraft | None,
        timing: Timing,
        make_speculator: Callable[..., Speculator] = Speculator,
    ) -> None:
        """`timing` states the link and the draft's step. The drafter has a copy, in which it learns as ever."""
        self._clock = clock
        self._verifier = verifier
        self._draft = draft
        self._timing = timing
        self._learnt = replace(timing)
        self._make_speculator = make_speculator
        self._trees = TreePool(draft.new_model, draft.context) if draft else None
        self._uplink_free = self._wake_at = 0.0
        self._stepping = False
        self._asked: _Asked | None = None

    def ask(
        self,
        opening: m.Open,
        options: Options,
        done: Callable[[Outcome], object],
        prediction: Sequence[int] = (),
        foreign: Callable[[], ForeignText] | None = None,
    ) -> None:
        clock = self._clock
        info = self._verifier.info

        def show(piece: Piece) -> None:
            assert piece.token_id is not None
            outcome.tokens.append(piece.token_id)
            outcome.times.append(clock.now)

        parser = AnswerParser(Detokenizer(_numbers(info.vocabulary.size), info.vocabulary, (), ()))
        session = Session(info, opening, options, parser, show, clock.now, prediction)
        outcome = Outcome(session.stats, clock.now)
        self._asked = asked = _Asked(session, outcome, done)
        if self._trees and options.scheme.uses_draft:
            heard = deque[Event]()
            parts = self._trees, opening, session.end_tokens, self._learnt, options, heard
            asked.speculator = self._make_speculator(*parts, lambda: self._verifier.grammars, foreign)
            session.notify = heard.append
        session.connect(partial(self._uplink, asked))
        self._run_draft()

    def _run_draft(self) -> None:
        asked = self._asked
        if asked is None or (speculator := asked.speculator) is None or self._draft is None or self._stepping:
            return
        now = self._clock.now
        while (message := speculator.poll(now)) is not None:
            assert not isinstance(message, int)
            asked.session.send(speculator.connection, message)
        before = self._draft.rows
        if speculator.step(now):
            rows = self._draft.rows - before
            self._stepping = True
            self._clock.after(rows and self._timing.step * (1 + DRAFT_ROW * (rows - 1)), self._step_ends)
        elif (wake_at := speculator.wake_at) and wake_at != self._wake_at:
            self._wake_at = wake_at
            self._clock.after(wake_at - now + 1e-9, self._run_draft)

    def _step_ends(self) -> None:
        self._stepping = False
        self._run_draft()

    def _uplink(self, asked: _Asked, frame: bytes) -> None:
        now = self._clock.now
        self._uplink_free = max(self._uplink_free, now) + (len(frame) + FRAME_OVERHEAD) * self._timing.byte
        self._clock.after(self._uplink_free - now + self._timing.round_trip / 2, partial(self._arrives, asked, frame))

    def _arrives(self, asked: _Asked, frame: bytes) -> None:
        if asked.request:
            self._verifier.receive(asked.request, frame)
        else:
            asked.request = self._verifier.admit(frame, partial(self._downlink, asked))

    def _downlink(self, asked: _Asked, frame: bytes) -> None:
        self._clock.after(self._timing.round_trip / 2, partial(self._receive, asked, frame))

    def _receive(self, asked: _Asked, frame: bytes) -> None:
        asked.session.receive(frame, self._clock.now)
        if not asked.session.finish:
            self._run_draft()
            return
        if asked.speculator:
            asked.session.record(asked.speculator.finish())
        self._asked = None
        asked.done(asked.outcome)


@cache
def _numbers(size: int) -> Tokenizer:
    """A tokenizer that spells each id as its number."""
    return Tokenizer(models.WordLevel({str(token): token for token in range(size)}, "0"))
