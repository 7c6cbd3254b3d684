import numpy as np
import pytest

from cloud_verifier.backends import Rows, chain
from cloud_verifier.backends.onnx import OnnxBackend
from parts import tiny
from parts.trees import all_logits, path_to, random_tree
from sqs_core.model import decoder
from sqs_core.model.decoder import Decoder

MODELS = {
    "llama": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 5},
    "gpt2": {},
    "gpt_neo": {},  # One layer has a window, and one has none.
}


@pytest.fixture(scope="module", params=MODELS)
def bundle(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx") / request.param
    return tiny.bundle(tiny.checkpoint(folder, request.param, **MODELS[request.param]))


def alone(plain, tokens):
    """The log-probabilities of the next token, from the bundle's own graph."""
    logits = plain.run(plain.open(), tokens, 1)[0].astype(np.float64)
    return logits - np.logaddexp.reduce(logits)


def next_rows(cache, text, start, **fields):
    return Rows(cache, text, start, text[start:], chain(1), [0], top=tiny.SIZE, **fields)


@pytest.mark.parametrize("max_batch", [1, 3])
@pytest.mark.parametrize("prompt", [1, 4, 120])
def test_each_row_of_a_tree_matches_its_path_and_so_does_the_pass_after(bundle, prompt, max_batch):
    backend = OnnxBackend(bundle, threads=1, max_batch=max_batch)
    plain = Decoder(bundle, threads=1)
    rng = np.random.default_rng(prompt)
    cache = backend.open()
    text = tiny.some_tokens(prompt)
    start = 0
    for _ in range(8):  # The first tree starts on an empty cache, and the longest text makes its cache double.
        rows = random_tree(rng, cache, text, start, int(rng.integers(6, 17)), tiny.SIZE, top=tiny.SIZE)
        (draws,) = backend.run([rows])
        for row in range(rows.scored):
            np.testing.assert_allclose(all_logits(draws, row), alone(plain, text + rows.guesses_to(row)), atol=2e-4)
        last = int(rng.integers(rows.scored))
        backend.keep(rows, path_to(rows, last))
        text = [*text, *rows.guesses_to(last), 7]
        start = len(text) - 1


def test_any_path_can_be_kept_for_a_lone_or_a_packed_pass(bundle):
    backend = OnnxBackend(bundle, threads=1)
    plain = Decoder(bundle, threads=1)
    text = tiny.some_tokens(9)
    for last in range(12):
        rows = random_tree(np.random.default_rng(0), backend.open(), text, 0, 12, tiny.SIZE)
        backend.run([rows])
        backend.keep(rows, path_to(rows, last))
        longer = [*text, *rows.guesses_to(last), 7]
        others = [next_rows(backend.open(), text, 0) for _ in range(last % 3)]
        draws = backend.run([*others, next_rows(rows.cache, longer, len(longer) - 1)])[-1]
        np.testing.assert_allclose(all_logits(draws, 0), alone(plain, longer), atol=2e-4)


def test_a_tree_can_be_run_again_after_a_failed_pass(pair):
    backend = OnnxBackend(pair.target, threads=1)
    backend.run([next_rows(cache := backend.open(), [1, 2], 0)])
    rows = random_tree(np.random.default_rng(0), cache, [1, 2, 3], 2, 9, tiny.SIZE, top=tiny.SIZE)
    first, second = (all_logits(backend.run([rows])[0], 8) for _ in range(2))
    np.testing.assert_array_equal(first, second)


def test_a_repeatable_request_is_not_disturbed_by_a_neighbour_that_runs_trees(pair):
    backend = OnnxBackend(pair.int8, threads=1)
    text = tiny.some_tokens(40)
    (expected,) = backend.run([Rows(backend.open(), text, 0, text, chain(40), range(40), top=tiny.SIZE)])
    rng = np.random.default_rng(0)
    own = backend.open()
    other = backend.open()
    for start in range(40):
        backend.run([tree := random_tree(rng, other, [1, 2], 0, 8, tiny.SIZE)])
        backend.keep(tree, path_to(tree, 7))
        company = [next_rows(other, [1, 2, 3], 2)][: start % 2]
        draws = backend.run([*company, next_rows(own, text[: start + 1], start, repeatable=True)])[-1]
        np.testing.assert_array_equal(all_logits(draws, 0), all_logits(expected, start))


def test_only_a_lone_unseeded_request_may_branch(pair):
    backend = OnnxBackend(pair.target, threads=1)
    offered = {(count, seeded) for count in (1, 2, 8) for seeded in (False, True) if backend.takes_trees(count, seeded)}
    assert offered == {(1, False)}
    tree = random_tree(np.random.default_rng(0), backend.open(), [1, 2], 0, 8, tiny.SIZE)
    with pytest.raises(ValueError, match="a pass of its own"):
        backend.run([next_rows(backend.open(), [1], 0), tree])


def test_one_session_serves_lone_and_packed_passes(pair, monkeypatch):
    opened = []
    open_session = decoder.open_session
    monkeypatch.setattr(decoder, "open_session", lambda *args: opened.append(args) or open_session(*args))
    backend = OnnxBackend(pair.target, threads=1)
    texts = [tiny.some_tokens(3 + index, index) for index in range(8)]
    results = {
        count: backend.run([next_rows(backend.open(), text, 0) for text in texts[:count]]) for count in (8, 1, 3)
    }
    assert len(opened) == 1
    plain = Decoder(pair.target, threads=1)
    for all_draws in results.values():
        for text, draws in zip(texts, all_draws, strict=False):
            np.testing.assert_allclose(all_logits(draws, 0), alone(plain, text), atol=2e-4)
