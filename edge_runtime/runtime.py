"""What the requests of one client share: the target's tokenizer, the sockets and the draft."""

import asyncio
import os
from collections.abc import AsyncGenerator
from dataclasses import replace
from pathlib import Path
from typing import Any

from edge_runtime import defaults
from edge_runtime.backlog import Backlog
from edge_runtime.draft import EdgeDraft
from edge_runtime.draft.worker import DraftSettings
from edge_runtime.drafting.timing import Timing
from edge_runtime.driver import Driver
from edge_runtime.options import Options
from edge_runtime.results import Piece, Result, Stats
from edge_runtime.scope import replace_account_scope, scope_id
from edge_runtime.target import TargetCache
from edge_runtime.text.prompt import Prompt, PromptTooLongError
from edge_runtime.text.schemas import check_piece
from edge_runtime.transport import Transport
from edge_runtime.transport.http import Http, TransientError
from sqs_core.errors import InputError, check_range


class Runtime:
    """The inside of a client, which `sqs-edge serve` and the benchmarks use too. It runs on one event loop."""

    def __init__(
        self,
        draft: str | Path | None = None,
        cloud: str | None = None,
        api_key: str | None = None,
        ca_file: str | Path | None = None,
        patience: float = defaults.PATIENCE_S,
        **draft_settings: Any,
    ) -> None:
        check_range("patience", patience, 0.1, 86400)
        url = cloud or os.environ.get("SQS_CLOUD") or defaults.CLOUD
        http = self._http = Http(url, api_key or os.environ.get("SQS_API_KEY"), ca_file, heartbeat_s=patience / 6)
        self.timing = Timing()
        self.targets = TargetCache(http, patience)
        self._transport = Transport(http, self.timing, patience)
        draft = os.environ.get("SQS_DRAFT") if draft is None else draft
        self._draft = EdgeDraft(draft, DraftSettings(**draft_settings), self.timing, self.targets)
        self._requests: set[asyncio.Task[None]] = set()

    async def aclose(self) -> None:
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
        self._draft.close()
        await self._transport.close()

    async def load_draft(self, **given: Any) -> None:
        """Raise what is wrong with the draft that such requests would use. A request might just go on without it."""
        await self._draft.load(_checked(given), lambda: self.generate([0], max_tokens=1))

    async def forget(self, **given: Any) -> None:
        """The edge forgets first, so that it has done so even if the verifier cannot be told."""
        options = Options.given(given)
        scope = await asyncio.to_thread(scope_id, options.cache_scope)
        if not options.cache_scope:  # No replica, and no verifier that misses the news, can serve the old one again.
            await asyncio.to_thread(replace_account_scope)
        self._draft.forget()
        if options.scheme.uses_cloud:
            await self._http.forget(scope)

    async def generate(self, prompt: Prompt, **options: Any) -> Result:
        result = [piece async for piece in self.stream(prompt, **options)][-1].result
        assert result is not None
        return result

    async def stream(
        self, prompt: Prompt, request_id: int = 0, stats: Stats | None = None, /, **options: Any
    ) -> AsyncGenerator[Piece, None]:
        """The request runs as a task of its own, so a slow reader delays neither pings nor drafting.

        `request_id` is 128 random bits, for the verifier's log. Requests that run at once must differ in it.
        `stats` is filled in as the request goes, for a caller that needs the counts of one that does not finish.
        """
        backlog = Backlog()
        settings = _checked(options)
        driver = Driver(self.targets, self._transport, self._draft, prompt, settings, backlog, request_id, stats)
        request = asyncio.create_task(driver.run())
        request.add_done_callback(lambda _: backlog.put(None))
        request.add_done_callback(self._requests.discard)
        self._requests.add(request)
        try:
            while (piece := await backlog.get()) is not None and not request.cancelled():
                await check_piece(piece, settings)
                yield piece
            if request.cancelled():
                raise InputError("this client is closed")
            request.result()
        finally:
            request.cancel()
            await asyncio.gather(request, return_exceptions=True)

    async def room(self, prompt: Prompt, **given: Any) -> int:
        options = _checked(given)
        worker = await self._draft.worker(options)
        if worker and not options.scheme.uses_cloud:
            target = await worker.as_target()
        else:
            try:
                target = await self.targets.get(refresh=not self.targets.confirmed)
                if worker:
                    await worker.pair(target)
            except TransientError:
                if not (worker and options.fallback):
                    raise
                target = await worker.as_target()
        try:
            return target.info.context_length - len(await asyncio.to_thread(target.encode, prompt, options))
        except PromptTooLongError as error:
            return target.info.longest_prompt - error.length


def _checked(given: dict[str, Any]) -> Options:
    """A sparsifier is made now, so that one which cannot be loaded fails before anything is sent."""
    options = Options.given(given)
    return replace(options, sparsifier=options.chosen_sparsifier()) if options.scheme.drafter == "rounds" else options
