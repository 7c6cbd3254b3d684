"""`--draft auto`, and what is learnt of a pair before its export."""

import shutil
import socket
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from click.testing import CliRunner
from tokenizers import Tokenizer, models

from cloud_verifier.backends.onnx import OnnxBackend
from edge_runtime import Client, InputError, ModelError, Piece
from edge_runtime.cli import doctor, generate
from edge_runtime.cli.screen import Screen
from edge_runtime.draft import choice
from parts import tiny
from parts.running import PATIENCE, port_of, serving, until
from sqs_core.checkpoint import hub
from sqs_core.drafting import candidates
from sqs_core.drafting.candidates import Candidate, Family, NoGainError
from sqs_core.model import store
from sqs_core.model.bundle import Bundle
from sqs_core.model.decoder import Decoder
from sqs_core.vocabulary import Vocabulary

SEEDED = {"seed": 1, "max_tokens": 12, "ignore_eos": True, "temperature": 1}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA = "meta-llama/Llama-3.2-1B-Instruct"
QWEN = {"<|endoftext|>": 151643, "<|im_end|>": 151645, "<|vision_start|>": 151652}
LLAMA_3 = {"<|start_header_id|>": 128006}


def described(tokens, template=None, ends=()):
    """As much of a target as the table reads."""
    vocabulary = Vocabulary(2**18, "00", chat_template=template, end_tokens=ends)
    return SimpleNamespace(token_to_id=tokens.get), vocabulary


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (described({"<repo_name>": 3, "<|im_end|>": 2}, "<|im_end|>", (2,)), [SMOL]),
        (described({"<repo_name>": 3, "<|im_end|>": 2}), ["HuggingFaceTB/SmolLM2-135M"]),
        (described(QWEN, "<|im_end|>", (151643, 151645)), ["Qwen/Qwen2.5-0.5B-Instruct", SMOL]),
        (described(QWEN, "<|im_end|>", (151643,)), ["Qwen/Qwen2.5-0.5B", "HuggingFaceTB/SmolLM2-135M"]),
        (described(QWEN | {"<think>": 151667}, "<|im_end|>", (151645,)), ["Qwen/Qwen3-0.6B", SMOL]),
        (described(LLAMA_3, "<|eot_id|>"), [LLAMA, SMOL]),
        (described({"<start_of_turn>": 105}, "<start_of_turn>"), ["google/gemma-3-270m-it", SMOL]),
        (described({"<|turn>": 105}, "<|turn>"), ["google/gemma-3-270m-it", SMOL]),
        (described({"<think>": 248068, "<|im_end|>": 248046}, "<|im_end|>", (248046,)), ["Qwen/Qwen3-0.6B", SMOL]),
        (described({"<|channel|>": 200005}, "<|channel|>"), [SMOL]),
        (described({"<think>": 151350}, "<arg_key>"), [SMOL]),  # GLM's ids are near Qwen's.
        (described({"<start_of_turn>": 106}, "<start_of_turn>"), [SMOL]),  # Gemma 2 has other ids.
        (described({"<|endoftext|>": 50256}), ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]),
    ],
)
def test_the_family_comes_from_the_tokenizer_and_chat_from_the_template(target, expected):
    assert [each.model for each in candidates.for_target(*target)] == expected


@pytest.mark.parametrize(
    ("model", "count"),
    [
        ("meta-llama/Llama-3.3-70B-Instruct", 2),
        ("Mixtral-8x7B", 2),
        ("my-model-4bit-1M", 2),
        ("7b/llama-3.2-1b.Q4_K_M", 1),
        ("SmolLM2-360M", 1),
        (SMOL, 0),
        ("openai-community/gpt2", 0),
    ],
)
def test_a_candidate_is_smaller_than_the_target(model, count):
    suited = candidates.for_target(*described(LLAMA_3, "chat"))
    if count:
        assert candidates.smaller(suited, model) == suited[-count:]
    else:
        with pytest.raises(NoGainError, match="no larger"):
            candidates.smaller(suited, model)


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A checkpoint with hardly any of the target's tokens."""
    words = Tokenizer(models.WordLevel({"x": 0, "y": 1}, "x"))
    return tiny.checkpoint(tmp_path_factory.mktemp("stranger") / "stranger", words=words, ends=0, bos_token_id=0)


