"""What the requests of one client share: the target's tokenizer, the sockets and the draft."""

import asyncio
import os
from collections.abc import AsyncGenerator
from dataclasses import replace
from pathlib import Path
from typing import Any

from edge_runtime import defaults
from edge_runtime.backlog import Backlog
from edge_runtime.drafting.timing import Timing
from edge_runtime.drafting.worker import DraftSettings, DraftWorker
from edge_runtime.driver import Driver, encode
from edge_runtime.fetching import check_checkpoint, exported, in_background, learn_target
from edge_runtime.options import Options
from edge_runtime.picker import Picker, is_auto
from edge_runtime.results import Piece, Result, Stats
from edge_runtime.target import TargetCache
from edge_runtime.text.prompt import Prompt, PromptTooLongError
from edge_runtime.text.schemas import check_piece
from edge_runtime.transport import Transport
from edge_runtime.transport.http import Http, TransientError
from sqs_core.errors import InputError, check_range
from sqs_core.model.providers import choose
from sqs_core.model.store import obtain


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
        http = Http(url, api_key or os.environ.get("SQS_API_KEY"), ca_file, heartbeat_s=patience / 6)
        self.timing = Timing()
        self.targets = TargetCache(http, patience)
        self._transport = Transport(http, self.timing, patience)
        self._draft = os.environ.get("SQS_DRAFT") if draft is None else draft
        self._draft_settings = DraftSettings(**draft_settings)
        self._worker: DraftWorker | None = None
        self._picker: Picker | None = None
        self._opening_draft = asyncio.Lock()
        self._requests: set[asyncio.Task[None]] = set()

    async def aclose(self) -> None:
        for request in self._requests:
            request.cancel()
        await asyncio.gather(*self._requests, return_exceptions=True)
        if self._picker:
            self._picker.close()
        await self._transport.close()
        if self._worker:
            self._worker.close()
            self._worker = None

    async def load_draft(self, **given: Any) -> None:
        """Raise what is wrong with the draft that such requests would use. A request might just go on without it."""
        options = self._options(given)
        worker = await self._draft_worker(options)
        if self._picker and options.scheme.uses_draft and not worker:
            if not self._picker.has_begun:
                await self.generate([0], max_tokens=1)  # Only a request learns how long a pass takes.
            worker = await self._picker.settled()
        if worker:
            await worker.preload(for_hints=not options.scheme.needs_draft)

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
        settings = self._options(options)
        request = asyncio.create_task(self._answer(prompt, settings, backlog, request_id, stats))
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
        options = self._options(given)
        worker = await self._draft_worker(options)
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
            return target.info.context_length - len(await asyncio.to_thread(encode, target, prompt, options))
        except PromptTooLongError as error:
            return target.info.longest_prompt - error.length

    def _options(self, given: dict[str, Any]) -> Options:
        options = Options.given(given)
        scheme = options.scheme
        if not self._draft and (options.fallback or (scheme.uses_draft and not scheme.cloud_hints)):
            raise InputError("no draft is named: pass --draft or set SQS_DRAFT, or do without one by --scheme auto")
        return replace(options, sparsifier=options.chosen_sparsifier()) if scheme.drafter == "rounds" else options

    async def _draft_worker(self, options: Options) -> DraftWorker | None:
        """The draft, if such a request would use one."""
        if not self._draft or not (options.scheme.uses_draft or options.fallback):
            return None
        async with self._opening_draft:
            if not (self._worker or self._picker):
                if is_auto(self._draft):
                    self._picker = Picker(self._draft_settings, self.timing, self.targets)
                else:
                    self._worker = await self._open_named(str(self._draft), options)
        return await self._picker.worker(options) if self._picker else self._worker

    async def _open_named(self, name: str, options: Options) -> DraftWorker:
        """Find or export the bundle. Its weights are loaded later, so that no token waits for them."""
        provider = self._draft_settings.provider
        if not (bundle := await in_background(lambda: exported(name, provider))):
            choose(provider)  # One that cannot work is refused before the download.
            target = await learn_target(self.targets, options)
            await in_background(lambda: check_checkpoint(name, target))
            bundle = await in_background(lambda: obtain(name, provider=provider))
        return DraftWorker(bundle, self._draft_settings, self.timing)

    async def _answer(
        self, prompt: Prompt, options: Options, backlog: Backlog, request_id: int, stats: Stats | None
    ) -> None:
        worker = await self._draft_worker(options)  # An export takes minutes, and is no part of the request's time.
        picker = self._picker if options.scheme.uses_draft or options.fallback else None
        await Driver(self.targets, self._transport, worker, prompt, options, backlog, request_id, stats, picker).run()
