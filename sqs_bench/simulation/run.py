"""One request between the edge's and the verifier's state machines, with frames on a virtual link."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from cloud_verifier.backends import Backend
from cloud_verifier.engine.batcher import Batch, Batcher, run_pass
from cloud_verifier.engine.caches import Caches
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.request import Request, read_open
from edge_runtime.drafting import Drafter
from edge_runtime.drafting.hints import HintDrafter
from edge_runtime.drafting.rounds import RoundDrafter
from edge_runtime.drafting.timing import DRAFT_ROW, FRAME_OVERHEAD, Timing
from edge_runtime.drafting.tree import Tree
from edge_runtime.exchange import Exchange
from edge_runtime.options import Options
from edge_runtime.results import Stats
from sqs_bench.simulation.models import TableDraft
from sqs_core.wire import messages as m

Tamper = Callable[[m.Uplink], Iterable[tuple[float, m.Uplink]]]  # What arrives for a message, and how much later.


@dataclass
class Outcome:
    tokens: list[int] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    stats: Stats = field(default_factory=Stats)
    steps: int = 0  # Of the draft.
    longest_queue: float = 0.0  # Seconds that a frame waited for the uplink.

    @property
    def tokens_per_s(self) -> float:
        return sum(time > self.times[0] for time in self.times) / (self.times[-1] - self.times[0])


class Simulation:
    def __init__(
        self,
        opening: m.Open,
        options: Options,
        draft: TableDraft,
        backend: Backend,
        timing: Timing,
        tamper: Tamper = lambda message: [(0, message)],
    ) -> None:
        self._outcome = Outcome()
        self._draft, self._backend, self._timing, self._tamper = draft, backend, timing, tamper
        self._now = self._uplink_free = 0.0
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._exchange = Exchange(opening, self._outcome.stats)
        self._request = Request(read_open(self._exchange.open(), backend.info), backend.info, opening.mode)
        costs = PassCosts({1: timing.target_pass, 2: timing.target_pass + timing.row})
        self._batcher = Batcher(backend, costs, Caches(backend, backend.reserve(), 0, backend.release))
        self._batcher.add(self._request)
        self._edge_busy = self._cloud_busy = False
        self._inbox: list[tuple[m.Ready | m.Verdict | m.Tokens, list[int], float]] = []
        self._drafter: Drafter | None = None
        if options.scheme != "cloud":
            tree, in_rounds = Tree(draft), opening.mode == m.Mode.ROUNDS
            tree.start(opening.tokens, opening.sampling, opening.prompt_length, in_rounds and options.clockless)
            shared = tree, opening, () if opening.ignore_eos else backend.info.vocabulary.end_tokens, replace(timing)
            self._drafter = RoundDrafter(*shared, options, self._outcome.stats) if in_rounds else HintDrafter(*shared)

    def run(self) -> Outcome:
        self._reply(m.Ready(self._request.mode, 0, 0))
        while not self._exchange.finish:
            self._cloud()
            self._edge()
            self._now, _, event = heapq.heappop(self._events)
            event()
        if self._drafter:
            for news in self._inbox:
                self._drafter.receive(*news)
            self._outcome.stats.note = self._drafter.note
        return self._outcome

    def _after(self, seconds: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now + seconds, next(self._order), event))

    def _edge(self) -> None:
        if self._drafter is None or self._edge_busy:
            return
        while self._inbox:
            self._drafter.receive(*self._inbox.pop(0))
        while (message := self._drafter.poll(self._now)) is not None:
            self._send(message)
        before = self._draft.rows
        if self._drafter.think(self._now):
            self._edge_busy = True
            self._outcome.steps += 1
            self._after(self._timing.step * (1 + DRAFT_ROW * (self._draft.rows - before - 1)), self._step_ends)
        elif (wake_at := self._drafter.wake_at) and all(event[0] > wake_at + 1e-8 for event in self._events):
            self._after(wake_at - self._now + 1e-9, lambda: None)

    def _step_ends(self) -> None:
        self._edge_busy = False

    def _send(self, message: m.Uplink) -> None:
        size = len(self._exchange.send(message)) + FRAME_OVERHEAD
        self._outcome.longest_queue = max(self._outcome.longest_queue, self._uplink_free - self._now)
        self._uplink_free = max(self._uplink_free, self._now) + size * self._timing.byte
        for delay, arriving in self._tamper(message):
            seconds = self._uplink_free - self._now + self._timing.round_trip / 2 + delay
            self._after(seconds, partial(self._arrives, self._request.codec.encode(arriving)))

    def _arrives(self, frame: bytes) -> None:
        self._request.receive(frame, self._now)

    def _cloud(self) -> None:
        if not self._cloud_busy and (batch := self._batcher.next_batch(self._now)):
            self._cloud_busy = True
            rows = self._backend.padded(len(batch[self._request].tokens))
            seconds = self._timing.target_pass + (rows - 1) * self._timing.row
            self._after(seconds, partial(self._pass_ends, batch, seconds))

    def _pass_ends(self, batch: Batch, seconds: float) -> None:
        self._batcher.commit(batch, run_pass(self._backend, batch), seconds, self._now)
        self._cloud_busy = False
        while self._request.unsent:
            self._reply(self._request.unsent.popleft())

    def _reply(self, message: m.Downlink) -> None:
        self._after(self._timing.round_trip / 2, partial(self._heard, self._request.codec.encode(message)))

    def _heard(self, frame: bytes) -> None:
        message, arrival = self._exchange.receive(frame)
        tokens = [token for token, _ in arrival]
        self._outcome.tokens += tokens
        self._outcome.times += [self._now] * len(tokens)
        self._inbox.append((message, tokens, self._now))
