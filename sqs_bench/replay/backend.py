"""A backend that answers from a trace, at a stated pace."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from cloud_verifier.backends import Backend, Rows, identity
from edge_runtime.options import Options
from edge_runtime.text.answer import AnswerFormat
from sqs_bench.pass_time import PassTime
from sqs_bench.replay.trace import RecordedAnswer, Trace
from sqs_core.method.noise import Purpose, mix, position_keys, round_key, text_hash
from sqs_core.method.sampling import Floats, Ids, Sampling
from sqs_core.wire import messages as m
from sqs_core.wire.errors import Code, ProtocolError

_WAKE_EARLY_S = 0.0003  # A sleep ends late by less than this, and the rest is spent watching the clock.
_NO_TOP = np.empty(0, np.intp), np.empty(0)


@dataclass(frozen=True, slots=True)
class _Position:
    """What the target made of the recorded text before one token."""

    token: int
    top_tokens: Ids
    top_log_probabilities: Floats


class _RecordedDraws:
    """Only a row whose whole path is recorded text has its `_Position`, and the same pass commits that token.

    So nothing can be read ahead. Any other row draws from its noise alone, and has no likeliest tokens.
    """

    def __init__(self, positions: dict[int, _Position], rows: Rows, vocabulary: int) -> None:
        self._positions = positions  # By scored row.
        self._rows = rows
        self._vocabulary = vocabulary

    def token(self, row: int) -> int:
        position = self._positions.get(row)
        return position.token if position else mix(self._rows.keys[row]) % self._vocabulary

    def probability(self, row: int) -> float:
        return float(row in self._positions and self.token(row) == self._rows.proposals[row].token)

    def logprob(self, row: int, token: int) -> float:
        raise _refusal("it has no log-probabilities")

    def top(self, row: int) -> tuple[Ids, Floats]:
        if position := self._positions.get(row):
            return position.top_tokens[: self._rows.top], position.top_log_probabilities[: self._rows.top]
        return _NO_TOP


class ReplayBackend(Backend):
    """A row of prefill costs as much as a scored one."""

    chunk = 512
    max_requests = 512  # Every connection fits in a pass, so requests never queue.
    max_rows = chunk + 2048

    def __init__(self, trace: Trace, pass_time: PassTime, takes_rounds: bool = False) -> None:
        """Rounds are accepted just where they match the record, so only a drafter that allows for it may send them."""
        self.tokenizer_json = trace.tokenizer_json
        self.info = replace(
            trace.info,
            runtime=f"replayed at {pass_time}",
            target=identity("replayed", trace.info.target),
            protocol_versions=(m.VERSION,),  # A trace may name another.
            sampling={},  # The recording used none of the checkpoint's settings.
        )
        self._pass_time = pass_time
        self._takes_rounds = takes_rounds
        self._sampling = Sampling(trace.temperature)
        self._answers = {answer.seed: answer for answer in (*trace.answers, trace.warm_up)}
        self._grammars = _grammars(trace)
        # A noise key names one position of one seed's text.
        self._positions: dict[int, _Position] = {}
        for answer in self._answers.values():
            keys = position_keys(answer.seed, len(answer.prompt_tokens), len(answer.tokens))
            if takes_rounds:
                keys = _round_keys(answer)
            tops = map(np.array, answer.top_tokens), map(np.array, answer.top_log_probabilities)
            self._positions.update(zip(keys, map(_Position, answer.tokens, *tops), strict=True))

    def check(self, opening: m.Open) -> None:
        if opening.mode == m.Mode.ROUNDS and not self._takes_rounds:
            raise _refusal("it serves only the schemes cloud, coupled and auto")
        answer = self._find(opening)
        if opening.sampling != self._sampling:
            raise _refusal(f"it was recorded at temperature {self._sampling.temperature:g}, with no other setting")
        if opening.grammar not in (answer.grammar, self._grammars.get(answer.seed)):
            raise _refusal(f"this prompt was recorded with {'another' if answer.grammar else 'no'} schema or grammar")
        written = list(opening.tokens[opening.prompt_length :])
        if written != answer.tokens[: len(written)] or len(written) == len(answer.tokens):
            raise _refusal("the text to resume is not the start of the recorded answer")
        stops = answer.tokens[-1] in self.info.vocabulary.end_tokens and not opening.ignore_eos
        if not stops and opening.max_length - opening.prompt_length > len(answer.tokens):
            raise _refusal(f"this answer was recorded for {len(answer.tokens)} tokens, so set max_tokens to no more")

    def _find(self, opening: m.Open) -> RecordedAnswer:
        prompt = list(opening.tokens[: opening.prompt_length])
        if (answer := self._answers.get(opening.seed)) and answer.prompt_tokens == prompt:
            return answer
        for answer in self._answers.values():
            if answer.prompt_tokens == prompt:
                raise _refusal(f"this prompt was recorded with seed {answer.seed}")
        raise _refusal("this prompt was not recorded")

    def reserve(self, cap: int = 0) -> int:
        return cap or 2**30

    def cache_bytes(self, length: int) -> int:
        return 0

    def open(self, rank: int = 0) -> Any:
        return object()

    def release(self, cache: Any) -> None:
        """A cache holds nothing."""

    def takes_trees(self, requests: int, repeatable: bool) -> bool:
        return True

    def run(self, batch: Sequence[Rows]) -> Sequence[_RecordedDraws]:
        return self.start(batch)()

    def start(self, batch: Sequence[Rows]) -> Callable[[], Sequence[_RecordedDraws]]:
        count = sum([len(rows.tokens) for rows in batch])
        ends_at = time.perf_counter() + self._pass_time.seconds(count, len(batch), sum([rows.start for rows in batch]))

        def finish() -> list[_RecordedDraws]:
            draws = [self._follow(rows) for rows in batch]
            if (rest := ends_at - _WAKE_EARLY_S - time.perf_counter()) > 0:
                time.sleep(rest)
            while time.perf_counter() < ends_at:
                pass
            return draws

        return finish

    def _follow(self, rows: Rows) -> _RecordedDraws:
        """Walk down the rows that stay on the recorded text. `check` has seen that the committed text does.

        No mask is read, because the recorded tokens were drawn under the same grammar.
        """
        positions: dict[int, _Position] = {}
        if rows.parents and (position := self._positions.get(rows.keys[0])):
            positions[last := 0] = position
            for row, guess in enumerate(rows.guesses, 1):
                if rows.parents[row] == last and guess == position.token:
                    if not (position := self._positions.get(rows.keys[row])):
                        break
                    positions[last := row] = position
        return _RecordedDraws(positions, rows, self.info.vocabulary.size)


def _round_keys(answer: RecordedAnswer) -> list[int]:
    first = text_hash(answer.prompt_tokens)
    hashes = accumulate(answer.tokens[:-1], lambda before, token: text_hash([token], before), initial=first)
    return [round_key(answer.seed, Purpose.RESAMPLE, prefix_hash) for prefix_hash in hashes]


def _grammars(trace: Trace) -> dict[int, str]:
    """By seed, as today's edge writes them. A trace's own release may have spelt the same schema otherwise."""
    held = [each for each in (*trace.answers, trace.warm_up) if each.grammar or each.prompt.tools]
    if not held:
        return {}
    writer = AnswerFormat(Tokenizer.from_str(trace.tokenizer_json), trace.info.vocabulary)
    return {each.seed: writer.grammar(each.prompt_tokens, Options.given(each.prompt.options)) for each in held}


def _refusal(reason: str) -> ProtocolError:
    return ProtocolError(Code.INVALID_REQUEST, f"this verifier replays a trace, and {reason}")
