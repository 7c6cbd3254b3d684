"""The requests of one copy of the model. It admits them, plans each pass, and takes in its result."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from cloud_verifier.backends import Backend, Rows
from cloud_verifier.drafts import ServerDraft
from cloud_verifier.engine.caches import Caches, Scope
from cloud_verifier.engine.costs import DraftCosts, PassCosts
from cloud_verifier.engine.drafting import DraftStep, StepPlanner
from cloud_verifier.engine.hints.memory import HintMemory
from cloud_verifier.engine.hints.source import HintSource
from cloud_verifier.engine.hints.sources import VERIFIER_SOURCES
from cloud_verifier.engine.hints.sources.server_draft import ServerDraftHints
from cloud_verifier.engine.masks import MaskJob
from cloud_verifier.engine.plan import Batch, Plan
from cloud_verifier.engine.request import Request
from cloud_verifier.engine.selection import HintSelector
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.messages import MAX_ROUND, Failure, Open, Ready, Source, Tokens, Verdict

_IDLE_EVICTION_S = 3  # A request that has wanted no pass for this long gives up its cache to any that does.
_SHARED_CHUNK = 4  # A chunk of prefill is this many times smaller while other requests are decoding,
_PREFILL_PER_REQUEST = 8  # but has this many rows for each of them, or prompts would queue as fast as answers end.
_RESERVE_STEP = 32  # Memory is reserved for a multiple of this many tokens, so that most passes need not ask.
_INDEXED_PER_PASS = 2048  # Tokens of long prompts that the requests of a pass index between them.


@dataclass
class Totals:
    passes: int = 0
    rows: int = 0
    tokens: int = 0
    guessed: int = 0  # Drafted tokens and hints that were run,
    accepted: int = 0  # and those that were accepted.
    earned: Counter[Source] = field(default_factory=Counter)  # The accepted hints, by source.
    evictions: int = 0

    def add(self, rows: Rows, decided: Sequence[int], message: Tokens | Verdict) -> None:
        committed = len(message.tokens) if isinstance(message, Tokens) else message.accepted + 1
        self.tokens += committed
        self.guessed += len(rows.proposals) or len(rows.parents) - 1
        # All but the last of the tokens decided were guessed. So was that one, if a round ran to the text's limit.
        whole = len(decided) <= len(rows.proposals) and decided[-1] == rows.proposals[len(decided) - 1].token
        self.accepted += min(committed, len(decided) - 1 + whole)
        if isinstance(message, Tokens):
            for source in message.sources:
                self.earned[source] += 1


class Engine:
    """Take a `plan`, run it, and `commit` it. Several may be in flight.

    Before each, run and `commit_step` what `plan_step` gives, until that is None. Then do the `mask_jobs`, of which a
    request with a grammar needs one for each of its passes.
    """

    def __init__(
        self,
        backend: Backend,
        costs: PassCosts,
        caches: Caches | None = None,
        memory: HintMemory | None = None,
        sources: Sequence[type[HintSource]] = VERIFIER_SOURCES,
        draft: tuple[ServerDraft, DraftCosts] | None = None,
    ) -> None:
        """By default nothing outlasts a request: neither its cache, nor what its hints have learnt."""
        self.requests: list[Request] = []  # Oldest first.
        self.costs = costs
        self.caches = caches or Caches(backend, backend.reserve(), 0)
        self.selector = HintSelector(backend, costs)
        self.steps = StepPlanner(*draft, backend, self.selector) if draft else None
        self.totals = Totals()
        self._backend = backend
        self._memory = memory or HintMemory()
        self._sources = (*sources, ServerDraftHints) if draft else sources
        self._passes_planned = 0
        self._in_flight = set[Request]()
        self._with_grammar: list[Request] = []
        self._learners: list[Request] = []

    def admit(self, opening: Open, scope: Scope = Scope(0)) -> Request:  # noqa: B008  It is a tuple.
        self._backend.check(opening)
        request = Request(opening, self._backend.info.vocabulary.end_tokens, self._memory.of(scope), self._sources)
        request.last_pass = self._passes_planned - 1  # It joins the back of the queue.
        self.requests.append(request)
        if opening.grammar:
            self._with_grammar.append(request)
        if self.steps and request.stream:
            self.steps.add(request, request.stream)
        rows = min(len(self.requests), self._backend.max_requests)
        seconds = self.costs.seconds(rows), self.costs.row_seconds(rows)
        request.unsent.append(Ready(request.strategy.mode, *(min(round(1e6 * each), 2**32 - 1) for each in seconds)))
        return request

    def end(self, request: Request, error: ProtocolError | None = None, *, park: bool = False) -> None:
        """The edge is told of an `error`. `park` keeps the request's cache, for a chat's next turn."""
        if not request.active:
            return
        request.active = False
        request.may_park &= park
        if error:
            request.unsent.append(Failure.of(error))
        self.requests.remove(request)
        if request.opening.grammar:
            self._with_grammar.remove(request)
        if request.stream:
            request.stream.mixture.end()
            self._memory.charge(request.memory)
        if request not in self._in_flight:
            self._return_cache(request)

    def forget(self, scope: Scope) -> None:
        """Drop all that is remembered of a scope's texts. Its requests under way go on, and leave nothing."""
        self._memory.forget(scope)
        self.caches.forget(scope)
        if self.steps:
            self.steps.forget(scope)
        for request in (*self.requests, *self._in_flight):
            request.may_park &= request.scope != scope

    def plan_step(self, now: float) -> DraftStep | None:
        """The next work for the verifier's draft, if any is worth doing before the next pass."""
        if not self.steps:
            return None
        waiting = [
            each for each in self.requests if (each.ready or each.needs_mask_job) and each not in self._in_flight
        ]
        waiting.sort(key=attrgetter("last_pass"))
        if step := self.steps.plan(waiting[: self._backend.max_requests], now):
            self._in_flight.update(step.batch)
        return step

    def commit_step(self, step: DraftStep, now: float) -> None:
        assert self.steps is not None
        self.steps.commit(step, now)
        for request in step.batch:
            self._in_flight.remove(request)
            if not request.active:
                self._return_cache(request)

    def mask_jobs(self) -> list[tuple[Request, MaskJob]]:
        """Each is handed out once."""
        jobs = []
        selector = self.selector
        for request in self._with_grammar:
            if request.needs_mask_job and request not in self._in_flight:
                branching = self._backend.takes_trees(len(self.requests), request.opening.repeatable)
                jobs.append(
                    (request, request.mask_job(branching, selector.use_weak_evidence, selector.min_probability))
                )
        return jobs

    def plan(self, now: float) -> Plan | None:
        """The next work for the backend, if there is any."""
        drafting_seconds = 0.0
        if batch := self._next_batch(now):
            self.selector.add_hints(batch)
            self._learners += batch
            drafting_seconds = self.steps.pass_planned() if self.steps else 0.0
        released = self.caches.take_released()
        return Plan(self._backend, released, batch, drafting_seconds) if batch or released else None

    def learn(self) -> None:
        """The work on hints that no pass has to wait for. Call it while the model runs, or else `commit` does."""
        for request in self._learners:
            if request.stream and request.active:
                request.stream.mixture.learn(_INDEXED_PER_PASS // len(self._learners) + MAX_ROUND)
                self._memory.charge(request.memory)
        self._learners.clear()

    def commit(self, plan: Plan, seconds: float, now: float) -> None:
        """Take in a plan that has run for `seconds`, and end the requests that have finished or failed."""
        if not plan.batch:
            return
        self.learn()
        count = scored = cached = 0
        for request, rows in plan.batch.items():
            count += len(rows.tokens)
            scored += len(rows.parents)
            cached += rows.start
            self._in_flight.remove(request)
            if not request.active:
                request.may_park &= request not in plan.failures
                self._return_cache(request)
            elif failure := plan.failures.get(request):
                if failure.code in (Code.OVERLOADED, Code.UNAVAILABLE):  # Parked caches hold memory, or are lost.
                    self.caches.drop_parked()
                self.end(request, failure)
            elif message := request.commit(rows, plan.decisions[request], now):
                self.totals.add(rows, plan.decisions[request].tokens, message)
                if request.finish:
                    self.end(request, park=True)
        if count == len(plan.batch):
            seconds += self.costs.decode_saving
        self.totals.passes += 1
        self.totals.rows += count
        if count == scored and not plan.failures:  # A row of prefill costs less than a scored one.
            self.costs.observe(self._backend.padded(count), cached, seconds)
        self.selector.observe(plan.batch, count - scored, cached, plan.drafting_seconds)

    def _next_batch(self, now: float) -> Batch:
        """Those who have waited longest go first, and prefill shares one chunk."""
        backend = self._backend
        ready = [request for request in self.requests if request.ready and request not in self._in_flight]
        # Each stage of a pipeline gets its share of the requests, or the first pass would take them all.
        max_requests = min(backend.max_requests, -(-(len(ready) + len(self._in_flight)) // backend.stages))
        chunk = backend.chunk
        if decoding := sum([1 for request in ready if request.lease and not request.to_prefill]):
            chunk = min(chunk, max(chunk // _SHARED_CHUNK, _PREFILL_PER_REQUEST * decoding))
        room = backend.max_rows
        hint_limits = [backend.max_hints(min(len(ready), max_requests), repeatable) for repeatable in (False, True)]
        batch: Batch = {}
        for request in sorted(ready, key=attrgetter("last_pass")):
            if (chunk or not request.to_prefill) and self._reserve_cache(request, now):
                rows = request.next_rows(chunk)
                if not rows.tokens:  # A parked cache held all that it had to read.
                    continue
                if len(rows.tokens) > room:
                    break
                batch[request] = rows
                self._in_flight.add(request)
                request.hint_limit = hint_limits[rows.repeatable]
                request.last_pass = self._passes_planned
                request.last_pass_at = now
                room -= len(rows.tokens)
                chunk -= len(rows.tokens) - len(rows.parents)
                if len(batch) == max_requests:
                    break
        self._passes_planned += 1
        return batch

    def _reserve_cache(self, request: Request, now: float) -> bool:
        """Find memory for a pass of `request`. Only younger or idle requests give way, so the oldest makes progress."""
        if request.lease is None:
            if not request.wants_pass:  # It was evicted for an older request in this very batch.
                return False
            request.lease, request.cached = self.caches.take(request.scope, request.tokens, request.opening.repeatable)
            request.reused = request.cached
        lease = request.lease
        if len(request.tokens) + MAX_ROUND <= lease.room or request.opening.max_length <= lease.room:
            return True
        room = min(-(-(len(request.tokens) + MAX_ROUND) // _RESERVE_STEP) * _RESERVE_STEP, request.opening.max_length)
        size = max(lease.size, self._backend.cache_bytes(room))
        if shortfall := self.caches.shortfall(lease, size):
            place = self.requests.index(request)
            idle = [old for old in self.requests[:place] if not old.ready and now - old.last_pass_at > _IDLE_EVICTION_S]
            others = [*self.requests[place + 1 :], *idle]
            victims = [(other, other.lease) for other in others if other.lease and other not in self._in_flight]
            if sum(held.size for _, held in victims) < shortfall:
                return False
            while self.caches.shortfall(lease, size):
                victim, held = victims.pop()
                self.totals.evictions += held.size > 0
                self.caches.drop(held)
                victim.lose_cache()
        self.caches.grow(lease, room, size)
        return True

    def _return_cache(self, request: Request) -> None:
        if self.steps:
            self.steps.remove(request, request.may_park)
        if request.lease and request.may_park:
            self.caches.park(request.lease, request.tokens[: request.cached], request.opening.prompt_length)
        elif request.lease:
            self.caches.drop(request.lease)
        request.lease = None
