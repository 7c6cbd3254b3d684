"""A TCP proxy on loopback that behaves like a slower, less reliable link."""

import asyncio
import random
import time
from contextlib import suppress
from dataclasses import dataclass

from sqs_bench.links import Profile

HEADER_BYTES = 52  # IPv4, and TCP with timestamps.
_SEGMENT_BYTES = 1448
_BUFFER_S = 0.5  # The bottleneck holds this much. Beyond it, the sender is held back.


@dataclass
class Direction:
    """One way of the link. Every connection shares it."""

    free_at: float = 0.0
    bytes: int = 0  # Headers included.


class Emulator:
    """`profile` may be changed between connections. Bare acknowledgements and slow start are not modelled."""

    def __init__(self, host: str, port: int, profile: Profile, seed: int = 0) -> None:
        self.profile, self.port = profile, 0
        self.up, self.down = Direction(), Direction()
        self._upstream = host, port
        self._random = random.Random(seed)
        self._stalled_until = 0.0
        self._connections: set[asyncio.Task[None]] = set()
        self._chores: list[asyncio.Task[None]] = []

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    async def start(self, port: int = 0) -> None:
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", port, backlog=1024)
        self.port = self._server.sockets[0].getsockname()[1]
        self._chores = [asyncio.create_task(self._stalls()), asyncio.create_task(self._cuts())]

    async def close(self) -> None:
        self._server.close()
        for task in (tasks := [*self._chores, *self._connections]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def stall(self, seconds: float) -> None:
        """Deliver nothing for a while. Nothing is lost."""
        self._stalled_until = time.monotonic() + seconds

    def cut(self) -> None:
        """Break every connection, and lose what was on its way."""
        for task in self._connections:
            task.cancel()

    async def _stalls(self) -> None:
        while self.profile.stall_every_s:
            await asyncio.sleep(self._random.expovariate(1 / self.profile.stall_every_s))
            self.stall(self.profile.stall_s)

    async def _cuts(self) -> None:
        while self.profile.cut_every_s:
            await asyncio.sleep(self._random.expovariate(1 / self.profile.cut_every_s))
            self.cut()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._connect(reader, writer))
        self._connections.add(task)
        task.add_done_callback(self._connections.discard)
        task.add_done_callback(lambda _: writer.transport.abort() if task.cancelled() else writer.close())

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await asyncio.sleep(self.profile.rtt_ms / 1000)  # TCP's handshake.
        self.up.bytes += 2 * HEADER_BYTES
        self.down.bytes += HEADER_BYTES
        try:
            far_reader, far_writer = await asyncio.open_connection(*self._upstream)
        except OSError:
            return
        try:
            await asyncio.gather(self._carry(reader, far_writer, self.up), self._carry(far_reader, writer, self.down))
        finally:
            far_writer.close()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, way: Direction) -> None:
        flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(16384)  # An empty segment ends the stream.
        launcher = asyncio.create_task(self._launch(reader, flight, way))
        try:
            with suppress(OSError):
                while True:
                    due, segment = await flight.get()
                    while (wait := max(due, self._stalled_until) - time.monotonic()) > 0:
                        await asyncio.sleep(wait)
                    if not segment:
                        return writer.write_eof()
                    writer.write(segment)
                    await writer.drain()
        finally:
            launcher.cancel()

    async def _launch(
        self, reader: asyncio.StreamReader, flight: asyncio.Queue[tuple[float, bytes]], way: Direction
    ) -> None:
        while True:
            try:
                segment = await reader.read(_SEGMENT_BYTES)
            except OSError:
                segment = b""
            profile, now, size = self.profile, time.monotonic(), len(segment) + HEADER_BYTES
            way.bytes += size
            rate = profile.up_kbit if way is self.up else profile.down_kbit
            way.free_at = max(way.free_at, now, self._stalled_until) + size * 8 / (1000 * rate)
            delay_ms = max(0.0, profile.rtt_ms / 2 + self._random.uniform(-profile.jitter_ms, profile.jitter_ms))
            await flight.put((way.free_at + delay_ms / 1000, segment))
            if not segment:
                return
            if way.free_at - now > _BUFFER_S:
                await asyncio.sleep(way.free_at - now - _BUFFER_S)
