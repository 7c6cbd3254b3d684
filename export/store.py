"""Turns what a user names, a bundle or a model, into a bundle. A model is exported once, into the user's cache."""

import os
import re
import sys
from pathlib import Path

from sqs_core.errors import ModelError
from sqs_core.model.bundle import FORMAT, MANIFEST, Bundle, is_bundle
from sqs_core.model.providers import precision_for


def cache_folder() -> Path:
    if chosen := os.environ.get("SQS_CACHE"):
        return Path(chosen).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "sqs-sd"


def obtain(model: str, precision: str | None = None, provider: str = "auto", *, traced: bool = True) -> Bundle:
    """`precision` defaults to a bundle's own, or to what suits the provider. `traced` allows optimum's graphs."""
    folder = Path(model).expanduser()
    if is_bundle(folder):
        bundle = Bundle(folder)
        if precision not in (None, bundle.manifest.precision):
            raise ModelError(
                f"{model} is a bundle in {bundle.manifest.precision}: drop --precision, "
                f"or run `sqs-export {bundle.manifest.source} --precision {precision}`"
            )
        return bundle

    if precision is None and precision_for(provider) != "int8":
        precision = precision_for(provider)
    name = model
    if folder.is_dir():
        from export.checkpoint import stamp

        if not (folder / "config.json").is_file():
            raise ModelError(f"{model} has neither a bundle's {MANIFEST} nor a checkpoint's config.json")
        name = f"{folder.resolve().name}-{stamp(folder)}"
    cached = cache_folder() / f"bundles-{FORMAT}" / f"{re.sub(r'[^A-Za-z0-9._-]', '--', name)}-{precision or 'int8'}"
    return Bundle(cached) if is_bundle(cached) else export(model, cached, precision, "auto" if traced else "tuned")


def export(model: str, destination: Path, precision: str | None, exporter: str) -> Bundle:
    """Export with a progress bar on a terminal, and a few lines elsewhere."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    from export.build import build
    from sqs_core.terminal import note, printable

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
