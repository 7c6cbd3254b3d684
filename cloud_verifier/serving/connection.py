"""Carries one request over one WebSocket."""

import asyncio
import logging
import time
from contextlib import suppress

from aiohttp import WSCloseCode, WSMsgType, web

from cloud_verifier.engine.request import Request, read_open
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.metrics import Metrics
from cloud_verifier.serving.scheduler import Scheduler, failure_message
from cloud_verifier.serving.throttle import Throttle
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec, type_of
from sqs_core.wire.errors import Code, ProtocolError, malformed
from sqs_core.wire.info import Info

_log = logging.getLogger(__name__)


def _refusal(error: ProtocolError) -> bytes:
    return Codec(2).encode(failure_message(error))


class Socket(web.WebSocketResponse):
    """aiohttp drops an oversized frame by closing at once. This gets the coded error out first."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(compress=False, heartbeat=limits.heartbeat_s, max_msg_size=m.MAX_FRAME + 1, timeout=2)

    async def close(self, *, code: int = WSCloseCode.OK, message: bytes = b"", drain: bool = True) -> bool:
        if code == WSCloseCode.MESSAGE_TOO_BIG and not self.closed:
            with suppress(ConnectionError):
                await self.send_bytes(_refusal(ProtocolError(Code.TOO_LARGE, f"a frame is over {m.MAX_FRAME} bytes")))
        return await super().close(code=code, message=message, drain=False)


class Connection:
    def __init__(
        self, socket: Socket, owner: int, scheduler: Scheduler, limits: Limits, metrics: Metrics, throttle: Throttle
    ) -> None:
        self._socket = socket
        self._owner = owner
        self._scheduler = scheduler
        self._limits = limits
        self._metrics = metrics
        self._throttle = throttle
        self._outcome = "disconnected"

    async def serve(self, info: Info) -> None:
        started = time.monotonic()
        request = None
        try:
            if (frame := await self._first_frame()) is not None:
                async with self._throttle.turn(self._owner):
                    request, news = self._scheduler.admit(read_open(frame, info), info, self._owner)
                await self._carry(request, news)
        except ProtocolError as error:
            self._outcome = Code(error.code).name.lower()
            with suppress(ConnectionError):
                await self._send(_refusal(error))
        finally:  # This task is cancelled if the edge hangs up.
            self._record(request, time.monotonic() - started)
        await self._socket.close()

    def _record(self, request: Request | None, seconds: float) -> None:
        self._metrics.requests.labels(self._outcome).inc()
        self._metrics.request_seconds.observe(seconds)
        fields: dict[str, object] = {"outcome": self._outcome, "key": self._owner, "seconds": round(seconds, 3)}
        if request:
            opening = request.opening
            fields |= {"request": f"{opening.request_id:032x}", "mode": request.mode.name.lower()}
            fields |= {"prompt_tokens": opening.prompt_length, "tokens": len(request.tokens) - len(opening.tokens)}
        _log.info("request", extra={"fields": fields})

    async def _first_frame(self) -> bytes | None:
        try:
            return await asyncio.wait_for(self._frame(), self._limits.open_s)
        except asyncio.TimeoutError:
            raise ProtocolError(Code.IDLE, f"no Open came within {self._limits.open_s:g} s", retry_after=0.1) from None

    async def _frame(self) -> bytes | None:
        """None once the edge has gone."""
        message = await self._socket.receive()
        if message.type == WSMsgType.TEXT:
            raise malformed("frames must be binary")
        if message.type != WSMsgType.BINARY:
            return None
        self._metrics.uplink_bytes.inc(len(message.data))
        return bytes(message.data)

    async def _carry(self, request: Request, news: asyncio.Event) -> None:
        # aiohttp answers pings only while something reads, so reading goes on through the longest pass.
        reader, writer = asyncio.create_task(self._read(request)), asyncio.create_task(self._write(request, news))
        try:
            done, _ = await asyncio.wait([reader, writer], return_when=asyncio.FIRST_COMPLETED)
            with suppress(ConnectionError):
                done.pop().result()
        finally:
            # An edge that said goodbye may be back with its next turn. One that vanished frees its cache.
            self._scheduler.end(request, park=self._socket.close_code == WSCloseCode.OK)
            reader.cancel()
            writer.cancel()
            await asyncio.gather(reader, writer, return_exceptions=True)

    async def _read(self, request: Request) -> None:
        rate = self._limits.hint_frames_per_s
        paid_until = 0.0  # A leaky bucket: each frame of hints is charged 1/rate seconds.
        while True:
            try:
                if (frame := await self._frame()) is None:
                    return
                now = time.monotonic()
                if type_of(frame) is m.Hints and (paid_until := max(paid_until, now) + 1 / rate) > now + 1:
                    raise ProtocolError(Code.TOO_FAST, f"more than {rate} frames of hints a second", retry_after=1)
                async with self._throttle.turn(self._owner):
                    self._scheduler.receive(request, frame, now)
            except ProtocolError as error:
                self._scheduler.fail(request, error)
            await asyncio.sleep(0)  # A flood of buffered frames must not hold the loop.

    async def _write(self, request: Request, news: asyncio.Event) -> None:
        opened: float | None = time.monotonic()
        while self._scheduler.is_active(request) or request.unsent:  # Up to Python 3.11, wait_for can lose a cancel.
            try:
                await asyncio.wait_for(news.wait(), self._limits.idle_s)
            except asyncio.TimeoutError:
                if not request.wants_pass:
                    idle = ProtocolError(Code.IDLE, f"no round came for {self._limits.idle_s:g} s", retry_after=0.1)
                    self._scheduler.fail(request, idle)
            news.clear()
            while request.unsent:
                message = request.unsent.popleft()
                await self._send(request.codec.encode(message))
                self._scheduler.wake()
                if isinstance(message, m.Failure):
                    self._outcome = Code(message.code).name.lower()
                    return
                if not isinstance(message, m.Ready):
                    if opened is not None:
                        self._metrics.first_token_seconds.observe(time.monotonic() - opened)
                        opened = None
                    if message.finish:
                        self._outcome = message.finish.name.lower()
                        return

    async def _send(self, frame: bytes) -> None:
        # An edge that stops reading stops answering pings too, so the heartbeat bounds this wait.
        await self._socket.send_bytes(frame)
        self._metrics.downlink_bytes.inc(len(frame))
