"""The edge's draft model: which one it is, how it is fetched and loaded, and what a request does without it."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from edge_runtime.draft.choice import Choice, is_auto
from edge_runtime.draft.fetching import check_checkpoint, exported, in_background
from edge_runtime.draft.worker import DraftSettings, DraftWorker
from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from edge_runtime.target import Target, TargetCache
from edge_runtime.transport.http import TransientError
from sqs_core.errors import InputError
from sqs_core.model import providers
from sqs_core.model.store import obtain


class EdgeDraft:
    """One client's draft: a named one, one that is chosen for each target, or none."""

    def __init__(self, name: str | Path | None, settings: DraftSettings, timing: Timing, targets: TargetCache) -> None:
        self.name = str(name or "")
        self._is_auto = is_auto(name)
        self._settings = settings
        self._timing = timing
        self._targets = targets
        self._named: DraftWorker | None = None
        self._opening = asyncio.Lock()
        self._choice: Choice | None = None

    @property
    def _current(self) -> DraftWorker | None:
        return self._choice.worker if self._choice else self._named

    def close(self) -> None:
        if self._choice:
            self._choice.cancel()
        if self._current:
            self._current.close()
        self._named = self._choice = None

    def forget(self) -> None:
        if self._current:
            self._current.forget()

    async def worker(self, options: Options) -> DraftWorker | None:
        """The draft with which such a request starts. Hints can start at any token, so they wait for no choice."""
        scheme = options.scheme
        if not self.name and (options.fallback or (scheme.uses_draft and not scheme.cloud_hints)):
            raise InputError("no draft is named: pass --draft or set SQS_DRAFT, or do without one by --scheme auto")
        if not self.name or not (scheme.uses_draft or options.fallback):
            return None
        if not self._is_auto:
            async with self._opening:
                self._named = self._named or await self._open_named(options)
            return self._named
        worker = self.choice_for(self._targets.current).worker
        if worker or not (scheme.needs_draft or options.fallback):
            return worker
        await self._learn_target(options)
        return await self.choice_for(self._targets.current).require()

    async def load(self, options: Options, probe: Callable[[], Awaitable[object]]) -> None:
        """Raise what is wrong with the draft. `probe` runs a short request, from which a choice learns the speeds."""
        worker = await self.worker(options)
        if self._choice and options.scheme.uses_draft and not worker:
            if not self._choice.has_begun:
                await probe()
            worker = await self._choice.settled()
        if worker:
            await worker.preload(for_hints=not options.scheme.needs_draft)

    def choice_for(self, target: Target | None) -> Choice:
        if self._choice and self._choice.target is not target:
            self._choice.cancel()
            self._choice = None  # The old draft goes when the last request that has it ends.
        self._choice = self._choice or Choice(self._settings, self._timing, target)
        return self._choice

    async def _open_named(self, options: Options) -> DraftWorker:
        """Find or export the bundle. Its weights are loaded later, so that no token waits for them."""
        provider = self._settings.provider
        if not (bundle := await in_background(exported, self.name, provider)):
            providers.choose(provider)  # One that cannot work is refused before the download.
            await in_background(check_checkpoint, self.name, await self._learn_target(options))
            bundle = await in_background(obtain, self.name, provider=provider)
        return DraftWorker(bundle, self._settings, self._timing)

    async def _learn_target(self, options: Options) -> Target | None:
        """The target as it is now, for the disk's may be stale. None if the draft is to write alone."""
        try:
            if options.scheme.uses_cloud:
                await self._targets.get()  # Should the verifier be out of reach, `current` is then what the disk has.
                return await self._targets.get(refresh=True)
        except TransientError:
            if not options.fallback:
                raise
        return None
