"""What the edge knows of the target. Only its tokenizer and template turn text into tokens and back."""

import asyncio
import gzip
import hashlib
import json
import secrets
import zlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from edge_runtime.options import Options
from edge_runtime.text.answer import AnswerFormat
from edge_runtime.text.prompt import Prompt, PromptEncoder
from edge_runtime.transport.http import Http, Retry, TransientError
from sqs_core.errors import LinkError
from sqs_core.grammar import Grammars
from sqs_core.model.store import cache_folder
from sqs_core.wire.info import Info

_UNUSABLE = (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError)  # A cached file is missing or damaged.


class Target:
    def __init__(self, info: Info, tokenizer: Tokenizer) -> None:
        self.info = info
        self.tokenizer = tokenizer
        self.encoder = PromptEncoder(tokenizer, info.vocabulary, info.model)
        self.format = AnswerFormat(tokenizer, info.vocabulary, info.model)

    def encode(self, prompt: Prompt, options: Options) -> list[int]:
        """It blocks."""
        return self.encoder.encode(prompt, options, self.info.longest_prompt)

    @cached_property
    def grammars(self) -> Grammars:
        """It blocks for about a second."""
        return Grammars(self.tokenizer.to_str(), self.info.vocabulary)


class TargetCache:
    """A verifier's info and tokenizer, kept on disk. A request quotes the info's digest, so a change is noticed."""

    def __init__(self, http: Http, patience_s: float) -> None:
        self.current: Target | None = None
        self.confirmed = False  # Whether `current` came from the verifier, and not from the disk.
        self._http = http
        self._patience_s = patience_s
        self._lock = asyncio.Lock()
        self._info_path = cache_folder() / "targets" / f"{_sha256(str(http.url).encode())}.json.gz"

    async def get(self, *, refresh: bool = False) -> Target:
        """It returns the same object for as long as the verifier's info stays the same."""
        if self.current and not refresh:
            return self.current
        async with self._lock:
            if self.current is None and not refresh:
                with suppress(*_UNUSABLE):
                    info = Info.from_json(json.loads(_read(self._info_path)))
                    self.current = await asyncio.to_thread(_cached, info)
            if self.current is None or refresh:
                self.current = await self._fetch()
                self.confirmed = True
            return self.current

    async def _fetch(self) -> Target:
        info = await self._info()
        if self.current and info == self.current.info:
            return self.current
        _save(self._info_path, json.dumps(info.to_json()).encode())
        with suppress(*_UNUSABLE):
            return await asyncio.to_thread(_cached, info)
        body = await self._http.get("v1/tokenizer")
        await asyncio.to_thread(_save, _tokenizer_path(info), body)
        try:
            return await asyncio.to_thread(_parse, info, body)
        except ValueError as error:
            raise LinkError(f"cannot use the verifier's tokenizer: {error}") from None

    async def _info(self) -> Info:
        retry = Retry(self._patience_s)
        while True:
            try:
                return await self._http.info()
            except TransientError as error:
                if not error.retry_after:  # Nothing answered, so the URL may simply be wrong.
                    raise
                await retry.wait(error)


def _cached(info: Info) -> Target:
    return _parse(info, _read(_tokenizer_path(info)))


def _parse(info: Info, body: bytes) -> Target:
    if info.tokenizer_sha256 != _sha256(body):
        raise ValueError("its hash is not the one that /v1/info gives")
    return Target(info, Tokenizer.from_buffer(body))


def _tokenizer_path(info: Info) -> Path:
    return cache_folder() / "tokenizers" / f"{info.tokenizer_sha256}.json.gz"


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _read(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes())


def _save(path: Path, data: bytes) -> None:
    """A cache that cannot be written costs only a round trip. The gzip format is there for its checksum."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{secrets.token_hex(4)}")
        partial.write_bytes(gzip.compress(data, compresslevel=0))
        partial.replace(path)
