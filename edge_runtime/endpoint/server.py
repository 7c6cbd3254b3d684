"""The endpoint's routes, and who may call them."""

import json
import time
from collections.abc import AsyncGenerator, Collection, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from edge_runtime.client import AsyncClient
from edge_runtime.endpoint import requests
from edge_runtime.endpoint.replies import Json, Reply, failure
from edge_runtime.results import Piece
from sqs_core.errors import InputError, SqsError
from sqs_core.web.access import RefusedError, refuse_foreign
from sqs_core.web.keys import Keys

_MAX_BODY = 2**23
_ALLOW = ": see --allow-host and --allow-origin"
_MAX_REQUESTS = 64  # At once. Each holds a KV cache of the draft.


@dataclass(frozen=True)
class Access:
    keys: Collection[str] = ()
    hosts: Collection[str] = ()  # Besides loopback's names.
    origins: Collection[str] = ()


class Endpoint:
    def __init__(self, client: AsyncClient, model: str, options: Mapping[str, Any], access: Access) -> None:
        """`options` are the defaults for every request."""
        self._client, self._model, self._options = client, model, options
        self._access, self._keys = access, Keys(access.keys)
        self._card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "sqs-sd"}
        self._running = 0
        self.app = web.Application(middlewares=[self._guard], client_max_size=_MAX_BODY)
        self.app.on_response_prepare.append(self._allow_origin)
        self.app.router.add_get("/v1/models", self._models)
        self.app.router.add_get("/v1/models/{name:.+}", self._models)
        self.app.router.add_post("/v1/chat/completions", self._chat)
        self.app.router.add_post("/v1/completions", self._text)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            refuse_foreign(request.headers, self._access.hosts, self._access.origins, _ALLOW)
            if request.method == "OPTIONS":  # A browser's preflight carries no key.
                wanted = request.headers.get("Access-Control-Request-Headers", "")
                return web.Response(status=204, headers={"Access-Control-Allow-Headers": wanted})
            if self._keys:
                self._keys.owner(request.headers)
            return await handler(request)
        except web.HTTPClientError as error:
            status, body = failure(RefusedError(error.status, error.text or error.reason))
        except SqsError as error:
            status, body = failure(error)
        return web.json_response(body, status=status)

    async def _allow_origin(self, request: web.Request, response: web.StreamResponse) -> None:
        if (origin := request.headers.get("Origin")) in self._access.origins:
            response.headers.update({"Access-Control-Allow-Origin": str(origin), "Vary": "Origin"})

    async def _models(self, request: web.Request) -> web.Response:
        return web.json_response(self._card if request.match_info else {"object": "list", "data": [self._card]})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._complete(request, chat=True)

    async def _text(self, request: web.Request) -> web.StreamResponse:
        return await self._complete(request, chat=False)

    async def _complete(self, request: web.Request, chat: bool) -> web.StreamResponse:
        try:
            body = json.loads(await request.read())
        except (ValueError, RecursionError) as error:
            raise InputError(f"the body is not valid JSON: {error}") from None
        completion, reply = requests.read(body, chat=chat), Reply(self._model, chat)
        if self._running >= _MAX_REQUESTS:
            raise RefusedError(429, f"the endpoint is at its limit of {_MAX_REQUESTS} requests at once")
        self._running += 1
        try:
            # aiohttp cancels this handler when the client hangs up, and closing the stream then frees both ends.
            async with aclosing(self._pieces(completion)) as pieces:
                if completion.stream:
                    return await _stream(request, reply, pieces, completion.include_usage)
                return web.json_response(reply.whole([piece.result async for _, piece in pieces if piece.result]))
        finally:
            self._running -= 1

    async def _pieces(self, completion: requests.Completion) -> AsyncGenerator[tuple[int, Piece], None]:
        options = {**self._options, **completion.options}
        options["template_options"] = {
            **self._options.get("template_options", {}),
            **options.get("template_options", {}),
        }
        for index, prompt in enumerate(completion.prompts):
            async with aclosing(self._client.stream(prompt, **options)) as stream:
                async for piece in stream:
                    yield index, piece


async def _stream(
    request: web.Request, reply: Reply, pieces: AsyncGenerator[tuple[int, Piece], None], include_usage: bool
) -> web.StreamResponse:
    """The headers wait for the first piece, so that a request which fails before it gets a proper status."""
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    response, results = web.StreamResponse(headers=headers), []
    send = partial(_send, request, response)
    with suppress(ConnectionError):
        try:
            async for index, piece in pieces:
                results += [piece.result] if piece.result else []
                if piece.text or piece.result:
                    await send(reply.chunk(index, piece))
            if include_usage:
                await send(reply.usage_chunk(results))
            await response.write(b"data: [DONE]\n\n")
        except SqsError as error:
            if not response.prepared:
                raise
            await send(failure(error)[1])
    return response


async def _send(request: web.Request, response: web.StreamResponse, event: Json) -> None:
    await response.prepare(request)
    await response.write(f"data: {json.dumps(event)}\n\n".encode())
