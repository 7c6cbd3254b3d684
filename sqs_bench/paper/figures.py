"""The paper's figures, redrawn. Each says in its own title and caption what it shows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from sqs_bench.links import Profile
from sqs_bench.paper.claims import TIE, Cell
from sqs_bench.paper.plan import C_SQS, CARRIED, FIXED, K_SQS, OWN, QS, Setting, describe
from sqs_bench.paper.study import CODINGS, Study
from sqs_bench.report.plots import Panel, Tiles, lines, tiles

_LATENCY = "ms a token"
_CLOUD = "the cloud alone"
_TIE = "tie"


def draw(study: Study, cells: Sequence[Cell], pair: str) -> dict[str, bytes]:
    """By file name. All but the map are on the first link."""
    plan = study.plan
    link = next(iter(plan.links.values()))
    caption = (
        f"A reconstruction, and not the paper's own figure. {pair}, {len(plan.prompts)} prompts of {plan.max_tokens} "
        f"tokens.\nModelled at {plan.costs}. ℓ = {plan.resolution}, α = {plan.alpha:g}, η = {plan.eta:g}, "
        f"at most {plan.budget} bits a round."
    )
    own = plan.family(OWN)
    best = [study.best(family, coding, link) for family in (K_SQS, C_SQS) for coding in CODINGS]
    across = {
        "temperature": ("Each scheme at its best setting", [*dict.fromkeys(best), *plan.family(QS), *own]),
        "adaptivity": (
            "With and without adaptivity",
            [plan.family(FIXED)[-1], plan.family(C_SQS)[-1], *plan.family(CARRIED)],
        ),
        "k-beside-c": ("K-SQS beside C-SQS", [*plan.family(K_SQS)[:2], *plan.family(C_SQS)[-2:], *own]),
    }
    figures = {
        name: lines(_by_temperature(study, settings, link), f"{title}: {describe(link)}", caption)
        for name, (title, settings) in across.items()
    }
    figures["k-and-beta"] = lines(_by_setting(study, link), f"Latency against K and β: {describe(link)}", caption)
    figures["map"] = tiles(_map(cells), f"Where each scheme wins: {cells[0].link.rtt_ms:g} ms round trip", caption)
    return figures


def _by_temperature(study: Study, settings: Sequence[Setting], link: Profile) -> list[Panel]:
    temperatures = study.plan.temperatures
    cloud = study.plan.costs.cloud_ms(link)
    panels = []
    for coding in CODINGS:
        series = {s.name: {t: study.latency(s, t, coding, link).per_token for t in temperatures} for s in settings}
        panels.append(Panel(f"Latency, with {coding}", "temperature", _LATENCY, series, level=cloud, level_name=_CLOUD))
    rejected = {s.name: {t: 100 * study.scores[s, t].rejection.mean() for t in temperatures} for s in settings}
    return [*panels, Panel("Rejections", "temperature", "% of the tokens tested", rejected)]


def _by_setting(study: Study, link: Profile) -> list[Panel]:
    plan = study.plan
    cloud = plan.costs.cloud_ms(link)
    panels = []
    for coding in CODINGS:
        for family, option, label in ((K_SQS, "keep", "K"), (C_SQS, "beta", "β at the start of an answer")):
            series = {
                f"T = {t:g}": {
                    s.options[option]: study.latency(s, t, coding, link).per_token for s in plan.family(family)
                }
                for t in plan.temperatures
            }
            title = f"{family}, with {coding}"
            panels.append(Panel(title, label, _LATENCY, series, log_x=True, level=cloud, level_name=_CLOUD))
    return panels


def _map(cells: Sequence[Cell]) -> list[Tiles]:
    panels = defaultdict[str, dict[tuple[float, float], tuple[str, str]]](dict)
    for cell in cells:
        place = cell.link.up_kbit, cell.temperature
        for coding, ms in cell.rounds_ms.items():
            title = f"The fastest rounds, with {coding},\nand their speed over the cloud alone"
            panels[title][place] = _winner(ms), f"{cell.cloud_ms / max(min(ms.values()), 1e-9):.2f}"
        lead = cell.hints_lead
        winner = _TIE if lead.low <= 1 <= lead.high else "hints" if lead.value > 1 else "rounds"
        panels["Hints or the fastest rounds,\nand the hints' speed over theirs"][place] = winner, f"{lead.value:.2f}"
    return [Tiles(title, "uplink, kbit/s", "temperature", named) for title, named in panels.items()]


def _winner(ms: Mapping[str, float]) -> str:
    """The paper's two schemes may tie with each other and still beat QS."""
    close = [family for family in ms if ms[family] <= min(ms.values()) * (1 + TIE)]
    return close[0] if len(close) == 1 else _TIE if QS in close else " or ".join(close)
