"""Turns tokens into text as they come, holding back what may yet change or prove to be a stop string."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from sqs_core.vocabulary import Vocabulary

REASONING_MARKER = re.compile(r"think|thought|reason|channel|inner_(pre|suf)fix|<\|message\|>", re.IGNORECASE)
MAX_PENDING = 32  # Tokens held back. A character has at most 4 bytes, so its end may take 3 more.


class StopMatcher:
    """Cuts a stream of text before its first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str], unprinted: Mapping[int, str]) -> None:
        """`unprinted` has the spelling that each placeholder, by its code point, matches as a whole."""
        self.found: str | None = None
        self.is_armed = True  # While it is not, the text goes by unread.
        self._stops = stops
        self.unprinted = unprinted
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.found is not None

    def would_stop(self, new: str) -> bool:
        spelt = (self._held + new).translate(self.unprinted)
        return any(stop in spelt for stop in self._stops)

    def feed(self, new: str, final: bool = False) -> str:
        text = "" if self.stopped else self._held + new
        cut = self._cut(text, final) if self._stops and self.is_armed else len(text)
        self._held = text[cut:]
        return text[:cut].translate(dict.fromkeys(self.unprinted))

    def _cut(self, text: str, final: bool) -> int:
        spelt = text.translate(self.unprinted)
        offsets = accumulate((len(self.unprinted.get(ord(each), each)) for each in text), initial=0)
        places = {offset: index for index, offset in enumerate(offsets)}  # From `spelt` back to `text`.
        found = [stop for stop in self._stops if stop in spelt]
        starts = [(at, s) for s in found for at in places if spelt.startswith(s, at) and at + len(s) in places]
        if starts:
            start, self.found = min(starts)
            return places[start]
        if final:
            return len(text)
        return next(places[at] for at in places if any(stop.startswith(spelt[at:]) for stop in self._stops))


class Detokenizer:
    """Its text is for `stops` to cut. In it, an unprinted token that a stop string names is a placeholder."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary, context: Sequence[int], stops: Sequence[str]):
        self.tokenizer = tokenizer
        special = {token.id: token.content for token in vocabulary.added_tokens if token.special}
        self._unprinted = {token for token, text in special.items() if not REASONING_MARKER.search(text)}
        named = [token for token in self._unprinted if any(special[token] in stop for stop in stops)]
        self._placeholders = dict(zip(named, range(0xD800, 0xDFFF), strict=False))  # No decoder emits a surrogate.
        self.stops = StopMatcher(stops, {code: special[token] for token, code in self._placeholders.items()})
        self._previous: list[int] = []  # The stream's last output. Decoders treat a text's first token differently.
        self._pending: list[int] = []
        self._fed = 0  # Pending tokens that the stream has.
        self._shown = 0  # Pending characters that are out.
        tokens = [token for token in context if token not in self._unprinted]
        while self._decode(self._tail(tokens, False)).endswith("\ufffd"):  # Half a character is no part of the answer.
            tokens.pop()
        self._restart(tokens, False)

    def push(self, token: int, hidden: bool = False) -> str:
        """The text that `token` makes final. A `hidden` token is not printed, but may complete a stop string."""
        if token in self._placeholders:
            return self._take_pending(False) + chr(self._placeholders[token])
        if hidden or token in self._unprinted or (spelling := self.tokenizer.id_to_token(token)) is None:
            return ""
        self._pending.append(token)
        if not re.fullmatch("<0x..>", spelling):  # One bad fallback byte spoils its whole run, so runs go in whole.
            text = self._stream.step(self.tokenizer, self._pending[self._fed :])
            self._fed = len(self._pending)
            if text is not None:
                text = text[self._shown :]
                self._previous = self._pending
                self._pending = []
                self._fed = self._shown = 0
                return str(text)
        incomplete = (text := self._pending_text()).endswith("\ufffd")
        full = len(self._pending) >= MAX_PENDING + 3 * incomplete
        return self._take_pending(incomplete) if full or self.stops.would_stop(text.rstrip("\ufffd")) else ""

    def flush(self) -> str:
        """All that is still held, once no token will follow."""
        return self._take_pending(False)

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=False))

    def _tail(self, tokens: list[int], incomplete: bool) -> list[int]:
        """The last few tokens. Some decoders spoil a run that starts inside a character, so several cuts are tried."""
        tails = (tokens[-size:] for size in range(4, 9))
        return next((tail for tail in tails if self._decode(tail).endswith("\ufffd") == incomplete), tokens[-4:])

    def _restart(self, tokens: list[int], incomplete: bool) -> None:
        """Begin a new stream after `tokens`, whose text is out, but for its last character if `incomplete`."""
        self._stream = DecodeStream(skip_special_tokens=False)
        self._previous = []
        self._pending = self._tail(tokens, incomplete)
        self._fed = 0
        self._shown = max(len(self._decode(self._pending)) - incomplete, 0)

    def _pending_text(self) -> str:
        return self._decode(self._previous + self._pending)[len(self._decode(self._previous)) + self._shown :]

    def _take_pending(self, incomplete: bool) -> str:
        text = self._pending_text()
        self._restart(self._previous + self._pending, incomplete)
        return text[:-1] if incomplete else text
