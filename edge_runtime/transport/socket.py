"""One WebSocket to the verifier. It notices a stall, and measures the path as it goes."""

import asyncio
from contextlib import suppress
from time import perf_counter

from aiohttp import ClientError, ClientWebSocketResponse, WSMsgType

from edge_runtime.drafting.timing import Timing
from edge_runtime.transport.http import TransientError
from sqs_core.errors import SqsError
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec, is_last, type_of
from sqs_core.wire.errors import malformed

_SLOWEST_UPLINK = 500  # Bytes a second. A ping queues behind a long Open, and must be given time to.
_CANCEL = Codec(2).encode(m.Cancel())


class Socket:
    """It carries one request after another."""

    def __init__(self, socket: ClientWebSocketResponse, timing: Timing) -> None:
        self.reusable = True
        self._socket = socket
        self._timing = timing
        self._inbox = asyncio.Queue[bytes | SqsError]()
        self._outbox = asyncio.Queue[tuple[WSMsgType, bytes] | None]()
        self._live = False  # Whether the current request's last frame has yet to come.
        self._cancelled = 0  # Earlier requests whose last frames have yet to come.
        self._unanswered = 0  # Bytes sent since the verifier was last heard.
        self._opened: tuple[float, int] | None = None  # When an unanswered Open left, and its size.
        self._probe: tuple[float, float, int] | None = None  # When a ping left; the Open's time and size.

    @property
    def has_frames(self) -> bool:
        return not self._inbox.empty()

    def send(self, frame: bytes) -> None:
        if type_of(frame) is m.Open:
            self._live = True
            self._opened = None if self._cancelled else (perf_counter(), len(frame))
        self._unanswered += len(frame)
        self._outbox.put_nowait((WSMsgType.BINARY, frame))

    async def receive(self) -> bytes:
        if isinstance(frame := await self._inbox.get(), SqsError):
            raise frame
        return frame

    def end_request(self) -> None:
        self._inbox = asyncio.Queue()
        if self._live and self.reusable:
            self._cancelled += 1
            self.send(_CANCEL)
        self._live = False

    def close(self) -> None:
        self.reusable = False
        self._outbox.put_nowait(None)

    async def run(self, heartbeat_s: float) -> None:
        """Serve the socket until it closes. Reading goes on between requests, to answer the verifier's pings."""
        reader = asyncio.create_task(self._read(heartbeat_s))
        try:
            with suppress(ClientError, OSError):  # The reader reports a break, after any last frame of the verifier.
                while item := await self._outbox.get():
                    await self._socket.send_frame(item[1], item[0])
            if not self.reusable and not self._live:
                reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)
            await self._socket.close()
        finally:
            reader.cancel()

    async def _read(self, heartbeat_s: float) -> None:
        try:
            while True:
                self._take(await self._next_frame(heartbeat_s))
        except SqsError as error:
            self._inbox.put_nowait(error)
            self.close()

    def _take(self, frame: bytes) -> None:
        if self._cancelled:
            self._cancelled -= is_last(frame)
        elif self._live:
            self._live = not is_last(frame)
            self._inbox.put_nowait(frame)
            if self._opened:  # Open took a round trip and its time on the uplink. A ping takes only the first.
                now = perf_counter()
                self._probe = now, now - self._opened[0], self._opened[1]
                self._opened = None
                self._outbox.put_nowait((WSMsgType.PING, b"probe"))

    async def _next_frame(self, heartbeat_s: float) -> bytes:
        pinged = False
        while True:
            try:
                message = await self._socket.receive(timeout=heartbeat_s + pinged * self._unanswered / _SLOWEST_UPLINK)
            except asyncio.TimeoutError:
                if pinged:
                    raise TransientError("the link to the verifier stalled") from None
                pinged = True
                self._outbox.put_nowait((WSMsgType.PING, b""))
                continue
            pinged = False
            self._unanswered = 0
            if message.type == WSMsgType.BINARY:
                return bytes(message.data)
            if message.type == WSMsgType.PING:
                self._outbox.put_nowait((WSMsgType.PONG, message.data))
            elif message.type == WSMsgType.TEXT:
                raise malformed("frames must be binary")
            elif message.type != WSMsgType.PONG:
                raise TransientError("the connection to the verifier broke")
            elif message.data and self._probe:
                self._timing.record_path(perf_counter() - self._probe[0], *self._probe[1:])
                self._probe = None
