"""What a GPU is given to run. Here the CPU runs it, unless SQS_TEST_PROVIDER names a real provider: cuda or webgpu."""

import os
from copy import deepcopy
from functools import cache
from unittest.mock import Mock

import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pytest

from edge_runtime.cli import checks
from export.families import FAMILIES
from parts import tiny
from parts.cuda_kernels import without_a_kernel
from sqs_core.errors import InputError, ModelError
from sqs_core.model import device_cache, providers
from sqs_core.model.decoder import Decoder
from sqs_core.model.device_cache import Copier, DeviceCache

REAL = os.environ.get("SQS_TEST_PROVIDER")
NAMES = {"cuda": "CUDAExecutionProvider", "webgpu": "WebGpuExecutionProvider"}
TEXT = tiny.some_tokens(150)
# Between them, these use every option that changes a graph's operators.
CONFIGS = {
    "gemma3_text": {"head_dim": 32, "sliding_window": 200, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {"activation_function": "relu"},
    "gpt_neo": {"activation_function": "gelu"},
    "phi3": {"head_dim": 64, "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.75}},
    "smollm3": {"no_rope_layers": [1, 0]},
}
GRAPHS = sorted(FAMILIES.keys() - {"gemma3"})  # That one exports as gemma3_text.


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    @cache
    def source(family):
        config = {"pad_token_id": None, **deepcopy(CONFIGS.get(family, {}))}
        return tiny.checkpoint(tmp_path_factory.mktemp("devices") / family, family, **config)

    return cache(lambda family, precision: tiny.bundle(source(family), precision))


@pytest.fixture
def pose_as(monkeypatch):
    """Let the CPU take a GPU provider's name. Return the graphs that it is then given."""
    start = ort.InferenceSession
    bind_output = ort.IOBinding.bind_output

    def pose(provider, version=ort.__version__):
        graphs = []

        def session(graph, options, wanted, **settings):
            started = start(graph, options, ["CPUExecutionProvider"], **settings)
            if wanted[0][0] == NAMES[provider]:
                graphs.append(onnx.load_from_string(graph))
                started.get_providers = lambda: [NAMES[provider]]
            return started

        monkeypatch.setattr(ort, "__version__", version)
        monkeypatch.setattr(ort, "get_available_providers", lambda: [NAMES[provider], "CPUExecutionProvider"])
        monkeypatch.setattr(ort, "preload_dlls", lambda: None)
        monkeypatch.setattr(ort, "InferenceSession", session)
        monkeypatch.setattr(ort.IOBinding, "bind_output", lambda to, name, _, *at: bind_output(to, name, "cpu", *at))
        return graphs

    return pose


@pytest.mark.parametrize("precision", providers.HALF_PRECISIONS)
@pytest.mark.parametrize("family", GRAPHS)
def test_jetpack_6_has_a_cuda_kernel_for_every_node(family, precision, bundle, pose_as):
    half = bundle(family, precision)
    graphs = pose_as("cuda", "1.23.0")
    Decoder(half, masked=True)
    Decoder(half, trees=True, slots=2)
    assert [without_a_kernel(graph) for graph in graphs] == [set()] * 6  # Two more graphs serve each one's caches.


def test_a_cache_that_grows_frees_its_old_planes(monkeypatch):
    def session(graph, options, provider):
        options.enable_cpu_mem_arena = False  # So that what is freed leaves the process.
        return ort.InferenceSession(graph.SerializeToString(), options, ["CPUExecutionProvider"])

    monkeypatch.setattr(device_cache, "start_session", session)
    dtype = np.dtype(np.float32)
    cache = DeviceCache(1, 8, 128, dtype, Copier(Mock(short_name="cpu", device=0), 1, dtype))
    cache.resize(16384)  # 64 MiB.
    before = psutil.Process().memory_info().rss
    cache.length = 1
    cache.resize(16385)
    assert psutil.Process().memory_info().rss - before < 32 << 20


def test_the_kernel_table_notices_what_jetpack_6_cannot_run(bundle, pose_as):
    half = bundle("qwen3", "int4")
    assert without_a_kernel(onnx.load(half.checked("graph"), load_external_data=False)) == {"Reshape", "Cast"}
    graphs = pose_as("cuda", "1.29.0")
    Decoder(half, masked=True)
    assert without_a_kernel(graphs[0]) == {"GroupQueryAttention"}


def test_int4_has_only_shapes_that_cudas_quick_kernel_takes(bundle):
    half = bundle("gpt2", "int4")
    nodes = onnx.load(half.checked("graph"), load_external_data=False).graph.node
    sizes = [each.i for node in nodes if node.op_type == "MatMulNBits" for each in node.attribute if each.name in "KN"]
    assert tiny.SIZE % 8 and {size % 8 for size in sizes} == {0}
    decoder = Decoder(half, provider="cpu")
    assert decoder.run(decoder.open(), [1], 1).shape == (1, tiny.SIZE)


@pytest.mark.parametrize(
    ("provider", "version", "masked"),
    [("cuda", "1.28.1", False), ("cuda", "1.29.0", True), ("webgpu", "1.24.4", False), ("webgpu", "1.25.0", True)],
)
def test_a_mask_goes_only_to_a_release_that_takes_it(provider, version, masked, bundle, pose_as):
    half = bundle("llama", "fp16")
    pose_as(provider, version)
    assert Decoder(half, provider=provider, masked=True).masked == masked


@pytest.mark.parametrize("provider", [REAL] if REAL else NAMES)
@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "phi3", "smollm3"])
def test_trees_rollbacks_and_forks_on_a_device_give_the_logits_of_plain_text(family, provider, bundle, pose_as):
    half = bundle(family, "fp16")
    plain = Decoder(half, provider="cpu", threads=1)
    graphs = [] if REAL else pose_as(provider)
    decoder = Decoder(half, provider=provider, masked=True, threads=1)
    cache = decoder.open()
    assert isinstance(cache, DeviceCache)

    def check(logits, *texts):
        expected = [plain.run(plain.open(), text, 1)[0] for text in texts]
        assert tiny.distances(logits, np.array(expected)).max() < 0.03

    for start in range(0, 126, 18):
        decoder.run(cache, TEXT[start : start + 18], 0)
    text = TEXT[:126]
    if decoder.masked:  # The cache doubles under this tree. The path that is kept moves onto its own first entry.
        visible = np.ones((4, 130), bool)
        visible[:, 126:] = [[1, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0], [1, 0, 0, 1]]
        logits = decoder.run(cache, [3, 4, 5, 6], 4, visible=visible)
        check(logits, *([*text, *path] for path in ([3], [4], [4, 5], [3, 6])))
        cache.keep(126, [127, 128])
        text += [4, 5]
    twin = cache.fork(10)
    check(decoder.run(twin, [8], 1), [*text[:10], 8])
    check(decoder.run(cache, [7], 1), [*text, 7])
    cache.free()
    check(decoder.run(cache, [9], 1), [9])
    if graphs and provider == "webgpu":  # The CPU heeds position ids, and so would hide this.
        attention = [node for node in graphs[0].graph.node if node.op_type == "GroupQueryAttention"]
        assert not any(each.i for node in attention for each in node.attribute if each.name == "do_rotary")


