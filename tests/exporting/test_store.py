import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from filelock import FileLock

from parts import tiny
from parts.running import ROOT, descendants, run, succeeded, until
from sqs_core.checkpoint import Checkpoint
from sqs_core.errors import InputError, ModelError, UnsupportedError
from sqs_core.model import bundle as bundles
from sqs_core.model import copies, store
from sqs_core.model.bundle import MANIFEST, Bundle
from sqs_core.model.converted import converted
from sqs_core.model.decoder import Decoder
from sqs_core.model.store import obtain

RELEASED = ROOT / "tests/frozen/bundles/int8"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SQS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def exports(monkeypatch):
    """The bundles that were exported. This process makes them, which is quicker."""
    made = []

    def export(model, destination, precision, exporter, quiet):
        made.append(tiny.bundle(model, precision or "int8", destination))

    monkeypatch.setattr(store, "_export", export)
    return made


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_model_is_exported_once_and_again_when_it_changes(exports, tmp_path):
    source = str(tiny.checkpoint(tmp_path / "model"))
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(obtain, [source, source])
    assert first.folder == second.folder == obtain(source).folder
    assert len(exports) == 1
    assert obtain(str(tiny.checkpoint(tmp_path / "model", seed=1))).folder != first.folder


def test_weights_are_hashed_again_only_once_their_file_has_changed(pair, exports, cache, tmp_path, monkeypatch):
    weights = obtain(str(pair.source)).manifest.files["weights"].name
    hashed = []
    sha256 = bundles.sha256
    monkeypatch.setattr(bundles, "sha256", lambda path: hashed.append(path.name) or sha256(path))
    Decoder(obtain(str(pair.source)))
    assert hashed and weights not in hashed
    monkeypatch.setenv("SQS_CACHE", str(shutil.copytree(cache, tmp_path / "copied")))
    for _ in range(2):
        Decoder(obtain(str(pair.source)))
    assert hashed.count(weights) == len(exports) == 1


@pytest.mark.parametrize("role", ["graph", "weights", "tokenizer", "manifest"])
@pytest.mark.parametrize("damage", ["cut", "changed", "gone"])
def test_a_damaged_bundle_in_the_cache_is_exported_again(pair, exports, role, damage):
    bundle = obtain(str(pair.source))
    sound = contents(bundle.folder)
    path = bundle.folder / (MANIFEST if role == "manifest" else bundle.manifest.files[role].name)
    data = path.read_bytes()
    times = path.stat()
    changed = data.replace(b'"layers": 2', b'"layers": 3') if role == "manifest" else data[:-1] + bytes([data[-1] ^ 1])
    path.write_bytes(changed if damage == "changed" else data[:-9])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    if damage == "gone":
        path.unlink()
    assert contents(obtain(str(pair.source)).folder) == sound


@pytest.mark.parametrize("shared", [False, True], ids=["before an upgrade", "in a cache that both releases use"])
def test_a_cached_bundle_of_the_first_release_is_exported_again(pair, exports, cache, shared):
    folder = obtain(str(pair.source)).folder
    sound = contents(folder)
    shutil.rmtree(folder if shared else cache)
    shutil.copytree(RELEASED, folder)
    assert contents(obtain(str(pair.source)).folder) == sound


def as_if_this_process_had_ended():
    while copies._held:
        os.close(copies._held.popitem()[1])


def folders(cache):
    return {path for path in cache.glob("*/*") if path.is_dir()}


def test_a_superseded_bundle_is_removed_in_every_precision_and_nothing_else_is(pair, exports, cache, tmp_path):
    source, namesake = (str(shutil.copytree(pair.source, tmp_path / name / "model")) for name in "ab")
    first = {obtain(source, precision).folder for precision in ("int8", "fp32")}
    kept = {obtain(namesake).folder, shutil.copytree(RELEASED, min(first).with_suffix(".0"))}  # That is the user's.
    as_if_this_process_had_ended()
    obtain(source, "fp32")
    assert folders(cache) == first | kept
    as_if_this_process_had_ended()
    tiny.edit_config(tmp_path / "a/model", rms_norm_eps=0.5)
    latest = obtain(source).folder
    assert folders(cache) == {latest} | kept
    assert store.cache_usage() == (cache, sum(each.stat().st_size for each in cache.glob("*/**/*") if each.is_file()))


