"""Lets a thread that Ctrl-C may interrupt wait for a coroutine on another thread's event loop.

`asyncio.run_coroutine_threadsafe` and anyio's `BlockingPortal` will not do. Both wait on a `concurrent.futures.Future`,
which takes a lock in Python code. An interrupt there leaves the lock held, which stops the loop for good.
`SimpleQueue` is written in C, and has no such moment.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Generic, TypeVar

T = TypeVar("T")

_POLL_S = 0.2  # On Windows, Ctrl-C cannot break an endless wait.


class BlockingCall(Generic[T]):
    """The coroutine and its task live and die on the loop's thread, as their finalizers would swallow an interrupt."""

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> None:
        self._loop = loop
        self._task: asyncio.Task[T] | None = None
        self._outcome = SimpleQueue[tuple[T] | BaseException]()
        loop.call_soon_threadsafe(self._start, work)

    def result(self) -> T:
        """It raises `asyncio.CancelledError` if the work was cancelled, or if the loop closed before it could end."""
        while not (self._loop.is_closed() and self._outcome.empty()):
            try:
                outcome = self._outcome.get(timeout=_POLL_S)
            except Empty:
                continue
            if isinstance(outcome, BaseException):
                raise outcome
            return outcome[0]
        raise asyncio.CancelledError

    def cancel(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())

    def _start(self, work: Callable[[], Awaitable[T]]) -> None:
        async def run() -> T:  # So that an error in calling `work` reaches the caller too.
            return await work()

        self._task = self._loop.create_task(run())
        self._task.add_done_callback(self._end)

    def _end(self, task: asyncio.Task[T]) -> None:
        self._task = None
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        self._outcome.put((task.result(),) if error is None else error)
