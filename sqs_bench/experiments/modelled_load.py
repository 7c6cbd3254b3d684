"""Many edges on one verifier, on a virtual clock: each way of drafting, at each number of users."""

import asyncio
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from statistics import fmean
from typing import Any

from tokenizers import Tokenizer

from edge_runtime.target import Target
from sqs_bench.experiments.contenders import BASELINE, BOTH_DRAFTS, NO_DRAFT, SERVER_DRAFT, Contender
from sqs_bench.journal import Journal, Record
from sqs_bench.replay.trace import read_trace
from sqs_bench.report import BenchmarkReport, Section, plots
from sqs_bench.rig import Pair
from sqs_bench.simulation.real_draft import RealDraft
from sqs_bench.simulation.users import Drafting, Hardware, Users
from sqs_bench.summary import Runs, per, percentile, where
from sqs_core.model.store import obtain

_BEST_CHAIN = "greedy chain in the verifier"
_LEGEND = {
    BASELINE: "plain streaming",
    NO_DRAFT: "no draft",
    SERVER_DRAFT: "the verifier's draft",
    "auto": "edges' drafts",
    BOTH_DRAFTS: "both drafts",
}


@dataclass(frozen=True)
class ModelledLoad:
    pair: Pair
    seeds: Sequence[int]  # Of the trace's prompts.
    clients: Sequence[int]
    schemes: Sequence[str]  # The baseline first, and named as in a comparison.
    requests: int  # For each client.
    repeats: int
    max_tokens: int
    hardware: Hardware
    edge_share: float

    async def run(self, journal: Journal, speed: float) -> BenchmarkReport:
        """The report says how many users each scheme can give `speed` tokens a second."""
        steps = product(range(self.repeats), self.clients, self.schemes)
        plan = {f"round {turn + 1}, {clients} clients, {name}": (turn, clients, name) for turn, clients, name in steps}
        if any(name not in journal for name in plan):
            await self._complete(journal, plan)
        return self._report([journal[name] for name in plan], journal["facts"], speed)

    async def _complete(self, journal: Journal, plan: Mapping[str, tuple[int, int, str]]) -> None:
        pair = self.pair
        assert pair.trace is not None
        trace = read_trace(pair.trace)
        info = replace(trace.info, sampling={}, features=("grammar", "full_stats"))
        target = Target(info, Tokenizer.from_str(trace.tokenizer_json))
        with ExitStack() as stack:
            drafts = {
                name: stack.enter_context(closing(RealDraft(obtain(name), trace, journal.folder)))
                for name in {pair.draft, pair.server_draft} - {""}
            }
            roles = {"draft": pair.draft, "server's draft": pair.server_draft}
            journal["facts"] = {role: drafts[name].name for role, name in roles.items() if name} | {
                "target": f"{info.model} in {info.precision}, replayed from {pair.trace.name}",
                "figures": "modelled",
            }

            async def measure(turn: int, clients: int, name: str) -> Record:
                await asyncio.sleep(0)  # Ctrl-C is taken here.
                scheme, edge_drafts, server_drafts, chain = Contender.named(name)
                drafting = Drafting(
                    scheme,
                    drafts.get(pair.draft) if edge_drafts else None,
                    self.edge_share if scheme == "auto" else 1,
                    drafts[pair.server_draft] if server_drafts else None,
                    chain,
                )
                packs = math.ceil(clients * self.requests / len(self.seeds))
                users = Users(clients, trace, target, self.hardware, drafting, self.max_tokens)
                record = users.measure(self.seeds, packs * len(self.seeds), turn)
                for draft in drafts.values():
                    draft.save()
                return {"turn": turn, "clients": clients, "scheme": name, **record}

            await journal.complete([(name, partial(measure, *step)) for name, step in plan.items()])

    def _report(self, runs: Runs, facts: Mapping[str, str], speed: float) -> BenchmarkReport:
        rows = [
            summarise(where(runs, clients=clients, scheme=name), where(runs, clients=clients, scheme=BASELINE))
            for clients in self.clients
            for name in self.schemes
        ]
        curves: dict[str, dict[float, float]] = {}
        for row in rows:
            name = row["scheme"]
            curve = curves.setdefault(_BEST_CHAIN if Contender.named(name).chain else _LEGEND.get(name, name), {})
            curve[row["clients"]] = max(row["each_per_s"], curve.get(row["clients"], 0))
        served = {name: users_served(curve, speed) for name, curve in curves.items()}
        hardware = self.hardware
        method = (
            f"The target takes {hardware.pass_time}. Edges are {hardware.link.rtt_ms:g} ms away, and step in "
            f"{hardware.edge_step_ms:g} ms. A user's speed includes the wait for each first token."
        )
        labelled = {f"{name}: {served[name]}": curve for name, curve in curves.items()}
        panel = plots.Panel("", "users", "tokens a second, for each", labelled, log_x=True, level=speed)
        plot = plots.lines([panel], f"Each user's speed, modelled, and the users served at {speed:g} tokens/s")
        capacity = [{"scheme": name, "users": count} for name, count in served.items()]
        sections = [
            Section("Modelled", method, [*map(_row, rows)], {"users": plot}),
            Section("Where the verifier's time goes", table=[*map(_usage_row, rows)]),
            Section(f"Users served at {speed:g} tokens a second each", table=capacity),
        ]
        data = {"summary": rows, "users_served": served, "runs": runs}
        return BenchmarkReport("Many edges, one verifier", facts, sections, data)


