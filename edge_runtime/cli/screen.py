"""Shows an answer as it streams, and the line of stats after it."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Mapping

import click

from edge_runtime.results import SOURCE_LABELS, Piece, Result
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
        unlisted = ("bright_magenta", f"<{piece.source}:{{}}>") if piece.source else None
        if self._show_drafts and (style := _STYLES.get(piece.source or piece.origin or "", unlisted)):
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


def guessers(accepted: Mapping[str, int]) -> str:
    """Such as "the edge's draft (20) and earlier passes (3)"."""
    *others, last = (f"{SOURCE_LABELS.get(name, name)} ({count})" for name, count in Counter(accepted).most_common())
    return f"{', '.join(others)} and {last}" if others else last


def summary(result: Result) -> str:
    stats = result.stats
    speed = f"{stats.tokens} tokens at {stats.tokens_per_s:.1f} a second, the first after {stats.first_token_s:.2f} s"
    sentences = [f"{stats.model} in {stats.precision}: {speed}"]
    if stats.passes:
        checked = stats.local_from or stats.tokens  # Plain streaming takes a pass for each.
        sentences.append(f"{checked - stats.passes} of {checked} passes saved")
    if stats.accepted:
        sentences.append(f"Guessed by {guessers(stats.accepted_from)}")
    if stats.server_draft_s:
        sentences.append(f"The verifier's draft took {stats.server_draft_s:.2f} s")
    if stats.paper_bits:  # Rounds, whose point is to fit a thin link.
        sentences.append(f"Drafts took {stats.uplink_bits / stats.tokens:.0f} bits of the uplink for each token")
    if stats.reconnects:
        sentences.append(f"Reconnected {'once' if stats.reconnects == 1 else f'{stats.reconnects} times'}")
    if stats.local_from is not None:
        sentences.append(f"The draft wrote alone from token {stats.local_from + 1}")
    if stats.note:
        sentences.append(f"Note: {stats.note.rstrip('.')}")
    return ". ".join(sentences) + "."
