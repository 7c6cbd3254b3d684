"""`sqs-edge serve` on the tiny pair, and a chat to ask of it."""

import json
import socket
from contextlib import contextmanager

from edge_runtime import AsyncClient
from edge_runtime.endpoint import server
from parts.running import background, fetch, port_of, process
from sqs_core.plumbing.web.keys import Keys
from sqs_core.plumbing.web.listening import listening

HI = [{"role": "user", "content": "Hi"}]
FIXED = {"seed": 3, "max_tokens": 12}


def endpoint(draft, cloud, *flags):
    return process("sqs-edge", "serve", "--port=0", "--draft", draft, "--cloud", cloud, *flags, ready=r"at (http\S+)")


@contextmanager
def endpoint_on_a_thread(draft, cloud, keys=(), options=None, **settings):
    with background() as there:

        async def start():
            client = await there.stack.enter_async_context(AsyncClient(draft, cloud, threads=1, **settings))
            app = server.Endpoint(client, {"ignore_eos": True} if options is None else options, Keys(keys)).app
            return await there.stack.enter_async_context(listening(app, "127.0.0.1", 0)) + "/v1"

        yield there.call(start())


def post(url, **body):
    reply = fetch(f"{url}/chat/completions", {"messages": HI, **FIXED, **body})
    return reply.status, json.loads(reply.text)


def raw_post(url, body, key="", missing=0):
    """A socket on which a completion has been asked for, but for the `missing` last bytes. Nothing reads it."""
    data = json.dumps(body)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    caller = socket.create_connection(("127.0.0.1", port_of(url)))
    caller.sendall(f"{head}Content-Length: {len(data) + missing}\r\n\r\n{data}".encode())
    return caller
