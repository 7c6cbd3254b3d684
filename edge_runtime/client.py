"""The Python API, blocking and asynchronous."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from edge_runtime import defaults
from edge_runtime.blocking import BlockingCall
from edge_runtime.draft import EdgeDraft
from edge_runtime.draft.worker import DraftSettings
from edge_runtime.drafting.timing import Timing
from edge_runtime.driver import Backlog, Driver
from edge_runtime.keywords import JsonMapping, Keywords
from edge_runtime.options import Options
from edge_runtime.results import Piece, Result, Stats
from edge_runtime.scope import replace_account_scope, scope_id
from edge_runtime.target import Target, TargetCache
from edge_runtime.text.prompt import Prompt, PromptTooLongError
from edge_runtime.text.schemas import check_piece
from edge_runtime.transport import Transport
from edge_runtime.transport.http import Http, TransientError
from sqs_core.errors import InputError, check_range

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


class AsyncClient:
    """A verifier and, if one is named, a draft. It takes any number of requests at once, all on one event loop."""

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
        check_range("patience", patience, 0.1, 86400)
        url = cloud or os.environ.get("SQS_CLOUD") or defaults.CLOUD
        draft = os.environ.get("SQS_DRAFT") if draft is None else draft
        timing = Timing()
        self._http = Http(url, api_key or os.environ.get("SQS_API_KEY"), ca_file, heartbeat_s=patience / 6)
        self._targets = TargetCache(self._http, patience)  # `serve` and `doctor` read it too.
        self._transport = Transport(self._http, timing, patience)
        self._draft = EdgeDraft(draft, DraftSettings(provider, threads, context, draft_cache_mb), timing, self._targets)
        self._requests: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """End every request, and let go of the draft."""
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
        self._draft.close()
        await self._transport.close()

    @_with_keywords
    async def generate(self, prompt: Prompt, **options: Any) -> Result:
        """Answer a prompt: a string, a list of chat messages, or a list of token ids."""
        result = [piece async for piece in self.stream(prompt, **options)][-1].result
        assert result is not None
        return result

    @_with_keywords
    async def chat(self, messages: Sequence[JsonMapping], **options: Any) -> Result:
        """Write the assistant's next turn. Both ends keep their caches from the turn before."""
        if isinstance(messages, str):
            raise InputError("chat takes a list of messages; for a string, use generate")
        return await self.generate(messages, **options)

    @_with_keywords
    def stream(self, prompt: Prompt, **options: Any) -> AsyncGenerator[Piece, None]:
        """Yield a piece for each token, and then one that holds the result. Closing the stream ends the request."""
        return self._stream(prompt, options)

    @_with_keywords
    async def room(self, prompt: Prompt, **options: Any) -> int:
        """How many tokens an answer to `prompt` could have. It is 0 or less if the prompt would be refused."""
        settings = _checked(options)
        target = await self._target(settings)
        try:
            return target.info.context_length - len(await asyncio.to_thread(target.encode, prompt, settings))
        except PromptTooLongError as error:
            return target.info.longest_prompt - error.length

    async def load_draft(self, /, **options: Any) -> None:
        """Choose, fetch and load the draft for such requests now. Hints otherwise start when that is done."""
        await self._draft.load(_checked(options), lambda: self.generate([0], max_tokens=1))

    async def forget(self, /, **options: Any) -> None:
        """Drop what both ends keep of such requests' texts. A `LinkError` means that the verifier was not told."""
        settings = Options.given(options)
        scope = await asyncio.to_thread(scope_id, settings.cache_scope)
        if not settings.cache_scope:  # No replica, and no verifier that misses the news, can serve the old one again.
            await asyncio.to_thread(replace_account_scope)
        self._draft.forget()  # First, so that it is done even if the verifier cannot be told.
        if settings.scheme.uses_cloud:
            await self._http.forget(scope)

    async def _target(self, options: Options) -> Target:
        """The model whose tokens such a request would be in."""
        worker = await self._draft.worker(options)
        if worker and not options.scheme.uses_cloud:
            return await worker.as_target()
        try:
            return await self._targets.get(refresh=not self._targets.confirmed)
        except TransientError:
            if not (worker and options.fallback):
                raise
            return await worker.as_target()

    async def _stream(
        self, prompt: Prompt, options: JsonMapping, request_id: int = 0, stats: Stats | None = None
    ) -> AsyncGenerator[Piece, None]:
        """The request runs as a task of its own, so a slow reader delays neither pings nor drafting.

        `request_id` is 128 random bits, for the verifier's log. Requests that run at once must differ in it.
        `stats` is filled in as the request goes, so that `serve` has the counts of one that does not finish.
        """
        backlog = Backlog()
        settings = _checked(options)
        driver = Driver(self._targets, self._transport, self._draft, prompt, settings, backlog, request_id, stats)
        request = asyncio.create_task(driver.run())
        request.add_done_callback(lambda _: backlog.put(None))
        request.add_done_callback(self._requests.discard)
        self._requests.add(request)
        try:
            while (piece := await backlog.get()) is not None and not request.cancelled():
                await check_piece(piece, settings)
                yield piece
            if request.cancelled():
                raise InputError("this client is closed")
            request.result()
        finally:
            request.cancel()
            await asyncio.gather(request, return_exceptions=True)


def _like(method: Callable[Concatenate[Any, P], T]) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    """Give a method the signature of `method`."""
    return wraps(method)


def _blocking(method: Callable[Concatenate[AsyncClient, P], Awaitable[T]]) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def wait(self: "Client", /, *arguments: P.args, **options: P.kwargs) -> T:
        return self._wait(lambda: method(self._client, *arguments, **options))

    return wait


class Client:
    """`AsyncClient` for code that does not await. Its event loop has its own thread, so it works in a notebook too."""

    @_like(AsyncClient.__init__)
    def __init__(self, *arguments: Any, **settings: Any) -> None:
        self._client = AsyncClient(*arguments, **settings)
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(target=_run_loop, args=[self._loop], name="sqs-edge", daemon=True)
        thread.start()
        self._close = weakref.finalize(self, _shut_down, self._client, self._loop, thread)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    generate = _blocking(AsyncClient.generate)
    chat = _blocking(AsyncClient.chat)
    room = _blocking(AsyncClient.room)
    load_draft = _blocking(AsyncClient.load_draft)
    forget = _blocking(AsyncClient.forget)

    @_with_keywords
    def stream(self, prompt: Prompt, **options: Any) -> Generator[Piece, None, None]:
        pieces = self._client.stream(prompt, **options)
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


def _checked(given: JsonMapping) -> Options:
    """A sparsifier is made now, so that one which cannot be loaded fails before anything is sent."""
    options = Options.given(given)
    return replace(options, sparsifier=options.chosen_sparsifier()) if options.scheme.drafter == "rounds" else options


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()


def _shut_down(client: AsyncClient, loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    async def stop() -> None:
        try:
            await client.close()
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