@pytest.fixture
def table(pair, monkeypatch, tmp_path):
    """A table of tiny drafts, an empty cache, a hub that is out of reach, and exports that a test can hold up."""
    state = SimpleNamespace(exports=[], asked=[], gate=threading.Event(), draft=str(pair.draft.with_name("draft")))
    state.bundle = pair.draft  # What every export makes.
    state.gate.set()

    def export(model, destination, *_):
        state.exports.append(model)
        assert state.gate.wait(PATIENCE)
        shutil.copytree(state.bundle, destination)

    def unreachable(model, **_):
        state.asked.append(model)
        raise huggingface_hub.errors.LocalEntryNotFoundError(model)

    def holds(*names):
        """The first is for the tiny family, and the last for any."""
        rows = [Candidate(str(name), 1, 7) for name in names]
        monkeypatch.setattr(candidates, "FAMILIES", [Family("<|end|>", tiny.END, row, row) for row in rows])

    state.holds = holds
    holds(state.draft)
    monkeypatch.setenv("SQS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(store, "_export", export)
    monkeypatch.setattr(huggingface_hub, "model_info", unreachable)
    monkeypatch.setattr(choice, "_MAX_ROUND_TRIP_PASSES", 1e9)  # The tests' machine may be busy.
    yield state
    state.gate.set()


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name == choice.__name__]


@pytest.mark.parametrize("swap", [None, ("a", "b")])
def test_the_draft_joins_an_answer_that_began_without_it(table, slow, caplog, tmp_path, swap):
    if swap:  # Another tokenizer.
        table.bundle = tiny.bundle(tiny.checkpoint(tmp_path / "swapped", words=tiny.tokenizer(swap=swap))).folder
    options = SEEDED | {"max_tokens": 60}
    with serving(slow) as url, Client("auto", url, threads=1) as client:
        table.gate.clear()
        early = client.generate([5], **SEEDED)
        until(lambda: table.exports)
        assert "before the draft was ready" in early.stats.note and "draft" not in early.stats.accepted_from
        stream = client.stream([6], **options)
        pieces = [next(stream) for _ in range(3)]
        slow.gate.clear()
        table.gate.set()
        client.load_draft()
        slow.gate.set()
        result = [*pieces, *stream][-1].result
        assert result.stats.accepted_from["draft"] > 0
        assert result.token_ids == client.generate([6], scheme="cloud", **options).token_ids
    assert table.exports == [table.draft]
    assert any(f"{table.draft} for target at" in line and "exported once, while" in line for line in said(caplog))


def test_a_target_with_no_small_relative_is_told_so(table, slow, caplog, monkeypatch):
    monkeypatch.setattr(candidates, "FAMILIES", [replace(candidates.FAMILIES[0], token="<|another|>")])
    with serving(slow) as url, Client("auto", url, threads=1) as client:
        client.generate([5], scheme="k-sqs", **SEEDED)
    assert any("no draft of that model's own family is known" in line for line in said(caplog))


def test_closing_does_not_wait_for_an_export(table, slow):
    table.gate.clear()
    with serving(slow) as url, Client("auto", url) as client:
        assert client.generate([5], **SEEDED).stats.tokens == 12
        until(lambda: table.exports)
    assert not list(store.cache_folder().glob("bundles-*/*/sqs-bundle.json"))


def test_generate_finishes_the_export_after_its_answer(table, slow, monkeypatch):
    table.gate.clear()
    real = Client.load_draft
    monkeypatch.setattr(Client, "load_draft", lambda *given, **options: table.gate.set() or real(*given, **options))
    with serving(slow) as url:
        done = CliRunner().invoke(generate, ["Hi", "--max-tokens=2", "--cloud", url], env={"SQS_DRAFT": "auto"})
    assert done.exit_code == 0 and "before the draft was ready" in done.stderr
    assert store.obtain(table.draft, export=False).manifest.source == "draft"


