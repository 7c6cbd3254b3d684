"""sqs-edge generate."""

import errno
import json
import sys
import threading
from contextlib import closing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from edge_runtime import defaults
from edge_runtime.cli.flags import answer_flags, option_flag, show_drafts_flag, take_client_settings
from edge_runtime.cli.screen import Screen, summary
from sqs_core.errors import InputError, SqsError
from sqs_core.plumbing.terminal import decode_text, note

if TYPE_CHECKING:
    from edge_runtime.client import Client

_MAX_INPUT_BYTES = 2**23
_INPUT_NOTICE_S = 3


@click.command()
@click.argument("prompt", required=False)
@click.option("--prompt-file", type=click.File("rb"), metavar="FILE", help="Read the prompt from a file.")
@click.option(
    "--stdin/--no-stdin", default=None, help="Add standard input to the prompt. [default: unless it is a terminal]"
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object in place of the stream.")
@option_flag("raw")
@option_flag("trace", type=click.File("w", encoding="utf-8", lazy=False))
@option_flag("prediction", type=click.File("rb"))
@option_flag("json_schema", type=click.File("rb"))
@show_drafts_flag
@answer_flags(defaults.MAX_TOKENS)
def generate(prompt: str | None, prompt_file: BinaryIO | None, stdin: bool | None, as_json: bool, **flags: Any) -> None:
    """Answer PROMPT and standard input. The text goes to standard output, and all else to standard error.

    \b
    Examples:
      sqs-edge generate "Why is the sky blue?" --draft auto
      cat notes.txt | sqs-edge generate "Summarise these notes."
      sqs-edge generate "Give Paris's name and population as JSON." --json-schema city.json
      sqs-edge generate --draft models/gpt2 --cloud https://llm.example.com --scheme c-sqs --json < prompt.txt
    """
    from edge_runtime.client import Client
    from edge_runtime.draft.choice import is_auto

    if prompt is not None and prompt_file:
        raise InputError("give PROMPT or --prompt-file, not both")
    flags["json_schema"] = flags["json_schema"] and _read_schema(flags["json_schema"])
    flags["prediction"] = flags["prediction"] and _read(flags["prediction"])
    text = _read(prompt_file) if prompt_file else (prompt or "").removeprefix("\ufeff").replace("\r\n", "\n")
    if stdin is None:
        stdin = sys.stdin is not None and (not sys.stdin.isatty() or (prompt is None and not prompt_file))
    if stdin:
        text = "\n\n".join(filter(None, [text, _read_stdin()]))
    if trace := flags["trace"]:
        flags["trace"] = lambda record: print(json.dumps(record), file=trace)
    settings = take_client_settings(flags)
    with Client(**settings) as client:
        _answer(client, text, as_json, flags)
        if is_auto(settings["draft"]):  # An export ends with this process, so every run would begin it again.
            with suppress(SqsError, KeyboardInterrupt):  # The answer is whole.
                client.load_draft(scheme=flags["scheme"])


def _answer(client: "Client", text: str, as_json: bool, flags: dict[str, Any]) -> None:
    screen = Screen(flags.pop("show_drafts"), flags["scheme"])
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
    text = _read_text(file, file.name)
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


def _read_stdin() -> str:
    notice = threading.Timer(_INPUT_NOTICE_S, note, ["[waiting for standard input to end: --no-stdin leaves it out]"])
    if sys.stdin.isatty():
        note("Type the prompt, then Ctrl-D (on Windows, Ctrl-Z and Enter).")
    else:
        notice.start()
    try:
        return _read(sys.stdin.buffer, "standard input")
    except OSError as error:
        if error.errno != errno.EBADF:
            raise
        return ""  # nohup gives its command an input that cannot be read.
    finally:
        notice.cancel()


def _read(file: BinaryIO, name: str = "") -> str:
    return _read_text(file, name or file.name).strip("\n")  # Editors and `echo` add line ends of their own.


def _read_text(file: BinaryIO, name: str) -> str:
    if len(data := file.read(_MAX_INPUT_BYTES + 1)) > _MAX_INPUT_BYTES:
        raise InputError(f"{name} is over the limit of {_MAX_INPUT_BYTES} bytes")
    return decode_text(data, name)
