"""Puts a bundle in place so that, whenever the process dies, the folder holds the old one or the new one, whole.

Files are named after their content, so the new ones can lie beside the old. Replacing the manifest is the one step
that switches between them.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from sqs_core.checkpoint.files import sha256
from sqs_core.errors import ModelError
from sqs_core.model.bundle import MANIFEST, File, is_bundle, read_manifest

_HASHED_NAME = re.compile(r"(graph|weights|tokenizer)-[0-9a-f]{12}\.(onnx|bin|json)")


def rename_by_hash(path: Path) -> File:
    """Flush a finished file to disk, and name it after its content."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    digest = sha256(path)
    path = path.rename(path.with_stem(f"{path.stem}-{digest[:12]}"))
    return File(path.name, path.stat().st_size, digest)


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yield an empty folder. The bundle written there becomes `destination` if the block succeeds."""
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    stage = destination.with_name(f".{destination.name}.partial")
    with FileLock(destination.with_name(f".{destination.name}.lock")):
        if destination.exists() and not _replaceable(destination):
            raise ModelError(f"{destination} exists and is not a bundle: name a new or empty folder with -o")
        shutil.rmtree(stage, ignore_errors=True)  # A killed export leaves its stage behind.
        stage.mkdir()
        try:
            yield stage
            _install(stage, destination)
        finally:
            shutil.rmtree(stage, ignore_errors=True)


def _replaceable(folder: Path) -> bool:
    return folder.is_dir() and (
        is_bundle(folder) or all(_HASHED_NAME.fullmatch(path.name) for path in folder.iterdir())
    )


def _install(stage: Path, destination: Path) -> None:
    if not destination.exists():
        stage.rename(destination)
        return
    names = [file.name for file in read_manifest(stage).files.values()]
    for name in [*names, MANIFEST]:
        shutil.move(stage / name, destination / name)
    for path in destination.iterdir():
        if _HASHED_NAME.fullmatch(path.name) and path.name not in names:
            path.unlink()
