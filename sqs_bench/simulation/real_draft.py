"""A real draft for a simulation of many requests. It runs once for each distinct text, since texts recur."""

import sqlite3
from collections.abc import Sequence
from functools import reduce
from pathlib import Path

import numpy as np

from sqs_bench.replay.trace import Trace
from sqs_bench.simulation.draft import SimulatedDraft
from sqs_core.drafting.model import Decoders
from sqs_core.drafting.tree import Node, Tree
from sqs_core.errors import InputError
from sqs_core.method.sampling import Floats, Sampling
from sqs_core.model.bundle import Bundle
from sqs_core.model.shortlist import Shortlist
from sqs_core.vocabulary import same_ids
from sqs_core.wire import messages as m

_SPARE_SLOTS = 384  # In each prompt's KV cache, for guesses. When they are full, all but one path is dropped.
_ENTRY = np.dtype([("id", "<i4"), ("logit", "<f4")])


class RealDraft:
    """Its shortlists stay in `folder`, for later runs."""

    def __init__(self, bundle: Bundle, trace: Trace, folder: Path) -> None:
        manifest = bundle.manifest
        theirs = trace.info.vocabulary
        if manifest.vocabulary.fingerprint != theirs.fingerprint and not same_ids(bundle.tokenizer(), theirs):
            raise InputError(f"{manifest.source} has another tokenizer than the trace, so it cannot be modelled")
        self.name = f"{manifest.source} in {manifest.precision}"
        self.context = manifest.context
        self.vocabulary = theirs.size
        self._prompts = sorted((answer.prompt_tokens for answer in trace.answers), key=len, reverse=True)
        self._slots = max(len(answer.tokens) for answer in trace.answers) + _SPARE_SLOTS
        self._decoders = Decoders(bundle, "cpu", 1, manifest.context)
        self._trees: dict[int, Tree] = {}  # By the index of the prompt.
        self._unsaved: dict[int, bytes] = {}
        name = Path(manifest.files["weights"].name).stem
        self._saved = sqlite3.connect(folder / f"shortlists-{name}-{theirs.size}.sqlite")
        self._saved.execute("CREATE TABLE IF NOT EXISTS shortlists (text INTEGER PRIMARY KEY, entries BLOB)")

    def score(self, texts: Sequence[Sequence[int]]) -> Shortlist:
        """They all go on from one recorded prompt."""
        keys = [hash(tuple(text)) for text in texts]
        found = {key: self._find(key) for key in keys}
        if missing := {key: text for key, text in zip(keys, texts, strict=True) if not found[key]}:
            self._unsaved |= (new := dict(zip(missing, self._run([*missing.values()]), strict=True)))
            found |= new
        entries = np.frombuffer(b"".join([found[key] for key in keys]), _ENTRY).reshape(len(texts), -1 if texts else 0)
        return Shortlist(entries["id"].astype(np.int64), entries["logit"].copy())

    def save(self) -> None:
        with self._saved:
            self._saved.executemany("INSERT OR IGNORE INTO shortlists VALUES (?, ?)", self._unsaved.items())
        self._unsaved.clear()

    def close(self) -> None:
        self.save()
        self._saved.close()

    def _find(self, key: int) -> bytes:
        if entries := self._unsaved.get(key):
            return entries
        row = self._saved.execute("SELECT entries FROM shortlists WHERE text = ?", (key,)).fetchone()
        return bytes(row[0]) if row else b""

    def _run(self, texts: Sequence[Sequence[int]]) -> list[bytes]:
        tree = self._tree_of(texts[0])
        nodes = [reduce(Node.child, text[len(tree.tokens) :], tree.root) for text in texts]
        while unscored := [node for node in nodes if node.logits is None]:
            tree.expand(unscored)
            if tree.error:
                raise tree.error
        columns = [np.array([node.ids for node in nodes]), np.array([node.logits for node in nodes])]
        return [row.tobytes() for row in np.rec.fromarrays(columns, dtype=_ENTRY)]

    def _tree_of(self, text: Sequence[int]) -> Tree:
        index, prompt = next((index, each) for index, each in enumerate(self._prompts) if text[: len(each)] == each)
        if index not in self._trees:
            context = min(len(prompt) + self._slots, self.context)
            opening = m.Open(0, 0, m.Mode.STREAM, 0, self.vocabulary, 1, context, len(prompt), (*prompt,), Sampling())
            self._trees[index] = tree = Tree(opening, context, chunk=len(prompt))
            tree.model = self._decoders.new_model(self.vocabulary, for_hints=True)
            tree.start(opening, repeatable=False)
        return self._trees[index]


class SharedDraft(SimulatedDraft):
    """One edge's copy of a real draft, or the verifier's. For rounds, a token outside the shortlist is impossible."""

    def __init__(self, real: RealDraft) -> None:
        self.context = real.context
        self._real = real

    def score(self, texts: Sequence[Sequence[int]]) -> Floats | Shortlist:
        rows = self._real.score(texts)
        if self.for_hints:
            return rows
        logits = np.full((len(texts), self._real.vocabulary), -np.inf, np.float32)
        np.put_along_axis(logits, rows.ids[:, ::-1], rows.logits[:, ::-1], axis=1)  # The best of two alike is last.
        return logits
