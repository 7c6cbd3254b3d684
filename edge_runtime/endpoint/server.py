"""The endpoint's routes, who may use them, and how it starts and stops."""

import asyncio
import hashlib
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from edge_runtime.client import AsyncClient
from edge_runtime.endpoint.bodies import MAX_BODY_BYTES, Body, Generation, JsonObject, parse
from edge_runtime.endpoint.dialects import COUNTERS, DIALECTS
from edge_runtime.endpoint.dialects.messages_reply import MessagesReply
from edge_runtime.endpoint.errors import NOT_STORED
from edge_runtime.endpoint.monitoring import Monitor, RequestRecord
from edge_runtime.endpoint.page import PAGE_ROUTES, page_file
from edge_runtime.endpoint.replies import Reply
from edge_runtime.endpoint.store import ResponseStore
from edge_runtime.endpoint.streams import deadline, send_events
from edge_runtime.options import Options
from edge_runtime.transport.http import TransientError
from sqs_core.errors import SqsError
from sqs_core.plumbing.web.access import RefusedError, refuse_foreign, refuse_forwarded
from sqs_core.plumbing.web.keys import Keys

_log = logging.getLogger(__name__)

_MAX_REQUESTS = 64  # At once.
_COUNTED_BEYOND = 2**16  # Tokens past the context. An agent counts a prompt to learn whether it fits.
_DRAIN_S = 30
_PROBE_S = 3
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
        self._store = ResponseStore()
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
        router.add_get("/v1/responses/{id:resp_[^/]*}", self._stored_response)
        router.add_delete("/v1/responses/{id:resp_[^/]*}", self._stored_response)
        router.add_routes(web.post(route, self._count) for route in COUNTERS)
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
        if route not in DIALECTS and (
            request.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        ):
            reply_kind = MessagesReply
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
                record.key = self._owner(request)
                record.key_name = self.keys.names.get(record.key, "")
            if unrouted := request.match_info.http_exception:
                served = f"POST {', '.join([*DIALECTS, *COUNTERS])}, and GET /v1/models"
                raise RefusedError(unrouted.status, f"there is no such route: this endpoint serves {served}")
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
            response.headers["X-Request-Id"] = response.headers["Request-Id"] = record.id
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
        target = self.client._targets.current
        name, context = self._model(), target.info.context_length if target else None
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "sqs-sd"}
        card |= dict.fromkeys(("context_length", "max_model_len", "max_input_tokens"), context)  # Clients differ.
        since = datetime.fromtimestamp(self._created, timezone.utc).isoformat()
        card |= {"type": "model", "display_name": name, "created_at": since, "lifecycle": "active"}  # Anthropic's.
        listing = {"object": "list", "data": [card], "has_more": False, "first_id": name, "last_id": name}
        return web.json_response(card if request.match_info else listing)

    async def _stored_response(self, request: web.Request) -> web.Response:
        """With no body there are no labels, so the key alone decides."""
        place = _record.get().key, request.match_info["id"]
        if not (stored := self._store.get(*place)):
            raise RefusedError(404, f"there is no such response: {NOT_STORED}")
        if request.method != "DELETE":
            return web.json_response(body=stored.response)
        self._store.delete(*place)
        return web.json_response({"id": place[1], "object": "response", "deleted": True})

    def _owner(self, request: web.Request) -> int:
        """Anthropic's clients send a key in a header of its own, and may send an unrelated token beside it."""
        if key := request.headers.get("X-Api-Key"):
            try:
                return self.keys.owner({"Authorization": f"Bearer {key}"})
            except RefusedError:
                if "Authorization" not in request.headers:
                    raise
        return self.keys.owner(request.headers)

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
            body, generation, options = await self._read(request, body_kind)
            reply = reply_kind(body, options, record, self.client._targets, self._model)
            # aiohttp cancels this handler when the client hangs up, and closing the stream then frees both ends.
            async with aclosing(self._events(generation, reply, record)) as events:
                if body.stream:
                    return await send_events(request, reply, events)
                async for _ in events:
                    pass
            return web.json_response(reply.whole())

    async def _count(self, request: web.Request) -> web.Response:
        record = _record.get()
        body_kind, reply = COUNTERS[record.route]
        with self._admitted(record.key):
            body, generation, options = await self._read(request, body_kind)
            target = await self.client._target(settings := Options.given(options))
            limit = target.info.longest_prompt + _COUNTED_BEYOND
            tokens = await asyncio.to_thread(target.encoder.encode, generation.prompts[0], settings, limit)
            return web.json_response(reply(body, tokens, target.info))

    async def _read(self, request: web.Request, kind: type[Body]) -> tuple[Body, Generation, JsonObject]:
        """The third is the options: the request's own, over the endpoint's defaults."""
        record = _record.get()
        with deadline(request, record, "sent no whole body"):
            data = await request.read()
        body, generation, scope = await asyncio.to_thread(parse, data, kind, record.key, self._store)
        record.n = generation.n
        record.field_names = body.fields_of(generation.options)
        if generation.left_out:
            record.details["left_out"] = ",".join(dict.fromkeys(generation.left_out))
        options = _overridden(self.options | {"stream_calls": body.stream}, generation.options)
        options["cache_scope"] = f"{self._secret} {record.key} {scope}"
        return body, generation, options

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
                choice = reply.next_choice()
                prompt = generation.prompts[index // n]
                async with aclosing(self.client._stream(prompt, options, int(record.id, 16), choice.stats)) as stream:
                    async for piece in stream:
                        record.first_token_s = record.first_token_s or time.perf_counter() - record.started_at
                        if piece.result:
                            record.details["finish"] = piece.result.finish_reason
                        if events := reply.add(piece):
                            yield events
                        if choice.ended:
                            break
        except asyncio.CancelledError:
            if self._stopping:
                raise RefusedError(503, "the endpoint stopped before the answer was complete") from None
            raise
        yield reply.end()


def _overridden(defaults: JsonObject, options: JsonObject) -> JsonObject:
    """Thinking is set by an effort or by a template's variables, and a request's way overrides either."""
    given = {name: value for name, value in options.items() if value is not None}
    variables = defaults.get("template_options", {})
    own_variables = given.get("template_options", {})
    if given.get("reasoning_effort"):
        variables = {name: variables[name] for name in variables if name not in ("enable_thinking", "reasoning_effort")}
    if own_variables.get("enable_thinking") and defaults.get("reasoning_effort") == "none":
        defaults = defaults | {"reasoning_effort": None}
    return defaults | given | {"template_options": variables | own_variables}


def _status(status: str) -> web.Response:
    return web.json_response({"status": status}, status=200 if status == "ok" else 503)


def _choice_seed(seed: int | None, number: int) -> int | None:
    """A hash, since with seed + number the choices of neighbouring seeds would be the same. JSON keeps 53 bits."""
    if seed is None or number == 0:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {number}".encode()).digest(), "big") % 2**53
