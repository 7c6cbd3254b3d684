"""sqs-bench record."""

from pathlib import Path
from typing import Any

import click

from edge_runtime import defaults
from sqs_bench.commands import common
from sqs_bench.commands.common import COUNT
from sqs_core.errors import check_range
from sqs_core.plumbing.terminal import note


@click.command()
@click.argument("model")
@common.prompts_flag
@click.option("--max-tokens", type=COUNT, default=128, show_default=True, metavar="N", help="For each answer.")
@click.option("--temperature", type=float, default=defaults.TEMPERATURE, show_default=True, metavar="T")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), required=True, metavar="TRACE")
@click.option("--fresh", is_flag=True, help="Discard what TRACE already holds.")
@click.option(
    "--backend", type=click.Choice(["auto", "onnx", "torch", "vllm", "llama"]), default="auto", help="As for sqs-cloud."
)
@click.option(
    "--precision", type=click.Choice(["int8", "int4", "fp16", "bf16", "fp32"]), help="[default: int8 on a CPU]"
)
@click.option("--device", metavar="D", help="As for sqs-cloud.")
@click.option("--threads", type=COUNT, metavar="N", help="[default: one for each core]")
def record(prompts: Path | None, max_tokens: int, temperature: float, output: Path, fresh: bool, **target: Any) -> None:
    """Record the answers of MODEL, a Hugging Face id, a folder or a bundle, for replay at any pace.

    Prompts run in file order, and prompt i, from 0, has seed i. Run it again to resume it.

    \b
    Example:
      sqs-bench record HuggingFaceTB/SmolLM2-1.7B-Instruct --prompts mine.jsonl --max-tokens 128 -o mine.trace
    """
    import asyncio

    from cloud_verifier.backends import BackendOptions
    from sqs_bench.prompts import read_all_prompts
    from sqs_bench.replay import recording

    check_range("temperature", temperature, 0, 100)
    chosen = read_all_prompts(prompts)
    trace = asyncio.run(recording.record(BackendOptions(**target), chosen, max_tokens, temperature, output, fresh))
    tokens = sum(len(answer.tokens) for answer in trace.answers)
    model = f"{trace.info.model} in {trace.info.precision}"
    note(f"Wrote {output}: {len(trace.answers)} answers of {model}, with {tokens} tokens in all")
