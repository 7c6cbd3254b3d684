"""What a model's name stands for: a folder, an adapter or a GGUF file, on this machine or on the hub."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from sqs_core.checkpoint import files, hub
from sqs_core.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from sqs_core.errors import ModelError

# owner/repository/path.gguf, or owner/repository:QUANTISATION.
_HUB_GGUF = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/(.+\.gguf)|:(\w+))", re.IGNORECASE)
_SMALL_FILE = re.compile(r"[^/]+\.json|merges\.txt|.+\.jinja")
_TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")


@dataclass(frozen=True)
class Location:
    model: str  # As the user gave it.
    path: Path  # A folder, or a GGUF file.
    snapshot: hub.Snapshot | None = None  # None on this machine.

    @property
    def is_gguf(self) -> bool:
        return not self.path.is_dir()

    @property
    def is_adapter(self) -> bool:
        """A merged model may have kept its adapter's config, but not its weights."""
        has_weights = any((self.path / name).is_file() for name in ADAPTER_WEIGHTS)
        return (self.path / ADAPTER_CONFIG).is_file() and (has_weights or not self.has_config)

    @property
    def has_config(self) -> bool:
        return (self.path / "config.json").is_file()

    @property
    def has_tokenizer(self) -> bool:
        return any((self.path / name).is_file() for name in _TOKENIZER_FILES)

    @property
    def name(self) -> str:
        """A hub id as it is, and a folder or a file without the path that leads to it."""
        if self.snapshot:
            return self.model
        return files.gguf_stem(self.path.name) if self.is_gguf else self.path.resolve().name

    def files(self) -> list[Path]:
        paths = files.gguf_parts(self.path) if self.is_gguf else files.model_files(self.path)
        return [path for path in paths if path.is_file()]

    def revision(self) -> str:
        """The hub's commit, or else a digest of the files, weights included."""
        if self.path.parent.parent.name.startswith("models--") and re.fullmatch("[0-9a-f]{40}", self.path.name):
            return self.path.name
        return files.digest(self.files())

    def base(self) -> tuple[str, str]:
        """The name and the branch of an adapter's base. As in transformers, a model in the same folder comes first."""
        if not self.snapshot and files.weight_files(self.path, {}) and self.has_config:
            return str(self.path), "main"
        fields = files.read_json(self.path / ADAPTER_CONFIG)
        name = fields.get("base_model_name_or_path")
        if not name or not isinstance(name, str):
            raise ModelError(f"{self.model} is an adapter that names no base: {self.mend_base}")
        if not self.snapshot and not _exists(name) and _exists(str(self.path / name)):
            name = str(self.path / name)
        return name, str(fields.get("revision") or "main")

    @property
    def mend_base(self) -> str:
        return f"set base_model_name_or_path in {self.path / ADAPTER_CONFIG} to the folder or the hub id of its base"


def find_local(model: str) -> Location | None:
    """Return None if nothing on this machine has that name."""
    if not _exists(model):
        return None
    path = Path(model).expanduser()
    source = Location(model, path)
    if not path.is_dir():
        if path.suffix in (".json", ".safetensors", ".bin", ".onnx"):
            raise ModelError(f"{model} is one file of a model: name its folder")
        return source
    if not source.is_adapter and not (source.has_config and files.weight_files(path, {})):
        names = _gguf_models(each.name for each in path.iterdir())
        if len(names) > 1:
            raise ModelError(f"{model} holds {len(names)} GGUF models: name one, such as {path / names[0]}")
        if names:
            return Location(model, path / names[0])
    return source


def find(model: str, branch: str = "main") -> Location:
    """From the hub, download a checkpoint's small files, but the whole of an adapter or a GGUF file."""
    if source := find_local(model):
        return source
    if found := _HUB_GGUF.fullmatch(model):
        repository, path, tag = found.groups()
        try:
            snapshot = hub.open_snapshot(repository, branch)
        except ModelError as error:
            raise ModelError(f"{model} is not a file here, and {error}") if path else error from None
        names = _gguf_models(snapshot.names)
        if path:
            chosen = [name for name in names if files.gguf_stem(name) == files.gguf_stem(path)]
        else:
            chosen = [name for name in names if re.search(rf"(?i)(^|[-._/]){tag}$", files.gguf_stem(name))]
        return _download_gguf(model, snapshot, chosen)
    if model.lower().endswith(".gguf"):
        raise ModelError(f"there is no file {model}: check the path, or name one on the hub as OWNER/MODEL/FILE.gguf")

    snapshot = hub.open_snapshot(model, branch)
    # Offline, a checkpoint whose weights were never fetched must not pass for a repository of GGUF files.
    signs = {ADAPTER_CONFIG, *files.WEIGHTS, *(["config.json"] if snapshot.failure else [])}
    if (names := _gguf_models(snapshot.names)) and not signs.intersection(snapshot.names):
        return _download_gguf(model, snapshot, names)
    adapter = [name for name in ADAPTER_WEIGHTS if name in snapshot.names][:1]
    snapshot.download([*filter(_SMALL_FILE.fullmatch, snapshot.names), *adapter])
    return Location(model, snapshot.folder, snapshot)


def names_gguf(model: str) -> bool:
    """It asks the hub only about a name that says so."""
    try:
        if source := find_local(model):
            return source.is_gguf
        return bool(_HUB_GGUF.fullmatch(model)) or ("gguf" in model.lower() and find(model).is_gguf)
    except ModelError:  # Whatever loads the model says why, or has a copy of its own.
        return False


def stamp(source: Location) -> str:
    """Changes whenever the files of a model on this machine do, or those of its base. It reads no weights."""
    base = find_local(source.base()[0]) if source.is_adapter else None
    return files.stamp_files(source.files() + (base.files() if base else []))


def _exists(name: str) -> bool:
    try:
        return Path(name).expanduser().exists()
    except (OSError, RuntimeError):  # Too long, forbidden, or under the home of a user who is unknown here.
        return False


def _gguf_models(names: Iterable[str]) -> list[str]:
    """The first file of each model. A vision model's projector and an importance matrix are not models."""
    models = (name for name in names if name.lower().endswith(".gguf") and not re.search(r"mmproj|imatrix\.gguf", name))
    return sorted({files.gguf_parts(Path(name))[0].as_posix() for name in models})


def _download_gguf(model: str, snapshot: hub.Snapshot, chosen: list[str]) -> Location:
    repository = snapshot.repository
    if snapshot.failure and not chosen:
        raise ModelError(snapshot.failure.replace(repository, model, 1))
    if not (names := _gguf_models(snapshot.names)):
        raise ModelError(f"{repository} has no GGUF files: name it alone, as a checkpoint")
    if len(chosen) != 1:
        cause = f"{model} could be any of {len(chosen)} GGUF files" if chosen else f"there is no {model}"
        raise ModelError(f"{cause}: name one as {repository}/FILE, of {', '.join(chosen or names)}")
    parts = [part.as_posix() for part in files.gguf_parts(Path(chosen[0]))]
    snapshot.download(parts)
    return Location(model, snapshot.folder / parts[0], snapshot)
