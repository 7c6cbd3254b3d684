"""The protocol as another client would meet it: one raw socket, and request after request."""

import asyncio
import hashlib
import json
import logging
from dataclasses import replace

import aiohttp
import pytest

from cloud_verifier.serving import admission
from parts import fuzzing
from parts.peers import verifier
from parts.running import PATIENCE, until
from sqs_core.wire import messages as m
from sqs_core.wire.errors import Code

HINTS = m.Hints(1, (m.Hint(0, 1, 1),))


@pytest.fixture
def site(slow):
    with verifier(slow) as made:
        yield made


def refusal(site, **options):
    with pytest.raises(aiohttp.WSServerHandshakeError) as caught:
        site.connect(**options)
    return caught.value.status, caught.value.headers[m.REASON_HEADER]


def test_one_socket_carries_request_after_request(site):
    peer = site.connect()
    assert peer.socket.protocol == m.SUBPROTOCOL
    texts = [peer.text(seed=seed, repeatable=True) for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_an_edge_of_protocol_1_is_told_to_upgrade(site):
    advice = "the edge speaks protocol 1 and the verifier protocol 2: upgrade sqs-sd on the edge"
    assert refusal(site, protocols=[]) == (426, advice)
    peer = site.connect()
    peer.send(b"\x01\x01" + peer.codec.encode(site.open())[2:])
    assert peer.answer() == [m.Failure(Code.UNSUPPORTED_VERSION, advice)]


def test_a_request_that_leaves_the_mode_to_the_verifier_streams(site):
    peer = site.connect()
    assert peer.text(mode=m.Mode.EITHER, repeatable=True) == peer.text(repeatable=True)


def test_a_cancel_is_answered_without_waiting_for_the_pass(site, slow):
    peer = site.connect()
    expected = peer.text(seed=5, repeatable=True)
    slow.gate.clear()
    slow.entered.clear()
    peer.send(site.open(400))
    assert slow.entered.wait(PATIENCE)
    peer.send(m.Cancel(), m.Cancel(), site.open(seed=5, repeatable=True))
    _, failure = peer.answer()
    assert (failure.code, failure.retry_ms) == (Code.CANCELLED, 0)
    slow.gate.set()
    assert [token for message in peer.answer()[1:] for token in message.tokens] == expected


def test_every_open_gets_one_last_frame_in_order_however_cancels_race(site, slow):
    slow.delay = 0
    peer = site.connect()
    for _ in range(40):
        peer.send(site.open(2), HINTS, m.Cancel(), site.open(target=1), m.Cancel())
    for _ in range(40):
        first, *_, last = peer.answer()
        assert isinstance(first, m.Ready)
        assert last.code == Code.CANCELLED if isinstance(last, m.Failure) else last.finish
        assert [message.code for message in peer.answer()] == [Code.WRONG_TARGET]
    assert len(peer.text()) == 6
    assert site.metric("sqs_requests_total") == 81


def test_an_open_with_no_cancel_ends_the_request_before_it(site):
    peer = site.connect()
    peer.hold()
    peer.send(site.open())
    assert [message.code for message in peer.answer()] == [Code.OUT_OF_ORDER]
    assert peer.answer()[-1].finish == m.Finish.LENGTH


def test_an_edge_that_opens_and_never_reads_cannot_pile_up_answers():
    conversation = fuzzing.SteppedScheduler().new_conversation()
    for _ in range(8):
        conversation.receive(fuzzing.open_frame(m.Mode.STREAM), 0)
    with pytest.raises(ConnectionError):
        conversation.receive(fuzzing.open_frame(m.Mode.STREAM), 0)


def test_frames_that_come_between_requests_are_dropped(site):
    peer = site.connect()
    for _ in range(2):
        peer.send(HINTS, m.Cancel(), m.Alone(), m.Draft(9, ()), m.Prediction((1, 2)))
        assert len(peer.text()) == 6
    assert site.metric("sqs_requests_total") == 2


def test_a_failure_of_one_request_leaves_the_socket_open(slow):
    with verifier(slow, prompt_tokens=2, hint_frames_per_s=20) as site:
        peer = site.connect()
        for messages, code in [
            ([site.open(target=1)], Code.WRONG_TARGET),
            ([site.open(digest=int(site.info.digest, 16) ^ 1)], Code.WRONG_TARGET),
            ([site.open(9999)], Code.INVALID_REQUEST),
            ([site.open(tokens=(1, 2, 3), prompt_length=3)], Code.TOO_LARGE),
            ([site.open(mode=m.Mode.ROUNDS), HINTS], Code.OUT_OF_ORDER),
            ([site.open(400), *[HINTS] * 200], Code.TOO_FAST),
        ]:
            peer.send(*messages)
            assert peer.answer()[-1].code == code
        peer.send(site.open(digest=int(site.info.digest, 16)), *[HINTS] * 15)  # Its allowance of hints is its own.
        assert peer.answer()[-1].finish == m.Finish.LENGTH


def test_a_request_that_sends_no_round_is_ended_and_its_socket_stays(slow):
    with verifier(slow, idle_s=0.1) as site:
        peer = site.connect()
        peer.hold()
        assert peer.answer()[-1].code == Code.IDLE
        assert len(peer.text()) == 6


@pytest.mark.parametrize("under_way", [False, True])
def test_a_malformed_frame_closes_the_socket(site, under_way):
    frames = {b"": Code.MALFORMED, "text": Code.MALFORMED, b"\x7f": Code.MALFORMED}
    frames |= {b"\x05\x00": Code.MALFORMED} if under_way else {b"\x01\x02": Code.MALFORMED}
    for frame, code in (frames | {bytes(m.MAX_FRAME + 1): Code.TOO_LARGE}).items():
        peer = site.connect()
        if under_way:
            peer.hold()
        peer.send(frame)
        assert [message.code for message in peer.answer()] == [code] and peer.is_closed_next()
    until(lambda: site.metric("sqs_active_requests") == 0)


def test_a_request_resumed_elsewhere_leaves_its_old_socket_of_use(site):
    old = site.connect()
    old.hold(request_id=77)
    site.connect().hold(request_id=77, scope=5)  # Another caller's, who may have read the id in a log.
    assert site.metric("sqs_active_requests") == 2
    site.connect().hold(request_id=77)
    assert old.answer()[-1].code == Code.REPLACED
    assert len(old.text()) == 6


def test_a_cancelled_requests_cache_serves_its_own_scope_only(site, slow):
    prompt = {"max_length": 44, "tokens": tuple(range(40)), "prompt_length": 40}
    peer = site.connect()
    peer.hold(**prompt, scope=7)
    peer.send(m.Draft(40, ()))
    assert isinstance(peer.codec.decode(peer.receive().data), m.Verdict)
    peer.send(m.Cancel())
    assert peer.answer()[-1].code == Code.CANCELLED
    starts = []
    for scope in (8, 0, 7):
        slow.passes.clear()
        peer.text(**prompt, scope=scope)
        starts.append(slow.passes[0][0][0])
    assert starts == [0, 0, 39]


def test_a_keys_limit_counts_requests_and_not_idle_sockets(slow):
    with verifier(slow, requests_per_key=1) as site:
        first, second = site.connect(), site.connect()
        first.hold()
        second.send(site.open())
        (failure,) = second.answer()
        assert (failure.code, failure.retry_ms) == (Code.OVERLOADED, 1000) and "limit of 1 requests" in failure.reason
        assert site.connect("b").text()
        first.send(m.Cancel(), site.open())  # The place is free as soon as the Cancel is read.
        assert first.answer()[-1].code == Code.CANCELLED and first.answer()[-1].finish


def test_the_longest_idle_socket_makes_room_and_a_busy_one_never_does(slow):
    with verifier(slow, connections=3) as site:
        busy, newer, older = (site.connect() for _ in range(3))
        busy.hold()
        assert older.text() and newer.text()
        site.connect().hold()
        assert older.is_closed_next()
        newer.hold()
        assert refusal(site) == (503, "the verifier is at its limit of 3 connections")


def test_a_new_socket_has_time_for_its_first_open_unless_its_key_hoards_them(slow, monkeypatch):
    monkeypatch.setattr(admission, "_FIRST_OPEN_GRACE_S", PATIENCE)
    with verifier(slow, connections=2, requests_per_key=1) as site:
        first, second = site.connect(), site.connect()
        site.connect("b")
        assert first.is_closed_next()
        assert refusal(site)[0] == 503
        monkeypatch.setattr(admission, "_FIRST_OPEN_GRACE_S", 0)
        site.connect()
        assert second.is_closed_next()


def test_an_idle_socket_answers_pings(site):
    peer = site.connect()
    assert peer.text()
    site.call(peer.socket.ping(b"there?"))
    assert peer.receive()[:2] == (aiohttp.WSMsgType.PONG, b"there?")
    assert site.metric("sqs_idle_sockets") == 1


def test_an_idle_socket_is_closed_in_time_with_no_frame_and_no_count(slow):
    with verifier(slow, idle_socket_s=0.1) as site:
        assert site.connect().is_closed_next()
        assert site.metric("sqs_requests_total") == site.metric("sqs_idle_sockets") == 0


def test_a_drain_closes_idle_sockets_and_lets_requests_end(slow):
    with verifier(slow, drain_s=10 * PATIENCE) as site:
        idle, busy, hasty = (site.connect() for _ in range(3))
        busy.hold()
        hasty.hold()
        drained = asyncio.run_coroutine_threadsafe(site.verifier.drain(), site.loop)
        assert idle.is_closed_next()
        assert refusal(site) == (503, "the verifier is stopping")
        hasty.send(site.open())
        assert [hasty.answer()[-1].code for _ in range(2)] == [Code.OUT_OF_ORDER, Code.UNAVAILABLE]
        assert hasty.is_closed_next() and not drained.done()
        busy.send(m.Alone())
        assert busy.answer()[-1].finish == m.Finish.LENGTH and busy.is_closed_next()
        drained.result(PATIENCE)


def test_a_restarting_engine_sends_a_lasting_socket_elsewhere(site, slow):
    peer = site.connect()
    slow.available = False
    peer.send(site.open())
    (failure,) = peer.answer()
    assert failure.code == Code.UNAVAILABLE and failure.retry_ms and peer.is_closed_next()


def test_a_wrong_key_is_named_in_a_header(site):
    assert refusal(site, key="c") == (401, "the API key is wrong")


def test_each_request_has_its_own_log_line_and_metrics(site, caplog):
    caplog.set_level(logging.INFO, "cloud_verifier")
    peer = site.connect("b")
    peer.text(request_id=1)
    peer.hold(request_id=2)
    peer.send(m.Cancel())
    peer.answer()
    peer.hold(request_id=3)
    site.call(peer.socket.close())
    until(lambda: site.metric("sqs_request_seconds_count") == 3)
    lines = until(lambda: (found := [r.fields for r in caplog.records if r.msg == "request"])[2:] and found)
    assert [(int(line["request"], 16), line["outcome"], line["tokens"], line["key"]) for line in lines] == [
        (1, "length", 6, 2),
        (2, "cancelled", 0, 2),
        (3, "disconnected", 0, 2),
    ]
    assert site.metric("sqs_first_token_seconds_count") == site.metric("sqs_requests_total", outcome="cancelled") == 1


def test_a_refusal_is_logged_under_its_id_with_its_cause_and_no_text_of_the_caller(site, caplog):
    caplog.set_level(logging.INFO, "cloud_verifier")
    peer = site.connect()
    peer.passes(site.open(9999, request_id=5))
    assert "private" in peer.passes(site.open(request_id=6, grammar="start: private", ignore_eos=False))[-1].reason
    lines = until(lambda: (found := [r.fields for r in caplog.records if r.msg == "request"])[1:] and found)
    assert [(int(line["request"], 16), line["cause"]) for line in lines] == [
        (5, "10000 tokens do not fit the context of 512"),
        (6, "the grammar is invalid"),
    ]


def test_the_info_names_the_tokenizer_that_is_served(site):
    info = json.loads(site.get("v1/info"))
    assert info["tokenizer_sha256"] == hashlib.sha256(site.get("v1/tokenizer").encode()).hexdigest()
    assert len(info["digest"]) == 16 and int(info["digest"], 16)


def test_the_digest_follows_what_shapes_a_request_and_nothing_else(site):
    def digest(tokenizer=b"{}", **changes):
        return replace(site.info, **changes).with_digest(tokenizer).digest

    changed = [
        digest(b"{ }"),
        digest(vocabulary=replace(site.info.vocabulary, chat_template="other")),
        digest(vocabulary=replace(site.info.vocabulary, end_tokens=(1,))),
        digest(model="other"),
        digest(precision="int4"),
        digest(context_length=256),
        digest(limits={"prompt_tokens": 9}),
        digest(sampling={"top_k": 20}),
    ]
    assert len({digest(), *changed}) == 1 + len(changed)
    assert digest(runtime="other", limits=site.info.limits | {"connections": 1, "cache_bytes": 1}) == digest()
