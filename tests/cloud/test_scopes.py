"""What one caller's text can show another, over raw sockets."""

import pytest

from parts.peers import verifier
from parts.running import Gated, fetch, until
from parts.verifiers import saying
from sqs_core.wire import messages as m

PROMPT = {"tokens": tuple(range(40)), "prompt_length": 40, "max_length": 70, "cloud_hints": True}


@pytest.fixture
def site(pair):
    backend = Gated(saying(pair, "The code of the vault is 7 4 1 9, and nobody else may know it or guess it at all."))
    backend.backend.takes_trees = lambda *_: False
    with verifier(backend) as made:
        made.backend = backend
        yield made


def seen(site, peer, **changes):
    """All that could tell a caller of an earlier one: the prompt's cached tokens, and who guessed the answer."""
    site.backend.passes.clear()
    passes = peer.passes(site.open(**PROMPT | changes))
    return site.backend.passes[0][0][0], sum(message.sources.count(m.Source.HISTORY) for message in passes)


def forget(site, scope, key="a"):
    return fetch(f"{site.url}/v1/forget", {"scope": scope}, {"Authorization": f"Bearer {key}"})


def test_a_request_with_no_scope_shares_with_its_own_socket_alone(site):
    owner = site.connect()
    assert seen(site, owner) == (0, 0)
    assert seen(site, site.connect()) == (0, 0)
    assert min(seen(site, owner)) > 10


def test_a_socket_that_closes_leaves_nothing_of_its_own_scope(site):
    seen(site, peer := site.connect())
    assert site.metric("sqs_cache_kept_bytes") > 0
    site.call(peer.socket.close())
    until(lambda: site.metric("sqs_cache_kept_bytes") == 0)


def test_a_named_scope_is_shared_within_its_key_until_that_key_forgets_it(site):
    assert seen(site, site.connect(), scope=171) == seen(site, site.connect("b"), scope=171) == (0, 0)
    assert forget(site, f"{171:016x}", key="b").status == forget(site, f"{172:016x}").status == 204
    assert min(seen(site, site.connect(), scope=171)) > 10
    assert forget(site, f"{171:016X}").status == 204
    assert seen(site, site.connect(), scope=171) == (0, 0)


@pytest.mark.parametrize("scope", [171, None, "ab", "-000000000000001", "0x000000000000ab"])
def test_forgetting_names_the_shape_of_its_body(site, scope):
    refused = forget(site, scope)
    assert refused.status == 400 and "16 hex digits" in refused.text


def test_forgetting_needs_the_key(site):
    assert forget(site, "0" * 16, key="c").status == 401