@pytest.mark.parametrize("scheme", ["auto", "coupled"])
def test_where_none_can_gain_nothing_is_fetched_unless_the_scheme_needs_it(table, cloud, caplog, scheme, monkeypatch):
    monkeypatch.setattr(choice, "_MAX_ROUND_TRIP_PASSES", 0)
    with Client("auto", cloud, threads=1) as client:
        client.load_draft(scheme=scheme)
        for _ in range(2):
            result = client.generate([5] * 8, scheme=scheme, logit_bias={5: 100}, **SEEDED)
            assert result.stats.note.startswith("no draft can gain: hints would come too late")
            assert (result.stats.accepted > 0) == (scheme == "auto")
        assert table.exports == [] and len(said(caplog)) == 1 and "none, as" in said(caplog)[0]
        assert client.generate([5], scheme="c-sqs", **SEEDED).stats.accepted_from["draft"] > 0


def test_a_candidate_that_is_out_of_reach_or_cannot_pair_gives_way_to_the_next(table, stranger, slow, caplog):
    with serving(slow) as url:
        for first, cause in (("nobody/nothing", "the hub is out of reach"), (stranger, "cannot draft for target")):
            shutil.rmtree(store.cache_folder(), ignore_errors=True)
            caplog.clear()
            table.holds(first, table.draft)
            with Client("auto", url) as client:
                client.load_draft()
            assert cause in "".join(said(caplog)) and "It will be exported once" in "".join(said(caplog))
        table.asked.clear()
        table.holds("nobody/nothing", table.draft)
        with Client("auto", url) as client:  # One that is exported goes first, so this needs no hub.
            client.load_draft()
    assert table.exports == [table.draft] * 2 and table.asked == []


def test_with_no_candidate_at_hand_hints_go_on_and_rounds_say_why_not(table, slow):
    table.holds("nobody/nothing")
    with serving(slow) as url, Client("auto", url) as client:
        client.load_draft()
        for _ in range(2):
            assert "nobody/nothing is not cached" in client.generate([5], **SEEDED).stats.note
        assert table.asked == ["nobody/nothing"]
        with pytest.raises(ModelError, match=r"needs a draft, and nobody/nothing is not cached.*--draft"):
            client.generate([5], scheme="k-sqs")


