"""The expected course of SQS rounds over a recorded text, summed over every way in which they could fall."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from edge_runtime.drafting.timing import DRAFT_ROW, FRAME_OVERHEAD, Timing
from sqs_bench.paper.scoring import Grid
from sqs_bench.summary import Runs

_HEADER_BYTES = FRAME_OVERHEAD + 3.5  # With a `Draft`'s own fields, and its mean padding.
_WIDTH = 4  # Rows in a step that runs ahead of a verdict.
_SHARE_AHEAD = 0.5  # Of those steps, the share that deepens the branch which comes true. Fitted to simulations.


@dataclass(frozen=True)
class Latency:
    """Expected figures for each prompt, from its first token on."""

    ms: Grid
    decoded: Grid
    passes: Grid
    length: int  # Of a round.

    @property
    def per_token(self) -> float:
        return float(self.ms.sum() / max(self.decoded.sum(), 1e-9))

    @property
    def runs(self) -> Runs:
        return [{"ms": ms, "decoded": decoded} for ms, decoded in zip(self.ms, self.decoded, strict=True)]


class ExpectedRounds:
    """Rounds of up to `length` tokens and `budget` bits. Like a live run, it counts from the first verdict.

    Tokens that are drafted past a rejection are off the text. They are charged the bits of the text's own positions.
    """

    def __init__(self, accepted: Grid, bits: Grid, foreseen: Grid, length: int, budget: float) -> None:
        prompts, positions = accepted.shape
        length = min(length, positions)
        # Arrays are [prompts, where the round starts, place in the round].
        room = np.add.outer(np.arange(positions), np.arange(length)) < positions - 1  # The last token is not drafted.
        sent = room & (_windows(bits, length).cumsum(axis=2) <= budget)
        sent[..., 0] = True
        self._bits = _windows(bits, length) * sent
        self._count = sent.sum(axis=2)
        self._steps = self._count + (self._count < room.sum(axis=1))  # One more step finds that the budget is spent.
        self._foreseen = np.pad(foreseen[:, :-1], ((0, 0), (1, 0)))

        at_least = np.pad((_windows(accepted, length) * sent).cumprod(axis=2), ((0, 0), (0, 0), (1, 1)))
        at_least[..., 0] = 1
        exactly = at_least[..., :-1] - at_least[..., 1:]  # That so many drafted tokens are accepted.
        starts = np.zeros((prompts, positions + length + 1))
        starts[:, 0] = 1
        for start in range(positions):
            starts[:, start + 1 : start + length + 2] += starts[:, start, None] * exactly[:, start]
        starts[:, 0] = 0
        self._starts = starts[:, :positions]  # The probability that a round other than the first starts here.
        self._length = length
        self._decoded = positions - np.minimum(at_least[:, 0].sum(axis=1), positions)  # [prompts]

    def latency(self, timing: Timing) -> Latency:
        """Frames leave, and the draft runs ahead, much as in `RoundDrafter`."""
        ahead = self._foreseen * self._steps_ahead(timing)
        header = _HEADER_BYTES * timing.byte
        unsent = np.zeros(self._count.shape)  # In seconds of the uplink.
        link_free = np.zeros(self._count.shape)
        for drafted in range(1, int(self._count.max()) + 1):
            unsent += self._bits[..., drafted - 1] / 8 * timing.byte
            leaves = (drafted >= ahead) & (drafted < self._steps) & (unsent > max(0.001, header - timing.step))
            link_free[leaves] = (np.maximum(link_free, (drafted - ahead) * timing.step) + header + unsent)[leaves]
            unsent[leaves] = 0
        arrives = np.maximum(link_free, np.maximum(self._steps - ahead, 0) * timing.step) + header + unsent
        each = arrives + timing.round_trip + timing.target_pass + self._count * timing.row
        return Latency(1000 * (self._starts * each).sum(axis=1), self._decoded, self._starts.sum(axis=1), self._length)

    def _steps_ahead(self, timing: Timing) -> NDArray[np.float64]:
        """How many of a round's steps have run already, if the edge foresaw the last verdict's token."""
        waiting = timing.round_trip + timing.target_pass + self._count * timing.row - 2.5 * timing.step
        steps = np.maximum(waiting, 0) / (timing.step * (1 + DRAFT_ROW * (_WIDTH - 1)))
        return np.asarray(np.ceil(steps * _SHARE_AHEAD))


def _windows(values: Grid, length: int) -> NDArray[Any]:
    return sliding_window_view(np.pad(values, ((0, 0), (0, length - 1))), length, axis=1)
