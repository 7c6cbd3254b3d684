"""Shows how far an export has got."""

from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from export.build import build
from sqs_core.model.bundle import Bundle
from sqs_core.plumbing.terminal import note, printable


def export(model: str, destination: Path, precision: str | None, exporter: str) -> Bundle:
    """Export with a progress bar on a terminal, and a few lines elsewhere."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("")

    def show(doing: str, done: int, total: int) -> None:
        if console.is_terminal:
            bar.start()  # Not sooner: the hub draws its own bars while it downloads.
            bar.update(task, description=printable(f"Exporting {model}: {doing}"), completed=done, total=total)
        elif done % max(1, total // 4) == 0:
            note(f"Exporting {model}: {doing}")

    try:
        return build(model, destination, precision, exporter, show)
    finally:
        if console.is_terminal:
            bar.stop()
