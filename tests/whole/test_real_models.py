import re

import numpy as np
import pytest

from cloud_verifier.backends import BackendOptions
from cloud_verifier.backends.onnx import OnnxBackend
from cloud_verifier.backends.torch import TorchBackend
from edge_runtime import Client, InputError
from parts import tiny
from parts.running import ROOT, cloud_process, run, serving, succeeded
from sqs_core.model.decoder import Decoder
from sqs_core.model.store import obtain

pytestmark = pytest.mark.real

GPT2, NEO, SMOL = "gpt2", "EleutherAI/gpt-neo-125m", "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGLISH = (
    "When the harvest was over, the farmers met in the hall to decide what should be done about the road. Some of "
    "them wanted to ask the county for help, while others thought it would be quicker to do the work themselves. "
    "After a long evening they agreed to share the cost, and to begin as soon as the weather allowed. Nobody expected "
    "that it would take until spring, or that the new surface would last for more than thirty years."
)


@pytest.mark.parametrize("model", [GPT2, NEO, SMOL])
def test_graphs_match_transformers_on_real_weights(model):
    exact, quick = obtain(model, "fp32"), obtain(model, "int8")
    tokens = exact.tokenizer().encode(ENGLISH).ids
    expected = tiny.reference_logits(model, tokens)
    decoders = Decoder(exact), Decoder(quick)
    fp32, int8 = (tiny.distances(each.run(each.open(), tokens, len(tokens)), expected) for each in decoders)
    assert fp32.max() < 1e-4 and int8.mean() < 0.06


def test_gpt_neo_on_both_sides_of_its_window():
    bundle = obtain(NEO, "fp32")
    tokens, decoder = bundle.tokenizer().encode(" ".join([ENGLISH] * 4)).ids[:300], Decoder(bundle)
    expected = tiny.reference_logits(NEO, tokens)
    for length in (255, 256, 257, 300):
        prefilled = decoder.run(cache := decoder.open(), tokens[:length], 1)
        cache.length -= 1
        stepped = decoder.run(cache, tokens[length - 1 : length], 1)
        assert tiny.distances(np.concatenate([prefilled, stepped]), expected[[length - 1] * 2]).max() < 1e-4


@pytest.mark.parametrize(("backend", "draft"), [("onnx", SMOL), ("torch", NEO)])
def test_greedy_text_is_that_of_transformers(backend, draft):
    """SmolLM2 has another tokenizer."""
    served = (
        OnnxBackend(obtain(GPT2, "fp32"), max_batch=1)
        if backend == "onnx"
        else TorchBackend(BackendOptions(GPT2, precision="fp32"))
    )
    prompt = obtain(GPT2).tokenizer().encode("The history of the city").ids
    expected = tiny.greedy(GPT2, prompt, 20)
    with serving(served) as url, Client(draft, url, threads=1) as client:
        for scheme in ("qs", "k-sqs", "c-sqs", "coupled"):
            result = client.generate("The history of the city", scheme=scheme, temperature=0, max_tokens=20)
            assert result.token_ids == expected and (result.stats.accepted or scheme == "coupled")


def test_gpt2_at_the_end_of_its_context():
    with serving(OnnxBackend(obtain(GPT2), max_batch=1)) as url, Client(GPT2, url, threads=1) as client:
        for scheme in ("c-sqs", "auto"):
            result = client.generate(" word" * 1020, scheme=scheme, seed=0, ignore_eos=True)
            assert (result.stats.prompt_tokens, len(result.token_ids), result.finish_reason) == (1020, 4, "length")
        with pytest.raises(InputError, match=r"1030 tokens.* 1024"):
            client.generate(" word" * 1030)


def test_the_readmes_python_example():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)
    assert len(example.splitlines()) == 5
    with cloud_process(SMOL) as server:
        assert len(succeeded(run("python", "-c", example.replace("http://127.0.0.1:8765", server.url))).split()) > 5


def test_a_cached_model_needs_no_network(tmp_path):
    obtain(GPT2)
    offline = {"HF_ENDPOINT": "http://127.0.0.1:1"}
    succeeded(run("sqs-export", GPT2, "--precision=fp32", cwd=tmp_path, env=offline))
    succeeded(run("sqs-edge", "generate", "Hi", "--scheme=local", "--max-tokens=2", "--draft", GPT2, env=offline))


def test_the_small_demo():
    table = succeeded(run("sqs-demo", "--small", "--link=lan", "--max-tokens=16")).splitlines()[-4:]
    cells = {row.split("|")[1].strip(): row.split("|") for row in table}
    assert list(cells) == ["cloud", "c-sqs", "auto, no edge draft", "auto"]
    assert int(cells["c-sqs"][5]) < int(cells["c-sqs"][4])
