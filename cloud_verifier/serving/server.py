"""The verifier's routes, and its life from loading to draining."""

import asyncio
import json
import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from cloud_verifier.backends import Backend
from cloud_verifier.drafts import ServerDraft
from cloud_verifier.engine.caches import Caches, Scope
from cloud_verifier.engine.costs import DraftCosts, PassCosts
from cloud_verifier.engine.engine import Engine
from cloud_verifier.engine.hints.memory import HintMemory
from cloud_verifier.serving.admission import Admission, allow_sockets
from cloud_verifier.serving.calibration import calibrate, calibrate_draft
from cloud_verifier.serving.connection import EdgeSocket, Throttle, serve_socket
from cloud_verifier.serving.conversation import Conversation, Shared
from cloud_verifier.serving.limits import Limits
from cloud_verifier.serving.mask_pool import MaskPool
from cloud_verifier.serving.metrics import Metrics
from cloud_verifier.serving.scheduler import Scheduler
from sqs_core.errors import InputError, ModelError
from sqs_core.method.lattice import MAX_RESOLUTION, MAX_SUPPORT
from sqs_core.plumbing.web.access import RefusedError, refuse_foreign, refuse_forwarded
from sqs_core.plumbing.web.keys import Keys
from sqs_core.wire import messages as m
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.info import Info

_log = logging.getLogger(__name__)

MakeDraft = Callable[[Backend], ServerDraft | None]

_TYPICAL_TEXT = 1024  # Tokens.
_NO_SUCH_ROUTE = (
    "there is no such route: this is an sqs-sd verifier, which serves /v1/generate, /v1/info, /v1/tokenizer and "
    "/v1/forget to edges. For OpenAI's or Anthropic's API, run `sqs-edge serve --cloud <this URL>` and call that"
)
_MAX_BODY = 1024  # Bytes.
_WIRE_LIMITS = {
    "frame_bytes": m.MAX_FRAME,
    "grammar_bytes": m.MAX_GRAMMAR,
    "round_tokens": m.MAX_ROUND,
    "resolution": MAX_RESOLUTION,
    "support": MAX_SUPPORT,
}


@dataclass(frozen=True)
class _Loaded:
    shared: Shared
    backend: Backend
    passes: asyncio.Task[None]


