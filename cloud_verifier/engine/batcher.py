"""Chooses what goes into each pass of one rank, and takes in what comes of it."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from cloud_verifier.backends import Backend, Rows
from cloud_verifier.engine.caches import Caches
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.hints.ranking import MIN_CHANCE, Hint, likeliest
from cloud_verifier.engine.masks import MaskJob
from cloud_verifier.engine.request import Decision, Request
from sqs_core.wire.messages import MAX_ROUND, Source, Tokens, Verdict

Batch = dict[Request, Rows]
Decisions = dict[Request, Decision]

_IDLE_EVICTION_S = 3  # A request that has wanted no pass for this long gives up its cache to any that does.
_SHARED_CHUNK = 4  # A chunk of prefill is this many times smaller while other requests are decoding.
_STEP_SHARE = 8  # Hints are weighed in steps of about an eighth of the pass, or of its padding if that is more.
_RESERVE_STEP = 32  # Memory is reserved for a multiple of this many tokens, so that most passes need not ask.
_HINT_S = 15e-6  # About the engine's own time for each hint. It bounds their number where rows are free.
_CROWD_CHANCE = 0.09  # A pass is a crowd if a hint needs this chance,
_CROWD_SHARE_S = 0.002  # and it lasts less than this for each of its requests.
_INDEXED_PER_PASS = 2048  # Tokens of long prompts that the requests of a pass index between them.


@dataclass
class Totals:
    passes: int = 0
    rows: int = 0
    tokens: int = 0
    guessed: int = 0  # Drafted tokens and hints that were run,
    accepted: int = 0  # and those that stood.
    earned: Counter[Source] = field(default_factory=Counter)  # The hints that stood, by source.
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


class Batcher:
    """Call `next_batch`, give that to `run_pass`, and give its decisions to `commit`. Several may be in flight.

    A request with a grammar also needs one of the `mask_jobs` done before each of its passes.
    """

    def __init__(self, backend: Backend, costs: PassCosts, caches: Caches) -> None:
        self.requests: list[Request] = []  # Oldest first.
        self.costs = costs
        self.caches = caches
        self.totals = Totals()
        self._backend = backend
        self._batches = 0
        self._in_flight = set[Request]()
        self._with_grammar: list[Request] = []
        self._least_chance = MIN_CHANCE  # Of a hint that the latest pass would have run.
        self._thorough = True  # Whether that pass weighed weak evidence.
        self._learners: list[Request] = []
        self._leaving: dict[Request, bool] = {}  # Removed in flight, and whether to park the cache.

    def add(self, request: Request) -> None:
        self._backend.check(request.opening)
        request.last_pass = self._batches - 1  # It joins the back of the queue.
        self.requests.append(request)
        if request.opening.grammar:
            self._with_grammar.append(request)

    def remove(self, request: Request, *, park: bool) -> None:
        self.requests.remove(request)
        if request.opening.grammar:
            self._with_grammar.remove(request)
        request.end()
        if request in self._in_flight:
            self._leaving[request] = park
        else:
            self._return_cache(request, park)

    def mask_jobs(self) -> list[tuple[Request, MaskJob]]:
        """Each is handed out once."""
        jobs = []
        for request in self._with_grammar:
            if request.needs_mask_job and request not in self._in_flight:
                branching = self._backend.takes_trees(len(self.requests), request.opening.repeatable)
                jobs.append((request, request.mask_job(branching, self._thorough, self._least_chance)))
        return jobs

    def next_batch(self, now: float) -> Batch:
        """Those who have waited longest go first. Prefill shares one chunk, and hints fill the rows that pay."""
        backend = self._backend
        ready = [request for request in self.requests if request.ready and request not in self._in_flight]
        # Each stage of a pipeline gets its share of the requests, or the first pass would take them all.
        most = min(backend.max_requests, -(-(len(ready) + len(self._in_flight)) // backend.stages))
        decoding = any(request.lease and not request.backlog for request in ready)
        chunk = backend.chunk // (_SHARED_CHUNK if decoding else 1)
        room = backend.max_rows
        batch: Batch = {}
        for request in sorted(ready, key=attrgetter("last_pass")):
            if (chunk or not request.backlog) and self._reserve_cache(request, now):
                rows = request.plan(chunk)
                if not rows.tokens:  # A parked cache held all that it had to read.
                    continue
                if len(rows.tokens) > room:
                    break
                batch[request] = rows
                self._in_flight.add(request)
                request.last_pass = self._batches
                request.last_pass_at = now
                room -= len(rows.tokens)
                chunk -= len(rows.tokens) - len(rows.parents)
                if len(batch) == most:
                    break
        self._batches += 1
        if batch:
            self._add_hints(batch)
            self._learners += batch
        return batch

    def learn(self) -> None:
        """The work on hints that no pass has to wait for. Call it while the model runs, or else `commit` does."""
        for request in self._learners:
            request.learn(_INDEXED_PER_PASS // len(self._learners) + MAX_ROUND)
        self._learners.clear()

    def commit(self, batch: Batch, decisions: Mapping[Request, Decision], seconds: float, now: float) -> None:
        """End a pass that took `seconds`. A request with no decision has failed, and is the caller's to remove."""
        self.learn()
        totals = self.totals
        count = scored = cached = 0
        for request, rows in batch.items():
            count += len(rows.tokens)
            scored += len(rows.parents)
            cached += rows.start
            self._in_flight.remove(request)
            if request in self._leaving:
                self._return_cache(request, self._leaving.pop(request))
            elif request in decisions and (message := request.commit(rows, decisions[request], now)):
                totals.add(rows, decisions[request].tokens, message)
        totals.passes += 1
        totals.rows += count
        if count == scored and len(decisions) == len(batch):  # A row of prefill costs less than a scored one.
            self.costs.observe(self._backend.padded(count), cached, seconds)

    def _add_hints(self, batch: Batch) -> None:
        """Take the likeliest hints of all, a step at a time, while that raises the tokens a second."""
        backend = self._backend
        count = sum([len(rows.tokens) for rows in batch.values()])
        cached = sum([rows.start for rows in batch.values()])
        # Rounds and prefill are counted as their share of the time, so that hints do not crowd them out.
        tokens = (len(batch) + count) / 2
        rate = tokens / self.costs.seconds(backend.padded(count), cached)
        branching = [backend.takes_trees(len(batch), repeatable) for repeatable in (False, True)]
        least = max(MIN_CHANCE, rate * (self._next_row_seconds(count) + _HINT_S))
        # In a crowd only likely hints get rows, and weighing weak evidence would take longer than it saves.
        thorough = least < _CROWD_CHANCE or self.costs.seconds(count, cached) > _CROWD_SHARE_S * len(batch)
        self._least_chance = least
        self._thorough = thorough
        offers = []
        for request, rows in batch.items():
            offers.append(request.offer(branching[rows.repeatable], thorough))
            rows.top = max(rows.top, request.top_for_hints(rows) if thorough else 0)
        ranked = likeliest(offers, least)
        taken: list[list[Hint]] = [[] for _ in batch]
        while count < backend.max_rows:
            size = min(backend.padded(count + 1 + count // _STEP_SHARE), backend.max_rows)
            if not (step := list(islice(ranked, size - count))):
                break
            count += len(step)
            tokens -= sum([hint[0] for hint in step])
            if (better := tokens / self.costs.seconds(backend.padded(count), cached)) <= rate:
                break
            rate = better
            for hint in step:
                taken[hint[1]].append(hint)
        for (request, rows), hints in zip(batch.items(), taken, strict=True):
            if hints:
                request.add_hints(rows, hints)

    def _next_row_seconds(self, count: int) -> float:
        """What a row adds to a pass of `count`. Later rows add no less."""
        size = self._backend.padded(count + 1)
        return (self.costs.seconds(size) - self.costs.seconds(self._backend.padded(count))) / (size - count)

    def _reserve_cache(self, request: Request, now: float) -> bool:
        """Find memory for a pass of `request`. Only younger or idle requests give way, so the oldest makes progress."""
        if request.lease is None:
            if not request.wants_pass:  # It was evicted for an older request in this very batch.
                return False
            request.lease, request.cached = self.caches.take(request.scope, request.tokens, request.opening.repeatable)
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

    def _return_cache(self, request: Request, park: bool) -> None:
        if request.lease and park:
            self.caches.park(request.lease, request.tokens[: request.cached], request.opening.prompt_length)
        elif request.lease:
            self.caches.drop(request.lease)
        request.lease = None


def run_pass(backend: Backend, batch: Batch, started: Callable[[], None] = lambda: None) -> Decisions:
    """Run the model, judge the guesses, and keep in each cache the path that stands.

    `started` is called when the host has done its share of the work before the model's.
    """
    finish = backend.start(list(batch.values()))
    started()
    results = zip(batch.items(), finish(), strict=True)
    # Every verdict comes before any cache changes, so a pass that fails can be run again.
    decisions = {
        request: request.decide(rows, draws) if rows.parents else Decision() for (request, rows), draws in results
    }
    for request, rows in batch.items():
        if rows.parents:
            backend.keep(rows, decisions[request].path)
    return decisions
