"""Keeps each measurement on disk as it is made, so that an interrupted benchmark can carry on."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from sqs_bench import machine
from sqs_core.errors import InputError
from sqs_core.plumbing.terminal import note

Record = dict[str, Any]


class Journal:
    def __init__(self, folder: Path, settings: Mapping[str, Any], fresh: bool) -> None:
        """Measurements are kept only if they were made with the same `settings` on the same kind of machine."""
        self.folder = folder
        self._path = folder / "journal.jsonl"
        heading = json.dumps({**settings, "machine": machine.describe()}, sort_keys=True, default=str)
        lines = self._path.read_text(encoding="utf-8").split("\n")[:-1] if self._path.exists() and not fresh else []
        if lines[1:] and lines[0] != heading:
            raise InputError(f"{folder} holds a benchmark with other settings: name another with -o, or pass --fresh")
        try:
            self._records: dict[str, Record] = dict(json.loads(line) for line in lines[1:])
        except ValueError:
            raise InputError(f"{self._path} is damaged: pass --fresh to start again") from None
        folder.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:  # A line that was cut short has no newline, and is dropped here.
            file.truncate(sum(len(line.encode()) + 1 for line in lines) if self._records else 0)
            if not self._records:
                file.write(f"{heading}\n".encode())

    def __contains__(self, name: str) -> bool:
        return name in self._records

    def __getitem__(self, name: str) -> Record:
        return self._records[name]

    def __setitem__(self, name: str, record: Record) -> None:
        line = json.dumps([name, record])
        self._records[name] = json.loads(line)[1]
        with self._path.open("ab") as file:
            file.write(f"{line}\n".encode())

    def save_arrays(self, arrays: Mapping[str, Any]) -> Record:
        """Write them to a file of their own, and return the record that stands for it."""
        path = self.folder / "arrays" / f"{len(self._records)}.npz"
        path.parent.mkdir(exist_ok=True)
        np.savez(path, **arrays)
        return {"arrays": path.name}

    def arrays(self, name: str) -> dict[str, NDArray[Any]]:
        path = self.folder / "arrays" / self[name]["arrays"]
        try:
            with np.load(path) as file:
                return dict(file)
        except (OSError, ValueError, EOFError, BadZipFile):
            raise InputError(f"{path} is missing or damaged: pass --fresh to start again") from None

    async def complete(self, tasks: Sequence[tuple[str, Callable[[], Awaitable[Record]]]]) -> list[Record]:
        """Run, in order, the named tasks that have no record yet. Return every task's record."""
        waiting = [(name, task) for name, task in tasks if name not in self]
        if done := len(tasks) - len(waiting):
            note(f"Resuming: {done} of {len(tasks)} measurements are in {self._path}")
        console = Console(stderr=True)
        # The bar is drawn only between tasks, so that it takes no time from them.
        drawn = console.is_terminal and bool(waiting)
        shown = track(waiting, "Measuring", console=console, auto_refresh=False, disable=not drawn)
        for number, (name, task) in enumerate(shown, done + 1):
            if not drawn:
                note(f"[{number}/{len(tasks)}] {name}")
            self[name] = await task()
        return [self[name] for name, _ in tasks]