@pytest.mark.parametrize("named", ["model", "folder"])
def test_a_bundle_stays_for_as_long_as_a_process_uses_it(pair, exports, cache, tmp_path, named):
    source = shutil.copytree(pair.source, tmp_path / "model")
    first = obtain(str(source)).folder
    sound = contents(first)
    as_if_this_process_had_ended()
    script = "import sys; from sqs_core.model.store import obtain; obtain(sys.argv[1]); input('held')"
    command = [sys.executable, "-c", script, source if named == "model" else first]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        assert user.stdout.read(4) == b"held"
        tiny.edit_config(source, rms_norm_eps=0.5)
        second = obtain(str(source)).folder
        assert contents(first) == sound
        user.kill()
    assert obtain(str(source)).folder == second and folders(cache) == {second}


def test_one_converted_checkpoint_of_a_model_is_kept(pair, cache, tmp_path):
    for value, precision in ((1.0, "fp32"), (2.0, "fp32"), (2.0, "bf16")):
        adapter = tiny.adapter(tmp_path / "adapter", pair.source, value)
        latest = converted(Checkpoint(str(adapter)), precision)
        assert folders(cache) == {latest}
        as_if_this_process_had_ended()


def test_a_users_own_bundle_is_never_written_to(cache, tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "mine")
    Decoder(bundle := obtain(str(folder)))
    assert contents(folder) == contents(RELEASED)
    assert list(tmp_path.iterdir()) == [folder]
    weights = folder / bundle.manifest.files["weights"].name
    weights.write_bytes(weights.read_bytes()[::-1])
    with pytest.raises(ModelError, match="its hash is wrong"):
        Decoder(obtain(str(folder)))


def test_a_failed_export_keeps_its_kind_and_its_words(tmp_path):
    source = tiny.checkpoint(tmp_path / "modèle", "gpt_neox")
    with pytest.raises(UnsupportedError, match="'gpt_neox' has no tuned graph"):
        obtain(str(source), traced=False)
    (source / "model.safetensors").rename(source / "model.onnx")
    with pytest.raises(InputError, match="not int4"):
        obtain(str(source), "int4")


SCRIPT = """
import sys
import export
from edge_runtime import Client
with Client(sys.argv[1], sys.argv[2], threads=1) as client:
    print(len(client.generate("Hi", scheme="c-sqs", max_tokens=3, ignore_eos=True).token_ids), export.WHOSE)
"""


def test_a_script_beside_its_own_export_py_has_its_draft_exported(pair, cloud, tmp_path):
    (tmp_path / "export.py").write_text("WHOSE = 'mine'")
    (tmp_path / "script.py").write_text(SCRIPT)
    path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    assert succeeded(run("python", "script.py", pair.source, cloud, cwd=tmp_path, env=path)).split() == ["3", "mine"]


def test_a_command_never_runs_the_export_py_in_its_folder(pair, cloud, cache, tmp_path):
    (tmp_path / "export.py").write_text("raise SystemExit('it ran')")
    arguments = "generate", "Hi", "--scheme=c-sqs", "--max-tokens=3", "--draft", pair.source, "--cloud", cloud
    succeeded(run("python", "-m", "edge_runtime", *arguments, cwd=tmp_path))
    assert Bundle(next(cache.rglob(MANIFEST)).parent).manifest.source == "target"


@pytest.mark.parametrize("victim", ["caller", "export"])
def test_neither_process_outlives_the_other(pair, exports, cache, victim):
    folder = obtain(str(pair.source)).folder
    shutil.rmtree(cache)
    folder.parent.mkdir(parents=True)
    script = "import sys; from sqs_core.model.store import obtain; obtain(sys.argv[1])"
    # The export cannot finish while this lock is held.
    with (
        FileLock(folder.with_name(f".{folder.name}.lock")),
        subprocess.Popen([sys.executable, "-c", script, pair.source], stderr=subprocess.PIPE, text=True) as caller,
    ):
        child = min(until(lambda: descendants(caller.pid, "export.child")), key=psutil.Process.create_time)
        (caller if victim == "caller" else child).send_signal(signal.SIGKILL)
        complaint = caller.stderr.read()  # It ends when both have closed it.
    assert not folder.exists()
    assert complaint == "" if victim == "caller" else "ended with status -9" in complaint
