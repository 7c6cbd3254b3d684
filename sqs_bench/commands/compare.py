"""sqs-bench compare."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from edge_runtime import defaults
from sqs_bench.commands import common
from sqs_bench.commands.common import COUNT, LINKS, Several
from sqs_bench.links import DIRECT

if TYPE_CHECKING:
    from sqs_bench.experiments.compare import Line
    from sqs_bench.journal import Journal
    from sqs_bench.report import BenchmarkReport

_LINES = "10/4g,10/lan,25/broadband,25/4g,25/geo,50/broadband,50/4g,50/far"


def _pass_and_link(text: str) -> tuple[float, str]:
    pass_ms, _, link = text.partition("/")
    try:
        return float(pass_ms), LINKS.convert(link.strip(), None, None)
    except (ValueError, click.BadParameter):
        raise ValueError(
            f"{text!r} is not a pass in ms and a link, such as 25/4g ({', '.join(LINKS.choices)})"
        ) from None


@click.command()
@common.pair_flags
@common.cloud_flags
@common.trace_flags
@click.option("--links", type=Several(LINKS), help="[default: broadband,4g,far,geo,narrow; with --cloud, direct]")
@common.pass_time_flags
@click.option(
    "--lines",
    type=Several(_pass_and_link),
    metavar="MS/LINK,...",
    help=f"Replayed passes, each with its link, in place of --pass-ms and --links. [default: {_LINES}]",
)
@common.schemes_flag
@common.chains_flag
@click.option(
    "--step-ms",
    type=click.FloatRange(0.01, 1000),
    metavar="S",
    help="Dilate: slow the replay and the link, so that the server's draft stands for one of S ms a step.",
)
@click.option("--count", type=COUNT, metavar="N", help="How many prompts. [default: 12; with --trace, all]")
@click.option(
    "--repeats", type=COUNT, default=1, show_default=True, metavar="N", help="How often to repeat everything."
)
@click.option("--temperature", type=float, metavar="T", help=f"[default: {defaults.TEMPERATURE}, or the trace's]")
@click.option(
    "--llama-speculative",
    metavar="COMMAND",
    callback=common.words,
    help="Also run llama.cpp's llama-speculative-simple, given with its models and draft settings.",
)
@click.option(
    "--llama-server",
    metavar="URL",
    multiple=True,
    help="Also time this llama-server, with the same target. Repeatable.",
)
@click.option("--vllm", metavar="URL", help="Also time the plain streaming of this `vllm serve`, with the same target.")
@common.output_flags
def compare(**flags: Any) -> None:
    """Time schemes on links, beside the cloud streaming alone, and say which to use.

    auto runs both with its draft and without, which shows the edge's share of the gain.

    \b
    Examples:
      sqs-bench compare --quick
      sqs-bench compare --draft models/gpt2 --cloud https://llm.example.com
      sqs-bench compare --trace mine.trace --lines 25/4g,50/far
      sqs-bench compare --trace mine.trace --lines 25/4g --no-draft --server-draft DRAFT --step-ms 1.5 --chains 4
    """
    common.need_plots()
    from sqs_bench.experiments.compare import Comparison
    from sqs_bench.experiments.compare_report import report

    quick = flags["quick"]
    pair = common.chosen_pair(flags)
    schemes = common.compared_schemes(flags, pair)
    usual_count = 4 if quick else None if pair.trace else 12
    chosen, options = common.prompts_and_options(flags, usual_count, 32 if quick else 64)
    peers = flags["llama_speculative"], flags["vllm"], flags["llama_server"]
    if any(peers) or ("local" in schemes and not pair.trace):
        chosen = common.without_schemas(chosen, "llama.cpp, vLLM and the draft alone are timed on plain text")
    plan = Comparison(pair, chosen, _lines(flags), schemes, options, flags["repeats"], *peers, flags["step_ms"])

    async def run(journal: "Journal") -> "BenchmarkReport":
        return report(plan, await plan.run(journal), journal["facts"])

    common.conduct(flags, asdict(plan), run)


def _lines(flags: Mapping[str, Any]) -> list["Line"]:
    from sqs_bench.experiments.compare import Line

    usual = (
        [DIRECT] if flags["cloud"] else ["4g", "far"] if flags["quick"] else ["broadband", "4g", "far", "geo", "narrow"]
    )
    links = flags["links"] or usual
    if not flags["trace"]:
        return [Line(link) for link in links]
    if lines := flags["lines"]:
        common.refuse(flags, ("pass_ms", "links"), "cannot go with --lines, which gives each pass its link")
    elif flags["links"] or flags["quick"] or flags["pass_ms"] is not None:
        lines = [(flags["pass_ms"], link) for link in links]
    else:
        lines = map(_pass_and_link, _LINES.split(","))
    return [Line(link, common.chosen_pass_time(pass_ms, flags["row_ms"])) for pass_ms, link in lines]
