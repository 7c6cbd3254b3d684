"""A verdict on each of the paper's claims, and the winner in each cell of the map."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqs_bench.links import Profile
from sqs_bench.paper.plan import C_SQS, CARRIED, FIXED, K_SQS, OWN, QS, Setting
from sqs_bench.paper.study import CODINGS, OUR_BITS, Study
from sqs_bench.summary import FEWEST_PROMPTS, Estimate, estimate, per

TIE = 0.01  # A smaller difference is none, however sure.
_SETTLED = 0.03  # An interval within this of 1 shows a tie.


@dataclass(frozen=True)
class Claim:
    claim: str
    link: str
    coding: str
    settings: tuple[str, str]
    ratio: Estimate  # Above 1 if the first setting is better.
    verdict: str


@dataclass(frozen=True)
class Cell:
    temperature: float
    link: Profile
    cloud_ms: float
    rounds_ms: dict[str, dict[str, float]]  # For each token, by coding and family, at the family's best setting.
    hints_ms: float
    hints_lead: Estimate  # Their speed over the best of all rounds, on the prompts that were simulated.


def verdict(ratio: Estimate, prompts: int) -> str:
    if prompts < FEWEST_PROMPTS:
        return "too few prompts"
    if ratio.low > 1 and ratio.value > 1 + TIE:
        return "holds"
    if ratio.high < 1 and ratio.value < 1 - TIE:
        return "the reverse"
    return "a tie" if ratio.low >= 1 - _SETTLED and ratio.high <= 1 + _SETTLED else "not shown"


def on_latency(study: Study) -> list[Claim]:
    plan = study.plan
    every = plan.temperatures
    claims = []
    for name, link in plan.links.items():
        for coding in CODINGS:
            k_sqs, c_sqs, dense = (study.best(family, coding, link) for family in (K_SQS, C_SQS, QS))
            fixed = plan.family(FIXED)[-1]
            start = f"from β = {plan.betas[-1]:g}"
            contests: dict[str, tuple[Setting, Setting, Sequence[float]]] = {
                "K-SQS is faster than QS": (k_sqs, dense, every),
                "C-SQS is faster than QS": (c_sqs, dense, every),
                f"K-SQS beats C-SQS at T = {every[0]:g}": (k_sqs, c_sqs, every[:1]),
                f"C-SQS beats K-SQS at T = {every[-1]:g}": (c_sqs, k_sqs, every[-1:]),
                f"Adaptivity helps {start}, in one answer": (plan.family(C_SQS)[-1], fixed, every),
                f"Adaptivity helps {start}, carried on": (plan.family(CARRIED)[0], fixed, every),
            }
            for own in plan.family(OWN):
                contests |= {f"{own.name} beats {other.family}": (own, other, every) for other in (k_sqs, c_sqs)}
            for claim, (first, second, temperatures) in contests.items():
                runs, baseline = (study.pooled(each, temperatures, coding, link).runs for each in (first, second))
                ratio = estimate(runs, "decoded", "ms", baseline)
                claims.append(Claim(claim, name, coding, (first.name, second.name), ratio, verdict(ratio, len(runs))))
    return claims


def on_rejections(study: Study) -> list[Claim]:
    """Each family at the setting with the fewest. Neither the link nor the coding matters."""
    plan = study.plan

    def runs(setting: Setting) -> list[dict[str, float]]:
        totals = sum(study.scores[setting, t].rejection for t in plan.temperatures)
        return [{"rejections": row.sum(), "answers": 1} for row in totals]  # type: ignore[union-attr]

    claims = []
    for family in (K_SQS, C_SQS):
        best = min(plan.family(family), key=lambda each: per(runs(each), "rejections", "answers"))
        ratio = estimate(runs(plan.family(QS)[0]), "rejections", "answers", runs(best))
        claim = f"{family} has fewer rejections than QS"
        claims.append(Claim(claim, "any", "either", (best.name, QS), ratio, verdict(ratio, len(plan.prompts))))
    return claims


def cell(study: Study, temperature: float, link: Profile) -> Cell:
    plan = study.plan
    rounds_ms = {
        coding: {
            family: min(study.latency(each, temperature, coding, link).per_token for each in settings)
            for family in (QS, K_SQS, C_SQS, OWN)
            if (settings := plan.family(family))
        }
        for coding in CODINGS
    }
    hints = study.hints[temperature, link]
    runs = [study.latency(each, temperature, OUR_BITS, link).runs[: len(hints)] for each in plan.settings]
    lead = estimate(hints, "decoded", "ms", min(runs, key=lambda own: per(own, "ms", "decoded")))
    return Cell(temperature, link, plan.costs.cloud_ms(link), rounds_ms, per(hints, "ms", "decoded"), lead)
