"""Weights in every form that transformers loads, the hub's files, and the caches' notice of a change."""

import hashlib
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from aiohttp import web
from safetensors.torch import load_file, save_file

from cloud_verifier.backends.torch import TorchBackend
from parts import ggufs, tiny
from parts.running import background, run, succeeded
from sqs_core.checkpoint import Checkpoint
from sqs_core.checkpoint.converted import converted
from sqs_core.errors import ModelError
from sqs_core.model import store
from sqs_core.model.decoder import Decoder
from sqs_core.plumbing.web.listening import listening

TEXT = tiny.some_tokens(20)
FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])


@pytest.fixture
def folder(pair, tmp_path):
    return shutil.copytree(pair.source, tmp_path / "model")


def take_weights(folder):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def pickle_weights(folder, state, zipped=True, name="pytorch_model.bin"):
    torch.save(state, folder / name, _use_new_zipfile_serialization=zipped)


def matches_transformers(folder):
    decoder = Decoder(tiny.bundle(folder))
    logits = decoder.run(decoder.open(), TEXT, len(TEXT))
    return tiny.distances(logits, tiny.reference_logits(folder, TEXT)).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "name"), [("llama", "model.embed_tokens.weight"), ("gpt2", "transformer.wte.weight")]
)
def test_tied_weights_saved_only_as_the_output_layer(family, name, tmp_path):
    tensors = take_weights(folder := tiny.checkpoint(tmp_path / "model", family, tie_word_embeddings=True))
    tensors["lm_head.weight"] = tensors.pop(name)
    save_file(tensors, folder / "model.safetensors")
    assert matches_transformers(folder)


def test_weights_under_another_name_with_a_value_head(folder):
    save_file(take_weights(folder) | {"v_head.summary.weight": torch.ones(1, 64)}, folder / "mine.safetensors")
    tiny.edit_config(folder, transformers_weights="mine.safetensors")
    assert matches_transformers(folder)


@FORMATS
def test_pytorch_model_bin(zipped, tmp_path):
    state = tiny.reference(folder := tiny.checkpoint(tmp_path / "model", "gpt2")).state_dict()  # Two share a storage.
    take_weights(folder)
    pickle_weights(folder, state, zipped)
    assert matches_transformers(folder)


