"""How a request's next tokens are guessed and judged: in a `Stream`, or in the paper's `Rounds`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from cloud_verifier.backends import Rows
from cloud_verifier.engine.hints.source import RowTop
from cloud_verifier.engine.masks import MaskedTree
from sqs_core.method.verify import Draws
from sqs_core.wire import messages as m
from sqs_core.wire.errors import Code, ProtocolError


class Decision(NamedTuple):
    """What a pass made of one request's rows."""

    path: Sequence[int] = ()  # The scored rows to keep.
    tokens: Sequence[int] = ()  # A chunk of prefill has none.
    tops: Sequence[RowTop] = ()
    logprobs: Sequence[m.TokenLogprobs] = ()


class Strategy(ABC):
    mode: m.Mode
    can_decide: bool  # Whether a pass could commit a token now.

    def __init__(self, opening: m.Open, text: Sequence[int]) -> None:
        """`text` is the request's own list, which grows before each `commit`."""
        self.opening = opening
        self.text = text
        self.masked: MaskedTree | None = None  # The guesses that a grammar allows in the next pass, if it has one.

    @abstractmethod
    def take(self, message: m.Message, now: float) -> None:
        """Hear a message from the edge, or raise `out_of_order`."""

    @abstractmethod
    def score(self, rows: Rows) -> None:
        """Make the last of `rows`, which is the text's last token, the root of the scored rows."""

    @abstractmethod
    def decide(self, rows: Rows, draws: Draws) -> Decision:
        """It changes nothing, so any thread may call it."""

    @abstractmethod
    def commit(self, rows: Rows, decision: Decision, finish: m.Finish, now: float) -> m.Tokens | m.Verdict:
        """Move on past the decision's tokens, and return the message that tells the edge."""


def out_of_order(message: m.Message) -> ProtocolError:
    return ProtocolError(Code.OUT_OF_ORDER, f"{type(message).__name__} is not allowed now")
