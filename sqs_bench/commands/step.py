"""sqs-bench step."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from sqs_bench.commands import common
from sqs_bench.commands.common import COUNT, Several
from sqs_core.errors import InputError

_PATH = click.Path(exists=True, path_type=Path)


@click.command()
@click.argument("model", default=common.REFERENCE_PAIR[0])
@click.option("--threads", type=COUNT, default=1, show_default=True, metavar="N")
@click.option("--contexts", type=Several(COUNT), default="128,900", show_default=True, help="Tokens before the pass.")
@click.option("--repeats", type=COUNT, metavar="N", help="How often to time everything. [default: 5]")
@click.option("--optimum", type=_PATH, metavar="DIR", help="The same model, exported by optimum.")
@click.option("--llama-bench", type=_PATH, metavar="PROGRAM", help="llama.cpp's llama-bench. It needs --gguf.")
@click.option("--gguf", type=_PATH, metavar="FILE", help="The same model, for llama.cpp.")
@common.output_flags
def step(model: str, threads: int, contexts: list[int], **flags: Any) -> None:
    """Time passes of MODEL, a bundle or a model, beside the limit that memory bandwidth sets.

    \b
    Examples:
      sqs-bench step gpt2 --quick
      sqs-bench step --llama-bench llama.cpp/build/bin/llama-bench --gguf smollm2-135m-q8_0.gguf
    """
    common.need_plots()
    from sqs_bench import machine
    from sqs_bench.experiments.step import ROWS, Step, TimedEngine, llama_bench, optimum
    from sqs_core.model.store import obtain

    if bool(flags["llama_bench"]) != bool(flags["gguf"]):
        raise InputError("--llama-bench and --gguf go together")
    bundle = obtain(model)
    if max(contexts) + max(ROWS) > (longest := bundle.manifest.context):
        raise InputError(f"{model} has a context of {longest}: pass --contexts of at most {longest - max(ROWS)}")
    machine.pin(os.getpid(), machine.cores()[-threads:])
    engines: dict[str, TimedEngine] = {}
    if flags["optimum"]:
        engines["optimum"] = optimum(flags["optimum"], threads)
    if flags["gguf"]:
        engines["llama.cpp"] = partial(llama_bench, flags["llama_bench"], flags["gguf"], threads)
    plan = Step(bundle, engines, contexts, threads, flags["repeats"] or (2 if flags["quick"] else 5))
    peers = {name: flags[name] for name in ("optimum", "llama_bench", "gguf")}
    common.conduct(flags, {"weights": bundle.manifest.files["weights"].sha256, "threads": threads, **peers}, plan.run)
