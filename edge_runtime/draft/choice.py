"""`--draft auto`: chooses a draft for the target, and fetches it while answers go on without it."""

import asyncio
import logging
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from edge_runtime.draft.fetching import check_checkpoint, download_notice, exported, in_background
from edge_runtime.draft.worker import DraftSettings, DraftWorker
from edge_runtime.drafting import Connected, Event, Report
from edge_runtime.drafting.backoff import NOT_READY
from edge_runtime.drafting.timing import Timing
from edge_runtime.session import Session
from edge_runtime.target import Target
from sqs_core.drafting import candidates
from sqs_core.drafting.candidates import Candidate, NoGainError
from sqs_core.errors import ModelError
from sqs_core.model import providers
from sqs_core.model.bundle import Bundle, is_bundle
from sqs_core.model.store import obtain
from sqs_core.plumbing.terminal import printable
from sqs_core.wire.messages import Ready

_log = logging.getLogger(__name__)

_RETRY_S = 600  # Before a candidate that failed is tried again for hints.
_MAX_ROUND_TRIP_PASSES = 5  # docs/benchmarks.md has the grounds, under "Where plain streaming wins".


def is_auto(draft: str | Path | None) -> bool:
    """A bundle or a checkpoint in a folder called auto is a draft like any other."""
    return draft == "auto" and not (is_bundle(Path("auto")) or any(Path("auto").glob("*config.json")))


class _Speeds(NamedTuple):
    pass_s: float
    round_trip_s: float


class Choice:
    """For one target. A draft stays once it is chosen. Until then each request reconsiders, as speeds change."""

    def __init__(self, settings: DraftSettings, timing: Timing, target: Target | None) -> None:
        providers.choose(settings.provider)  # One that cannot work is refused before any download.
        self.target = target  # None if the draft must write alone before any verifier has been met.
        self.worker: DraftWorker | None = None
        self._settings = settings
        self._timing = timing
        self._made = asyncio.Event()
        self._lock = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None
        self._fetching = ""  # The model that is being downloaded or exported.
        self._awaited = False  # Whether a caller is waiting for `_task`.
        self._note = NOT_READY  # Why there is no draft.
        self._failed: dict[Candidate, tuple[float, str]] = {}  # When, and why.

    @property
    def has_begun(self) -> bool:
        return self._task is not None

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def require(self) -> DraftWorker:
        """For a request that cannot do without a draft."""
        await self._make(None)
        if not self.worker:
            raise ModelError(f"this request needs a draft, and {self._failures}: name one with --draft")
        return self.worker

    async def settled(self) -> DraftWorker | None:
        """Wait for any download and export that is under way."""
        if self._task:
            self._awaited = True
            if self._fetching:
                _say(f"waiting until {self._fetching} is ready for later answers")
            await asyncio.wait([self._task])
        return self.worker

    async def join(self, session: Session) -> DraftWorker:
        """Start to choose once the verifier says how long a pass takes. Return only when there is a draft."""
        opened_at = 0.0

        def notify(event: Event) -> None:
            nonlocal opened_at
            if isinstance(event, Connected):
                opened_at = perf_counter()
            elif isinstance(event.message, Ready) and (self._task is None or self._task.done()):
                self._task = asyncio.create_task(self._make(_Speeds(event.message.pass_us / 1e6, event.at - opened_at)))

        session.listen(notify)
        try:
            await self._made.wait()
        except asyncio.CancelledError:
            session.record(Report(NOT_READY if self._fetching else self._note))
            raise
        assert self.worker is not None
        return self.worker

    @property
    def _failures(self) -> str:
        return "; ".join(cause for _, cause in self._failed.values())

    async def _make(self, speeds: _Speeds | None) -> None:
        """With no `speeds`, a request is waiting, and takes a draft whether or not that can gain."""
        async with self._lock:
            if self.worker:
                return
            try:
                wanted = await self._wanted(speeds)
            except NoGainError as error:
                if self._note == NOT_READY:
                    _say(f"none, as {error}")
                self._note = f"no draft can gain: {error}"
                return
            bundles = {each: await self._exported(each) for each in wanted}
            for candidate in sorted(wanted, key=lambda each: bundles[each] is None):
                try:
                    self.worker = await self._open(candidate, bundles[candidate], speeds)
                except Exception as error:  # The hub's client raises those of its HTTP library too.
                    cause = str(error) if candidate.model in str(error) else f"{candidate.model} failed ({error})"
                    self._failed[candidate] = perf_counter(), cause
                    _say(cause)
                else:
                    self._made.set()
                    return
            self._note = f"no draft could be had: {self._failures}"

    async def _wanted(self, speeds: _Speeds | None) -> list[Candidate]:
        if self.target is None:
            known = [each for family in reversed(candidates.FAMILIES) for each in (family.chat, family.base)]
            return [each for each in known if await self._exported(each)] or known[:1]
        suited = candidates.for_target(self.target.tokenizer, self.target.info.vocabulary)
        if speeds is None:
            return suited
        suited = candidates.smaller(suited, self.target.info.model)
        if speeds.round_trip_s > _MAX_ROUND_TRIP_PASSES * speeds.pass_s:
            figures = f"{1000 * speeds.round_trip_s:.0f} ms a round trip, against {1000 * speeds.pass_s:.1f} a pass"
            raise NoGainError(f"hints would come too late ({figures})")
        since = perf_counter() - _RETRY_S
        return [each for each in suited if each not in self._failed or self._failed[each][0] < since]

    async def _exported(self, candidate: Candidate) -> Bundle | None:
        with suppress(ModelError, OSError):  # The export will meet the same fault, and report it.
            return await in_background(exported, candidate.model, self._settings.provider)
        return None

    async def _open(self, candidate: Candidate, bundle: Bundle | None, speeds: _Speeds | None) -> DraftWorker:
        name = candidate.model
        chosen = f"{name} for {self.target.info.model}" if self.target else name
        chosen += f" at {1000 * speeds.pass_s:.0f} ms a pass" if speeds else ""
        if self.target and not candidates.has_relative(self.target.tokenizer):
            chosen += ", as no draft of that model's own family is known"
        if bundle:
            _say(chosen)
        else:
            folder = await in_background(check_checkpoint, name, self.target, quiet=True)
            quiet = speeds is not None and not self._awaited  # A progress bar would break up the text of an answer.
            meanwhile = ", while answers go on without it" if quiet else ""
            _say(f"{chosen}. It will be {download_notice(candidate, folder)}{meanwhile}", at_once=True)
            self._fetching = name
            try:
                bundle = await in_background(obtain, name, provider=self._settings.provider, quiet=quiet)
            finally:
                self._fetching = ""
        return DraftWorker(bundle, self._settings, self._timing)


def _say(message: str, *, at_once: bool = False) -> None:
    """As a warning, which is shown with no logging set up. The target's name is the verifier's text."""
    _log.warning("[draft: %s]", printable(" ".join(message.split())), extra={"at_once": at_once})
