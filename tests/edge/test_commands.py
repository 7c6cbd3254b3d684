import json
import os
import re
import signal
import subprocess
from dataclasses import replace
from pathlib import Path

import pexpect
import pytest
from click.testing import CliRunner

from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.drafts.model import BundleDraft
from edge_runtime import Client, ModelError, Piece, Result, Stats
from edge_runtime.cli import checks, doctor, generate
from edge_runtime.cli.screen import Screen, summary
from parts import tiny
from parts.running import PATIENCE, Gated, metric, program, refused, run, serving, succeeded, until
from parts.verifiers import saying
from sqs_core.model.bundle import Bundle

STATS = "prompt_tokens tokens passes drafted accepted resampled uplink_bits uplink_bytes downlink_bytes first_token_s"
FIXED = "--seed", 1, "--max-tokens", 12, "--ignore-eos"


@pytest.fixture
def edge(pair, cloud):
    def call(*arguments, env=None, **options):
        env = {"SQS_DRAFT": str(pair.draft), "SQS_CLOUD": cloud, **(env or {})}
        return run("sqs-edge", *arguments, env=env, **options)

    return call


def test_text_goes_to_standard_output_and_one_line_of_stats_to_standard_error(edge, pair, cloud, tmp_path):
    done, record = edge("generate", "Hi", *FIXED), json.loads(succeeded(edge("generate", "Hi", "--json", *FIXED)))
    assert succeeded(done).rstrip("\n") == record["text"].rstrip("\n")
    assert len(done.err.splitlines()) == 1 and "12 tokens" in done.err and "target in fp32" in done.err
    assert (record["finish_reason"], record["scheme"], record["seed"]) == ("length", "coupled", 1)
    assert len(record["token_ids"]) == 12 and {*STATS.split(), "tokens_per_s"} <= record["stats"].keys()
    ends = "--draft", pair.source, "--cloud", cloud
    module = run("python", "-m", "edge_runtime", "generate", "Hi", *ends, *FIXED, env={"SQS_CACHE": str(tmp_path)})
    assert succeeded(module) == done.out and "Exporting" in module.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_prompt_reads_the_same_however_it_was_saved(edge, client, encoding, tmp_path):
    expected = client.generate("Grüße\n\n日本語", seed=1, max_tokens=12, ignore_eos=True)
    data = "\r\nGrüße\r\n\r\n日本語\r\n\r\n".encode(encoding)
    (tmp_path / "prompt").write_bytes(data)
    source = ["--prompt-file", tmp_path / "prompt", "--no-stdin"] if encoding == "utf-16" else []
    record = json.loads(succeeded(edge("generate", "--json", *FIXED, *source, input=data, env={"LC_ALL": "C"})))
    assert (record["token_ids"], record["stats"]["prompt_tokens"]) == (expected.token_ids, expected.stats.prompt_tokens)


