"""A user's program, which calls all of the released Python API. It stops with a traceback if anything differs.

Usage: program.py CLOUD KEY BROKEN CA_FILE ABSENT STUCK. CLOUD serves bundles/fp32 with template.jinja, and asks for
KEY. BROKEN serves over TLS, signed by CA_FILE, and its model fails. Nothing answers at ABSENT. STUCK sends no token.
"""

import asyncio
import json
import math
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
    Logprob,
    ModelError,
    Piece,
    ProtocolError,
    Result,
    Sparsifier,
    SqsError,
    Stats,
    ToolCall,
)

DRAFT = Path(__file__).parent / "bundles/int8"
HELLO, END, CONTEXT = [39, 68, 75, 75, 78], 262, 128
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
FIXED = {"seed": 1, "temperature": 2, "max_tokens": 12, "ignore_eos": True}
STREAMED = [127, 234, 59, 61, 94, 201, 248, 259, 241, 201, 37, 194]
COUNTS = "prompt_tokens tokens passes drafted verified accepted resampled uplink_bits uplink_bytes downlink_bytes"
TRACED = {"position", "token", "kept", "support", "dropped", "clipped", "beta", "bits", "paper_bits", "verdict"}
LOGPROB = -1.1544  # Of "o" after HELLO.
SOURCES = {"draft", "text", "prediction", "history", "rows", "grammar"}
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
NO_SPACE = {"temperature": 0, "logit_bias": {197: -100, 198: -100, 201: -100, 220: -100}}
ASK = [{"role": "user", "content": "Hi"}]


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
    assert client.room("Hello") == client.room(MESSAGES[1:]) == CONTEXT - 8
    assert client.room("Hello", template_options={"reasoning_effort": "high"}) == CONTEXT - 8 - len("<think>")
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


def hints(client):
    assert client.generate(HELLO, cache_scope="one", token_timeout=120, **FIXED).token_ids == STREAMED
    *pieces, last = client.stream(HELLO, temperature=0, max_tokens=40, prediction="o" * 40, cache_scope="another")
    stats = last.result.stats
    assert last.result.text == "o" * 40
    assert stats.accepted_from.keys() <= SOURCES and sum(stats.accepted_from.values()) == stats.accepted > 0
    assert all((piece.source in SOURCES) == (piece.origin == "accepted") for piece in pieces)


def logprobs(client):
    *pieces, last = client.stream(HELLO, logprobs=2, temperature=0, max_tokens=3)
    assert [piece.logprob for piece in pieces] == last.result.logprobs
    first = last.result.logprobs[0]
    assert isinstance(first, Logprob) and (first.token_id, first.text, tuple(first.bytes)) == (78, "o", (111,))
    assert len(first.top) == 2 and first.top[0].token_id == 78 and first.top[1].logprob < first.logprob
    assert math.isclose(first.logprob, LOGPROB, abs_tol=1e-3)
    assert client.generate(HELLO, **FIXED).logprobs is None
    raised(InputError, client.generate, HELLO, logprobs=21)


def schemas(client):
    result = client.chat(ASK, json_schema=SCHEMA, **NO_SPACE)
    assert json.loads(result.text) in ({"n": 1}, {"n": 2}) and result.finish_reason == "stop"


def tools(client):
    for choice, names in (("required", "fg"), ({"type": "function", "function": {"name": "g"}}, "g")):
        *pieces, last = client.stream(ASK, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, **NO_SPACE)
        (call,) = last.result.tool_calls
        assert isinstance(call, ToolCall) and call.id and call.name in names and "n" in json.loads(call.arguments)
        assert [each for piece in [*pieces, last] for each in piece.tool_calls] == [call]
        assert last.result.finish_reason == "tool_calls"
    called = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    turn = [{"role": "assistant", "tool_calls": [called]}, {"role": "tool", "tool_call_id": call.id, "content": "3"}]
    assert client.chat(ASK + turn, tools=TOOLS, tool_choice="auto", max_tokens=2).tool_calls == []
    assert client.room(ASK, tools=TOOLS, tool_choice="none") == client.room(ASK) == client.room(ASK, tools=TOOLS) + 6


def reasoning(client):
    thinking = {"reasoning_effort": "high", "logit_bias": {78: 100}, "max_tokens": 3}
    *pieces, last = client.stream(ASK, split_reasoning=True, **thinking)
    assert (last.result.reasoning, last.result.text) == ("ooo", "")
    assert "".join(piece.reasoning for piece in [*pieces, last]) == "ooo"
    whole = client.chat(ASK, **thinking)
    assert whole.reasoning == "" and whole.text.endswith("ooo")


def templates(client):
    assert client.room(ASK, add_generation_prompt=False) == client.room(ASK) + 1
    begun = [*ASK, {"role": "assistant", "content": "So"}]
    assert client.room(begun, continue_final_message=True) == client.room(ASK) - 2
    assert client.room([ASK[0] | {"name": "Ada"}]) == client.room(ASK) - 3


def errors(client, cloud, key, broken, ca_file, absent, stuck):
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
    with Client(cloud=stuck) as other:
        raised(LinkError, other.generate, HELLO, token_timeout=0.1)


def environment(cloud, key):
    os.environ.update(SQS_DRAFT=str(DRAFT), SQS_CLOUD=cloud, SQS_API_KEY=key)
    client = Client()
    assert client.generate(HELLO, **FIXED).token_ids == STREAMED
    client.close()


async def awaited(cloud, settings):
    async with AsyncClient(draft=str(DRAFT), cloud=cloud, draft_cache_mb=8, **settings) as client:
        assert await client.load_draft(scheme="coupled") is None
        assert (await client.generate(HELLO, scheme="coupled", logprobs=0, **FIXED)).token_ids == STREAMED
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


def main(cloud, key, broken, ca_file, absent, stuck):
    settings = {"api_key": key, "ca_file": ca_file, "provider": "cpu", "threads": 1, "context": 64, "patience": 120.0}
    with Client(DRAFT, cloud, **settings) as client:
        for check in (results, prompts, streams, sampling, schemes):
            check(client)
        errors(client, cloud, key, broken, ca_file, absent, stuck)
    with Client(cloud=cloud, api_key=key) as client:  # It has no draft.
        assert client.load_draft() is None
        for check in (hints, logprobs, schemas, tools, reasoning, templates):
            check(client)
    asyncio.run(awaited(cloud, settings))
    environment(cloud, key)
    print("all held")


if __name__ == "__main__":
    main(*sys.argv[1:])
