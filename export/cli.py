"""sqs-export."""

import shlex
from pathlib import Path

import click

from sqs_core.terminal import Command, note, printable


@click.command(cls=Command, name="sqs-export")
@click.argument("model")
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="DIR", help="[default: models/<name>]")
@click.option(
    "--precision",
    type=click.Choice(["int8", "int4", "fp16", "fp32"]),
    default="int8",
    show_default=True,
    help="int8 is the fastest on a CPU, and fp32 matches transformers.",
)
def main(model: str, output: Path | None, precision: str) -> None:
    """Turn MODEL, a Hugging Face id or folder, into a bundle for sqs-edge or sqs-cloud.

    \b
    Examples:
      sqs-export gpt2
      sqs-export HuggingFaceTB/SmolLM2-135M-Instruct -o draft --precision fp32
    """
    from export.store import export

    output = output or Path("models", Path(model).expanduser().absolute().name)
    bundle = export(model, output, precision)
    if bundle.manifest.distance > 0.1 and precision != "int4":
        note(f"warning: this model loses much in {precision}; as a target, prefer --precision fp32")
    lines = [
        f"Wrote {output}: {bundle.size / 1e6:,.0f} MB in {precision}.",
        f"Distance from fp32: {bundle.manifest.distance:.2g} (mean total variation on a sample of English).",
        "Next, with `sqs-cloud TARGET` running on a larger model that has the same tokenizer:",
        f'  sqs-edge generate "Once upon a time" --draft {shlex.quote(str(output))} --cloud http://127.0.0.1:8765',
    ]
    click.echo(printable("\n".join(lines)))
