"""The real edge, the link emulator and the real verifier, each end on its own cores."""

import os
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from edge_runtime import AsyncClient, Piece, defaults
from edge_runtime.target import Target
from edge_runtime.transport.http import parse_url
from sqs_bench import machine
from sqs_bench.dilation import Dilation
from sqs_bench.emulator import Emulator
from sqs_bench.links import DIRECT, PRESETS, Profile
from sqs_bench.pass_time import PassTime
from sqs_bench.prompts import BenchPrompt, full_sampling
from sqs_bench.replay.trace import WARM_UP_SCHEMA, read_trace
from sqs_bench.verifier import fetch_target, running_replay, running_verifier, stated_costs
from sqs_core.errors import InputError
from sqs_core.model.store import obtain
from sqs_core.wire import messages as m

Run = dict[str, Any]  # What `LinkedEdge.run` measured. It goes into the JSON as it is.

_TIMED_STEPS = 8


@dataclass(frozen=True)
class Pair:
    draft: str  # Empty for none.
    target: str
    cloud: str | None = None  # A verifier that is already running, in place of `target`.
    verifier_flags: tuple[str, ...] = ()
    trace: Path | None = None  # A recording to replay, in place of `target`.
    server_draft: str = ""  # For a replay's verifier.


class LinkedEdge:
    """A client on a link of its own. Its cache scope is new, so the verifier remembers nothing that could serve it."""

    def __init__(self, client: AsyncClient, link: str, emulator: Emulator | None) -> None:
        self.client = client
        self._link = link
        self._emulator = emulator
        self._scope = secrets.token_hex(8)

    async def run(
        self, prompt: BenchPrompt, show: Callable[[Piece], None] | None = None, *, subscope: str = "", **options: Any
    ) -> Run:
        """Requests in another `subscope` share nothing. Wire bytes hold only for a request alone on the link."""
        ways = {"wire_bytes": self._emulator.up, "wire_down_bytes": self._emulator.down} if self._emulator else {}
        before = {name: way.bytes for name, way in ways.items()}
        run = await measure(self.client, prompt, show, cache_scope=self._scope + subscope, **options)
        run |= {"link": self._link, "wire_bytes": None, "wire_down_bytes": None}
        return run | {name: way.bytes - before[name] for name, way in ways.items()}

    async def warm_up(self, prompt: str | Sequence[int], **options: Any) -> None:
        await self.client.generate(prompt, **options, cache_scope=f"{self._scope} warm-up")

    async def time_draft_step(self) -> float:
        """Seconds for each token that the draft writes alone."""
        usual = full_sampling(defaults.TEMPERATURE)
        alone = await self.client.generate([0] * 4, scheme="local", max_tokens=_TIMED_STEPS, ignore_eos=True, **usual)
        return 1 / alone.stats.tokens_per_s


async def measure(
    client: AsyncClient, prompt: BenchPrompt, show: Callable[[Piece], None] | None = None, **options: Any
) -> Run:
    """A seed only shares the noise between runs here. It is not made `repeatable`, which would slow the baseline."""
    options = {**prompt.options, **full_sampling(options["temperature"]), "repeatable": False, **options}
    if prompt.prediction and options["scheme"] == "auto":
        options["prediction"] = prompt.prediction
    times = []
    origins = []
    started = time.perf_counter()
    async for piece in client.stream(prompt.text, **options):
        if show:
            show(piece)
        if piece.result is None:
            times.append(time.perf_counter())
            origins.append(piece.origin)
    assert piece.result is not None
    gaps = [later - earlier for earlier, later in pairwise(times)]
    # A pass ends with the one token that was not a draft. Those of the first pass took no time after the first token.
    with_first = next((index for index, origin in enumerate(origins) if origin != "accepted"), len(gaps))
    timings = {
        "first_token_s": times[0] - started,
        "decode_s": times[-1] - times[0],
        "decoded": len(gaps) - with_first,
        "total_s": times[-1] - started,
    }
    about = {"prompt": prompt.text, "kind": prompt.kind, "raw": prompt.raw, "scheme": options["scheme"]}
    outcome = {"text": piece.result.text, "token_ids": piece.result.token_ids, "gaps": [round(gap, 5) for gap in gaps]}
    return about | asdict(piece.result.stats) | timings | outcome


