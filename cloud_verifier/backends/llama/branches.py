"""A tree in llama.cpp's terms: each leaf is a sequence, and a row belongs to those of all the leaves below it."""

from collections.abc import Sequence

from cloud_verifier.backends import Rows
from cloud_verifier.backends.llama.library import Context, Entry
from cloud_verifier.backends.llama.sequence import KvSequence


class LeafSequences:
    """Spare sequences, which serve one text at a time. The first leaf has the text's own.

    To share a text takes time for each of its tokens, so they hold on to it from one tree to the next.
    """

    def __init__(self, context: Context, numbers: range) -> None:
        self._context = context
        self._numbers = numbers
        self._owner: KvSequence | None = None
        self._shared: dict[int, int] = {}  # By number, how much of the owner's text each has.
        self._below: list[list[int]] = []  # For each scored row of the latest tree, the sequences of its leaves.

    def drop(self, but: KvSequence | None = None) -> None:
        if self._owner is not but:
            self._trim(0)
            self._owner = None

    def entries(self, sequence: KvSequence, unread: Sequence[int], rows: Rows) -> list[Entry]:
        """The rest of the text, and then the tree."""
        leaves = sorted(set(range(rows.scored)) - set(rows.parents))
        spares = self._numbers[: len(leaves) - 1]
        self.drop(but=sequence)
        self._owner = sequence
        if self._context.model.window:  # One that lagged would keep cells which the others have lost.
            self._trim(len(spares))
        for number in spares:
            self._context.share(sequence.number, number, self._shared.get(number, 0))
            self._shared[number] = sequence.length

        self._below = [[] for _ in rows.parents]
        for row, number in zip(leaves, (sequence.number, *spares), strict=True):
            while row >= 0:
                self._below[row].append(number)
                row = rows.parents[row]
        positions = [rows.root]
        for parent in rows.parents[1:]:
            positions.append(positions[parent] + 1)
        text = [Entry(token, position, self._below[0]) for position, token in enumerate(unread, sequence.length)]
        tree = zip(rows.tokens[-rows.scored :], positions, self._below, strict=True)
        return [*text, *(Entry(*fields, scored=True) for fields in tree)]

    def keep(self, sequence: KvSequence, rows: Rows, path: Sequence[int]) -> None:
        """An empty `path` drops even the root."""
        common = rows.root + len(path[:1])
        end = rows.root + len(path)
        if path and (chosen := self._below[path[-1]][0]) != sequence.number:
            self._context.remove(sequence.number, common)
            self._context.share(chosen, sequence.number, common, end)
        sequence.drop_last_rows(end)
        for number in self._below[0][1:]:
            self._context.remove(number, common)
            self._shared[number] = common

    def _trim(self, count: int) -> None:
        for number in self._shared.keys() - set(self._numbers[:count]):
            self._context.remove(number)
            del self._shared[number]
