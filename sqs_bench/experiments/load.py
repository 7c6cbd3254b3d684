"""Many edges on one verifier."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from sqs_bench.journal import Journal, Record
from sqs_bench.links import DIRECT
from sqs_bench.pass_time import PassTime
from sqs_bench.prompts import BenchPrompt
from sqs_bench.report import BenchmarkReport, Section, plots
from sqs_bench.rig import LinkedEdge, Pair, Rig, assemble
from sqs_bench.summary import Runs, per, percentile, where
from sqs_bench.verifier import read_metric
from sqs_core.errors import SqsError

_MEMORY_SAMPLES = 10


@dataclass(frozen=True)
class Load:
    pair: Pair
    prompts: Mapping[int, BenchPrompt]  # By the seed that a trace recorded each with. No two are the same.
    clients: Sequence[int]
    schemes: Sequence[str]  # The baseline first.
    seeded: Sequence[bool]
    requests: int  # For each client.
    repeats: int
    options: Mapping[str, Any]
    pass_time: PassTime | None = None  # Of a replay.
    link: str = DIRECT  # All the edges share it.

    async def run(self, journal: Journal) -> BenchmarkReport:
        steps = [
            (turn, clients, seeded, scheme)
            for turn, seeded, clients in product(range(self.repeats), self.seeded, self.clients)
            for scheme in self.schemes[:: -1 if turn % 2 else 1]
        ]
        plan = {_name(*step): step for step in steps}
        if any(name not in journal for name in plan):
            async with assemble(self.pair, [self.link]) as rig:
                journal["facts"] = rig.facts
                await journal.complete([(name, partial(self._measure, rig, *step)) for name, step in plan.items()])
        return self._report([journal[name] for name in plan], journal["facts"])

    async def _measure(self, rig: Rig, turn: int, clients: int, seeded: bool, scheme: str) -> Record:
        """One client stands for all, so that one copy of the draft does, and cache scopes keep them apart."""
        drafts = scheme != "cloud"
        async with rig.verifier(self.pass_time) as url, rig.edge(url, self.link, scheme, drafts=drafts) as edge:
            return await self._burst(edge, url, turn, clients, seeded, scheme)

    async def _burst(self, client: LinkedEdge, url: str, turn: int, clients: int, seeded: bool, scheme: str) -> Record:
        """Each edge has its own socket and KV cache, and sends its requests one after another."""
        runs: list[Record] = []
        errors = Counter[str]()
        memory: list[float] = []
        arrivals: list[float] = []
        spans: list[tuple[float, float]] = []  # For each edge, from its first token to its last.
        total = clients * self.requests
        prompts = list(self.prompts.items())
        options = {**self.options, "scheme": scheme, "repeatable": seeded}

        async def edge(number: int) -> None:
            own: list[float] = []
            for count in range(self.requests):
                # Each edge walks down the prompts from its own place, and forgets them before it meets one again.
                seed, prompt = prompts[(turn * total + number + count) % len(prompts)]
                try:
                    runs.append(
                        await client.run(
                            prompt,
                            lambda piece: None if piece.result else own.append(time.perf_counter()),
                            subscope=f" {number} {count // len(prompts)}",
                            seed=seed if self.pass_time else turn * total + count * clients + number,
                            **options,
                        )
                    )
                except SqsError as error:
                    errors[str(error)] += 1
                if (len(runs) + errors.total()) % max(1, total // _MEMORY_SAMPLES) == 0:
                    memory.append(await read_metric(url, "process_resident_memory_bytes"))
            arrivals.extend(own)
            spans.extend([(own[0], own[-1])] if own else [])

        started = time.perf_counter()
        await asyncio.gather(*map(edge, range(clients)))
        seconds = time.perf_counter() - started
        # Steady: from when the last edge has its first token until the first edge has its last.
        begin = max((span[0] for span in spans), default=0)
        end = min((span[1] for span in spans), default=0)
        return {
            "clients": clients,
            "seeded": seeded,
            "scheme": scheme,
            "seconds": seconds,
            "steady_s": max(0, end - begin),
            "steady_tokens": sum(begin + 0.002 < moment <= end + 0.002 for moment in arrivals),
            **{name: sum(run[name] for run in runs) for name in ("tokens", "passes")},
            **{name: [run[name] for run in runs] for name in ("first_token_s", "total_s")},
            "gaps": [gap for run in runs for gap in run["gaps"]],
            "errors": dict(errors),
            "resident_bytes": memory,
        }

    def _report(self, bursts: Runs, facts: Mapping[str, str]) -> BenchmarkReport:
        rows = [
            summarise(where(bursts, seeded=seeded), clients, scheme, min(self.clients), self.schemes[0])
            for seeded in self.seeded
            for clients in self.clients
            for scheme in self.schemes
        ]
        method = (
            f"Every edge has {'the real' if self.pair.draft else 'no'} draft and its own "
            f"cache scope, and all share the edge's cores. {self.requests} requests "
            f"an edge, of up to {self.options['max_tokens']} tokens, in each of {self.repeats} runs. Steady figures "
            "cover the time in which every edge is receiving tokens. Overall figures include the prefill before it and "
            "the tail after."
        )
        label = f"replayed at {self.pass_time}" if self.pass_time else "live"
        sections = []
        for seeded in self.seeded:
            own = where(rows, seeded=seeded)
            series = {
                scheme: {f"{row['clients']} clients": row["steady_per_s"] for row in where(own, scheme=scheme)}
                for scheme in self.schemes
            }
            title = "Seeded" if seeded else "Unseeded"
            plot = {f"load-{title.lower()}": plots.bars(f"{title}, {label}", "steady tokens a second, in all", series)}
            sections.append(Section(f"{title}, {label}", method, [_row(row) for row in own], plot))
        errors = sum((Counter(burst["errors"]) for burst in bursts), Counter[str]())
        sections.append(Section("Errors", table=[{"error": text, "requests": str(n)} for text, n in errors.items()]))
        sections.append(Section("The verifier's memory through each burst, in MB", table=[*map(_memory_row, bursts)]))
        outcome = f"{sum(len(burst['total_s']) for burst in bursts)} requests succeeded, and {errors.total()} failed."
        return BenchmarkReport(
            "Many edges, one verifier", facts, sections, {"summary": rows, "bursts": bursts}, outcome
        )


def summarise(bursts: Runs, clients: int, scheme: str, fewest: int, baseline: str) -> dict[str, Any]:
    def steady(clients: int, scheme: str) -> float:
        """0 where the edges overlapped too briefly to tell."""
        group = where(bursts, clients=clients, scheme=scheme)
        return per(group, "steady_tokens", "steady_s") if per(group, "steady_tokens", "tokens") > 0.25 else 0

    def overall(scheme: str) -> float:
        return per(where(bursts, clients=clients, scheme=scheme), "tokens", "seconds")

    own = where(bursts, clients=clients, scheme=scheme)
    return {
        "seeded": own[0]["seeded"],
        "clients": clients,
        "scheme": scheme,
        "steady_per_s": steady(clients, scheme),
        "overall_per_s": overall(scheme),
        "overall_to_baseline": overall(scheme) / (overall(baseline) or float("inf")),
        "to_baseline": steady(clients, scheme) / (steady(clients, baseline) or float("inf")),
        "to_fewest": steady(clients, scheme) / (steady(fewest, scheme) or float("inf")),
        "tokens_per_pass": per(own, "tokens", "passes"),
        **{
            f"{name}_percentiles": [
                percentile((x for burst in own for x in burst[name]), rank) for rank in (50, 95, 99)
            ]
            for name in ("first_token_s", "gaps", "total_s")
        },
    }


def _name(turn: int, clients: int, seeded: bool, scheme: str) -> str:
    return f"round {turn + 1}, {clients} clients, {'seeded' if seeded else 'unseeded'}, {scheme}"


def _row(row: Mapping[str, Any]) -> dict[str, str]:
    def spread(name: str) -> str:
        return ", ".join(f"{value:.2f}" for value in row[f"{name}_percentiles"])

    return {
        "clients": str(row["clients"]),
        "scheme": row["scheme"],
        "steady tokens/s": f"{row['steady_per_s']:.1f}" if row["steady_per_s"] else "n/a",
        "× cloud": f"{row['to_baseline']:.2f}" if row["to_baseline"] else "n/a",
        "× fewest clients": f"{row['to_fewest']:.2f}" if row["to_fewest"] else "n/a",
        "overall tokens/s": f"{row['overall_per_s']:.1f}",
        "overall × cloud": f"{row['overall_to_baseline']:.2f}",
        "tokens a pass": f"{row['tokens_per_pass']:.2f}",
        "first token, s: p50, p95, p99": spread("first_token_s"),
        "gap, s": spread("gaps"),
        "request, s": spread("total_s"),
    }


def _memory_row(burst: Mapping[str, Any]) -> dict[str, str]:
    samples = ", ".join(f"{size / 1e6:.0f}" for size in burst["resident_bytes"] if size)
    return {"clients": str(burst["clients"]), "scheme": burst["scheme"], "resident": samples}
