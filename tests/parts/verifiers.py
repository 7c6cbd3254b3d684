"""Verifiers for the edge's tests, and a record of what an edge asks of them."""

from contextlib import contextmanager

from aiohttp import web

from edge_runtime.transport.http import Http
from parts import tiny
from parts.running import background
from parts.tables import TableBackend, scripted
from sqs_core.plumbing.web.listening import listening


def table_backend(pair, table, context=2**16):
    """A target that is a function of the text, with the tiny target's tokenizer."""
    backend = TableBackend(table, pair.target.manifest.vocabulary, context)
    backend.tokenizer_json = tiny.tokenizer().to_str()
    return backend


def saying(pair, text, context=2**16):
    return table_backend(pair, scripted(tiny.SIZE, tiny.tokenizer().encode(text).ids), context)


@contextmanager
def protocol_1_verifier(info, port):
    """As much of one as an edge sees before it gives up: the info, and a socket that agrees on no subprotocol."""

    async def describe(_):
        return web.json_response(info | {"protocol_versions": [1]})

    async def generate(request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.receive()
        return socket

    app = web.Application()
    app.add_routes([web.get("/v1/info", describe), web.get("/v1/generate", generate)])
    with background() as there:
        there.call(there.stack.enter_async_context(listening(app, "127.0.0.1", port)))
        yield


def record_routes(monkeypatch):
    """A list that grows by "info", "tokenizer" or "socket" whenever an edge gets one."""
    routes = []
    real_get = Http.get
    real_connect = Http.connect

    async def get(http, route):
        body = await real_get(http, route)
        routes.append(route.removeprefix("v1/"))
        return body

    async def connect(http):
        socket = await real_connect(http)
        routes.append("socket")
        return socket

    monkeypatch.setattr(Http, "get", get)
    monkeypatch.setattr(Http, "connect", connect)
    return routes
