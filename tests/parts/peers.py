"""A verifier on a thread, and raw sockets to it."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import aiohttp

from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.hints.sources import VERIFIER_SOURCES
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.server import Verifier
from parts import tiny
from parts.running import background, fetch, metric
from parts.tables import opening
from sqs_core.plumbing.web.keys import Keys
from sqs_core.plumbing.web.listening import listening
from sqs_core.wire import messages as m
from sqs_core.wire.codec import Codec, is_last


class Peer:
    """A raw WebSocket that a test drives step by step."""

    def __init__(self, site, key, protocols):
        async def connect():
            session = await site.stack.enter_async_context(aiohttp.ClientSession())
            headers = {"Authorization": f"Bearer {key}"}
            return await session.ws_connect(
                f"{site.url}/v1/generate", protocols=protocols, headers=headers, autoping=False
            )

        self.site = site
        self.codec = Codec(tiny.SIZE)
        self.socket = site.call(connect())
        site.peers.append(self)  # A socket that is collected closes.

    def send(self, *messages):
        async def send():
            for message in messages:
                if isinstance(message, str):
                    await self.socket.send_str(message)
                else:
                    await self.socket.send_bytes(message if isinstance(message, bytes) else self.codec.encode(message))

        self.site.call(send())

    def receive(self):
        return self.site.call(self.socket.receive())

    def answer(self):
        """The messages up to the next last frame."""
        frames = [self.receive().data]
        while not is_last(frames[-1]):
            frames.append(self.receive().data)
        return [self.codec.decode(frame) for frame in frames]

    def text(self, **changes):
        self.send(self.site.open(**changes))
        ready, *passes = self.answer()
        assert isinstance(ready, m.Ready) and passes[-1].finish == m.Finish.LENGTH
        return [token for message in passes for token in message.tokens]

    def passes(self, opening):
        """Send `opening`, and return what follows its Ready."""
        self.codec = replace(self.codec, logprobs=opening.logprobs, full_stats=opening.full_stats)
        self.send(opening)
        return [message for message in self.answer() if not isinstance(message, m.Ready)]

    def hold(self, **changes):
        """Start a request that waits for a round, and so stays under way."""
        self.send(self.site.open(mode=m.Mode.ROUNDS, **changes))
        assert isinstance(self.codec.decode(self.receive().data), m.Ready)

    def is_closed_next(self):
        return self.receive().type == aiohttp.WSMsgType.CLOSE


@contextmanager
def verifier(backend, sources=VERIFIER_SOURCES, make_draft=lambda _: None, **limits):
    with background() as there:
        served = Verifier(Limits(**limits), Keys(["a", "b"]), make_engine=partial(Engine, sources=sources))

        async def start():
            url = await there.stack.enter_async_context(listening(served.app, "127.0.0.1", 0))
            there.stack.push_async_callback(served.stop)
            return url, await served.load(lambda: backend, make_draft)

        url, info = there.call(start())
        ids = iter(range(1, 10**6))

        def make_open(count=6, **changes):
            first = opening(tiny.SIZE, count, target=int(info.target, 16), mode=m.Mode.STREAM, ignore_eos=True)
            return replace(first, **{"request_id": next(ids)} | changes)

        site = SimpleNamespace(**vars(there), url=url, info=info, verifier=served, open=make_open, peers=[])
        site.connect = lambda key="a", protocols=("sqs.9", m.SUBPROTOCOL): Peer(site, key, protocols)
        site.get = lambda route: fetch(f"{url}/{route}", headers={"Authorization": "Bearer a"}).text
        site.metric = lambda name, **labels: metric(url, name, {"Authorization": "Bearer a"}, **labels)
        yield site
