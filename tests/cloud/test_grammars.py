"""Grammars and log-probabilities on a real verifier, through raw sockets."""

import json
import os
from dataclasses import replace

import jsonschema
import pytest

from cloud_verifier.backends.onnx import OnnxBackend
from parts import tiny
from parts.peers import verifier
from parts.running import Gated, descendants, until
from parts.schemas import SCHEMAS
from sqs_core.method.sampling import Sampling
from sqs_core.wire import messages as m
from sqs_core.wire.errors import Code

TOKENIZER = tiny.tokenizer()
FORM = 'start: /[0-9]/ "DEF, the first: " /[a-f]{6}/ "; the second: " /[0-9]{6}/'
# Left alone, random weights seldom close a string or a list.
CLOSING = Sampling(logit_bias=tuple(sorted((TOKENIZER.token_to_id(mark), 5.0) for mark in '"]},')))


@pytest.fixture(scope="module")
def site(pair):
    with verifier(OnnxBackend(pair.target, threads=1)) as made:
        yield made


def ask(site, grammar, count=64, **changes):
    return site.open(count, grammar=grammar, ignore_eos=False, **changes)


def tokens_of(passes):
    assert not isinstance(passes[-1], m.Failure), passes[-1]
    return [token for message in passes for token in message.tokens]


def workers():
    return descendants(os.getpid(), "mask_worker.py")


def test_every_answer_that_stops_fits_its_schema(site):
    peer = site.connect()
    stopped = set()
    for seed in range(200):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        compact = json.dumps(schema | {"x-guidance": {"whitespace_flexible": False}})
        passes = peer.passes(ask(site, f"start: %json {compact}", 120, seed=seed, sampling=CLOSING, cloud_hints=True))
        text = TOKENIZER.decode(tokens_of(passes))
        if passes[-1].finish == m.Finish.STOP:
            jsonschema.validate(json.loads(text), schema)
            stopped.add((seed, text))
    assert len(stopped) > 170 and len({text for _, text in stopped}) > 100
    assert len({seed % len(SCHEMAS) for seed, _ in stopped}) == len(SCHEMAS) == 20


def test_forced_tokens_are_hints_that_save_passes_and_change_nothing(site):
    peer = site.connect()
    plain, hinted = (peer.passes(ask(site, FORM, repeatable=True, cloud_hints=on)) for on in (False, True))
    assert tokens_of(plain) == tokens_of(hinted) and len(plain) == len(tokens_of(plain))
    forced = sum(message.sources.count(m.Source.GRAMMAR) for message in hinted)
    assert forced >= 10 and len(hinted) <= len(plain) - forced


def test_a_resumed_request_carries_on_inside_its_grammar(site):
    peer = site.connect()
    first = ask(site, FORM, repeatable=True, cloud_hints=True)
    whole = tokens_of(peer.passes(first))
    for cut in range(1, len(whole)):
        assert tokens_of(peer.passes(replace(first, tokens=(*first.tokens, *whole[:cut])))) == whole[cut:]


def test_the_length_limit_cuts_forced_text(site):
    passes = site.connect().passes(ask(site, FORM, 5, cloud_hints=True))
    assert TOKENIZER.decode(tokens_of(passes))[1:] == "DEF, the " and passes[-1].finish == m.Finish.LENGTH


DEEP = {"$ref": "#/$defs/0", "$defs": {n: {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {7000: {}}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"grammar": 'start: %json {"type": "nothing"}'}, "nothing"),
        ({"grammar": "start: %json " + json.dumps(DEEP)}, "too deep"),  # It overflows llguidance's stack.
        ({"tokens": (0, 70)}, "does not fit the grammar"),
        ({"ignore_eos": True}, "ignore_eos"),
    ],
    ids=["invalid", "deep", "resumed", "endless"],
)
def test_a_bad_grammar_fails_its_own_request_alone(site, changes, words):
    peer = site.connect()
    (failure,) = peer.passes(replace(ask(site, FORM), **changes))
    assert (failure.code, failure.retry_ms) == (Code.INVALID_REQUEST, 0) and words in failure.reason
    assert peer.passes(ask(site, FORM))[-1].finish == m.Finish.STOP


SLOW = "start: /[ab]/ part{90000}\npart: /c{9000}/"  # After one token, llguidance spells out all the forced text.


def test_a_slow_grammar_delays_no_other_request_and_no_process_outlives_the_verifier(pair):
    before = workers()
    with verifier(OnnxBackend(pair.target, threads=1), grammar_s=600) as site:
        other = site.connect()
        other.text()
        assert workers() <= before
        slow = site.connect()
        slow.send(ask(site, SLOW))
        assert [type(slow.codec.decode(slow.receive().data)) for _ in range(2)] == [m.Ready, m.Tokens]
        assert len(other.text(count=20)) == 20 and other.passes(ask(site, FORM))[-1].finish == m.Finish.STOP
        slow.send(m.Cancel())
        assert [message.code for message in slow.answer()] == [Code.CANCELLED]  # It had got no further.
        started = workers() - before
    assert len(started) >= 2
    until(lambda: not any(each.is_running() for each in started) and workers() <= before)  # A zombie counts as running.


def test_a_grammar_has_a_time_limit(pair):
    with verifier(OnnxBackend(pair.target, threads=1), grammar_s=0.3) as site:
        failure = site.connect().passes(ask(site, SLOW))[-1]
    assert failure.code == Code.INVALID_REQUEST and "took over 0.3 s" in failure.reason


@pytest.mark.parametrize("scopes", [(0, 0, 0), (1, 2, 3)])
def test_the_turns_of_interleaved_agents_prefill_only_their_new_tokens(pair, scopes):
    """They share a long system prompt, so each one's cache tempts the others."""
    backend = Gated(OnnxBackend(pair.target, threads=1))
    chats = [[*tiny.some_tokens(300), *[agent] * 12] for agent in range(3)]
    with verifier(backend) as site:
        peer = site.connect()
        for turn in range(4):
            for chat, scope in zip(chats, scopes, strict=True):
                backend.passes.clear()
                sizes = {"prompt_length": len(chat), "max_length": len(chat) + 8}
                answer = peer.text(tokens=tuple(chat), scope=scope, **sizes)
                if turn >= (1 if scope else 2):
                    assert backend.passes[0][0][0] == len(chat) - 21  # The answer's last token was never run.
                chat += [*answer, *[turn] * 20]
