"""What the commands take, read from click: as docs/cli.md, and as the lines of a frozen flags.txt."""

from collections import defaultdict
from pathlib import Path
from textwrap import fill

import click

from cloud_verifier.cli import main as sqs_cloud
from edge_runtime.cli import main as sqs_edge
from export.cli import main as sqs_export
from sqs_bench.commands import main as sqs_bench
from sqs_bench.demo import main as sqs_demo

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/cli.md"
REGENERATE = "python tests/parts/reference.py"
_WIDTH = 116
_OPENING = f"""\
# Commands

To see every flag of a command, add `--help`:

```sh
sqs-edge generate --help
```

This page has the same text, but describes a flag that several subcommands share only once. Each of the five programs
also takes `--version`. `{REGENERATE}` writes this page."""


def contexts():
    """One for each command and subcommand."""
    for command in (sqs_export, sqs_cloud, sqs_edge, sqs_demo, sqs_bench):
        context = click.Context(command, info_name=command.name, terminal_width=_WIDTH, max_content_width=_WIDTH)
        yield context
        for name, subcommand in getattr(command, "commands", {}).items():
            yield click.Context(subcommand, context, name)


def page():
    parts = [_OPENING]
    for context in contexts():
        if not context.parent:
            first_seen = {}  # For each flag with its help, the first of this command's subcommands that has it.
        own, shared = [], defaultdict(list)
        for flag in context.command.params:
            if isinstance(flag, click.Option) and flag.name != "version" and (row := flag.get_help_record(context)):
                owner = first_seen.setdefault(row, context.info_name)
                if owner == context.info_name:
                    own.append(row)
                else:
                    shared[owner].append(f"`{flag.opts[-1]}`")
        parts += [f"{'###' if context.parent else '##'} {context.command_path}", _help(context, own)]
        if shared:
            lists = " ".join(f"As in `{owner}`: {', '.join(names)}." for owner, names in shared.items())
            parts.append(fill(lists, _WIDTH, break_on_hyphens=False))
    return "\n\n".join(parts) + "\n"


def _help(context, rows):
    """A command's `--help`, with only these rows of flags."""
    formatter = context.make_formatter()
    context.command.format_usage(context, formatter)
    context.command.format_help_text(context, formatter)
    if rows:
        with formatter.section("Options"):
            formatter.write_dl(rows)
    return f"```text\n{formatter.getvalue()}```"


def facts():
    """A line for each thing that a caller may rely on, so that an addition leaves every older line true."""
    for context in contexts():
        yield (command := context.command_path)
        arguments = [each for each in context.command.params if isinstance(each, click.Argument)]
        for each in context.command.params:
            names = [f"argument {arguments.index(each) + 1}"] if each in arguments else each.opts + each.secondary_opts
            yield from (f"{command} {name}: {fact}" for name in names for fact in _facts_of(each))


def _facts_of(parameter):
    yield "switch" if getattr(parameter, "is_flag", False) else "value"
    if parameter.required:
        yield "required"
    if parameter.multiple:
        yield "repeats"
    if parameter.envvar:
        yield f"reads {parameter.envvar}"
    if member := getattr(parameter.type, "_kind", None):
        yield "list"
    yield from (f"choice {choice}" for choice in getattr(member or parameter.type, "choices", ()))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
