"""The llama backend as a verifier, with its flags, its tokenizer and its draft. `make test-llama` runs these."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import product

import numpy as np
import psutil
import pytest
from scipy.stats import chisquare
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

pytest.importorskip("llama_cpp", reason="run `make test-llama`")

import llama_cpp

from cloud_verifier.backends import BackendOptions, Rows, chain
from cloud_verifier.backends.choice import load
from cloud_verifier.backends.llama import LlamaBackend
from cloud_verifier.drafts import DraftRows
from cloud_verifier.drafts.llama import LlamaDraft
from edge_runtime import Client, InputError, ModelError, ProtocolError
from parts import ggufs, llama_files, tiny
from parts.faults import Openings, slow_cloud_process
from parts.running import Gated, cloud_process, fetch, refused, run, serving
from parts.tables import converse, opening
from sqs_core.checkpoint.gguf.splitting import SPLITTING, Splitting
from sqs_core.method.sampling import Sampling, distribution
from sqs_core.wire import codec, messages

LONG = {"max_tokens": 60, "ignore_eos": True}
SCHEMES = ["cloud", "auto", "coupled", "qs", "k-sqs", "c-sqs"]


@pytest.fixture
def write(tmp_path):
    return lambda kind="dense", name="model", **options: llama_files.write(tmp_path / f"{name}.gguf", kind, **options)


@pytest.fixture(scope="module")
def converted(pair, tmp_path_factory):
    """The target that the pair's draft resembles."""
    return ggufs.write(pair.source, tmp_path_factory.mktemp("llama") / "target.gguf")


def backend_of(path, **options):
    return load(BackendOptions(str(path), **{"threads": 1} | options))


def logits_after(backend, text):
    (logits,) = backend.score([rows := Rows(backend.open(), text, 0, text, chain(1))])
    backend.release(rows.cache)
    return logits[0].astype(np.float64)


def test_one_command_serves_a_split_file_mapped_and_names_its_quantisation(write, tmp_path):
    write("experts", stored="Q8_0", per_file=8, metadata={"general.sampling.temp": 0.5})
    first, second, *_ = sorted(tmp_path.glob("*.gguf"))
    flags = "--cache-type=q8_0", "--context=300", "--n-cpu-moe=1", "--gpu-layers=0"
    with cloud_process(second, *flags) as server, Client("", server.url) as client:
        info = json.loads(fetch(f"{server.url}/v1/info").text)
        assert client.generate("Hi", **LONG).stats.tokens == 60
        mapped = {each.path for each in psutil.Process(server.pid).memory_maps()}
    assert (info["model"], info["precision"], info["context_length"]) == ("model", "Q8_0", 300)
    assert info["runtime"].startswith("llama-cpp-python") and info["runtime"].endswith("q8_0")
    assert info["sampling"] == {"temperature": 0.5}
    assert str(first) in mapped and not [path for path in mapped if "torch" in path]
    assert all("level=" in line for line in server.log)


def test_the_target_is_named_by_its_weights_and_its_cache(write):
    same = [backend_of(write(name=name), threads=threads).info.target for name, threads in (("a", 1), ("b", 2))]
    others = backend_of(write(noise=0.01)), backend_of(write(), cache_type="q8_0")
    assert same[0] == same[1] and len({*same, *(other.info.target for other in others)}) == 3
    assert backend_of(write(metadata={"general.file_type": 15})).info.precision == "Q4_K_M"


def test_a_precision_sends_a_file_to_another_backend(converted):
    assert isinstance(backend_of(converted), LlamaBackend)
    assert backend_of(converted, precision="int8").info.precision == "int8"


