"""API keys, as people store them and as a server checks them."""

import hashlib
import hmac
import re
from collections.abc import Collection, Iterable, Mapping
from itertools import takewhile
from pathlib import Path

from sqs_core.errors import InputError
from sqs_core.plumbing.terminal.files import decode_text
from sqs_core.plumbing.web.access import RefusedError

_COMMENT = re.compile(r"(?:^|\s)#.*")
_QUOTED = re.compile(r"""(["'])[^"']*\1""")
# A key may hold "=", so only a name that speaks of a key makes a line an assignment.
_KEY_VARIABLE = re.compile(r"(?:export\s+|set\s+|\$env:)?((?:[a-z]+_)*api_?key|sqs_serve_key)\s*=\s*", re.IGNORECASE)
_ANY_VARIABLE = re.compile(r"(?:export\s+)?[A-Z][A-Z0-9]*(?:_\w+=|=[^=])")


def clean_key(key: str) -> str:
    """Drop the white space that files and shells leave round a key. The error never quotes it."""
    key = key.strip()
    if not key or not key.isascii() or not key.isprintable() or " " in key:
        raise InputError("an API key must be printable ASCII, with no spaces, and not empty")
    return key


def listed_keys(words: Iterable[str]) -> list[str]:
    """The words of SQS_API_KEY. systemd and Docker leave a line's comment in it, whose words must not become keys."""
    return [clean_key(word) for word in takewhile(lambda word: word != "#", words)]


def read_keys(path: Path) -> list[str]:
    """One key a line: bare, in quotes, or after SQS_API_KEY=. A # at the start or after a space begins a comment."""
    text = decode_text(path.read_bytes(), str(path))
    lines = [_COMMENT.sub("", line).strip() for line in text.splitlines()]
    variable = next((match[1] for line in lines if (match := _KEY_VARIABLE.match(line))), None)
    keys = []
    for number, line in enumerate(lines, 1):
        try:
            if line:
                keys.append(_read_line(line, variable))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not keys:
        raise InputError(f"{path} holds no API key")
    return keys


def _read_line(line: str, variable: str | None) -> str:
    """In a file that sets a key's `variable`, other settings must not pass for keys: they are easy to guess."""
    assignment = _KEY_VARIABLE.match(line)
    sets_another = assignment[1] != variable if assignment else _ANY_VARIABLE.match(line)
    if variable and sets_another:
        raise InputError("it sets another variable, and a key file must hold only keys")
    if assignment and line[assignment.end() :].startswith(("$", '"$')):
        raise InputError("variables are not expanded, so write the key itself, in single quotes if it starts with $")
    return clean_key(_unwrap(line))


def _unwrap(key: str) -> str:
    while (assignment := _KEY_VARIABLE.match(key)) or _QUOTED.fullmatch(key):
        key = key[assignment.end() :] if assignment else key[1:-1]
    return key


class Keys:
    """A key matches with or without quotes or SQS_API_KEY= round it, since a client may send a file's whole line."""

    def __init__(self, keys: Collection[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def __len__(self) -> int:
        return len(self._digests)

    def owner(self, headers: Mapping[str, str]) -> int:
        """Number the bearer's key, from 1. The time taken does not depend on how near a guess comes."""
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        offered = _digest(key.strip())
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        if scheme.lower() != "bearer" or not any(matches):
            raise RefusedError(401, "the API key is wrong" if key else "an API key is required")
        return matches.index(True) + 1


def _digest(key: str) -> bytes:
    return hashlib.sha256((_unwrap(key) or key).encode(errors="replace")).digest()
