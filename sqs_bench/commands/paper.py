"""sqs-bench paper."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from edge_runtime import defaults
from sqs_bench.commands import common
from sqs_bench.commands.common import COUNT, LINKS, Several
from sqs_bench.links import DIRECT, PRESETS, Profile
from sqs_core.errors import InputError, check_range

if TYPE_CHECKING:
    from sqs_bench.paper.plan import StudyPlan

_USUAL: dict[str, Any] = {
    "alpha": defaults.ALPHA,
    "eta": defaults.ETA,
    "links": ["narrow", "broadband"],
    "temperatures": [0.1, 0.4, 0.7, 1.0],
    "keeps": [2, 3, 8, 32],
    "betas": [0.002, 0.02, 0.1, 0.2],
    "lengths": [1, 2, 3, 4, 5, 6, 8, 12],
    "rates": [1, 3, 10, 30, 100, 1000],
    "max_tokens": 32,
    "prompt_count": 100,
}
_PAPER: dict[str, Any] = {"alpha": 0.0005, "eta": 0.001, "lengths": [32]}
_QUICK: dict[str, Any] = {
    "temperatures": [0.4, 1.0],
    "keeps": [2, 8],
    "betas": [0.02, 0.2],
    "rates": [1, 30, 1000],
    "max_tokens": 16,
    "prompt_count": 4,
}
_NO_LINK = Profile(0, 1e9, 1e9)


def _default(name: str) -> str:
    return f"[default: {','.join(each if isinstance(each, str) else f'{each:g}' for each in _USUAL[name])}]"


@click.command()
@common.pair_flags
@click.option("--cloud", metavar="URL", help="A running verifier, in place of --target. It reads SQS_API_KEY.")
@click.option(
    "--preset",
    type=click.Choice(["default", "paper"]),
    default="default",
    show_default=True,
    help="paper: GPT-Neo 125M and 1.3B, α = 0.0005, η = 0.001, and rounds as long as the budget allows.",
)
@click.option("--count", type=COUNT, metavar="N", help="How many prompts. [default: up to 100]")
@click.option("--seed", type=click.IntRange(0, 2**63), default=0, metavar="N", help="Prompt i, from 0, has seed N + i.")
@click.option("--temperatures", type=Several(click.FloatRange(0, 100)), help=_default("temperatures"))
@click.option("--keeps", type=Several(click.IntRange(1, 1024)), help=f"Values of K. {_default('keeps')}")
@click.option("--betas", type=Several(click.FloatRange(0, 1, min_open=True)), help=_default("betas"))
@click.option("--alpha", type=float, metavar="A", help=f"The mass that C-SQS aims to drop. [default: {defaults.ALPHA}]")
@click.option("--eta", type=float, metavar="E", help=f"The step of its threshold. [default: {defaults.ETA}]")
@click.option("--resolution", type=int, default=100, show_default=True, metavar="L", help="The lattice's ℓ.")
@click.option("--budget", type=int, default=defaults.BUDGET, show_default=True, metavar="BITS", help="For a round.")
@click.option(
    "--lengths",
    type=Several(click.IntRange(1, 32)),
    help=f"Most tokens in a round. Each setting gets its best. {_default('lengths')}",
)
@click.option("--sparsifier", metavar="MODULE:CLASS", help="Your own, to set beside the paper's.")
@click.option("--links", type=Several(LINKS), help=f"The figures show the first. {_default('links')}")
@click.option("--rtt-ms", type=float, metavar="MS", help="This and the next two make a link of your own, from 4g.")
@click.option("--up-kbit", type=float, metavar="RATE", help="From the edge, in kbit/s.")
@click.option("--down-kbit", type=float, metavar="RATE", help="To the edge, in kbit/s.")
@click.option("--rates", type=Several(float), help=f"The map's uplinks, in kbit/s. {_default('rates')}")
@click.option("--step-ms", type=float, default=15, show_default=True, metavar="MS", help="A modelled draft step.")
@click.option("--pass-ms", type=float, default=110, show_default=True, metavar="A", help="A modelled pass.")
@click.option("--row-ms", type=float, default=15, show_default=True, metavar="B", help="Each row of it.")
@click.option("--check", is_flag=True, help="Also time three settings live, beside their estimates.")
@common.output_flags
def paper(**flags: Any) -> None:
    """Draw the paper's figures and test its claims, on any pair.

    The target writes one text for each prompt and temperature, and every setting is worked out on that same text. DIR
    keeps it, so a later run may change any flag but the models, the prompts, their length and the seed.

    \b
    Examples:
      sqs-bench paper --quick
      sqs-bench paper --preset paper --prompts lm1b.txt --count 50
      sqs-bench paper --cloud http://gpu-box:8765 --sparsifier mine:TopP --rtt-ms 30 --up-kbit 64
    """
    common.need_plots()
    from sqs_bench.journal import Journal
    from sqs_bench.paper import check, report, study
    from sqs_bench.report import BenchmarkReport

    plan = _plan(flags)

    async def run(journal: Journal) -> BenchmarkReport:
        made = await study.conduct(plan, journal)
        return report.report(made, await check.check(made, journal) if flags["check"] else ())

    common.conduct(flags, {name: getattr(plan, name) for name in ("pair", "prompts", "max_tokens", "seed")}, run)


def _plan(flags: Mapping[str, Any]) -> "StudyPlan":
    """A mistake is found here, before the models load."""
    from edge_runtime.options import Options
    from sqs_bench.paper.plan import StudyCosts, StudyPlan
    from sqs_bench.prompts import read_prompts

    as_paper = flags["preset"] == "paper"
    given = {name: value for name, value in flags.items() if value is not None}
    chosen: dict[str, Any] = _USUAL | (_PAPER if as_paper else {}) | (_QUICK if flags["quick"] else {}) | given
    if ":" not in chosen.get("sparsifier", ":"):
        raise InputError(f"--sparsifier takes module:Class, not {flags['sparsifier']!r}")
    check_range("--step-ms", flags["step_ms"], 0.01, 10_000)
    check_range("--pass-ms", flags["pass_ms"], 0.01, 10_000)
    for rate in chosen["rates"]:
        check_range("each of --rates", rate, 0.1, 1e9)
    rising = "temperatures", "keeps", "betas", "lengths", "rates"
    chosen |= {name: sorted(chosen[name]) for name in rising}
    models = {name: flags[name] for name in ("draft", "target", "cloud")}
    prompts = read_prompts(flags["prompts"], flags["kinds"] or (), flags["count"], chosen["prompt_count"])
    plan = StudyPlan(
        pair=common.chosen_pair(models, common.PAPER_PAIR if as_paper else common.REFERENCE_PAIR),
        prompts=list(common.without_schemas(dict(enumerate(prompts)), "the paper's experiments use none").values()),
        sparsifier=flags["sparsifier"],
        links=_links(flags),
        costs=StudyCosts(flags["step_ms"], common.chosen_pass_time(flags["pass_ms"], flags["row_ms"])),
        **{name: chosen[name] for name in ("max_tokens", "seed", "alpha", "eta", "resolution", "budget")},
        **{name: chosen[name] for name in rising},
    )
    for temperature in plan.temperatures:
        Options.given({"temperature": temperature, "budget": plan.budget})
    for setting in plan.settings:
        Options.given(setting.options).chosen_sparsifier()
    return plan


def _links(flags: Mapping[str, Any]) -> dict[str, Profile]:
    """One's own comes first, and takes the place of the usual ones."""
    own = {name: flags[name] for name in ("rtt_ms", "up_kbit", "down_kbit") if flags[name] is not None}
    for name, value in own.items():
        check_range(f"--{name.replace('_', '-')}", value, *((0, 1e6) if name == "rtt_ms" else (0.1, 1e9)))
    names = flags["links"] or ([] if own else _USUAL["links"])
    named = {name: _NO_LINK if name == DIRECT else PRESETS[name] for name in names}
    return {"own": replace(PRESETS["4g"], **own), **named} if own else named
