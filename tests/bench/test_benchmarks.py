"""Each command in miniature, with its figures worked out again from its own runs."""

import asyncio
import json
import re
import signal
from statistics import median

import pytest
from aiohttp import web

from cloud_verifier.backends import BackendOptions
from parts.running import background, process, refused, run, succeeded, until
from sqs_bench.experiments import peers
from sqs_bench.experiments.compare_report import advice
from sqs_bench.precision import with_int8_on_cpu
from sqs_bench.prompts import BenchPrompt, read_prompts
from sqs_bench.summary import Estimate, estimate
from sqs_core.errors import InputError, LinkError
from sqs_core.plumbing.web.listening import listening

SCRIPT = "<script>alert(1)</script>"


@pytest.fixture
def flags(pair, tmp_path):
    lines = [json.dumps({"prompt": text, "kind": "<i>"}) for text in (SCRIPT, "Hello there", "Three", "Four")]
    (tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    return "--draft", pair.draft, "--prompts", tmp_path / "prompts.jsonl", "--max-tokens=14", "-o", tmp_path / "out"


def results(tmp_path):
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "data:image/svg+xml" in page and "<script" not in page and "<i>" not in page and 'src="http' not in page
    return json.loads((tmp_path / "out/results.json").read_text()), page


def total(runs, name):
    return sum(each[name] for each in runs)


def test_compare(pair, flags, tmp_path):
    arguments = (
        "compare",
        "--quick",
        "--target",
        pair.target.folder,
        "--links=lan,broadband",
        "--schemes=auto,k-sqs",
        *flags,
    )
    with process("sqs-bench", *arguments, ready=r"(\[3/8\])") as first:
        first.send_signal(signal.SIGINT)
        assert until(first.poll) == 130
    with (tmp_path / "out/journal.jsonl").open("a") as journal:
        journal.write('["half a line')
    done = run("sqs-bench", *arguments)
    assert succeeded(done).splitlines()[-1].startswith("Use --scheme") and "Resuming: " in done.err
    data, page = results(tmp_path)
    assert "&lt;script&gt;" in page and len(data["runs"]) == 32
    for row in data["summary"]:
        own, base = (
            [r for r in data["runs"] if (r["link"], r["scheme"]) == (row["link"], s)] for s in (row["scheme"], "cloud")
        )
        speed, base_speed = (total(runs, "decoded") / total(runs, "decode_s") for runs in (own, base))
        assert row["tokens_per_s"]["value"] == pytest.approx(speed)
        assert row["ratio"]["value"] == pytest.approx(speed / base_speed)
        assert row["ratio"]["low"] <= row["ratio"]["value"] * (1 + 1e-9) and row["ratio"]["value"] <= row["ratio"][
            "high"
        ] * (1 + 1e-9)
        assert row["tokens_per_pass"] == pytest.approx(total(own, "tokens") / total(own, "passes"))
        assert row["resampling_rate"] == pytest.approx(total(own, "resampled") / total(own, "tokens"))
        assert row["payload_bits"] == pytest.approx(total(own, "uplink_bits") / total(own, "tokens"))
        assert row["wire_bits"] > 8 * total(own, "uplink_bytes") / total(own, "tokens") > row["payload_bits"]
    assert all(each["decoded"] == each["tokens"] - 1 for each in data["runs"] if each["scheme"] == "cloud")
    # Every hinted run of a prompt has the same text, so one that could remember another would copy it whole.
    hinted = [each for each in data["runs"] if each["scheme"].startswith("auto")]
    assert sum(each["accepted_from"].get("history", 0) for each in hinted) < total(hinted, "tokens") / 4
    refused(run("sqs-bench", *arguments, "--temperature=1"), "other settings", "--fresh")


def test_the_vllm_peer_counts_tokens_after_the_first_chunk_and_names_a_wrong_url(cloud):
    async def stream(request):
        assert (await request.json())["top_k"] == 0
        chunks = [json.dumps({"choices": [{"token_ids": ids}]}) for ids in ([1], [2, 3], [4])]
        return web.Response(text="".join(f"data: {chunk}\n\n" for chunk in (*chunks, "[DONE]")))

    async def measure():
        app = web.Application()
        app.router.add_post("/v1/completions", stream)
        async with listening(app, "127.0.0.1", 0) as url:
            return await peers.vllm(url, [1], 4, 0.7)

    assert asyncio.run(measure())["decoded"] == 3
    with pytest.raises(LinkError, match="vllm serve"):
        asyncio.run(peers.vllm(cloud, [1], 4, 0.7))


def test_compare_sets_each_llama_server_beside_every_scheme(cloud, flags, tmp_path):
    async def stream(request):
        assert (await request.json())["cache_prompt"] is False
        return web.Response(text="".join(f"data: {json.dumps({'tokens': ids})}\n\n" for ids in ([1], [2], [3], [])))

    app = web.Application()
    app.router.add_post("/{name}/completion", stream)
    with background() as there:
        url = there.call(there.stack.enter_async_context(listening(app, "127.0.0.1", 0)))
        servers = [f"--llama-server={url}/{name}" for name in ("plain", "drafting")]
        printed = succeeded(
            run("sqs-bench", "compare", "--quick", "--cloud", cloud, "--schemes=auto", *servers, *flags)
        )
    theirs = results(tmp_path)[0]["peers"]
    assert [[run["decoded"] for run in runs] for runs in theirs.values()] == [[2] * 4] * 2
    assert f"llama-server at {url}/drafting" in printed


def test_compare_against_a_running_verifier(cloud, flags, tmp_path):
    peer = "sh -c 'echo decoded 9 tokens in 0.5 seconds >&2'"
    succeeded(
        run("sqs-bench", "compare", "--quick", "--cloud", cloud, "--schemes=auto", "--llama-speculative", peer, *flags)
    )
    assert results(tmp_path)[0]["peers"]["llama.cpp"] == [{"decoded": 9, "decode_s": 0.5}] * 4
    assert {row["link"] for row in results(tmp_path)[0]["summary"]} == {"direct"}


def test_load(pair, flags, tmp_path):
    arguments = "--target", pair.target.folder, "--clients=1,3", "--requests=2", "--seeded"
    assert "48 requests succeeded, and 0 failed" in succeeded(run("sqs-bench", "load", "--quick", *arguments, *flags))
    data, _ = results(tmp_path)
    for row, burst in zip(data["summary"], data["bursts"], strict=True):
        assert burst["tokens"] == 14 * 2 * row["clients"] >= burst["steady_tokens"]
        assert row["overall_per_s"] == pytest.approx(burst["tokens"] / burst["seconds"])
        assert row["total_s_percentiles"][0] == pytest.approx(median(burst["total_s"]))


def test_step(pair, tmp_path):
    (peer := tmp_path / "llama-bench").write_text(
        "#!/bin/sh\necho '" + json.dumps([{"n_prompt": n, "samples_ns": [n * 10**6]} for n in (1, 2, 4, 8, 64)]) + "'"
    )
    peer.chmod(0o755)
    arguments = "--contexts=16,200", "--llama-bench", peer, "--gguf", peer, "-o", tmp_path / "out"
    succeeded(run("sqs-bench", "step", pair.int8.folder, "--quick", *arguments))
    data, _ = results(tmp_path)
    ours, theirs = data["passes"][:2]
    assert ours["seconds"][2] == median(
        r["seconds"][2] for r in data["records"] if (r.get("engine"), r.get("context")) == ("sqs-sd", 16)
    )
    assert theirs["ratio"][2] == pytest.approx(0.004 / ours["seconds"][2])
    refused(run("sqs-bench", "step", pair.int8.folder), "context of 512")


@pytest.mark.parametrize(
    ("flags", "precision"),
    [
        ({"device": "cpu"}, "int8"),
        ({"device": "cpu", "backend": "onnx"}, "int8"),
        ({"device": "cpu", "precision": "fp32"}, "fp32"),
        ({"device": "cuda"}, None),
        ({"backend": "torch"}, None),
        ({"backend": "vllm"}, None),
    ],
)
def test_a_checkpoint_is_measured_in_int8_only_on_a_cpu_and_by_default(pair, flags, precision):
    assert with_int8_on_cpu(BackendOptions(str(pair.source), **flags)).precision == precision
    assert with_int8_on_cpu(BackendOptions(str(pair.target.folder), device="cpu")).precision is None


@pytest.mark.parametrize(("named", "precision"), [("", "int8"), ("--precision fp32", "fp32")])
def test_a_live_benchmark_says_at_what_precision_it_served_a_checkpoint(pair, flags, named, precision):
    live = "--target", pair.source, f"--verifier-flags=--device cpu --threads 1 {named}", "--links=direct"
    done = run("sqs-bench", "compare", "--quick", "--count=1", "--schemes=auto", *live, *flags)
    assert succeeded(done) and re.search(f"The target was .+ in {precision} ", done.err)


def test_intervals_are_paired_by_prompt():
    baseline = [{"n": 10, "s": seconds} for seconds in (1, 5, 2, 9)]
    ratio = estimate([{"n": 10, "s": each["s"] / 2} for each in baseline], "n", "s", baseline)
    assert (ratio.low, ratio.value, ratio.high) == pytest.approx((2, 2, 2))
    assert (spread := estimate(baseline, "n", "s")).low < 40 / 17 == spread.value < spread.high


def test_advice_needs_a_clear_gain():
    def rows(*ratios):
        return [
            {"scheme": "auto", "line": link, "ratio": Estimate(*ratio)}
            for link, ratio in zip("ab", ratios, strict=True)
        ]

    assert advice(rows((1.5, 1.4, 1.6), (1.2, 0.9, 1.4))).endswith("1.50× on a, with no clear gain on b.")
    assert advice(rows((1.01, 1.005, 1.02), (1.2, 0.9, 1.4))).startswith("Use --scheme cloud")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_prompt_files_as_people_save_them(encoding, tmp_path):
    (path := tmp_path / "prompts.txt").write_bytes("\r\nOne é\r\n\r\n日本語\r\n".encode(encoding))
    assert read_prompts(path, (), None) == [BenchPrompt("One é", "text", True), BenchPrompt("日本語", "text", True)]
    (path := tmp_path / "prompts.jsonl").write_bytes('{"prompt": "a"}\r\n\r\n{"text": "b"}'.encode(encoding))
    with pytest.raises(InputError, match="line 3"):
        read_prompts(path, (), None)
    assert len({prompt.kind for prompt in read_prompts(None, (), 6)}) == 6
