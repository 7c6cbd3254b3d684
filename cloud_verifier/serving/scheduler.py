"""Runs passes back to back on one worker thread, for as long as any request wants one."""

import asyncio
import logging
import time
from concurrent.futures import Executor

from cloud_verifier.backends import Backend, Work
from cloud_verifier.engine.batcher import Batch, Batcher, Job, padded_rows
from cloud_verifier.engine.caches import Caches
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.request import Plan, Request
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.metrics import Metrics
from sqs_core.errors import ModelError
from sqs_core.sampling import Sampling
from sqs_core.wire import messages as m
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info

_log = logging.getLogger(__name__)

_CALIBRATION_ROWS = (1, 2, 3, 4, 6, 8, 16)


def calibrate(backend: Backend) -> PassCosts:
    """Time passes of several sizes, which also warms the backend up."""
    cache, measured = backend.open(), dict[int, float]()
    sizes = [rows for rows in _CALIBRATION_ROWS if rows < max(3, backend.info.context_length)]
    for rows in [*reversed(sizes), *sizes]:
        started = time.perf_counter()
        (scored,) = backend.run([Work(cache, [1] * rows, 0, rows, Sampling(), 1)])
        scored.draw(0, key=0)
        measured[rows] = min(time.perf_counter() - started, measured.get(rows, float("inf")))
    backend.release(cache)
    return PassCosts(measured)


class Scheduler:
    """All methods but `_execute` and `_probe` belong to the event loop."""

    def __init__(self, backend: Backend, costs: PassCosts, limits: Limits, worker: Executor, metrics: Metrics) -> None:
        self._backend, self._costs, self._worker, self._metrics = backend, costs, worker, metrics
        # The worker takes tasks in order, so a cache is never released under a running pass.
        self._caches = Caches(
            backend, limits.cache_bytes, limits.kept_caches, lambda c: worker.submit(backend.release, c)
        )
        self._batcher = Batcher(backend, costs, self._caches)
        self._wake = asyncio.Event()
        self._news: dict[Job, asyncio.Event] = {}
        metrics.watch(self._batcher, self._caches)

    @property
    def jobs(self) -> list[Job]:
        return self._batcher.jobs

    def admit(self, opening: m.Open, info: Info, owner: int) -> tuple[Job, asyncio.Event]:
        """Start a request. The event is set whenever the job has unsent messages."""
        for old in self.jobs:
            if (old.owner, old.request.opening.request_id) == (owner, opening.request_id):
                self.fail(old, ProtocolError(Code.REPLACED, "the request was resumed on another connection"), park=True)
                break
        mode = self._batcher.advice() if opening.mode == m.Mode.EITHER else opening.mode
        job = Job(Request(opening, info, mode), owner)
        self._batcher.add(job)
        self._news[job] = asyncio.Event()
        rows = min(len(self.jobs), self._backend.max_requests)
        seconds = self._costs.seconds(rows), self._costs.row_seconds(rows)
        self._tell(job, m.Ready(mode, *(min(int(1e6 * value), 2**32 - 1) for value in seconds)))
        self.wake()
        return job, self._news[job]

    def wake(self) -> None:
        self._wake.set()

    def fail(self, job: Job, error: ProtocolError, *, park: bool = False) -> None:
        if job in self._news:
            self._tell(job, m.Failure(error.code, str(error), int(1000 * error.retry_after)))
            self.end(job, park=park)

    def end(self, job: Job, *, park: bool = False) -> None:
        if self._news.pop(job, None):
            self._batcher.remove(job, park=park)
            self.wake()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            self._wake.clear()
            before, batch = self._batcher.evictions, self._batcher.next_batch(time.monotonic())
            self._metrics.evictions.inc(self._batcher.evictions - before)
            if not batch:
                if any(job.ready for job in self.jobs):  # It waits for memory, which an idle request may soon yield.
                    loop.call_later(1, self.wake)
                await self._wake.wait()
                continue
            started = time.perf_counter()
            tasks = [(job.work(plan), plan) for job, plan in batch]
            outcomes = await loop.run_in_executor(self._worker, self._execute, tasks)
            self._settle(batch, outcomes, time.perf_counter() - started)
            await asyncio.sleep(0)  # Replies leave, and frames that have arrived count, before the next pass.

    def _execute(self, tasks: list[tuple[Work, Plan]]) -> list[list[int] | ProtocolError]:
        try:
            scored = self._backend.run([work for work, _ in tasks])
            return [plan.decide(rows) for (_, plan), rows in zip(tasks, scored, strict=True)]
        except Exception as error:  # A pass may fail its own requests, but no others.
            if len(tasks) == 1:
                if (failure := _failure(error)).code == Code.MODEL_FAILED and not isinstance(error, ModelError):
                    self._probe()
                return [failure]
        return [outcome for task in tasks for outcome in self._execute([task])]

    def _probe(self) -> None:
        """Raise if the backend can run nothing any more, as after some CUDA errors. Only a restart mends that."""
        self._backend.run([Work(cache := self._backend.open(), [0], 0, 1, Sampling(), 1)])
        self._backend.release(cache)

    def _settle(self, batch: Batch, outcomes: list[list[int] | ProtocolError], seconds: float) -> None:
        rows = sum(padded_rows(job, plan) for job, plan in batch)
        self._metrics.count_pass(rows, seconds)
        if all(plan.rows == plan.scored for _, plan in batch) and all(isinstance(each, list) for each in outcomes):
            self._costs.observe(rows, seconds)
        for (job, plan), outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, ProtocolError):
                if outcome.code in (Code.OVERLOADED, Code.UNAVAILABLE):  # They are in the way, or lost.
                    self._caches.drop_parked()
                self.fail(job, outcome)
            elif job in self._news and (message := job.request.apply(plan, outcome, time.monotonic())):
                self._metrics.count_tokens(plan.guessed, job.request.tokens[len(plan.tokens) - plan.scored + 1 :])
                self._tell(job, message)
                if job.request.finish:
                    self.end(job, park=True)

    def _tell(self, job: Job, message: m.Downlink) -> None:
        job.unsent.append(message)
        self._news[job].set()


def _failure(error: Exception) -> ProtocolError:
    if isinstance(error, ProtocolError):
        return error
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # torch's, from a draw.
        _log.warning("out of memory")
        return ProtocolError(Code.OVERLOADED, "the verifier is out of memory", retry_after=1)
    if isinstance(error, ModelError):
        return ProtocolError(Code.MODEL_FAILED, f"on the verifier, {error}")
    _log.error("pass failed", exc_info=error)
    return ProtocolError(Code.MODEL_FAILED, f"a pass failed with {type(error).__name__}: see the verifier's log")
