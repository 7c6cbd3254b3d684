"""sqs-edge generate."""

import json
import sys
from contextlib import closing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from edge_runtime import defaults
from edge_runtime.cli.flags import (
    client_flags,
    flag,
    option_flag,
    request_flags,
    show_drafts_flag,
    take_client_settings,
)
from edge_runtime.cli.reasoning import ReasoningScreen
from edge_runtime.cli.screen import summary
from sqs_core.errors import InputError, SqsError
from sqs_core.plumbing.terminal import note
from sqs_core.plumbing.terminal.files import decode_text
from sqs_core.plumbing.terminal.stdin import has_unread_input

if TYPE_CHECKING:
    from edge_runtime.client import Client

_MAX_INPUT_BYTES = 2**23


@click.command()
@click.argument("prompt", required=False)
@click.option("--prompt-file", type=click.File("rb"), metavar="FILE", help="Read the prompt from a file.")
@click.option("--stdin", is_flag=True, help="Add standard input to the prompt, after a blank line.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the stream.")
@option_flag("raw")
@option_flag("trace", type=click.File("w", encoding="utf-8", lazy=False))
@option_flag("prediction", type=click.File("rb"))
@option_flag("json_schema", type=click.File("rb"))
@show_drafts_flag
@client_flags
@flag("--max-tokens", int, "N", "The longest answer.", defaults.MAX_TOKENS)
@request_flags
def generate(prompt: str | None, prompt_file: BinaryIO | None, stdin: bool, as_json: bool, **flags: Any) -> None:
    """Answer PROMPT, or standard input. The text goes to standard output, and all else to standard error.

    \b
    Examples:
      sqs-edge generate "Why is the sky blue?" --draft auto
      sqs-edge generate "Summarise these notes." --stdin < notes.txt
      sqs-edge generate "Give Paris's name and population as JSON." --json-schema city.json
      sqs-edge generate --draft models/gpt2 --cloud https://llm.example.com --scheme c-sqs --json < prompt.txt
    """
    from edge_runtime.client import Client
    from edge_runtime.picker import is_auto

    if prompt is not None and prompt_file:
        raise InputError("give PROMPT or --prompt-file, not both")
    flags["json_schema"] = flags["json_schema"] and _read_schema(flags["json_schema"])
    text = _read(prompt_file) if prompt is None else prompt.removeprefix("\ufeff").replace("\r\n", "\n")
    if prompt is not None or prompt_file:
        if stdin:
            text = "\n\n".join(filter(None, [text, _read(None)]))
        elif has_unread_input():
            note("[standard input is not read: pass --stdin to add it to the prompt]")
    flags["prediction"] = flags["prediction"] and _read(flags["prediction"])
    if trace := flags["trace"]:
        flags["trace"] = lambda record: print(json.dumps(record), file=trace)
    settings = take_client_settings(flags)
    with Client(**settings) as client:
        _answer(client, text, as_json, flags)
        if is_auto(settings["draft"]):  # An export ends with this process, so every run would begin it again.
            with suppress(SqsError, KeyboardInterrupt):  # The answer is whole.
                client.load_draft(scheme=flags["scheme"])


def _answer(client: "Client", text: str, as_json: bool, flags: dict[str, Any]) -> None:
    screen = ReasoningScreen(flags.pop("show_drafts"), flags["scheme"])
    pieces = []
    with closing(client.stream(text, **flags)) as stream:
        try:
            for piece in stream:
                pieces.append(piece)
                if not as_json:
                    screen.show(piece)
        except (SqsError, KeyboardInterrupt, SystemExit) as error:
            if as_json and pieces:  # The text so far is not lost.
                partial = {
                    "text": "".join(piece.text for piece in pieces),
                    "reasoning": "".join(piece.reasoning for piece in pieces),
                    "token_ids": [piece.token_id for piece in pieces if piece.token_id is not None],
                    "error": str(error) if isinstance(error, SqsError) else "interrupted",
                }
                click.echo(json.dumps(partial))
            raise
        finally:
            screen.end()
    result = pieces[-1].result
    assert result is not None
    if as_json:
        fields = asdict(result)
        del fields["tool_calls"], fields["logprobs"]  # No flag asks for these.
        click.echo(json.dumps(fields))
    if flags["json_schema"] is not None and result.finish_reason == "length":
        note("[the answer was cut short, so it may not be whole JSON: raise --max-tokens]")
    note(summary(result))


def _read_schema(file: BinaryIO) -> dict[str, Any]:
    text = _read_text(file)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file.name} is not valid JSON: {error}") from None
    if not isinstance(schema, dict):
        raise InputError(f"{file.name} must hold a JSON Schema, which is an object")
    # Unknown keywords constrain nothing, so a schema in the wrapping of OpenAI's API would allow any JSON at all.
    if wrapper := next((key for key in ("json_schema", "schema") if isinstance(schema.get(key), dict)), None):
        raise InputError(f'{file.name} has its schema wrapped in "{wrapper}": save only the schema itself')
    return schema


def _read(file: BinaryIO | None) -> str:
    if file is None and sys.stdin.isatty():
        note("Type the prompt, then Ctrl-D (on Windows, Ctrl-Z and Enter).")
    return _read_text(file).strip("\n")  # Editors and `echo` add line ends that are no part of the prompt.


def _read_text(file: BinaryIO | None) -> str:
    name = file.name if file else "standard input"
    if len(data := (file or sys.stdin.buffer).read(_MAX_INPUT_BYTES + 1)) > _MAX_INPUT_BYTES:
        raise InputError(f"{name} is over the limit of {_MAX_INPUT_BYTES} bytes")
    return decode_text(data, name)