@pytest.mark.parametrize(
    ("metadata", "options", "complaint"),
    [
        ({}, {"backend": "llama", "precision": "int8"}, "drop --precision"),
        ({}, {"device": "cuda:9"}, "--device cuda:9 cannot be met"),
        ({}, {"max_batch": 300}, "--max-batch must be from 1 to"),
        ({"llama.block_count": 3}, {}, "cannot load .*model.gguf.*blk.2"),
        ({"llama.attention.causal": False}, {}, "model for embeddings"),
        ({"general.type": "adapter"}, {}, "llama-export-lora"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "tokenizer of type 'rwkv'"),
        ({"llama.attention.key_length": 16, "llama.rope.dimension_count": 16}, {}, "wrong shape"),
    ],
)
def test_what_cannot_be_served_is_named(write, metadata, options, complaint):
    with pytest.raises((InputError, ModelError), match=complaint):
        backend_of(write(metadata=metadata), **options)


def test_the_command_says_in_one_line_why_it_cannot_start(pair, write, converted):
    unknown = write()
    unknown.write_bytes(unknown.read_bytes().replace(b"llama", b"lxama"))
    refused(run("sqs-cloud", unknown, "--port=0"), "cannot load", "lxama")
    refused(run("sqs-cloud", pair.source, "--port=0", "--backend=llama"), "only GGUF files")
    refused(run("sqs-cloud", converted, "--port=0", "--cache-type=q8_0"), "cannot make a cache", "--cache-type")
    twice = ggufs.vocabulary()["tokenizer.ggml.tokens"]  # llama.cpp asserts that no token is there twice.
    aborting = write(metadata={"tokenizer.ggml.tokens": [*twice[:-1], twice[0]]})
    refused(run("sqs-cloud", aborting, "--port=0"), "llama.cpp cannot run this model")


def test_a_token_that_the_file_suppresses_is_never_drawn(write):
    backend = backend_of(write(metadata={"tokenizer.ggml.suppress_tokens": [3, 9]}))
    backend.reserve()
    assert np.flatnonzero(logits_after(backend, [1, 2]) == -np.inf).tolist() == [3, 9]


TEXT = (
    "We'll see: DON'T call getValue(x).size on 12345678 items,  it's  9.50% more!\n\n\tdef f(a_b):\r\n    return a/b\n"
    "// done.\n/usr Grüße, ça va? 你好世界abc こんにちは 안녕 नमस्ते दुनिया 🙂🙂   end  "
)


