"""Weights in every form that transformers loads, and the caches' notice of a change."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.torch import TorchBackend
from parts import ggufs, tiny
from sqs_core.checkpoint import Checkpoint
from sqs_core.errors import ModelError
from sqs_core.model import store
from sqs_core.model.converted import converted
from sqs_core.model.decoder import Decoder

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


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_a_model_saved_with_no_head_is_served_if_its_embedding_is_tied(family, tmp_path):
    whole = tiny.checkpoint(tmp_path / "whole", family, tie_word_embeddings=True, head_dim=16)
    tiny.reference(whole).model.save_pretrained(folder := tmp_path / "bare")
    shutil.copy(whole / "tokenizer.json", folder)
    assert Checkpoint(str(folder)).config["architectures"] == [f"{family.title()}Model"]
    assert matches_transformers(folder)
    served = TorchBackend(BackendOptions(str(folder), device="cpu")).model
    assert torch.equal(served.lm_head.weight, tiny.reference(whole).lm_head.weight)

    tiny.edit_config(folder, tie_word_embeddings=False)
    for load in (tiny.bundle, lambda folder: TorchBackend(BackendOptions(str(folder)))):
        with pytest.raises(ModelError, match=r"has no tensor lm_head\.weight"):
            load(folder)


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["XLMRobertaModel"]},
        {"architectures": ["LlamaForSequenceClassification"]},
        {"architectures": ["Gemma3TextModel"], "use_bidirectional_attention": True},
    ],
    ids=str,
)
def test_a_model_for_embeddings_or_labels_is_refused(folder, config):
    tiny.edit_config(folder, **config)
    with pytest.raises(ModelError, match="not a causal language model"):
        Checkpoint(str(folder))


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
        TorchBackend(BackendOptions(str(folder)))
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
    assert (places(adapter)[1] / weights.name).read_bytes() == sound
