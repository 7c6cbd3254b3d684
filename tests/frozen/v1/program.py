"""A user's program, which calls all of the Python API of version 1. It stops with a traceback if anything differs.

Usage: program.py CLOUD KEY BROKEN CA_FILE ABSENT. CLOUD serves fp32/ and asks for KEY. BROKEN serves over TLS, signed
by CA_FILE, and its model fails. Nothing answers at ABSENT.
"""

import asyncio
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from edge_runtime import (
    AsyncClient,
    Client,
    InputError,
    LinkError,
    ModelError,
    Piece,
    ProtocolError,
    Result,
    Sparsifier,
    SqsError,
    Stats,
)

DRAFT = Path(__file__).parent / "int8"
HELLO, END, CONTEXT = [39, 68, 75, 75, 78], 262, 128
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
FIXED = {"seed": 1, "temperature": 2, "max_tokens": 12, "ignore_eos": True}
STREAMED = [127, 234, 59, 61, 94, 201, 248, 259, 241, 201, 37, 194]
COUNTS = "prompt_tokens tokens passes drafted verified accepted resampled uplink_bits uplink_bytes downlink_bytes"
TRACED = {"position", "token", "kept", "support", "dropped", "clipped", "beta", "bits", "paper_bits", "verdict"}


class Nucleus:
    threshold = 0.25

    def __init__(self):
        self.calls = set()

    def select(self, q):
        self.calls.add("select")
        ranked = np.argsort(-q)
        return ranked[: np.searchsorted(np.cumsum(q[ranked]), 0.9) + 1]

    def commit(self, count):
        self.calls.add("commit")

    def rollback(self):
        self.calls.add("rollback")


