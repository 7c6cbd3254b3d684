"""API keys, as people store them and as a server checks them."""

import hashlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from sqs_core.errors import InputError
from sqs_core.plumbing.terminal import decode_text
from sqs_core.plumbing.web.access import RefusedError

_log = logging.getLogger(__name__)

_COMMENT = re.compile(r"(?:^|\s)#.*")
_NAMING = re.compile(r"(?:^|\s+)name=(.*)")  # After a key, so that no settings file can pass for a list of named keys.
_NAME = re.compile(r"[A-Za-z][\w.@-]{0,63}", re.ASCII)  # It starts with a letter, so it is no other key's number.
_QUOTED = re.compile(r"""(["'])[^"']*\1""")
# A key may hold "=", so only a name that speaks of a key makes a line an assignment.
_KEY_VARIABLE = re.compile(r"(?:export\s+|set\s+|\$env:)?((?:[a-z]+_)*api_?key|sqs_serve_key)\s*=\s*", re.IGNORECASE)
_ANY_VARIABLE = re.compile(r"(?:export\s+)?[A-Z][A-Z0-9]*(?:_\w+=|=[^=])")


def clean_key(key: str) -> str:
    """Drop the white space that files and shells leave round a key. The error never quotes it."""
    key = key.strip()
    if not key or not key.isascii() or not key.isprintable() or " " in key:
        raise InputError("an API key must be printable ASCII, with no spaces, and not empty")
    if _QUOTED.fullmatch(key) or _KEY_VARIABLE.match(key):  # Docker's --env-file leaves quotes in a value.
        raise InputError("an API key has quotes or a variable's name round it: give the key alone")
    return key


def listed_keys(words: Iterable[str]) -> list[str]:
    """The words of SQS_API_KEY. systemd and Docker leave a line's comment in it, whose words must not become keys."""
    return [clean_key(word) for word in takewhile(lambda word: word != "#", words)]


def read_keys(path: Path) -> list[str]:
    """One key a line: bare, in quotes, or after SQS_API_KEY=. A # at the start or after a space begins a comment."""
    return [key for key, _ in _named_keys(path)]


def _named_keys(path: Path) -> list[tuple[str, str]]:
    """Each key with its name, which is "" unless the line ends in name=NAME."""
    text = decode_text(path.read_bytes(), str(path))
    lines = [_COMMENT.sub("", line).strip() for line in text.splitlines()]
    variable = next((match[1] for line in lines if (match := _KEY_VARIABLE.match(line))), None)
    keys = []
    for number, line in enumerate(lines, 1):
        try:
            if line:
                keys.append((_read_line(_NAMING.sub("", line), variable), _read_name(line)))
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    if not keys:
        raise InputError(f"{path} holds no API key")
    return keys


def _read_name(line: str) -> str:
    naming = _NAMING.search(line)
    if naming and not _NAME.fullmatch(naming[1]):
        raise InputError("a key's name must be a letter, and then up to 63 ASCII letters, digits or any of . _ - @")
    return naming[1] if naming else ""


def _read_line(line: str, variable: str | None) -> str:
    """In a file that sets a key's `variable`, other settings must not pass for keys: they are easy to guess."""
    assignment = _KEY_VARIABLE.match(line)
    sets_another = assignment[1] != variable if assignment else _ANY_VARIABLE.match(line)
    if variable and sets_another:
        raise InputError("it sets another variable, and a key file must hold only keys")
    if assignment and line[assignment.end() :].startswith(("$", '"$')):
        raise InputError("variables are not expanded, so write the key itself, in single quotes if it starts with $")
    value = line[assignment.end() :] if assignment else line
    return clean_key(value[1:-1] if _QUOTED.fullmatch(value) else value)


class Keys:
    """The keys that a server accepts, each known by a number from 1. No number ever passes to another key."""

    def __init__(self, given: Sequence[str] = (), file: Path | None = None) -> None:
        self.file = file
        self._given = given
        self._numbers: dict[bytes, int] = {}  # By digest, of every key that was ever accepted.
        self.names: dict[int, str] = {}  # By number, of those that have one. Several keys may have the same.
        self._accepted = self._load()

    def __len__(self) -> int:
        return len(self._accepted)

    def __iter__(self) -> Iterator[int]:
        return iter(self._accepted.values())

    def reload(self) -> None:
        """A file that cannot be used changes nothing, so a server that has keys never ends up with none."""
        try:
            self._accepted = self._load()
            _log.info("keys reloaded", extra={"fields": {"keys": len(self)}})
        except (InputError, OSError) as error:
            _log.error("keys not reloaded", extra={"fields": {"error": str(error)}})

    def owner(self, headers: Mapping[str, str]) -> int:
        """The number of the bearer's key. Only digests are compared, so timing cannot show how near a guess came."""
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        number = self._accepted.get(_digest(key.strip()))
        if scheme.lower() != "bearer" or number is None:
            raise RefusedError(401, "the API key is wrong" if key else "an API key is required")
        return number

    def _load(self) -> dict[bytes, int]:
        listed = _named_keys(self.file) if self.file else []
        digests = map(_digest, [*self._given, *(key for key, _ in listed)])
        accepted = {digest: self._numbers.setdefault(digest, len(self._numbers) + 1) for digest in digests}
        self.names = {accepted[_digest(key)]: name for key, name in listed if name}
        return accepted


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
