"""sqs-export."""

import shlex
from pathlib import Path

import click

from sqs_core.plumbing.terminal import Command, note, printable


@click.command(cls=Command, name="sqs-export")
@click.argument("model")
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="DIR", help="[default: models/<name>]")
@click.option(
    "--precision",
    type=click.Choice(["int8", "int4", "fp16", "fp32"]),
    help="int8, the default, suits a draft on a CPU. fp16 and int4 are for CUDA. fp32 makes an exact target.",
)
@click.option(
    "--exporter",
    type=click.Choice(["auto", "tuned", "optimum"]),
    default="auto",
    show_default=True,
    help="auto takes the tuned graph, or optimum for a model that has none.",
)
def main(model: str, output: Path | None, precision: str | None, exporter: str) -> None:
    """Turn MODEL into a bundle for sqs-edge or sqs-cloud. It is a Hugging Face id or folder, a GGUF file, or a LoRA
    adapter.

    \b
    Examples:
      sqs-export gpt2
      sqs-export HuggingFaceTB/SmolLM2-135M-Instruct -o draft --precision fp32
      sqs-export SmolLM2-135M-Instruct-Q8_0.gguf
      sqs-export my-lora-folder
    """
    from export.progress import export
    from sqs_core.checkpoint.files import gguf_stem

    output = output or Path("models", gguf_stem(Path(model).expanduser().absolute().name).replace(":", "-"))
    bundle = export(model, output, precision, exporter)
    precision = bundle.manifest.precision
    distance = bundle.manifest.distance
    if distance and distance > 0.1 and precision != "int4":
        note(f"warning: this model loses much accuracy in {precision}; as a target, prefer --precision fp32")
    measured = (
        "not measured for optimum's graphs" if distance is None else f"{distance:.2g} (mean total variation on English)"
    )
    lines = [
        f"Wrote {output}: {bundle.size / 1e6:,.0f} MB in {precision}.",
        f"Distance from fp32: {measured}.",
        "Next, with `sqs-cloud TARGET` running on a larger model:",
        f'  sqs-edge generate "Once upon a time" --draft {shlex.quote(str(output))} --cloud http://127.0.0.1:8765',
    ]
    click.echo(printable("\n".join(lines)))
