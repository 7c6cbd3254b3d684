"""The real engine on a virtual clock, in the order of the real scheduler."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from cloud_verifier.backends import Backend
from cloud_verifier.engine.caches import Scope
from cloud_verifier.engine.drafting import DraftStep
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.masks import Masker
from cloud_verifier.engine.plan import Plan
from cloud_verifier.engine.request import Request, read_open
from sqs_bench.pass_time import PassTime
from sqs_bench.simulation.clock import Clock
from sqs_core.grammar import Grammars


@dataclass
class Usage:
    """Where a verifier's time has gone."""

    passes: int = 0
    scored_rows: int = 0
    prefill_rows: int = 0
    pass_s: float = 0.0
    step_s: float = 0.0  # Of its draft.
    host_s: float = 0.0  # In which the device waited for the engine.


class _HostTime:
    """This thread's CPU time, times a factor. Other processes and the simulation's own garbage do not add to it."""

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self._seconds = 0.0

    @contextmanager
    def counting(self) -> Iterator[None]:
        collects = gc.isenabled()
        gc.disable()
        self._seconds -= time.thread_time()
        try:
            yield
        finally:
            self._seconds += time.thread_time()
            if collects:
                gc.enable()

    def take(self) -> float:
        seconds, self._seconds = self._seconds, 0.0
        return self._factor * seconds


class SimulatedVerifier:
    """The backend and the draft take no time of their own: a pass lasts `pass_time`, and a step `step_time`.

    The engine's measured time, times `host_factor`, comes on top. What it does while the device runs counts only if
    it takes longer than the device. Sockets cost nothing.
    """

    def __init__(
        self,
        clock: Clock,
        engine: Engine,
        backend: Backend,
        pass_time: PassTime,
        step_time: PassTime | None = None,
        host_factor: float = 0,
    ) -> None:
        self.info = backend.info
        self.usage = Usage()
        self._clock = clock
        self._engine = engine
        self._backend = backend
        self._pass_time = pass_time
        self._step_time = step_time
        self._waited = _HostTime(host_factor)
        self._overlapped = _HostTime(host_factor)
        self._host_factor = host_factor
        self._downlinks: dict[Request, Callable[[bytes], None]] = {}
        self._answered: list[Request] = []
        self._turns: Iterator[float] | None = None  # None while it is idle.

    def admit(self, frame: bytes, downlink: Callable[[bytes], None]) -> Request:
        with self._overlapped.counting():
            opening = read_open(frame, self.info)
            request = self._engine.admit(opening, Scope(0, opening.scope))
        self._downlinks[request] = downlink
        self._send(request)
        self._wake()
        return request

    def receive(self, request: Request, frame: bytes) -> None:
        if request.active:
            with self._overlapped.counting():
                request.take(request.codec.decode(frame), self._clock.now)
            self._wake()

    def _wake(self) -> None:
        if self._turns is None:
            self._turns = self._work()
            self._clock.after(0, self._resume)

    def _resume(self) -> None:
        assert self._turns is not None
        if (seconds := next(self._turns, None)) is None:
            self._turns = None
        else:
            self._clock.after(seconds, self._resume)

    def _work(self) -> Iterator[float]:
        """Yield each wait. As in the scheduler, replies leave once the device has its next work."""
        engine = self._engine
        clock = self._clock
        while True:
            with self._waited.counting():
                work = engine.plan_step(clock.now) or self._plan_pass()
            planning_s = self._waited.take()
            if work is None:
                self._reply()
                return
            running_s = self._run(work)
            device_s = self._device_seconds(work) if work.batch else 0.0
            self.usage.host_s += planning_s + running_s
            yield planning_s
            self._overlapped.take()
            self._reply()
            with self._overlapped.counting():
                engine.learn()
            yield device_s + running_s
            if (late_s := self._overlapped.take() - device_s) > 0:
                self.usage.host_s += late_s
                yield late_s
            with self._waited.counting():
                if isinstance(work, DraftStep):
                    engine.commit_step(work, clock.now)
                else:
                    engine.commit(work, device_s + running_s, clock.now)
                    self._answered += work.batch

    def _plan_pass(self) -> Plan | None:
        for request, job in self._engine.mask_jobs():
            request.take_masks(self._masker.run(job))
        return self._engine.plan(self._clock.now)

    def _run(self, work: Plan | DraftStep) -> float:
        """Return the host's seconds."""
        models = _HostTime(self._host_factor)
        with self._waited.counting():
            work.run(models.counting)
        return self._waited.take() - models.take()

    def _device_seconds(self, work: Plan | DraftStep) -> float:
        usage = self.usage
        if isinstance(work, DraftStep):
            assert self._step_time is not None
            cached = sum([len(rows.text) for rows in work.batch.values()])
            seconds = self._step_time.seconds(sum([scores.rows for scores in work.scores]), len(work.batch), cached)
            usage.step_s += seconds
            return seconds
        batch = work.batch.values()
        count = sum([len(rows.tokens) for rows in batch])
        scored = sum([rows.scored for rows in batch])
        seconds = self._pass_time.seconds(self._backend.padded(count), len(batch), sum([rows.start for rows in batch]))
        usage.passes += 1
        usage.scored_rows += scored
        usage.prefill_rows += count - scored
        usage.pass_s += seconds
        return seconds

    def _reply(self) -> None:
        for request in self._answered:
            self._send(request)
            if not request.active:
                del self._downlinks[request]
        self._answered.clear()

    def _send(self, request: Request) -> None:
        while request.unsent:
            with self._overlapped.counting():
                frame = request.codec.encode(request.unsent.popleft())
            self._downlinks[request](frame)

    @cached_property
    def grammars(self) -> Grammars:
        """For its edges."""
        return Grammars(self._backend.tokenizer_json, self.info.vocabulary)

    @cached_property
    def _masker(self) -> Masker:
        return Masker(self._backend.tokenizer_json, self.info.vocabulary)