def raised(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        assert isinstance(error, SqsError) and str(error)
        return error
    raise AssertionError(f"there was no {kind.__name__}")


def results(client):
    result = client.generate(prompt="Hello", raw=True, **FIXED)
    assert isinstance(result, Result) and isinstance(result.text, str)
    assert (result.token_ids, result.finish_reason, result.scheme, result.seed) == (STREAMED, "length", "coupled", 1)
    stats = result.stats
    assert isinstance(stats, Stats) and all(isinstance(getattr(stats, name), int) for name in COUNTS.split())
    assert (stats.prompt_tokens, stats.tokens, stats.reconnects, stats.local_from) == (5, 12, 0, None)
    assert (stats.model, stats.precision) == ("tiny", "fp32") and isinstance(stats.note, str)
    assert min(stats.first_token_s, stats.tokens_per_s, stats.paper_bits) >= 0


def prompts(client):
    assert client.chat(messages=MESSAGES, **FIXED).token_ids == client.generate(MESSAGES, **FIXED).token_ids
    assert client.room(prompt=HELLO) == client.room("Hello", raw=True) == CONTEXT - 5
    assert client.room("Hello") == client.room(MESSAGES[1:]) == CONTEXT - 23
    assert client.room("Hello", template_options={"enable_thinking": False}) == CONTEXT - 23 - len("(quick)")
    assert client.generate([1] * 125, max_tokens=None, scheme=None, ignore_eos=True).stats.tokens == 3


def streams(client):
    *pieces, last = client.stream(prompt=HELLO, **FIXED)
    assert [piece.token_id for piece in pieces] == last.result.token_ids == STREAMED and last.token_id is None
    assert all(isinstance(piece, Piece) and piece.result is None for piece in pieces)
    assert {piece.origin for piece in pieces} <= {"accepted", "corrected", "cloud"}
    assert "".join(piece.text for piece in [*pieces, last]) == last.result.text
    with closing(client.stream(HELLO, **FIXED)) as stream:
        assert next(stream).token_id == STREAMED[0]


def sampling(client):
    def tokens(**options):
        return client.generate(HELLO, **FIXED | options).token_ids

    for narrow in ({"temperature": 0}, {"top_k": 1}, {"top_p": 0.001}, {"min_p": 1.0}):
        assert tokens(**narrow) == [78] * 12, narrow
    for penalty in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
        assert tokens(temperature=0, **{penalty: 2.0}) != [78] * 12, penalty
    assert tokens(repeatable=True) == tokens(repeatable=False, scheme="cloud") == STREAMED
    ended = client.generate(HELLO, logit_bias={END: 100})
    assert (ended.text, ended.token_ids, ended.finish_reason) == ("", [END], "stop")
    assert tokens(logit_bias={END: 100}) == [END] * 12
    for stop in ("oo", ["x", "oo"]):
        stopped = client.generate(HELLO, temperature=0, stop=stop)
        assert (stopped.text, stopped.finish_reason) == ("", "stop")


def schemes(client):
    for scheme in ("auto", "coupled", "cloud"):
        assert client.generate(HELLO, scheme=scheme, **FIXED).token_ids == STREAMED
    for scheme, settings in {
        "c-sqs": {"alpha": 0.1, "eta": 0.05, "beta": 0.01, "budget": 400},
        "k-sqs": {"keep": 4, "draft_length": 3},
        "qs": {"resolution": 16},
        "program:Nucleus": {},
    }.items():
        records = []
        result = client.generate(HELLO, scheme=scheme, trace=records.append, **settings, **FIXED)
        assert (result.scheme, len(result.token_ids)) == (scheme, 12) and result.stats.uplink_bits > 0
        assert records and all(record.keys() >= TRACED for record in records)
        assert {record["verdict"] for record in records} <= {"accepted", "rejected", "unused"}
        assert scheme != "k-sqs" or {record["kept"] for record in records} == {4}
    own, records = Nucleus(), []
    client.generate(HELLO, scheme="c-sqs", sparsifier=own, trace=records.append, **FIXED)
    assert isinstance(own, Sparsifier) and own.calls == {"select", "commit", "rollback"}
    assert records[0]["beta"] == own.threshold
    *pieces, last = client.stream(HELLO, scheme="local", **FIXED)
    assert {piece.origin for piece in pieces} == {"local"} and last.result.stats.local_from == 0


def errors(client, cloud, key, broken, ca_file, absent):
    assert isinstance(raised(InputError, client.generate, HELLO, temperature=-1), ValueError)
    raised(InputError, client.generate, [1] * CONTEXT)
    with tempfile.TemporaryDirectory() as empty, Client(empty, cloud, api_key=key) as other:
        raised(ModelError, other.generate, HELLO)
    with Client(DRAFT, cloud, api_key=f"not-{key}") as other:
        raised(LinkError, other.generate, HELLO)
    with Client(DRAFT, broken, ca_file=ca_file) as other:
        assert raised(ProtocolError, other.generate, HELLO, scheme="cloud").code == 7
    with Client(DRAFT, absent, patience=1) as other:
        raised(LinkError, other.generate, HELLO)
        assert other.generate(HELLO, fallback="local", **FIXED).stats.local_from == 0


def environment(cloud, key):
    os.environ.update(SQS_DRAFT=str(DRAFT), SQS_CLOUD=cloud, SQS_API_KEY=key)
    client = Client()
    assert client.generate(HELLO, **FIXED).token_ids == STREAMED
    client.close()


async def awaited(cloud, settings):
    async with AsyncClient(draft=str(DRAFT), cloud=cloud, **settings) as client:
        plain, chat = await asyncio.gather(
            client.generate(prompt=HELLO, **FIXED), client.chat(messages=MESSAGES, **FIXED)
        )
        assert plain.token_ids == STREAMED and await client.room(prompt=HELLO) == CONTEXT - 5
        assert [piece async for piece in client.stream(prompt=MESSAGES, **FIXED)][-1].result.text == chat.text
        stream = client.stream(HELLO, **FIXED)
        assert (await anext(stream)).token_id == STREAMED[0]
        await stream.aclose()
    await AsyncClient(DRAFT, cloud).close()
    with Client(draft=DRAFT, cloud=cloud, **settings) as blocking:  # As in a notebook, where a loop is running.
        assert blocking.generate(HELLO, **FIXED).token_ids == STREAMED


def main(cloud, key, broken, ca_file, absent):
    settings = {"api_key": key, "ca_file": ca_file, "provider": "cpu", "threads": 1, "context": 64, "patience": 120.0}
    with Client(DRAFT, cloud, **settings) as client:
        for check in (results, prompts, streams, sampling, schemes):
            check(client)
        errors(client, cloud, key, broken, ca_file, absent)
    asyncio.run(awaited(cloud, settings))
    environment(cloud, key)
    print("all held")


if __name__ == "__main__":
    main(*sys.argv[1:])
