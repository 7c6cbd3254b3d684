import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
from aiohttp import web

from parts import tiny
from parts.running import background, refused, run, succeeded
from sqs_core.checkpoint.files import sha256
from sqs_core.errors import ModelError
from sqs_core.model.bundle import MANIFEST, Bundle, File
from sqs_core.model.decoder import Decoder
from sqs_core.plumbing.web.listening import listening

ROLES = ["graph", "weights", "tokenizer"]


def logits(folder):
    bundle = Bundle(folder)
    bundle.tokenizer()
    decoder = Decoder(bundle)
    return decoder.run(decoder.open(), [1, 2, 3], 3)


@pytest.fixture
def copy(pair, tmp_path):
    return Bundle(shutil.copytree(pair.target.folder, tmp_path / "a bundle é"))


def test_the_command_reports_size_distance_and_what_to_run_next(pair, tmp_path):
    done = run("sqs-export", pair.source, cwd=tmp_path)
    assert all(part in succeeded(done) for part in ("MB in int8", "Distance from fp32: 0.0", "--draft models/target"))
    assert "layer 1 of 2" in done.err
    assert str(pair.source) not in (tmp_path / "models/target" / MANIFEST).read_text()


def test_a_bundle_works_when_moved_or_symlinked(pair, copy, tmp_path):
    (tmp_path / "link").symlink_to(copy.folder)
    (farm := tmp_path / "farm").mkdir()
    (blobs := tmp_path / "blobs").mkdir()
    for number, path in enumerate(copy.folder.iterdir()):
        (farm / path.name).symlink_to(shutil.copy(path, blobs / str(number)))
    for folder in (copy.folder, tmp_path / "link", farm):
        np.testing.assert_array_equal(logits(folder), logits(pair.target.folder))


@pytest.mark.parametrize("role", [*ROLES, "manifest"])
@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_file_is_named(copy, role, damage):
    path = copy.folder / (MANIFEST if role == "manifest" else copy.manifest.files[role].name)
    data = path.read_bytes()
    path.write_bytes(data[:-9] if damage == "cut" else data[:-1] + bytes([data[-1] ^ 1]))
    if damage == "gone":
        path.unlink()
    with pytest.raises(ModelError, match=path.name):
        logits(copy.folder)


def test_weights_beyond_2_gb_are_found(pair, copy):
    """The tensors move behind a hole in a sparse file, where a 32-bit offset cannot reach them."""
    files, hole = dict(copy.manifest.files), 2**31 + 4096
    graph, weights = (copy.folder / files[role].name for role in ROLES[:2])
    data, model = weights.read_bytes(), onnx.load(graph, load_external_data=False)
    with weights.open("wb") as file:
        file.seek(hole)
        file.write(data)
    for entry in (entry for tensor in model.graph.initializer for entry in tensor.external_data):
        entry.value = str(int(entry.value) + hole) if entry.key == "offset" else entry.value
    graph.write_bytes(model.SerializeToString())
    files |= {role: File(p.name, p.stat().st_size, sha256(p)) for role, p in (("graph", graph), ("weights", weights))}
    (copy.folder / MANIFEST).write_text(replace(copy.manifest, files=files).to_json())
    np.testing.assert_array_equal(logits(copy.folder), logits(pair.target.folder))


def test_a_newer_format_says_what_to_upgrade(copy):
    (copy.folder / MANIFEST).write_text(json.dumps({"format": 2}))
    with pytest.raises(ModelError, match="upgrade sqs-sd"):
        Bundle(copy.folder)


def edit_manifest(bundle, key, value):
    holder = fields = json.loads(bundle.manifest.to_json())
    *outer, last = key.split(".")
    for name in outer:
        holder = holder[name]
    holder[last] = value
    (bundle.folder / MANIFEST).write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *[("layers", value) for value in (1, 3, 0, 2.5, None, True)],
        *[("context", value) for value in ("512", -1, 513)],
        ("kv_heads", 1),
        ("head_size", 32),
        ("format", "1"),
        ("source", 7),
        ("layout", "traced"),
        ("precision", "fp16"),
        ("precision", "int3"),
        ("distance", "far"),
        ("files", []),
        ("files.graph", None),
        ("files.weights.size", "9"),
        ("vocabulary.size", 10**6),
        ("vocabulary.size", 5),
        ("vocabulary", {"size": tiny.SIZE, "fingerprint": "00"}),
        ("vocabulary.fingerprint", "?"),
        ("vocabulary.chat_template", 1),
        ("vocabulary.added_tokens", [{"id": "a", "content": 1}]),
        ("reference.tokens", [10**6]),
        ("reference.logprobs", [[0.0]]),
    ],
    ids=repr,
)
def test_a_wrong_value_in_the_manifest_is_named(copy, key, value):
    edit_manifest(copy, key, value)
    with pytest.raises(ModelError, match=rf"{MANIFEST} is damaged \({key.split('.')[0]}[^\n]*$"):
        logits(copy.folder)


