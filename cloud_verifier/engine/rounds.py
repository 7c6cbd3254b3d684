"""The paper's strategy: wait for a round of drafted tokens, and accept or reject each against its lattice."""

from collections.abc import Sequence

from cloud_verifier.backends import Rows, chain
from cloud_verifier.engine.strategy import Decision, Strategy, out_of_order
from sqs_core.method.lattice import Proposal
from sqs_core.method.noise import text_hash
from sqs_core.method.verify import Draws, resample_keys, verify_round
from sqs_core.wire import messages as m
from sqs_core.wire.errors import Code, ProtocolError


class Rounds(Strategy):
    mode = m.Mode.ROUNDS

    def __init__(self, opening: m.Open, text: Sequence[int]) -> None:
        super().__init__(opening, text)
        self.can_decide = False
        self.proposals: list[Proposal] = []  # Of the round so far.
        self._prefix_hash = text_hash(text)

    def take(self, message: m.Message, now: float) -> None:
        if isinstance(message, m.Prediction):
            return
        if not isinstance(message, m.Draft) or self.can_decide:
            raise out_of_order(message)
        if message.position != (len(self.text) + len(self.proposals)) % 256:
            raise ProtocolError(Code.OUT_OF_ORDER, "this Draft does not start where the text ends")
        if len(self.proposals) + len(message.proposals) > m.MAX_ROUND:
            raise ProtocolError(Code.TOO_LARGE, f"a round may have at most {m.MAX_ROUND} tokens")
        self.proposals += message.proposals
        self.can_decide = message.last

    def score(self, rows: Rows) -> None:
        max_rows = self.opening.max_length - len(self.text)
        if self.masked:
            max_rows = min(max_rows, len(self.masked.masks))
        fed = self.proposals[: max_rows - 1]  # Neither the text's last token nor a forbidden one needs a row.
        rows.tokens = [*rows.tokens, *(proposal.token for proposal in fed)]
        rows.parents = chain(len(fed) + 1)
        rows.keys = resample_keys(fed, self.opening.seed, self._prefix_hash)
        rows.proposals = self.proposals[:max_rows]

    def decide(self, rows: Rows, draws: Draws) -> Decision:
        tokens = verify_round(draws, rows.scored, rows.proposals, self.opening.seed, self._prefix_hash)
        return Decision(range(len(tokens)), tokens)

    def commit(self, rows: Rows, decision: Decision, finish: m.Finish, now: float) -> m.Verdict:
        self._prefix_hash = text_hash(decision.tokens, self._prefix_hash)
        self.proposals = []
        self.can_decide = False
        return m.Verdict(len(decision.tokens) - 1, decision.tokens[-1], finish, tuple(decision.logprobs))