def test_the_size_of_a_download_is_said_before_it_starts(table, cloud, caplog, monkeypatch, tmp_path):
    small = shutil.copytree(table.draft, tmp_path / "small", ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(hub, "open_snapshot", lambda *names: hub.Snapshot(*names, small, []))
    monkeypatch.setattr(hub.Snapshot, "download", lambda *_: None)
    table.holds("somebody/draft")
    with Client("auto", cloud) as client:
        client.load_draft(scheme="qs")
    assert said(caplog) == ["[draft: somebody/draft for target. It will be downloaded (7 MB) and exported once]"]


def test_a_changed_target_gets_its_own_draft(table, pair, monkeypatch, tmp_path):
    other = str(shutil.copytree(table.draft, tmp_path / "other"))
    chat, base = (Candidate(name, 1, 7) for name in (table.draft, other))
    monkeypatch.setattr(candidates, "FAMILIES", [Family("<|end|>", tiny.END, chat, base)])
    first = OnnxBackend(pair.target, threads=1)
    first.info = replace(first.info, vocabulary=replace(first.info.vocabulary, chat_template="{{ messages }}"))
    with serving(first) as url:
        client = Client("auto", url, threads=1)
        client.generate([5], scheme="c-sqs", **SEEDED)
    with client, serving(OnnxBackend(Bundle(pair.useless), threads=1), port=port_of(url)):
        assert client.generate([5], scheme="c-sqs", **SEEDED).stats.model == "useless"
    assert table.exports == [table.draft, other]


def test_the_draft_writes_alone_though_no_verifier_was_ever_met(table):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for options in ({"scheme": "local"}, {"fallback": "local"}):
            with Client("auto", f"127.0.0.1:{closed.getsockname()[1]}", threads=1) as client:
                assert client.generate([5], **options, **SEEDED).stats.model == "draft"


def test_a_model_in_a_folder_called_auto_is_still_the_draft(table, pair, cloud, monkeypatch, tmp_path, caplog):
    monkeypatch.chdir(tmp_path)
    Path("auto").mkdir()
    assert choice.is_auto("auto") and not choice.is_auto(Path("auto")) and not choice.is_auto("./auto")
    shutil.copytree(pair.useless, "auto", dirs_exist_ok=True)
    with Client("auto", cloud, threads=1) as client:
        assert client.generate([5], scheme="local", **SEEDED).stats.model == "useless"
    shutil.rmtree("auto")
    shutil.copytree(table.draft, "auto")
    assert not choice.is_auto("auto") and said(caplog) == []


def test_a_provider_that_cannot_work_is_refused_before_any_export(table, cloud):
    for draft in ("auto", table.draft):
        with Client(draft, cloud, provider="abacus") as client, pytest.raises(InputError, match="no provider"):
            client.generate([5])
    assert table.exports == []


def test_only_the_news_of_a_download_breaks_into_an_answer(caplog, capsys):
    screen = Screen(False, "auto")
    screen.show(Piece(text="Half a"))
    choice._say("chosen\x1b")
    choice._say("download", at_once=True)
    assert said(caplog) == ["[draft: download]"] and tuple(capsys.readouterr()) == ("Half a", "\n")
    screen.end()
    choice._say("later")
    assert said(caplog)[1:] == ["[draft: chosen\\x1b]", "[draft: later]"]


def test_a_named_draft_that_cannot_pair_is_not_exported(table, stranger, cloud):
    with Client(stranger, cloud) as client, pytest.raises(ModelError, match="stranger cannot draft for target"):
        client.generate([5])
    done = CliRunner().invoke(doctor, ["--draft", str(stranger), "--cloud", cloud])
    assert "FAIL  draft       stranger cannot draft for target" in done.stdout and table.exports == []


@pytest.mark.parametrize(("rate", "advice"), [(30, "use --draft {}, which gave 1.50×"), (20.5, "use no draft")])
def test_doctor_times_each_candidate_and_recommends(table, cloud, monkeypatch, rate, advice):
    real = Client.generate
    texts = []

    def at_a_set_rate(client, prompt, **options):
        result = real(client, prompt, **options | {"max_tokens": 2})
        if isinstance(prompt, str):
            texts.append((prompt, options["seed"], options["cache_scope"]))
            result.stats.tokens_per_s = 10 if options["scheme"] == "cloud" else rate if table.exports else 20
        return result

    monkeypatch.setattr(Client, "generate", at_a_set_rate)
    table.holds("nobody/nothing", table.draft)
    unasked = CliRunner().invoke(doctor, ["--cloud", cloud]).stdout
    assert unasked.count("would fetch it (7 MB)") == 2 and table.exports == table.asked == []
    assert "warn" not in unasked and "run `sqs-edge doctor --draft auto`" in unasked
    texts.clear()
    done = CliRunner().invoke(doctor, ["--draft=auto", "--cloud", cloud, "--threads=1"])
    assert done.exit_code == 0 and "with no draft here: 20.0 tokens/s, 2.00×" in done.stdout
    assert "warn  candidate   nobody/nothing is not cached" in done.stdout
    assert f"ok    advice      {advice.format(table.draft)}" in done.stdout
    assert len(set(texts)) == 9 and len({text[:2] for text in texts}) == 3


def test_a_result_does_not_wait_for_the_weights_and_a_failed_load_is_not_repeated(pair, slow, monkeypatch):
    loads = []
    may_end = threading.Event()
    real = Decoder.__init__

    def load(decoder, bundle, **settings):
        if bundle.manifest.source != "draft":
            return real(decoder, bundle, **settings)
        loads.append(bundle)
        assert may_end.wait(PATIENCE)
        raise ModelError("no good")

    monkeypatch.setattr(Decoder, "__init__", load)
    with serving(slow) as url, Client(pair.draft, url) as client:
        slow.fault = lambda _: until(lambda: loads)
        assert "before the draft was ready" in client.generate([5], **SEEDED).stats.note
        may_end.set()
        with pytest.raises(ModelError, match="no good"):
            client.load_draft()
        assert "no good" in client.generate([5], **SEEDED).stats.note and len(loads) == 1
