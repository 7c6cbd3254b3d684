"""Between two tokenizers, by the bytes of their tokens. "Own" tokens are the draft's."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise

import numpy as np
from tokenizers import Tokenizer

from sqs_core.errors import ModelError
from sqs_core.method.sampling import Floats, Ids
from sqs_core.model.shortlist import Shortlist
from sqs_core.vocabulary import BYTE_LEVEL, SPACE, Vocabulary, control_tokens, coverage, is_byte_level, spellings

WINDOW = 4  # Own tokens at the end of a text that the next token may split anew. A character has at most 4 bytes.

_MIN_COVERAGE = 0.5  # Below it a draft is right less often than the verifier's own hints are.
_NOWHERE = -1
_FLOOR = 1e-30  # The weight of a token that the draft cannot propose. A bias or a grammar may yet call for it.
_LETTERS = {byte: letter for letter, byte in BYTE_LEVEL.items()}


def check_coverage(draft: str, tokenizer: Tokenizer, target: str, theirs: Tokenizer) -> None:
    if (share := coverage(tokenizer, theirs)) < _MIN_COVERAGE:
        raise ModelError(
            f"{draft} cannot draft for {target}, as it has only {share:.0%} of the target's tokens in a sample of "
            "text: take the smallest model of the target's family"
        )


class _Lexicon:
    """One tokenizer's tokens, as bytes."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self._model = tokenizer.model
        self._splitter = tokenizer.pre_tokenizer
        self._byte_level = is_byte_level(tokenizer)
        self.vocabulary = vocabulary
        self.controls = {each.content: each.id for each in control_tokens(vocabulary) if each.id < vocabulary.size}
        self.bytes = {token: data for token, data in spellings(tokenizer).items() if token < vocabulary.size}
        self.control_ids = {*self.controls.values(), *vocabulary.end_tokens}
        self.ids = {self.bytes[token]: token for token in sorted(self.bytes.keys() - self.control_ids)}
        for letter in (bytes([byte]) for byte in range(128)):  # Each may have a fallback too, which texts do not use.
            if (token := self._model.token_to_id(self._written(letter))) in self.bytes:
                self.ids[letter] = token

    @property
    def end_of_answer(self) -> int:
        """Of several end tokens, the one that the chat template writes."""
        vocabulary = self.vocabulary
        written = {token for name, token in self.controls.items() if name in (vocabulary.chat_template or "")}
        return min(vocabulary.end_tokens, key=lambda token: token not in written, default=_NOWHERE)

    def longest_prefix(self, data: bytes) -> int:
        while data and data not in self.ids:
            data = data[:-1]
        return self.ids[data] if data else _NOWHERE

    def encode(self, data: bytes) -> list[int]:
        """Bytes from the middle of a text. No space is put before them, and no control token is read in them."""
        tokens: list[int] = []
        with suppress(Exception):  # A model with no token for the unknown raises nothing narrower.
            if self._byte_level or "\ufffd" not in data.decode(errors="replace"):
                tokens = [token.id for word in self._words(data) for token in self._model.tokenize(word)]
        if b"".join(self.bytes.get(token, b"") for token in tokens) == data:
            return tokens
        return list(self.split(data))

    def split(self, data: bytes) -> Iterator[int]:
        """The longest token each time. A byte that starts no token is left out."""
        while data:
            token = self.longest_prefix(data)
            data = data[1 if token == _NOWHERE else len(self.bytes[token]) :]
            if token != _NOWHERE:
                yield token

    def _words(self, data: bytes) -> list[str]:
        """How white space is split depends on what follows it, which is most often a word."""
        written = self._written(data)
        if self._splitter is None or "\ufffd" in data.decode(errors="replace"):
            return [written]
        longer = data + (b"a" if data.endswith(b"\n") else b" a")
        sizes = [len(word) for word, _ in self._splitter.pre_tokenize_str(longer.decode())]
        prefix = sum(sizes) - len(self._written(longer))  # The space that some put before a text.
        cuts = [0, *(max(0, end - prefix) for end in accumulate(sizes))]
        return [word for start, end in pairwise(cuts) if (word := written[start:end])]

    def _written(self, data: bytes) -> str:
        return data.decode("latin-1").translate(_LETTERS) if self._byte_level else data.decode().replace(" ", SPACE)


