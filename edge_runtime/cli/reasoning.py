"""Shows reasoning that was split out of an answer. It goes to standard error, so a pipe gets only the answer."""

import click

from edge_runtime.cli.screen import Screen
from edge_runtime.results import Piece
from sqs_core.plumbing.terminal import printable


class ReasoningScreen(Screen):
    _reasoning_open = False

    def show(self, piece: Piece) -> None:
        if piece.reasoning:
            click.secho(printable(piece.reasoning), nl=False, err=True, dim=True)
            self._reasoning_open = True
        if piece.text:
            self._end_reasoning()
        super().show(piece)

    def end(self) -> None:
        self._end_reasoning()
        super().end()

    def _end_reasoning(self) -> None:
        if self._reasoning_open:
            click.echo(err=True)
            self._reasoning_open = False
