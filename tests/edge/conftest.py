"""What several files of the edge's tests share."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer

from edge_runtime.text.prompt import PromptEncoder
from parts import tiny, tokenizer_folders
from parts.agents import KEYS, QWEN, Scripted, edge, responding
from parts.endpoints import FIXED, HI, endpoint
from parts.running import cloud_process, serving
from sqs_core.checkpoint import Checkpoint


@pytest.fixture(scope="module", params=tokenizer_folders.KINDS)
def kind(request, tmp_path_factory):
    """A folder's tokenizer as the product reads it, and its judge."""
    folder = tokenizer_folders.KINDS[request.param](tmp_path_factory.mktemp("tokenizer"))
    words, read = Checkpoint(str(folder)).tokenizer(1024)
    judge = tokenizer_folders.judge(folder)
    plain = Tokenizer.from_str(judge.to_str())
    plain.encode_special_tokens = True
    printing = Tokenizer.from_str(
        re.sub(r'("content":"</?think>"[^}]*"special":)true', r"\1false", judge.to_str())
    )  # It decodes as the judge does, but keeps the reasoning markers.
    encoder = PromptEncoder(words, replace(read, chat_template="{{ messages[0].content }}"))
    return SimpleNamespace(words=words, encoder=encoder, judge=judge, plain=plain, printing=printing)


@pytest.fixture(scope="module")
def url(pair, cloud):
    with endpoint(
        pair.draft, cloud, "--ignore-eos", "--allow-origin=https://app.test", "--allow-host=edge.test"
    ) as child:
        yield child.url


@pytest.fixture
def expected(client):
    return client.chat(HI, ignore_eos=True, **FIXED)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Both ends as processes, with random weights: only a grammar can make such a target say anything."""
    folder = tmp_path_factory.mktemp("agents")
    shape = {"words": QWEN.words, "vocab_size": QWEN.vocabulary.size, "max_position_embeddings": 2048}
    source = tiny.checkpoint(folder / "target", template=QWEN.template, ends=tiny.END + 2, **shape)
    bundle = tiny.bundle(source).folder
    (folder / "keys").write_bytes(f"\ufeff{KEYS[1]}  # Bob\r\n{KEYS[2]}\r\n".encode())
    keys = "--serve-key", KEYS[0], "--serve-key-file", folder / "keys"
    with cloud_process(bundle) as cloud, edge("--cloud", cloud.url, "--draft", bundle, "--log-json", *keys) as child:
        child.cloud = cloud.url
        child.source = source
        yield child


@pytest.fixture(scope="module")
def scripted():
    backend = Scripted()
    with serving(backend) as backend.cloud, edge("--cloud", backend.cloud, "--scheme=cloud") as child:
        backend.url = child.url
        yield backend


@pytest.fixture(scope="module")
def target():
    with responding() as made:
        yield made
