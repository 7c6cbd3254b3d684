"""Who may use a server."""

import ipaddress
from collections.abc import Collection, Mapping, Sized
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


def check_exposure(host: str, keys: Sized, no_auth: bool, key_flag: str) -> None:
    if keys and no_auth:
        raise InputError("--no-auth contradicts the API key that is set, by a flag or in the environment")
    if not (keys or no_auth or is_loopback(host)):
        raise InputError(f"--host {host} is open to other machines: set a key with {key_flag}, or pass --no-auth")


def refuse_forwarded(headers: Mapping[str, str]) -> None:
    if any(name in headers for name in _FORWARDING):
        raise RefusedError(403, "this server has no API key, so it refuses forwarded requests: set one, or --no-auth")


def refuse_foreign(
    headers: Mapping[str, str], hosts: Collection[str] = (), origins: Collection[str] = (), advice: str = ""
) -> None:
    """Keep web pages out: another site's page sends its Origin, and one that rebinds DNS sends its Host."""
    host = headers.get("Host", "")
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    if not (is_loopback(name) or name in hosts or "*" in hosts):
        raise RefusedError(403, f"the Host header does not name this machine{advice}")
    origin = headers.get("Origin")
    if origin is not None and origin not in (*origins, f"http://{host}", f"https://{host}"):
        raise RefusedError(403, f"requests from web pages of other origins are not allowed{advice}")
