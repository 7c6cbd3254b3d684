"""The cache's converted copies of one model. A copy goes once a later one supersedes it and no process holds it.

A copy is a folder NAME-PRECISION.NUMBER with a receipt beside it. It never changes, as a process may open its files at
any time. A folder with no receipt is not ours, and is never removed.
"""

import hashlib
import os
import re
import shutil
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock

from sqs_core.checkpoint.files import read_json
from sqs_core.checkpoint.source import Location
from sqs_core.errors import ModelError

if sys.platform != "win32":
    import fcntl

_held: dict[Path, int] = {}  # The open receipt of each copy that this process uses.


class _Copy(NamedTuple):
    number: int
    precision: str
    folder: Path


class Copies:
    def __init__(self, parent: Path, model: str, local: Location | None) -> None:
        if local:  # Two folders of one name are two models.
            model = f"{local.name}-{hashlib.sha256(bytes(local.path.resolve())).hexdigest()[:8]}"
        self._parent = parent
        self._name = re.sub(r"[^A-Za-z0-9._-]", "--", model)

    def newest(self, precision: str) -> Path | None:
        return next((copy.folder for copy in self._listed() if copy.precision == precision), None)

    def lock(self) -> BaseFileLock:
        """It must be held from `next_folder` until that copy has its receipt."""
        self._parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self._parent / f".{self._name}.converting")

    def next_folder(self, precision: str) -> Path:
        number = max((copy.number for copy in self._listed()), default=0) + 1
        return self._parent / f"{self._name}-{precision}.{number}"

    def use(self, folder: Path) -> None:
        """Hold a copy, and remove the earlier ones that have its precision, or another "origin" in their receipts."""
        hold(folder)
        copies = self._listed()
        for own in (copy for copy in copies if copy.folder == folder):
            for copy in (copy for copy in copies if copy.number < own.number):
                with suppress(OSError, ModelError):  # It is held, or the cache is read-only.
                    if copy.precision == own.precision or _origin(copy.folder) != _origin(folder):
                        _remove(copy.folder)

    def _listed(self) -> list[_Copy]:
        """Newest first."""
        pattern = re.compile(rf"\.({re.escape(self._name)}-((?:int|fp|bf)\d+)(?:\.(\d+))?)\.receipt", re.IGNORECASE)
        found = filter(None, (pattern.fullmatch(path.name) for path in self._parent.glob(".*.receipt")))
        return sorted((_Copy(int(each[3] or 0), each[2], self._parent / each[1]) for each in found), reverse=True)


def receipt_path(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.receipt"


def hold(folder: Path) -> None:
    """If the folder is a copy, keep it until this process ends."""
    with suppress(OSError):
        receipt = os.open(receipt_path(folder), os.O_RDONLY)
        earlier, _held[folder] = _held.pop(folder, None), receipt
        if sys.platform != "win32":
            fcntl.flock(receipt, fcntl.LOCK_SH)
        if earlier is not None:
            os.close(earlier)


def _origin(folder: Path) -> object:
    return read_json(receipt_path(folder)).get("origin")


def _remove(folder: Path) -> None:
    """Raises OSError if a process holds it. Windows needs no lock for that, as it deletes no file that is open."""
    with ExitStack() as stack:
        if sys.platform != "win32":
            fcntl.flock(stack.enter_context(receipt_path(folder).open("rb+")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        receipt_path(folder).unlink()
        shutil.rmtree(folder)
