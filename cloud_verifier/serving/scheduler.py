"""Runs the engines' plans back to back on worker threads, for as long as they have any."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial

from cloud_verifier.backends import Backend
from cloud_verifier.engine.caches import Scope
from cloud_verifier.engine.drafting import DraftStep
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.masks import MaskedTree, MaskJob
from cloud_verifier.engine.plan import Plan
from cloud_verifier.engine.request import Request
from cloud_verifier.serving.mask_pool import MaskPool
from cloud_verifier.serving.metrics import Metrics
from sqs_core.wire import messages as m
from sqs_core.wire.errors import Code, ProtocolError

# A pass waits for the masks of quick grammars for up to this share of its own time, or this long if that is more.
_MASK_WAIT_SHARE = 0.15
_MASK_WAIT_S = 0.003


class _DeviceTime:
    """A worker's `OnDevice`. It counts the device's waits, and gives the event loop work once the device has some."""

    def __init__(self, metrics: Metrics, follow_up: Callable[[list[asyncio.Event]], object]) -> None:
        self.news: list[asyncio.Event] = []  # Of the requests that have something to send.
        self.starts_pass = False
        self.idle_since = time.perf_counter()
        self._metrics = metrics
        self._follow_up = follow_up

    def announce(self) -> None:
        if self.news or self.starts_pass:
            news, self.news, self.starts_pass = self.news, [], False
            self._follow_up(news)

    def __call__(self) -> "_DeviceTime":
        return self

    def __enter__(self) -> None:
        self._metrics.host_seconds.inc(time.perf_counter() - self.idle_since)
        self.announce()

    def __exit__(self, *_: object) -> None:
        self.idle_since = time.perf_counter()


class Scheduler:
    """The public methods belong to the event loop. One lock guards the engines, and is never held while a plan runs.

    A worker goes from one pass to the next by itself, and replies leave only once that has started. So the model waits
    for no socket, and for no other thread to wake.
    """

    def __init__(self, backend: Backend, engines: Sequence[Engine], mask_pool: MaskPool, metrics: Metrics) -> None:
        """There is an engine for each of the backend's ranks."""
        self._backend = backend
        self._engines = engines
        self._mask_pool = mask_pool
        self._metrics = metrics
        self._lock = threading.Condition()
        self._stopped = False
        self._active: dict[Request, tuple[Engine, asyncio.Event]] = {}
        metrics.watch(engines)

    def admit(self, opening: m.Open, scope: Scope, changed: asyncio.Event) -> Request:
        """Start a request. `changed` is set whenever it has unsent messages."""
        with self._lock:
            for old in list(self._active):
                same_caller = (old.scope.key, old.opening.scope) == (scope.key, opening.scope)
                if same_caller and old.opening.request_id == opening.request_id:
                    self.end(old, ProtocolError(Code.REPLACED, "the request was resumed on another socket"), park=True)
            engine = self._choose_rank(opening, scope)
            request = engine.admit(opening, scope)
            self._active[request] = engine, changed
            self._lock.notify_all()
        changed.set()
        return request

    def receive(self, request: Request, frame: bytes, now: float) -> None:
        message = request.codec.decode(frame)
        with self._lock:
            if isinstance(message, m.Cancel):
                self.end(request, ProtocolError(Code.CANCELLED, "the request was cancelled"), park=True)
            elif request.active:
                request.take(message, now)
                self._lock.notify_all()

    def requests_of(self, key: int) -> int:
        with self._lock:
            return sum(request.scope.key == key for request in self._active)

    def wake(self) -> None:
        with self._lock:
            self._lock.notify_all()

    def end(self, request: Request, error: ProtocolError | None = None, *, park: bool = False) -> None:
        with self._lock:
            if request.active:
                engine, changed = self._active[request]
                engine.end(request, error, park=park)
                self._let_go(request)
                changed.set()
                self._lock.notify_all()

    def end_all(self, error: ProtocolError) -> None:
        for request in list(self._active):
            self.end(request, error)

    def forget(self, scope: Scope) -> None:
        with self._lock:
            for engine in self._engines:
                engine.forget(scope)
            self._lock.notify_all()

    async def run(self, workers: Executor) -> None:
        """Return only by raising, when no pass can be run any more. `workers` has a thread for each rank and stage."""
        engines = [*self._engines] * self._backend.stages
        loop = asyncio.get_running_loop()
        try:
            await asyncio.gather(*(loop.run_in_executor(workers, self._work, engine, loop) for engine in engines))
        finally:
            self._stopped = True
            self._mask_pool.close()
            self.wake()

    def _let_go(self, request: Request) -> None:
        if self._active.pop(request, None) and request.opening.grammar:
            self._mask_pool.forget(request.number)

    def _choose_rank(self, opening: m.Open, scope: Scope) -> Engine:
        """The rank of least cost: each request on it counts as a chunk of prefill, less the tokens it has cached."""
        if len(self._engines) == 1:
            return self._engines[0]

        def cost(engine: Engine) -> int:
            _, saved = engine.caches.match(scope, opening.tokens, opening.repeatable)
            return len(engine.requests) * self._backend.chunk - saved

        return min(self._engines, key=cost)

    def _work(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> None:
        device = _DeviceTime(self._metrics, lambda news: loop.call_soon_threadsafe(self._follow_up, engine, news))
        work: Plan | DraftStep | None = None
        seconds = 0.0
        while not self._stopped:
            with self._lock:  # Held from one plan's end to the next one's start, so that no frame comes between.
                if isinstance(work, DraftStep):
                    engine.commit_step(work, time.monotonic())
                elif work:
                    engine.commit(work, seconds, time.monotonic())
                    device.news += self._take_news(work)
                if work:
                    self._lock.notify_all()  # Another stage may be waiting for these requests.
                work = engine.plan_step(time.monotonic()) or self._plan_pass(engine, loop)
                if work is None:
                    device.announce()
                    if not self._stopped:
                        self._lock.wait(1)  # A request may be waiting for memory, which an idle one gives up in time.
                    device.idle_since = time.perf_counter()
                    continue
            device.starts_pass = isinstance(work, Plan)
            started = time.perf_counter()
            work.run(device)
            seconds = time.perf_counter() - started
            if work.batch:
                metrics = self._metrics
                (metrics.step_seconds if isinstance(work, DraftStep) else metrics.pass_seconds).observe(seconds)

    def _follow_up(self, engine: Engine, news: list[asyncio.Event]) -> None:
        """On the event loop, while the model runs. The replies that `news` wakes leave before the engine learns."""
        for event in news:
            event.set()
        asyncio.get_running_loop().call_soon(self._learn, engine)

    def _learn(self, engine: Engine) -> None:
        with self._lock:
            engine.learn()

    def _plan_pass(self, engine: Engine, loop: asyncio.AbstractEventLoop) -> Plan | None:
        """It gives None only if nothing has changed since the engine was asked, so that the caller may wait."""
        while True:
            if jobs := engine.mask_jobs():
                self._get_masks(engine, jobs, loop)
            if (plan := engine.plan(time.monotonic())) or not jobs:
                return plan

    def _take_news(self, plan: Plan) -> list[asyncio.Event]:
        """The events of a pass's requests that have something to send."""
        events = []
        for request in plan.batch:
            if request.unsent and (entry := self._active.get(request)):
                events.append(entry[1])
            if not request.active:
                self._let_go(request)
        return events

    def _get_masks(self, engine: Engine, jobs: list[tuple[Request, MaskJob]], loop: asyncio.AbstractEventLoop) -> None:
        """Wait briefly for all but the grammars that were slow last time. Masks that are late serve a later pass."""
        wait_s = max(_MASK_WAIT_S, _MASK_WAIT_SHARE * engine.costs.seconds(1))
        awaited = set[Request]()

        def done(request: Request, result: MaskedTree | ProtocolError, seconds: float) -> None:
            with self._lock:
                awaited.discard(request)
                if isinstance(result, ProtocolError):
                    loop.call_soon_threadsafe(self.end, request, result)
                else:
                    request.take_masks(result, seconds)
                self._lock.notify_all()

        for request, job in jobs:
            if (request.mask_seconds or 0) < wait_s:
                awaited.add(request)
            quick = request.mask_seconds is not None and request in awaited
            self._mask_pool.submit(job, partial(done, request), quick=quick)
        self._lock.wait_for(lambda: not awaited, wait_s)