@pytest.mark.parametrize("fault", ["mask", "positions", "keep"])
def test_the_doctor_notices_a_gpu_that_runs_trees_wrongly(fault, bundle, pose_as, monkeypatch):
    half = bundle("llama", "fp16")
    pose_as("cuda", "1.29.0")
    assert checks.branches(Decoder(half, masked=True)).startswith("several a step")
    assert "takes no mask" in checks.branches(Decoder(half))
    target, replacement = {
        "mask": ("decoder._HIDDEN", 0.0),
        "positions": ("rewrites._attach_mask", lambda node, mask: node.input.extend(["", mask])),
        "keep": ("device_cache.Copier.move", lambda *_: None),
    }[fault]
    monkeypatch.setattr(f"sqs_core.model.{target}", replacement)
    with pytest.raises(ModelError, match="from a chain's"):
        checks.branches(Decoder(half, masked=True))


@pytest.mark.parametrize(("provider", "rows"), [("cpu", 2), ("cuda", 1)])
def test_a_seed_pads_a_row_only_on_the_cpu(provider, rows, bundle, pose_as):
    half = bundle("llama", "fp16")
    pose_as("cuda")
    decoder = Decoder(half, provider=provider)
    decoder._binding = Mock()
    decoder.session = Mock()
    decoder.run(decoder.open(), [5], 1, repeatable=True)
    assert dict(call.args for call in decoder._binding.bind_cpu_input.mock_calls)["tokens"].shape == (1, rows)


def test_webgpu_gets_a_bundle_in_fp16_and_says_what_to_install(pair, monkeypatch):
    assert providers.precision_for("webgpu") == "fp16"
    monkeypatch.setattr(providers, "_register_webgpu", lambda: None)
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(InputError, match="pip install onnxruntime-ep-webgpu"):
        Decoder(pair.target, provider="webgpu")
