"""The paper's rounds on a recorded text. They are an estimate, as a trace has only the target's likeliest tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from edge_runtime.drafting import Drafter
from edge_runtime.drafting.rounds import RoundDrafter
from edge_runtime.drafting.speculator import Speculator
from edge_runtime.options import Options
from sqs_bench.replay.trace import RecordedAnswer
from sqs_core.drafting.tree import Node
from sqs_core.method import noise
from sqs_core.method.lattice import Lattice
from sqs_core.method.noise import Purpose
from sqs_core.method.sampling import Sampling, distribution


def drafted_token(lattice: Lattice, p: Mapping[int, float], recorded: int, accept_key: int, draft_key: int) -> int:
    """Draw what the draft had proposed, given that verification went on to give `recorded`.

    It was that very token with probability min(1, q̂/p), and otherwise one from max(q̂ − p, 0). A token that `p` leaves
    out counts as its least likely one.
    """
    q = dict(zip(lattice.ids, np.array(lattice.counts) / lattice.resolution, strict=True))
    rest = np.array([max(0.0, q[token] - p.get(token, 0.0)) * (token != recorded) for token in q])
    if noise.uniform(accept_key) * p.get(recorded, min(p.values())) < q.get(recorded, 0.0) or not rest.any():
        return recorded if recorded in q else lattice.sample(draft_key)
    return noise.draw(rest, draft_key, np.array(lattice.ids))


class _RecordedRounds(RoundDrafter):
    def __init__(self, answer: RecordedAnswer, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._answer = answer
        self._places: dict[int, int] = {}  # By the hash of the text before each recorded token.
        prefix_hash = noise.text_hash(answer.prompt_tokens)
        for place, token in enumerate(answer.tokens):
            self._places[prefix_hash] = place
            prefix_hash = noise.text_hash([token], prefix_hash)

    def _draw(self, node: Node, lattice: Lattice) -> Node:
        answer = self._answer
        keys = [noise.round_key(answer.seed, purpose, node.prefix_hash) for purpose in (Purpose.ACCEPT, Purpose.DRAFT)]
        if (place := self._places.get(node.prefix_hash)) is None:
            return node.child(lattice.sample(keys[1]))
        top = distribution(np.array(answer.top_log_probabilities[place]), Sampling(self._opening.sampling.temperature))
        p = dict(zip(answer.top_tokens[place], top.tolist(), strict=True))
        return node.child(drafted_token(lattice, p, answer.tokens[place], *keys))


class RecordedSpeculator(Speculator):
    """Its rounds suit a `ReplayBackend`, which accepts the recorded tokens and no others."""

    def __init__(self, answers: Mapping[int, RecordedAnswer], *arguments: Any) -> None:
        self._answers = answers  # By seed.
        super().__init__(*arguments)

    def _new_drafter(self, end_tokens: tuple[int, ...], options: Options) -> Drafter:
        answer = self._answers[self._opening.seed]
        return _RecordedRounds(answer, self._tree, self._opening, end_tokens, self._timing, options)
