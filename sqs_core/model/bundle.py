"""A bundle: a folder with a graph, its weights, a tokenizer and the manifest that describes them."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from tokenizers import Tokenizer

from sqs_core.errors import ModelError
from sqs_core.model.vocabulary import Vocabulary
from sqs_core.records import from_known

FORMAT = 1
MANIFEST = "sqs-bundle.json"


@dataclass(frozen=True)
class File:
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Reference:
    """What the fp32 model predicts after each of the last few tokens of a sample, for a check on the device."""

    tokens: list[int]
    ids: list[list[int]]  # [rows][likeliest tokens]
    logprobs: list[list[float]]  # The same shape.


@dataclass(frozen=True)
class Manifest:
    source: str
    revision: str
    family: str
    precision: str
    context: int
    layers: int
    kv_heads: int
    head_size: int
    vocabulary: Vocabulary
    files: Mapping[str, File]  # By role: "graph", "weights" and "tokenizer".
    reference: Reference
    distance: float | None = None  # Mean total variation from fp32 on the sample, where the export could measure it.
    layout: str = "tuned"  # Or "traced", for a graph from optimum.

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)})


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
        version = fields.pop("format")
        if version > FORMAT:
            raise ModelError(f"{folder} has bundle format {version}, and this sqs-sd reads {FORMAT}: upgrade sqs-sd")
        fields["vocabulary"] = Vocabulary.from_json(fields["vocabulary"])
        fields["files"] = {role: from_known(File, fields["files"][role]) for role in ("graph", "weights", "tokenizer")}
        fields["reference"] = from_known(Reference, fields["reference"])
        if any(Path(file.name).name != file.name for file in fields["files"].values()):
            raise ValueError("a file lies outside the bundle")
        return from_known(Manifest, fields)
    except FileNotFoundError:
        raise ModelError(f"{folder} is not a bundle, as it has no {MANIFEST}: make one with sqs-export") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is damaged ({error}): copy or export the bundle again") from None


class Bundle:
    """An opened bundle. Sizes are checked at once, and a file's hash when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self._sound: set[str] = set()
        for file in self.manifest.files.values():
            path = folder / file.name
            if not path.is_file():
                raise ModelError(f"{path} is missing: copy or export the bundle again")
            if (size := path.stat().st_size) != file.size:
                raise ModelError(f"{path} is damaged ({size} bytes, not {file.size}): copy or export the bundle again")

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())

    def checked(self, role: str) -> Path:
        """Return where a file really lies, once its hash has matched."""
        file = self.manifest.files[role]
        path = self.folder / file.name
        if role not in self._sound and sha256(path) != file.sha256:
            raise ModelError(f"{path} is damaged (its hash is wrong): copy or export the bundle again")
        self._sound.add(role)
        return path.resolve()

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.checked("tokenizer")))
