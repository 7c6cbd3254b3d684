"""This checkout beside the last release, and beside the one that spoke protocol 1. Run by `make test-released`."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.drafts.model import BundleDraft
from edge_runtime import Client
from parts.running import Gated, cloud_process, fetch, metric, process, refused, run, serving, succeeded
from sqs_bench.commands.common import SMALL_PAIR as SMALL
from sqs_bench.prompts import full_sampling
from sqs_bench.replay.trace import read_trace
from sqs_core.model.bundle import Bundle

RELEASED, PROTOCOL_1 = (os.environ.get(f"SQS_TEST_{name}") for name in ("RELEASED", "PROTOCOL_1"))

pytestmark = pytest.mark.skipif(not (RELEASED and PROTOCOL_1), reason="run `make test-released`")

# With a draft, the released `auto` leaves the mode to the verifier.
ANSWERS = """
import asyncio, json, sys
from edge_runtime import AsyncClient

SCHEMES = "cloud", "coupled", "auto", "qs", "k-sqs", "c-sqs"
FULL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "frequency_penalty": 0}
SETTINGS = {}, {"temperature": 0.8, "top_p": 0.9, "frequency_penalty": 0.4}, {"top_k": 20, "logprobs": 2}

async def main(draft, url, length):
    def ask(client, scheme, seed):
        options = {"max_tokens": int(length), "ignore_eos": True, **FULL, **SETTINGS[seed]}
        return client.generate("Why is the sea salty?", scheme=scheme, seed=seed, **options)

    async with AsyncClient(draft, url, threads=1) as client, AsyncClient("", url) as draftless:
        await client.load_draft()
        alone = [await ask(draftless, "auto", 0), *[await ask(client, scheme, 0) for scheme in SCHEMES]]
        together = await asyncio.gather(*(ask(client, scheme, seed) for scheme in SCHEMES for seed in (1, 2)))
    print(json.dumps([result.token_ids for result in [*alone, *together]]))

asyncio.run(main(*sys.argv[1:]))
"""
READ_INFO = """
import json, sys
from sqs_core.wire.info import Info
print(json.dumps(Info.from_json(json.loads(sys.argv[1])).to_json()))
"""
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
PROMPTS = [
    {"prompt": "Why is the sea salty?", "kind": "chat"},
    {"prompt": "Once upon", "raw": True, "prediction": "a time"},
    {"prompt": "Count.", "json_schema": SCHEMA},
]


def installed(release, name):
    """A release's program, and the keywords that keep it and its children from importing this checkout."""
    folder = Path(release).absolute()
    return folder / "bin" / name, {"env": {"PYTHONPATH": ""}, "cwd": folder}


def run_old(release, name, *arguments):
    program, apart = installed(release, name)
    return run(program, *arguments, **apart)


def old_verifier(release, target, *flags):
    program, apart = installed(release, "sqs-cloud")
    return cloud_process(target, *flags, name=program, **apart)


def export(source, folder, *flags):
    """Every later release must open the bundles of the first."""
    succeeded(run_old(PROTOCOL_1, "sqs-export", source, "-o", folder, *flags))
    return folder


def answers(edge, draft, server, length):
    arguments = "python", "-c", ANSWERS, draft, server.url, length
    texts = json.loads(succeeded(run_old(RELEASED, *arguments) if edge == "old" else run(*arguments)))
    assert [len(text) for text in texts] == [length] * 19
    return texts


def check_both_ways(draft, target, length):
    """Return the texts that the release gives by itself."""
    with old_verifier(RELEASED, target) as server:
        expected = answers("old", draft, server, length)
        assert answers("new", draft, server, length) == expected
    with cloud_process(target) as server:
        assert answers("old", draft, server, length) == expected
        assert answers("new", draft, server, length) == expected
    return expected


@pytest.fixture(scope="module")
def bundles(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundles")
    draft = export(pair.source.with_name("draft"), folder / "draft", "--precision=int8")
    return draft, export(pair.source, folder / "target", "--precision=fp32")


@pytest.fixture(scope="module")
def opinionated(pair, tmp_path_factory):
    """The target's checkpoint, with sampling settings of its own, which the release ignored."""
    folder = shutil.copytree(pair.source, tmp_path_factory.mktemp("checkpoint") / pair.source.name)
    path = folder / "generation_config.json"
    settings = {"do_sample": True, "temperature": 0.3, "top_k": 3, "top_p": 0.5, "repetition_penalty": 1.5}
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))
    return folder


