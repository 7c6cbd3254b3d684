"""The draft's bundle, and the one thread that runs it for all requests, beside their text and never in its way."""

import asyncio
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from time import perf_counter
from weakref import WeakKeyDictionary

from tokenizers import Tokenizer

from edge_runtime import defaults
from edge_runtime.drafting import Event, Output, Report
from edge_runtime.drafting.backoff import NOT_READY
from edge_runtime.drafting.speculator import Speculator
from edge_runtime.drafting.timing import Timing
from edge_runtime.options import Options
from edge_runtime.session import Session
from edge_runtime.target import Target
from edge_runtime.text.infill import Infill
from edge_runtime.text.prompt import Prompt
from sqs_core.drafting.foreign import ForeignText
from sqs_core.drafting.model import Decoders
from sqs_core.drafting.pool import TreePool
from sqs_core.drafting.translation import Translation
from sqs_core.errors import InputError, check_range
from sqs_core.model.bundle import Bundle
from sqs_core.model.providers import choose
from sqs_core.vocabulary import same_ids
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_TEXT, Open

_STEPS_PER_TURN = 16  # For a request that has the thread to itself. Exit waits for the turn under way.


@dataclass(frozen=True)
class DraftSettings:
    provider: str = "auto"
    threads: int | None = None
    context: int | None = None
    draft_cache_mb: float = defaults.DRAFT_CACHE_MB

    def __post_init__(self) -> None:
        check_range("threads", 1 if self.threads is None else self.threads, 1, 4096)
        check_range("context", 2 if self.context is None else self.context, 2, 2**31 - 1)
        check_range("draft_cache_mb", self.draft_cache_mb, 0, 2**31)


class DraftWorker:
    def __init__(self, bundle: Bundle, settings: DraftSettings, timing: Timing) -> None:
        manifest = bundle.manifest
        choose(settings.provider, manifest)  # A provider that cannot work is refused now, not in mid-answer.
        context = min(settings.context or MAX_TEXT, manifest.context, MAX_TEXT)
        described = manifest.source, manifest.precision, "", context, "0", manifest.vocabulary
        self.info = Info(*described, sampling=manifest.sampling, features=("grammar",))
        self._bundle = bundle
        self._timing = timing
        self._decoders = Decoders(bundle, settings.provider, settings.threads, context)
        self._new_trees = partial(TreePool, self._decoders.new_model, context, settings.draft_cache_mb * 2**20)
        self._trees = self._new_trees()
        self._translations = WeakKeyDictionary[Target, Translation | None]()  # None if the ids agree.
        self._drafting: set[Future[Speculator]] = set()
        self._thread = ThreadPoolExecutor(1, "draft")

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def forget(self) -> None:
        """Drop every KV cache. That of a request under way goes when the request ends."""
        self._trees = self._new_trees()

    async def preload(self, for_hints: bool) -> None:
        """Load the weights before any request, and raise what is wrong with them."""
        await asyncio.wrap_future(self._thread.submit(self._decoders.new_model, self.info.vocabulary.size, for_hints))

    async def as_target(self) -> Target:
        """For when the draft writes alone."""
        return await asyncio.to_thread(lambda: self._alone)

    async def run(
        self, session: Session, prompt: Prompt, options: Options, target: Target, has_room: asyncio.Event
    ) -> None:
        """Draft for a session until cancelled, or until the draft alone has finished it."""
        loop = asyncio.get_running_loop()
        opening = session.resumed()
        events = deque[Event]()
        foreign = partial(self._read, target, opening, prompt, options)
        parts = self._trees, opening, session.end_tokens, self._timing, options, events, lambda: target.grammars
        made = self._thread.submit(Speculator, *parts, foreign)
        woken = asyncio.Event()

        def notify(event: Event) -> None:
            events.append(event)
            woken.set()

        def relay(connection: int, output: Output) -> None:
            if isinstance(output, int):
                session.receive_local(output, perf_counter())
                woken.set()
            else:
                session.send(connection, output)

        def flush() -> None:
            speculator = made.result()
            while (output := speculator.poll(perf_counter())) is not None:
                loop.call_soon_threadsafe(relay, speculator.connection, output)

        def turn() -> bool:
            """Run steps, and send what there is before and after each. Return whether more may be worth running."""
            flush()
            for _ in range(_STEPS_PER_TURN):
                if not made.result().step(perf_counter()):
                    return False
                flush()
                if session.finish or self._drafting != {made}:
                    break
            return True

        session.listen(notify)
        self._drafting.add(made)
        try:
            while options.scheme.uses_cloud or not session.finish:
                if not options.scheme.uses_cloud:
                    await has_room.wait()
                woken.clear()
                if not await loop.run_in_executor(self._thread, turn):
                    if not options.scheme.uses_cloud:
                        session.end_local()
                        break
                    if wake_at := made.result().wake_at:
                        loop.call_later(wake_at - perf_counter(), woken.set)
                    await woken.wait()
        finally:
            self._drafting.remove(made)
            report = self._thread.submit(lambda: made.result().finish())
            unready = not options.scheme.needs_draft and self._decoders.loading
            session.record(Report(NOT_READY) if unready else await asyncio.wrap_future(report))

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return self._bundle.tokenizer()

    @cached_property
    def _alone(self) -> Target:
        return Target(self.info, self._tokenizer)

    def _read(self, target: Target, opening: Open, prompt: Prompt, options: Options) -> ForeignText | None:
        """None if the draft's ids mean what the target's do. It runs on the draft's thread, so that no token waits."""
        ours, theirs = self.info.vocabulary, target.info.vocabulary
        if target not in self._translations:
            same = ours.fingerprint == theirs.fingerprint or same_ids(self._tokenizer, theirs)
            self._translations[target] = None if same else Translation(self._tokenizer, ours, target.tokenizer, theirs)
        if not (translation := self._translations[target]):
            return None
        tokens = encode_for_draft(self._alone, target, prompt, options)
        return ForeignText.read(translation, opening, tokens, self.info.context_length)


def encode_for_draft(draft: Target, target: Target, prompt: Prompt, options: Options) -> list[int] | None:
    """For a draft with another tokenizer. What is a chat to the target goes in the draft's own template. It blocks."""
    is_chat = target.encoder.is_chat(prompt, options.raw)
    if is_chat and isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    if is_chat or isinstance(prompt, str | Infill):
        with suppress(InputError):  # Its template may refuse a role, or tools.
            return draft.encode(prompt, replace(options, raw=not is_chat))
    return None
