"""sqs-bench load."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import click

from sqs_bench.commands import common
from sqs_bench.commands.common import COUNT, LINKS, Several
from sqs_bench.links import DIRECT, PRESETS
from sqs_bench.pass_time import PassTime
from sqs_core.errors import InputError, check_range
from sqs_core.plumbing.terminal import together

# The flags of --modelled alone: each one's default, least and greatest value, metavar and help.
_MODEL = {
    "edge_step_ms": (9, 0.01, 1000, "S", "an edge's step of four rows"),
    "step_ms": (1.5, 0.01, 1000, "S", "a step of the server's draft, plus a tenth of the target's rows and caches"),
    "host_factor": (1, 0, 100, "F", "multiplies the engine's own measured time. With 0, every run is the same"),
    "edge_share": (1, 0, 1, "F", "the share of auto's edges that have the draft"),
    "pause_s": (0, 0, 3600, "S", "the mean of a random pause between an edge's requests"),
    "speed": (30, 0.01, 10_000, "R", "count the users that can each have R tokens a second"),
}
_model_flags = together(
    *(
        click.option(
            f"--{name.replace('_', '-')}", type=float, metavar=metavar, help=f"Modelled: {text}. [default: {default}]"
        )
        for name, (default, _, _, metavar, text) in _MODEL.items()
    )
)


@click.command()
@common.pair_flags
@common.cloud_flags
@common.trace_flags
@common.pass_time_flags
@common.cache_flags
@click.option("--clients", type=Several(COUNT), default="1,8", show_default=True, help="Numbers of edges at once.")
@click.option("--link", type=LINKS, help="[default: direct; with --modelled, 4g]")
@common.schemes_flag
@click.option(
    "--requests", type=COUNT, metavar="N", help="For each edge, in a run. [default: 1; with --trace, 10; modelled, 3]"
)
@click.option("--repeats", type=COUNT, metavar="N", help="How often to repeat everything. [default: 2]")
@click.option(
    "--seeded/--no-seeded", default=None, help="Also run with repeatable text. [default: unless --quick or --trace]"
)
@click.option("--modelled", is_flag=True, help="With --trace: use a virtual clock, on which each edge has a processor.")
@_model_flags
@common.chains_flag
@common.output_flags
def load(**flags: Any) -> None:
    """Drive one verifier with many edges, and report its total speed and their latency.

    \b
    Examples:
      sqs-bench load --quick
      sqs-bench load --draft distilbert/distilgpt2 --target gpt2 --clients 200 --requests 10 --max-tokens 8
      sqs-bench load --trace mine.trace --pass-ms 25 --row-ms 0.1 --no-draft --clients 32
      sqs-bench load --trace mine.trace --pass-ms 25 --row-ms 0.1 --modelled --clients 1,8,32,128
    """
    common.need_plots()
    if flags["modelled"]:
        _run_modelled(flags)
    else:
        _run_in_real_time(flags)


def _run_in_real_time(flags: Mapping[str, Any]) -> None:
    from sqs_bench.experiments.load import Load

    common.refuse(flags, (*_MODEL, "server_draft", "chains"), "needs --modelled")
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
        _pass_time(flags) if pair.trace else None,
        flags["link"] or DIRECT,
    )
    common.conduct(flags, asdict(plan), plan.run)


def _run_modelled(flags: Mapping[str, Any]) -> None:
    from sqs_bench.experiments.modelled_load import ModelledLoad
    from sqs_bench.simulation.users import Hardware

    if not flags["trace"]:
        raise InputError("--modelled needs --trace")
    if flags["seeded"] or flags["link"] == DIRECT:
        raise InputError(f"{'--seeded' if flags['seeded'] else '--link direct'} cannot go with --modelled")
    stated = {}
    for name, (default, low, high, _, _) in _MODEL.items():
        stated[name] = default if flags[name] is None else flags[name]
        check_range(f"--{name.replace('_', '-')}", stated[name], low, high)
    pass_time = _pass_time(flags)
    check_range("the ms of a modelled pass", pass_time.pass_ms, 0.01, 10_000)
    speed = stated.pop("speed")
    edge_share = stated.pop("edge_share")
    pair = common.chosen_pair(flags)
    schemes = common.compared_schemes(flags, pair)
    chosen, options = common.prompts_and_options(flags, None, 0)
    plan = ModelledLoad(
        pair,
        list(chosen),
        sorted(flags["clients"]),
        schemes,
        flags["requests"] or (1 if flags["quick"] else 3),
        flags["repeats"] or (1 if flags["quick"] else 2),
        options["max_tokens"],
        Hardware(pass_time, PRESETS[flags["link"] or "4g"], **stated),
        edge_share,
    )
    common.conduct(flags, asdict(plan), partial(plan.run, speed=speed))


def _pass_time(flags: Mapping[str, Any]) -> PassTime:
    return common.chosen_pass_time(flags["pass_ms"], flags["row_ms"], flags["cache_us"], flags["history"])
