"""Carries a conversation over a WebSocket."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress

from aiohttp import WSCloseCode, WSMsgType, web

from cloud_verifier.serving.conversation import Conversation
from cloud_verifier.serving.limits import Limits
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec
from sqs_core.wire.errors import Code, ProtocolError, malformed

_SHARE = 0.5  # Of the loop's time.
_BURST_S = 0.2
_EARLY_S = 0.05  # A timer may fire before its time by the clock's resolution, which is less than this.


class Throttle:
    """Keeps any one key's frames from taking over the event loop, where they are decoded."""

    def __init__(self) -> None:
        self._paid_until = defaultdict[int, float](float)

    async def admit(self, owner: int) -> None:
        """Wait until the key is within its share of time. Nothing may be awaited between this and `charge`."""
        while (debt := self._paid_until[owner] - time.monotonic() - _BURST_S) > 0:
            await asyncio.sleep(debt)

    def charge(self, owner: int, seconds: float) -> None:
        self._paid_until[owner] = max(self._paid_until[owner], time.monotonic() - seconds) + seconds / _SHARE


class EdgeSocket(web.WebSocketResponse):
    """aiohttp drops an oversized frame by closing at once. This sends the protocol's error first."""

    def __init__(self, limits: Limits) -> None:
        super().__init__(
            compress=False,
            heartbeat=limits.heartbeat_s,
            max_msg_size=m.MAX_FRAME + 1,
            timeout=2,
            protocols=[m.SUBPROTOCOL],
        )

    async def close(self, *, code: int = WSCloseCode.OK, message: bytes = b"", drain: bool = True) -> bool:
        if code == WSCloseCode.MESSAGE_TOO_BIG and not self.closed:
            error = ProtocolError(Code.TOO_LARGE, f"a frame is over {m.MAX_FRAME} bytes")
            with suppress(ConnectionError):
                await self.send_bytes(Codec(2).encode(m.Failure.of(error)))
        return await super().close(code=code, message=message, drain=False)


async def serve_socket(conversation: Conversation, socket: EdgeSocket, throttle: Throttle) -> None:
    """Return when either end closes the socket. This is cancelled if the connection breaks."""
    # aiohttp answers pings only while something reads, so reading never waits for a pass or for the writer.
    tasks = [
        asyncio.create_task(_read(conversation, socket, throttle)),
        asyncio.create_task(_write(conversation, socket)),
    ]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        with suppress(ConnectionError):
            done.pop().result()
    finally:
        # After a clean close the cache is kept for the chat's next turn. After a broken one it is freed.
        conversation.disconnect(time.monotonic(), park=socket.close_code == WSCloseCode.OK)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    await socket.close()


async def _read(conversation: Conversation, socket: EdgeSocket, throttle: Throttle) -> None:
    while (message := await socket.receive()).type in (WSMsgType.BINARY, WSMsgType.TEXT):
        now = time.monotonic()
        await throttle.admit(conversation.owner)
        started = time.thread_time()  # A wait for the engine's lock is not the key's doing.
        if message.type == WSMsgType.TEXT:
            conversation.fail(malformed("frames must be binary"), now)
        else:
            conversation.receive(bytes(message.data), now)
        throttle.charge(conversation.owner, time.thread_time() - started)
        await asyncio.sleep(0)  # A flood of buffered frames must not hold the loop.


async def _write(conversation: Conversation, socket: EdgeSocket) -> None:
    loop = asyncio.get_running_loop()
    # A timer, since `wait_for` costs a task for each frame, and up to Python 3.11 can lose a cancel.
    timer = loop.call_later(0, conversation.changed.set)
    due = 0.0
    try:
        while True:
            conversation.changed.clear()
            conversation.expire(now := time.monotonic())
            while frame := conversation.next_frame(now):
                # An edge that stops reading stops answering pings too, so the heartbeat bounds this wait.
                await socket.send_bytes(frame)
                now = time.monotonic()
            if conversation.over:
                return
            if (
                not now + _EARLY_S < due <= conversation.deadline
            ):  # Each frame puts the deadline off, but not the timer.
                timer.cancel()
                due = conversation.deadline
                timer = loop.call_later(due - now, conversation.changed.set)
            await conversation.changed.wait()
    finally:
        timer.cancel()
