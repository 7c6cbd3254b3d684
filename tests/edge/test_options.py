"""A request's options: their one declaration, whose sampling settings count, and which seeds are reported."""

import json
import re

import pytest
from click.testing import CliRunner

from cloud_verifier.backends.onnx import OnnxBackend
from edge_runtime import Client, InputError
from edge_runtime.cli import generate
from parts import tiny
from parts.running import ROOT, run, serving

SHORT = {"max_tokens": 20, "ignore_eos": True}
OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


def test_a_type_checker_sees_each_keyword(tmp_path):
    (tmp_path / "program.py").write_text(
        "from edge_runtime import AsyncClient, Client\n"
        "Client().generate('Hi', scheme='qs', stop='.', keep=None, temperature=0.5).text.upper()\n"
        "Client().generate('Hi', temperature='hot')\n"
        "AsyncClient().stream('Hi', max_token=3)\n"
    )
    report = run("mypy", "--follow-imports=silent", tmp_path / "program.py", cwd=ROOT).out
    assert re.findall(r"program.py:(\d): error: .*?\"(\w+)\"", report) == [("3", "temperature"), ("4", "max_token")]


def test_the_id_of_a_request_is_no_option(client):
    with pytest.raises(InputError, match="no option 'request_id'"):
        client.generate("Hi", request_id=1)


def test_sampling_is_the_requests_then_the_checkpoints_then_ours(client, tmp_path):
    own = {"temperature": 1.5, "top_k": 3, "repetition_penalty": 1.2}
    source = tiny.checkpoint(tmp_path / "target", template=tiny.TEMPLATE)  # The weights that `client` talks to.
    (source / "generation_config.json").write_text(json.dumps({"do_sample": True, **own}))
    bundle = tiny.bundle(source)
    with serving(OnnxBackend(bundle, threads=1)) as url, Client(bundle.folder, url, threads=1) as other:
        for given in ({}, {"top_k": 0}, {"temperature": 0.7, **OFF}):
            result = other.generate("Hi", seed=1, **given, **SHORT)
            assert result.token_ids == client.generate("Hi", seed=1, **own | given, **SHORT).token_ids
            assert result.stats.sampling == OFF | own | given
        assert other.generate("Hi", scheme="local", max_tokens=1).stats.sampling == OFF | own
        done = CliRunner().invoke(generate, ["Hi", "--json", "--max-tokens=1", "--top-k=5", "--cloud", url])
    assert json.loads(done.stdout)["stats"]["sampling"] == OFF | own | {"top_k": 5}
    assert client.generate("Hi", max_tokens=1).stats.sampling == OFF | {"temperature": 0.7}


@pytest.mark.parametrize("scheme", ["auto", "c-sqs", "local"])
def test_a_seed_is_reported_only_if_it_repeats_its_text(client, scheme):
    for options in ({}, {"temperature": 0}, {"seed": 1, "repeatable": False}):
        assert client.generate("Hi", scheme=scheme, **options, **SHORT).seed is None
    first = client.generate("Hi", scheme=scheme, repeatable=True, **SHORT)
    again = client.generate("Hi", scheme=scheme, seed=first.seed, **SHORT)
    assert first.seed is not None and (again.seed, again.token_ids) == (first.seed, first.token_ids)


def test_no_seed_repeats_a_text_that_fell_back(pair, slow):
    with serving(slow) as url, Client(pair.draft, url, threads=1) as client:
        assert client.generate("Hi", seed=1, fallback="local", **SHORT).seed == 1
        slow.gate.clear()
        try:
            result = client.generate("Hi", seed=1, fallback="local", token_timeout=0.05, **SHORT)
        finally:
            slow.gate.set()
    assert (result.stats.local_from, result.seed) == (0, None)
