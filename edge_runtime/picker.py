"""`--draft auto`: chooses a draft for the target, and fetches it while answers go on without it."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter

from edge_runtime import candidates
from edge_runtime.candidates import Candidate, Device, NoGainError, Speeds
from edge_runtime.drafting import Connected, Event, Report
from edge_runtime.drafting.backoff import NOT_READY
from edge_runtime.drafting.timing import Timing
from edge_runtime.drafting.worker import DraftSettings, DraftWorker
from edge_runtime.fetching import check_checkpoint, download_notice, exported, in_background, learn_target
from edge_runtime.options import Options
from edge_runtime.session import Session
from edge_runtime.target import Target, TargetCache
from sqs_core.errors import ModelError
from sqs_core.model import providers
from sqs_core.model.bundle import Bundle, is_bundle
from sqs_core.model.store import obtain
from sqs_core.plumbing.terminal import printable
from sqs_core.wire.messages import Ready

_log = logging.getLogger(__name__)

_RETRY_S = 600  # Before a candidate that failed is tried again for hints.


def is_auto(draft: str | Path | None) -> bool:
    """A bundle or a checkpoint in a folder called auto is a draft like any other."""
    return draft == "auto" and not (is_bundle(Path("auto")) or any(Path("auto").glob("*config.json")))


def find_device(settings: DraftSettings) -> Device:
    """It blocks: the first call on a machine compiles the kernels."""
    from sqs_core.model.hinting import default_threads
    from sqs_core.model.native.library import load_library
    from sqs_core.model.native.weights import NoKernelsError

    threads = settings.threads or default_threads()
    if providers.precision_for(settings.provider) != "int8":
        return Device(gpu=True, kernels=False, threads=threads)
    try:
        load_library()
    except NoKernelsError:
        return Device(gpu=False, kernels=False, threads=threads)
    return Device(gpu=False, kernels=True, threads=threads)


class Picker:
    """Hints can start at any token, so only a request that cannot do without a draft waits for the choice."""

    def __init__(self, settings: DraftSettings, timing: Timing, targets: TargetCache) -> None:
        providers.choose(settings.provider)  # One that cannot work is refused before any download.
        self._targets = targets
        self._new_choice = partial(_Choice, settings, timing)
        self._choice = self._new_choice(None)

    @property
    def has_begun(self) -> bool:
        return self._choice.task is not None

    def close(self) -> None:
        if self._choice.task:
            self._choice.task.cancel()
        if self._choice.worker:
            self._choice.worker.close()

    async def worker(self, options: Options) -> DraftWorker | None:
        """The draft with which a request starts. If there is none, `join` may yet bring one."""
        if not (options.scheme.needs_draft or options.fallback):
            return self._choice_for(self._targets.current).worker
        if not self._choice_for(self._targets.current).worker:
            await learn_target(self._targets, options)
        choice = self._choice_for(self._targets.current)
        await choice.make(None)
        if not choice.worker:
            raise ModelError(f"this request needs a draft, and {choice.failures}: name one with --draft")
        return choice.worker

    async def settled(self) -> DraftWorker | None:
        """Wait for any download and export that is under way."""
        choice = self._choice
        if choice.task:
            choice.awaited = True
            if choice.fetching:
                _say(f"waiting until {choice.fetching} is ready for later answers")
            await asyncio.wait([choice.task])
        return choice.worker

    async def join(self, session: Session, target: Target) -> DraftWorker:
        """Start the choice once the verifier says how long a pass takes. Return only when there is a draft."""
        choice = self._choice_for(target)
        opened_at = 0.0

        def notify(event: Event) -> None:
            nonlocal opened_at
            if isinstance(event, Connected):
                opened_at = perf_counter()
            elif isinstance(event.message, Ready) and (choice.task is None or choice.task.done()):
                speeds = Speeds(event.message.pass_us / 1e6, event.at - opened_at)
                choice.task = asyncio.create_task(choice.make(speeds))

        session.listen(notify)
        try:
            await choice.made.wait()
        except asyncio.CancelledError:
            session.record(Report(NOT_READY if choice.fetching else choice.note))
            raise
        assert choice.worker is not None
        return choice.worker

    def _choice_for(self, target: Target | None) -> "_Choice":
        if target is not self._choice.target:
            if self._choice.task:
                self._choice.task.cancel()
            self._choice = self._new_choice(target)  # The old draft goes when the last request that has it ends.
        return self._choice


class _Choice:
    """For one target. A draft stays once it is chosen. Until then each request reconsiders, as speeds change."""

    def __init__(self, settings: DraftSettings, timing: Timing, target: Target | None) -> None:
        self.target = target  # None if the draft must write alone before any verifier has been met.
        self.worker: DraftWorker | None = None
        self.made = asyncio.Event()
        self.task: asyncio.Task[None] | None = None
        self.fetching = ""  # The model that is being downloaded or exported.
        self.awaited = False  # Whether a caller is waiting for `task`.
        self.note = NOT_READY  # Why there is no draft.
        self._settings = settings
        self._timing = timing
        self._device: Device | None = None
        self._lock = asyncio.Lock()
        self._failed: dict[Candidate, tuple[float, str]] = {}  # When, and why.

    @property
    def failures(self) -> str:
        return "; ".join(cause for _, cause in self._failed.values())

    async def make(self, speeds: Speeds | None) -> None:
        """With no `speeds`, a request is waiting, and takes a draft whether or not that can gain."""
        async with self._lock:
            if self.worker:
                return
            try:
                wanted = await self._wanted(speeds)
            except NoGainError as error:
                if self.note == NOT_READY:
                    _say(f"none, as {error}")
                self.note = f"no draft can gain: {error}"
                return
            if speeds:
                since = perf_counter() - _RETRY_S
                wanted = [each for each in wanted if each not in self._failed or self._failed[each][0] < since]
            bundles = {each: await self._exported(each) for each in wanted}
            for candidate in sorted(wanted, key=lambda each: bundles[each] is None):
                try:
                    self.worker = await self._open(candidate, bundles[candidate], speeds)
                except Exception as error:  # The hub's client raises those of its HTTP library too.
                    cause = str(error) if candidate.model in str(error) else f"{candidate.model} failed ({error})"
                    self._failed[candidate] = perf_counter(), cause
                    _say(cause)
                else:
                    self.made.set()
                    return
            self.note = f"no draft could be had: {self.failures}"

    async def _wanted(self, speeds: Speeds | None) -> list[Candidate]:
        if self.target is None:
            known = [each for family in reversed(candidates.FAMILIES) for each in (family.chat, family.base)]
            return [each for each in known if await self._exported(each)] or known[:1]
        suited = candidates.for_target(self.target)
        if speeds is None:
            return suited
        suited = candidates.smaller(suited, self.target.info.model)
        self._device = self._device or await in_background(partial(find_device, self._settings))
        return candidates.gaining(suited, self._device, speeds)

    async def _exported(self, candidate: Candidate) -> Bundle | None:
        with suppress(ModelError, OSError):  # The export will meet the same fault, and report it.
            return await in_background(partial(exported, candidate.model, self._settings.provider))
        return None

    async def _open(self, candidate: Candidate, bundle: Bundle | None, speeds: Speeds | None) -> DraftWorker:
        name = candidate.model
        chosen = f"{name} for {self.target.info.model}" if self.target else name
        chosen += f" at {1000 * speeds.pass_s:.0f} ms a pass" if speeds else ""
        fetch = bundle is None
        if bundle is None:
            folder = await in_background(partial(check_checkpoint, name, self.target, quiet=True))
            quiet = speeds is not None and not self.awaited  # A progress bar would break up the text of an answer.
            meanwhile = ", while answers go on without it" if quiet else ""
            _say(f"{chosen}. It will be {download_notice(candidate, folder)}{meanwhile}", at_once=True)
            self.fetching = name
            try:
                bundle = await in_background(lambda: obtain(name, provider=self._settings.provider, quiet=quiet))
            finally:
                self.fetching = ""
        worker = DraftWorker(bundle, self._settings, self._timing)
        if self.target:
            await worker.pair(self.target)
        if not fetch:
            _say(chosen)
        return worker


def _say(message: str, *, at_once: bool = False) -> None:
    """As a warning, which is shown with no logging set up. The target's name is the verifier's text."""
    _log.warning("[draft: %s]", printable(" ".join(message.split())), extra={"at_once": at_once})
