"""The tables of `sqs-bench paper`."""

from collections.abc import Iterator, Sequence
from typing import Any

from sqs_bench.paper import claims, figures
from sqs_bench.paper.check import Checked
from sqs_bench.paper.claims import Cell, Claim
from sqs_bench.paper.plan import C_SQS, CARRIED, K_SQS, describe
from sqs_bench.paper.scoring import Grid
from sqs_bench.paper.study import CODINGS, Study
from sqs_bench.report import BenchmarkReport, Section
from sqs_bench.summary import Estimate, estimate
from sqs_core.model.store import obtain

_TableRow = dict[str, str]


def report(study: Study, checked: Sequence[Checked]) -> BenchmarkReport:
    plan = study.plan
    info = study.recordings[plan.temperatures[0]].info
    draft = obtain(plan.pair.draft).manifest
    verdicts = [*claims.on_latency(study), *claims.on_rejections(study)]
    cells = [claims.cell(study, t, link) for t in plan.temperatures for link in plan.sweep]
    pair = " for ".join(name.replace("\\", "/").rpartition("/")[2] for name in (draft.source, info.model))
    method = (
        f"A reconstruction, on {len(plan.prompts)} prompts and {len(plan.prompts) * plan.max_tokens} positions a "
        "temperature. A ratio above 1 favours the first setting. Intervals are 95%, by a bootstrap paired by prompt."
    )
    sections = [
        Section("The paper's claims", method, list(map(_claim_row, verdicts))),
        Section("The figures", plots=figures.draw(study, cells, pair)),
        Section("The speed of hints over the fastest rounds", table=_hints_table(cells)),
        Section("Rejections, our bits and the paper's bits, for each token tested", table=[*_settings_table(study)]),
        Section("Theorem 1: expected rejections for each token tested, and their bound", table=[*_theorem_1(study)]),
        Section("Theorem 2: mean dropped mass with β carried on, and its bound", table=[*_theorem_2(study)]),
    ]
    if checked:
        sections.append(Section("The estimate against live runs, in ms a token", table=list(map(_check_row, checked))))
    facts = {
        "draft": f"{draft.source} in {draft.precision}",
        "target": f"{info.model} in {info.precision}",
        "figures": f"modelled at {plan.costs}",
        "settings": f"α = {plan.alpha:g}, η = {plan.eta:g}, ℓ = {plan.resolution}, budget = {plan.budget} bits",
        "seed": str(plan.seed),
        **{f"link {name}": describe(link) for name, link in plan.links.items()},
    }
    data = {"claims": verdicts, "map": cells, "points": _points(study), "check": checked}
    return BenchmarkReport("The paper's experiments", facts, sections, data, _advice(cells))


def _claim_row(claim: Claim) -> _TableRow:
    about = {"claim": claim.claim, "link": claim.link, "with": claim.coding, "settings": " : ".join(claim.settings)}
    return about | {"ratio": f"{claim.ratio:.3f}", "verdict": claim.verdict}


def _check_row(checked: Checked) -> _TableRow:
    case = checked.case
    costs = checked.costs
    return {
        "setting": f"{case.setting.name}, T = {case.temperature:g}, {case.length} a round, {case.link_name}",
        "step, pass, row": f"{costs.step_ms:.1f}, {costs.pass_time.pass_ms:.0f}, {costs.pass_time.row_ms:.1f}",
        "live": f"{checked.live:.1f}",
        "estimate": f"{checked.estimated:.1f}",
        "estimate ÷ live": f"{checked.ratio:.2f}",
        "on the recording": f"{checked.recorded:.1f}",
    }


def _hints_table(cells: Sequence[Cell]) -> list[_TableRow]:
    rows: dict[float, _TableRow] = {}
    for cell in cells:
        row = rows.setdefault(cell.link.up_kbit, {"uplink, kbit/s": f"{cell.link.up_kbit:g}"})
        row[f"T = {cell.temperature:g}"] = f"{cell.hints_lead:.2f}"
    return list(rows.values())


def _advice(cells: Sequence[Cell]) -> str:
    hints = sum(cell.hints_lead.low > 1 for cell in cells)
    rounds = sum(cell.hints_lead.high < 1 for cell in cells)
    if hints == len(cells):
        return "Hints beat every scheme of rounds, at every temperature and rate."
    return (
        f"Of {len(cells)} temperatures and rates, hints win at {hints} and rounds at {rounds}. The rest are too close."
    )


def _settings_table(study: Study) -> Iterator[_TableRow]:
    for setting in study.plan.settings:
        row = {"setting": setting.name}
        for t in study.plan.temperatures:
            own = study.scores[setting, t]
            row[f"T = {t:g}"] = f"{own.rejection.mean():.1%}, {own.bits.mean():.0f}, {own.paper_bits.mean():.0f}"
        yield row


def _mean(values: Grid) -> Estimate:
    return estimate([{"sum": row.sum(), "count": len(row)} for row in values], "sum", "count")


def _theorem_1(study: Study) -> Iterator[_TableRow]:
    plan = study.plan
    for setting in (plan.family(K_SQS)[0], plan.family(C_SQS)[-1]):
        for t in plan.temperatures:
            own = study.scores[setting, t]
            mismatch = study.views[t].mismatch
            bound = mismatch + own.distortion
            yield {
                "setting": setting.name,
                "T": f"{t:g}",
                "expected rejections": f"{_mean(own.rejection):.3f}",
                "mismatch": f"{mismatch.mean():.3f}",
                "mismatch + distortion": f"{_mean(bound):.3f}",
                "positions over it": str((own.rejection > bound + 1e-5).sum()),
            }


def _theorem_2(study: Study) -> Iterator[_TableRow]:
    plan = study.plan
    if not plan.eta:
        return
    beta = plan.betas[-1]
    for t in plan.temperatures:
        dropped = study.scores[plan.family(CARRIED)[0], t].dropped
        scale = plan.eta * dropped.size
        yield {
            "T": f"{t:g}",
            "mean dropped mass": f"{dropped.mean():.4f}",
            "tighter bound": f"{plan.alpha + (beta + plan.eta * (1 - plan.alpha)) / scale:.4f}",
            "the paper's bound": f"{plan.alpha + (beta + 1 + plan.eta * plan.alpha) / scale:.4f}",
        }


def _points(study: Study) -> list[dict[str, Any]]:
    plan = study.plan
    return [
        {
            "link": name,
            "with": coding,
            "temperature": t,
            "setting": setting.name,
            "length": (latency := study.latency(setting, t, coding, link)).length,
            "ms a token": latency.per_token,
            "tokens a pass": latency.decoded.sum() / max(latency.passes.sum(), 1e-9),
        }
        for name, link in plan.links.items()
        for coding in CODINGS
        for t in plan.temperatures
        for setting in plan.settings
    ]
