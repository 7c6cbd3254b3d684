"""Passes in the context that all requests share, but for those with a seed."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from cloud_verifier.backends import Rows
from cloud_verifier.backends.llama.branches import LeafSequences
from cloud_verifier.backends.llama.library import CellsError, Context, Entry
from cloud_verifier.backends.llama.sequence import PROMPT_TAIL, KvSequence, SavePoint
from sqs_core.method.sampling import Floats

_SHORT_PROMPT = 64  # Tokens. To read so few again costs about as much as to save a state among them.


class SharedContext:
    def __init__(self, context: Context, slots: int) -> None:
        """`slots` of its sequences hold texts. The others are for the branches of a tree."""
        self.context = context
        self.takes_trees = context.settings.sequences > slots
        self._model = context.model
        self._free = set(range(slots))
        self._branches = LeafSequences(context, range(slots, context.settings.sequences))

    def open(self, moved: KvSequence | None = None) -> KvSequence:
        """`moved` brings its entries from another context."""
        if not self._free:
            raise MemoryError
        self._free.remove(number := min(self._free))
        if moved is None:
            return KvSequence(self.context, number)
        self._branches.drop()
        moved.move(self.context, number)
        return moved

    def fork(self, source: KvSequence, length: int) -> KvSequence | None:
        if not self._free:
            return None
        twin = self.open()
        twin.length = min(length, source.length)
        self.context.share(source.number, twin.number, 0, twin.length)
        return twin

    def release(self, sequence: KvSequence) -> None:
        self._branches.drop()
        sequence.clear()
        self._free.add(sequence.number)

    def score(self, batch: Mapping[KvSequence, Rows]) -> list[Floats]:
        """Return the logits of each. Only a lone request may be a tree."""
        try:
            return self._score(batch)
        except Exception:
            self._branches.drop()
            for sequence in batch:
                sequence.clear()
            raise

    def keep(self, sequence: KvSequence, rows: Rows, path: Sequence[int]) -> None:
        end = rows.root + len(path)
        if not rows.is_chain:
            self._branches.keep(sequence, rows, path)
        elif end < sequence.length and (sequence.saved_at(rows.root) or not sequence.drop_last_rows(end)):
            # The rows run again now, so that their cost counts against the guesses of this pass.
            sequence.rewind(end)
            try:
                sequence.read(sequence.unread(rows, end))
            except Exception:
                sequence.clear()
                raise

    def _score(self, batch: Mapping[KvSequence, Rows]) -> list[Floats]:
        (first, first_rows), *others = batch.items()
        is_tree = not others and not first_rows.is_chain
        # Branches may stay only while their text goes straight on. A ring cannot reuse the cells that they hold.
        goes_on = not others and first.length == first_rows.start
        pins_ring = self._model.window and not (is_tree and first_rows.start == first_rows.root)
        self._branches.drop(but=first if goes_on and not pins_ring else None)
        for sequence, rows in batch.items():
            sequence.rewind(rows.start)
            self._save_states(sequence, rows, alone=not others)
        if sum(rows.end - sequence.length for sequence, rows in batch.items()) > self.context.settings.max_rows:
            for sequence, rows in batch.items():
                sequence.read(sequence.unread(rows, rows.root))

        # The scored rows are in the last decode, so that no later one takes a cell which a rollback will need.
        logits = self._score_tree(first, first_rows) if is_tree else self._score_chains(batch)
        for sequence, rows in batch.items():
            sequence.length = rows.end
        return np.split(logits, list(accumulate(rows.scored for rows in batch.values()))[:-1])

    def _save_states(self, sequence: KvSequence, rows: Rows, alone: bool) -> None:
        model = self._model
        point = rows.prompt_length - PROMPT_TAIL
        if (model.has_state or model.window) and max(sequence.length, model.window, _SHORT_PROMPT) < point <= rows.root:
            sequence.read(sequence.unread(rows, point))
            sequence.save(SavePoint.PROMPT)
        if model.has_state and rows.scored > 1:
            sequence.read(sequence.unread(rows, rows.root))
            # llama.cpp's own snapshots stay behind when it moves a state to make room for another request's.
            if not alone or rows.scored > self.context.snapshots + 1:
                sequence.save(SavePoint.GUESSES)

    def _score_chains(self, batch: Mapping[KvSequence, Rows]) -> Floats:
        entries = []
        for sequence, rows in batch.items():
            if not rows.is_chain:
                raise ValueError("a tree needs a pass of its own")
            tokens = enumerate(sequence.unread(rows, rows.end), sequence.length)
            entries += [Entry(token, at, (sequence.number,), at >= rows.root) for at, token in tokens]
        return self.context.decode(entries) if entries else np.empty((0, self._model.width), np.float32)

    def _score_tree(self, sequence: KvSequence, rows: Rows) -> Floats:
        unread = sequence.unread(rows, rows.root)
        try:
            return self.context.decode(self._branches.entries(sequence, unread, rows))
        except CellsError:
            if not self._model.window:
                raise
        self._branches.drop()  # The ring is full of cells that have left the window, and that the branches share.
        sequence.compact()
        return self.context.decode(self._branches.entries(sequence, unread, rows))
