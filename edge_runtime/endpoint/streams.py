"""Sends a reply's events to its caller, keeps a quiet stream alive, and drops a caller that stalls."""

import asyncio
import socket
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

from aiohttp import web

from edge_runtime.endpoint.monitoring import RequestRecord
from edge_runtime.endpoint.replies import Reply

_STALL_S = 60  # For a caller to send its body, or to make room for the next event.
_KEEP_ALIVE_S = 2.0
_SEND_BUFFER_BYTES = 2**15  # Left alone, the kernel takes megabytes from a stream that nobody reads.
_EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


@contextmanager
def deadline(request: web.Request, record: RequestRecord, fault: str) -> Iterator[None]:
    """Drop a caller that keeps its handler waiting. aiohttp then cancels the handler, as for one that hung up."""

    def drop() -> None:
        record.details["error"] = f"the caller {fault} in {_STALL_S} s"
        if request.transport:
            request.transport.abort()

    timer = asyncio.get_running_loop().call_later(_STALL_S, drop)
    try:
        yield
    finally:
        timer.cancel()


async def send_events(request: web.Request, reply: Reply[Any], events: AsyncGenerator[str, None]) -> web.StreamResponse:
    """The headers wait until the request is under way, so that a failure before that gets its status."""
    record = reply.record
    response = web.StreamResponse(headers=_EVENT_STREAM)
    if connection := request.get_extra_info("socket"):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    turn = asyncio.Lock()
    sent_at = monotonic()

    async def send(text: str) -> None:
        nonlocal sent_at
        async with turn:
            await response.prepare(request)
            with deadline(request, record, "read nothing"):
                await response.write(text.encode())
            sent_at = monotonic()

    async def keep_alive() -> None:
        with suppress(ConnectionError):
            while True:
                await asyncio.sleep(_KEEP_ALIVE_S)
                under_way = any(stats.downlink_bytes or stats.local_from is not None for stats in record.stats)
                if under_way and not turn.locked() and monotonic() - sent_at >= _KEEP_ALIVE_S / 2:
                    await send(reply.keep_alive())

    keeping = asyncio.create_task(keep_alive())
    try:
        try:
            async for text in events:
                await send(text)
        finally:
            keeping.cancel()
    except ConnectionError:
        record.hang_up()
    except Exception as error:
        if not response.prepared:
            raise
        with suppress(ConnectionError):
            await send(reply.fail(record.fail(error)))
    return response
