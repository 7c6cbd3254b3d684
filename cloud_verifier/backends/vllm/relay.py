"""The loop of the engine's process, which hands each pass to its rank. It needs no vLLM.

Its first frame is JSON: the `Facts`, or {"error"}. It then answers passes as they end, and stops when its input does.
"""

import asyncio
import json
import marshal
import os
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import suppress
from dataclasses import asdict
from typing import IO, Any, NamedTuple, Protocol

from cloud_verifier.backends.vllm.facts import Facts
from sqs_core.errors import SqsError

IDLE = b""  # In place of a message: run the model on nothing, for the sake of the other ranks.

_STOP_S = 10
_POLL_S = 0.5
_RANK_WAIT_S = 0.005


class Frame(NamedTuple):
    tag: int  # A reply has the tag of its pass.
    rank: int
    body: bytes


def write_frame(pipe: IO[bytes], frame: Frame) -> None:
    marshal.dump(tuple(frame), pipe)
    pipe.flush()


def read_frames(pipe: IO[bytes]) -> Iterator[Frame]:
    with suppress(EOFError):  # The pipe has ended. A frame that was cut short is dropped.
        while True:
            yield Frame(*marshal.load(pipe))


class RelayedEngine(Protocol):
    facts: Facts
    lockstep: bool  # The ranks share a model's experts, so none can run a pass unless all do.

    @property
    def alive(self) -> bool: ...

    async def run(self, rank: int, message: bytes) -> bytes:
        """Calls reach a rank in the order that they begin."""

    def close(self) -> None: ...


class Relay:
    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # vLLM logs to standard output.
        self._loop = asyncio.get_running_loop()
        self._engine: RelayedEngine | None = None
        self._stopped = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiting: list[deque[Frame]] = []  # For each rank in lockstep.
        self._arrived = asyncio.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    async def serve(self, load: Callable[[], Coroutine[Any, Any, RelayedEngine]]) -> None:
        try:
            self._engine = engine = await load()
        except SqsError as error:
            self._send_first_frame({"error": str(error)})
            return
        try:
            if engine.lockstep:
                self._waiting = [deque() for _ in range(engine.facts.ranks)]
                self._spawn(self._run_in_lockstep(engine))
            self._send_first_frame(asdict(engine.facts))
            while engine.alive and not self._stopped.is_set():  # An engine that dies while idle is noticed too.
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._stopped.wait(), _POLL_S)
        finally:
            self._output.close()  # The passes in flight fail now, and not after vLLM's shutdown.
            engine.close()

    def _send_first_frame(self, fields: dict[str, Any]) -> None:
        write_frame(self._output, Frame(0, 0, json.dumps(fields).encode()))

    def _listen(self) -> None:
        with os.fdopen(os.dup(0), "rb") as pipe, suppress(RuntimeError):  # The loop has closed.
            for frame in read_frames(pipe):
                self._loop.call_soon_threadsafe(self._accept, frame)
            self._loop.call_soon_threadsafe(self._stopped.set)
        time.sleep(_STOP_S if self._engine else 0)
        if sys.platform != "win32":
            os.killpg(0, 9)  # The verifier has gone, and neither a load nor a pass that hangs can be interrupted.

    def _accept(self, frame: Frame) -> None:
        assert self._engine
        if self._engine.lockstep:
            self._waiting[frame.rank].append(frame)
            self._arrived.set()
        else:
            self._spawn(self._run(self._engine, frame))

    async def _run(self, engine: RelayedEngine, frame: Frame) -> None:
        reply = await engine.run(frame.rank, frame.body)
        if frame.body != IDLE and not self._output.closed:
            write_frame(self._output, frame._replace(body=reply))

    async def _run_in_lockstep(self, engine: RelayedEngine) -> None:
        """Each step waits a moment for the ranks that were busy recently, or each would idle on every other step."""
        stages = asyncio.Semaphore(engine.facts.stages)
        recent_ranks = deque[int](maxlen=2 * engine.facts.ranks * engine.facts.stages)  # The rank of each pass.

        async def until(condition: Callable[[], bool]) -> None:
            while not condition():
                self._arrived.clear()
                await self._arrived.wait()

        async def step(frames: list[Frame]) -> None:
            await asyncio.gather(*[self._run(engine, frame) for frame in frames])
            stages.release()

        while True:
            await stages.acquire()
            await until(lambda: any(self._waiting))
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(until(lambda: all(self._waiting[rank] for rank in recent_ranks)), _RANK_WAIT_S)
            frames = [queue.popleft() if queue else Frame(0, rank, IDLE) for rank, queue in enumerate(self._waiting)]
            recent_ranks.extend(frame.rank for frame in frames if frame.body != IDLE)
            self._spawn(step(frames))

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        task = self._loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        """After a failure the workers may no longer agree on what the caches hold, so the engine stops."""
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            traceback.print_exception(error)
            self._stopped.set()
