"""One text's entries in a context, and the ways back to an earlier length."""

from collections.abc import Sequence
from enum import Enum, auto

from cloud_verifier.backends import Rows
from cloud_verifier.backends.llama.library import Context, Entry, SavedState
from sqs_core.method.sampling import Floats

PROMPT_TAIL = 8  # Tokens that a template may end a prompt with, and change when it shows that turn again.


class SavePoint(Enum):
    PROMPT = auto()  # Short of the prompt's tail, for a chat's next turn.
    GUESSES = auto()  # Before rows that may be rejected.


class KvSequence:
    """It may hold less of its text than the engine believes. A pass then reads the rest again.

    A recurrent state cannot be cut short, and a sliding layer forgets. Those go back by a copy on the host.
    """

    def __init__(self, context: Context, number: int) -> None:
        self.context = context
        self.number = number
        self.length = 0
        self._saved: dict[SavePoint, tuple[int, SavedState]] = {}  # With the length at which each was saved.

    def unread(self, rows: Rows, end: int) -> list[int]:
        """The tokens of the text and then of `rows` that would bring it to the length `end`."""
        fed = rows.tokens[max(0, self.length - rows.start) : max(0, end - rows.start)]
        return [*rows.text[self.length : min(end, rows.start)], *fed]

    def append(self, tokens: Sequence[int], *, scored: bool = False) -> Floats:
        """One decode."""
        entries = [Entry(token, at, (self.number,), scored) for at, token in enumerate(tokens, self.length)]
        logits = self.context.decode(entries)
        self.length += len(tokens)
        return logits

    def read(self, tokens: Sequence[int]) -> None:
        size = self.context.settings.max_rows
        for start in range(0, len(tokens), size):
            self.append(tokens[start : start + size])

    def save(self, point: SavePoint) -> None:
        if self.length and (point not in self._saved or self._saved[point][0] != self.length):
            self._saved[point] = self.length, self.context.save(self.number, partial=True)

    def saved_at(self, length: int) -> bool:
        return any(own == length for own, _ in self._saved.values())

    def can_rewind(self, length: int) -> bool:
        """Whether `rewind` would keep anything. It asks nothing of llama.cpp, so any thread may call it."""
        model = self.context.model
        forgets = model.has_state or (0 < model.window < self.length and not self.context.settings.whole_windows)
        return not forgets or length >= self.length or any(own <= length for own, _ in [*self._saved.values()])

    def rewind(self, length: int) -> None:
        """Go back to `length`, or failing that to the latest length before it that was saved, or to nothing."""
        if length >= self.length:
            return
        context = self.context
        window = context.model.window
        self._saved = {point: saved for point, saved in self._saved.items() if saved[0] <= length}
        if not context.model.has_state:
            context.remove(self.number, length)
            if not window or 0 <= context.first_position(self.number) <= max(0, length - window + 1):
                self.length = length
                return
        if self._saved:
            length, state = max(self._saved.values(), key=lambda saved: saved[0])
            if context.restore(self.number, state, partial=True) and context.remove(self.number, length):
                self.length = length
                return
        self.clear()

    def drop_last_rows(self, length: int) -> bool:
        """Go back among the rows of the context's latest decode, for which nothing has been forgotten yet."""
        if dropped := self.context.remove(self.number, length):
            self.length = length
        return dropped

    def compact(self) -> None:
        """Free the cells that have slid out of the window."""
        if not self.context.restore(self.number, self.context.save(self.number, partial=True), partial=True):
            raise MemoryError

    def move(self, context: Context, number: int) -> None:
        state = self.context.save(self.number, partial=False) if self.length else None
        self.context = context
        self.number = number
        if state is None or not context.restore(number, state, partial=False):
            self.clear()

    def clear(self) -> None:
        self.context.remove(self.number)
        self.length = 0
        self._saved = {}
