"""The wheel in environments other than the developer's. `make test-installs` builds them, and then runs these."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from parts import tiny
from parts.running import ROOT, cloud_process, fetch, process, refused, run, succeeded
from sqs_core.model.bundle import Bundle
from sqs_core.model.decoder import Decoder

FOLDER = os.environ.get("SQS_TEST_ENVIRONMENTS")
TEXT = tiny.some_tokens(40)

pytestmark = pytest.mark.skipif(not FOLDER, reason="run `make test-installs`")


def tool(environment, name):
    return Path(FOLDER, environment, "bin", name).absolute()


@pytest.mark.real
def test_the_readmes_path_from_a_wheel_with_no_torch(tmp_path):
    assert "No module named 'torch'" in run(tool("base", "python"), "-c", "import torch", cwd=tmp_path).err
    succeeded(run(tool("base", "sqs-export"), "gpt2", cwd=tmp_path))
    with cloud_process("EleutherAI/gpt-neo-125m", name=tool("base", "sqs-cloud"), cwd=tmp_path) as server:
        arguments = "generate", "Once upon a time", "--draft=models/gpt2", "--seed=1", "--max-tokens=20"
        assert (
            len(succeeded(run(tool("base", "sqs-edge"), *arguments, "--cloud", server.url, cwd=tmp_path)).split()) > 5
        )
    source = tiny.checkpoint(tmp_path / "other", "gpt_neox")
    refused(run(tool("base", "sqs-cloud"), source, "--port=0", cwd=tmp_path), "[cloud]")


def test_the_wheel_has_the_page(cloud, tmp_path):
    page = ROOT / "edge_runtime/endpoint/page"
    files = {f"page/{path.name}": path for path in page.glob("*.*") if path.suffix != ".py"} | {"": page / "index.html"}
    serve = tool("base", "sqs-edge"), "serve", "--port=0", "--cloud", cloud
    with process(*serve, ready=r"open (http\S+)", cwd=tmp_path) as child:
        assert [name for name, path in files.items() if fetch(f"{child.url}/{name}").text != path.read_text()] == []


STEPWISE = """
import json, sys, numpy, onnxruntime
from pathlib import Path
from sqs_core.model.bundle import Bundle
from sqs_core.model.decoder import Decoder
assert (sys.version[:4], numpy.__version__[:4], onnxruntime.__version__[:4]) == ("3.10", "1.26", "1.23")
decoder, text = Decoder(Bundle(Path(sys.argv[1])), masked=True), json.loads(sys.argv[2])
cache = decoder.open()
parts = text[:20], *zip(text[20:])
print(json.dumps([row.tolist() for part in parts for row in decoder.run(cache, part, len(part))]))
"""


@pytest.mark.parametrize("family", ["gpt_neo", "llama"])
def test_jetpack_6_runs_a_bundle_from_the_newest_versions(family, tmp_path):
    source = tiny.checkpoint(tmp_path / "model", family)
    logits = json.loads(
        succeeded(run(tool("jetpack", "python"), "-c", STEPWISE, tiny.bundle(source).folder, TEXT, cwd=tmp_path))
    )
    assert tiny.distances(logits, tiny.reference_logits(source, TEXT)).max() < 1e-4


def test_the_edge_on_jetpack_6(pair, cloud, client, tmp_path):
    edge, place = tool("jetpack", "sqs-edge"), ("--draft", pair.int8.folder, "--cloud", cloud)
    expected = client.generate("Hi", temperature=0, max_tokens=30).token_ids
    for scheme in ("auto", "c-sqs", "qs"):
        done = run(
            edge,
            "generate",
            "Hi",
            "--json",
            "--temperature=0",
            "--max-tokens=30",
            "--scheme",
            scheme,
            *place,
            cwd=tmp_path,
        )
        assert json.loads(succeeded(done))["token_ids"] == expected
    succeeded(run(edge, "doctor", *place, cwd=tmp_path))


def stepwise(folder, text):
    decoder = Decoder(Bundle(folder))
    decoder.run(cache := decoder.open(), [*text[:3], 0, 0], 0)
    cache.length = 3
    return np.concatenate([decoder.run(cache, text[3:4], 1), decoder.run(cache, text[4:], len(text) - 4)])


@pytest.mark.real
def test_optimum_can_be_forced(tmp_path):
    succeeded(run(tool("optimum", "sqs-export"), "gpt2", "--exporter=optimum", cwd=tmp_path))
    assert Bundle(tmp_path / "models/gpt2").manifest.layout == "traced"
    assert (
        tiny.distances(stepwise(tmp_path / "models/gpt2", TEXT), tiny.reference_logits("gpt2", TEXT)[3:]).max() < 1e-4
    )


def test_another_family_goes_through_optimum_and_its_own_export_is_adopted(cloud, client, tmp_path):
    source = tiny.checkpoint(tmp_path / "model", "gpt_neox")
    tiny.edit_config(source, rotary_pct=0.25)  # transformers 4's name for it.
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    succeeded(run(tool("optimum", "sqs-export"), source, "-o", "automatic", cwd=tmp_path))
    succeeded(
        run(
            tool("optimum", "optimum-cli"),
            "export",
            "onnx",
            "-m",
            source,
            "--task=text-generation-with-past",
            "own",
            cwd=tmp_path,
        )
    )
    succeeded(run(tool("base", "sqs-export"), "own", "-o", "adopted", cwd=tmp_path))
    for name in ("automatic", "adopted"):
        assert tiny.distances(stepwise(tmp_path / name, TEXT), tiny.reference_logits(source, TEXT)[3:]).max() < 1e-4
    for scheme in ("c-sqs", "auto"):
        arguments = "Hi", "--json", "--temperature=0", "--max-tokens=20", "--draft=adopted", "--scheme", scheme
        done = run("sqs-edge", "generate", *arguments, "--cloud", cloud, cwd=tmp_path)
        assert json.loads(succeeded(done))["token_ids"] == client.generate("Hi", temperature=0, max_tokens=20).token_ids
    step = "step", "adopted", "--quick", "--contexts=8", "--optimum=own"
    assert "| optimum" in succeeded(run("sqs-bench", *step, cwd=tmp_path))