@FORMATS
def test_shards_of_views_and_parameters_in_any_float(folder, zipped):
    tensors = take_weights(folder)
    forms = [
        lambda tensor: tensor.bfloat16().t().contiguous().t(),
        lambda tensor: torch.stack([tensor * 0, tensor]).half()[1],
        lambda tensor: torch.nn.Parameter(tensor.double()),
    ]
    places = {}
    for number, form in enumerate(forms):
        shard = {name: form(tensors[name]) for name in list(tensors)[number::3]}
        pickle_weights(folder, shard, zipped, file := f"pytorch_model-{number}.bin")
        places |= dict.fromkeys(shard, file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    assert matches_transformers(folder)


class Toucher:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("form", ["zip", "before torch 1.6", "bare"])
def test_a_pickle_never_runs_code(folder, form):
    state = take_weights(folder) | {"extra": Toucher(folder / "ran")}
    if form == "bare":
        (folder / "pytorch_model.bin").write_bytes(pickle.dumps(state["extra"]))
    else:
        pickle_weights(folder, state, form == "zip")
    with pytest.raises(ModelError, match=r"could run code, so it was not loaded\. Get the model as safetensors"):
        tiny.bundle(folder)
    with pytest.raises(ModelError, match="could run code"):
        TorchBackend(str(folder))
    assert not (folder / "ran").exists()


@FORMATS
def test_a_cut_pickle_is_called_damaged(folder, zipped):
    pickle_weights(folder, take_weights(folder), zipped)
    data = (path := folder / "pytorch_model.bin").read_bytes()
    for length in (0, 10, 900, len(data) // 2, len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match=r"is damaged .*: download it again"):
            tiny.bundle(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "model.gguf"])
def test_a_clone_without_git_lfs_is_told_so(folder, name):
    take_weights(folder)
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    with pytest.raises(ModelError, match="git lfs pull"):
        tiny.bundle(folder)


def test_both_caches_notice_a_changed_file_adapter_or_base(pair, tmp_path, monkeypatch):
    exported = []
    monkeypatch.setattr(store, "_export", lambda model, place, *_: exported.append(tiny.bundle(model, "fp32", place)))
    base = ggufs.write(pair.source, tmp_path / "base.gguf")
    adapter = tiny.adapter(tmp_path / "adapter", base)

    def places(model):
        return store.obtain(str(model), "fp32").folder, converted(Checkpoint(str(model)), "fp32")

    seen = [*places(base), *places(adapter)]
    assert [*places(base), *places(adapter)] == seen and len(exported) == 2
    seen += places(tiny.adapter(adapter, base, 2.0))
    seen += places(ggufs.write(pair.source, base, kind="F16"))
    seen += places(adapter)
    assert len(set(seen)) == 10
    weights = next(seen[-1].glob("*.safetensors"))
    sound = weights.read_bytes()
    weights.write_bytes(sound[:-9])
    assert places(adapter)[1] == weights.parent and weights.read_bytes() == sound


def hub(root, fetched):
    """Serves each folder of `root` as the repository acme/NAME, and notes the weights that are fetched."""
    commit = "c" * 40

    async def listing(request):
        folder = root / request.match_info["name"]
        paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        if "tree" in request.match_info["rest"]:
            facts = [{"path": name, "size": path.stat().st_size, "oid": tag(path)} for name, path in paths.items()]
            return web.json_response([{"type": "file", **each} for each in facts])
        return web.json_response({"id": "acme", "sha": commit, "siblings": [{"rfilename": name} for name in paths]})

    async def file(request):
        path = root / request.match_info["name"] / request.match_info["path"]
        if request.method == "GET" and path.suffix != ".json":
            fetched.append(path.relative_to(root).as_posix())
        return web.Response(body=path.read_bytes(), headers={"X-Repo-Commit": commit, "ETag": tag(path)})

    def tag(path):
        return hashlib.sha1(path.read_bytes()).hexdigest()

    app = web.Application()
    app.router.add_get("/api/models/acme/{name:[^/]+}{rest:.*}", listing)
    app.router.add_get("/acme/{name}/resolve/{commit}/{path:.*}", file)
    return app


READ = """
import sys
from sqs_core.checkpoint import Checkpoint
for name in sys.argv[1:]:
    try:
        print(len(Checkpoint(name).weights()))
    except Exception as error:
        print(error)
"""


def test_only_the_files_that_are_needed_come_from_the_hub(pair, tmp_path):
    (many := tmp_path / "hub/many/Q8_0").mkdir(parents=True)
    ggufs.write(pair.source, many / "m-Q8_0.gguf", kind="Q8_0", per_file=11)
    for kind in ("F16", "BF16"):
        ggufs.write(pair.source, many.parent / f"m-{kind}.gguf", kind=kind)
    shutil.copy(pair.source / "config.json", many.parent)
    for name in ("both", "old"):
        pickle_weights(
            folder := shutil.copytree(pair.source, tmp_path / "hub" / name), load_file(folder / "model.safetensors")
        )
    (tmp_path / "hub/old/model.safetensors").unlink()
    tiny.adapter(tmp_path / "hub/lora", "acme/both")

    fetched = []
    names = ["acme/many:f16", "acme/many/Q8_0/m-Q8_0-00001-of-00002.gguf", "acme/old", "acme/lora"]
    with background() as there:
        url = there.call(there.stack.enter_async_context(listening(hub(tmp_path / "hub", fetched), "127.0.0.1", 0)))
        env = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "cache")}
        *counts, several, none = succeeded(
            run("python", "-c", READ, *names, "acme/many", "acme/many:Q2_K", env=env)
        ).splitlines()
    assert counts == ["21"] * 4
    assert "any of 3 GGUF files" in several and "there is no acme/many:Q2_K" in none and "m-BF16.gguf" in none
    assert sorted(fetched) == [
        "both/model.safetensors",
        "lora/adapter_model.safetensors",
        "many/Q8_0/m-Q8_0-00001-of-00002.gguf",
        "many/Q8_0/m-Q8_0-00002-of-00002.gguf",
        "many/m-F16.gguf",
        "old/pytorch_model.bin",
    ]
    assert succeeded(run("python", "-c", READ, *names, env=env | {"HF_HUB_OFFLINE": "1"})).split() == counts
