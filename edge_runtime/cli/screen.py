"""Shows an answer as it streams, and the line of stats after it."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping

import click

from edge_runtime.results import Piece, Result
from edge_runtime.schemes import scheme_named
from sqs_core.plumbing.terminal import note, printable

_CHOICE_LOG = logging.getLogger("edge_runtime.draft.choice")

# A colour, and the marks that stand in for it, by a piece's source or else its origin.
_STYLES = {
    "draft": ("green", "[{}]"),
    "server_draft": ("bright_green", "<server_draft:{}>"),
    "text": ("cyan", "<text:{}>"),
    "prediction": ("blue", "<prediction:{}>"),
    "history": ("bright_cyan", "<history:{}>"),
    "rows": ("magenta", "<rows:{}>"),
    "grammar": ("bright_blue", "<grammar:{}>"),
    "corrected": ("red", "{{{}}}"),
    "local": ("yellow", "{}"),
}


class Screen:
    """Reasoning that was split out goes to standard error, so that a pipe gets only the answer."""

    def __init__(self, show_drafts: bool, scheme: str) -> None:
        self._show_drafts = show_drafts
        self._warned = not scheme_named(scheme).uses_cloud
        self._line_open = self._reasoning_open = False
        self._held: list[logging.LogRecord] = []

    def show(self, piece: Piece) -> None:
        _CHOICE_LOG.addFilter(self._may_show)
        if piece.origin == "local" and not self._warned:
            self._warned = True
            note("[the cloud is out of reach: from here on, the text is the draft's own]")
        if piece.reasoning:
            click.secho(printable(piece.reasoning), nl=False, err=True, dim=True)
            self._reasoning_open = True
        if not piece.text:
            return
        self._end_reasoning()
        # A file or a pipe gets the text as it is. A terminal gets no control code that the model wrote.
        text = printable(piece.text) if sys.stdout.isatty() or self._show_drafts else piece.text
        if self._show_drafts and (style := _STYLES.get(piece.source or piece.origin or "")):
            text = style[1].format(text) if os.environ.get("NO_COLOR") else click.style(text, fg=style[0])
        click.echo(text, nl=False, color=True)
        self._line_open = not piece.text.endswith("\n")

    def end(self) -> None:
        self._end_reasoning()
        if self._line_open:
            click.echo()
        _CHOICE_LOG.removeFilter(self._may_show)
        while self._held:
            _CHOICE_LOG.handle(self._held.pop(0))

    def _end_reasoning(self) -> None:
        if self._reasoning_open:
            click.echo(err=True)
            self._reasoning_open = False

    def _may_show(self, record: logging.LogRecord) -> bool:
        """News of the draft follows the answer. Only that of a download breaks in, on a line of its own."""
        if not getattr(record, "at_once", False):
            self._held.append(record)
            return False
        if self._line_open:
            click.echo(err=True)
        return True


def by_source(accepted: Mapping[str, int]) -> str:
    return ", ".join(f"{source} {count}" for source, count in Counter(accepted).most_common())


def summary(result: Result) -> str:
    stats = result.stats
    parts = [f"{stats.tokens} tokens at {stats.tokens_per_s:.1f}/s", f"first after {stats.first_token_s:.2f} s"]
    if stats.passes:
        parts.append(f"{stats.passes} passes ({(stats.local_from or stats.tokens) / stats.passes:.2f} tokens each)")
    if stats.drafted:
        sources = f" ({by_source(stats.accepted_from)})" if stats.accepted else ""
        parts.append(f"{stats.accepted} of {stats.verified} checked drafts accepted{sources}")
        parts.append(f"{stats.uplink_bits / stats.tokens:.0f} bits of drafts a token")
    if stats.server_draft_s:
        parts.append(f"the verifier's draft took {stats.server_draft_s:.2f} s")
    if stats.reconnects:
        parts.append(f"{stats.reconnects} reconnects")
    if stats.local_from is not None:
        parts.append(f"the draft alone from token {stats.local_from + 1}")
    line = f"[{result.scheme}] {stats.model} in {stats.precision}: {', '.join(parts)}"
    return f"{line}; {stats.note}" if stats.note else line
