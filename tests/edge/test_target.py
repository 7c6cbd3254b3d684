"""The target owns the text: its info and tokenizer, their cache, and how a change is noticed."""

import json
import threading
from dataclasses import replace
from functools import partial

import pytest
import transformers
from tokenizers import pre_tokenizers

from cloud_verifier.backends.onnx import OnnxBackend
from edge_runtime import Client, InputError
from edge_runtime.text import prompt as prompt_module
from parts import tiny, tokenizer_folders
from parts.running import fetch, port_of, refused, run, serving
from parts.verifiers import protocol_1_verifier, record_routes, saying

FIXED = {"seed": 1, "max_tokens": 12, "ignore_eos": True}
FIRST_MEETING = ["info", "tokenizer", "socket"]


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SQS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def ask(url, prompt="Hi", **options):
    """A new client shares only the disk with earlier ones, as a new process does."""
    with Client(cloud=url) as client:
        return client.generate(prompt, **FIXED, **options)


def with_prefix_space():
    words = tiny.tokenizer()
    words.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    return words


def assert_the_draft_has_no_say(draft, url, own_tokens, prompt):
    expected = ask(url, prompt, raw=True, scheme="cloud")
    assert own_tokens != expected.stats.prompt_tokens
    with Client(draft.folder, url, threads=1) as client:
        for scheme in ("auto", "coupled", "c-sqs"):
            result = client.generate(prompt, raw=True, scheme=scheme, **FIXED)
            assert result.stats.prompt_tokens == expected.stats.prompt_tokens
            assert scheme == "c-sqs" or (result.token_ids, result.text) == (expected.token_ids, expected.text)


def test_a_drafts_prefix_space_has_no_say(cloud, tmp_path):
    draft = tiny.bundle(tiny.checkpoint(tmp_path / "draft", words=with_prefix_space(), template="{{ 'other' }}"))
    assert_the_draft_has_no_say(draft, cloud, len(draft.tokenizer().encode("the bread").ids), "the bread")
    with Client(draft.folder, cloud, threads=1) as client:
        assert client.generate("Hi", **FIXED).text == ask(cloud, scheme="cloud").text


def test_a_drafts_tokenizer_that_transformers_saved_again_has_no_say(tmp_path):
    def splitting_digits():
        """As SmolLM2's does. GPT2Tokenizer puts its own pre-tokenizer in the place of this one."""
        words = tokenizer_folders.byte_level()
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.Punctuation(), words.pre_tokenizer]
        words.pre_tokenizer = pre_tokenizers.Sequence(steps)
        return words

    write = partial(tokenizer_folders.write, tokenizer=splitting_digits, tokenizer_class="GPT2Tokenizer")
    size = tokenizer_folders.FIRST_FREE_ID
    target, draft = (write(tiny.checkpoint(tmp_path / name, vocab_size=size)) for name in ("target", "draft"))
    transformers.AutoTokenizer.from_pretrained(draft).save_pretrained(draft)
    draft = tiny.bundle(draft)
    prompt = " ".join(tokenizer_folders.PHRASES)[:120]
    with serving(OnnxBackend(tiny.bundle(target), threads=1)) as url:
        assert_the_draft_has_no_say(draft, url, len(draft.tokenizer().encode(prompt).ids), prompt)


def test_the_info_and_the_tokenizer_are_fetched_once(cloud, monkeypatch):
    routes = record_routes(monkeypatch)
    assert ask(cloud).text == ask(cloud).text
    assert routes == [*FIRST_MEETING, "socket"]
    routes.clear()
    ask(cloud.replace("127.0.0.1", "localhost"))  # The tokenizer is kept by its content, and not by the URL.
    assert routes == ["info", "socket"]


def test_a_damaged_cache_is_mended_unnoticed(cloud, cache, monkeypatch):
    expected = ask(cloud).token_ids
    routes = record_routes(monkeypatch)
    files = list(cache.rglob("*.gz"))
    assert len(files) == 2
    for path in files:
        whole = path.read_bytes()
        still_json = whole.replace(b"assistant", b"assistent").replace(b'_space":false', b'_space":true ')
        assert still_json != whole
        for damaged in (b"", b"[]", whole[:-20], whole[:10] + b"\xff" * 9, still_json):
            path.write_bytes(damaged)
            assert ask(cloud).token_ids == expected
            routes.clear()
            ask(cloud)
            assert routes == ["socket"]


def test_a_cache_that_cannot_be_written_costs_only_round_trips(cloud, cache, monkeypatch):
    cache.write_text("a file, where the folder should be")
    routes = record_routes(monkeypatch)
    assert ask(cloud).text == ask(cloud).text and routes == FIRST_MEETING * 2


def changed(pair, change):
    backend = saying(pair, "new " if change == "weights" else "old ", context=64 if change == "context" else 128)
    if change == "weights":
        backend.info = replace(backend.info, target="1" * 16)
    elif change == "template":
        vocabulary = replace(backend.info.vocabulary, chat_template="Well: " + tiny.TEMPLATE)
        backend.info = replace(backend.info, vocabulary=vocabulary)
    elif change == "tokenizer":
        backend.tokenizer_json = with_prefix_space().to_str()
    return backend


@pytest.mark.parametrize("change", ["weights", "template", "tokenizer", "context"])
def test_a_changed_target_is_noticed_by_a_new_client_and_an_idle_one(pair, change, monkeypatch, tmp_path):
    def outcome(client):
        result = client.generate("Hi", ignore_eos=True)
        return result.stats.prompt_tokens, result.text, result.stats.reconnects

    with serving(changed(pair, None)) as url:
        idle = Client(pair.draft, url, threads=1)
        before = outcome(idle)
    with idle, serving(changed(pair, change), port=port_of(url)):
        with Client(cloud=url) as fresh:
            found = [outcome(fresh), outcome(idle)]
        monkeypatch.setenv("SQS_CACHE", str(tmp_path / "empty"))
        with Client(cloud=url) as stranger:
            assert found == [outcome(stranger)] * 2 and before not in found


def test_a_prompt_that_fits_only_the_new_context_is_not_refused(pair):
    with serving(changed(pair, "context")) as url, pytest.raises(InputError, match="fewer than 64"):
        ask(url, [1] * 100)
    with serving(changed(pair, None), port=port_of(url)):
        assert ask(url, [1] * 100).stats.tokens == 12


@pytest.mark.parametrize("met_before", [False, True])
def test_a_verifier_of_protocol_1_is_refused_in_one_line_that_says_to_upgrade(pair, met_before):
    """An edge that has the info on its disk goes straight to the socket."""
    with serving(changed(pair, None)) as url:
        info = json.loads(fetch(f"{url}/v1/info").text)
        if met_before:
            ask(url)
    with protocol_1_verifier(info, port_of(url)):
        done = run("sqs-edge", "generate", "Hi", "--cloud", url)
    refused(done, "protocol 1", "upgrade sqs-sd on the verifier")
    assert len(done.err.splitlines()) == 1


def test_nothing_is_tokenised_on_the_event_loop(client, monkeypatch):
    threads = set()
    tokenize = prompt_module._tokenize

    def watched(*arguments):
        threads.add(threading.current_thread().name)
        return tokenize(*arguments)

    monkeypatch.setattr(prompt_module, "_tokenize", watched)
    client.generate("Hi", prediction="Hello", max_tokens=1)
    client.room("Hi")
    with pytest.raises(InputError, match=r"at least \d+ tokens"):
        client.generate("word " * 400_000)
    assert threads and all(name.startswith("asyncio_") for name in threads)
