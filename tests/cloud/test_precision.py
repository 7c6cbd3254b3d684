"""The verifier serves a checkpoint's own values, unless --precision asks for less."""

import json
import re
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers

from cloud_verifier.backends import BackendOptions, Rows, chain
from cloud_verifier.backends.choice import load
from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.backends.torch import TorchBackend, loading
from parts import ggufs, tiny
from parts.running import refused, run
from parts.trees import all_logits
from sqs_core.checkpoint import Checkpoint
from sqs_core.errors import InputError, ModelError
from sqs_core.model import memory
from sqs_core.model.converted import converted

TEXT = tiny.some_tokens(20)
CUDA = torch.device("cuda")


def distance(backend, source):
    rows = Rows(backend.open(), TEXT, 0, TEXT, chain(len(TEXT)), range(len(TEXT)), top=tiny.SIZE)
    (draws,) = backend.run([rows])
    logits = np.array([all_logits(draws, row) for row in range(len(TEXT))])
    return tiny.distances(logits, tiny.reference_logits(source, TEXT)).max()


def test_a_cpu_serves_the_model_that_was_named(pair):
    own, asked = (load(BackendOptions(str(pair.source), precision=each, device="cpu")) for each in (None, "int8"))
    assert (own.info.precision, asked.info.precision) == ("fp32", "int8")
    assert distance(own, pair.source) < 1e-4 < distance(asked, pair.source)


def test_a_quantised_file_and_a_bundle_are_served_as_they_are(pair, tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    path = str(ggufs.write(pair.source, tmp_path / "model.gguf", kind="Q4_0"))
    assert distance(load(BackendOptions(path, device="cpu")), converted(Checkpoint(path), "fp32")) < 1e-4
    assert load(BackendOptions(str(pair.int8.folder))).info.precision == "int8"
    (advice,) = (record.fields for record in caplog.records if record.msg == "unpacking the file")
    as_it_is, unpacked = map(float, re.findall(r"(\S+) GB", advice["memory"]))
    assert 5 < unpacked / as_it_is < 8 and '".[llama]"' in advice["advice"]
    with pytest.raises(ModelError, match=r"the llama backend needs llama_cpp: .*\[llama\]"):
        load(BackendOptions(path, gpu_layers=0))
    with pytest.raises(InputError, match="--n-cpu-moe is only for the llama backend"):
        load(BackendOptions(str(pair.source), n_cpu_moe=2))


def test_onnx_on_cuda_is_half_precision_only_on_request(pair):
    with pytest.raises(InputError, match="pass --precision fp16"):
        load(BackendOptions(str(pair.source), backend="onnx", device="cuda"))


@pytest.mark.parametrize("has_bf16", [True, False])
def test_a_gpu_takes_the_type_of_the_tensors(tmp_path, monkeypatch, has_bf16):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)
    fp32, fp16, bf16 = (
        tiny.checkpoint(tmp_path / str(dtype), dtype=dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)
    )
    tiny.edit_config(fp32, dtype="bfloat16")  # As training often leaves it.
    tiny.edit_config(awq := shutil.copytree(fp32, tmp_path / "awq"), dtype="float16", quantization_config={"bits": 4})
    expected = {
        fp32: "fp32",
        fp16: "fp16",
        bf16: "bf16" if has_bf16 else "fp32",
        awq: "fp16",
        tiny.adapter(tmp_path / "adapter", bf16): "fp32",
        ggufs.write(fp32, tmp_path / "half.gguf", kind="F16"): "fp16",
        ggufs.write(fp32, tmp_path / "quantised.gguf", kind="Q8_0"): "fp32",
    }
    assert {path: loading.own_precision(Checkpoint(str(path)), CUDA) for path in expected} == expected


def test_a_model_too_large_for_the_gpu_is_refused_with_both_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (4 * 10**9, 5 * 10**9))
    transformers.LlamaConfig().save_pretrained(tmp_path)  # A 7B, whose weights have not been fetched.
    for device, free in (("cuda", 8), ("cuda:1", 4)):
        with pytest.raises(ModelError, match=f"too large for the GPU: .* 13.5 GB.* {free} GB are free"):
            TorchBackend(BackendOptions(str(tmp_path), device=device))


def test_a_model_too_large_for_the_host_is_refused_before_its_weights_are_fetched(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    index = {"metadata": {"total_size": 10**15}, "weight_map": {"lm_head.weight": "not-fetched.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(run("sqs-cloud", tmp_path, "--port=0", "--device=cpu"), "too large", "in fp32", "--precision int8")


def test_what_fits_only_in_less_is_refused_before_it_is_converted(pair, tmp_path, monkeypatch):
    monkeypatch.setenv("SQS_CACHE", str(tmp_path / "cache"))
    for module in (memory, loading):
        monkeypatch.setattr(module, "free_memory", lambda: 3 * tiny.reference(pair.source).num_parameters())
    adapter = tiny.adapter(tmp_path / "adapter", pair.source)
    for serve in (lambda: tiny.bundle(adapter), lambda: OnnxBackend(pair.target)):
        with pytest.raises(ModelError, match=r"too large for this machine's memory.*--precision int8"):
            serve()
    for model in (pair.source, adapter):
        with pytest.raises(ModelError, match=r"too large for this machine's memory.*--precision bf16"):
            TorchBackend(BackendOptions(str(model), device="cpu"))
    assert list(tmp_path.iterdir()) == [adapter]
    assert tiny.bundle(adapter, "int8").manifest.precision == "int8"
    assert TorchBackend(BackendOptions(str(adapter), device="cpu", precision="bf16")).info.precision == "bf16"


@pytest.mark.parametrize(
    ("has_gpu", "device", "warns"), [(True, None, True), (True, "cpu", False), (False, None, False)]
)
def test_the_cpu_is_never_taken_in_silence_beside_a_gpu(has_gpu, device, warns, pair, monkeypatch, tmp_path, caplog):
    monkeypatch.setattr("cloud_verifier.backends.choice._NVIDIA_DEVICE", tmp_path if has_gpu else tmp_path / "none")
    load(BackendOptions(str(pair.target.folder), device=device))
    assert ("serving from the CPU beside a GPU" in caplog.text) == warns
