"""A bundle: a folder with a graph, its weights, a tokenizer and the manifest that describes them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tokenizers import Tokenizer

from sqs_core.checkpoint.files import sha256
from sqs_core.errors import ModelError
from sqs_core.method.sampling import Sampling
from sqs_core.vocabulary import Vocabulary

FORMAT = 1
MANIFEST = "sqs-bundle.json"

_ROLES = ("graph", "weights", "tokenizer")
_PRECISIONS = ("int8", "int4", "fp16", "fp32")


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
    sampling: Mapping[str, int | float] = field(default_factory=dict)  # The checkpoint's, by the names of `Sampling`.
    commits: Mapping[str, str] = field(default_factory=dict)  # Of all that came from the hub, by REPOSITORY@BRANCH.

    def to_json(self) -> str:
        fields = asdict(self)
        for name in ("tool_template", "response_template"):  # Optional, so a manifest without them is written as read.
            if fields["vocabulary"][name] is None:
                del fields["vocabulary"][name]
        return json.dumps({"format": FORMAT, **{name: value for name, value in fields.items() if value != {}}})


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Path) -> Manifest:
    from pydantic import TypeAdapter, ValidationError  # Slow to import, and an edge with no draft has no use for it.

    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ModelError(f"{folder} is not a bundle, as it has no {MANIFEST}: make one with sqs-export") from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, str(error)) from None
    if not isinstance(fields, dict) or not isinstance(version := fields.get("format"), int):
        raise damaged(path, "format: it must be a whole number")
    if version > FORMAT:
        raise ModelError(f"{folder} has bundle format {version}, and this sqs-sd reads {FORMAT}: upgrade sqs-sd")
    if isinstance(fields.get("files"), dict):
        fields["files"] = {role: fields["files"].get(role) for role in _ROLES}
    try:
        manifest = TypeAdapter(Manifest).validate_json(json.dumps(fields), strict=True)
        TypeAdapter(Sampling).validate_json(json.dumps(manifest.sampling), strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged(path, f"{'.'.join(map(str, first['loc'])) or 'sampling'}: {first['msg']}") from None
    needed = vars(manifest.vocabulary).keys() - {"tool_template", "response_template"}
    if missing := needed - fields["vocabulary"].keys():  # A default would change the text.
        raise damaged(path, f"vocabulary has no {min(missing)}")
    for key, is_sound in _validity(manifest).items():
        if not is_sound:
            raise damaged(path, f"{key} is out of range")
    return manifest


def _validity(manifest: Manifest) -> dict[str, bool]:
    """For each key, whether its value can be right. `graph_check.py` has the checks that need the graph."""
    vocabulary = manifest.vocabulary
    reference = manifest.reference
    shapes = [[len(row) for row in rows] for rows in (reference.ids, reference.logprobs)]

    def are_ids(*rows: Sequence[int]) -> bool:
        return all(0 <= token < vocabulary.size for row in rows for token in row)

    return {
        **{name: getattr(manifest, name) > 0 for name in ("context", "layers", "kv_heads", "head_size")},
        "precision": manifest.precision in _PRECISIONS,
        "files": all(Path(file.name).name == file.name for file in manifest.files.values()),
        "vocabulary.size": vocabulary.size > 0 and are_ids(vocabulary.end_tokens),
        "vocabulary.fingerprint": bool(re.fullmatch("([0-9a-f]{2})+", vocabulary.fingerprint)),
        "reference": are_ids(reference.tokens, *reference.ids)
        and shapes[0] == shapes[1]
        and len(set(shapes[0])) <= 1
        and len(reference.tokens) >= max(1, len(reference.ids)),
    }


def damaged(path: Path, cause: str) -> ModelError:
    return ModelError(f"{path} is damaged ({cause}): copy or export the bundle again")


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
                raise damaged(path, f"{size} bytes, not {file.size}")

    @property
    def size(self) -> int:
        return sum(file.size for file in self.manifest.files.values())

    def checked(self, role: str) -> Path:
        """Return where a file really lies, once its hash has matched."""
        file = self.manifest.files[role]
        path = self.folder / file.name
        if role not in self._sound and sha256(path) != file.sha256:
            raise damaged(path, "its hash is wrong")
        self._sound.add(role)
        return path.resolve()

    def trust(self, role: str) -> None:
        """Skip a file's hash check. The caller knows that it matched, and that the file has not changed since."""
        self._sound.add(role)

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.from_file(str(self.checked("tokenizer")))
