"""Models from a stand-in for the hub. The library reads its address on import, so each reader is a process."""

import hashlib
import shutil
import socket
from types import SimpleNamespace

import pytest
from aiohttp import web
from safetensors.torch import load_file
from torch import save

from parts import ggufs, tiny
from parts.running import background, cloud_process, run, succeeded
from sqs_core.plumbing.web.listening import listening

READ = """
import sys
from sqs_core.checkpoint import Checkpoint
for name in sys.argv[1:]:
    try:
        print(len(Checkpoint(name).weights()))
    except Exception as error:
        print(error)
"""
OBTAIN = "import sys; from sqs_core.model.store import obtain; print(obtain(sys.argv[1]).manifest.context)"
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def commit_of(folder):
    return hashlib.sha1(b"".join(path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file())).hexdigest()


@pytest.fixture
def hub(tmp_path):
    """Serves each folder of `root` as acme/NAME. It notes the weights fetched, and has no path with a `lacks` word."""
    state = SimpleNamespace(root=tmp_path / "hub", fetched=[], lacks=[])

    def tag(path):
        return hashlib.sha1(path.read_bytes()).hexdigest()

    async def listing(request):
        folder = state.root / request.match_info["name"]
        paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        if "tree" in request.match_info["rest"]:
            facts = [{"path": name, "size": path.stat().st_size, "oid": tag(path)} for name, path in paths.items()]
            return web.json_response([{"type": "file", **each} for each in facts])
        siblings = [{"rfilename": name} for name in paths]
        return web.json_response({"id": "acme", "sha": commit_of(folder), "siblings": siblings})

    async def file(request):
        folder = state.root / request.match_info["name"]
        headers = {"X-Repo-Commit": commit_of(folder)}
        if not (path := folder / request.match_info["path"]).is_file():
            return web.Response(status=404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        if request.method == "GET" and path.suffix != ".json":
            state.fetched.append(path.relative_to(state.root).as_posix())
        return web.Response(body=path.read_bytes(), headers=headers | {"ETag": tag(path)})

    @web.middleware
    async def gaps(request, handler):
        return web.Response(status=404) if any(word in request.path for word in state.lacks) else await handler(request)

    app = web.Application(middlewares=[gaps])
    app.router.add_get("/api/models/acme/{name:[^/]+}{rest:.*}", listing)
    app.router.add_get("/acme/{name}/resolve/{commit}/{path:.*}", file)
    with background() as there:
        state.url = there.call(there.stack.enter_async_context(listening(app, "127.0.0.1", 0)))
        state.env = {
            "HF_ENDPOINT": state.url,
            "HF_HOME": str(tmp_path / "home"),
            "HF_HUB_CACHE": str(tmp_path / "home/hub"),
            "SQS_CACHE": str(tmp_path / "cache"),
        }
        state.python = lambda script, *names, **env: run("python", "-c", script, *names, env=state.env | env)
        yield state


@pytest.fixture
def dead_networks():
    """The settings for an address that refuses, and for one that accepts and never answers."""
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        yield [{"HF_ENDPOINT": f"http://127.0.0.1:{each.getsockname()[1]}"} for each in (closed, silent)]


def test_only_the_files_that_are_needed_come_and_they_then_serve_offline(pair, hub, dead_networks):
    (many := hub.root / "many/Q8_0").mkdir(parents=True)
    ggufs.write(pair.source, many / "m-Q8_0.gguf", kind="Q8_0", per_file=11)
    for kind in ("F16", "BF16"):
        ggufs.write(pair.source, many.parent / f"m-{kind}.gguf", kind=kind)
    shutil.copy(pair.source / "config.json", many.parent)
    for name in ("both", "old"):
        folder = shutil.copytree(pair.source, hub.root / name)
        save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (hub.root / "old/model.safetensors").unlink()
    tiny.adapter(hub.root / "lora", "acme/both")

    names = ["acme/many:f16", "acme/many/Q8_0/m-Q8_0-00001-of-00002.gguf", "acme/old", "acme/lora"]
    *counts, several, none = succeeded(hub.python(READ, *names, "acme/many", "acme/many:Q2_K")).splitlines()
    assert counts == ["21"] * 4
    assert "any of 3 GGUF files" in several and "there is no acme/many:Q2_K" in none and "m-BF16.gguf" in none
    assert sorted(hub.fetched) == [
        "both/model.safetensors",
        "lora/adapter_model.safetensors",
        "many/Q8_0/m-Q8_0-00001-of-00002.gguf",
        "many/Q8_0/m-Q8_0-00002-of-00002.gguf",
        "many/m-F16.gguf",
        "old/pytorch_model.bin",
    ]
    for network in (OFFLINE, dead_networks[0]):
        *cached, absent = succeeded(hub.python(READ, *names, "acme/many:BF16", **network)).splitlines()
        assert cached == counts and "acme/many:BF16 is not cached, and the hub is out of reach" in absent


def test_a_cached_gguf_file_is_found_offline_by_its_tag(pair, hub, dead_networks):
    (folder := hub.root / "model").mkdir(parents=True)
    ggufs.write(pair.source, folder / "m-Q8_0.gguf", kind="Q8_0")
    shutil.copy(pair.source / "config.json", folder)  # It is never fetched.
    for network in ({}, OFFLINE, dead_networks[0]):
        assert succeeded(hub.python(READ, "acme/model:Q8_0", **network)).split() == ["21"]


@pytest.mark.parametrize("name", ["acme/model-GGUF:Q8_0", "acme/model-GGUF"])
def test_llama_cpp_serves_the_parts_of_a_gguf_file_from_the_hubs_cache(pair, hub, name):
    pytest.importorskip("llama_cpp", reason="run `make test-llama`")
    (folder := hub.root / "model-GGUF").mkdir(parents=True)
    ggufs.write(pair.source, folder / "m-Q8_0.gguf", kind="Q8_0", per_file=11)
    with cloud_process(name, env=hub.env) as server:
        assert 'precision=Q8_0 runtime="llama' in server.log[-1] and commit_of(folder) in "".join(server.log)


def test_a_mirror_needs_no_tree_and_what_it_lacks_is_named(pair, hub):
    for name in ("model", "unlisted"):
        shutil.copytree(pair.source, hub.root / name)
    hub.lacks = ["/tree", "/api/models/acme/unlisted"]
    count, complaint = succeeded(hub.python(READ, "acme/model", "acme/unlisted")).splitlines()
    assert count == "21" and f"answered 404 for {hub.url}/api/models/acme/unlisted" in complaint


@pytest.mark.parametrize("form", ["checkpoint", "gguf", "base of a local adapter"])
def test_a_new_commit_replaces_the_automatic_export(pair, hub, tmp_path, form):
    source = shutil.copytree(pair.source, tmp_path / "source" if form == "gguf" else hub.root / "model")
    (hub.root / "model").mkdir(parents=True, exist_ok=True)
    name = tiny.adapter(tmp_path / "adapter", "acme/model") if form.startswith("base") else "acme/model"
    for context in (512, 256):
        tiny.edit_config(source, max_position_embeddings=context)
        if form == "gguf":
            ggufs.write(source, hub.root / "model/m.gguf")
        assert int(succeeded(hub.python(OBTAIN, name))) == context
    assert len(list((tmp_path / "cache").rglob("sqs-bundle.json"))) == 1


def test_the_cached_export_serves_when_the_new_commit_cannot_be_had(pair, hub, dead_networks):
    source = shutil.copytree(pair.source, hub.root / "model")
    first = commit_of(source)
    assert "Exporting" in hub.python(OBTAIN, "acme/model").err
    assert hub.python(OBTAIN, "acme/model").err == ""
    tiny.edit_config(source, max_position_embeddings=256)
    for network in (OFFLINE, *dead_networks):
        assert succeeded(hub.python(OBTAIN, "acme/model", **network)) == "512\n"
    hub.lacks = ["/resolve/"]
    done = hub.python(OBTAIN, "acme/model")
    assert succeeded(done) == "512\n" and first in done.err and "answered 404" in done.err


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_the_verifiers_log_names_the_commit(pair, hub, backend):
    commit = commit_of(shutil.copytree(pair.source, hub.root / "model"))
    hub.lacks = ["/tree"]
    with cloud_process("acme/model", "--backend", backend, "--device=cpu", env=hub.env) as server:
        assert f"model=acme/model@main commit={commit}" in "".join(server.log)
