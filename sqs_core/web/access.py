"""Who may use a server."""

import hashlib
import hmac
import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from sqs_core.errors import InputError, SqsError

_FORWARDING = ("Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP", "Via")


class RefusedError(SqsError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_exposure(host: str, keys: Collection[str], no_auth: bool, key_flag: str) -> None:
    if keys and no_auth:
        raise InputError("--no-auth contradicts the API key that is set, by a flag or in the environment")
    if not (keys or no_auth or is_loopback(host)):
        raise InputError(f"--host {host} is open to other machines: set a key with {key_flag}, or pass --no-auth")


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


def refuse_forwarded(headers: Mapping[str, str]) -> None:
    if any(name in headers for name in _FORWARDING):
        raise RefusedError(403, "this server has no API key, so it refuses requests that a proxy has forwarded")


def refuse_foreign(headers: Mapping[str, str], hosts: Collection[str] = (), origins: Collection[str] = ()) -> None:
    """Keep web pages out: another site's page sends its Origin, and one that rebinds DNS sends its Host."""
    host = headers.get("Host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    if not (is_loopback(name) or name in hosts or "*" in hosts):
        raise RefusedError(403, "the Host header does not name this machine")
    origin = headers.get("Origin")
    if origin is not None and origin not in (*origins, f"http://{host}", f"https://{host}"):
        raise RefusedError(403, "requests from web pages of other origins are not allowed")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
