"""sqs-bench load."""

from dataclasses import asdict
from typing import Any

import click

from sqs_bench.commands import common
from sqs_bench.commands.common import COUNT, Several


@click.command()
@common.pair_flags
@common.cloud_flags
@common.trace_flags
@common.pass_time_flags
@click.option("--clients", type=Several(COUNT), default="1,8", show_default=True, help="Numbers of edges at once.")
@common.schemes_flag
@click.option("--requests", type=COUNT, metavar="N", help="For each edge, in a run. [default: 1; with --trace, 10]")
@click.option("--repeats", type=COUNT, metavar="N", help="How often to repeat everything. [default: 2]")
@click.option(
    "--seeded/--no-seeded", default=None, help="Also run with repeatable text. [default: unless --quick or --trace]"
)
@common.output_flags
def load(**flags: Any) -> None:
    """Drive one verifier with many edges, and report its total speed and their latency.

    \b
    Examples:
      sqs-bench load --quick
      sqs-bench load --draft distilbert/distilgpt2 --target gpt2 --clients 200 --requests 10 --max-tokens 8
      sqs-bench load --trace mine.trace --pass-ms 25 --row-ms 0.1 --no-draft --clients 32
    """
    common.need_plots()
    from sqs_bench.experiments.load import Load

    quick = flags["quick"]
    pair = common.chosen_pair(flags)
    schemes = ["cloud", *common.chosen_schemes(flags)]
    chosen, options = common.prompts_and_options(flags, None, 64 if quick else 128)
    if not pair.trace:
        options["ignore_eos"] = True
        chosen = common.without_schemas(chosen, "every answer must run to --max-tokens")
    seeded = not (quick or pair.trace) if flags["seeded"] is None else flags["seeded"]
    plan = Load(
        pair,
        chosen,
        sorted(flags["clients"]),
        schemes,
        [False, True] if seeded else [False],
        flags["requests"] or (10 if pair.trace else 1),  # Recorded answers end unevenly, so a steady state needs more.
        flags["repeats"] or (1 if quick else 2),
        options,
        common.chosen_pass_time(flags["pass_ms"], flags["row_ms"]) if pair.trace else None,
    )
    common.conduct(flags, asdict(plan), plan.run)