class Verifier:
    """Serve `app`, and call `load`. Until that returns, and again from `drain` on, the routes answer 503."""

    def __init__(
        self,
        limits: Limits,
        keys: Keys | None = None,
        no_auth: bool = False,
        make_engine: Callable[..., Engine] = Engine,
    ) -> None:
        self._make_engine = make_engine
        self._limits = limits = replace(limits, connections=allow_sockets(limits.connections))
        self.keys = keys or Keys()
        self._no_auth = no_auth
        self._metrics = Metrics()
        self._throttle = Throttle()
        self._worker = ThreadPoolExecutor(1, "model")
        self._loaded: _Loaded | None = None
        self._draining = False
        self._admission = Admission(limits)
        self._metrics.idle_sockets.set_function(lambda: self._admission.idle_sockets)
        self.app = web.Application(middlewares=[self._handle_refusals], client_max_size=_MAX_BODY)
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/metrics", self._get_metrics)
        self.app.router.add_get("/v1/info", self._info)
        self.app.router.add_get("/v1/tokenizer", self._tokenizer)
        self.app.router.add_get("/v1/generate", self._generate)
        self.app.router.add_post("/v1/forget", self._forget)

    async def load(self, make_backend: Callable[[], Backend], make_draft: MakeDraft = lambda _: None) -> Info:
        loop = asyncio.get_running_loop()
        backend = await loop.run_in_executor(self._worker, make_backend)
        if backend.info.vocabulary.size > m.MAX_VOCABULARY:
            raise ModelError(f"a vocabulary of {backend.info.vocabulary.size} is over the limit of {m.MAX_VOCABULARY}")
        draft = await loop.run_in_executor(self._worker, make_draft, backend)
        preparing = loop.run_in_executor(self._worker, _prepare, backend, draft, self._limits.cache_bytes)
        budget, context, measured, drafting = await preparing
        if (in_flight := backend.ranks * backend.stages) > 1:
            self._worker = ThreadPoolExecutor(in_flight, "model")
        limits = replace(self._limits, cache_bytes=budget, prompt_tokens=min(self._limits.prompt_tokens, context - 1))
        features = ("grammar",) * bool(backend.info.vocabulary.end_tokens) + ("logprobs", "full_stats", "forget")
        features += backend.info.features
        info = replace(backend.info, context_length=context, limits=asdict(limits) | _WIRE_LIMITS, features=features)
        info = replace(info, draft=drafting[0].name if drafting else "").with_digest(backend.tokenizer_json.encode())
        memory = HintMemory(limits.hint_memory_bytes)
        caches = [Caches(backend, budget, limits.kept_caches, rank) for rank in range(backend.ranks)]
        engines = [
            self._make_engine(
                backend, PassCosts(measured, backend.decode_graphs), caches=each, memory=memory, draft=drafting
            )
            for each in caches
        ]
        mask_pool = MaskPool(backend.tokenizer_json, info.vocabulary, limits.grammar_s)
        scheduler = Scheduler(backend, engines, mask_pool, self._metrics)
        shared = Shared(info, limits, scheduler, self._metrics)
        self._loaded = _Loaded(shared, backend, asyncio.create_task(scheduler.run(self._worker)))
        return info

    async def watch(self) -> None:
        """Return only if passes can no longer be run."""
        assert self._loaded is not None
        await asyncio.wait([self._loaded.passes])
        if not self._loaded.passes.cancelled():
            _log.error("the model has stopped working", exc_info=self._loaded.passes.exception())

    async def drain(self) -> None:
        """Refuse new requests, close idle sockets, and give the requests under way a while to end."""
        self._draining = True
        self._admission.close_all_when_idle()
        try:
            await asyncio.wait_for(self._admission.empty.wait(), self._limits.drain_s)
        except asyncio.TimeoutError:
            _log.warning("requests outlasted the drain")

    async def stop(self) -> None:
        """Tell the requests that are left to resume elsewhere."""
        self._draining = True
        self._admission.close_all_when_idle()
        if self._loaded:
            self._loaded.passes.cancel()
            self._loaded.shared.scheduler.end_all(ProtocolError(Code.UNAVAILABLE, "the verifier is stopping", 0.1))
            await asyncio.sleep(0)

    @web.middleware
    async def _handle_refusals(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if unrouted := request.match_info.http_exception:
                raise RefusedError(unrouted.status, _NO_SUCH_ROUTE)
            return await handler(request)
        except RefusedError as error:
            extra = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
            self._metrics.refusals.labels(error.status).inc()
            reason = json.dumps(str(error))[1:-1]  # ASCII, on one line.
            headers = {m.REASON_HEADER: reason} | extra.get(error.status, {})
            return web.json_response({"error": str(error)}, status=error.status, headers=headers)

    def _owner(self, request: web.Request) -> int:
        if self.keys:
            return self.keys.owner(request.headers)
        if not self._no_auth:
            refuse_forwarded(request.headers)
            refuse_foreign(request.headers)
        return 0

    def _serving(self) -> _Loaded:
        if self._draining or self._loaded is None:
            raise RefusedError(503, f"the verifier is {'stopping' if self._draining else 'still loading its model'}")
        if not self._loaded.backend.available:
            raise RefusedError(503, "the verifier's engine is restarting")
        return self._loaded

    async def _health(self, request: web.Request) -> web.Response:
        if self._draining or self._loaded is None:
            return web.json_response({"status": "draining" if self._draining else "loading"}, status=503)
        if self._loaded.passes.done():
            return web.json_response({"status": "failed"}, status=503)
        if not self._loaded.backend.available:
            return web.json_response({"status": "restarting"}, status=503)
        return web.json_response({"status": "ok"})

    async def _get_metrics(self, request: web.Request) -> web.Response:
        self._owner(request)
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _info(self, request: web.Request) -> web.Response:
        self._owner(request)
        response = web.json_response(self._serving().shared.info.to_json())
        response.enable_compression()
        return response

    async def _tokenizer(self, request: web.Request) -> web.Response:
        self._owner(request)
        response = web.json_response(text=self._serving().backend.tokenizer_json)
        response.enable_compression()
        return response

    async def _forget(self, request: web.Request) -> web.Response:
        owner = self._owner(request)
        scheduler = self._serving().shared.scheduler
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            if re.fullmatch("[0-9a-fA-F]{16}", digits := json.loads(await request.read())["scope"]):
                scheduler.forget(Scope(owner, int(digits, 16)))
                return web.Response(status=204)
        raise RefusedError(400, 'the body must be {"scope": "<16 hex digits>"}')

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        owner = self._owner(request)
        shared = self._serving().shared
        socket = EdgeSocket(self._limits)
        if socket.can_prepare(request).protocol != m.SUBPROTOCOL:  # Protocol 1 had no subprotocol.
            raise RefusedError(426, m.version_mismatch(edge=1))
        now = time.monotonic()
        conversation = Conversation(shared, owner, partial(self._check_open, owner), now)
        with self._admission.hold_slot(conversation, now):
            await socket.prepare(request)
            await serve_socket(conversation, socket, self._throttle)
        return socket

    def _check_open(self, owner: int) -> None:
        """Repeat the handshake's checks at each Open, since a socket carries many requests."""
        try:
            scheduler = self._serving().shared.scheduler
            if self.keys and owner not in self.keys:  # UNAVAILABLE closes the socket, and the next one gets a 401.
                raise RefusedError(401, "the API key has been removed")
            if scheduler.requests_of(owner) >= (limit := self._limits.requests_per_key):
                raise RefusedError(429, f"this key is at its limit of {limit} requests at once")
        except RefusedError as error:
            code = Code.OVERLOADED if error.status == 429 else Code.UNAVAILABLE
            raise ProtocolError(code, str(error), retry_after=1) from None


def _prepare(
    backend: Backend, draft: ServerDraft | None, cap: int
) -> tuple[int, int, dict[int, float], tuple[ServerDraft, DraftCosts] | None]:
    """Return the bytes for the target's caches, the context, the times of passes, and the draft with its costs."""
    try:
        budget = _reserve(backend, draft, cap)
        context = _longest_text(backend, budget)
        measured = calibrate(backend, budget, context)
        return budget, context, measured, (draft, calibrate_draft(draft, backend, context)) if draft else None
    except Exception as error:
        if not (draft and draft.optional):
            raise
        _log.warning("%s is not used", draft.name, extra={"fields": {"cause": str(error) or type(error).__name__}})
    draft.close()
    return _prepare(backend, None, cap)


def _reserve(backend: Backend, draft: ServerDraft | None, cap: int) -> int:
    """Return the bytes for the target's caches. A draft's weights and caches come out of the same `cap`."""
    if draft and cap:
        if (cap := cap - draft.weight_bytes) <= 0:
            size = f"{draft.weight_bytes / 2**20:.3g} MiB"
            raise InputError(f"the weights of {draft.name} take {size}, which leaves none of --cache-mb: raise it")
        own = draft.cache_bytes(_TYPICAL_TEXT)
        cap -= draft.reserve(max(1, cap * own // (own + max(own, backend.cache_bytes(_TYPICAL_TEXT)))))
    elif draft:
        draft.reserve()
    return backend.reserve(cap)


def _longest_text(backend: Backend, budget: int) -> int:
    """The context, cut to what the budget can hold for one request."""
    context = full = min(backend.info.context_length, m.MAX_TEXT)
    while backend.cache_bytes(context) > budget:
        if (context := 1 << (context - 1).bit_length() >> 1) < 16:
            needed = backend.cache_bytes(16) / 2**20
            raise InputError(f"the KV cache needs at least {needed:.3g} MiB: raise --cache-mb, or free some memory")
    if context < full:
        _log.warning("context cut to fit the KV budget", extra={"fields": {"context": context}})
    return context
