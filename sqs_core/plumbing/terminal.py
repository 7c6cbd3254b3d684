"""How every command meets the terminal: text in and out, one-line failures, and no control code from a stranger."""

import codecs
import io
import os
import re
import signal
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from sqs_core.errors import InputError, SqsError

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
F = TypeVar("F", bound=Callable[..., Any])
# UTF-32's mark starts with UTF-16's, so it is tried first.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def printable(text: str) -> str:
    """Spell out every control character but the tab and the newline."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def note(message: str) -> None:
    """Print one line on standard error."""
    print(printable(" ".join(message.split())), file=sys.stderr, flush=True)


def exit_on_sigterm() -> None:
    """Unwind as after Ctrl-C, so that what is under way is printed or closed. The status is the shell's, 143."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


class Command(click.Command):
    """A command that ends with one line, and no traceback, when the user can fix the failure."""

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        click.version_option(package_name="sqs-sd")(self)

    def main(self, args: Sequence[str] | None = None, *rest: Any, **options: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="replace")
        try:
            sys.exit(super().main(args, *rest, **{**options, "standalone_mode": False}))
        except click.Abort:
            sys.exit(130)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            sys.exit(error.exit_code)
        except click.ClickException as error:
            note(f"error: {error.format_message()}")
            sys.exit(error.exit_code)
        except MemoryError:
            note("error: out of memory: take a smaller model, or a shorter --context")
            sys.exit(1)
        except (SqsError, OSError) as error:
            note(f"error: {error}")
            sys.exit(1)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        _refuse_repeats(self, ctx, args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # The reader has all it wants. Python flushes at exit, so give that flush somewhere to go.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 0


class Group(Command, click.Group):
    """A `Command` with subcommands."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            _refuse_repeats(command, command.context_class(command, ctx, name, **command.context_settings), rest)
        return name, command, rest


def _refuse_repeats(command: click.Command, context: click.Context, arguments: list[str]) -> None:
    """Of two values for a flag that takes one, click would keep the last in silence."""
    _, _, given = command.make_parser(context).parse_args(list(arguments))
    for flag, count in Counter(given).items():
        if count > 1 and isinstance(flag, click.Option) and not (flag.multiple or flag.is_flag):
            raise click.UsageError(f"{max(flag.opts, key=len)} is given {count} times, and takes one value")


def together(*flags: Any) -> Callable[[F], F]:
    """One decorator for a group of flags that commands share."""

    def apply(command: F) -> F:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return apply


def decode_text(data: bytes, name: str) -> str:
    """Read UTF-8, or UTF-16 or UTF-32 with a byte-order mark. Every kind of line end becomes a newline."""
    encoding = next((encoding for encoding, marks in _MARKS.items() if data.startswith(marks)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        label = encoding.removesuffix("-sig").upper()
        raise InputError(f"{name} is not valid {label} (at byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes, so it is binary or UTF-16 with no mark: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
