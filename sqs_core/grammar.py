"""Which tokens a grammar allows after a text. Both ends use it, and llguidance does the parsing."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from sqs_core.errors import InputError
from sqs_core.method.sampling import Floats, Ids
from sqs_core.vocabulary import Vocabulary
from sqs_core.wire.messages import MAX_GRAMMAR

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.int32]  # [vocabulary / 32]. Token t is allowed if bit t % 32 of word t // 32 is set.

_MAX_CAUSE = 300  # Characters of llguidance's message.


class Grammars:
    """A target's tokens, indexed for masks. That takes about a second."""

    def __init__(self, tokenizer_json: str, vocabulary: Vocabulary) -> None:
        from llguidance import LLTokenizer

        if not vocabulary.end_tokens:
            raise InputError("a grammar needs a model with an end token, and this one has none")
        self._vocabulary = vocabulary
        try:
            self._tokenizer = LLTokenizer(tokenizer_json, eos_token=list(vocabulary.end_tokens))
        except ValueError as error:
            raise InputError(f"grammars do not work with this model's tokenizer: {_cause(str(error))}") from None

    def compile(self, text: str) -> "Matcher":
        """`text` is in llguidance's Lark. A hostile one can take any time, or crash the process."""
        from llguidance import LLMatcher, LLParserLimits

        check_size(text)
        start = LLMatcher(self._tokenizer, text, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if start.is_error():
            raise InputError(f"the grammar is invalid: {_cause(start.get_error())}")
        matcher = Matcher(start, self._vocabulary)
        matcher.mask()  # A grammar that cannot begin fails here.
        return matcher


@dataclass(slots=True)
class _MatchState:
    parser: "LLMatcher | None"  # None after an end token.
    mask: Mask | None = None
    children: dict[int, "_MatchState"] = field(default_factory=dict)


class Matcher:
    """One answer's place in a grammar. A `path` is guessed tokens after the committed ones. For one thread at a time.

    Where the grammar forces text, only the tokenizer's own spelling of it is allowed. An end token is allowed where the
    grammar is satisfied, and only end tokens may follow one. A step that is too complex is an InputError.
    """

    def __init__(self, parser: "LLMatcher", vocabulary: Vocabulary) -> None:
        self.tokens: list[int] = []  # Committed.
        self._size = vocabulary.size
        self._ends = frozenset(vocabulary.end_tokens)
        self._root = _MatchState(parser)

    def commit(self, tokens: Sequence[int]) -> None:
        """Raises InputError, and commits nothing, if the grammar forbids them."""
        state = self._root
        known = 0
        while known < len(tokens) and tokens[known] in state.children:
            state = state.children[tokens[known]]
            known += 1
        self._root = self._advance(state, tokens[known:]) if known < len(tokens) else state
        self.tokens += tokens

    def mask(self, path: Sequence[int] = ()) -> Mask | None:
        """The tokens allowed after `path`, or None if `path` itself is not allowed. Do not write to it."""
        state = self._root
        for token in path:
            if token not in state.children:
                if not allows(self._mask(state), token):
                    return None
                state.children[token] = self._advance(state, [token])
            state = state.children[token]
        return self._mask(state)

    def _advance(self, state: _MatchState, tokens: Sequence[int]) -> _MatchState:
        """It copies the parser, because llguidance 1.9 can give a stale mask after a rollback."""
        ending = list(dropwhile(lambda token: token not in self._ends, tokens))
        text = list(tokens[: len(tokens) - len(ending)])
        if state.parser is None and not text and self._ends.issuperset(ending):
            return _MatchState(None)
        parser = state.parser.deep_copy() if state.parser else None
        if parser is None or parser.try_consume_tokens(text) < len(text) or not self._ends.issuperset(ending):
            raise _failure(parser)
        if ending and not (parser.is_accepting() or parser.validate_tokens(ending[:1])):
            raise _failure(parser)
        return _MatchState(None if ending else parser)

    def _mask(self, state: _MatchState) -> Mask:
        if state.mask is None:
            state.mask = self._compute(state.parser) if state.parser else _pack(list(self._ends), self._size)
        return state.mask

    def _compute(self, parser: "LLMatcher") -> Mask:
        bits = parser.compute_bitmask()
        if parser.is_error():
            raise _failure(parser)
        mask = np.zeros(-(-self._size // 32), np.int32)
        words = np.frombuffer(bits, "<i4")[: len(mask)]
        mask[: len(words)] = words
        if spare := self._size % 32:
            mask[-1] &= (1 << spare) - 1
        token = only_token(mask)
        if not mask.any() or (token is not None and not (parser.is_accepting() or parser.validate_tokens([token]))):
            # The tokenizer misspells this forced text, as when it looks like a special token. So any spelling will do.
            ids = [token for token in range(self._size) if parser.validate_tokens([token])]
            if not ids:
                raise InputError("the grammar leads to text that the model has no token for")
            return _pack(ids, self._size)
        return mask


def check_size(text: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise InputError("the grammar is not valid Unicode") from None
    if size > MAX_GRAMMAR:
        raise InputError(f"a grammar of {size} bytes is over the limit of {MAX_GRAMMAR}")


def allows(mask: Mask, token: int) -> bool:
    return token < 32 * len(mask) and bool(mask.item(token >> 5) >> (token & 31) & 1)


def allowed_ids(mask: Mask) -> Ids:
    return np.flatnonzero(_unpack(mask, 32 * len(mask)))


def only_token(mask: Mask) -> int | None:
    """The token that `mask` allows, if it allows exactly one."""
    if np.count_nonzero(mask) != 1:
        return None
    index = int(mask.nonzero()[0][0])
    word: int = mask.item(index) & 0xFFFFFFFF
    return 32 * index + word.bit_length() - 1 if word.bit_count() == 1 else None


def apply_mask(logits: Floats, mask: Mask, ids: Ids | None = None) -> Floats:
    """A copy of `logits` with −∞ for each forbidden token. `ids` names their tokens, if those are not 0, 1, 2..."""
    allowed = _unpack(mask, len(logits)) if ids is None else _unpack(mask, int(ids.max(initial=0)) + 1)[ids]
    return np.where(allowed, logits, logits.dtype.type(-np.inf))


def _unpack(mask: Mask, count: int) -> NDArray[np.bool_]:
    """Tokens past the mask's end are forbidden."""
    return np.unpackbits(mask.astype("<i4", copy=False).view(np.uint8), count=count, bitorder="little").view(np.bool_)


def _pack(ids: Sequence[int], size: int) -> Mask:
    allowed = np.zeros(-(-size // 32) * 32, np.bool_)
    allowed[ids] = True
    return np.packbits(allowed, bitorder="little").view("<i4").astype(np.int32)


def _failure(parser: "LLMatcher | None") -> InputError:
    if parser and parser.is_error():
        return InputError(f"the grammar is too complex, or leads nowhere: {_cause(parser.get_error())}")
    return InputError("the answer so far does not fit the grammar")


def _cause(message: str) -> str:
    """llguidance's first line, without its place in a text that the user did not write."""
    line = re.sub(r"^(at )?\d+\(\d+\): ", "", message.partition("\n")[0])
    return "".join(character if character.isprintable() else " " for character in line[:_MAX_CAUSE])