@pytest.mark.parametrize("release", [RELEASED, PROTOCOL_1], ids=["released", "protocol 1"])
def test_a_release_runs_its_own_code(release):
    script = "import edge_runtime, sqs_core; print(edge_runtime.__file__, sqs_core.__file__, sep='\\n')"
    files = succeeded(run_old(release, "python", "-c", script)).splitlines()
    assert [Path(file).is_relative_to(Path(release).absolute()) for file in files] == [True, True]


def test_seeded_text_is_the_same_in_every_scheme(bundles, opinionated):
    draft, target = bundles
    expected = check_both_ways(draft, target, 60)
    with cloud_process(opinionated, "--backend=torch", "--precision=fp32") as server:
        assert answers("old", draft, server, 60) == expected
        assert answers("new", draft, server, 60) == expected


def test_a_released_edge_gains_from_the_verifiers_draft(bundles):
    draft, target = bundles
    flags = "generate", "Hi", "--json", "--seed=1", "--max-tokens=60", "--ignore-eos", "--cloud"
    results = []
    for make_draft in (lambda _: None, lambda backend: BundleDraft(Bundle(draft), backend, threads=1)):
        paced = Gated(OnnxBackend(Bundle(target), threads=1), delay=0.03)  # So that a real draft's steps pay.
        with serving(paced, make_draft=make_draft) as url:
            results.append(json.loads(succeeded(run_old(RELEASED, "sqs-edge", *flags, url))))
            with_both = json.loads(succeeded(run_old(RELEASED, "sqs-edge", *flags, url, "--draft", draft)))
            assert with_both["token_ids"] == results[-1]["token_ids"] == results[0]["token_ids"]
            assert metric(url, "sqs_draft_failures_total") == 0
    without, drafted = (result["stats"]["passes"] for result in results)
    assert drafted < 0.75 * without


def test_the_release_reads_our_info(bundles, cloud):
    body = fetch(f"{cloud}/v1/info").text
    read = json.loads(succeeded(run_old(RELEASED, "python", "-c", READ_INFO, body)))
    assert read.pop("max_top_k") == 0 and read == {key: json.loads(body)[key] for key in read}
    assert "pairs with" in succeeded(run_old(RELEASED, "sqs-edge", "doctor", "--draft", bundles[0], "--cloud", cloud))


def test_a_released_trace_replays_whole_and_is_recorded_again_the_same(bundles, opinionated, tmp_path):
    draft, target = bundles
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    flags = "--prompts", tmp_path / "prompts.jsonl", "--max-tokens=30", "--threads=1", "-o"
    succeeded(run_old(RELEASED, "sqs-bench", "record", target, *flags, tmp_path / "old.trace"))
    _, *stored = map(json.loads, (tmp_path / "old.trace").read_text().splitlines())
    old = read_trace(tmp_path / "old.trace")
    assert [json.loads(answer.line()) for answer in old.answers] == stored and len(stored) == len(PROMPTS)

    replay = process("sqs-bench", "replay", tmp_path / "old.trace", "--port=0", "--pass-ms=1", ready=r"ready url=(\S+)")
    with replay as server, Client(draft, server.url, threads=1) as client:
        for answer in old.answers:
            options = {**answer.prompt.options, **full_sampling(old.temperature), "seed": answer.seed, "max_tokens": 30}
            for scheme in ("cloud", "coupled", "auto"):
                assert client.generate(answer.prompt.text, scheme=scheme, **options).token_ids == answer.tokens

    succeeded(run("sqs-bench", "record", opinionated, "--precision=fp32", *flags, tmp_path / "new.trace"))
    for now, then in zip(read_trace(tmp_path / "new.trace").answers, old.answers, strict=True):
        assert (now.prompt_tokens, now.tokens, now.top_tokens) == (then.prompt_tokens, then.tokens, then.top_tokens)
        assert np.allclose(now.top_log_probabilities, then.top_log_probabilities, atol=2e-4)


def test_protocol_1_is_refused_in_one_line_that_says_what_to_upgrade(bundles, cloud):
    draft, target = bundles
    generate = "sqs-edge", "generate", "Hi", "--draft", draft, "--cloud"
    refused(run_old(PROTOCOL_1, *generate, cloud), "upgrade sqs-sd on this machine")
    with old_verifier(PROTOCOL_1, target) as server:
        refused(run(*generate, server.url), "protocol 1", "upgrade sqs-sd on the verifier")


@pytest.mark.real
def test_seeded_text_is_the_same_for_real_models(tmp_path):
    draft, target = SMALL
    check_both_ways(export(draft, tmp_path / "draft"), export(target, tmp_path / "target"), 16)
