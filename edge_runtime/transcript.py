"""Turns arriving tokens into pieces of text, counts what was delivered, and knows when the answer is over."""

from collections.abc import Sequence

from edge_runtime.results import Origin, Piece, Result, Stats
from edge_runtime.text.output import Output


class Transcript:
    def __init__(self, output: Output, ends: Sequence[int], most: int, stats: Stats, started: float) -> None:
        self.token_ids: list[int] = []
        self.stopped = False
        self._output, self._ends, self._most, self._stats, self._started = output, ends, most, stats, started
        self._texts: list[str] = []
        self._first: tuple[float, int] | None = None  # When the first tokens came, and how many they were.

    @property
    def over(self) -> bool:
        return self.stopped or len(self.token_ids) == self._most

    def add(self, arrival: Sequence[tuple[int, Origin]], now: float) -> list[Piece]:
        stats, pieces = self._stats, []
        for token, origin in arrival:
            if self.over:
                break
            if origin == "local" and stats.local_from is None:
                stats.local_from = len(self.token_ids)
            stats.accepted += origin == "accepted"
            stats.resampled += origin == "corrected"
            self.token_ids.append(token)
            self._texts.append("" if token in self._ends else self._output.push(token))
            self.stopped = token in self._ends or self._output.stopped
            pieces.append(Piece(text=self._texts[-1], token_id=token, origin=origin))
        stats.tokens = len(self.token_ids)
        if self._first is None:
            self._first, stats.first_token_s = (now, stats.tokens), now - self._started
            since, before = self._started, 0  # The only rate that there is, should no more tokens come.
        else:
            since, before = self._first
        stats.tokens_per_s = (stats.tokens - before) / max(now - since, 1e-6)
        return pieces

    def last_piece(self, scheme: str, seed: int) -> Piece:
        rest = self._output.flush()
        text, stopped = "".join(self._texts) + rest, self.stopped or self._output.stopped
        result = Result(
            text=text,
            token_ids=self.token_ids,
            finish_reason="stop" if stopped else "length",
            scheme=scheme,
            seed=seed,
            stats=self._stats,
        )
        return Piece(text=rest, result=result)