@pytest.mark.parametrize(
    ("arguments", "data", "words"),
    [
        ([], "café".encode("latin-1"), ["not valid UTF-8"]),
        ([], "hi".encode("utf-16-le"), ["UTF-16"]),
        ([], b"", ["prompt is empty"]),
        (["x" * 600, "--raw"], b"", ["600", "512"]),
        (["Hi", "--temperature", "-1"], b"", ["temperature"]),
        (["Hi", "--max-tokens", "many"], b"", ["--max-tokens"]),
        (["Hi", "--logit-bias", "seven"], b"", ["ID=BIAS"]),
        (["Hi", "--draft", "."], b"", ["neither a bundle"]),
        (["Hi", "--draft", "", "--scheme=c-sqs"], b"", ["--draft"]),
        (["Hi", "--provider", "cuda"], b"", ["sqs-export draft --precision fp16"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_is_one_line(edge, arguments, data, words):
    done = edge("generate", *arguments, input=data)
    refused(done, *words)
    assert done.out == ""


def test_piped_input_joins_the_prompt_unless_a_script_says_otherwise(edge, client, tmp_path):
    def tokens_read(*arguments):
        done = edge("generate", *arguments, "--json", *FIXED, input="my\r\nnotes\r\n".encode("utf-16"))
        return json.loads(succeeded(done))["stats"]["prompt_tokens"]

    (tmp_path / "prompt").write_text("Summarise\n")
    for prompt in (["Summarise"], ["--prompt-file", tmp_path / "prompt", "--stdin"]):
        assert tokens_read(*prompt) == 512 - client.room("Summarise\n\nmy\nnotes")
    for elsewhere in ("--no-stdin", "--prediction=-"):
        assert tokens_read("Summarise", elsewhere) == 512 - client.room("Summarise")


def test_input_that_stays_open_gets_a_notice_and_input_that_cannot_be_read_is_none(cloud):
    command = [program("sqs-edge"), "generate", "Hi", "--max-tokens=1", "--cloud", cloud]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1) as child:
        assert b"--no-stdin" in child.stderr.readline()
        child.communicate(timeout=PATIENCE)
    with Path(os.devnull).open("wb") as as_nohup_does:
        assert subprocess.run(command, stdin=as_nohup_does, capture_output=True).returncode == child.returncode == 0


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("sqs-edge generate Hi --stop=a --stop=b --raw --raw --cloud 127.0.0.1:1 --cloud=127.0.0.1:2", "--cloud"),
        ("sqs-cloud nowhere --port 1 --port 2", "--port"),
    ],
)
def test_a_flag_that_takes_one_value_cannot_be_given_twice(command, flag):
    refused(run(*command.split()), f"{flag} is given 2 times")


@pytest.mark.parametrize(
    ("flags", "unread"),
    [
        ("--keep=3 --alpha=0.1", "--alpha, --keep"),
        ("--alpha=0.1 --trace=-", None),
        ("--scheme=k-sqs --keep=3 --beta=0.1 --draft-length=2", "--beta"),
        ("--scheme=coupled --draft-length=2 --trace=-", "--draft-length, --trace"),
        ("--scheme=cloud --threads=1", "--threads"),
        ("--scheme=cloud --threads=1 --fallback=local", None),
        ("--scheme=local --patience=5 --threads=1", "--patience"),
        ("--scheme=c-sqs --eta=0.1 --trace=-", None),
    ],
)
def test_a_typed_flag_that_the_scheme_does_not_read_gets_a_notice(pair, cloud, flags, unread):
    env = {"SQS_DRAFT": str(pair.draft), "SQS_CLOUD": cloud}
    done = CliRunner().invoke(generate, ["--max-tokens=2", *flags.split()], input="Hi", env=env)
    assert done.exit_code == 0, done.exception
    assert re.findall(r"does not read (.*)\]", done.stderr) == ([unread] if unread else [])


def test_an_empty_raw_prompt_starts_from_the_start_token(edge):
    assert json.loads(succeeded(edge("generate", "", "--raw", "--json", *FIXED)))["stats"]["prompt_tokens"] == 1


def test_template_options_reach_the_template(edge, client):
    done = edge("generate", "Hi", "--json", "--template-option", "enable_thinking=false", *FIXED)
    assert json.loads(succeeded(done))["stats"]["prompt_tokens"] == 512 - client.room("Hi") + len("(quick)")


@pytest.mark.parametrize("ending", ["interrupt", "head"])
def test_ctrl_c_and_a_closed_pipe_exit_quietly_and_free_the_cloud(pair, ending):
    with serving(saying(pair, "word ")) as url:
        command = [program("sqs-edge"), "generate", "a", "--raw", "--max-tokens=60000", "--scheme=c-sqs"]
        child = subprocess.Popen([*command, "--draft", pair.draft, "--cloud", url], stdout=-1, stderr=-1)
        assert child.stdout.read(4) == b"word"
        if ending == "interrupt":
            child.send_signal(signal.SIGINT)
            child.stdout.read()
        child.stdout.close()
        assert child.stderr.read().strip() == b"" and child.wait() == (130 if ending == "interrupt" else 0)
        until(lambda: metric(url, "sqs_active_requests") == metric(url, "sqs_cache_bytes") == 0)
        assert metric(url, "sqs_tokens_total") < 60000


@pytest.mark.parametrize(
    ("command", "number"), [("generate", signal.SIGINT), ("generate", signal.SIGTERM), ("chat", signal.SIGTERM)]
)
def test_a_signal_does_not_lose_the_text_so_far(pair, command, number, tmp_path):
    (tmp_path / "input").write_text("one\ntwo\n")
    with serving(saying(pair, "word ")) as url, (tmp_path / "input").open() as lines:
        flags = ["--json"] * (command == "generate") + ["--max-tokens=60000", "--scheme=c-sqs", "--cloud", url]
        arguments = [program("sqs-edge"), command, "--draft", pair.draft, *flags]
        child = subprocess.Popen(arguments, stdin=lines, stdout=-1, stderr=-1, text=True)
        until(lambda: metric(url, "sqs_tokens_total") > 80)
        child.send_signal(number)
        out, err = child.communicate(timeout=PATIENCE)
        until(lambda: metric(url, "sqs_active_requests") == 0)
    assert child.returncode == 128 + number and "Traceback" not in err
    if command == "chat":
        assert "word word" in out and out.endswith("\n") and out.count("\n") == 1
    else:
        record = json.loads(out)
        assert "word word" in record["text"] and record["error"] == "interrupted"
        assert tiny.tokenizer().decode(record["token_ids"]) == record["text"]


def test_your_own_sparsifier_and_its_trace(edge, tmp_path):
    (tmp_path / "mine.py").write_text(
        "class Three:\n"
        "    def select(self, q): return q.argsort()[-3:]\n"
        "    def commit(self, count): pass\n"
        "    def rollback(self): pass\n"
    )
    mine = edge("generate", "Hi", "--json", "--scheme", "mine:Three", "--trace", "trace", *FIXED, cwd=tmp_path)
    ours = edge("generate", "Hi", "--json", "--scheme", "k-sqs", "--keep", 3, *FIXED)
    record, trace = json.loads(succeeded(mine)), list(map(json.loads, (tmp_path / "trace").read_text().splitlines()))
    assert record["token_ids"] == json.loads(succeeded(ours))["token_ids"]
    assert len(trace) == record["stats"]["drafted"] and {line["kept"] for line in trace} == {3}
    assert sum(line["bits"] for line in trace) == record["stats"]["uplink_bits"]
    assert sum(line["verdict"] == "accepted" for line in trace) == record["stats"]["accepted"]


def test_drafts_are_coloured_unless_that_is_turned_off(edge):
    arguments = "generate", "Hi", "--scheme=c-sqs", "--show-drafts", "--seed=1", "--max-tokens=60", "--ignore-eos"
    coloured, plain = succeeded(edge(*arguments)), succeeded(edge(*arguments, env={"NO_COLOR": "1"}))
    assert "\x1b[32m" in coloured and "\x1b[31m" in coloured
    assert "\x1b" not in plain and "][" in plain


def test_help_loads_no_heavy_module():
    lines = run("python", "-X", "importtime", "-m", "edge_runtime", "--help").err.splitlines()
    loaded = {line.split("|")[-1].strip() for line in lines}
    assert "click" in loaded and not loaded & {"numpy", "aiohttp", "onnxruntime", "tokenizers", "asyncio"}


def terminal(*arguments):
    return pexpect.spawn(program("sqs-edge"), list(map(str, arguments)), env=dict(os.environ), timeout=PATIENCE)


def test_the_model_cannot_send_control_codes_to_a_terminal(pair):
    with serving(saying(pair, "a\x1b]0;x\x07\r\x9b")) as url:
        shown = terminal("generate", "a", "--raw", "--max-tokens=10", "--draft", pair.draft, "--cloud", url).read()
    assert rb"a\x1b]0;x\x07\r\x9b" in shown and b"\x1b" not in shown


def test_chat_has_history_and_ctrl_c_stops_only_the_answer(pair):
    with serving(saying(pair, "more ")) as url:
        chat = terminal("chat", "--draft", pair.draft, "--cloud", url, "--scheme=c-sqs")
        for keys in ("first question\r", "\x1b[A"):
            chat.expect_exact(">")
            chat.send(keys)
            if keys.startswith("\x1b"):
                chat.expect_exact("first question")
                chat.send("\r")
            chat.expect_exact("more more")
            chat.sendintr()
            chat.expect_exact("[stopped]")
        chat.expect_exact(">")
        chat.sendeof()
        chat.expect(pexpect.EOF)
        assert chat.wait() == 0


def test_chat_drops_old_turns_but_never_the_system_prompt(edge, pair):
    prompts, backend = [], saying(pair, "yes ", context=160)
    inner = backend.run
    backend.run = lambda batch: prompts.append(batch[0].text[: batch[0].prompt_length]) or inner(batch)
    with serving(backend) as url:
        lines = "".join(f"question {n}\r\n\r\n" for n in range(5)).encode()
        done = edge("chat", "--cloud", url, "--system", "Be brief.", "--max-tokens=8", input=lines)
    assert succeeded(done).count("\n") == 5 and "dropped the oldest turn" in done.err
    last = tiny.tokenizer().decode(prompts[-1])
    assert all(part in last for part in ("Be brief.", "question 3", "question 4")) and "question 0" not in last


def test_help_in_a_chat_lists_the_commands_and_asks_the_model_nothing(edge):
    done = edge("chat", input=b"/help\n /? \n")
    assert succeeded(done) == "" and [done.err.count(f"\n/{name} ") for name in ("clear", "exit")] == [2, 2]


@pytest.mark.parametrize(
    ("stats", "words"),
    [
        ({"passes": 40}, "0 of 40 passes saved."),
        (
            {"passes": 33, "accepted": 7, "drafted": 50, "accepted_from": {"rows": 7}},
            "7 of 40 passes saved. Guessed by earlier passes (7).",
        ),
        (
            {"passes": 10, "accepted": 30, "server_draft_s": 0.25}
            | {"accepted_from": {"other": 1, "draft": 9, "server_draft": 20}},
            "30 of 40 passes saved. Guessed by the verifier's draft (20), the edge's draft (9) and other (1). "
            "The verifier's draft took 0.25 s.",
        ),
        (
            {"passes": 4, "local_from": 4, "reconnects": 1, "note": "the link broke"},
            "0 of 4 passes saved. Reconnected once. The draft wrote alone from token 5. Note: the link broke.",
        ),
        ({"local_from": 0}, "The draft wrote alone from token 1."),
    ],
)
def test_the_line_of_stats_is_in_plain_words(stats, words):
    stats = Stats(model="m", precision="fp32", tokens=40, tokens_per_s=20, first_token_s=0.5, **stats)
    result = Result(text="", token_ids=[], finish_reason="stop", scheme="coupled", seed=None, stats=stats)
    assert summary(result) == f"m in fp32: 40 tokens at 20.0 a second, the first after 0.50 s. {words}"


def test_the_line_of_stats_speaks_of_bits_only_for_rounds(client):
    lines = [summary(client.generate("Hi", scheme=name, max_tokens=12, ignore_eos=True)) for name in ("auto", "c-sqs")]
    assert ["bits" in line for line in lines] == [False, True]


def test_a_source_with_no_style_of_its_own_is_still_marked(capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")
    (screen := Screen(True, "auto")).show(Piece(text="so", origin="accepted", source="other"))
    screen.end()
    assert capsys.readouterr().out == "<other:so>\n"


def test_doctor_reports_the_verifiers_draft_and_never_offers_the_target_as_a_draft(pair, monkeypatch):
    monkeypatch.setattr(checks, "_TRIAL_TOKENS", 10)
    monkeypatch.setattr(checks, "_MAX_NOISE", 1)  # So that no line depends on a speed.
    target = Gated(OnnxBackend(pair.target, threads=1), delay=0.02)
    target.info = replace(target.info, model="HuggingFaceTB/SmolLM2-135M-Instruct")
    with serving(target, make_draft=lambda _: BundleDraft(Bundle(pair.draft), target, threads=1)) as url:
        done = CliRunner().invoke(doctor, ["--cloud", url])
    assert done.exit_code == 0 and {line.split()[0] for line in done.stdout.splitlines()} == {"ok"}
    (guessed,) = re.findall(r"its own draft, draft, guessed (\d+) of 30 tokens in [\d.]+ s, \d+% of", done.stdout)
    assert f"the verifier's draft ({guessed})" in done.stdout
    assert "use no draft: the target is no larger" in done.stdout and "candidate" not in done.stdout


def test_doctor_checks_every_part(edge, pair, tmp_path):
    report = succeeded(edge("doctor", "--draft", pair.int8.folder))
    for name in ("install", "logits", "placement", "step", "draft", "cloud", "vocabulary"):
        assert f"ok    {name}" in report
    assert re.search(rf"ok    cache +[\d,]+ MB in {re.escape(os.environ['SQS_CACHE'])}", report)
    assert "2 attention on cpu" in report and re.search("(ok  |warn)  speed-up", report)
    swapped = tiny.bundle(tiny.checkpoint(tmp_path / "swapped", words=tiny.tokenizer(swap=("a", "b"))))
    manifest = json.loads((path := swapped.folder / "sqs-bundle.json").read_text())
    assert "ok    vocabulary" in succeeded(edge("doctor", "--draft", swapped.folder))
    manifest["reference"]["tokens"].reverse()
    path.write_text(json.dumps(manifest))
    refused(edge("doctor", "--draft", swapped.folder, "--cloud", "127.0.0.1:1"), "failed: logits, cloud")


@pytest.mark.parametrize(
    ("rate", "line"),
    [
        (8, "warn  speed-up    expect no gain with the draft: 8.0 tokens/s, 0.80×"),
        (9.5, "ok    speed-up    with the draft: 9.5 tokens/s, 0.95×"),
        (15, "ok    speed-up    with the draft: 15.0 tokens/s, 1.50×"),
    ],
)
def test_doctor_warns_of_a_loss_and_gives_one_figure_for_a_step(pair, cloud, monkeypatch, rate, line):
    real = Client.generate

    def at_a_set_rate(self, prompt, **options):
        result = real(self, prompt, **options)
        result.stats.tokens_per_s = 10 if options.get("scheme") == "cloud" else rate
        result.stats.note = "the draft is too slow to help: 90 ms a step, against 100 a pass"
        return result

    monkeypatch.setattr(Client, "generate", at_a_set_rate)
    done = CliRunner().invoke(doctor, ["--draft", str(pair.draft), "--cloud", cloud, "--threads=1"])
    assert done.exit_code == 0 and line in done.stdout and "too slow" in done.stdout
    assert len(re.findall(r"\d ms", done.stdout)) == 1


@pytest.mark.parametrize(
    ("runtime", "numpy", "fits"),
    [("1.23.0", "2.0.0rc1", False), ("1.9.0", "10.0", False), ("1.23.0", "1.26.4", True), ("1.100.0", "2.1", True)],
)
def test_a_jetsons_versions_are_compared_as_numbers(monkeypatch, tmp_path, runtime, numpy, fits):
    monkeypatch.setattr(checks, "_TEGRA_RELEASE", tmp_path)
    monkeypatch.setattr(checks, "version", lambda _: numpy)
    monkeypatch.setattr("onnxruntime.__version__", runtime)
    if fits:
        assert runtime in checks.install()
    else:
        with pytest.raises(ModelError, match="numpy<2"):
            checks.install()
