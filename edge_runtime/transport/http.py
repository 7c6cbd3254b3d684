"""The verifier's HTTP routes, as the edge reaches them."""

import asyncio
import json
import random
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from sqs_core.errors import InputError, LinkError
from sqs_core.plumbing.web.access import is_loopback
from sqs_core.plumbing.web.keys import clean_key
from sqs_core.wire.errors import ProtocolError
from sqs_core.wire.info import Info
from sqs_core.wire.messages import MAX_FRAME, REASON_HEADER, SUBPROTOCOL, VERSION, version_mismatch

_URL_SCHEMES = {"http": "http", "https": "https", "ws": "http", "wss": "https"}
_TRANSIENT_STATUSES = (429, 502, 503, 504)
_MAX_BODY = 64 << 20
_FIRST_DELAY_S = 0.05
_LONGEST_DELAY_S = 3.0


class TransientError(LinkError):
    """It may pass. `retry_after` is the verifier's own advice in seconds, or 0 if it did not answer."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def parse_url(text: str) -> URL:
    """The verifier's base URL, as http or https: aiohttp upgrades from those, and proxies are set for those."""
    typed = text.strip()
    try:
        url = URL(typed if "://" in typed else f"http://{typed}")
        usable = url.scheme in _URL_SCHEMES and bool(url.host) and url.port != 0 and " " not in typed
    except ValueError:
        usable = False
    if usable and (url.user or url.password or url.query_string):
        raise InputError("the cloud's URL may hold no password or query: pass a key with --api-key")
    if not usable:
        raise InputError(f"{typed!r} is not an http, https, ws or wss URL, such as http://127.0.0.1:8765")
    if "://" not in typed and not is_loopback(url.host or ""):  # Guessing http could send a key in the clear.
        raise InputError(f"the cloud's URL needs a scheme: https://{typed} or http://{typed}")
    return url.with_scheme(_URL_SCHEMES[url.scheme]).with_path(url.raw_path.rstrip("/"), encoded=True)


