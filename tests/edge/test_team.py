"""`sqs-edge serve` for a team: each caller's scope, each key's share, reloading keys, metrics and the log."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from edge_runtime import Client
from parts import tiny
from parts.agents import BEARER, KEYS, api_at, edge, error_of
from parts.endpoints import HI, endpoint_on_a_thread, raw_post
from parts.running import PATIENCE, fetch, metric, serving, until
from parts.verifiers import saying, table_backend
from sqs_core.drafting.pool import TreePool

CODE = "4913QZXV7028JKWBFGMP"  # No character comes twice, so only a memory of it can guess any.
# How many wrong hints a pass has room for depends on how long passes have taken.
TIMED = ("first_token_s", "tokens_per_s", "drafted", "verified", "resampled", "note")
QUESTION = "Say the code that you were told, and nothing else."
ROUTES = {
    "completions": {"prompt": QUESTION, "max_tokens": 20},
    "chat/completions": {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 20},
    "responses": {"input": QUESTION, "max_output_tokens": 20},
}
CALLERS = {
    "key": lambda number: {"key": KEYS[number]},
    "user": lambda number: {"user": f"caller {number}"},
    "safety_identifier": lambda number: {"safety_identifier": f"caller {number}"},
    "prompt_cache_key": lambda number: {"prompt_cache_key": f"caller {number}"},
    "metadata.user_id": lambda number: {"metadata": {"user_id": f"caller {number}"}},
}


def ask(url, route="completions", key=KEYS[0], **fields):
    return fetch(f"{url}/{route}", ROUTES[route] | {"seed": 1} | fields, {"Authorization": f"Bearer {key}"})


@contextmanager
def telling_the_code(pair, keys=KEYS):
    """A fresh verifier whose every answer is the code, and an endpoint before it."""
    words = tiny.tokenizer()
    code = words.encode(CODE).ids

    def row(tokens):
        said = next((count for count in range(len(code) - 1, 0, -1) if list(tokens[-count:]) == code[:count]), 0)
        return 40.0 * (tiny.np.arange(tiny.SIZE) == code[said])

    with serving(table_backend(pair, row)) as cloud, endpoint_on_a_thread("", cloud, keys) as url:
        yield cloud, url


def observed(cloud, url, route="completions", **caller):
    """All that a reply says, but for what follows the clock. The rows that a first token took stand in for its time."""
    before = metric(cloud, "sqs_rows_total")
    ask(url, route, **caller, **{"max_output_tokens" if route == "responses" else "max_tokens": 1})
    rows = metric(cloud, "sqs_rows_total") - before
    reply = json.loads(ask(url, route, **caller).text)
    return {name: value for name, value in reply["sqs"].items() if name not in TIMED} | reply["usage"] | {"rows": rows}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("told_apart_by", CALLERS)
def test_a_caller_learns_nothing_of_anothers_text_and_keeps_its_own_gain(pair, route, told_apart_by):
    ann, bob = map(CALLERS[told_apart_by], (0, 1))
    with telling_the_code(pair) as ends:
        fresh = observed(*ends, route, **bob)
    with telling_the_code(pair) as ends:
        observed(*ends, route, **ann)
        assert observed(*ends, route, **bob) == fresh
        again = observed(*ends, route, **ann)
    assert again["accepted_from"]["history"] > 0 and again["passes"] < fresh["passes"]
    assert again["rows"] < fresh["rows"]


def test_callers_with_no_key_share_with_each_other_and_not_with_the_account_or_another_endpoint(pair):
    with telling_the_code(pair, keys=()) as (cloud, url), Client("", cloud) as own:
        own.generate(QUESTION, raw=True, max_tokens=20)
        first = observed(cloud, url)
        assert "history" not in first["accepted_from"] and "history" in observed(cloud, url)["accepted_from"]
        with endpoint_on_a_thread("", cloud) as other:
            assert "history" not in observed(cloud, other)["accepted_from"]


def test_the_drafts_caches_have_the_callers_scope(pair, cloud, monkeypatch):
    trees = []
    take = TreePool.take
    monkeypatch.setattr(TreePool, "take", lambda *given: trees.append(take(*given)) or trees[-1])
    with endpoint_on_a_thread(pair.draft, cloud) as url:
        for user in ("ann", "bob", "ann"):
            assert ask(url, scheme="k-sqs", user=user, max_tokens=3).status == 200
    assert trees[0] is trees[2] is not trees[1]


def test_one_key_cannot_take_the_places_of_the_others(pair):
    def active():
        return metric(url.removesuffix("/v1"), "sqs_edge_active_requests", BEARER)

    def hold(key, count):
        wanted = active() + count
        for _ in range(count):
            callers.enter_context(raw_post(url, {}, key, missing=1))
        until(lambda: active() == wanted)

    with serving(saying(pair, "ab")) as cloud, endpoint_on_a_thread("", cloud, KEYS) as url, ExitStack() as callers:
        hold(KEYS[0], 44)  # All but the 10 that are kept for each of the two other keys.
        refusal = ask(url)
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "1") and "this key has 44" in refusal.text
        hold(KEYS[1], 10)
        assert [ask(url, key=key).status for key in KEYS] == [429, 429, 200]
        callers.close()
        until(lambda: ask(url).status == 200)


def test_sighup_reloads_the_keys_and_an_answer_under_way_goes_on(slow, tmp_path):
    def reload(text, event):
        path.write_text(text)
        child.send_signal(signal.SIGHUP)
        until(lambda: event in "".join(child.log) or child.poll())

    def rows_run(key):
        before = metric(cloud, "sqs_rows_total")
        assert ask(url, key=key, prompt="secret " * 40, max_tokens=1).status == 200
        return metric(cloud, "sqs_rows_total") - before

    (path := tmp_path / "keys").write_text("ann\nbob\n")
    with serving(slow) as cloud, edge("--cloud", cloud, "--serve-key-file", path) as child:
        url = f"{child.url}/v1"
        cold = rows_run("ann")
        assert rows_run("bob") == cold
        slow.gate.clear()
        slow.entered.clear()
        with ThreadPoolExecutor() as pool:
            stream = pool.submit(ask, url, key="ann", stream=True)
            assert slow.entered.wait(PATIENCE)
            reload("cy\nbob\n", "keys reloaded")
            slow.gate.set()
            assert stream.result().text.endswith("data: [DONE]\n\n")
        assert ask(url, key="ann").status == 401
        assert rows_run("bob") < cold == rows_run("cy")  # Bob keeps his scope, and Cy does not get Ann's.
        reload("dee laptop\n", "line 1")
        assert ask(url, key="cy").status == 200


def test_one_id_is_in_the_reply_and_in_both_logs(pair, caplog):
    def lines(package, reply):
        """Other tests' servers log here too."""
        fields = [getattr(each, "fields", {}) for each in caplog.records if each.name.startswith(package)]
        return sum(each.get("request") == reply.headers["X-Request-Id"] for each in fields)

    caplog.set_level("INFO")
    with telling_the_code(pair) as (_, url):
        reply, refusal = ask(url, n=2), ask(url, n=0)
        assert json.loads(reply.text)["id"] == f"cmpl-{reply.headers['X-Request-Id']}"
        assert lines("edge_runtime", reply) == lines("edge_runtime", refusal) == 1
        until(lambda: lines("cloud_verifier", reply) == 2)


