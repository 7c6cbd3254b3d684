"""The flags and the steps that the benchmarks share."""

import shlex
import sys
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge_runtime import defaults
from sqs_bench.links import DIRECT, PRESETS
from sqs_bench.pass_time import ROWS_IN_A_PASS, USUAL_PASS_MS, PassTime
from sqs_core.errors import InputError, check_range
from sqs_core.plumbing.terminal import note, together

if TYPE_CHECKING:
    from sqs_bench.journal import Journal
    from sqs_bench.prompts import BenchPrompt
    from sqs_bench.report import BenchmarkReport
    from sqs_bench.rig import Pair

REFERENCE_PAIR = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SMALL_PAIR = "distilbert/distilgpt2", "gpt2"
PAPER_PAIR = "EleutherAI/gpt-neo-125m", "EleutherAI/gpt-neo-1.3B"
COUNT = click.IntRange(min=1)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
LINKS = click.Choice([*PRESETS, DIRECT])


class Several(click.ParamType):  # type: ignore[type-arg]
    """Values of one type, with commas between."""

    name = "A,B"

    def __init__(self, kind: Any) -> None:
        self._kind = click.types.convert_type(kind)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        return list(dict.fromkeys(self._kind.convert(part.strip(), param, ctx) for part in value.split(",")))


def words(_: click.Context, __: click.Parameter, text: str | None) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text or ""))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


output_flags = together(
    click.option("-o", "--output", type=click.Path(path_type=Path), metavar="DIR", help="[default: results/<command>]"),
    click.option("--quick", is_flag=True, help="Measure less, to end within a few minutes."),
    click.option("--fresh", is_flag=True, help="Discard the measurements that DIR already holds."),
)

prompts_flag = click.option(
    "--prompts",
    type=FILE,
    help='Plain text, one a line, or a .jsonl file with "prompt", "kind", "raw", "prediction", "json_schema" and '
    '"tools". [default: 30 model-written ones]',
)

pass_time_flags = together(
    click.option("--pass-ms", type=float, metavar="A", help=f"A replayed pass. [default: {USUAL_PASS_MS}]"),
    click.option("--row-ms", type=float, metavar="B", help=f"Each row of it. [default: 1/{ROWS_IN_A_PASS} of a pass]"),
)

cache_flags = together(
    click.option("--cache-us", type=float, metavar="C", help="Each cached token of a pass's requests. [default: 0]"),
    click.option(
        "--history",
        type=click.IntRange(0, 2**24),
        metavar="N",
        help="Long texts: charge each request for N more cached tokens than it has.",
    ),
)

pair_flags = together(
    click.option("--draft", metavar="MODEL", help=f"A bundle or a model. [default: {REFERENCE_PAIR[0]}]"),
    click.option("--target", metavar="MODEL", help=f"Served here, in int8 on a CPU. [default: {REFERENCE_PAIR[1]}]"),
    prompts_flag,
    click.option("--kinds", type=Several(str), help="Use only prompts of these kinds."),
    click.option("--max-tokens", type=click.IntRange(min=2), metavar="N", help="For each answer."),
)

cloud_flags = together(
    click.option("--cloud", metavar="URL", help="A running verifier, in place of --target. It reads SQS_API_KEY."),
    click.option("--verifier-flags", metavar="TEXT", callback=words, help='For sqs-cloud, such as "--backend torch".'),
)


chains_flag = click.option(
    "--chains",
    type=Several(click.IntRange(1, 12)),
    metavar="N,...",
    help="Also run the server's draft the usual way, as greedy chains of these lengths.",
)

schemes_flag = click.option(
    "--schemes", type=Several(str), help="Beside cloud. [default: auto,c-sqs; with --trace or --no-draft, auto]"
)

trace_flags = together(
    click.option("--trace", type=FILE, help="Replay this recording, with its prompts, in place of --target."),
    click.option("--no-draft", is_flag=True, help="Use no draft, so that auto has only the cloud's own hints."),
    click.option(
        "--server-draft", metavar="MODEL", help="With --trace: also run auto with this draft in the verifier."
    ),
)


def chosen_pair(flags: Mapping[str, Any], default: tuple[str, str] = REFERENCE_PAIR) -> "Pair":
    from sqs_bench.rig import Pair

    if flags.get("cloud"):
        refuse(flags, ("target", "verifier_flags"), "cannot go with --cloud, which names a running verifier")
    if flags.get("trace"):
        live = "target", "cloud", "verifier_flags", "prompts", "llama_speculative", "llama_server", "vllm"
        refuse(flags, live, "cannot go with --trace, which holds the target and the prompts")
    else:
        refuse(flags, ("pass_ms", "row_ms", "cache_us", "history", "lines", "server_draft"), "needs --trace")
    if flags.get("no_draft"):
        refuse(flags, ("draft",), "cannot go with --no-draft")
    return Pair(
        "" if flags.get("no_draft") else flags["draft"] or default[0],
        flags["target"] or default[1],
        flags.get("cloud"),
        flags.get("verifier_flags", ()),
        flags.get("trace"),
        flags.get("server_draft") or "",
    )


def refuse(flags: Mapping[str, Any], names: Iterable[str], reason: str) -> None:
    for name in names:
        if flags.get(name) not in (None, ()):
            raise InputError(f"--{name.replace('_', '-')} {reason}")


