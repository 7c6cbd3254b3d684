"""Gets a request's tokens from the verifier, over as many connections as it takes."""

import asyncio
import time
from collections.abc import AsyncGenerator

from edge_runtime.cloud import Cloud, TransientError
from edge_runtime.drafting.timing import Timing
from edge_runtime.exchange import Exchange
from edge_runtime.link import Link
from edge_runtime.results import Origin, Stats
from edge_runtime.retry import Retry
from edge_runtime.speculation import Speculation
from sqs_core.wire import messages as m
from sqs_core.wire.errors import ProtocolError

Arrival = tuple[list[tuple[int, Origin]], float]  # The tokens of one pass, and when they came.


class Remote:
    """The request runs as a task of its own, so a slow consumer delays neither pings nor drafting."""

    def __init__(
        self, cloud: Cloud, opening: m.Open, speculation: Speculation | None, timing: Timing, stats: Stats
    ) -> None:
        self.mode = opening.mode
        self._cloud, self._speculation, self._timing, self._stats = cloud, speculation, timing, stats
        self._exchange = Exchange(opening, stats)
        self._arrivals: asyncio.Queue[Arrival | None] = asyncio.Queue()

    async def tokens(self, patience_s: float) -> AsyncGenerator[Arrival, None]:
        task = asyncio.create_task(self._run(patience_s))
        task.add_done_callback(lambda _: self._arrivals.put_nowait(None))
        try:
            while (arrival := await self._arrivals.get()) is not None:
                yield arrival
            task.result()
        finally:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
            if self._speculation:
                await self._speculation.finish()

    async def _run(self, patience_s: float) -> None:
        retry = Retry(patience_s)
        while True:
            try:
                link = Link(await self._cloud.connect(), self._timing, self._cloud.heartbeat_s)
                try:
                    return await self._converse(link, retry)
                finally:
                    self._cloud.hang_up(link.close())
            except (TransientError, ProtocolError) as error:
                if isinstance(error, ProtocolError) and not error.retry_after:
                    raise
                await retry.wait(error)
            self._stats.reconnects += 1
            if self._speculation:
                await self._speculation.reopen()

    async def _converse(self, link: Link, retry: Retry) -> None:
        await link.open(self._exchange.open())
        tasks = [asyncio.create_task(self._listen(link, retry))]
        if self._speculation:
            tasks.append(asyncio.create_task(self._speculation.run(link, self._exchange)))
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _listen(self, link: Link, retry: Retry) -> None:
        while not self._exchange.finish:
            message, arrival = self._exchange.receive(await link.receive())
            if self._speculation:
                self._speculation.tell(message, [token for token, _ in arrival])
            if isinstance(message, m.Ready):
                self.mode = message.mode
                retry.connected()
            else:
                retry.reset()
                self._arrivals.put_nowait((arrival, time.monotonic()))
