"""Takes one session to its end, with a transport on one side of it and the draft on the other."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from edge_runtime import schemes
from edge_runtime.draft import EdgeDraft
from edge_runtime.draft.worker import DraftWorker
from edge_runtime.options import Options
from edge_runtime.results import Piece, Stats
from edge_runtime.scope import scope_id
from edge_runtime.session import Session
from edge_runtime.target import Target, TargetCache
from edge_runtime.text.infill import Infill
from edge_runtime.text.prompt import Prompt
from edge_runtime.transport import Transport
from edge_runtime.transport.http import TransientError
from sqs_core.errors import InputError, ModelError, check_range
from sqs_core.wire.errors import Code, ProtocolError
from sqs_core.wire.messages import MAX_PREDICTION

_log = logging.getLogger(__name__)

_NOTICE_S = 10.0  # Without a token.
_STALE_INFO = (Code.WRONG_TARGET, Code.INVALID_REQUEST, Code.TOO_LARGE)  # Refusals that a new /v1/info may mend.
PAUSE_AT = 256  # Pieces.
_RESUME_AT = 64  # The reader has these to go on with while the request starts again.


class Backlog:
    """The pieces that a request has made and its reader has yet to take. A reader that falls behind pauses it."""

    def __init__(self) -> None:
        self.has_room = asyncio.Event()
        self.has_room.set()
        self._pieces = asyncio.Queue[Piece | None]()

    def put(self, piece: Piece | None) -> None:
        """None ends the stream. It never refuses a piece: the maker checks `has_room` between passes."""
        self._pieces.put_nowait(piece)
        if self._pieces.qsize() >= PAUSE_AT:
            self.has_room.clear()

    async def get(self) -> Piece | None:
        if self._pieces.qsize() <= _RESUME_AT:
            self.has_room.set()
        return await self._pieces.get()


@dataclass
class Driver:
    targets: TargetCache
    transport: Transport
    draft: EdgeDraft
    prompt: Prompt
    options: Options
    backlog: Backlog
    request_id: int  # 0 leaves it to chance.
    stats: Stats | None
    worker: DraftWorker | None = None  # Under `--draft auto` it depends on the target, and may come late.
    started_at: float = field(init=False)
    session: Session | None = None
    target: Target = field(init=False)  # The session's.

    async def run(self) -> None:
        self.worker = await self.draft.worker(self.options)
        self.started_at = perf_counter()  # An export takes minutes, and is no part of the request's time.
        try:
            await (self._run_remote() if self.options.scheme.uses_cloud else self._run_local(""))
        except TransientError as error:
            length = len(self.session.resumed().tokens) if self.session else 0
            if not (self.worker and self.options.fallback and length < self.worker.info.context_length):
                raise
            await self._run_local(str(error))
        finally:
            if self.session:
                self.session.close()

    async def _run_remote(self) -> None:
        """A refusal, at either end, may come from info that is out of date. So fetch that anew and try once more."""
        target = await self.targets.get()
        try:
            await self._attempt(target, check=True)
        except (ProtocolError, InputError, ModelError) as error:
            refused = isinstance(error, ProtocolError) and error.code in _STALE_INFO
            if (self.session and self.session.answer) or (isinstance(error, ProtocolError) and not refused):
                raise
            if (fresh := await self.targets.get(refresh=True)) is target and not refused:
                raise
            await self._attempt(fresh, check=False)

    async def _attempt(self, target: Target, check: bool) -> None:
        self.worker = await self.draft.worker(self.options)
        session = await self._begin(target, check)
        while not session.finish or session.pass_minimum():
            drafting = [self._draft(session, target)] if self.options.scheme.uses_draft and self.draft.name else []
            await _race(*drafting, self._carry(session))  # The draft must hear the first event.

    async def _carry(self, session: Session) -> None:
        """While the reader is behind, the verifier has no request, and neither deadline runs."""
        while not session.finish:
            await self.backlog.has_room.wait()
            await _race(self.transport.run(session, self.backlog.has_room), _watch(session))

    async def _draft(self, session: Session, target: Target) -> None:
        self.worker = self.worker or await self.draft.choice_for(target).join(session)
        await self.worker.run(session, self.prompt, self.options, target, self.backlog.has_room)

    async def _run_local(self, cause: str) -> None:
        assert self.worker is not None
        session = self.session or await self._begin(await self.worker.as_target(), check=False)
        if session.opening.grammar and not session.answer:
            raise TransientError(cause) if cause else InputError("a schema or a held call needs the verifier")
        session.go_local(self.worker.info, cause)
        alone = replace(self.options, scheme=schemes.LOCAL)
        while not session.finish or session.pass_minimum():
            await self.worker.run(session, self.prompt, alone, self.target, self.backlog.has_room)

    async def _begin(self, target: Target, check: bool) -> Session:
        self.session = await asyncio.to_thread(self._new_session, target, check)
        self.target = target
        return self.session

    def _new_session(self, target: Target, check: bool) -> Session:
        """It renders and tokenises, so it must not run on the event loop."""
        options = self.options
        encoder = target.encoder
        if isinstance(self.prompt, Infill) and not options.ignore_eos:
            options = replace(options, stop_token_ids=(*options.stop_token_ids, *encoder.infill.end_tokens))
        tokens = target.encode(self.prompt, options)
        prediction = encoder.encode_text(options.prediction) if options.prediction else []
        check_range("the number of tokens in a prediction", len(prediction), 0, MAX_PREDICTION)
        grammar = target.format.grammar(tokens, options)
        opening = options.opening(target.info, tokens, grammar=grammar, check=check)
        request_id = self.request_id or opening.request_id
        opening = replace(opening, request_id=request_id, scope=scope_id(options.cache_scope))
        parser = target.format.parser(tokens, options, encoder.is_chat(self.prompt, options.raw))
        return Session(target.info, opening, options, parser, self.backlog.put, self.started_at, prediction, self.stats)


async def _watch(session: Session) -> None:
    """A verifier can answer pings and yet send no token. Say so, and raise at the request's deadline."""
    timeout = session.options.token_timeout or float("inf")
    began = perf_counter()
    noticed = 0.0
    while (waited := perf_counter() - (since := max(began, session.last_token_at))) < timeout:
        if waited >= _NOTICE_S and noticed != since:
            noticed = since
            _log.warning("no token has come for %.0f s; still waiting (--token-timeout sets a deadline)", waited)
        await asyncio.sleep(min(1.0, timeout - waited))
    raise TransientError(f"no token came from the verifier for {timeout:g} s")


async def _race(*coroutines: Coroutine[Any, Any, None]) -> None:
    """Run until the first of them returns or raises, and then wait for the others to unwind."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