class Http:
    def __init__(self, url: str, api_key: str | None, ca_file: str | Path | None, heartbeat_s: float) -> None:
        self.url = parse_url(url)
        self.heartbeat_s = heartbeat_s
        self.reached = False  # Whether the verifier has ever answered. Until then, the URL may simply be wrong.
        self._session: aiohttp.ClientSession | None = None
        self._timeout_s = max(2.0, 3 * heartbeat_s)
        self._closed = False
        self._options: dict[str, Any] = {}
        if api_key:
            self._options["headers"] = {"Authorization": f"Bearer {clean_key(api_key)}"}
        if (proxy := getproxies().get(self.url.scheme)) and not proxy_bypass(f"{self.url.host}:{self.url.port}"):
            self._options["proxy"] = proxy if "://" in proxy else f"http://{proxy}"
        if ca_file:
            try:
                self._options["ssl"] = ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise InputError(f"cannot read {ca_file} as PEM certificates: {error.strerror}") from None

    async def close(self) -> None:
        self._closed = True
        if self._session:
            await self._session.close()

    async def info(self) -> Info:
        try:
            fields = json.loads(await self.get("v1/info"))
            if VERSION not in (versions := fields["protocol_versions"]):
                raise LinkError(version_mismatch(verifier=int(max(versions))))
            return Info.from_json(fields)
        except (ValueError, KeyError, TypeError):
            raise LinkError(f"{self.url} answers, but not as sqs-cloud does: check the URL") from None

    async def forget(self, scope: int) -> None:
        if "forget" not in (await self.info()).features:
            raise LinkError("the verifier is too old to forget on request: upgrade sqs-sd there")
        await self._request("POST", "v1/forget", json={"scope": f"{scope:016x}"})

    async def connect(self) -> aiohttp.ClientWebSocketResponse:
        with self._translated():
            socket: aiohttp.ClientWebSocketResponse = await self._http().ws_connect(
                self.url / "v1/generate",
                protocols=[SUBPROTOCOL],
                autoping=False,  # `Socket` times pongs.
                max_msg_size=MAX_FRAME,
                timeout=aiohttp.ClientWSTimeout(ws_close=1),
                **self._options,
            )
        if socket.protocol != SUBPROTOCOL:  # Protocol 1 had no subprotocol.
            await socket.close()
            raise LinkError(version_mismatch(verifier=1))
        return socket

    def _http(self) -> aiohttp.ClientSession:
        if self._closed:
            raise InputError("this client is closed")
        if self._session is None:
            timeout = aiohttp.ClientTimeout(connect=self._timeout_s, sock_read=self._timeout_s)
            self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout)
        return self._session

    async def get(self, route: str) -> bytes:
        return await self._request("GET", route)

    async def _request(self, method: str, route: str, **content: Any) -> bytes:
        with self._translated():
            async with self._http().request(
                method, self.url / route, allow_redirects=False, **content, **self._options
            ) as response:
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _MAX_BODY:
                        raise LinkError(f"{self.url} sent over {_MAX_BODY} bytes: check the URL")
                if response.status not in (200, 204):
                    raise self._refusal(response.status, response.headers, bytes(body))
                return bytes(body)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
            self.reached = True
        except aiohttp.ClientHttpProxyError as error:
            kind = TransientError if error.status in _TRANSIENT_STATUSES else LinkError
            raise kind(f"the proxy refused to reach {self.url} (HTTP {error.status})") from None
        except aiohttp.WSServerHandshakeError as error:
            raise self._refusal(error.status, error.headers or {}, b"") from None
        except aiohttp.ClientConnectorCertificateError as error:
            reason = getattr(error.certificate_error, "verify_message", "it is invalid")
            raise LinkError(f"cannot trust {self.url} ({reason}): name its authority with --ca-file") from None
        except aiohttp.ClientConnectorSSLError:
            raise LinkError(f"{self.url} does not speak TLS: try http://") from None
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
            cause = "timed out" if isinstance(error, asyncio.TimeoutError) else type(error).__name__
            if isinstance(error, aiohttp.ClientConnectorError):
                cause = "no such host" if isinstance(error, aiohttp.ClientConnectorDNSError) else "cannot connect"
                cause += " (through the proxy)" * ("proxy" in self._options)
            raise TransientError(f"cannot reach {self.url}: {cause}; check the URL, and that sqs-cloud runs") from None

    def _refusal(self, status: int, headers: Any, body: bytes) -> LinkError:
        try:
            detail = f": {json.loads(body)['error']}"[:300]
        except (ValueError, KeyError, TypeError):
            detail = f": {headers[REASON_HEADER]}"[:300] if REASON_HEADER in headers else ""
        message = f"{self.url} answered HTTP {status}{detail}"
        if status in _TRANSIENT_STATUSES:
            advice = headers.get("Retry-After", "")
            return TransientError(message, min(float(advice), 60) if advice.isdecimal() else 0)
        mend = "pass a valid key with --api-key or SQS_API_KEY" if status == 401 else "check the URL"
        return LinkError(f"{message}; {mend}")


class Retry:
    """How long to wait before trying the verifier again, and when to give up."""

    def __init__(self, patience_s: float) -> None:
        self._patience_s = patience_s
        self.reset()

    def reset(self) -> None:
        """A token has come."""
        self._deadline: float | None = None
        self._delay = _FIRST_DELAY_S

    def connected(self) -> None:
        """Reset the delay. Only a token moves the deadline."""
        self._delay = _FIRST_DELAY_S

    async def wait(self, error: TransientError | ProtocolError) -> None:
        """Back off after `error`, or raise once failures have gone on for too long."""
        now = time.monotonic()
        self._deadline = self._deadline or now + self._patience_s
        if now >= self._deadline:
            raise TransientError(f"gave up after {self._patience_s:g} s: {error}") from None
        # Jitter keeps the edges of a restarted verifier from all returning at once.
        await asyncio.sleep(min(max(self._delay, error.retry_after) * random.uniform(1, 1.5), self._deadline - now))
        self._delay = min(2 * self._delay, _LONGEST_DELAY_S)
