"""The report of a comparison."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from sqs_bench.experiments import peers
from sqs_bench.experiments.compare import Comparison, Line
from sqs_bench.experiments.contenders import BASELINE, NO_DRAFT, Contender
from sqs_bench.journal import Record
from sqs_bench.links import PRESETS
from sqs_bench.report import BenchmarkReport, Section, plots
from sqs_bench.summary import FEWEST_PROMPTS, Estimate, Runs, by_prompt, per, percentile, speed, where
from sqs_core.wire.messages import Source

_WORTHWHILE = 1.05


def report(plan: Comparison, records: Sequence[Record], facts: Mapping[str, str]) -> BenchmarkReport:
    runs = [run for record in records for run in record["runs"]]
    label = "dilated" if plan.step_ms else "replayed" if plan.pair.trace else "live"
    rows = [summarise(runs, line, scheme) for line in plan.lines for scheme in plan.schemes]
    ratios = {
        scheme: {_axis_label(row): row["ratio"] for row in where(rows, scheme=scheme)} for scheme in plan.schemes[1:]
    }
    plot = plots.bars(f"Speed beside the cloud alone, {label}", "× the cloud alone", ratios, level=1)
    theirs = {peer: [each["peers"][peer] for each in records if each["peers"]] for peer in records[0]["peers"]}
    costs = None if plan.pair.trace else _costs(runs, records)
    sections = [
        Section(f"Speed-up, {label}", _method(plan), _headline(rows), {"speed-up": plot}),
        Section("Speed", table=[_speed_row(row) for row in rows]),
        Section("What the dilated runs spent", table=[_dilated_row(row) for row in rows if row["dilated"]]),
        Section("Speed-up by kind of prompt", table=_by_kind(plan, runs)),
        Section(
            "Tokens earned by each source",
            "Shares of all delivered tokens. The target drew the rest, one in each pass.",
            [_sources_row(row) for row in rows if _is_ours(row["scheme"])],
        ),
        Section(
            "Bits for each delivered token",
            "The paper's formula and our payload cover the same drafted tokens, on the uplink. "
            "The wire adds framing, the prompt, any prediction, and WebSocket, TCP and IP headers.",
            [_bits_row(row) for row in rows],
        ),
        *(_beside(plan, runs, peer, each) for peer, each in theirs.items()),
        *([_costs_section(costs)] if costs else []),
        Section("Answers", table=[_answer_row(run) for run in where(runs, line=plan.lines[0].name)], folded=True),
    ]
    data = {"summary": rows, "costs": costs, "runs": runs, "peers": theirs}
    enough = len(plan.prompts) >= FEWEST_PROMPTS
    verdict = advice(rows) if enough else f"Run {FEWEST_PROMPTS} or more prompts for advice."
    return BenchmarkReport("Does speculation pay here?", facts, sections, data, verdict)


def summarise(runs: Runs, line: Line, scheme: str) -> dict[str, Any]:
    runs = where(runs, line=line.name)
    own = where(runs, scheme=scheme)
    is_auto = Contender.named(scheme).scheme == "auto"
    has_share = scheme == "auto" and where(runs, scheme=NO_DRAFT)
    earned = sum((Counter(run["accepted_from"]) for run in own), Counter[str]())
    tokens = sum(run["tokens"] for run in own)
    emulated = own[0]["wire_bytes"] is not None
    return {
        "line": line.name,
        "link": line.link,
        "pace": line.pass_time,
        "scheme": scheme,
        "tokens_per_s": speed(by_prompt(own)),
        "ratio": _ratio(runs, scheme, BASELINE),
        "edge_share": _ratio(runs, scheme, NO_DRAFT) if has_share else None,
        # Without the verifier's own Python put back at full size.
        "dilated": _dilated(own) if "dilated_s" in own[0] else None,
        "server_draft_share": per(own, "server_draft_s", "decode_s"),
        "first_token_s": median(run["first_token_s"] for run in own),
        "first_token_delay_s": median(
            run["first_token_s"] - base["first_token_s"]
            for run, base in zip(own, where(runs, scheme=BASELINE), strict=True)
        ),
        "gap_p95_s": percentile((gap for run in own for gap in run["gaps"]), 95),
        "tokens_per_pass": per(own, "tokens", "passes"),
        "hints_per_pass": per(own, "verified", "passes"),
        "acceptance": per(own, "accepted", "verified"),
        "earned": {source: count / tokens for source, count in earned.items()},
        "resampling_rate": per(own, "resampled", "tokens"),
        "paper_bits": per(own, "paper_bits", "tokens"),
        "payload_bits": per(own, "uplink_bits", "tokens"),
        "wire_bits": 8 * per(own, "wire_bytes", "tokens") if emulated else None,
        "wire_down_bits": 8 * per(own, "wire_down_bytes", "tokens") if emulated else None,
        # Under auto, `drafted` may count the cloud's own hints, which cost no bits.
        "payload_bits_per_draft": None if is_auto else per(own, "uplink_bits", "drafted"),
    }


def _is_ours(name: str) -> bool:
    """Whether it is one of our ways to speculate, and not something to set those beside."""
    return name not in (BASELINE, "local") and not Contender.named(name).chain


def _dilated(runs: Runs) -> dict[str, float]:
    return {
        "tokens/s with the host shrunk too": per(runs, "decoded", "dilated_s"),
        "steps a pass": per(runs, "server_steps", "passes"),
        "a step, ms": 1000 * per(runs, "server_draft_s", "server_steps"),
        "the host, ms a pass": 1000 * per(runs, "host_s", "passes"),
    }


def advice(rows: Runs) -> str:
    """Name the scheme that is fastest over all, and the lines on which it beats the baseline beyond doubt."""
    schemes = dict.fromkeys(row["scheme"] for row in rows if _is_ours(row["scheme"]))
    best = max(schemes, key=lambda scheme: sum(row["ratio"].value for row in where(rows, scheme=scheme)), default=None)
    ratios = {row["line"].replace(", ", " over "): row["ratio"] for row in where(rows, scheme=best)}
    wins = {line: ratio for line, ratio in ratios.items() if ratio.low > 1 and ratio.value >= _WORTHWHILE}
    if not wins:
        return f"Use --scheme {BASELINE}: no scheme was clearly faster than plain streaming on these links."
    gains = ", ".join(f"{ratio.value:.2f}× on {line}" for line, ratio in wins.items())
    if others := [line for line in ratios if line not in wins]:
        gains += f", with no clear gain on {', '.join(others)}"
    choice = str(best).replace(", ", " with ")
    return f"Use --scheme {choice}: beside plain streaming it ran at {gains}."


def _ratio(runs: Runs, scheme: str, baseline: str) -> Estimate:
    return speed(by_prompt(where(runs, scheme=scheme)), by_prompt(where(runs, scheme=baseline)))


def _method(plan: Comparison) -> str:
    repeats = f", {plan.repeats} times over" * (plan.repeats > 1)
    text = (
        f"{len(plan.prompts)} prompts of up to {plan.options['max_tokens']} new tokens, at temperature "
        f"{plan.options['temperature']}, in interleaved runs{repeats}. Speeds count from the first token, and first "
        "tokens (medians) from the start of the request, on an open connection. The edge's share is the speed of auto "
        "with its draft over that without. Intervals are 95% bootstrap intervals over prompts, paired for a ratio."
    )
    if pass_times := dict.fromkeys(str(line.pass_time) for line in plan.lines if line.pass_time):
        text += f" The verifier replayed a recording of the target, at {'; '.join(pass_times)}."
    return text


def _headline(rows: Runs) -> list[dict[str, str]]:
    table = []
    for line in dict.fromkeys(row["line"] for row in rows):
        baseline, *others = where(rows, line=line)
        cells = {**_place(baseline), "cloud, tokens/s": f"{baseline['tokens_per_s'].value:.1f}"}
        cells |= {f"{row['scheme']}, × cloud": f"{row['ratio']:.2f}" for row in others}
        if share := next((row["edge_share"] for row in others if row["edge_share"]), None):
            cells["edge's share"] = f"{share:.2f}"
        cells["first tokens, ms"] = ", ".join(f"{1000 * row['first_token_s']:.0f}" for row in (baseline, *others))
        table.append(cells)
    return table


def _place(row: Mapping[str, Any]) -> dict[str, str]:
    return {**({"pass, ms": f"{row['pace'].pass_ms:g}"} if row["pace"] else {}), "link": row["link"]}


def _axis_label(row: Mapping[str, Any]) -> str:
    link = row["link"]
    if row["pace"]:
        return f"{row['pace'].pass_ms:g} ms pass\n{link}"
    return f"{link}\n{PRESETS[link].rtt_ms:g} ms" if link in PRESETS else link


def _speed_row(row: Mapping[str, Any]) -> dict[str, str]:
    return {
        **_place(row),
        "scheme": row["scheme"],
        "tokens/s": f"{row['tokens_per_s']:.1f}",
        "first token, ms": f"{1000 * row['first_token_s']:.0f}",
        "after cloud's": "" if row["scheme"] == BASELINE else f"{1000 * row['first_token_delay_s']:+.0f}",
        "p95 gap, ms": f"{1000 * row['gap_p95_s']:.0f}",
        "tokens a pass": f"{row['tokens_per_pass']:.2f}",
        "guesses a pass": f"{row['hints_per_pass']:.1f}" if row["hints_per_pass"] else "",
        "time in the server's draft": f"{row['server_draft_share']:.0%}" if row["server_draft_share"] else "",
        "accepted": f"{row['acceptance']:.0%}" if row["acceptance"] else "",
        "resampled": f"{row['resampling_rate']:.0%}" if row["resampling_rate"] else "",
    }


def _dilated_row(row: Mapping[str, Any]) -> dict[str, str]:
    return {**_place(row), "scheme": row["scheme"], **{name: f"{value:.2f}" for name, value in row["dilated"].items()}}


def _by_kind(plan: Comparison, runs: Runs) -> list[dict[str, str]]:
    table = []
    for line in plan.lines:
        for scheme in plan.schemes[1:]:
            row = {**_place({"link": line.link, "pace": line.pass_time}), "scheme": scheme}
            for kind in dict.fromkeys(prompt.kind for prompt in plan.prompts.values()):
                ratio = _ratio(where(runs, line=line.name, kind=kind), scheme, BASELINE)
                row[f"{kind} prompts"] = f"{ratio.value:.2f}"
            table.append(row)
    return table


def _sources_row(row: Mapping[str, Any]) -> dict[str, str]:
    earned = row["earned"]
    names = [source.name.lower() for source in Source]
    shares = {name: f"{earned[name]:.1%}" if name in earned else "" for name in names}
    return {**_place(row), "scheme": row["scheme"], **shares}


def _bits_row(row: Mapping[str, Any]) -> dict[str, str]:
    headings = {
        "paper's formula": "paper_bits",
        "payload": "payload_bits",
        "on the wire, up": "wire_bits",
        "on the wire, down": "wire_down_bits",
        "payload for each drafted token": "payload_bits_per_draft",
    }
    figures = {heading: f"{row[name]:.0f}" if row[name] else "" for heading, name in headings.items()}
    return {**_place(row), "scheme": row["scheme"], **figures}


def _answer_row(run: Mapping[str, Any]) -> dict[str, str]:
    return {"prompt": run["prompt"], "scheme": run["scheme"], "answer": run["text"], "note": run["note"]}


def _beside(plan: Comparison, runs: Runs, peer: str, theirs: Runs) -> Section:
    table = []
    for line in plan.lines:
        ours = {scheme: by_prompt(where(runs, line=line.name, scheme=scheme)) for scheme in plan.schemes}
        table.append({"link": line.link, **{scheme: f"{speed(own, theirs):.2f}" for scheme, own in ours.items()}})
    what, how = peers.ABOUT[peer.partition(" at ")[0]]
    return Section(f"× {peer}'s {what}, which ran at {speed(theirs):.1f} tokens/s", how, table)


def _costs(runs: Runs, records: Sequence[Record]) -> dict[str, float]:
    row_s = median(record["costs"]["row_s"] for record in records)
    return {"row_s": row_s, "token_s": per(where(runs, scheme=BASELINE), "decode_s", "decoded")}


def _costs_section(costs: Mapping[str, float]) -> Section:
    row = {
        "--pass-ms": f"{1000 * max(0, costs['token_s'] - costs['row_s']):.1f}",
        "--row-ms": f"{1000 * costs['row_s']:.2f}",
    }
    text = "A row's cost is the verifier's own estimate. The pass is plain streaming's time for a token, less one row."
    return Section("This verifier's pace, for a replay", text, [row])
