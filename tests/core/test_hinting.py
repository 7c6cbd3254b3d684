import platform
import shutil
from functools import partial

import numpy as np
import pytest

from parts import tiny
from parts.running import run, succeeded
from sqs_core.errors import InputError
from sqs_core.model.decoder import Decoder
from sqs_core.model.hinting import open_hint_decoder
from sqs_core.model.native import library
from sqs_core.model.native.decoder import NativeDecoder
from sqs_core.model.shortlist import SHORTLIST

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="the native kernels need a C compiler")

TEXT = tiny.some_tokens(150)
WIDE_HEADS = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "intermediate_size": 192}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 8},
    "qwen3": {"head_dim": 64, "num_attention_heads": 6},
    "gemma3_text": {"hidden_size": 64, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "smollm3": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hinting")
    return {
        family: tiny.bundle(tiny.checkpoint(folder / family, family, **{**WIDE_HEADS, **config}), "int8")
        for family, config in FAMILIES.items()
    }


@pytest.fixture(scope="module")
def native(bundles):
    return NativeDecoder(bundles["llama"])


def run_all(decoder, tokens):
    return decoder.run(decoder.open(), tokens, len(tokens))


def relative_error(bundle, found):
    """Of the listed logits, against the spread of the whole model's."""
    whole = run_all(Decoder(bundle, threads=1), TEXT)
    return (found.logits - np.take_along_axis(whole, found.ids, axis=1)).std() / whole.std()


def assert_same(found, expected):
    np.testing.assert_array_equal(found[0], expected[0])
    np.testing.assert_array_equal(found[1], expected[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_with_all_bits_the_kernels_list_the_whole_models_best_tokens(bundles, family):
    found = run_all(NativeDecoder(bundles[family], bits=8), TEXT)
    assert relative_error(bundles[family], found) < 0.05
    assert found.ids.shape == (len(TEXT), SHORTLIST)
    assert all(len(set(ids)) == SHORTLIST for ids in found.ids)
    assert found.ids.max() < tiny.SIZE
    assert (np.diff(found.logits) <= 0).all()
    best = run_all(Decoder(bundles[family], threads=1), TEXT).argmax(axis=1)
    assert (found.ids[:, :3] == best[:, None]).any(axis=1).all()


def test_fewer_bits_stay_near_the_whole_model(bundles, native):
    assert 0.05 < relative_error(bundles["llama"], run_all(native, TEXT)) < 0.3


@pytest.mark.parametrize("threads", [1, 3])
def test_results_depend_on_neither_the_cuts_nor_the_threads(bundles, native, threads):
    decoder = NativeDecoder(bundles["llama"], threads)
    cache = decoder.open()
    pieces = []
    while (start := cache.length) < len(TEXT):  # Every size of tile occurs, and the cache doubles.
        decoder.run(cache, [9, 9], 0)
        cache.keep(start, [])
        piece = TEXT[start:][: len(pieces) % 11 + 1]
        pieces.append(decoder.run(cache, piece, len(piece)))
    assert_same([*map(np.concatenate, zip(*pieces, strict=True))], run_all(native, TEXT))


@pytest.mark.parametrize("trunk", [0, 30])
def test_a_tree_gives_the_results_of_its_branches_and_one_can_be_kept(native, trunk):
    parents = [-1, 0, 0, 1, 2, 4]
    tokens = [11, 12, 13, 14, 15, 16]
    paths = []
    for node, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent >= 0 else []), node])
    visible = np.zeros((len(tokens), trunk + len(tokens)), bool)
    visible[:, :trunk] = True
    for node, path in enumerate(paths):
        visible[node, trunk + np.array(path)] = True
    cache = native.open()
    native.run(cache, TEXT[:trunk], 0)
    tree = native.run(cache, tokens, len(tokens), visible=visible)
    for node, path in enumerate(paths):
        chain = run_all(native, TEXT[:trunk] + [tokens[each] for each in path])
        assert tree.ids[node, 0] == chain.ids[-1, 0]
        np.testing.assert_allclose(tree.logits[node, :8], chain.logits[-1, :8], atol=0.1)

    cache.keep(trunk, [trunk + node for node in paths[-1]])
    chain = run_all(native, [*TEXT[:trunk], 11, 13, 15, 16, 17])
    np.testing.assert_allclose(native.run(cache, [17], 1).logits[0, :8], chain.logits[-1, :8], atol=0.1)