def test_learnt_positions_bound_the_context_too(pair, tmp_path):
    edit_manifest(bundle := Bundle(shutil.copytree(pair.useless, tmp_path / "gpt2")), "context", 513)
    with pytest.raises(ModelError, match="context is 513, and the graph has 512"):
        logits(bundle.folder)


@pytest.mark.parametrize("key", ["later", "files.later", "vocabulary.later"])
def test_keys_from_a_later_release_are_ignored(copy, key):
    edit_manifest(copy, key, [1])
    assert Bundle(copy.folder).manifest == copy.manifest


KILLED = """
import os, shutil, sys
from pathlib import Path
from export.build import build
source, destination, moment = sys.argv[1:]
def progress(doing, *_):
    if doing == moment: os.kill(os.getpid(), 9)
move = shutil.move
shutil.move = lambda old, new: (progress(Path(old).name), move(old, new))
build(source, Path(destination), "int8", "auto", progress)
"""


@pytest.mark.parametrize("moment", ["layer 2 of 2", MANIFEST])
def test_a_killed_export_leaves_the_older_bundle_whole(pair, copy, moment):
    (copy.folder / "notes.txt").write_text("mine")
    assert subprocess.run([sys.executable, "-c", KILLED, pair.source, copy.folder, moment]).returncode == -9
    np.testing.assert_array_equal(logits(copy.folder), logits(pair.target.folder))
    again = tiny.bundle(pair.source, "int8", copy.folder)
    names = {MANIFEST, "notes.txt", *(file.name for file in again.manifest.files.values())}
    assert {path.name for path in copy.folder.iterdir()} == names
    assert [path for path in copy.folder.parent.iterdir() if path.is_dir()] == [copy.folder]


def test_a_killed_export_leaves_no_half_bundle(pair, tmp_path):
    assert (
        subprocess.run([sys.executable, "-c", KILLED, pair.source, tmp_path / "new", "output layer"]).returncode == -9
    )
    assert not (tmp_path / "new").exists()


def test_a_folder_of_other_things_is_left_alone(pair):
    with pytest.raises(ModelError, match="is not a bundle"):
        tiny.bundle(pair.source, destination=pair.source)


def test_a_full_disk_is_one_line(pair, tmp_path):
    limit = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(1, (9999,) * 2)"
    script = f"from export.cli import main; import export.build; {limit}; main()"
    refused(run("python", "-c", script, pair.source, "-o", tmp_path / "out"), "disk is full")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [(403, "GatedRepo", "is gated"), (404, "RepoNotFound", "check the spelling"), (None, "", "check the network")],
)
def test_what_the_hub_says_becomes_one_line(status, code, words, tmp_path):
    async def answer(request):
        return web.Response(status=status, headers={"X-Error-Code": code})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    with background() as there:
        url = there.call(there.stack.enter_async_context(listening(app, "127.0.0.1", 0)))
        if status is None:
            there.call(there.stack.aclose())
        refused(
            run("sqs-export", "acme/model", env={"HF_ENDPOINT": url, "HF_HOME": str(tmp_path)}, cwd=tmp_path), words
        )


def test_other_kinds_of_model_get_their_own_line(tmp_path):
    source = tiny.checkpoint(tmp_path / "model", "gpt_neox")
    refused(run("sqs-export", source, cwd=tmp_path), "gpt_neox", "[optimum]")
    tiny.edit_config(source, architectures=["BertForMaskedLM"], model_type="bert")
    refused(run("sqs-export", source, cwd=tmp_path), "not a causal language model")
    refused(run("sqs-export", "./no/such/folder", cwd=tmp_path), "neither a folder nor")
