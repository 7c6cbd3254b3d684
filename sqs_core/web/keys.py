"""API keys, as people store them."""

from pathlib import Path

from sqs_core.errors import InputError
from sqs_core.terminal.files import decode_text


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