@pytest.fixture(scope="module")
def eager_vocabulary():
    """It was learnt from unsplit text, so a token crosses any place where splitting wrongly lets it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    tokenizer.train_from_iterator([TEXT[at : at + 3] for at in range(len(TEXT))] + ["ferry, 7:45 and"], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "<s>"]
    fields = {"tokens": tokens, "merges": list(map(" ".join, model["merges"])), "token_type": None}
    fields |= dict.fromkeys(("bos_token_id", "eos_token_id"), len(tokens) - 1)
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


@pytest.mark.parametrize("rules", SPLITTING)
def test_text_is_split_as_llama_cpp_splits_it(write, eager_vocabulary, rules):
    backend = backend_of(write(metadata=eager_vocabulary | {"tokenizer.ggml.pre": rules}))
    tokenizer = Tokenizer.from_str(backend.tokenizer_json)
    text = TEXT[: TEXT.index("न")] if rules == "kimi-k2" else TEXT  # llama.cpp departs from Kimi's at combining marks.
    assert tokenizer.encode(text).tokens == list(map(tokenizer.id_to_token, backend.model.tokenize(text)))


def test_a_tokenizer_that_differs_from_llama_cpps_is_refused(write, eager_vocabulary, monkeypatch):
    monkeypatch.setitem(SPLITTING, "qwen2", Splitting())
    with pytest.raises(ModelError, match="otherwise than llama"):
        backend_of(write(metadata=eager_vocabulary | {"tokenizer.ggml.pre": "qwen2"}))


@pytest.mark.parametrize("kind", ["dense", "experts", "window", "hybrid"])
@pytest.mark.parametrize(
    "settings",
    [{"scheme": "qs", "draft_length": 2}, {"scheme": "c-sqs", "repeatable": True}, {"scheme": "coupled"}],
    ids=lambda settings: settings["scheme"],
)
def test_texts_have_the_models_distribution(write, kind, settings):
    """Chi-squared over the 27 texts of three tokens that top-k leaves, with a draft that is often wrong."""
    backend = backend_of(write(kind))
    draft = backend_of(write(kind, "draft", noise=0.15))
    size = backend.reserve()
    draft.reserve()
    sampling = {"temperature": 2, "top_k": 3}
    exact = {(): 1.0}
    for _ in range(3):
        odds = {text: distribution(logits_after(backend, [0, *text]), Sampling(**sampling)) for text in exact}
        exact = {(*text, int(t)): exact[text] * odds[text][t] for text in exact for t in np.flatnonzero(odds[text])}

    opened = []
    backend.info = replace(backend.info, target="0" * 16)  # As `converse` names it.
    backend.reserve = lambda: size  # Each conversation has a new engine, which never hands its cache back.
    backend.open = lambda *_: opened.append(LlamaBackend.open(backend)) or opened[-1]
    known = {}
    seen = Counter()
    accepted = 0

    def drafted(text):
        return known[key] if (key := tuple(text)) in known else known.setdefault(key, logits_after(draft, text))

    for seed in range(runs := 500):
        options = {"seed": seed, "backend": lambda *_: backend, "ignore_eos": True, **sampling, **settings}
        outcome = converse(drafted, None, tiny.SIZE, 3, **options)
        backend.release(opened.pop())
        seen[tuple(outcome.tokens)] += 1
        accepted += outcome.stats.accepted
    assert seen.keys() <= exact.keys()
    assert accepted > runs / 10
    assert chisquare([seen[text] for text in exact], [runs * p for p in exact.values()])[1] > 1e-3


def test_every_scheme_a_grammar_and_log_probabilities_agree_with_the_onnx_backend(pair, converted, client):
    schema = {"type": "array", "items": {"enum": ["the", "DEF"]}, "minItems": 5, "maxItems": 5}
    requests = [{"scheme": scheme, "logprobs": 2, **LONG} for scheme in SCHEMES] + [{"json_schema": schema}]
    with serving(backend_of(converted)) as url, Client(pair.draft, url, threads=1) as ours:
        for options in requests:
            options |= {"temperature": 0, "logit_bias": {tiny.SIZE - 1: -100}}
            *pieces, last = ours.stream("Hi", **options)
            *expected, _ = client.stream("Hi", **options)
            assert last.result.token_ids == [piece.token_id for piece in expected]
            if "logprobs" in options:
                got, wanted = ([piece.logprob.logprob for piece in each] for each in (pieces, expected))
                assert got == pytest.approx(wanted, abs=2e-3)


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
def test_a_seed_repeats_alone_among_others_and_with_any_hints(write, kind):
    with (
        serving(backend_of(write(kind, stored="Q8_0"))) as url,
        Client("", url) as client,
        ThreadPoolExecutor(6) as pool,
    ):
        options = {"seed": 3, "temperature": 1, "max_tokens": 300, "ignore_eos": True}
        alone = client.generate("Hi", scheme="cloud", **options)
        others = [pool.submit(client.generate, "Ho" * count, **LONG) for count in range(1, 5)]
        among = [pool.submit(client.generate, "Hi", **options) for _ in range(2)]
        assert [each.result().token_ids for each in among] == [alone.token_ids] * 2
        assert all(each.result().stats.tokens == 60 for each in others)


def test_temperature_0_without_a_seed_shares_its_passes(write, monkeypatch):
    asked = []
    encode = codec.Codec.encode
    monkeypatch.setattr(codec.Codec, "encode", lambda self, message: asked.append(message) or encode(self, message))
    with serving(backend_of(write())) as url, Client("", url) as client:
        client.generate("Hi", temperature=0, max_tokens=2)
        client.generate("Hi", temperature=0, max_tokens=2, seed=1)
    assert [each.repeatable for each in asked if isinstance(each, messages.Open)] == [False, True]


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
def test_more_requests_than_the_cache_holds_take_turns_and_get_their_own_texts(write, kind, monkeypatch):
    openings = Openings(monkeypatch)
    backend = backend_of(write(kind), max_batch=3)
    with serving(backend, cache_bytes=2**19) as url, Client("", url) as client, ThreadPoolExecutor(7) as pool:
        prompts = [tiny.some_tokens(80 + index, index) for index in range(7)]
        results = list(pool.map(lambda prompt: client.generate(prompt, **LONG), prompts))
        assert [each.token_ids for each in results] == [openings.undisturbed(client, e).token_ids for e in results]
        assert not any(each.stats.reconnects for each in results)


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
def test_a_next_turn_starts_in_the_kept_cache(write, kind):
    backend = Gated(backend_of(write(kind)))
    prompt = tiny.some_tokens(150)
    with serving(backend) as url, Client("", url) as client:
        client.generate(prompt, **LONG)
        backend.passes.clear()
        client.generate([*prompt[:-4], 1, 2, 3], max_tokens=1)
    assert backend.passes == [[(146, 3, 1)]]


def test_a_failed_decode_fails_its_request_by_name_and_the_verifier_goes_on(write, monkeypatch):
    with serving(backend_of(write())) as url, Client("", url) as client:
        expected = client.generate("Hi", seed=1, **LONG)
        with monkeypatch.context() as patch, pytest.raises(ProtocolError, match=r"llama\.cpp failed .* status -3"):
            patch.setattr(llama_cpp, "llama_process", lambda *_: -3)
            client.generate("Hi", **LONG)
        assert client.generate("Hi", seed=1, **LONG).token_ids == expected.token_ids


@pytest.mark.parametrize("kind", ["dense", "window", "hybrid"])
def test_a_draft_scores_its_leaves_as_a_fresh_run_does(write, kind):
    """Over several steps and commits, and for a second request that starts as the first does."""
    target = backend_of(path := write(kind))
    target.reserve()
    draft = LlamaDraft(str(path), target, BackendOptions("", threads=1))
    draft.reserve()
    rng = np.random.default_rng(0)
    for turn in range(2):
        text = [*tiny.some_tokens(30), *[turn] * 20]
        cache = draft.open(opening(tiny.SIZE, 500, text), None)
        leaves = [()]
        for _ in range(25):
            (scores,) = draft.step([DraftRows(cache, None, text, leaves)], nullcontext)
            assert set(scores.scored) >= set(leaves)
            for guesses, ids, logits in zip(scores.scored, *scores.shortlist, strict=True):
                np.testing.assert_allclose(logits, logits_after(target, [*text, *guesses])[ids], atol=0.1)
            if len(leaves[0]) == 3 or rng.random() < 0.2:
                text += [*leaves[-1][: rng.integers(4)], 255]
                leaves = [()]
            else:
                tokens = rng.permutation(200)[: min(3, draft.max_leaves)].tolist()
                leaves = [(*leaf, token) for leaf, token in product(leaves[:2], tokens)]


@pytest.mark.parametrize("runs_as", ["a bundle", "it is"])
def test_a_draft_runs_beside_the_target_and_changes_no_text(converted, write, runs_as, monkeypatch):
    """No bundle holds a hybrid. The passes are slowed, or no draft would be worth its steps."""
    path = converted if runs_as == "a bundle" else write("hybrid")
    openings = Openings(monkeypatch)
    with slow_cloud_process(path, "--draft", path) as server, Client("", server.url) as client:
        result = client.generate("Hi", **LONG)
        assert result.token_ids == openings.undisturbed(client, result).token_ids
        assert result.stats.accepted_from["server_draft"] > 15
