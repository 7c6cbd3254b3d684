"""Turns what a user names, a bundle or a model, into a bundle. A model is exported once, into the user's cache."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from sqs_core import errors
from sqs_core.checkpoint.files import read_json
from sqs_core.checkpoint.source import find_local, stamp
from sqs_core.errors import ModelError
from sqs_core.model.bundle import FORMAT, MANIFEST, Bundle, is_bundle, sha256
from sqs_core.model.providers import precision_for

# Raise this when a checkpoint would export to another bundle than before. Cached bundles are then made again.
EXPORT_VERSION = 3

# The package's name is a common one, so neither the current folder nor PYTHONPATH may come before ours.
_RUN_EXPORT = "import sys; sys.path[:] = sys.argv.pop(1), *filter(None, sys.path); import export.child as c; c.main()"


def cache_folder() -> Path:
    if chosen := os.environ.get("SQS_CACHE"):
        return Path(chosen).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return (Path(base) if base else Path.home() / ".cache") / "sqs-sd"


def cache_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "--", name)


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
    """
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
    if source := find_local(model):
        if not (source.has_config or source.is_adapter or source.is_gguf):
            raise ModelError(
                f"{model} has neither a bundle's {MANIFEST} nor a model's config.json, adapter_config.json or GGUF file"
            )
        name = f"{source.name}-{stamp(source)}"
    cached = cache_folder() / f"bundles-{FORMAT}" / f"{cache_name(name)}-{precision or 'int8'}"
    if found := _open_cached(cached, precision):
        return found
    if not export:
        raise NotExportedError(f"{model} has not been exported")
    cached.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cached.with_name(f".{cached.name}.exporting")):
        if found := _open_cached(cached, precision):  # Another process held the lock, and made it.
            return found
        if not is_bundle(cached):
            shutil.rmtree(cached, ignore_errors=True)  # The export would not write over what is left of one.
        _export(model, cached, precision, "auto" if traced else "tuned", quiet)
        bundle = Bundle(cached)
        _receipt_path(cached).write_text(json.dumps(_receipt(bundle)), encoding="utf-8")
        bundle.trust("weights")
        return bundle


def _open_cached(folder: Path, precision: str | None) -> Bundle | None:
    """Return None if the bundle is missing, damaged, or from another version of the export."""
    try:
        bundle = Bundle(folder)
        recorded = read_json(_receipt_path(folder))
        current = _receipt(bundle)
        # With no precision named, a model that only optimum can export is cached under int8's name, in fp32.
        if recorded.get("export") != current["export"] or precision not in (None, bundle.manifest.precision):
            return None
        bundle.checked("graph")
        bundle.checked("tokenizer")
        if recorded == current:
            bundle.trust("weights")
        else:  # A copy of the cache has other modification times, and may still be intact.
            bundle.checked("weights")
            with suppress(OSError):  # It may be read-only, too.
                _receipt_path(folder).write_text(json.dumps(current), encoding="utf-8")
    except (ModelError, FileNotFoundError):
        return None
    return bundle


def _receipt(bundle: Bundle) -> dict[str, object]:
    """What made a bundle, and the state of its weights' file, which any write to that file changes."""
    status = (bundle.folder / bundle.manifest.files["weights"].name).stat()
    return {
        "export": [EXPORT_VERSION, sha256(bundle.folder / MANIFEST)],
        "weights": [status.st_ino, status.st_mtime_ns, status.st_ctime_ns],
    }


def _receipt_path(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.receipt")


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