def summarise(runs: Runs, baseline: Runs) -> dict[str, Any]:
    """Both are of one number of clients, with a run for each repeat."""
    requests = [request | {"turn": run["turn"]} for run in runs for request in run["requests"]]
    plain = [request for run in baseline for request in run["requests"]]
    usage = {name: sum(run["usage"][name] for run in runs) for name in runs[0]["usage"]}
    ratios = [_total([run]) / _total([other]) for run, other in zip(runs, baseline, strict=True)]
    return {
        "clients": runs[0]["clients"],
        "scheme": runs[0]["scheme"],
        "steady_per_s": _total(runs),
        "to_baseline": _total(runs) / _total(baseline),
        "to_baseline_range": [min(ratios), max(ratios)],
        "each_per_s": per(runs, "steady_tokens", "waited_s"),
        "slowest_user": _slowest(requests, plain, ("turn", "user")),
        "slowest_prompt": _slowest(requests, plain, ("drafts", "seed")),
        "tokens_per_pass": per(requests, "tokens", "passes"),
        "rows_per_pass": 1 + per(requests, "verified", "passes"),
        "uplink_bits": 8 * per(requests, "uplink_bytes", "tokens"),
        "first_token_s_percentiles": [percentile((x["first_token_s"] for x in requests), n) for n in (50, 95, 99)],
        "per_pass": {name: amount / usage["passes"] for name, amount in usage.items() if name != "passes"},
    }


def users_served(speeds: Mapping[float, float], speed: float) -> str:
    """From each user's speed by the number of users. Between two of those, the seconds a token are taken as linear."""
    points = sorted(speeds.items())
    if points[-1][1] >= speed:
        return f"{points[-1][0]:g} or more"
    for (fewer, faster), (more, slower) in reversed([*pairwise(points)]):
        if faster >= speed:
            return str(math.floor(fewer + (more - fewer) * (1 / speed - 1 / faster) / (1 / slower - 1 / faster)))
    return f"under {points[0][0]:g}"


def _total(runs: Runs) -> float:
    return per(runs, "steady_tokens", "steady_s")


def _slowest(requests: Runs, plain: Runs, by: Sequence[str]) -> float:
    """The least speed of any group of requests, over that of the same prompts under plain streaming."""
    plain_s = {seed: fmean(x["total_s"] for x in where(plain, seed=seed)) for seed in {x["seed"] for x in plain}}
    groups: dict[tuple[Any, ...], list[dict[str, float]]] = {}
    for request in requests:
        if request["seed"] in plain_s:
            times = {"own": request["total_s"], "plain": plain_s[request["seed"]]}
            groups.setdefault(tuple(request[name] for name in by), []).append(times)
    return min((per(group, "plain", "own") for group in groups.values()), default=1)


def _row(row: Mapping[str, Any]) -> dict[str, str]:
    low, high = row["to_baseline_range"]
    return {
        "clients": str(row["clients"]),
        "scheme": row["scheme"],
        "tokens/s": f"{row['steady_per_s']:.0f}",
        "× cloud": f"{row['to_baseline']:.2f}" + f" ({low:.2f}–{high:.2f})" * (low < high),
        "each": f"{row['each_per_s']:.1f}",
        "slowest user, prompt": f"{row['slowest_user']:.2f}, {row['slowest_prompt']:.2f}",
        "tokens, rows a pass": f"{row['tokens_per_pass']:.2f}, {row['rows_per_pass']:.2f}",
        "first token, s: p50, p95, p99": ", ".join(f"{value:.2f}" for value in row["first_token_s_percentiles"]),
    }


def _usage_row(row: Mapping[str, Any]) -> dict[str, str]:
    usage = row["per_pass"]
    return {
        "clients": str(row["clients"]),
        "scheme": row["scheme"],
        "scored rows": f"{usage['scored_rows']:.0f}",
        "prefill rows": f"{usage['prefill_rows']:.0f}",
        "pass, ms": f"{1000 * usage['pass_s']:.1f}",
        "draft's steps, ms": f"{1000 * usage['step_s']:.1f}",
        "host, ms": f"{1000 * usage['host_s']:.1f}",
    }
