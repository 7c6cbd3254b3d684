"""The endpoint's routes, who may use them, and how it stops."""

import asyncio
import hashlib
import secrets
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from edge_runtime.endpoint.chat import ChatBody, ChatReply
from edge_runtime.endpoint.completions import TextBody, TextReply
from edge_runtime.endpoint.monitoring import HUNG_UP, Monitor, Record
from edge_runtime.endpoint.replies import Json, Reply
from edge_runtime.endpoint.requests import B, Generation, parse
from edge_runtime.endpoint.responses.reply import ResponsesReply
from edge_runtime.endpoint.responses.request import STATELESS, ResponsesBody
from edge_runtime.runtime import Runtime
from sqs_core.errors import SqsError
from sqs_core.plumbing.web.access import RefusedError, refuse_foreign
from sqs_core.plumbing.web.keys import Keys

_MAX_BODY = 2**23
_MAX_REQUESTS = 64  # At once.
_DRAIN_S = 30
_INFO_WAIT_S = 3
_EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}

_record = ContextVar[Record]("record")  # From the middleware to the handler, which runs in the same task.


class Endpoint:
    def __init__(
        self, runtime: Runtime, model: str, options: Json, keys: Keys, hosts: Sequence[str], origins: Sequence[str]
    ) -> None:
        """`options` are the defaults for every request. `hosts` are allowed besides loopback's names."""
        self._runtime = runtime
        self._first_model = model
        self._created = int(time.time())
        self._options = options
        self._keys = keys
        self._hosts = hosts
        self._origins = origins
        # Scopes are drawn at random, so they tell the verifier nothing of a key, and match no other endpoint's.
        self._scopes = [secrets.token_hex(16) for _ in range(len(keys))]
        self._running = set[asyncio.Task[Any]]()
        self._stopping = False
        self._monitor = Monitor(lambda: len(self._running))
        self.app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY)
        self.app.on_response_prepare.append(self._allow_origin)
        router = self.app.router
        router.add_get("/health", self._health)
        router.add_get("/metrics", self._metrics)
        router.add_get("/v1/models", self._models)
        router.add_get("/v1/models/{name:.+}", self._models)
        router.add_post("/v1/completions", partial(self._answer, TextBody, TextReply))
        router.add_post("/v1/chat/completions", partial(self._answer, ChatBody, ChatReply))
        router.add_post("/v1/responses", partial(self._answer, ResponsesBody, ResponsesReply))
        router.add_route("*", "/v1/responses/{id:.+}", self._stored_response)

    async def drain(self) -> None:
        """Refuse new requests, and give those under way a while to end."""
        self._stopping = True
        if self._running:
            await asyncio.wait(self._running, timeout=_DRAIN_S)

    def stop(self) -> None:
        """End the requests that are left, each with an error."""
        self._stopping = True
        for task in self._running:
            task.cancel()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        resource = request.match_info.route.resource
        record = Record(resource.canonical if resource else "unknown")
        _record.set(record)
        try:
            if record.route == "/health":  # A load balancer has no key, and calls by any address.
                return await handler(request)
            refuse_foreign(request.headers, self._hosts, self._origins, ": see --allow-host and --allow-origin")
            if request.method == "OPTIONS":  # A browser's preflight carries no key.
                record.status = 204
                wanted = request.headers.get("Access-Control-Request-Headers", "")
                return web.Response(status=204, headers={"Access-Control-Allow-Headers": wanted})
            if self._keys:
                record.key = self._keys.owner(request.headers)
            return await handler(request)
        except asyncio.CancelledError:
            record.status = HUNG_UP
            raise
        except Exception as error:
            return record.fail(error).response()
        finally:
            self._monitor.report(record)

    async def _allow_origin(self, request: web.Request, response: web.StreamResponse) -> None:
        if (origin := request.headers.get("Origin")) in self._origins:
            response.headers.update({"Access-Control-Allow-Origin": str(origin), "Vary": "Origin"})

    async def _health(self, request: web.Request) -> web.Response:
        if self._stopping:
            return web.json_response({"status": "draining"}, status=503)
        return web.json_response({"status": "ok"})

    async def _metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._monitor.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, request: web.Request) -> web.Response:
        if self._runtime.targets.current:
            with suppress(SqsError, asyncio.TimeoutError):  # With no answer, the last name stands.
                await asyncio.wait_for(self._runtime.targets.get(refresh=True), _INFO_WAIT_S)
        card = {"id": self._model(), "object": "model", "created": self._created, "owned_by": "sqs-sd"}
        return web.json_response(card if request.match_info else {"object": "list", "data": [card]})

    async def _stored_response(self, request: web.Request) -> web.Response:
        raise RefusedError(404, f"there is no such response: {STATELESS}")

    def _model(self) -> str:
        target = self._runtime.targets.current
        return target.info.model if target else self._first_model

    async def _answer(self, kind: type[B], reply_kind: type[Reply[B]], request: web.Request) -> web.StreamResponse:
        record = _record.get()
        record.field_names = kind.field_names
        body, generation = await asyncio.to_thread(parse, await request.read(), kind)
        self._admit()
        options = self._merged(generation.options, record.key)
        reply = reply_kind(body, options, self._runtime.targets, self._model)
        record.details["id"] = reply.id
        # aiohttp cancels this handler when the client hangs up, and closing the stream then frees both ends.
        async with aclosing(self._events(generation, options, reply, record)) as events:
            if body.stream:
                return await _stream(request, reply, events, record)
            async for _ in events:
                pass
        return web.json_response(reply.whole())

    def _admit(self) -> None:
        if self._stopping:
            raise RefusedError(503, "the endpoint is stopping")
        if len(self._running) >= _MAX_REQUESTS:
            raise RefusedError(429, f"the endpoint is at its limit of {_MAX_REQUESTS} requests at once")
        task = asyncio.current_task()
        assert task is not None
        self._running.add(task)
        task.add_done_callback(self._running.remove)

    def _merged(self, given: Json, key: int) -> Json:
        options = self._options | {name: value for name, value in given.items() if value is not None}
        options["template_options"] = self._options.get("template_options", {}) | given["template_options"]
        if key:
            options["cache_scope"] = self._scopes[key - 1]
        return options

    async def _events(
        self, generation: Generation, options: Json, reply: Reply[Any], record: Record
    ) -> AsyncGenerator[str, None]:
        """Choices run in turn, so that a request takes one place at the verifier, and its prompt is read once."""
        n = generation.n
        try:
            for index in range(n * len(generation.prompts)):
                own = options | {"seed": _choice_seed(options.get("seed"), index % n)}
                async with aclosing(self._runtime.stream(generation.prompts[index // n], **own)) as stream:
                    async for piece in stream:
                        record.count(piece)
                        if events := reply.add(index, piece):
                            yield events
        except asyncio.CancelledError:
            if self._stopping:
                raise RefusedError(503, "the endpoint stopped before the answer was complete") from None
            raise
        yield reply.end()


def _choice_seed(seed: int | None, number: int) -> int | None:
    """A hash, since with seed + number the choices of neighbouring seeds would be the same. JSON keeps 53 bits."""
    if seed is None or number == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest(), "big") % 2**53


async def _stream(
    request: web.Request, reply: Reply[Any], events: AsyncGenerator[str, None], record: Record
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_EVENT_STREAM)
    try:
        async for text in events:
            await response.prepare(request)  # Not before the first event, so that an early failure gets its status.
            await response.write(text.encode())
    except ConnectionError:
        record.status = HUNG_UP
    except Exception as error:
        if not response.prepared:
            raise
        with suppress(ConnectionError):
            await response.write(reply.fail(record.fail(error)).encode())
    return response
