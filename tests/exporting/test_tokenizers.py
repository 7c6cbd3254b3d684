import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.backends.torch import TorchBackend
from parts import tiny
from parts.running import fetch, serving
from parts.tokenizer_folders import END, FIRST_FREE_ID, KINDS, MARKERS, TEMPLATE, byte_level, judge, texts, write
from sqs_core.checkpoint import Checkpoint
from sqs_core.errors import ModelError
from sqs_core.vocabulary import Vocabulary, same_ids

EVERYTHING = "x.append(y);\n\nWE'LL see cafe\u0301 " + " on ".join(MARKERS)


def read(folder, width=1000):
    """The tokenizer as an edge gets it, which is as text."""
    tokenizer, vocabulary = Checkpoint(str(folder)).tokenizer(width)
    return Tokenizer.from_str(tokenizer.to_str()), vocabulary


def agree(ours, theirs, text):
    ids = theirs.encode(text).ids
    assert ours.encode(text).ids == ids
    assert ours.decode(ids) == theirs.decode(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_ids_are_the_judges(kind, tmp_path, monkeypatch):
    theirs = judge(KINDS[kind](tmp_path))
    monkeypatch.setitem(sys.modules, "transformers", None)  # As in the base install.
    ours, vocabulary = read(tmp_path)
    agree(ours, theirs, EVERYTHING)

    @settings(max_examples=40)
    @given(texts)
    def any_text(text):
        agree(ours, theirs, text)
        assert [*vocabulary.start_tokens, *ours.encode(text, add_special_tokens=False).ids] == theirs.encode(text).ids

    any_text()


markers = st.sampled_from(MARKERS[:5])
lists = st.lists(markers, max_size=3, unique=True)
flags = st.fixed_dictionaries({}, optional=dict.fromkeys(["lstrip", "rstrip", "normalized"], st.booleans()))
flagged = st.builds(lambda content, more: {"content": content, **more}, markers, flags)


@st.composite
def folders(draw):
    """The arguments of `write` for a folder whose files overlap, and may contradict each other."""
    first = FIRST_FREE_ID + draw(st.integers(0, 1))
    new = draw(st.lists(st.sampled_from(MARKERS[1:5]), max_size=3, unique=True))
    decoder = {
        first + n: {"content": each, "special": draw(st.booleans()), **draw(flags)} for n, each in enumerate(new)
    }
    named = st.none() | markers | flagged.map(lambda fields: {"__type": "AddedToken", **fields})
    config = {
        **dict.fromkeys(["bos_token", "eos_token", "pad_token"], named),
        **dict.fromkeys(["add_bos_token", "add_eos_token", "add_prefix_space"], st.booleans()),
        "image_token": st.just("<image>"),
        "additional_special_tokens": lists,
        "extra_special_tokens": lists | st.just({"audio_token": "<s>"}),
        "added_tokens_decoder": st.just(decoder),
    }
    overrides = {"eos_token": markers | flagged, "additional_special_tokens": lists}
    files = {
        "added_tokens.json": st.just({each: first + n for n, each in enumerate(new)}),
        "special_tokens_map.json": st.fixed_dictionaries({}, optional=overrides),
    }
    whole = draw(st.booleans())
    classes = ["GPT2Tokenizer", "Qwen2TokenizerFast", *["PreTrainedTokenizerFast"] * whole]
    return {
        "whole": whole,
        "family": draw(st.sampled_from(["llama", "gpt2", "qwen2", "qwen3"])),
        "tokenizer_class": draw(st.sampled_from(classes)),
        "files": draw(st.fixed_dictionaries({}, optional=files)),
        **draw(st.fixed_dictionaries({}, optional=config)),
    }


@settings(max_examples=60)
@given(folders())
def test_files_that_overlap_are_read_as_transformers_reads_them(arguments):
    with TemporaryDirectory() as name:
        folder = write(Path(name), **arguments)
        agree(read(folder)[0], judge(folder), EVERYTHING)


def test_the_pipeline_in_tokenizer_json_outranks_the_class(tmp_path):
    write(tmp_path, lambda: byte_level(add_prefix_space=True), tokenizer_class="Qwen2Tokenizer", add_bos_token=True)
    text = "Bread needs time, WE'LL see"
    assert read(tmp_path)[0].encode(text).ids == byte_level(add_prefix_space=True).encode(text).ids


def test_another_class_takes_transformers_and_is_refused_without_it(tmp_path, monkeypatch):
    write(tmp_path, whole=False, tokenizer_class="RobertaTokenizer")
    ours, vocabulary = read(tmp_path)
    agree(ours, judge(tmp_path), EVERYTHING)
    assert vocabulary.special_tokens["bos_token"] == "<s>"
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModelError, match="pip install transformers"):
        read(tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_folder_with_no_tokenizer_is_refused(family, tmp_path):
    (write(tmp_path, family=family) / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match="has no tokenizer"):
        read(tmp_path)


def test_an_empty_list_of_merges_is_refused(tmp_path):
    (KINDS["two files, GPT-2"](tmp_path) / "merges.txt").write_text("")
    with pytest.raises(ModelError, match=r"merges\.txt is empty"):
        read(tmp_path)


def test_a_guess_is_never_silent(tmp_path, caplog):
    read(KINDS["two files and added_tokens.json"](tmp_path / "sound"))
    assert not caplog.text
    tokenizer, _ = read(write(tmp_path / "no class", whole=False))
    assert "GPT-2's rules" in caplog.text
    assert tokenizer.encode(END).ids == [FIRST_FREE_ID - 1]
    read(write(tmp_path / "gap", files={"added_tokens.json": {"<|recipe|>": 900}}))
    assert f"'<|recipe|>': it is {FIRST_FREE_ID}, not 900" in caplog.text


@pytest.mark.parametrize(
    "arguments",
    [
        {"chat_template": TEMPLATE},
        {"chat_template": [{"name": "tool_use", "template": "other"}, {"name": "default", "template": TEMPLATE}]},
        {"chat_template": {"default": TEMPLATE}},
        {"files": {"chat_template.json": {"chat_template": TEMPLATE}}},
        {"files": {"processor_config.json": {"chat_template": TEMPLATE}}},
        {"chat_template": TEMPLATE, "files": {"chat_template.json": {"chat_template": "other"}}},
    ],
)
def test_the_template_is_found_wherever_it_lies(arguments, tmp_path):
    assert read(write(tmp_path, **arguments))[1].chat_template == TEMPLATE
    (tmp_path / "chat_template.jinja").write_bytes(b"first\r\nchoice")
    assert read(tmp_path)[1].chat_template == "first\nchoice" == AutoTokenizer.from_pretrained(tmp_path).chat_template


def test_the_tool_template_and_the_response_template_travel_with_the_vocabulary(tmp_path):
    named = [{"name": "tool_use", "template": "listed"}, {"name": "default", "template": TEMPLATE}]
    response = {"start_anchor": "é", "fields": {"content": {}}}
    vocabulary = read(write(tmp_path, chat_template=named, response_template=response))[1]
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert vocabulary.tool_template == theirs.chat_template["tool_use"]
    assert json.loads(vocabulary.response_template) == theirs.response_template

    theirs.chat_template["tool_use"] = "in a file"
    theirs.save_pretrained(tmp_path)
    assert read(tmp_path)[1].tool_template == "in a file"

    sent = json.loads(json.dumps(asdict(vocabulary)))
    assert Vocabulary.from_json(sent) == vocabulary
    del sent["tool_template"], sent["response_template"]
    assert Vocabulary.from_json(sent) == replace(vocabulary, tool_template=None, response_template=None)


def test_the_model_says_which_tokens_start_and_end(tmp_path):
    config = {"model_type": "gpt2", "text_config": {"bos_token_id": 5, "eos_token_id": [6, 7]}}
    write(tmp_path, tiny.tokenizer, files={"config.json": config})
    _, vocabulary = read(tmp_path, tiny.SIZE)  # The model has no row for the class's own <|endoftext|>.
    assert vocabulary.special_tokens == {"bos_token": tiny.tokenizer().id_to_token(5)}
    assert vocabulary.end_tokens == (6, 7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["two files and added_tokens.json", "chat_template.json"])
def test_files_as_windows_saves_them_read_the_same(kind, encoding, tmp_path):
    tokenizer, vocabulary = read(KINDS[kind](tmp_path))
    for path in tmp_path.iterdir():
        path.write_text(path.read_text(encoding="utf-8") + "\n", encoding=encoding, newline="\r\n")
    again, same = read(tmp_path)
    assert (again.to_str(), same) == (tokenizer.to_str(), vocabulary)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("tokenizer.json", {"model": 1}),
        ("tokenizer_config.json", []),
        ("tokenizer_config.json", {"eos_token": 2}),
        ("tokenizer_config.json", {"additional_special_tokens": "<|oven|>"}),
        ("tokenizer_config.json", {"added_tokens_decoder": {"first": {"content": "a"}}}),
        ("tokenizer_config.json", {"chat_template": ["text"]}),
        ("special_tokens_map.json", {"eos_token": {"text": "a"}}),
        ("added_tokens.json", {"300": "<|recipe|>"}),
        ("added_tokens.json", {"<|recipe|>": float("inf")}),
        ("chat_template.json", {"chat_template": 1}),
        ("config.json", {"bos_token_id": "1"}),
        ("generation_config.json", {"eos_token_id": "2"}),
    ],
)
def test_a_file_of_the_wrong_shape_is_named(name, fields, tmp_path):
    with pytest.raises(ModelError, match=name):
        read(write(tmp_path, files={name: fields}))


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_a_verifier_serves_the_whole_tokenizer(backend, tmp_path):
    source = KINDS["two files and added_tokens.json"](tiny.checkpoint(tmp_path / "model", vocab_size=FIRST_FREE_ID + 1))
    loaded = (
        OnnxBackend(tiny.bundle(source), threads=1) if backend == "onnx" else TorchBackend(BackendOptions(str(source)))
    )
    with serving(loaded) as url:
        agree(Tokenizer.from_str(fetch(f"{url}/v1/tokenizer").text), judge(source), EVERYTHING)
        assert json.loads(fetch(f"{url}/v1/info").text)["vocabulary"]["size"] == FIRST_FREE_ID + 1


def test_only_the_ordinary_tokens_must_agree_for_a_pair(tmp_path):
    kinds = "prefix space", "two files, Qwen2", "added_tokens.json", "special_tokens_map.json"
    models = [read(KINDS[kind](tmp_path / kind)) for kind in kinds]
    for draft, _ in models:
        for _, target in models:
            assert same_ids(draft, target)
    assert not same_ids(tiny.tokenizer(), models[0][1])
