"""A replay gives the recorded text, and cannot make speculation look better than it is."""

import asyncio
import json
import random
import time
from dataclasses import replace

import click
import pytest
from tokenizers import Tokenizer

from cloud_verifier.backends import BackendOptions, Rows, chain
from edge_runtime import AsyncClient, Client, InputError, ProtocolError
from parts.running import Gated, emulated, process, refused, run, serving, succeeded
from sqs_bench.commands.compare import compare
from sqs_bench.pass_time import PassTime
from sqs_bench.prompts import BenchPrompt
from sqs_bench.replay.backend import ReplayBackend
from sqs_bench.replay.recording import record
from sqs_bench.replay.trace import TOP, read_trace
from sqs_bench.rig import measure
from sqs_core.method.noise import position_keys

PROMPTS = [
    BenchPrompt("Hello there", "a", False),
    BenchPrompt("Once upon", "a", True, "a time"),
    BenchPrompt("Three", "b", False),
]
LENGTH = 48
TOPS = "top_tokens", "top_log_probabilities"


@pytest.fixture(scope="module")
def path(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trace")
    lines = [{"prompt": p.text, "kind": p.kind, "raw": p.raw, "prediction": p.prediction} for p in PROMPTS]
    (folder / "p.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = "--prompts", folder / "p.jsonl", f"--max-tokens={LENGTH}", "--temperature=0.5", "--threads=1"
    succeeded(run("sqs-bench", "record", pair.target.folder, *flags, "-o", folder / "t.trace"))
    return folder / "t.trace"


@pytest.fixture(scope="module")
def trace(path):
    return read_trace(path)


@pytest.fixture(scope="module")
def noise(trace):
    """One answer of random tokens, none of which ends it."""
    vocabulary = trace.info.vocabulary
    ordinary = [token for token in range(vocabulary.size) if token not in vocabulary.end_tokens]
    draw = random.Random(0)
    tops = [draw.sample(ordinary, TOP) for _ in range(200)]
    answer = replace(
        trace.answers[0],
        tokens=[top[0] for top in tops],
        top_tokens=tops,
        top_log_probabilities=[[0.0] + [-20.0] * (TOP - 1)] * len(tops),  # A leak of these would give it all away.
    )
    return replace(trace, answers=[answer])


def settings(answer, **changes):
    own = {"raw": answer.prompt.raw, "seed": answer.seed, "temperature": 0.5, "max_tokens": len(answer.tokens)}
    return own | changes


def test_a_trace_holds_the_real_verifiers_text_in_file_order(trace, client):
    assert [(answer.seed, answer.prompt) for answer in trace.answers] == list(enumerate(PROMPTS))
    for answer in trace.answers:
        live = client.generate(answer.prompt.text, **settings(answer, scheme="cloud", max_tokens=LENGTH))
        assert live.token_ids == answer.tokens and live.stats.prompt_tokens == len(answer.prompt_tokens)
        assert {len(top) for top in answer.top_tokens} == {TOP}
    for position in (0, len(answer.tokens) - 1):
        text = answer.prompt_tokens + answer.tokens[:position]
        greedy = client.generate(text, scheme="cloud", temperature=0, max_tokens=1)
        assert greedy.token_ids == answer.top_tokens[position][:1]


def test_a_recording_that_was_cut_off_is_continued_and_nothing_else_is_overwritten(pair, path, tmp_path, capsys):
    def again(prompts=PROMPTS, temperature=0.5, model=pair.target):
        asyncio.run(
            record(BackendOptions(str(model.folder), threads=1), prompts, LENGTH, temperature, cut, fresh=False)
        )

    (cut := tmp_path / "cut.trace").write_bytes(path.read_bytes()[:-20])
    assert len(read_trace(cut).answers) == 2
    again()
    assert "Resuming: 2 of 3" in capsys.readouterr().err
    for change in ({"temperature": 1}, {"prompts": PROMPTS[::-1]}, {"prompts": PROMPTS[:2]}, {"model": pair.int8}):
        with pytest.raises(InputError, match="--fresh"):
            again(**change)
    assert cut.read_bytes() == path.read_bytes()
    cut.write_text("My notes\n")
    with pytest.raises(InputError, match="no trace"):
        again()
    refused(run("sqs-bench", "replay", cut), "not a trace")
    cut.write_bytes(path.read_bytes().replace(b'"top_tokens"', b'"top'))
    with pytest.raises(InputError, match="damaged"):
        read_trace(cut)


def test_replay_serves_what_was_recorded_and_refuses_the_rest(pair, path, trace):
    command = "replay", path, "--port", 0, "--pass-ms", 2, "--row-ms", 0.01
    with (
        process("sqs-bench", *command, ready=r"ready url=(\S+)") as verifier,
        Client(pair.draft, verifier.url, threads=1) as client,
    ):
        for answer, scheme in zip(trace.answers, ("cloud", "coupled", "auto"), strict=True):
            assert client.generate(answer.prompt.text, **settings(answer, scheme=scheme)).token_ids == answer.tokens
        assert client.generate(answer.prompt.text, **settings(answer, max_tokens=2)).token_ids == answer.tokens[:2]
        for change, reason in [
            ({"seed": 0}, "recorded with seed 2"),
            ({"raw": True}, "not recorded"),
            ({"temperature": 0.7}, "temperature 0.5"),
            ({"top_p": 0.9}, "no other setting"),
            ({"scheme": "c-sqs"}, "cloud, coupled and auto"),
            ({"max_tokens": LENGTH + 1, "ignore_eos": True}, "max_tokens"),
        ]:
            with pytest.raises(ProtocolError, match=reason):
                client.generate(answer.prompt.text, **settings(answer, **change))


def test_a_replayed_answer_resumes_after_a_cut(noise):
    (answer,) = noise.answers
    backend = Gated(ReplayBackend(noise, PassTime(0, 0)))
    with serving(backend) as url, emulated(url) as link, Client("", link.url) as client:

        def cut_once(batch):
            if len(batch[0].text) > len(answer.prompt_tokens) + 100:
                backend.fault = None
                link.cut()

        backend.fault = cut_once
        result = client.generate(answer.prompt.text, **settings(answer, scheme="cloud"))
    assert result.token_ids == answer.tokens and result.stats.reconnects == 1


def test_cloud_runs_no_faster_than_the_stated_pace(noise):
    (answer,) = noise.answers
    with serving(ReplayBackend(noise, PassTime(4, 3, 50, 100)), kept_caches=0) as url, Client("", url) as client:
        client.generate(noise.warm_up.prompt.text, **settings(noise.warm_up, scheme="cloud", max_tokens=1))
        started = time.perf_counter()
        result = client.generate(answer.prompt.text, **settings(answer, scheme="cloud", max_tokens=30))
        elapsed_ms = 1000 * (time.perf_counter() - started)
    assert result.stats.passes == 30 and elapsed_ms >= (4 + 0.05 * 100) * 30 + 3 * (len(answer.prompt_tokens) + 29)


def test_auto_gains_nothing_on_random_tokens(pair, noise):
    (answer,) = noise.answers
    with serving(ReplayBackend(noise, PassTime(4, 0))) as url, Client(pair.draft, url, threads=1) as client:
        result = client.generate(answer.prompt.text, **settings(answer, scheme="auto"))
    # Blind luck hits with at most 32 of the vocabulary's few hundred tokens.
    luck = result.stats.verified / noise.info.vocabulary.size
    assert result.token_ids == answer.tokens and result.stats.passes >= len(answer.tokens) - 2 * luck - 4


def test_only_rows_that_the_pass_commits_reveal_anything(noise):
    (answer,) = noise.answers
    prompt = answer.prompt_tokens
    a, b, c = answer.tokens[:3]
    wrong = answer.top_tokens[0][1]
    # Rows: 0 the root, 1 a wrong first token, 2 the right second under it, 3 and 4 the right path, 5 a token too early.
    depths = 0, 1, 2, 1, 2, 2
    keys = position_keys(answer.seed, len(prompt), 3)
    tree = Rows(None, prompt, 0, [*prompt, wrong, b, a, b, c], (-1, 0, 1, 0, 3, 3), [keys[d] for d in depths], top=4)
    inside = Rows(None, prompt, 0, prompt[:-1], chain(3), position_keys(answer.seed, len(prompt) - 3, 3), top=4)

    def seen(tokens):
        backend = ReplayBackend(replace(noise, answers=[replace(answer, tokens=tokens)]), PassTime(0, 0))
        pairs = zip((tree, inside), backend.run([tree, inside]), strict=True)
        return [(draws.token(row), draws.top(row)[0].tolist()) for rows, draws in pairs for row in range(rows.scored)]

    rows = seen(answer.tokens)
    assert [rows[row] for row in (0, 3, 4)] == [(top[0], top[:4]) for top in answer.top_tokens[:3]]
    others = [1, 2, 5, 6, 7, 8]
    assert [rows[row] for row in others] == [seen(answer.tokens[::-1])[row] for row in others]
    assert not any(rows[row][1] for row in others)


def test_compare_replays_each_line_with_and_without_the_draft_and_remembers_nothing(pair, noise, trace, tmp_path):
    (answer,) = noise.answers
    answer = replace(answer, **{name: getattr(answer, name)[:16] for name in ("tokens", *TOPS)})
    replace(trace, answers=[answer, *trace.answers[1:]]).write(path := tmp_path / "t.trace")
    flags = "--trace", path, "--draft", pair.draft, "--max-tokens=16", "-o", tmp_path
    table = succeeded(run("sqs-bench", "compare", *flags, "--lines=2/lan,20/direct", "--row-ms=0.2"))
    data = json.loads((tmp_path / "results.json").read_text())
    assert "Speed-up, replayed" in table and data["facts"]["figures"] == "replayed"
    assert [(row["pace"]["pass_ms"], row["scheme"]) for row in data["summary"]] == [
        (pass_ms, scheme) for pass_ms in (2, 20) for scheme in ("cloud", "auto, no draft", "auto")
    ]
    for each in data["runs"]:
        assert each["token_ids"] == [answer, *trace.answers[1:]][each["seed"]].tokens[:16]
        assert each["scheme"] == "auto" or not each["uplink_bits"]
        assert each["seed"] or each["passes"] >= 13  # A verifier that had seen the random answer would need about 3.
    cloud, alone, drafted = (row["tokens_per_s"]["value"] for row in data["summary"][3:])
    assert all(each["total_s"] >= 0.020 * each["passes"] for each in data["runs"] if each["link"] == "direct")
    assert data["summary"][5]["edge_share"]["value"] == pytest.approx(drafted / alone)
    assert data["summary"][4]["ratio"]["value"] == pytest.approx(alone / cloud)


def test_a_dilated_run_is_scaled_back_but_for_the_hosts_own_time(pair, path, tmp_path):
    flags = "--trace", path, "--no-draft", "--server-draft", pair.draft, "--chains=2", "--count=2", "-o", tmp_path
    table = succeeded(run("sqs-bench", "compare", *flags, "--max-tokens=16", "--lines=4/lan", "--step-ms=0.1"))
    data = json.loads((tmp_path / "results.json").read_text())
    factor = float(data["facts"]["figures"].split()[2].rstrip(","))
    assert "Speed-up, dilated" in table and factor > 1
    dilated = [each for each in data["runs"] if "dilated_s" in each]
    assert {each["scheme"] for each in dilated} == {"auto, server draft", "greedy chain of 2"}
    for each in dilated:
        assert each["decode_s"] - each["dilated_s"] == pytest.approx(each["host_s"] * (1 - 1 / factor), rel=0.02)
        assert each["host_s"] > 0 and each["total_s"] >= 0.004 * each["passes"]
        assert each["scheme"].startswith("auto") or 0 < each["server_steps"] <= 2 * each["passes"]


def test_a_prompts_prediction_reaches_auto(trace, tmp_path):
    text = " the quick brown fox jumps over a lazy dog, and then it naps."
    tokens = Tokenizer.from_str(trace.tokenizer_json).encode(text, add_special_tokens=False).ids
    prompt = replace(PROMPTS[0], prediction=text)
    answer = replace(trace.answers[0], prompt=prompt, tokens=tokens, **{name: [[]] * len(tokens) for name in TOPS})
    replace(trace, max_tokens=len(tokens), answers=[answer]).write(path := tmp_path / "t.trace")
    succeeded(run("sqs-bench", "compare", "--trace", path, "--no-draft", "--lines=10/direct", "-o", tmp_path))
    cloud, auto = json.loads((tmp_path / "results.json").read_text())["summary"]
    assert not cloud["earned"] and auto["earned"]["prediction"] > 0.5


def test_an_answer_to_a_schema_is_replayed_under_that_schema_and_no_other(pair, tmp_path):
    schema = {"enum": [{"city": "Oslo"}, {"city": "Lima"}]}
    prompts = [BenchPrompt("Name a city", "agent", False, json_schema=schema), PROMPTS[0]]
    target = BackendOptions(str(pair.target.folder), threads=1)
    asyncio.run(record(target, prompts, LENGTH, 0.5, path := tmp_path / "t.trace", fresh=False))
    trace = read_trace(path)
    masked, free = trace.answers

    async def replay(url):
        async with AsyncClient("", url) as client:
            for answer, other, reason in [(masked, {}, "another"), (masked, None, "another"), (free, schema, "no")]:
                with pytest.raises(ProtocolError, match=f"recorded with {reason} schema"):
                    await client.generate(answer.prompt.text, **settings(answer, json_schema=other))
            return await measure(client, masked.prompt, **settings(masked, scheme="auto"))

    with serving(ReplayBackend(trace, PassTime(2, 0))) as url:
        replayed = asyncio.run(replay(url))
    assert replayed["token_ids"] == masked.tokens and "".join(replayed["text"].split()).startswith('{"city"')
    assert trace.warm_up.grammar
    with pytest.raises(InputError, match="other prompts"):
        asyncio.run(record(target, [replace(prompts[0], json_schema={}), prompts[1]], LENGTH, 0.5, path, fresh=False))


def test_load_replays_with_a_scope_for_each_client(noise, tmp_path):
    replace(noise, max_tokens=200).write(path := tmp_path / "t.trace")
    flags = "--pass-ms=2", "--no-draft", "--clients=3", "--requests=2", "--max-tokens=20", "--quick", "-o", tmp_path
    flags += "--cache-us=1", "--link=lan"
    assert "12 requests succeeded, and 0 failed" in succeeded(run("sqs-bench", "load", "--trace", path, *flags))
    cloud, auto = json.loads((tmp_path / "results.json").read_text())["bursts"]
    # All six requests have the same random answer, and none may learn it from another.
    assert cloud["tokens"] == cloud["passes"] == auto["tokens"] == 120 and auto["passes"] >= 100


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--schemes=c-sqs", "cannot serve c-sqs"),
        ("--no-draft --schemes=coupled", "needs a draft"),
        ("--temperature=1", "temperature 0.5"),
        ("--max-tokens=49", "--max-tokens 48"),
        ("--lines=25", "such as 25/4g"),
        ("--lines=nan/4g", "ms of a pass"),
        ("--lines=25/4g --links=lan", "--links cannot go with --lines"),
        ("--target=gpt2", "--target cannot go with --trace"),
    ],
)
def test_compare_refuses_what_a_trace_cannot_do(flags, cause, path):
    with pytest.raises((InputError, click.BadParameter), match=cause):
        compare.main(["--trace", str(path), *flags.split()], standalone_mode=False)
