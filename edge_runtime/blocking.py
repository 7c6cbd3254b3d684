"""The synchronous Python API. Its event loop has a thread of its own, so it works where another loop is running."""

import asyncio
import threading
import weakref
from collections.abc import Coroutine, Generator, Sequence
from concurrent.futures import CancelledError, wait
from pathlib import Path
from typing import Any, TypeVar

from edge_runtime import defaults
from edge_runtime.client import AsyncClient
from edge_runtime.results import Piece, Result
from edge_runtime.text.prompt import Message, Prompt
from sqs_core.errors import InputError

T = TypeVar("T")


class Client:
    """`AsyncClient` for code that does not await. It takes the same arguments."""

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
    ) -> None:
        self._client = AsyncClient(
            draft,
            cloud,
            api_key=api_key,
            ca_file=ca_file,
            provider=provider,
            threads=threads,
            context=context,
            patience=patience,
        )
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=_serve, args=[self._loop], name="sqs-edge", daemon=True)
        self._thread.start()
        self._close = weakref.finalize(self, _shut_down, self._client, self._loop, self._thread)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answer a prompt: a string, a list of chat messages, or a list of token ids."""
        return self._wait(self._client.generate(prompt, **options))

    def chat(self, messages: Sequence[Message], **options: Any) -> Result:
        """Write the assistant's next turn. Both ends keep their caches from the turn before."""
        return self._wait(self._client.chat(messages, **options))

    def stream(self, prompt: Prompt, **options: Any) -> Generator[Piece, None, None]:
        """Yield a piece for each token, and then one that holds the result. Closing the stream ends the request."""
        pieces, turn = self._client.stream(prompt, **options), asyncio.Lock()
        reader = threading.current_thread()

        async def advance() -> Piece | None:
            async with turn:
                return await anext(pieces, None)

        async def close() -> None:
            async with turn:  # After Ctrl-C, the cancelled `advance` has to unwind first.
                await pieces.aclose()

        try:
            while (piece := self._wait(advance())) is not None:
                yield piece
        finally:
            if self._close.alive:
                closing = asyncio.run_coroutine_threadsafe(close(), self._loop)
                if threading.current_thread() is reader:  # The collector may get here on a thread that closing needs.
                    closing.result()

    def room(self, prompt: Prompt, **options: Any) -> int:
        """How many tokens an answer to `prompt` could have. It is 0 or less if the prompt would be refused."""
        return self._wait(self._client.room(prompt, **options))

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        if not self._close.alive:
            work.close()
            raise InputError("this client is closed")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            while not wait([future], 0.2).done:  # On Windows, Ctrl-C cannot break an endless wait.
                pass
            return future.result()
        except CancelledError:
            raise InputError("this client is closed") from None
        finally:
            future.cancel()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _shut_down(client: AsyncClient, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def stop() -> None:
        try:
            others = asyncio.all_tasks() - {asyncio.current_task()} - client._cloud.goodbyes
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
            await client.close()
        finally:
            loop.stop()

    asyncio.run_coroutine_threadsafe(stop(), loop)
    if threading.current_thread() is not thread:  # The collector may run this on any thread.
        thread.join(5)
