"""Runs a request's drafter on the worker thread, beside the stream of text and never in its way."""

import asyncio
import time
from collections import deque

from edge_runtime.drafting import Drafter
from edge_runtime.drafting.hints import HintDrafter
from edge_runtime.drafting.rounds import RoundDrafter
from edge_runtime.drafting.timing import Timing
from edge_runtime.drafting.tree import Tree
from edge_runtime.exchange import Exchange
from edge_runtime.link import Link
from edge_runtime.options import Options
from edge_runtime.results import Stats
from edge_runtime.worker import Worker
from sqs_core.wire import messages as m

_News = tuple[m.Ready | m.Verdict | m.Tokens, list[int], float] | None  # None marks a new connection.


class Speculation:
    def __init__(
        self, worker: Worker, opening: m.Open, ends: tuple[int, ...], timing: Timing, options: Options, stats: Stats
    ) -> None:
        self._worker, self._opening, self._ends, self._timing = worker, opening, ends, timing
        self._options, self._stats = options, stats
        self._news: deque[_News] = deque()  # Appended on the event loop, and taken on the worker thread.
        self._arrived = asyncio.Event()
        self._tree: Tree | None = None
        self._drafter: Drafter | None = None

    def tell(self, message: m.Ready | m.Verdict | m.Tokens, tokens: list[int]) -> None:
        self._news.append((message, tokens, time.monotonic()))
        self._arrived.set()

    async def run(self, link: Link, exchange: Exchange) -> None:
        """Draft for one connection, until cancelled."""
        while True:
            self._arrived.clear()
            message, busy, wake_at = await self._worker.call(self._turn)
            if message is not None:
                await link.send(exchange.send(message))
            elif not busy:
                alarm = wake_at and asyncio.get_running_loop().call_later(wake_at - time.monotonic(), self._arrived.set)
                await self._arrived.wait()
                if alarm:
                    alarm.cancel()

    async def reopen(self) -> None:
        """A turn of the old connection may still be running. It must end first, or it would draft for the new one."""
        await self._worker.call(lambda: None)
        self._news.append(None)

    async def finish(self) -> None:
        """Let the drafter hear the last verdict, and keep its cache for the next request."""
        await self._worker.call(self._finish)

    def _finish(self) -> None:
        if self._tree is not None:
            self._stats.note = self._stats.note or self._catch_up().note
            self._worker.return_tree(self._opening, self._tree)

    def _turn(self) -> tuple[m.Uplink | None, bool, float | None]:
        """Send before thinking: at most one message, and at most one step."""
        drafter = self._catch_up()
        if (message := drafter.poll(time.monotonic())) is not None:
            return message, True, None
        if not drafter.think(time.monotonic()):
            return None, False, drafter.wake_at
        return self._catch_up().poll(time.monotonic()), True, None

    def _catch_up(self) -> Drafter:
        if self._drafter is None:
            self._drafter = self._start(self._opening.mode)
        while self._news:
            if (news := self._news.popleft()) is None:
                self._drafter.reopen()
                continue
            if isinstance(ready := news[0], m.Ready):
                self._timing.target_pass, self._timing.row = max(ready.pass_us, 1) / 1e6, ready.row_us / 1e6
                if ready.mode == m.Mode.ROUNDS and isinstance(self._drafter, HintDrafter):
                    self._drafter = self._start(ready.mode)
            self._drafter.receive(*news)
        return self._drafter

    def _start(self, mode: m.Mode) -> Drafter:
        in_rounds = mode == m.Mode.ROUNDS
        if self._tree is None:  # Hints cannot change the text, so only rounds need repeatable logits.
            self._tree = self._worker.take_tree(self._opening, in_rounds and self._options.clockless)
        shared = self._tree, self._opening, self._ends, self._timing
        return RoundDrafter(*shared, self._options, self._stats) if in_rounds else HintDrafter(*shared)