def test_health_is_open_and_metrics_and_the_log_hold_causes_and_counts_but_no_text_or_key(real):
    def tokens():
        return metric(real.url, "sqs_edge_tokens_total", BEARER)

    assert fetch(f"{real.url}/health", headers={"Host": "balancer.test"}).status == 200
    assert fetch(f"{real.url}/metrics").status == 401
    before = tokens()
    fetch(f"{real.url}/v1/embeddings?private", headers=BEARER)
    fetch(f"{real.url}/v1/models/m?private", headers={"Authorization": "Bearer private"})
    error_of(real.url, "chat/completions", messages=HI, temperature="private")
    error_of(real.url, "responses", input="private", tools=[{"type": "function", "name": "private"}] * 2)
    said = {"model": "private", "input": "private", "user": "private", "max_output_tokens": 3}
    reply = api_at(real.url, KEYS[2]).responses.create(**said, extra_body={"ignore_eos": True})
    until(lambda: reply._request_id in real.log[-1])
    lines = [json.loads(line) for line in real.log[-5:]]
    assert [tuple(map(line.get, ("status", "key", "path", "param", "error"))) for line in lines] == [
        (404, 1, "/v1/embeddings", None, lines[0]["error"]),
        (401, 0, "/v1/models/m", None, "the API key is wrong"),
        (400, 1, "/v1/chat/completions", "temperature", "temperature must be a valid number"),
        (400, 1, "/v1/responses", "tools", "two tools are named"),
        (200, 3, None, None, None),
    ]
    assert lines[0]["error"].startswith("there is no such route")
    assert lines[-1]["tokens"] == tokens() - before == 3
    assert metric(real.url, "sqs_edge_requests_total", BEARER, route="unknown", status="404") == 1
    written = "".join(real.log) + fetch(f"{real.url}/metrics", headers=BEARER).text
    assert "private" not in written and "key-of" not in written
