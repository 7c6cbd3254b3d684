"""The endpoint's routes, who may use them, and how it starts and stops."""

import asyncio
import hashlib
import logging
import secrets
import socket
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from edge_runtime.client import AsyncClient
from edge_runtime.endpoint.bodies import MAX_BODY_BYTES, Body, Generation, JsonObject, parse
from edge_runtime.endpoint.dialects import DIALECTS
from edge_runtime.endpoint.dialects.responses import STATELESS
from edge_runtime.endpoint.monitoring import Monitor, RequestRecord
from edge_runtime.endpoint.page import PAGE_ROUTES, page_file
from edge_runtime.endpoint.replies import Reply
from edge_runtime.options import Options
from edge_runtime.results import Stats
from edge_runtime.transport.http import TransientError
from sqs_core.errors import SqsError
from sqs_core.plumbing.web.access import RefusedError, refuse_foreign, refuse_forwarded
from sqs_core.plumbing.web.keys import Keys

_log = logging.getLogger(__name__)

_MAX_REQUESTS = 64  # At once.
_STALL_S = 60  # For a caller to send its body, or to make room for the next event.
_SEND_BUFFER_BYTES = 2**15  # Left alone, the kernel takes megabytes from a stream that nobody reads.
_DRAIN_S = 30
_PROBE_S = 3
_EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}

_record = ContextVar[RequestRecord]("record")  # From the middleware to the handler, which runs in the same task.


