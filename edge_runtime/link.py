"""One WebSocket to the verifier. It notices a stall, and measures the path as it goes."""

import asyncio
import time
from contextlib import suppress

from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType

from edge_runtime.cloud import TransientError
from edge_runtime.drafting.timing import Timing
from sqs_core.wire.errors import malformed

_SLOWEST_UPLINK = 500  # Bytes a second. A ping queues behind a long Open, and must be given time to.


class Link:
    def __init__(self, socket: ClientWebSocketResponse, timing: Timing, heartbeat_s: float) -> None:
        self._socket, self._timing, self._heartbeat_s = socket, timing, heartbeat_s
        self._opened_at, self._open_size = 0.0, 0
        self._answer_s: float | None = None  # How long Open took to be answered.
        self._probed_at: float | None = None
        self._unanswered = 0  # Bytes sent since the verifier was last heard.

    async def open(self, frame: bytes) -> None:
        self._opened_at, self._open_size = time.monotonic(), len(frame)
        await self.send(frame)

    async def send(self, frame: bytes) -> None:
        self._unanswered += len(frame)
        with suppress(ClientError, OSError):  # `receive` reports the break, after any last words of the verifier.
            await self._socket.send_bytes(frame)

    async def receive(self) -> bytes:
        silent = False
        while True:
            try:
                allowance = self._heartbeat_s + silent * self._unanswered / _SLOWEST_UPLINK
                message = await self._socket.receive(timeout=allowance)
            except asyncio.TimeoutError:
                if silent:
                    raise TransientError("the link to the verifier stalled") from None
                silent = True
                await self._control(WSMsgType.PING, b"")
                continue
            silent, self._unanswered = False, 0
            if message.type == WSMsgType.BINARY:
                if self._answer_s is None:
                    await self._probe()
                return bytes(message.data)
            if message.type == WSMsgType.PING:
                await self._control(WSMsgType.PONG, message.data)
            elif message.type == WSMsgType.PONG:
                self._measure()
            elif message.type == WSMsgType.TEXT:
                raise malformed("frames must be binary")
            else:
                raise TransientError("the connection to the verifier broke")

    async def close(self) -> None:
        with suppress(ClientError, OSError, asyncio.TimeoutError):
            await asyncio.wait_for(self._socket.close(), 2)

    async def _probe(self) -> None:
        """Open's answer took a round trip and Open's time on the uplink. A ping, sent now, takes only the first."""
        self._probed_at = time.monotonic()
        self._answer_s = self._probed_at - self._opened_at
        await self._control(WSMsgType.PING, b"")

    def _measure(self) -> None:
        if self._probed_at is not None and self._answer_s is not None:
            self._timing.round_trip, self._probed_at = time.monotonic() - self._probed_at, None
            self._timing.byte = max(0.0, self._answer_s - self._timing.round_trip) / self._open_size

    async def _control(self, kind: WSMsgType, data: bytes) -> None:
        with suppress(ClientError, OSError):
            await self._socket.send_frame(data, kind)