class Translation:
    """It takes under a second to make. No later call costs more for a longer text."""

    def __init__(self, draft: Tokenizer, own: Vocabulary, target: Tokenizer, theirs: Vocabulary) -> None:
        self.vocabulary = own
        self._own = _Lexicon(draft, own)
        self._theirs = _Lexicon(target, theirs)
        self._own_controls = _matched_controls(self._theirs, self._own)
        # For each own token, the target's token with which its text would begin.
        self._first = np.full(own.size, _NOWHERE, np.intp)
        for token, data in self._own.bytes.items():
            if token not in self._own.control_ids:
                self._first[token] = self._theirs.longest_prefix(data)
        for token, counterpart in _matched_controls(self._own, self._theirs).items():
            self._first[token] = counterpart

    def bound(self, tail: Sequence[int], tokens: Sequence[int]) -> int:
        """The most own tokens that can replace `tail` once the target's `tokens` follow it: one for each byte."""
        own = sum(len(self._own.bytes.get(token, b"")) or 1 for token in tail)
        return own + sum(len(self._theirs.bytes.get(token, b"")) or 1 for token in tokens)

    def unsettled(self, text: Sequence[int]) -> int:
        """How many own tokens at the end of `text` the next token may split anew."""
        tail = reversed(text[-WINDOW:])
        fixed = (count for count, token in enumerate(tail) if token in self._own.control_ids)
        return next(fixed, min(len(text), WINDOW))

    def extend(self, tail: Sequence[int], token: int) -> list[int]:
        """The own tokens that replace the unsettled `tail` once the target's `token` follows it."""
        if token in self._own_controls:
            return [*tail, self._own_controls[token]]
        before = b"".join(self._own.bytes.get(each, b"") for each in tail)
        return self._own.encode(before + self._theirs.bytes.get(token, b""))

    def continuations(self, last: int, before: Shortlist) -> dict[int, float]:
        """A text may end in `last` only because the target split a longer own token, as it may a number into digits.

        `before` is the one row that `last` followed. Return the target's tokens that would go on with such a token,
        each with its odds against `last` being whole.
        """
        logits = dict(zip(before.ids.tolist(), before.logits.tolist(), strict=True))
        whole = logits.get(last, before.logits[-1])
        start = self._own.bytes.get(last, b"")
        odds: dict[int, float] = {}
        for token, logit in logits.items():
            data = self._own.bytes.get(token, b"")
            if data.startswith(start) and data not in self._theirs.ids and token not in self._own.control_ids:
                at = 0
                for piece in self._theirs.split(data):
                    if at == len(start):
                        odds[piece] = odds.get(piece, 0.0) + np.exp(min(logit - whole, 30))
                    at += len(self._theirs.bytes[piece])
        return odds

    def logits(self, own: Floats, continuations: dict[int, float]) -> Floats:
        """From a row over all own tokens to one over all the target's."""
        size = self._theirs.vocabulary.size
        weights = np.bincount(self._first + 1, _softmax(own), size + 1)[1:].astype(np.float32)
        for token, odds in continuations.items():
            weights[token] += odds
        return np.asarray(np.log(weights + _FLOOR))

    def shortlist(self, own: Shortlist, continuations: dict[int, float]) -> Shortlist:
        """The same for one row's likeliest tokens. The list keeps its length, and ends in a filler if it must."""
        weights = dict(continuations)
        for token, weight in zip(self._first[own.ids].tolist(), _softmax(own.logits).tolist(), strict=True):
            weights[token] = weights.get(token, 0.0) + weight
        weights.pop(_NOWHERE, None)
        best = sorted(weights, key=weights.__getitem__, reverse=True)[: len(own.ids)]
        missing = len(own.ids) - len(best)
        ids: Ids = np.array(best + [self._theirs.vocabulary.size - 1] * missing)
        return Shortlist(ids, np.log(np.array([weights[t] for t in best] + [0] * missing) + _FLOOR, dtype=np.float32))


def _matched_controls(source: _Lexicon, to: _Lexicon) -> dict[int, int]:
    """Control tokens match by name, and failing that as the start of a text or the end of an answer."""
    matched = {token: to.controls[name] for name, token in source.controls.items() if name in to.controls}
    for token, counterpart in zip(source.vocabulary.start_tokens, to.vocabulary.start_tokens, strict=False):
        matched.setdefault(token, counterpart)
    for token in source.vocabulary.end_tokens if to.vocabulary.end_tokens else ():
        if matched.get(token) not in to.vocabulary.end_tokens:
            matched[token] = to.end_of_answer
    return matched


def _softmax(logits: Floats) -> Floats:
    weights: Floats = np.exp(logits - logits.max())
    weights /= weights.sum()
    return weights
