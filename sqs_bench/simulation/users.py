"""Many users of one verifier, who each ask one recorded prompt after another."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count

from tokenizers import Tokenizer

from cloud_verifier.backends import Backend
from cloud_verifier.drafts.model import ModelDraft
from cloud_verifier.engine.caches import Caches
from cloud_verifier.engine.costs import DraftCosts, PassCosts
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.hints.memory import HintMemory
from cloud_verifier.serving.limits import Limits
from edge_runtime.drafting.speculator import Speculator
from edge_runtime.drafting.timing import DRAFT_ROW, Timing
from edge_runtime.options import Options
from edge_runtime.target import Target
from sqs_bench.dilation import STATED_ROWS
from sqs_bench.journal import Record
from sqs_bench.links import Profile
from sqs_bench.pass_time import PassTime
from sqs_bench.prompts import full_sampling
from sqs_bench.replay.backend import ReplayBackend
from sqs_bench.replay.chain import ChainEngine
from sqs_bench.replay.trace import Trace
from sqs_bench.simulation.clock import Clock
from sqs_bench.simulation.edge import Outcome, SimulatedEdge
from sqs_bench.simulation.real_draft import RealDraft, SharedDraft
from sqs_bench.simulation.rounds import RecordedSpeculator
from sqs_bench.simulation.verifier import SimulatedVerifier, Usage
from sqs_core.drafting.model import DraftModel
from sqs_core.errors import SqsError
from sqs_core.wire import messages as m

_DRAFT_SHARE = 0.1  # What a row or a cached token costs the verifier's draft, as a share of what it costs the target.


@dataclass(frozen=True)
class Hardware:
    """All that a model of a load takes as stated."""

    pass_time: PassTime
    link: Profile
    edge_step_ms: float  # Of `STATED_ROWS` rows.
    step_ms: float  # Of the verifier's draft, besides its rows and caches.
    host_factor: float  # Multiplies the engine's measured time.
    pause_s: float = 0  # Between a user's requests, on average.

    @property
    def step_time(self) -> PassTime:
        target = self.pass_time
        return PassTime(self.step_ms, _DRAFT_SHARE * target.row_ms, _DRAFT_SHARE * target.cache_us, target.history)

    @property
    def timing(self) -> Timing:
        step = self.edge_step_ms / 1000 / (1 + DRAFT_ROW * (STATED_ROWS - 1))
        return Timing(step, self.link.rtt_ms / 1000, 8 / (1000 * self.link.up_kbit))


@dataclass(frozen=True)
class Drafting:
    """Who drafts, and how."""

    scheme: str
    edge: RealDraft | None = None
    edge_share: float = 1  # Of the edges, that have that draft.
    server: RealDraft | None = None
    chain: int = 0  # Run the verifier's draft the usual way, as a greedy chain of this length.


class _SimulatedServerDraft(ModelDraft):
    chunk = 512
    weight_bytes = 0

    def __init__(self, real: RealDraft, tokenizer: Tokenizer, target: Backend) -> None:
        super().__init__(real.name, tokenizer, target.info.vocabulary, real.context, target)
        self._draft = SharedDraft(real)
        self.reserve(2**40)

    def cache_bytes(self, length: int) -> int:
        return length

    def new_model(self, vocabulary: int, for_hints: bool = True) -> DraftModel:
        return self._draft.new_model(vocabulary, for_hints)


class Users:
    """They start at random times, and ask until the end. Prompts are dealt from a pack that is shuffled anew each time.

    The measurement starts once each has an answer behind it on average, so that prompts come at scattered times. It
    lasts for `requests` more. Each user has a scope of its own, and takes a new one before it meets a prompt again.
    """

    def __init__(
        self, users: int, trace: Trace, target: Target, hardware: Hardware, drafting: Drafting, max_tokens: int
    ) -> None:
        self._users = users
        self._clock = Clock()
        self._target = target
        self._answers = {answer.seed: answer for answer in trace.answers}
        self._hardware = hardware
        self._drafting = drafting
        self._options = {"scheme": drafting.scheme, "repeatable": False, **full_sampling(trace.temperature)}
        self._max_tokens = max_tokens
        self._scopes = count(1)
        self._in_rounds = Options.given(self._options).scheme.needs_draft
        backend = ReplayBackend(trace, PassTime(0, 0), takes_rounds=self._in_rounds)
        backend.info = target.info
        self._engine = self._new_engine(backend)
        stated = hardware.pass_time, hardware.step_time, hardware.host_factor
        self._verifier = SimulatedVerifier(self._clock, self._engine, backend, *stated)
        self._asked = 0
        self._waiting: dict[int, float] = {}  # Since when, by user.
        self._ended_s = 0.0
        self._ended: list[Record] = []

    def measure(self, seeds: Sequence[int], requests: int, turn: int) -> Record:
        """The same `turn` deals the same prompts in the same order."""
        clock = self._clock
        users = self._users
        chance = random.Random(f"arrivals {turn}")
        dealt = _deal(seeds, random.Random(f"prompts {turn}"))
        answer_s = self._max_tokens * self._hardware.pass_time.seconds(users, users, 0)
        for user in range(users):
            clock.after(chance.uniform(0, answer_s / 2), partial(self._join, user, dealt, chance))
        warm_up = 2 * users
        clock.run(until=lambda: self._asked >= warm_up)
        began, usage, tokens = clock.now, replace(self._verifier.usage), self._engine.totals.tokens
        self._ended.clear()
        waited_s = self._waited_s()
        clock.run(until=lambda: self._asked >= warm_up + requests and self._ended)
        return {
            "steady_s": clock.now - began,
            "steady_tokens": self._engine.totals.tokens - tokens,
            "waited_s": self._waited_s() - waited_s,
            "usage": _since(usage, self._verifier.usage),
            "requests": self._ended,
        }

    def _waited_s(self) -> float:
        """The time so far in which each user had a request under way, summed."""
        return self._ended_s + sum([self._clock.now - since for since in self._waiting.values()])

    def _new_engine(self, backend: Backend) -> Engine:
        hardware = self._hardware
        limits = Limits()
        draft = None
        if real := self._drafting.server:
            costs = DraftCosts(_calibration(hardware.step_time, 1), hardware.step_time.row_ms / 1000)
            draft = _SimulatedServerDraft(real, self._target.tokenizer, backend), costs
        make = partial(ChainEngine, self._drafting.chain) if self._drafting.chain else Engine
        caches = Caches(backend, backend.reserve(), limits.kept_caches)
        memory = HintMemory(limits.hint_memory_bytes)
        passes = PassCosts(_calibration(hardware.pass_time, self._users))
        return make(backend, passes, caches=caches, memory=memory, draft=draft)

    def _join(self, user: int, dealt: Iterator[int], chance: random.Random) -> None:
        drafting = self._drafting
        has_draft = int((user + 1) * drafting.edge_share) > int(user * drafting.edge_share)
        draft = SharedDraft(drafting.edge) if drafting.edge and has_draft else None
        make_speculator = partial(RecordedSpeculator, self._answers) if self._in_rounds else Speculator
        edge = SimulatedEdge(self._clock, self._verifier, draft, self._hardware.timing, make_speculator)
        scope = next(self._scopes)
        met = set[int]()

        def ask() -> None:
            nonlocal scope
            if (seed := next(dealt)) in met:
                scope = next(self._scopes)
                met.clear()
            met.add(seed)
            self._asked += 1
            self._waiting[user] = self._clock.now
            opening, options, prediction = self._request(seed)
            edge.ask(replace(opening, scope=scope), options, partial(done, seed), prediction)

        def done(seed: int, outcome: Outcome) -> None:
            if outcome.tokens != self._answers[seed].tokens[: self._max_tokens]:
                raise SqsError(f"prompt {seed + 1} got another text than the recorded one, which is a bug in sqs-sd")
            self._ended_s += self._clock.now - self._waiting.pop(user)
            self._ended.append({"user": user, "drafts": bool(draft), "seed": seed, **_timings(outcome)})
            self._clock.after(self._hardware.pause_s * chance.expovariate(1), ask)

        ask()

    def _request(self, seed: int) -> tuple[m.Open, Options, Sequence[int]]:
        answer = self._answers[seed]
        target = self._target
        options = Options.given(
            {**answer.prompt.options, **self._options, "seed": seed, "max_tokens": self._max_tokens}
        )
        grammar = target.format.grammar(answer.prompt_tokens, options)
        prediction = target.encoder.encode_text(answer.prompt.prediction) if answer.prompt.prediction else ()
        return options.opening(target.info, answer.prompt_tokens, grammar=grammar), options, prediction


def _deal(seeds: Sequence[int], chance: random.Random) -> Iterator[int]:
    while True:
        yield from chance.sample(seeds, len(seeds))


def _calibration(time: PassTime, requests: int) -> Mapping[int, float]:
    """An engine learns what the tokens that it caches cost. It cannot see a `history`, so it starts with that known."""
    return {rows: time.seconds(rows, requests, 0) for rows in (1, 64)}


def _since(before: Usage, now: Usage) -> dict[str, float]:
    return {name: value - getattr(before, name) for name, value in asdict(now).items()}


def _timings(outcome: Outcome) -> Record:
    stats = outcome.stats
    counts = {"tokens": stats.tokens, "passes": stats.passes, "verified": stats.verified}
    seconds = {"first_token_s": outcome.times[0] - outcome.started, "total_s": outcome.times[-1] - outcome.started}
    return counts | seconds | {"uplink_bytes": stats.uplink_bytes, "accepted_from": stats.accepted_from}