class Rig:
    """Makes verifiers and edges. The edges run in this process."""

    def __init__(self, pair: Pair, edge_cores: Sequence[int], cloud_cores: Sequence[int], schemas: bool) -> None:
        self.facts: dict[str, str] = {}
        self._pair = pair
        self._threads = len(edge_cores)
        self._cloud_cores = cloud_cores
        self._url = ""  # This and the next are of a live verifier.
        self.target: Target
        self._draft = ""
        if pair.draft:
            draft = obtain(pair.draft)
            self._draft = str(draft.folder)
            self.facts["draft"] = f"{draft.manifest.source} in {draft.manifest.precision}"
        self.server_draft = ""
        if pair.server_draft:
            draft = obtain(pair.server_draft)
            self.server_draft = str(draft.folder)
            self.facts["server's draft"] = f"{draft.manifest.source} in {draft.manifest.precision}"
        self._warm_up = {"prompt": [0] * 4, "max_tokens": 4, **full_sampling(defaults.TEMPERATURE)}
        self._warm_up |= {"json_schema": WARM_UP_SCHEMA} if schemas else {"ignore_eos": True}
        if pair.trace:
            trace = read_trace(pair.trace)
            answer = trace.warm_up
            settings = {"seed": answer.seed, "max_tokens": len(answer.tokens), **full_sampling(trace.temperature)}
            self._warm_up = {"prompt": answer.prompt.text, **answer.prompt.options, **settings}
            self.facts["target"] = f"{trace.info.model} in {trace.info.precision}, replayed from {pair.trace.name}"

    async def use_live(self, url: str) -> None:
        self._url = url
        self.target = await fetch_target(url)
        info = self.target.info
        self.facts["target"] = f"{info.model} in {info.precision} ({info.runtime})"

    async def stated_costs(self) -> m.Ready:
        return await stated_costs(self._url, self.target.info)

    def dilation(self, step_ms: float) -> Dilation:
        return Dilation.for_step(obtain(self.server_draft), len(self._cloud_cores), step_ms)

    @asynccontextmanager
    async def verifier(self, pass_time: PassTime | None = None, flags: Sequence[str] = ()) -> AsyncIterator[str]:
        """Yield the URL of the live verifier, or else of a new one that replays the trace at `pass_time`."""
        if self._url:
            yield self._url
        else:
            assert self._pair.trace and pass_time
            async with running_replay(self._pair.trace, pass_time, flags, self._cloud_cores) as url:
                yield url

    @asynccontextmanager
    async def edge(
        self, url: str, link: str, scheme: str, *, drafts: bool = True, profile: Profile | None = None
    ) -> AsyncIterator[LinkedEdge]:
        """Yield an edge that is connected and has its draft loaded, but has seen none of the benchmark's prompts."""
        async with AsyncExitStack() as stack:
            emulator = None
            if link != DIRECT:
                address = parse_url(url)
                emulator = Emulator(address.host or "", address.port or 80, PRESETS["lan"])
                await emulator.start()
                stack.push_async_callback(emulator.close)
                url = emulator.url + address.raw_path
            client = AsyncClient(self._draft if drafts else "", url, threads=self._threads)
            await stack.enter_async_context(client)
            await client.room([0], scheme="cloud")  # The tokenizer would take minutes over the slowest links.
            if emulator:
                emulator.profile = profile or PRESETS[link]
            edge = LinkedEdge(client, link, emulator)
            if drafts and self._draft:
                # Hints never wait for the draft to load, but the draft alone does.
                await edge.warm_up(**self._warm_up, scheme=scheme)
                await edge.time_draft_step()
            await edge.warm_up(**self._warm_up, scheme=scheme)
            yield edge


@asynccontextmanager
async def assemble(pair: Pair, links: Sequence[str], *, schemas: bool = False) -> AsyncIterator[Rig]:
    """With `schemas`, edges warm up with one."""
    if pair.cloud and parse_url(pair.cloud).scheme == "https" and set(links) != {DIRECT}:
        raise InputError(f"the emulator cannot stand in front of TLS: with an https verifier, use --links {DIRECT}")
    cores = machine.cores()
    split = max(1, len(cores) // 2)
    edge_cores = cores[:split]
    cloud_cores = cores[split:] or cores
    rig = Rig(pair, edge_cores, cloud_cores, schemas)
    async with AsyncExitStack() as stack:
        if not pair.trace:
            own = running_verifier(pair.target, pair.verifier_flags, cloud_cores)
            await rig.use_live(str(parse_url(pair.cloud)) if pair.cloud else await stack.enter_async_context(own))
        pinned = machine.pin(os.getpid(), edge_cores) and edge_cores != cloud_cores
        stack.callback(machine.pin, os.getpid(), cores)
        placing = f"{len(edge_cores)} for the edge" + f" and {len(cloud_cores)} for the verifier" * (not pair.cloud)
        rig.facts["cores"] = f"{placing}, {'pinned' if pinned else 'not pinned'}"
        rig.facts["figures"] = "replayed" if pair.trace else "live"
        yield rig
