"""Turns what a user names, a bundle or a model, into a bundle. A model is exported once, into the user's cache."""

import json
import logging
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from sqs_core import errors
from sqs_core.checkpoint import hub
from sqs_core.checkpoint.files import read_json, sha256
from sqs_core.checkpoint.source import find_local, stamp
from sqs_core.errors import ModelError
from sqs_core.model.bundle import FORMAT, MANIFEST, Bundle, is_bundle
from sqs_core.model.copies import Copies, hold, receipt_path
from sqs_core.model.providers import precision_for

_log = logging.getLogger(__name__)

# Raise this when a checkpoint would export to another bundle than before. Cached bundles are then made again.
EXPORT_VERSION = 3

# The package's name is a common one, so neither the current folder nor PYTHONPATH may come before ours.
_RUN_EXPORT = "import sys; sys.path[:] = sys.argv.pop(1), *filter(None, sys.path); import export.child as c; c.main()"


def cache_folder() -> Path:
    if chosen := os.environ.get("SQS_CACHE"):
        return Path(chosen).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "sqs-sd"


def cache_usage() -> tuple[Path, int]:
    """The cache's folder, and the bytes in it."""
    size = 0
    for path in cache_folder().rglob("*"):
        with suppress(OSError):  # An export may be moving it.
            size += path.stat().st_size if path.is_file() else 0
    return cache_folder(), size


class NotExportedError(ModelError):
    """The model has no bundle yet."""


def obtain(
    model: str,
    precision: str | None = None,
    provider: str = "auto",
    *,
    traced: bool = True,
    export: bool = True,
    quiet: bool = False,
) -> Bundle:
    """`precision` defaults to a bundle's own, or to what suits the provider. `traced` allows optimum's graphs.

    Without `export`, a model that would need one raises NotExportedError. A `quiet` export shows no progress.
    A cached model from the hub is exported again if the hub has a new commit. Asking can take a few seconds.
    """
    folder = Path(model).expanduser()
    if is_bundle(folder):
        hold(folder)
        given = Bundle(folder)
        if precision not in (None, given.manifest.precision):
            raise ModelError(
                f"{model} is a bundle in {given.manifest.precision}: drop --precision, "
                f"or run `sqs-export {given.manifest.source} --precision {precision}`"
            )
        return given

    if precision is None and precision_for(provider) != "int8":
        precision = precision_for(provider)
    source = find_local(model)
    if source and not (source.has_config or source.is_adapter or source.is_gguf):
        raise ModelError(
            f"{model} has neither a bundle's {MANIFEST} nor a model's config.json, adapter_config.json or GGUF file"
        )
    copies = Copies(cache_folder() / f"bundles-{FORMAT}", model, source)
    files = stamp(source) if source else ""
    seen = copies.newest(precision or "int8")
    bundle = _open_cached(seen, files, precision)
    if not bundle or hub.has_new_commit(bundle.manifest.commits):
        if not export:
            raise NotExportedError(f"{model} has not been exported")
        with copies.lock():
            newest = copies.newest(precision or "int8")
            if newest != seen and (made := _open_cached(newest, files, precision)):  # By the lock's last holder.
                bundle = made
            else:
                try:
                    bundle = _add_copy(model, copies.next_folder(precision or "int8"), files, precision, traced, quiet)
                except ModelError as error:
                    if not bundle:
                        raise
                    _log.warning("warning: %r stays at %s, as %r", model, bundle.manifest.commits, str(error))
    copies.use(bundle.folder)
    hub.log_commits(bundle.manifest.commits)
    return bundle


def _add_copy(model: str, folder: Path, files: str, precision: str | None, traced: bool, quiet: bool) -> Bundle:
    _export(model, folder, precision, "auto" if traced else "tuned", quiet)
    bundle = Bundle(folder)
    receipt_path(folder).write_text(json.dumps(_receipt(bundle, files)), encoding="utf-8")
    bundle.trust("weights")
    return bundle


def _open_cached(folder: Path | None, files: str, precision: str | None) -> Bundle | None:
    """Return None if the bundle is missing or damaged, or was made from other files or by another export."""
    if not folder:
        return None
    try:
        bundle = Bundle(folder)
        recorded = read_json(receipt_path(folder))
        current = _receipt(bundle, files)
        is_same = all(recorded.get(key) == current[key] for key in ("origin", "manifest"))
        # With no precision named, a model that only optimum can export is cached under int8's name, in fp32.
        if not is_same or precision not in (None, bundle.manifest.precision):
            return None
        bundle.checked("graph")
        bundle.checked("tokenizer")
        if recorded == current:
            bundle.trust("weights")
        else:  # A copy of the cache has other modification times, and may still be intact.
            bundle.checked("weights")
            with suppress(OSError):  # It may be read-only, too.
                receipt_path(folder).write_text(json.dumps(current), encoding="utf-8")
    except (ModelError, FileNotFoundError):
        return None
    return bundle


def _receipt(bundle: Bundle, files: str) -> dict[str, object]:
    """`files` is the stamp of a model on this machine. Any write to the weights' file changes its times."""
    status = (bundle.folder / bundle.manifest.files["weights"].name).stat()
    return {
        "origin": [EXPORT_VERSION, files, bundle.manifest.commits],
        "manifest": sha256(bundle.folder / MANIFEST),
        "weights": [status.st_ino, status.st_mtime_ns, status.st_ctime_ns],
    }


def _export(model: str, destination: Path, precision: str | None, exporter: str, quiet: bool) -> None:
    """Run `export/child.py`. The memory that an export takes is given back when that process ends."""
    packages = Path(__file__).parents[2]
    arguments = [str(packages), str(os.getpid()), model, str(destination), precision or "", exporter]
    command = [sys.executable, "-c", _RUN_EXPORT, *arguments]
    progress = subprocess.DEVNULL if quiet else None
    # In a session of its own, it does not get a Ctrl-C that is meant to end only one answer of a chat.
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=progress, start_new_session=True
    ) as child:
        try:
            report = child.communicate()[0]
        finally:
            child.terminate()
    if child.returncode:
        raise ModelError(
            f"the export of {model} ended with status {child.returncode}: if memory ran out, take a smaller model"
        )
    if failure := json.loads(report.splitlines()[-1]):
        raise getattr(errors, failure["kind"])(failure["message"])
