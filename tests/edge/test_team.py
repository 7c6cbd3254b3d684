"""`sqs-edge serve` for a team: each key's caches, health, metrics and the log."""

import json
from contextlib import aclosing

import pytest

from edge_runtime import InputError
from edge_runtime.endpoint.server import Endpoint
from edge_runtime.runtime import Runtime
from parts.agents import BEARER, KEYS, api_at, error_of, post
from parts.endpoints import HI
from parts.running import background, fetch, metric, until
from parts.verifiers import hold_to_protocol_1
from sqs_core.plumbing.web.keys import Keys
from sqs_core.plumbing.web.listening import listening


def test_each_key_has_caches_of_its_own(real):
    def rows_run(key):
        before = metric(real.cloud, "sqs_rows_total")
        api_at(real.url, key).completions.create(model="m", prompt="secret " * 40, max_tokens=1)
        return metric(real.cloud, "sqs_rows_total") - before

    assert [rows_run(KEYS[index]) >= 280 for index in (0, 0, 1, 2, 1)] == [True, False, True, True, False]


def test_health_is_open_and_metrics_and_the_log_hold_counts_but_no_text_or_key(real):
    def tokens():
        return metric(real.url, "sqs_edge_tokens_total", BEARER)

    assert fetch(f"{real.url}/health", headers={"Host": "balancer.test"}).status == 200
    assert fetch(f"{real.url}/metrics").status == 401
    before = tokens()
    fetch(f"{real.url}/v1/private", headers=BEARER)
    fetch(f"{real.url}/v1/models/private?private", headers={"Authorization": "Bearer private"})
    error_of(real.url, "chat/completions", messages=HI, private="private")
    said = {"model": "private", "input": "private", "max_output_tokens": 3, "extra_body": {"ignore_eos": True}}
    reply = api_at(real.url, KEYS[2]).responses.create(**said)
    until(lambda: reply.id in real.log[-1])
    lines = [json.loads(line) for line in real.log[-4:]]
    routes = ["unknown", "/v1/models/{name}", "/v1/chat/completions", "/v1/responses"]
    assert [line["route"] for line in lines] == routes
    assert [(line["status"], line["key"]) for line in lines] == [(404, 1), (401, 0), (400, 1), (200, 3)]
    assert lines[-1]["tokens"] == tokens() - before == 3
    assert metric(real.url, "sqs_edge_requests_total", BEARER, route="unknown", status="404") == 1
    written = "".join(real.log) + fetch(f"{real.url}/metrics", headers=BEARER).text
    assert "private" not in written and "key-of" not in written


def test_a_verifier_with_no_scopes_serves_one_key_and_not_several(scripted, monkeypatch):
    scripted.script = "Yes."
    hold_to_protocol_1(monkeypatch, scripted.cloud)
    with background() as there:

        async def start(keys):
            runtime = await there.stack.enter_async_context(aclosing(Runtime(cloud=scripted.cloud)))
            assert (await runtime.targets.get(refresh=True)).info.protocol_versions == (1,)
            app = Endpoint(runtime, "table", {}, Keys(keys), [], []).app
            return await there.stack.enter_async_context(listening(app, "127.0.0.1", 0))

        assert post(there.call(start(KEYS[:1])), "responses", input="Hi").output_text == "Yes."
        with pytest.raises(InputError, match="several keys"):
            there.call(start(KEYS))
