"""What users have stored, and what a released peer sends. The frames are in parts/frames.py."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from cloud_verifier.backends.onnx import OnnxBackend
from edge_runtime import Client, LinkError
from edge_runtime.cli import checks
from parts.running import serving
from parts.shapes import assert_shaped
from sqs_bench.pass_time import PassTime
from sqs_bench.prompts import read_all_prompts
from sqs_bench.replay.backend import ReplayBackend
from sqs_bench.replay.trace import read_trace
from sqs_core.method import noise
from sqs_core.model.bundle import MANIFEST, Bundle
from sqs_core.model.decoder import Decoder
from sqs_core.wire.info import Info
from sqs_core.wire.messages import VERSION

HERE = Path(__file__).parent
BUNDLES = HERE / "bundles"
# Another CPU may round an int8 activation the other way. int8 as a whole moves these logits by up to 0.1.
TOLERANCES = {"fp32": 1e-3, "int8": 0.15}


def frozen(name):
    return json.loads((HERE / name).read_bytes())


@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_bundle_opens_whole(precision):
    bundle, written = Bundle(BUNDLES / precision), frozen(f"bundles/{precision}/{MANIFEST}")
    read = json.loads(bundle.manifest.to_json())
    assert all(read[key] == value for key, value in written.items() if key != "format")
    files = {bundle.checked(role).name for role in written["files"]}
    assert files | {MANIFEST} == {path.name for path in bundle.folder.iterdir()}
    assert bundle.tokenizer().encode("Hello the<|end|>").ids == [39, 68, 75, 75, 78, 261, 262]
    assert checks.logits(Decoder(bundle, provider="cpu", threads=1))


@pytest.mark.parametrize("graph", [{}, {"masked": True}, {"slots": 2}], ids=["plain", "masked", "packed"])
@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_bundle_gives_its_recorded_logits(precision, graph):
    recorded = frozen("bundles/logits.json")
    decoder = Decoder(Bundle(BUNDLES / precision), provider="cpu", threads=1, **graph)
    cache, rows = decoder.open(), []
    for start, stop in ((0, 8), (8, 9), (9, 12)):
        visible = np.tri(stop, dtype=bool)[start:] if decoder.masked else None
        rows += list(decoder.run(cache, recorded["tokens"][start:stop], stop - start, visible=visible))
    assert np.abs(np.array(rows)[:, recorded["ids"]] - recorded[precision]).max() < TOLERANCES[precision]


@pytest.mark.parametrize(("draft", "target"), [("int8", "fp32"), ("fp32", "int8")])
def test_a_bundle_works_as_draft_and_as_target(draft, target):
    with (
        serving(OnnxBackend(Bundle(BUNDLES / target), threads=1)) as url,
        Client(BUNDLES / draft, url, threads=1) as client,
    ):
        result = client.generate("Hello", raw=True, scheme="k-sqs", temperature=0, max_tokens=8)
    assert (result.text, result.stats.precision) == ("o" * 8, target) and result.stats.accepted > 0


@pytest.mark.parametrize("case", frozen("round-keys.json"), ids=lambda case: case["key"])
def test_a_rounds_keys_keep_their_values(case):
    key = noise.round_key(case["seed"], noise.Purpose[case["purpose"].upper()], noise.text_hash(case["text"]))
    assert (f"{key:016x}", noise.uniform(key)) == (case["key"], case["uniform"])


@contextmanager
def answering(info):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            tokenizer = Bundle(BUNDLES / "fp32").checked("tokenizer").read_bytes()
            body = {"/v1/info": json.dumps(info).encode(), "/v1/tokenizer": tokenizer}.get(self.path)
            self.send_response(200 if body else 404)
            self.end_headers()
            self.wfile.write(body or b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            with Client(BUNDLES / "int8", f"http://127.0.0.1:{server.server_port}", threads=1) as client:
                yield client
        finally:
            server.shutdown()


def test_the_info_keeps_its_meaning():
    body = frozen("info.json")
    del body["max_top_k"]  # Always 0, and not read.
    read = json.loads(json.dumps(Info.from_json(body).to_json()))
    assert all(read["vocabulary"][key] == value for key, value in body.pop("vocabulary").items())
    assert {key: read[key] for key in body} == body


def test_the_edge_pairs_with_a_verifier_that_adds_keys_and_versions():
    body = frozen("info.json") | {"later": 1, "protocol_versions": [VERSION, 99]}
    body["vocabulary"]["later"] = body["limits"]["later"] = 1
    with answering(body) as client:
        assert client.room("Hello", raw=True) == 123


def test_a_verifier_with_only_a_newer_protocol_says_what_to_upgrade():
    newer = {"protocol_versions": [VERSION + 1]}
    with answering(newer) as client, pytest.raises(LinkError, match="upgrade sqs-sd on the edge"):
        client.generate("Hello")


def lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_a_trace_replays_for_its_file_of_prompts():
    _, *answers = lines(HERE / "tiny.trace")
    prompts = read_all_prompts(HERE / "prompts.jsonl")
    trace = read_trace(HERE / "tiny.trace")
    assert [answer.prompt for answer in trace.answers] == prompts
    with serving(ReplayBackend(trace, PassTime(0.1, 0))) as url, Client(cloud=url) as client:
        for seed, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
            result = client.generate(prompt.text, seed=seed, temperature=0.7, max_tokens=6, **prompt.options)
            assert result.token_ids == answer["tokens"]


def test_a_trace_is_written_with_the_same_keys(tmp_path):
    read_trace(HERE / "tiny.trace").write(tmp_path / "trace")
    stored = lines(HERE / "tiny.trace")
    del stored[0]["info"]["max_top_k"]  # Always 0, and optional to every reader.
    for now, then in zip(lines(tmp_path / "trace"), stored, strict=True):
        assert_shaped(now, then)
