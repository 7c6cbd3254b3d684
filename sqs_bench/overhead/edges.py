"""Edges that keep a verifier supplied with hints, from a process of their own. Its arguments: URL, streams, text."""

import asyncio
import sys

import aiohttp

from sqs_bench.simulation.crowd import VOCABULARY, SimulatedEdge, opening
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec

DEPTH = 40  # A pass is planned before the edge hears of the last, so the hints must cover two.


async def _stream(session: aiohttp.ClientSession, url: str, opened: m.Open) -> None:
    codec = Codec(VOCABULARY)
    edge = SimulatedEdge(opened, DEPTH, None)
    async with session.ws_connect(f"{url}/v1/generate", protocols=[m.SUBPROTOCOL]) as socket:
        await socket.send_bytes(codec.encode(opened))
        async for frame in socket:
            if isinstance(message := codec.decode(frame.data), m.Tokens):
                edge.hear(message.tokens)
            elif isinstance(message, m.Failure):
                raise SystemExit(message.reason)
            while hints := edge.hints():
                await socket.send_bytes(codec.encode(hints))


async def _main(url: str, streams: str, length: str) -> None:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(_stream(session, url, opening(number, int(length))) for number in range(int(streams))))


if __name__ == "__main__":
    asyncio.run(_main(*sys.argv[1:]))