@dataclass(eq=False)
class Endpoint:
    client: AsyncClient
    options: JsonObject  # The defaults for every request.
    keys: Keys
    hosts: Sequence[str] = ()  # Allowed besides loopback's names.
    origins: Sequence[str] = ()
    no_auth: bool = False

    def __post_init__(self) -> None:
        self._uses_cloud = Options.given(self.options).scheme.uses_cloud
        self._secret = secrets.token_hex(16)  # So that scopes tell the verifier nothing, and match no other process's.
        self._first_model = ""  # Until `start` returns.
        self._created = int(time.time())
        self._running: dict[asyncio.Task[Any], int] = {}  # Each request's key.
        self._probe: asyncio.Task[bool] | None = None
        self._stopping = False
        self._monitor = Monitor(lambda: len(self._running))
        self.app = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        self.app.on_response_prepare.append(self._add_headers)
        router = self.app.router
        router.add_routes(web.get(route, page_file) for route in PAGE_ROUTES)
        router.add_get("/health", self._health)
        router.add_get("/ready", self._ready)
        router.add_get("/metrics", self._metrics)
        router.add_get("/v1/models", self._models)
        router.add_get("/v1/models/{name:.+}", self._models)
        router.add_route("*", "/v1/responses/{id:.+}", self._stored_response)
        router.add_routes(web.post(route, self._answer) for route in DIALECTS)

    async def start(self, url: str) -> str:
        """Wait for the verifier, and return the model's name. Raise what is wrong with the key or the draft."""
        options: JsonObject = self.options | {"cache_scope": self._secret, "max_tokens": 1}
        logged = ""
        while not self._first_model:
            try:
                await self.client.load_draft(**options)
                self._first_model = (await self.client.generate([0], **options)).stats.model
            except TransientError as error:
                if str(error) != logged:
                    _log.warning("waiting for the verifier", extra={"fields": {"url": url, "error": str(error)}})
                logged = str(error)
                await asyncio.sleep(1)
        return self._first_model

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
        route = resource.canonical if resource else "unknown"
        body_kind, reply_kind = DIALECTS.get(route, (Body, Reply))
        record = RequestRecord(route, request.path, body_kind.field_names)
        _record.set(record)
        try:
            if route in ("/health", "/ready"):  # A load balancer has no key, and calls by any address.
                return await handler(request)
            if not (self.keys or self.no_auth):
                refuse_forwarded(request.headers)
            refuse_foreign(request.headers, self.hosts, self.origins, ": see --allow-host and --allow-origin")
            if request.method == "OPTIONS":  # A browser's preflight carries no key.
                record.status = 204
                wanted = request.headers.get("Access-Control-Request-Headers", "")
                return web.Response(status=204, headers={"Access-Control-Allow-Headers": wanted})
            if self.keys and route not in PAGE_ROUTES:
                record.key = self.keys.owner(request.headers)
                record.key_name = self.keys.names.get(record.key, "")
            return await handler(request)
        except asyncio.CancelledError:
            record.hang_up()
            raise
        except Exception as error:
            reply = record.fail(error)
            return web.json_response(
                reply_kind.error_body(reply), status=reply.status, headers=_HEADERS.get(reply.status)
            )
        finally:
            self._monitor.report(record)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if record := _record.get(None):  # aiohttp answers a malformed request by itself.
            response.headers["X-Request-Id"] = record.id
        if (origin := request.headers.get("Origin")) in self.origins:
            response.headers.update({"Access-Control-Allow-Origin": str(origin), "Vary": "Origin"})

    async def _health(self, request: web.Request) -> web.Response:
        return _status("draining" if self._stopping else "ok")

    async def _ready(self, request: web.Request) -> web.Response:
        if self._uses_cloud and not self.options.get("fallback") and not await self._verifier_is_up():
            return _status("verifier_down")
        return await self._health(request) if self._first_model else _status("starting")

    async def _metrics(self, request: web.Request) -> web.Response:
        self._monitor.verifier_up.set(await self._verifier_is_up())
        return web.Response(body=generate_latest(self._monitor.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _models(self, request: web.Request) -> web.Response:
        await self._verifier_is_up()  # With no answer, the last name holds.
        if not self._model():
            raise RefusedError(503, "the verifier has not answered yet")
        card = {"id": self._model(), "object": "model", "created": self._created, "owned_by": "sqs-sd"}
        return web.json_response(card if request.match_info else {"object": "list", "data": [card]})

    async def _stored_response(self, request: web.Request) -> web.Response:
        raise RefusedError(404, f"there is no such response: {STATELESS}")

    async def _verifier_is_up(self) -> bool:
        """Callers share one probe. It outlasts their wait, since it may have a new tokenizer to download."""

        async def probe() -> bool:
            with suppress(SqsError):
                return self._uses_cloud and bool(await self.client._targets.get(refresh=True))
            return False

        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(probe())
        done, _ = await asyncio.wait([self._probe], timeout=_PROBE_S)
        return bool(done) and done.pop().result()

    def _model(self) -> str:
        target = self.client._targets.current
        return target.info.model if target else self._first_model

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        record = _record.get()
        body_kind, reply_kind = DIALECTS[record.route]
        with self._admitted(record.key):  # Before the body is read, which bounds the memory that bodies take.
            with _deadline(request, "sent no whole body"):
                data = await request.read()
            body, generation, caller = await asyncio.to_thread(parse, data, body_kind)
            given = {name: value for name, value in generation.options.items() if value is not None}
            options = self.options | given | {"cache_scope": f"{self._secret} {record.key} {caller}"}
            options["template_options"] = self.options.get("template_options", {}) | given.get("template_options", {})
            reply = reply_kind(body, options, record.id, self.client._targets, self._model)
            # aiohttp cancels this handler when the client hangs up, and closing the stream then frees both ends.
            async with aclosing(self._events(generation, reply, record)) as events:
                if body.stream:
                    return await _stream(request, reply, events, record)
                async for _ in events:
                    pass
            return web.json_response(reply.whole())

    @contextmanager
    def _admitted(self, key: int) -> Iterator[None]:
        """Half of the places are kept as equal shares for the keys. The other half go to whoever comes first."""
        if self._stopping:
            raise RefusedError(503, "the endpoint is stopping")
        if (free := _MAX_REQUESTS - len(self._running)) <= 0:
            raise RefusedError(429, f"the endpoint is at its limit of {_MAX_REQUESTS} requests at once")
        held = Counter(self._running.values())
        share = max(1, _MAX_REQUESTS // 2 // max(1, len(self.keys)))
        kept = min(_MAX_REQUESTS // 2, sum(max(0, share - held[other]) for other in self.keys))
        if held[key] >= share and free <= kept:
            raise RefusedError(429, f"this key has {held[key]} requests under way, and the rest are kept for others")
        task = asyncio.current_task()
        assert task is not None
        self._running[task] = key
        try:
            yield
        finally:
            del self._running[task]

    async def _events(
        self, generation: Generation, reply: Reply[Any], record: RequestRecord
    ) -> AsyncGenerator[str, None]:
        """Choices run in turn, so that they take one place and one id at the verifier, and a prompt is read once."""
        n = generation.n
        try:
            for index in range(n * len(generation.prompts)):
                options = reply.options | {"seed": _choice_seed(reply.options.get("seed"), index % n)}
                record.stats.append(stats := Stats())
                prompt = generation.prompts[index // n]
                async with aclosing(self.client._stream(prompt, options, int(record.id, 16), stats)) as stream:
                    async for piece in stream:
                        record.first_token_s = record.first_token_s or time.perf_counter() - record.started_at
                        if piece.result:
                            record.details["finish"] = piece.result.finish_reason
                        if events := reply.add(index, piece):
                            yield events
        except asyncio.CancelledError:
            if self._stopping:
                raise RefusedError(503, "the endpoint stopped before the answer was complete") from None
            raise
        yield reply.end()


def _status(status: str) -> web.Response:
    return web.json_response({"status": status}, status=200 if status == "ok" else 503)


def _choice_seed(seed: int | None, number: int) -> int | None:
    """A hash, since with seed + number the choices of neighbouring seeds would be the same. JSON keeps 53 bits."""
    if seed is None or number == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest(), "big") % 2**53


@contextmanager
def _deadline(request: web.Request, fault: str) -> Iterator[None]:
    """Drop a caller that keeps its handler waiting. aiohttp then cancels the handler, as for one that hung up."""

    def drop() -> None:
        _record.get().details["error"] = f"the caller {fault} in {_STALL_S} s"
        if request.transport:
            request.transport.abort()

    timer = asyncio.get_running_loop().call_later(_STALL_S, drop)
    try:
        yield
    finally:
        timer.cancel()


async def _stream(
    request: web.Request, reply: Reply[Any], events: AsyncGenerator[str, None], record: RequestRecord
) -> web.StreamResponse:
    response = web.StreamResponse(headers=_EVENT_STREAM)
    if connection := request.get_extra_info("socket"):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)

    async def send(text: str) -> None:
        await response.prepare(request)  # Not before the first event, so that an early failure gets its status.
        with _deadline(request, "read nothing"):
            await response.write(text.encode())

    try:
        async for text in events:
            await send(text)
    except ConnectionError:
        record.hang_up()
    except Exception as error:
        if not response.prepared:
            raise
        with suppress(ConnectionError):
            await send(reply.fail(record.fail(error)))
    return response
