"""Runs passes back to back on worker threads, for as long as any request wants one."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from cloud_verifier.backends import Backend, Rows, chain
from cloud_verifier.engine.batcher import Batch, Batcher, Decisions, run_pass
from cloud_verifier.engine.caches import Caches, Scope
from cloud_verifier.engine.costs import PassCosts
from cloud_verifier.engine.hints.memory import HintMemory
from cloud_verifier.engine.masks import MaskedTree, MaskJob
from cloud_verifier.engine.request import Request
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.mask_pool import MaskPool
from cloud_verifier.serving.metrics import Metrics
from sqs_core.errors import ModelError
from sqs_core.wire import messages as m
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info

_log = logging.getLogger(__name__)

_Failures = dict[Request, ProtocolError]

# A pass waits for the masks of quick grammars for up to this share of its own time, or this long if that is more.
_MASK_WAIT_SHARE = 0.15
_MASK_WAIT_S = 0.003


class Scheduler:
    """The public methods belong to the event loop. One lock guards the engine, and is never held while the model runs.

    A worker goes from one pass to the next by itself, and replies leave only once that has started. So the model waits
    for no socket, and for no other thread to wake.
    """

    def __init__(
        self, backend: Backend, measured: Mapping[int, float], limits: Limits, metrics: Metrics, keys: int
    ) -> None:
        """`measured` is from `calibrate`, and `keys` is how many API keys there are."""
        self._backend = backend
        self._metrics = metrics
        self._lock = threading.Condition()
        self._stopped = False
        self._released = SimpleQueue[object]()  # Caches that wait for a worker to hand them back.
        caches = partial(Caches, backend, limits.cache_bytes, limits.kept_caches, self._released.put)
        self._batchers = [Batcher(backend, PassCosts(measured), caches(rank)) for rank in range(backend.ranks)]
        self._hint_memory = HintMemory(limits.hint_memory_bytes, keys)
        self._active: dict[Request, tuple[Batcher, asyncio.Event]] = {}
        self._mask_pool = MaskPool(backend.tokenizer_json, backend.info.vocabulary, limits.grammar_s)
        self._mask_seconds: dict[Request, float] = {}  # What each one's latest job took.
        metrics.watch(self._batchers)

    def admit(self, opening: m.Open, info: Info, owner: int, changed: asyncio.Event) -> Request:
        """Start a request. `changed` is set whenever it has unsent messages."""
        with self._lock:
            for old in self._active:
                if (old.owner, old.opening.request_id) == (owner, opening.request_id):
                    replaced = ProtocolError(Code.REPLACED, "the request was resumed on another connection")
                    self.fail(old, replaced, park=True)
                    break
            batcher = self._choose_rank(opening, owner)
            request = Request(opening, info, owner, self._hint_memory)
            batcher.add(request)
            rows = min(len(batcher.requests), self._backend.max_requests)
            seconds = batcher.costs.seconds(rows), batcher.costs.row_seconds(rows)
            request.unsent.append(m.Ready(request.mode, *(min(int(1e6 * value), 2**32 - 1) for value in seconds)))
            self._active[request] = batcher, changed
            self._lock.notify_all()
        changed.set()
        return request

    def is_active(self, request: Request) -> bool:
        return request in self._active

    def receive(self, request: Request, frame: bytes, now: float) -> None:
        message = request.codec.decode(frame)
        with self._lock:
            if isinstance(message, m.Cancel):
                self.fail(request, ProtocolError(Code.CANCELLED, "the request was cancelled"), park=True)
            elif self.is_active(request):
                request.take(message, now)
                self._lock.notify_all()

    def wake(self) -> None:
        with self._lock:
            self._lock.notify_all()

    def fail(self, request: Request, error: ProtocolError, *, park: bool = False) -> None:
        with self._lock:
            if request in self._active:
                request.unsent.append(failure_message(error))
                self._active[request][1].set()
                self.end(request, park=park)

    def fail_all(self, error: ProtocolError) -> None:
        for request in list(self._active):
            self.fail(request, error)

    def end(self, request: Request, *, park: bool = False) -> None:
        with self._lock:
            if request in self._active:
                self._active.pop(request)[0].remove(request, park=park)
                if request.opening.grammar:
                    self._mask_pool.forget(request.number)
                    self._mask_seconds.pop(request, None)
                self._lock.notify_all()

    async def run(self, workers: Executor) -> None:
        """Return only by raising, when no pass can be run any more. `workers` has a thread for each rank and stage."""
        batchers = self._batchers * self._backend.stages
        loop = asyncio.get_running_loop()
        try:
            await asyncio.gather(*(loop.run_in_executor(workers, self._work, batcher, loop) for batcher in batchers))
        finally:
            self._stopped = True
            self._mask_pool.close()
            self.wake()

    def _choose_rank(self, opening: m.Open, owner: int) -> Batcher:
        """The rank of least cost: each request on it counts as a chunk of prefill, less the tokens it has cached."""
        if len(self._batchers) == 1:
            return self._batchers[0]

        def cost(batcher: Batcher) -> int:
            _, saved = batcher.caches.match(Scope(owner, opening.scope), opening.tokens, opening.repeatable)
            return len(batcher.requests) * self._backend.chunk - saved

        return min(self._batchers, key=cost)

    def _work(self, batcher: Batcher, loop: asyncio.AbstractEventLoop) -> None:
        to_notify: list[asyncio.Event] = []

        def notify() -> None:
            if to_notify:
                loop.call_soon_threadsafe(_set_all, to_notify.copy())
                to_notify.clear()

        def while_the_model_runs() -> None:
            notify()
            with self._lock:
                batcher.learn()

        while not self._stopped:
            with self._lock:
                if jobs := batcher.mask_jobs():
                    self._get_masks(batcher, jobs, loop)
                batch = batcher.next_batch(time.monotonic())
                if not (batch or jobs or to_notify) and self._released.empty() and not self._stopped:
                    # A request may be waiting for memory, which an idle one gives up after a timeout.
                    self._lock.wait(1)
            with suppress(Empty):
                while not self._released.empty():
                    notify()
                    self._backend.release(self._released.get_nowait())
            if not batch:
                notify()
                continue
            started = time.perf_counter()
            decisions, failures = self._execute(batch, while_the_model_runs)
            seconds = time.perf_counter() - started
            self._metrics.pass_seconds.observe(seconds)
            with self._lock:
                batcher.commit(batch, decisions, seconds, time.monotonic())
                to_notify += self._end_finished(batcher, batch, failures)
                self._lock.notify_all()  # Another stage may be waiting for these requests.

    def _get_masks(
        self, batcher: Batcher, jobs: list[tuple[Request, MaskJob]], loop: asyncio.AbstractEventLoop
    ) -> None:
        """Wait briefly for all but the grammars that were slow last time. Masks that are late serve a later pass."""
        wait_s = max(_MASK_WAIT_S, _MASK_WAIT_SHARE * batcher.costs.seconds(1))
        awaited = set[Request]()

        def done(request: Request, result: MaskedTree | ProtocolError, seconds: float) -> None:
            with self._lock:
                awaited.discard(request)
                if isinstance(result, ProtocolError):
                    loop.call_soon_threadsafe(self.fail, request, result)
                elif self.is_active(request):
                    request.take_masks(result)
                    self._mask_seconds[request] = seconds
                self._lock.notify_all()

        for request, job in jobs:
            if self._mask_seconds.get(request, 0) < wait_s:
                awaited.add(request)
            known = request in self._mask_seconds
            self._mask_pool.submit(job, partial(done, request), quick=known and request in awaited)
        self._lock.wait_for(lambda: not awaited, wait_s)

    def _execute(self, batch: Batch, started: Callable[[], None]) -> tuple[Decisions, _Failures]:
        try:
            return run_pass(self._backend, batch, started), {}
        except Exception as error:  # A pass may fail its own requests, but no others.
            started()
            if len(batch) == 1:
                if (failure := _failure(error)).code == Code.MODEL_FAILED and not isinstance(error, ModelError):
                    self._check_backend()
                return {}, dict.fromkeys(batch, failure)
            fields = {"requests": len(batch), "cause": type(error).__name__}
            _log.warning("a pass failed, so its requests run one by one", extra={"fields": fields})
        decisions: Decisions = {}
        failures: _Failures = {}
        for request, rows in batch.items():
            decided, failed = self._execute({request: rows}, started)
            decisions |= decided
            failures |= failed
        return decisions, failures

    def _check_backend(self) -> None:
        """Raise if the backend can run nothing any more, as after some CUDA errors. Only a restart fixes that."""
        cache = self._backend.open()
        with suppress(MemoryError):  # Requests may hold every page.
            self._backend.run([Rows(cache, [0], 0, [0], chain(1), [0])])
        self._backend.release(cache)

    def _end_finished(self, batcher: Batcher, batch: Batch, failures: _Failures) -> list[asyncio.Event]:
        """End the requests that failed or finished. Return the events of those with something to send."""
        for request, failure in failures.items():
            if failure.code in (Code.OVERLOADED, Code.UNAVAILABLE):  # Parked caches hold memory, or are lost.
                batcher.caches.drop_parked()
            request.unsent.append(failure_message(failure))
        to_notify = []
        for request in batch:
            if request.unsent and (entry := self._active.get(request)):
                to_notify.append(entry[1])
            if request.finish or request in failures:
                self.end(request, park=bool(request.finish))
        return to_notify


def failure_message(error: ProtocolError) -> m.Failure:
    return m.Failure(error.code, str(error), int(1000 * error.retry_after))


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()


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
