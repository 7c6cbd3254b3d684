"""A checkpoint's own sampling settings, from its files to `Info`."""

import json
import shutil

import pytest

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.backends.torch import TorchBackend
from parts import ggufs, tiny
from sqs_core.checkpoint import Checkpoint
from sqs_core.errors import ModelError
from sqs_core.model.bundle import MANIFEST, Bundle

SETTINGS = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.05, "repetition_penalty": 1.1}


@pytest.fixture
def folder(pair, tmp_path):
    return shutil.copytree(pair.source, tmp_path / "model")


def stating(folder, **fields):
    (folder / "generation_config.json").write_text(json.dumps(fields))
    return str(folder)


def test_the_backends_announce_them(folder):
    name = stating(folder, do_sample=True, **SETTINGS)
    for backend in (OnnxBackend(tiny.bundle(folder), threads=1), TorchBackend(BackendOptions(name))):
        assert json.dumps(backend.info.to_json()["sampling"]) == json.dumps(SETTINGS)  # top_k stays whole.


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({}, {}),
        ({"do_sample": True}, {}),
        ({"temperature": 0.6, "top_p": None}, {"temperature": 0.6}),
        ({"do_sample": False, "temperature": 0.6, "top_k": 5}, {"temperature": 0, "top_k": 5}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"top_k": 40.0}, {"top_k": 40}),
    ],
    ids=str,
)
def test_what_a_generation_config_means(folder, stated, expected, caplog):
    assert repr(Checkpoint(stating(folder, **stated)).sampling()) == repr(expected)
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-1, "0.7", True, float("nan"), [0.7])),
        *(("top_k", value) for value in (2.5, float("inf"), 10**30)),
        ("top_p", 95),
        ("repetition_penalty", 0),
        ("do_sample", "false"),
    ],
)
def test_a_bad_value_is_left_out_and_named(folder, name, value, caplog):
    assert Checkpoint(stating(folder, min_p=0.1, **{name: value})).sampling() == {"min_p": 0.1}
    assert f"generation_config.json' is ignored: {name}" in caplog.text


def test_a_gguf_file_and_an_adapter_on_it(pair, tmp_path):
    keys = dict(zip(["temp", "top_k", "top_p", "min_p", "penalty_repeat"], SETTINGS.values(), strict=True))
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    base = ggufs.write(pair.source, tmp_path / "base.gguf", metadata=metadata)
    adapter = tiny.adapter(tmp_path / "adapter", base)
    assert Checkpoint(str(base)).sampling() == Checkpoint(str(adapter)).sampling() == SETTINGS
    assert Checkpoint(stating(adapter, temperature=0.2)).sampling() == {"temperature": 0.2}


@pytest.mark.parametrize("sampling", [{"top_k": 2.5}, {"top_p": 2}, {"temperature": "hot"}], ids=str)
def test_a_manifest_with_a_bad_value_is_damaged(pair, tmp_path, sampling):
    path = shutil.copytree(pair.target.folder, tmp_path / "bundle") / MANIFEST
    path.write_text(json.dumps(json.loads(path.read_text()) | {"sampling": sampling}))
    with pytest.raises(ModelError, match=f"is damaged .*{next(iter(sampling))}"):
        Bundle(path.parent)
