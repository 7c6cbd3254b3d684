"""Schemes on links, each beside the verifier's fastest plain streaming. The target is live, or replayed at any pace."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from edge_runtime.options import Options
from sqs_bench import machine
from sqs_bench.dilation import Dilation
from sqs_bench.experiments import peers
from sqs_bench.experiments.contenders import Contender
from sqs_bench.journal import Journal, Record
from sqs_bench.links import PRESETS
from sqs_bench.pass_time import PassTime
from sqs_bench.prompts import BenchPrompt, any_schema
from sqs_bench.rig import LinkedEdge, Pair, Rig, Run, assemble
from sqs_bench.verifier import read_metric
from sqs_core.errors import SqsError

_COUNTERS = "sqs_host_seconds", "sqs_draft_step_seconds_count"
_SETTLE_S = 0.1  # For the draft to end the step that it was in when its answer ended.


@dataclass(frozen=True)
class Line:
    """One line of the table: a link and, for a replayed target, its pace."""

    link: str
    pass_time: PassTime | None = None

    @property
    def name(self) -> str:
        return f"{self.pass_time.pass_ms:g} ms, {self.link}" if self.pass_time else self.link


@dataclass(frozen=True)
class Comparison:
    pair: Pair
    prompts: Mapping[int, BenchPrompt]  # By seed. No two are the same.
    lines: Sequence[Line]
    schemes: Sequence[str]  # The baseline first. Each names a `Contender`.
    options: Mapping[str, Any]
    repeats: int
    llama_command: Sequence[str] = ()
    vllm_url: str | None = None
    llama_urls: Sequence[str] = ()
    step_ms: float | None = None  # Of the server's draft on the GPU that a dilated replay stands for.

    async def run(self, journal: Journal) -> list[Record]:
        """Return a record for each repeat, line and prompt, with a run of every scheme."""
        plan = {
            f"{line.name}, prompt {seed + 1}" + f", repeat {repeat + 1}" * (self.repeats > 1): (repeat, line, seed)
            for repeat in range(self.repeats)
            for line in self.lines
            for seed in self.prompts
        }
        if any(name not in journal for name in plan):
            cores = machine.cores()
            links = [line.link for line in self.lines]
            schemas = any_schema(self.prompts.values())
            async with assemble(self.pair, links, schemas=schemas) as rig, AsyncExitStack() as stack:
                runner = _ComparisonRun(self, rig, stack, cores)
                journal["facts"] = rig.facts
                await journal.complete([(name, partial(runner.run, *step)) for name, step in plan.items()])
        return [journal[name] for name in plan]


class _ComparisonRun:
    """Each repeat, line and scheme has a new edge, so no draft or cache scope meets a prompt twice."""

    def __init__(self, plan: Comparison, rig: Rig, stack: AsyncExitStack, cores: Sequence[int]) -> None:
        self._plan = plan
        self._rig = rig
        self._stack = stack  # Holds the current line's edges and, for a replay, their verifiers.
        self._cores = cores
        self._current: tuple[int, Line] | None = None
        self._edges: dict[str, LinkedEdge] = {}
        self._dilated: dict[str, str] = {}  # The URLs of the verifiers that run slowed down, by scheme.
        self._dilation = Dilation(1)
        if plan.step_ms:
            self._dilation = rig.dilation(plan.step_ms)
            rig.facts["figures"] = f"dilated by {self._dilation.factor:.2f}, where the verifier has a draft"

    async def run(self, repeat: int, line: Line, seed: int) -> Record:
        plan = self._plan
        if self._current != (repeat, line):
            await self._set_up(line)
            self._current = repeat, line
        # Each goes first as often, so drift favours none.
        turn = (list(plan.prompts).index(seed) + repeat) % len(plan.schemes)
        runs = [await self._run(scheme, seed) for scheme in (*plan.schemes[turn:], *plan.schemes[:turn])]
        if line.pass_time and any(run["token_ids"] != runs[0]["token_ids"] for run in runs):
            raise SqsError(f"the schemes gave different replayed texts for prompt {seed + 1}, which is a bug in sqs-sd")
        record: Record = {"runs": [run | {"line": line.name} for run in runs], "peers": {}}
        if not line.pass_time:
            record["costs"] = {"row_s": (await self._rig.stated_costs()).row_us / 1e6}
        if (repeat, line) == (0, plan.lines[0]):
            record["peers"] = await self._run_peers(seed)
        return record

    async def _set_up(self, line: Line) -> None:
        await self._stack.aclose()
        for name in self._plan.schemes:
            scheme, edge_drafts, server_drafts, chain = Contender.named(name)
            flags = [f"--draft={self._rig.server_draft}"] * server_drafts + [f"--chain={chain}"] * bool(chain)
            pass_time = line.pass_time
            profile = None
            dilated = server_drafts and bool(self._plan.step_ms)
            if dilated and pass_time:
                pass_time = self._dilation.of_pass(pass_time)
                profile = self._dilation.of_link(PRESETS[line.link]) if line.link in PRESETS else None
            url = await self._stack.enter_async_context(self._rig.verifier(pass_time, flags=flags))
            edge = self._rig.edge(url, line.link, scheme, drafts=edge_drafts, profile=profile)
            self._edges[name] = await self._stack.enter_async_context(edge)
            if dilated:
                self._dilated[name] = url

    async def _run(self, name: str, seed: int) -> Run:
        contender = Contender.named(name)
        options = {**self._plan.options, "scheme": contender.scheme, "seed": seed}
        url = self._dilated.get(name)
        before = [await read_metric(url, metric) for metric in _COUNTERS] if url else []
        run = await self._edges[name].run(self._plan.prompts[seed], **options)
        if url:
            host_s, steps = [await read_metric(url, each) - old for each, old in zip(_COUNTERS, before, strict=True)]
            run = self._dilation.undo(run, host_s) | {"host_s": host_s, "server_steps": steps}
        if contender.edge_drafts:
            await asyncio.sleep(_SETTLE_S)
        return run | {"scheme": name, "seed": seed}

    async def _run_peers(self, seed: int) -> dict[str, Record]:
        """They apply no chat template, so they get the prompt as the target sees it."""
        plan = self._plan
        records: dict[str, Record] = {}
        if plan.llama_command or plan.vllm_url or plan.llama_urls:
            target = self._rig.target
            prompt = plan.prompts[seed]
            tokens = target.encoder.encode(prompt.text, Options(raw=prompt.raw), target.info.longest_prompt)
            settings = plan.options["max_tokens"], plan.options["temperature"]
            if plan.llama_command:
                text = target.tokenizer.decode(tokens, skip_special_tokens=False)
                records[peers.LLAMA_CPP] = peers.llama_cpp(plan.llama_command, self._cores, text, *settings, seed)
            if plan.vllm_url:
                records[peers.VLLM] = await peers.vllm(plan.vllm_url.rstrip("/"), tokens, *settings)
            for url in plan.llama_urls:
                name = f"{peers.LLAMA_SERVER} at {url}"
                records[name] = await peers.llama_server(url.rstrip("/"), tokens, *settings, seed)
        return records
