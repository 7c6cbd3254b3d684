"""The Python API, blocking and asynchronous."""

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from edge_runtime import defaults
from edge_runtime.blocking import BlockingCall
from edge_runtime.keywords import Keywords
from edge_runtime.results import Piece, Result
from edge_runtime.runtime import Runtime
from edge_runtime.text.prompt import MessageMapping, Prompt
from sqs_core.errors import InputError

T = TypeVar("T")
Self = TypeVar("Self")
First = TypeVar("First")
P = ParamSpec("P")


def _keywords_of(
    _: Callable[P, object],
) -> "Callable[[Callable[Concatenate[Self, First, ...], T]], Callable[Concatenate[Self, First, P], T]]":
    """Show type checkers and editors a method's `**options` as the keywords of a class. It changes nothing else."""
    return lambda method: method


_with_keywords = _keywords_of(Keywords)


class _ClientBase:
    def __init__(
        self,
        draft: str | Path | None = None,
        cloud: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | Path | None = None,
        provider: str = "auto",
        threads: int | None = None,
        context: int | None = None,
        patience: float = defaults.PATIENCE_S,
        draft_cache_mb: float = defaults.DRAFT_CACHE_MB,
    ) -> None:
        settings = {"provider": provider, "threads": threads, "context": context, "draft_cache_mb": draft_cache_mb}
        self._runtime = Runtime(draft, cloud, api_key, ca_file, patience, **settings)
        self._start()

    def _start(self) -> None:
        """Set up whatever runs the event loop."""


class AsyncClient(_ClientBase):
    """A verifier and, if one is named, a draft. It takes any number of requests at once, all on one event loop."""

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End every request, and let go of the draft."""
        await self._runtime.aclose()

    @_with_keywords
    async def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answer a prompt: a string, a list of chat messages, or a list of token ids."""
        return await self._runtime.generate(prompt, **options)

    @_with_keywords
    async def chat(self, messages: Sequence[MessageMapping], **options: Any) -> Result:
        """Write the assistant's next turn. Both ends keep their caches from the turn before."""
        return await self._runtime.generate(_messages(messages), **options)

    @_with_keywords
    def stream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Piece, None]:
        """Yield a piece for each token, and then one that holds the result. Closing the stream ends the request."""
        return self._runtime.stream(prompt, **options)

    @_with_keywords
    async def room(self, prompt: Prompt, **options: Any) -> int:
        """How many tokens an answer to `prompt` could have. It is 0 or less if the prompt would be refused."""
        return await self._runtime.room(prompt, **options)

    async def load_draft(self, **options: Any) -> None:
        """Choose, fetch and load the draft for such requests now. Hints otherwise start when that is done."""
        await self._runtime.load_draft(**options)

    async def forget(self, **options: Any) -> None:
        """Drop what both ends keep of such requests' texts. A `LinkError` means that the verifier was not told."""
        await self._runtime.forget(**options)


class Client(_ClientBase):
    """`AsyncClient` for code that does not await. Its event loop has its own thread, so it works in a notebook too."""

    def _start(self) -> None:
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_run_loop, args=[self._loop], name="sqs-edge", daemon=True)
        thread.start()
        self._close = weakref.finalize(self, _shut_down, self._runtime, self._loop, thread)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    @_with_keywords
    def generate(self, prompt: Prompt, **options: Any) -> Result:
        return self._wait(lambda: self._runtime.generate(prompt, **options))

    @_with_keywords
    def chat(self, messages: Sequence[MessageMapping], **options: Any) -> Result:
        return self._wait(lambda: self._runtime.generate(_messages(messages), **options))

    @_with_keywords
    def room(self, prompt: Prompt, **options: Any) -> int:
        return self._wait(lambda: self._runtime.room(prompt, **options))

    def load_draft(self, **options: Any) -> None:
        self._wait(lambda: self._runtime.load_draft(**options))

    def forget(self, **options: Any) -> None:
        self._wait(lambda: self._runtime.forget(**options))

    @_with_keywords
    def stream(self, prompt: Prompt, **options: Any) -> Generator[Piece, None, None]:
        pieces = self._runtime.stream(prompt, **options)
        turn = asyncio.Lock()
        reader = threading.current_thread()

        async def advance() -> Piece | None:
            async with turn:
                return await anext(pieces, None)

        async def close() -> None:
            nonlocal pieces
            async with turn:  # After Ctrl-C, the cancelled `advance` has to unwind first.
                await pieces.aclose()
                del pieces  # On this thread, for the reason that `BlockingCall` gives.

        try:
            while (piece := self._wait(advance)) is not None:
                yield piece
        finally:
            if self._close.alive:
                closing = BlockingCall(self._loop, close)
                if threading.current_thread() is reader:  # The collector may get here on a thread that closing needs.
                    with suppress(asyncio.CancelledError):
                        closing.result()

    def _wait(self, work: Callable[[], Awaitable[T]]) -> T:
        if not self._close.alive:
            raise InputError("this client is closed")
        call = BlockingCall(self._loop, work)
        try:
            return call.result()
        except asyncio.CancelledError:
            raise InputError("this client is closed") from None
        except BaseException:
            call.cancel()
            raise


def _messages(messages: Sequence[MessageMapping]) -> Sequence[MessageMapping]:
    if isinstance(messages, str):
        raise InputError("chat takes a list of messages; for a string, use generate")
    return messages


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _shut_down(runtime: Runtime, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def stop() -> None:
        try:
            await runtime.aclose()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await loop.shutdown_asyncgens()
        finally:
            loop.stop()

    BlockingCall(loop, stop)
    if threading.current_thread() is not thread:  # The collector may run this on any thread.
        thread.join(5)