def test_sizes_that_the_kernels_would_overrun_are_refused(bundles):
    decoder = NativeDecoder(bundles["llama"], context=40)
    cache = decoder.open()
    decoder.run(cache, TEXT[:38], 0)
    assert cache.buffer.nbytes == decoder.cache_bytes(38)
    with pytest.raises(InputError, match="41 tokens do not fit a context of 40"):
        decoder.run(cache, [1, 2, 3], 1)
    with pytest.raises(ValueError, match="does not suit"):
        decoder.run(cache, [1], 2)
    with pytest.raises(ValueError, match="does not suit"):
        decoder.run(cache, [1], 1, visible=np.ones((1, 5), bool))
    with pytest.raises(ValueError, match="another decoder's"):
        decoder.run(Decoder(bundles["llama"]).open(), [1], 1)
    with pytest.raises(ValueError, match="another decoder's"):
        decoder.run(NativeDecoder(bundles["qwen3"]).open(), [1], 1)
    assert len(decoder.run(cache, [1, 2], 2).ids) == 2
    with pytest.raises(IndexError):
        cache.keep(3, [500])


def test_the_whole_model_is_not_loaded_where_the_kernels_suit(bundles):
    assert "native" in open_hint_decoder(bundles["llama"], pytest.fail).description


def assert_falls_back(bundle, reason):
    decoder = open_hint_decoder(bundle, partial(Decoder, bundle, masked=True))
    assert reason in decoder.description
    assert "\n" not in decoder.description
    whole = run_all(Decoder(bundle, masked=True), TEXT[:5])
    ids = np.argsort(-whole)[:, :SHORTLIST]
    assert_same(run_all(decoder, TEXT[:5]), (ids, np.take_along_axis(whole, ids, axis=1)))
    assert decoder.run(decoder.open(), TEXT[:5], 0).ids.shape == (0, SHORTLIST)


def test_other_models_run_whole(pair, tmp_path):
    assert_falls_back(pair.target, "in fp32")
    assert_falls_back(pair.int8, "head size")
    assert_falls_back(tiny.bundle(tiny.checkpoint(tmp_path / "gpt2", "gpt2", n_head=2), "int8"), "Llama's shape")
    partial_rotary = tiny.checkpoint(tmp_path / "phi3", "phi3", num_attention_heads=2, partial_rotary_factor=0.5)
    assert_falls_back(tiny.bundle(partial_rotary, "int8"), "Llama's shape")


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [("CC", "no-such-compiler", "no-such-compiler"), ("CFLAGS", "--no-such-flag", "no-such-flag")],
)
def test_without_a_working_compiler_the_model_runs_whole(bundles, monkeypatch, name, value, reason):
    monkeypatch.setenv(name, value)
    assert_falls_back(bundles["llama"], reason)


def test_with_a_cache_that_cannot_be_written_the_model_runs_whole(bundles, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SQS_CACHE", str(tmp_path / "file"))
    assert_falls_back(bundles["llama"], "Not a directory")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AVX2 is an x86 extension")
def test_the_kernels_for_plain_avx2_agree(bundles, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-mavx2 -mfma -O1")
    assert relative_error(bundles["qwen3"], run_all(NativeDecoder(bundles["qwen3"], bits=8), TEXT)) < 0.05


@pytest.mark.parametrize(
    ("features", "macro", "flag"),
    [
        ("asimd asimddp", "__ARM_FEATURE_DOTPROD", "-mcpu=native"),
        ("asimd asimddp", "__ARM_NEON", "-march=armv8.2-a+dotprod"),
        ("asimd", "__ARM_NEON", "-mcpu=native"),
    ],
)
def test_an_arm_core_keeps_its_dot_product_if_the_compiler_does_not_know_it(
    features, macro, flag, monkeypatch, tmp_path
):
    (tmp_path / "cpuinfo").write_text(f"Features\t: fp {features}\n")
    monkeypatch.setattr(library, "_CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setenv("CC", f"sh -c 'echo \"#define {macro} 1\"'")
    monkeypatch.delenv("CFLAGS", raising=False)
    assert library.compile_command()[-1] == flag


def test_the_step_benchmark_times_the_pass_for_hints(bundles, tmp_path):
    output = succeeded(run("sqs-bench", "step", bundles["llama"].folder, "--quick", "--contexts=16", "-o", tmp_path))
    assert "| sqs-sd, hints" in output
    assert "native kernels" in (tmp_path / "report.html").read_text()