def chosen_schemes(flags: Mapping[str, Any]) -> list[str]:
    """Those to set beside cloud. A mistake is found here, before the models load."""
    from edge_runtime.options import Options

    names = flags["schemes"] or (["auto"] if flags["trace"] or flags["no_draft"] else ["auto", "c-sqs"])
    for name in names:
        options = Options.given({"scheme": name})
        scheme = options.scheme
        if flags["trace"] and scheme.needs_draft and not (flags.get("modelled") and scheme.uses_cloud):
            raise InputError(f"a trace cannot serve {name}: only cloud, coupled and auto can be replayed")
        if flags["no_draft"] and scheme.uses_draft and not scheme.cloud_hints:
            raise InputError(f"the scheme {name} needs a draft: drop --no-draft")
        options.chosen_sparsifier()
    return [name for name in names if name != "cloud"]


def compared_schemes(flags: Mapping[str, Any], pair: "Pair") -> list[str]:
    """cloud, and then the chosen schemes with each draft that there is."""
    from sqs_bench.experiments.contenders import BASELINE, BOTH_DRAFTS, CHAIN, NO_DRAFT, SERVER_DRAFT

    if not (others := chosen_schemes(flags)):
        raise InputError(f"--schemes needs one to set beside {BASELINE}")
    schemes = [BASELINE, *[NO_DRAFT] * ("auto" in others), *(others if pair.draft else [])]
    if pair.server_draft:
        schemes += [SERVER_DRAFT, *[BOTH_DRAFTS] * bool(pair.draft), *(f"{CHAIN}{n}" for n in flags["chains"] or ())]
    else:
        refuse(flags, ("chains", "step_ms"), "needs --server-draft")
    return schemes


def prompts_and_options(
    flags: Mapping[str, Any], usual_count: int | None, usual_max_tokens: int
) -> tuple[dict[int, "BenchPrompt"], dict[str, Any]]:
    """The chosen prompts by seed, less any that repeats another, since the verifier could copy its first answer."""
    from sqs_bench.prompts import choose_prompts, read_all_prompts

    if flags["trace"]:
        prompts, options = _recorded(flags)
    else:
        prompts = read_all_prompts(flags["prompts"])
        temperature = defaults.TEMPERATURE if flags.get("temperature") is None else flags["temperature"]
        check_range("temperature", temperature, 0, 100)
        options = {"max_tokens": flags["max_tokens"] or usual_max_tokens, "temperature": temperature}
    seeds = choose_prompts(prompts, flags["kinds"] or (), flags.get("count"), usual_count)
    firsts = {(prompts[seed].text, prompts[seed].raw): seed for seed in reversed(seeds)}
    if repeated := len(seeds) - len(firsts):
        note(f"warning: {repeated} of the prompts repeat an earlier one, and are left out")
    kept = set(firsts.values())
    return {seed: prompts[seed] for seed in seeds if seed in kept}, options


def _recorded(flags: Mapping[str, Any]) -> tuple[list["BenchPrompt"], dict[str, Any]]:
    """The prompts of --trace, in the order of their seeds, and the options that they can be replayed with."""
    from sqs_bench.replay.trace import read_trace

    trace = read_trace(flags["trace"])
    if not trace.answers:
        raise InputError(f"{flags['trace']} holds no answer yet: run `sqs-bench record` again to resume it")
    if (flags["max_tokens"] or 0) > trace.max_tokens:
        raise InputError(f"{flags['trace']} was recorded with --max-tokens {trace.max_tokens}: ask for no more")
    if flags.get("temperature") not in (None, trace.temperature):
        raise InputError(f"{flags['trace']} was recorded at temperature {trace.temperature:g}: drop --temperature")
    options = {"max_tokens": flags["max_tokens"] or trace.max_tokens, "temperature": trace.temperature}
    return [answer.prompt for answer in trace.answers], options


def without_schemas(prompts: Mapping[int, "BenchPrompt"], reason: str) -> dict[int, "BenchPrompt"]:
    """For a benchmark that can apply neither schemas nor tools."""
    plain = {index: replace(prompt, json_schema=None, tools=None) for index, prompt in prompts.items()}
    if changed := sum(plain[index] != prompt for index, prompt in prompts.items()):
        note(f"{changed} of the prompts run without their schema or tools, because {reason}")
    return plain


def chosen_pass_time(
    pass_ms: float | None, row_ms: float | None, cache_us: float | None = None, history: int | None = None
) -> PassTime:
    pass_ms = USUAL_PASS_MS if pass_ms is None else pass_ms
    row_ms = pass_ms / ROWS_IN_A_PASS if row_ms is None else row_ms
    check_range("the ms of a pass", pass_ms, 0, 10_000)
    check_range("--row-ms", row_ms, 0, 1000)
    check_range("--cache-us", cache_us or 0, 0, 1000)
    if history and not cache_us:
        raise InputError("--history needs --cache-us, which says what a cached token costs")
    return PassTime(pass_ms, row_ms, cache_us or 0, history or 0)


def need_plots() -> None:
    if not find_spec("matplotlib"):
        raise InputError('reports need matplotlib: run `pip install ".[bench]"` in the sqs-sd checkout')


def conduct(
    flags: Mapping[str, Any],
    settings: Mapping[str, Any],
    run: Callable[["Journal"], Coroutine[Any, Any, "BenchmarkReport"]],
) -> None:
    import asyncio

    from sqs_bench.journal import Journal

    name = click.get_current_context().info_name or ""
    folder = flags["output"] or Path("results", name + "-quick" * flags["quick"])
    report = asyncio.run(run(Journal(folder, settings, flags["fresh"])))
    report.write(folder, shlex.join(["sqs-bench", *sys.argv[1:]]))
