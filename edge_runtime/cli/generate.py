"""sqs-edge generate."""

import json
import sys
from contextlib import closing
from dataclasses import asdict
from typing import Any, BinaryIO, TextIO

import click

from edge_runtime import defaults
from edge_runtime.cli.flags import client_flags, max_tokens_flag, request_flags, show_drafts_flag, take_client_settings
from edge_runtime.cli.screen import Screen, summary
from sqs_core.errors import InputError, SqsError
from sqs_core.terminal import note
from sqs_core.terminal.files import decode_text

_MAX_INPUT_BYTES = 2**23


@click.command()
@click.argument("prompt", required=False)
@click.option("--prompt-file", type=click.File("rb"), metavar="FILE", help="Read the prompt from a file.")
@click.option("--raw", is_flag=True, help="Do not apply the target's chat template.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the stream.")
@click.option(
    "--trace",
    type=click.File("w", encoding="utf-8", lazy=False),
    metavar="FILE",
    help="SQS: write a JSON line for each drafted token.",
)
@show_drafts_flag
@client_flags
@max_tokens_flag(defaults.MAX_TOKENS)
@request_flags
def generate(
    prompt: str | None,
    prompt_file: BinaryIO | None,
    as_json: bool,
    trace: TextIO | None,
    show_drafts: bool,
    **flags: Any,
) -> None:
    """Answer PROMPT, or standard input. The text goes to standard output, and all else to standard error.

    \b
    Examples:
      sqs-edge generate "Why is the sky blue?" --draft HuggingFaceTB/SmolLM2-135M-Instruct
      sqs-edge generate --draft models/gpt2 --cloud https://llm.example.com --scheme c-sqs --json < prompt.txt
    """
    from edge_runtime.blocking import Client

    if prompt is not None and prompt_file:
        raise InputError("give PROMPT or --prompt-file, not both")
    text = _read(prompt_file) if prompt is None else prompt.removeprefix("\ufeff").replace("\r\n", "\n")
    if trace:
        flags["trace"] = lambda record: print(json.dumps(record), file=trace)
    screen, pieces = Screen(show_drafts, flags["scheme"]), []
    with Client(**take_client_settings(flags)) as client, closing(client.stream(text, **flags)) as stream:
        try:
            for piece in stream:
                pieces.append(piece)
                if not as_json:
                    screen.show(piece)
        except (SqsError, KeyboardInterrupt) as error:
            if as_json and pieces:  # The text so far is not lost.
                ids = [piece.token_id for piece in pieces if piece.token_id is not None]
                so_far = {"text": "".join(piece.text for piece in pieces), "token_ids": ids}
                click.echo(json.dumps({**so_far, "error": str(error) or "interrupted"}))
            raise
        finally:
            screen.end()
    result = pieces[-1].result
    assert result is not None
    if as_json:
        click.echo(json.dumps(asdict(result)))
    note(summary(result))


def _read(file: BinaryIO | None) -> str:
    if file is None and sys.stdin.isatty():
        note("Type the prompt, then Ctrl-D (on Windows, Ctrl-Z and Enter).")
    name = file.name if file else "standard input"
    if len(data := (file or sys.stdin.buffer).read(_MAX_INPUT_BYTES + 1)) > _MAX_INPUT_BYTES:
        raise InputError(f"{name} is over the limit of {_MAX_INPUT_BYTES} bytes")
    return decode_text(data, name).strip("\n")  # Editors and `echo` add line ends that are no part of the prompt.
