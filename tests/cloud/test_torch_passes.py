"""What a pass of the torch backend computes, and how. These run on the GPU where there is one."""

import logging
import weakref
from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

from cloud_verifier.backends import BackendOptions, Rows, chain
from cloud_verifier.backends.samplers.batched import sample
from cloud_verifier.backends.torch import TorchBackend, graphs, startup
from cloud_verifier.backends.torch.attention import attend
from cloud_verifier.backends.torch.pool import PAGE
from parts import tiny
from parts.graphs import Replays, census, frozen
from parts.trees import DEVICE, all_logits, path_to, random_tree
from sqs_core.errors import ModelError
from sqs_core.method.lattice import Lattice, Proposal
from sqs_core.method.sampling import Sampling

SLIDING, FULL = "sliding_attention", "full_attention"
PAGED = {
    "llama": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 5},  # Shallower than a tree.
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 40,
        "num_hidden_layers": 5,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": {"head_dim": 16, "sliding_window": 12, "attn_logit_softcapping": 0.5},
    "gpt_neox": {},
    "gpt_oss": {"head_dim": 16, "sliding_window": 12, "num_local_experts": 2, "num_experts_per_tok": 1},
}
SINGLE = {
    "gpt_neo": {},
    "mamba": {},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_chunk_size": 16},
    "lfm2": {"layer_types": ["conv", FULL]},
    "qwen3_next": {
        "layer_types": ["linear_attention", FULL],
        "mlp_only_layers": [0, 1],
        "head_dim": 16,
        **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    },
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """A fresh backend for a family, and transformers' own model with its plainest attention."""
    sources = {}

    def made(family):
        if family not in sources:
            sources[family] = tiny.checkpoint(tmp_path_factory.mktemp(family), family, **(PAGED | SINGLE)[family])
        backend = TorchBackend(BackendOptions(str(sources[family]), precision="fp32"))
        backend.reserve(2**24)
        return backend, tiny.reference(sources[family], attn_implementation="eager")

    return made


@torch.no_grad()
def assert_rows_match(model, rows, draws):
    for leaf in set(range(rows.scored)) - set(rows.parents):
        path = path_to(rows, leaf)
        expected = model(torch.tensor([rows.text + rows.guesses_to(leaf)])).logits[0, -len(path) :]
        assert tiny.distances(np.array([all_logits(draws, row) for row in path]), expected).max() < 1e-4


def converse(backend, model, lengths, passes, branching=True):
    """Each request is read in chunks. It then runs random trees and keeps random paths, while others still read."""
    rng = np.random.default_rng(0)
    requests = [[backend.open(), tiny.some_tokens(length, length), 0] for length in lengths]
    while passes:
        batch = []
        for cache, text, cached in requests:
            if len(text) - 1 - cached > backend.chunk:
                batch.append(Rows(cache, text, cached, text[cached : cached + backend.chunk]))
            else:
                batch.append(random_tree(rng, cache, text, cached, rng.choice([1, 3, 9, 33]), 256, top=tiny.SIZE))
                batch[-1].parents = batch[-1].parents if branching else chain(batch[-1].scored)
        passes -= all(rows.scored for rows in batch)
        for request, rows, draws in zip(requests, batch, backend.run(batch), strict=True):
            request[2] = rows.end
            if rows.scored:
                assert_rows_match(model, rows, draws)
                backend.keep(rows, path_to(rows, kept := int(rng.integers(rows.scored))))
                rows.text.extend([*rows.guesses_to(kept), draws.token(kept)])
                request[2] = len(rows.text) - 1
    for cache, _, _ in requests:
        backend.release(cache)


@pytest.mark.parametrize("family", PAGED)
@pytest.mark.parametrize("lengths", [[1], [3 * PAGE - 9], [2, PAGE - 3, 3 * PAGE - 20]], ids=["short", "long", "batch"])
def test_each_row_of_a_tree_matches_its_path_run_alone(load, family, lengths):
    backend, model = load(family)
    assert backend.takes_trees(len(lengths), True) and backend.max_requests > 1
    converse(backend, model, lengths, passes=5)


@pytest.mark.parametrize("family", SINGLE)
@pytest.mark.parametrize("length", [1, 100])
def test_other_models_run_alone_and_never_rerun_their_text(load, family, length):
    backend, model = load(family)
    fed, asked, run = [], [], backend.run
    backend.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    backend.run = lambda batch: asked.append(len(batch[0].tokens)) or run(batch)
    converse(backend, model, [length], passes=6, branching=False)
    assert backend.max_requests == 1 and fed == asked and backend.cache_bytes(100) > 0


def prefilled(backend, text):
    cache = backend.open()
    for start in range(0, len(text), 64):
        backend.run([Rows(cache, text, start, text[start : start + 64])])
    return cache


@pytest.mark.parametrize("family", ["mistral", "qwen3_next", "llama"])
def test_a_cache_is_rewound_only_as_far_as_it_still_holds(load, family):
    backend, model = load(family)
    text, allowed = tiny.some_tokens(500), []
    for length in (10, 240, 250, 499, 500):
        cache = prefilled(backend, text)
        allowed.append(backend.can_rewind(cache, length))
        if allowed[-1]:
            rows = Rows(cache, [*text[:length], 7], length, [7], chain(1), [0], top=tiny.SIZE)
            assert_rows_match(model, rows, backend.run([rows])[0])
        backend.release(cache)
    ring_is_short = DEVICE.type == "cpu"  # A GPU's chunks are as long as this model's context.
    assert sum(allowed) == {"mistral": 3 if ring_is_short else 5, "qwen3_next": 1, "llama": 5}[family]


def test_sliding_layers_keep_only_their_window(load):
    (mistral, _), (llama, _), (gemma, _) = map(load, ("mistral", "llama", "gemma3_text"))
    assert mistral.cache_bytes(2**17) == mistral.cache_bytes(2**10) <= llama.cache_bytes(2**10)
    assert gemma.cache_bytes(2**17) / llama.cache_bytes(2**17) == pytest.approx(
        1, abs=0.02
    )  # Each has two full layers.
    mistral.reserve(mistral.cache_bytes(500))
    prefilled(mistral, tiny.some_tokens(500))
    with pytest.raises(MemoryError):
        prefilled(mistral, [1])


def test_one_requests_nan_reaches_no_other(load):
    backend, model = load("llama")
    with torch.no_grad():
        backend.model.get_input_embeddings().weight[0] = torch.nan  # Padding runs this token too.
    bad, good = ([backend.open(), text, 0, text, chain(1), [0]] for text in ([0] * 40 + [1], [5, 6, 7]))
    broken, sound = backend.run(batch := [Rows(*bad), Rows(*good, top=tiny.SIZE)])
    with pytest.raises(ModelError, match="NaN"):
        broken.token(0)
    assert_rows_match(model, batch[1], sound)
    backend.release(bad[0])
    heir = Rows(backend.open(), *good[1:], top=tiny.SIZE)
    assert_rows_match(model, heir, backend.run([heir])[0])


def busy_passes(backend, requests):
    """Passes of one shape that use every input: trees that leave moves behind, rounds, penalties and masks."""
    settings = Sampling(0.8, top_p=0.9, frequency_penalty=0.3, logit_bias=((1, 2.0),))
    proposals, mask = [Proposal(4, Lattice((4, 5), (1, 1)))], np.full((3, -(-tiny.SIZE // 32)), -2, np.int32)
    texts = [tiny.some_tokens(20 + number, number) for number in range(requests)]
    caches = [prefilled(backend, text[:-1]) for text in texts]
    while True:
        batch = [
            Rows(
                cache,
                text,
                len(text) - 1,
                [text[-1], 4, 5],
                [-1, 0, 0],
                [1, 2, 2],
                settings,
                5,
                False,
                proposals,
                mask,
                2,
            )
            for cache, text in zip(caches, texts, strict=True)
        ]
        yield batch
        for rows in batch:
            backend.keep(rows, [0, 2])
            rows.text.extend([5, 6])


def one_pass(backend, requests):
    passes = busy_passes(backend, requests)
    backend.run(next(passes))
    with census() as counted:
        for draws in backend.run(next(passes)):
            draws.token(2), draws.probability(0), draws.top(1)
    return counted.operators, counted.reads


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_operators_do_not_grow_with_the_requests_and_the_host_reads_once(load, family):
    backend, model = load(family)
    backend.runner.allocate(2**25)  # With no graphs, which would hide the operators.
    (alone, lone_reads), (together, reads) = (one_pass(backend, count) for count in (1, 32))
    assert lone_reads == reads == ["cpu"]
    assert together.total() <= alone.total()
    assert sum(count for name, count in together.items() if "attention" in name) == model.config.num_hidden_layers


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@torch.inference_mode()
def test_a_pass_traces_whole_and_its_inputs_stay_where_they_are(load, family):
    backend, _ = load(family)
    traces, places, passes = [], set(), busy_passes(backend, 4)

    def whole(shape, inputs, *settings):
        return sample(backend.runner.forward(shape, inputs), *settings)

    torch.compiler.reset()
    traced = torch.compile(whole, fullgraph=True, dynamic=False, backend=lambda graph, _: traces.append(graph) or graph)
    for _ in range(3):
        shape, inputs = backend.runner.prepare(batch := next(passes))
        settings = backend.sampler.prepare(batch, shape.scored)
        torch.testing.assert_close(traced(shape, inputs, *settings), whole(shape, inputs, *settings))
        tensors = [*inputs.values(), *settings[0].values(), *(layer[2] for layer in backend.runner.pool.layers)]
        places.add((shape, *((tensor.data_ptr(), tensor.shape) for tensor in tensors)))
    assert len(traces) == len(places) == 1


def test_recorded_passes_replay_rightly_on_other_requests(load, monkeypatch):
    monkeypatch.setattr(graphs, "RUNS_BEFORE_CAPTURE", 1)
    backend, model = load("gemma2")
    recorded, calls = [], []
    with torch.inference_mode():
        assert startup.graphs_work(backend.runner, frozen, torch.float32)
        backend.runner.allocate(2**24, lambda step: recorded.append(step) or frozen(step))
    backend.model.register_forward_pre_hook(lambda *_: calls.append(1))
    converse(backend, model, [9, 20], passes=10)
    assert len(calls) == 2 * len(recorded) and len(recorded) < 8


@pytest.mark.parametrize(
    ("recorder", "cause"), [(lambda step: lambda: None, "other logits"), (lambda step: 1 / 0, "division by zero")]
)
def test_graphs_that_fail_the_check_are_logged_and_the_passes_go_on(load, recorder, cause, caplog):
    backend, model = load("llama")
    with caplog.at_level(logging.WARNING), torch.inference_mode():
        assert not startup.graphs_work(backend.runner, recorder, torch.float32)
    assert [(record.message, cause in record.fields["cause"]) for record in caplog.records] == [
        ("CUDA graphs are off", True)
    ]
    converse(backend, model, [5], passes=3)


def test_a_pass_with_a_graph_is_launched_at_its_start_and_only_read_at_its_finish(load, monkeypatch):
    monkeypatch.setattr(graphs, "RUNS_BEFORE_CAPTURE", 1)
    backend, _ = load("llama")
    passes = busy_passes(backend, 2)
    batch = next(passes)
    backend.runner.graphs = graphs.Graphs(replays := Replays())
    with census() as eager:
        finish = backend.start(batch)
    expected = [draws.token(2) for draws in finish()]
    with census() as launched:
        finish = backend.start(batch)
    assert (replays.count, launched.reads) == (1, []) and "argmax" in launched.operators.keys() - eager.operators.keys()
    with census() as finished:
        assert [draws.token(2) for draws in finish()] == expected
    assert finished.reads == ["cpu"] and finished.operators.keys() <= {
        "detach",
        "to",
        "_to_copy",
        "resolve_conj",
        "resolve_neg",
    }


def test_only_shapes_that_recur_are_recorded_each_once_and_none_makes_way(monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_GRAPHS", 2)
    monkeypatch.setattr(graphs, "RUNS_BEFORE_CAPTURE", 2)
    ran = []

    def recorder(step):
        name = ran[-1]
        ran.append("+")
        if name == "x":
            raise torch.OutOfMemoryError
        return None if name == "y" else lambda: ran.append(name.upper())

    made = graphs.Graphs(recorder)
    for shape in "aaaxxxyyybbbcccab":
        made.run(shape, lambda shape=shape: ran.append(shape))
    assert "".join(ran) == "aa+Axx+xyy+ybb+BcccAB"


def test_a_step_that_waits_for_the_gpu_is_never_captured_and_no_graph_is_destroyed_alone(monkeypatch):
    """torch.cuda is a mock, so this checks only what is asked of it."""
    cuda, made = Mock(), []
    cuda.device = cuda.stream = cuda.graph = lambda *_, **__: nullcontext()
    cuda.CUDAGraph = lambda: made.append(weakref.ref(graph := type("Graph", (), {"replay": print})())) or graph
    monkeypatch.setattr(torch, "cuda", cuda)
    record = graphs.cuda_recorder(None)

    def waits():
        if cuda.set_sync_debug_mode.call_args.args == ("error",):
            raise RuntimeError("called a synchronizing CUDA operation")

    assert record(waits) is None and not made and cuda.set_sync_debug_mode.call_args.args == ("default",)
    with pytest.raises(torch.OutOfMemoryError):
        record(Mock(side_effect=[None, torch.OutOfMemoryError]))
    assert record(Mock()) and [graph() is not None for graph in made] == [True, True]


def test_a_model_on_several_devices_has_its_rows_picked_afterwards(load):
    backend, model = load("llama")
    backend.runner._spread = True
    converse(backend, model, [2, 90], passes=2)


def test_the_gpus_kernel_is_called_with_shapes_that_it_takes():
    with FakeTensorMode():
        query, key, bias = (
            torch.empty(shape, dtype=torch.bfloat16, device="cuda")
            for shape in [(4, 2, 24, 64), (4, 2, PAGE, 64), (4, 1, 24, PAGE)]
        )
        mixed, log_mass = attend(query, key, key, bias, 0.125, None)
    assert (mixed.shape, log_mass.shape, log_mass.dtype) == ((4, 2, 24, 64), (4, 2, 24), torch.float32)
