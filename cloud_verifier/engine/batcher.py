"""Chooses what goes into each pass. It has no sockets, threads or clock."""

from collections import deque
from dataclasses import dataclass, field

from cloud_verifier.backends import Backend, Work
from cloud_verifier.engine.caches import Caches, Lease
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.request import Plan, Request
from sqs_core.wire.messages import MAX_ROUND, Downlink, Mode

_MAX_UNSENT = 16  # Messages. A reader this far behind gets no passes until it catches up.
_DAWDLING_S = 3  # A request that has wanted no pass for this long gives up its cache to any that does.
_SHARED_CHUNK = 4  # A chunk of prefill is this many times smaller while other requests are decoding.


@dataclass(eq=False)
class Job:
    """A request, with what the scheduler keeps for it."""

    request: Request
    owner: int = 0
    lease: Lease | None = None
    unsent: deque[Downlink] = field(default_factory=deque)
    last_pass: int = -1
    last_pass_at: float = 0.0

    @property
    def ready(self) -> bool:
        return self.request.wants_pass and len(self.unsent) < _MAX_UNSENT

    def work(self, plan: Plan) -> Work:
        assert self.lease is not None
        opening = self.request.opening
        settings = opening.sampling, opening.prompt_length, opening.repeatable
        return Work(self.lease.cache, plan.tokens, plan.start, plan.scored, *settings)


Batch = list[tuple[Job, Plan]]


def padded_rows(job: Job, plan: Plan) -> int:
    return max(plan.rows, 1 + job.request.opening.repeatable)


class Batcher:
    def __init__(self, backend: Backend, costs: PassCosts, caches: Caches) -> None:
        self.jobs: list[Job] = []  # Oldest first.
        self.evictions = 0
        self._backend, self._costs, self._caches = backend, costs, caches
        self._passes = 0

    def add(self, job: Job) -> None:
        job.last_pass = self._passes - 1  # It joins the back of the queue.
        self.jobs.append(job)

    def remove(self, job: Job, *, park: bool) -> None:
        self.jobs.remove(job)
        if job.lease and park:
            self._caches.park(job.lease, job.request.tokens[: job.request.cached])
        elif job.lease:
            self._caches.drop(job.lease)
        job.lease = None

    def advice(self) -> Mode:
        """Rounds give more tokens a pass, which wins when requests queue anyway and a row costs little."""
        rows = self._backend.max_requests
        saturated = sum(job.ready for job in self.jobs) >= 2 * rows
        cheap = self._costs.seconds(4 * rows) < 1.5 * self._costs.seconds(rows)
        return Mode.ROUNDS if saturated and cheap else Mode.STREAM

    def next_batch(self, now: float) -> Batch:
        """Those who have waited longest go first. Prefill shares one chunk, and hints fill the rows that pay."""
        ready = sorted((job for job in self.jobs if job.ready), key=lambda job: job.last_pass)
        decoding = any(job.lease and not job.request.backlog for job in ready)
        chunk = self._backend.chunk // (_SHARED_CHUNK if decoding else 1)
        batch: dict[Job, Plan] = {}
        for job in ready:
            if len(batch) == self._backend.max_requests:
                break
            if (chunk or not job.request.backlog) and self._house(job, batch, now) and job.ready:
                batch[job] = job.request.plan(chunk)
                chunk -= min(chunk, job.request.backlog)
                job.last_pass, job.last_pass_at = self._passes, now
        self._passes += 1
        return self._with_hints(batch) if batch else []

    def _with_hints(self, batch: dict[Job, Plan]) -> Batch:
        offers = [job.request.offer() for job in batch]
        free = [int(job.request.opening.repeatable) for job in batch]  # A hint can stand in for the padding row.
        rows = sum(padded_rows(job, plan) for job, plan in batch.items())
        # Rounds and prefill are counted as their share of the time, so that hints do not crowd them out.
        tokens = sum(1 + 0.5 * (plan.rows - 1) for plan in batch.values())
        tokens += sum(sum(chances[:count]) for (_, chances), count in zip(offers, free, strict=True))
        paid = self._costs.share(rows, tokens, [c[count:] for (_, c), count in zip(offers, free, strict=True)])
        return [
            (job, job.request.plan(0, chain[: gratis + count]) if chain else plan)
            for (job, plan), (chain, _), gratis, count in zip(batch.items(), offers, free, paid, strict=True)
        ]

    def _house(self, job: Job, batch: dict[Job, Plan], now: float) -> bool:
        """Find memory for a pass of `job`. Only younger or idle requests give way, so the oldest makes progress."""
        request = job.request
        if job.lease is None:
            job.lease, request.cached = self._caches.take(job.owner, request.tokens, request.opening.repeatable)
        length = min(len(request.tokens) + MAX_ROUND, request.opening.max_length)
        if shortfall := self._caches.shortfall(job.lease, length):
            place = self.jobs.index(job)
            idle = [old for old in self.jobs[:place] if not old.ready and now - old.last_pass_at > _DAWDLING_S]
            victims = [other for other in [*self.jobs[place + 1 :], *idle] if other.lease and other not in batch]
            if sum(other.lease.size for other in victims if other.lease) < shortfall:
                return False
            while self._caches.shortfall(job.lease, length):
                self._evict(victims.pop())
        self._caches.grow(job.lease, length)
        return True

    def _evict(self, job: Job) -> None:
        if job.lease:
            self.evictions += job.lease.size > 0
            self._caches.drop(job.lease)
        job.lease = None
        job.request.lose_cache()
