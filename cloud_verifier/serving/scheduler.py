"""Runs passes back to back on worker threads, for as long as any request wants one."""

import asyncio
import logging
import time
from collections.abc import Mapping
from concurrent.futures import Executor
from functools import partial

from cloud_verifier.backends import Backend, Rows, chain
from cloud_verifier.engine.batcher import Batch, Batcher, Decisions, run_pass
from cloud_verifier.engine.caches import Caches
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.request import Request
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.metrics import Metrics
from sqs_core.errors import ModelError
from sqs_core.wire import messages as m
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info

_log = logging.getLogger(__name__)

_Failures = dict[Request, ProtocolError]


class Scheduler:
    """All methods but `_execute` and `_probe` belong to the event loop."""

    def __init__(
        self, backend: Backend, measured: Mapping[int, float], limits: Limits, workers: Executor, metrics: Metrics
    ) -> None:
        """`measured` is from `calibrate`. `workers` has a thread for each pass that can be in flight."""
        self._backend = backend
        self._workers = workers
        self._metrics = metrics
        caches = partial(Caches, backend, limits.cache_bytes, limits.kept_caches, self._release)
        self._batchers = [Batcher(backend, PassCosts(measured), caches(rank)) for rank in range(backend.ranks)]
        self._wake = asyncio.Event()
        self._news: dict[Request, asyncio.Event] = {}
        self.requests: dict[Request, Batcher] = {}
        metrics.watch(self._batchers)

    def admit(self, opening: m.Open, info: Info, owner: int) -> tuple[Request, asyncio.Event]:
        """Start a request. The event is set whenever it has unsent messages."""
        for old in self.requests:
            if (old.owner, old.opening.request_id) == (owner, opening.request_id):
                self.fail(old, ProtocolError(Code.REPLACED, "the request was resumed on another connection"), park=True)
                break
        batcher = self._choose_rank(opening, owner)
        request = Request(opening, info, batcher.advice() if opening.mode == m.Mode.EITHER else opening.mode, owner)
        batcher.add(request)
        self.requests[request] = batcher
        self._news[request] = asyncio.Event()
        rows = min(len(batcher.requests), self._backend.max_requests)
        seconds = batcher.costs.seconds(rows), batcher.costs.row_seconds(rows)
        self._tell(request, m.Ready(request.mode, *(min(int(1e6 * value), 2**32 - 1) for value in seconds)))
        self.wake()
        return request, self._news[request]

    def wake(self) -> None:
        self._wake.set()

    def fail(self, request: Request, error: ProtocolError, *, park: bool = False) -> None:
        if request in self.requests:
            self._tell(request, m.Failure(error.code, str(error), int(1000 * error.retry_after)))
            self.end(request, park=park)

    def end(self, request: Request, *, park: bool = False) -> None:
        if batcher := self.requests.pop(request, None):
            del self._news[request]
            batcher.remove(request, park=park)
            self.wake()

    async def run(self) -> None:
        """Return only by raising, when no pass can be run any more."""
        stages = range(self._backend.stages)
        loops = [asyncio.create_task(self._run_passes(batcher)) for batcher in self._batchers for _ in stages]
        try:
            await asyncio.gather(*loops)
        finally:
            for each in loops:
                each.cancel()

    def _release(self, cache: object) -> None:
        self._workers.submit(self._backend.release, cache)

    def _choose_rank(self, opening: m.Open, owner: int) -> Batcher:
        """The least busy rank, unless another would save over a chunk of prefill for each request more that it has."""
        if len(self._batchers) == 1:
            return self._batchers[0]

        def cost(batcher: Batcher) -> int:
            _, saved = batcher.caches.match(owner, opening.tokens, opening.repeatable)
            return len(batcher.requests) * self._backend.chunk - saved

        return min(self._batchers, key=cost)

    async def _run_passes(self, batcher: Batcher) -> None:
        loop = asyncio.get_running_loop()
        while True:
            if not (batch := batcher.next_batch(time.monotonic())):
                if any(request.ready for request in batcher.requests):
                    loop.call_later(1, self.wake)  # It may be waiting for memory, which an idle request will yield.
                self._wake.clear()
                await self._wake.wait()
                continue
            started = time.perf_counter()
            decisions, failures = await loop.run_in_executor(self._workers, self._execute, batch)
            seconds = time.perf_counter() - started
            self._metrics.pass_seconds.observe(seconds)
            batcher.commit(batch, decisions, seconds, time.monotonic())
            self._announce(batcher, batch, failures)
            await asyncio.sleep(0)  # Replies leave, and frames that have arrived count, before the next pass.

    def _execute(self, batch: Batch) -> tuple[Decisions, _Failures]:
        try:
            return run_pass(self._backend, batch), {}
        except Exception as error:  # A pass may fail its own requests, but no others.
            if len(batch) == 1:
                if (failure := _failure(error)).code == Code.MODEL_FAILED and not isinstance(error, ModelError):
                    self._probe()
                return {}, dict.fromkeys(batch, failure)
        decisions: Decisions = {}
        failures: _Failures = {}
        for request, rows in batch.items():
            decided, failed = self._execute({request: rows})
            decisions |= decided
            failures |= failed
        return decisions, failures

    def _probe(self) -> None:
        """Raise if the backend can run nothing any more, as after some CUDA errors. Only a restart mends that."""
        cache = self._backend.open()
        try:
            self._backend.run([Rows(cache, [0], 0, [0], chain(1), [0])])
        except MemoryError:  # Requests may hold every page.
            pass
        finally:
            self._backend.release(cache)

    def _announce(self, batcher: Batcher, batch: Batch, failures: _Failures) -> None:
        for request, failure in failures.items():
            if failure.code in (Code.OVERLOADED, Code.UNAVAILABLE):  # They are in the way, or lost.
                batcher.caches.drop_parked()
            self.fail(request, failure)
        for request in batch:
            if request.unsent and (news := self._news.get(request)):
                news.set()
                if request.finish:
                    self.end(request, park=True)
        self.wake()  # Another stage may be waiting for these requests.

    def _tell(self, request: Request, message: m.Downlink) -> None:
        request.unsent.append(message)
        self._news[request].set()


def _failure(error: Exception) -> ProtocolError:
    if isinstance(error, ProtocolError):
        return error
    if isinstance(error, MemoryError):
        _log.warning("out of memory")
        return ProtocolError(Code.OVERLOADED, "the verifier is out of memory", retry_after=1)
    if isinstance(error, ModelError):
        return ProtocolError(Code.MODEL_FAILED, f"on the verifier, {error}")
    _log.error("pass failed", exc_info=error)
    return ProtocolError(Code.MODEL_FAILED, f"a pass failed with {type(error).__name__}: see the verifier's log")
