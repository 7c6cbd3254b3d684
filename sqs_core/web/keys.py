"""API keys, as people store them and as a server checks them."""

import hashlib
import hmac
from collections.abc import Collection, Mapping
from pathlib import Path

from sqs_core.errors import InputError
from sqs_core.terminal.files import decode_text
from sqs_core.web.access import RefusedError


def clean_key(key: str) -> str:
    """Drop the white space that files and shells leave round a key. The error never quotes it."""
    key = key.strip()
    if not key or not key.isascii() or not key.isprintable() or " " in key:
        raise InputError("an API key must be printable ASCII, with no spaces, and not empty")
    return key


def read_keys(path: Path) -> list[str]:
    """One key a line. Blank lines, and lines that start with #, are skipped."""
    lines = [line.strip() for line in decode_text(path.read_bytes(), str(path)).splitlines()]
    keys = [clean_key(line) for line in lines if line and not line.startswith("#")]
    if not keys:
        raise InputError(f"{path} holds no API key")
    return keys


class Keys:
    def __init__(self, keys: Collection[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def owner(self, headers: Mapping[str, str]) -> int:
        """Number the bearer's key, from 1. The time taken does not depend on how near a guess comes."""
        scheme, _, key = headers.get("Authorization", "").partition(" ")
        offered = _digest(key.strip())
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        if scheme.lower() != "bearer" or not any(matches):
            raise RefusedError(401, "the API key is wrong" if key else "an API key is required")
        return matches.index(True) + 1


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
