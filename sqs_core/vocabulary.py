"""What a model's token ids mean, and how far two models agree on that."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer

# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_LEVEL = {chr(byte): byte for byte in _PRINTABLE}
BYTE_LEVEL |= {chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
SPACE = "\u2581"  # As SentencePiece writes it.

_FALLBACK_BYTE = re.compile("<0x[0-9A-F]{2}>")
_MARKER = re.compile(r"<.+>|\[.+\]|\uff5c.+\uff5c")
_SAMPLE = """The ferry leaves at 7:45, and the crossing takes about 90 minutes when the sea is calm. If you'd rather not
wait, there is a bridge further north, though it has been closed twice since 2019.

1. **Check the forecast.** Strong winds are the usual reason for a delay.
2. Book early, because a return ticket costs $38 in advance and nearly double on the day.

```python
def total_price(tickets, discount=0.15):
    if not tickets:
        return 0
    return sum(ticket.price for ticket in tickets) * (1 - discount)
```

In short, the journey is straightforward, provided that passengers allow themselves enough time."""


@dataclass(frozen=True)
class AddedToken:
    """A token that is matched whole before the text is split, with the fields that tokenizer.json gives it."""

    id: int
    content: str
    special: bool = True
    normalized: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


@dataclass(frozen=True)
class Vocabulary:
    """All that an edge must know of the target's tokens, beyond the ordinary ones that the draft shares."""

    size: int  # Ids from here up are padding, and are never emitted.
    fingerprint: str
    added_tokens: tuple[AddedToken, ...] = ()
    special_tokens: Mapping[str, str] | None = None  # By the names that templates use, such as "bos_token".
    start_tokens: tuple[int, ...] = ()  # What the tokenizer puts before a raw prompt.
    end_tokens: tuple[int, ...] = ()
    chat_template: str | None = None
    tool_template: str | None = None  # The chat template named tool_use.
    response_template: str | None = None  # JSON: how transformers parses an answer.

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Vocabulary":
        """Unknown keys are left out, so that a later release may add some."""
        names = AddedToken.__annotations__.keys()
        added = [{name: token[name] for name in names & token.keys()} for token in fields["added_tokens"]]
        return cls(
            size=int(fields["size"]),
            fingerprint=bytes.fromhex(fields["fingerprint"]).hex(),
            added_tokens=tuple(AddedToken(**token) for token in added),
            special_tokens=dict(fields["special_tokens"] or {}),
            start_tokens=tuple(map(int, fields["start_tokens"])),
            end_tokens=tuple(map(int, fields["end_tokens"])),
            chat_template=fields["chat_template"],
            tool_template=fields.get("tool_template"),
            response_template=fields.get("response_template"),
        )


def added_tokens(tokenizer: Tokenizer) -> tuple[AddedToken, ...]:
    return tuple(
        AddedToken(index, t.content, t.special, t.normalized, t.single_word, t.lstrip, t.rstrip)
        for index, t in sorted(tokenizer.get_added_tokens_decoder().items())
    )


def fingerprint(tokenizer: Tokenizer, skip: set[int]) -> str:
    """Hash the id and text of every token whose id is not in `skip`."""
    tokens = sorted((index, text) for text, index in tokenizer.get_vocab().items() if index not in skip)
    listing = "".join(f"{index} {text}\0" for index, text in tokens)
    return hashlib.sha256(listing.encode()).hexdigest()[:16]


def same_ids(draft: Tokenizer, target: Vocabulary) -> bool:
    """Whether each of the target's ordinary tokens has the same id in the draft's tokenizer."""
    theirs = {token.id for token in target.added_tokens}
    beyond = {index for index in draft.get_added_tokens_decoder() if index >= target.size}
    return fingerprint(draft, beyond | theirs) == target.fingerprint


def is_byte_level(tokenizer: Tokenizer) -> bool:
    """If not, its tokens are read as SentencePiece's."""
    return tokenizer.decoder is not None and bool(tokenizer.decoder.decode(["a", "\u0120b"]) == "a b")


def spellings(tokenizer: Tokenizer) -> dict[int, bytes]:
    """The bytes that each id stands for inside a text. An added token stands for its own name."""
    words = tokenizer.get_vocab(with_added_tokens=False)
    added = {index: token.content for index, token in tokenizer.get_added_tokens_decoder().items()}
    if is_byte_level(tokenizer):
        table = str.maketrans(BYTE_LEVEL)
        spelt = {index: word.translate(table).encode("latin-1", "replace") for word, index in words.items()}
        return spelt | {index: name.encode() for index, name in added.items()}
    return {
        index: bytes.fromhex(word[3:5]) if _FALLBACK_BYTE.fullmatch(word) else word.replace(SPACE, " ").encode()
        for index, word in ({index: word for word, index in words.items()} | added).items()
    }


def coverage(draft: Tokenizer, target: Tokenizer) -> float:
    """The share of the target's tokens, in a passage of English and code, that the draft has too.

    A draft proposes no other token, so this about bounds its acceptance. It is 1 for a pair with the same tokens.
    """
    own = set(spellings(draft).values())
    theirs = spellings(target)
    tokens = target.encode(_SAMPLE, add_special_tokens=False).ids
    return sum(theirs[token] in own for token in tokens) / max(len(tokens), 1)


def control_tokens(vocabulary: Vocabulary) -> list[AddedToken]:
    """Some tokenizers do not call their markers special, such as Qwen's <tool_call>."""
    return [each for each in vocabulary.added_tokens if each.special or _MARKER.fullmatch(each.content)]
