"""Who shares caches and remembered text. By default that is one account on one machine, known by a random secret."""

import hashlib
import os
import platform
import secrets
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from sqs_core.model.store import cache_folder

_SECRET_BYTES = 16
_unsaved: dict[Path, bytes] = {}  # A secret that its file could not take lasts as long as the process.


def scope_id(cache_scope: str) -> int:
    """The number on the wire for a named scope or, if the name is empty, for the account's own."""
    return int.from_bytes(hashlib.sha256(cache_scope.encode() or _account_secret()).digest()[:8], "big")


def replace_account_scope() -> None:
    path = _path()
    old = _read(path)
    _unsaved.pop(path, None)
    _write(path, os.replace)
    if _read(path) == old:
        _unsaved[path] = secrets.token_bytes(_SECRET_BYTES)


def _account_secret() -> bytes:
    path = _path()
    # A link fails if the file is there, so of two processes that race, both read the first one's.
    for place in (os.link, os.replace):
        if secret := _unsaved.get(path) or _read(path):
            return secret
        _write(path, place)
    return _read(path) or _unsaved.setdefault(path, secrets.token_bytes(_SECRET_BYTES))


def _path() -> Path:
    """Accounts and machines may share the cache folder, so each has a file of its own there."""
    account = platform.node(), os.path.expanduser("~"), sys.platform != "win32" and os.getuid()  # noqa: PTH111
    return cache_folder() / f"scope-{hashlib.sha256(ascii(account).encode()).hexdigest()[:16]}"


def _read(path: Path) -> bytes | None:
    """None if the file is missing or damaged, or if another account could know what it holds."""
    with suppress(OSError):
        status = path.lstat()
        private = sys.platform == "win32" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)
        if private and status.st_size == _SECRET_BYTES:
            return path.read_bytes()
    return None


def _write(path: Path, place: Callable[[Path, Path], None]) -> None:
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (new := Path(folder, "scope")).touch(0o600)
            new.write_bytes(secrets.token_bytes(_SECRET_BYTES))
            place(new, path)
